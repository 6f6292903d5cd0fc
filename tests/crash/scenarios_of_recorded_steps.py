"""The scenarios of recorded steps."""

from crash_scenarios import (
    MOVE,
    items,
    scenario,
    small_table,
)

from shmreplay import Transitions, Windows

# Recorded steps, which bring rows that a stream has to put together.


@scenario(small_table(max_size=3, items=Windows(3, 2, pad=True, tails=True)), stride=2)
def stream_episodes_with_tails(handle):
    writer = handle.stream()
    yield
    writer.extend(items(1, 5), ends=[False, False, False, True, False])
    yield


@scenario(
    small_table(
        MOVE, 2, items=Transitions(2, 0.5, frame_stack=3, stack_axis=0), compress=["action"]
    ),
    stride=3,
)
def stream_recorded_stacks_with_breaks(handle):
    """The second row ends with a break, and the last does not continue its stack."""
    observations = [[1, 1, 1], [1, 1, 2], [5, 6, 7]]
    next_observations = [[1, 1, 2], [1, 2, 3], [9, 9, 8]]
    rows = (observations, [1, 2, 3], [1.0, 2.0, 4.0], next_observations)
    writer = handle.stream()
    yield
    writer.extend(*rows, [False, False, True], [False] * 3, breaks="truncate")
    yield
