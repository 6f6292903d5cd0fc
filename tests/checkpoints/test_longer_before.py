"""A load under a higher `before` must not show padding where an episode had steps."""

import numpy as np
import pytest
from support import ROOT

from shmreplay import At, CheckpointError, Spec, Transitions, Windows
from shmreplay.checkpoint import Checkpoint

NUMBER = Spec((), "int64")
STEP = {"observation": NUMBER, "action": NUMBER}


@pytest.mark.parametrize("cut", ["reset", "load"])
@pytest.mark.parametrize("environments", [1, 64])
def test_an_episode_that_lost_its_start_is_refused(local_table, tmp_path, cut, environments):
    replay = local_table(signature=STEP, max_size=100_000, items=Transitions())
    replay.save(tmp_path / "empty")
    with replay.stream(environments, autoreset="disabled") as stream:
        zeros = np.zeros(environments, np.int64)
        stream.start(zeros)
        for step in range(1, 9):
            stream.step(zeros, zeros, zeros + step, zeros > 0, zeros > 0)
            if step == 4:
                replay.reset() if cut == "reset" else replay.load(tmp_path / "empty")
    for _ in range(2):  # a load and a save do not make it whole
        replay.save(tmp_path / "cut")
        with pytest.raises(CheckpointError, match="saved with before=0"):
            local_table(signature=STEP, items=Transitions(before=2)).load(tmp_path / "cut")
        replay.load(tmp_path / "cut")


def test_a_reset_between_episodes_or_before_a_first_item_loses_nothing(local_table, tmp_path):
    replay = local_table(items=Windows(2))
    with replay.stream() as stream:
        stream.extend([1, 2, 3])
        stream.end_episode()
        stream.append(4)
        replay.reset()
        stream.extend([5, 6, 7])
    replay.save(tmp_path)
    longer = local_table(items=Windows(2, before=1))
    longer.load(tmp_path)
    assert longer.view(At("", -1)).get(longer.keys()).data.tolist() == [4, 4, 5]


def test_the_extra_frames_of_broken_stacks_are_no_gaps(local_table, tmp_path):
    signature = {"observation": Spec((2,), "int64"), "action": NUMBER}
    replay = local_table(signature=signature, items=Transitions(frame_stack=2, stack_axis=0))
    with replay.stream() as stream:
        stream.start([1, 2])
        for stack in ([3, 4], [5, 6]):
            stream.step(0, 0, stack, False, False)
    replay.save(tmp_path)
    items = Transitions(frame_stack=2, stack_axis=0, before=1)
    longer = local_table(signature=signature, items=items)
    longer.load(tmp_path)
    assert longer.view(At("observation", -1)).get(longer.keys()).data.tolist() == [[1, 2], [1, 2]]


def test_an_older_checkpoint_cannot_tell_and_is_refused(local_table):
    saved = Checkpoint(ROOT / "tests" / "checkpoints" / "format-1").tables["windows"]
    items = Windows(saved.config.items.length, pad=saved.config.items.pad, before=1)
    replay = local_table(name="windows", signature=saved.schema.signature, items=items)
    with pytest.raises(CheckpointError, match="saved with before=0"):
        replay.load(saved.path)


def test_items_keep_their_earlier_steps_when_a_load_leaves_others_out(local_table, tmp_path):
    replay = local_table(items=Windows(2, before=2))
    with replay.stream() as stream:
        stream.extend(np.arange(9))
    replay.save(tmp_path)
    smaller = local_table(items=Windows(2, before=2), max_size=2)
    smaller.load(tmp_path)
    assert smaller.view(At("", [-2, 1])).get(smaller.keys()).data.tolist() == [[4, 7], [5, 8]]
    replay.sample(1000)
    replay.save(tmp_path)
    queue = local_table(items=Windows(2, before=2), max_times_sampled=1)
    queue.load(tmp_path)
    assert (len(queue), queue.info.num_consumed) == (0, 8)
