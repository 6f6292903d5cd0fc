import numpy as np
import pytest
from support import make_table

from shmreplay import Server, Transitions, rate_limiters, selectors

QUEUE = {
    "sampler": selectors.Fifo(),
    "max_times_sampled": 1,
    "rate_limiter": rate_limiters.Queue(9),
}


@pytest.fixture(autouse=True)
def seeded():
    """A buffer takes its seed from NumPy's global generator."""
    np.random.seed(0)


@pytest.fixture(scope="module")
def shared():
    from sb3_support import GOALS, TORQUE, VECTOR  # it needs SB3, which may not be installed

    step = {"observation": VECTOR, "action": TORQUE}
    one_step = {"signature": step, "items": Transitions()}
    tables = [
        make_table("steps", **one_step),
        make_table("sums", step, items=Transitions(2, 0.5)),
        make_table("ratio", rate_limiter=rate_limiters.SampleToInsertRatio(1, 6, 6), **one_step),
        make_table(
            "goals", step | {"observation": GOALS}, items=Transitions(future="achieved_goal")
        ),
        *(
            make_table(name, step | {"observation": GOALS}, items=Transitions(future="", before=5))
            for name in ("more goals", "whole episodes")
        ),
        make_table("prioritized", sampler=selectors.Prioritized(0.6), **one_step),
        make_table("heap", sampler=selectors.MaxHeap(), **one_step),
        make_table("queue", step, items=Transitions(2, 0.5), **QUEUE),
        make_table("plain", step),
        make_table("frames", step, items=Transitions(frame_stack=2)),
        make_table("myopic", step, items=Transitions(4, discount=0)),
    ]
    with Server(tables) as server:
        yield server
