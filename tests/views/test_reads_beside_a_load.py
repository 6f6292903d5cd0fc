"""A batch that was drawn before another process's load is read as it was."""

import multiprocessing
from pathlib import Path

import numpy as np
import pytest
from support import NUMBER, make_table

from shmreplay import Spec, Transitions

# Its table "sums" has items of an older form, for which a load gives the table a new column.
OLDER = Path(__file__).parents[1] / "checkpoints/format-2/steps"


def run_in_fork(call):
    process = multiprocessing.get_context("fork").Process(target=call)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize(("n_step", "reward"), [(3, 1.75), (2, 1.5)])
def test_a_load_that_brings_summed_items_leaves_an_earlier_draw_readable(serve, n_step, reward):
    steps = 10_000  # so that the column has pages which this process has never seen
    signature = {"observation": Spec((8, 8, 3), "uint8"), "action": NUMBER, "extras": NUMBER}
    items = Transitions(3, discount=0.5, frame_stack=3, stack_axis=-1)
    table = make_table("sums", signature, steps, items=items)
    replay = serve(table).attach("sums")
    frames = np.zeros((8, 8, 3), "uint8")
    with replay.stream() as stream:
        stream.start(frames)
        for _ in range(steps):
            stream.step(0, 1, frames, False, False, extras=0)
    view = replay.view("reward", n_step=n_step)
    attachment = view._attached()
    pinned = attachment.core.look_up(replay.keys()[:-3], None)

    def load():
        replay.load(OLDER)
        replay.delete(replay.keys())  # or another horizon would be refused

    def read():
        assert (view._read(attachment, pinned).data == reward).all()

    run_in_fork(load)
    run_in_fork(read)
