"""The core cuts a long run of plain steps at once. That must leave what single steps do."""

import numpy as np
import pytest
from recorded_episodes import bits
from support import NUMBER, audit

from shmreplay import At, Episodes, Padded, Transitions, Windows, selectors

STEPS = 3000
ITEMS = [
    Windows(1),
    Windows(5),
    Windows(5, before=3),
    Windows(70, pad=True, tails=True),
    Windows(40, 25, pad=True),
    Windows(30, 30, before=2),
    Windows(4, 9),
    Episodes(),
    Episodes(37),
    Transitions(1, 0.5),
    Transitions(3, 0.5),
    Transitions(2, 0.5, frame_stack=3),
    Transitions(20, 0.5, before=4),
]


def write(stream, items, numbers, ends):
    if not isinstance(items, Transitions):
        return stream.extend(numbers, ends=ends)
    terminated = ends & (numbers % 2 == 0)
    return stream.extend(numbers, -numbers, numbers % 5, numbers + 1, terminated, ends)


def read(handle, items, keys):
    if getattr(items, "before", 0):
        name = "observation" if isinstance(items, Transitions) else ""
        handle = handle.view(At(name, range(-items.before, 2)))
    data = handle.get(keys).data
    if isinstance(items, Episodes):
        return [episode.tolist() for episode in data]
    return bits(data._asdict() if isinstance(data, Padded) else data)


@pytest.mark.parametrize("remover", [selectors.Fifo(), selectors.Lifo()], ids=repr)
@pytest.mark.parametrize("lead", [(), (3,)])
@pytest.mark.parametrize("items", ITEMS, ids=repr)
def test_long_writes_make_the_items_that_single_steps_make(local_table, items, lead, remover):
    rng = np.random.default_rng(0)
    numbers = np.arange(STEPS * np.prod(lead, dtype=int)).reshape(*lead, STEPS).T
    ends = rng.random(numbers.shape) < 0.005
    ends[-1] = True
    is_transitions = isinstance(items, Transitions)
    signature = {"observation": NUMBER, "action": NUMBER} if is_transitions else NUMBER
    options = {"autoreset": "disabled"} if is_transitions else {}

    def table_after(bounds):
        handle = local_table(signature=signature, max_size=10_000, items=items, remover=remover)
        with handle.stream(*lead, **options) as stream:
            for times in np.split(np.arange(STEPS), bounds):
                write(stream, items, numbers[times], ends[times])
                assert len(times) == 1 or audit(handle) == []
        keys = handle.keys()
        first_steps = handle.view(At("action" if is_transitions else "", 0)).get(keys).data
        return read(handle, items, keys[np.argsort(first_steps)]), handle.info.num_episodes

    single = table_after(range(1, STEPS))
    assert single[1] > 10
    assert table_after(np.unique(rng.integers(1, STEPS, 25))) == single
