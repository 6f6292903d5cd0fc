"""Our batches and data sets beside those of LeRobot's own buffer, given the same calls."""

import pytest
import torch
from lerobot.datasets import LeRobotDataset
from lerobot.rl import buffer as theirs
from lerobot.rl.data_sources import OnlineOfflineMixer

from shmreplay import Server, Table, Transitions
from shmreplay.integrations.lerobot import ReplayBuffer

FRONT, WRIST, JOINTS = "observation.images.front", "observation.images.wrist", "observation.state"
KEYS = [WRIST, JOINTS, FRONT]
HALF_A_LEVEL = 0.5001 / 255
PLAIN = {"device": "cpu", "use_drq": False}


def transitions(count, *, breaks=False, info=True):
    """Episodes that end in every way. A transition's reward is its number."""
    torch.manual_seed(0)

    def new_state():
        return {
            key: torch.rand(1, 3, 12, 10) if key != JOINTS else torch.randn(1, 5) for key in KEYS
        }

    state = new_state()
    for number in range(count):
        after, done, truncated = new_state(), number % 5 == 4, number % 3 == 2
        more = {"penalty": torch.randn(1), "by_person": number % 2 == 0, "force": torch.randn(1, 3)}
        yield {
            "state": state,
            "action": torch.randn(1, 2, dtype=torch.float64),
            "reward": float(number),
            "next_state": after,
            "done": done,
            "truncated": truncated,
            "complementary_info": more if info else None,
        }
        state = new_state() if breaks and (done or truncated or number % 7 == 0) else after


def filled(buffer, steps):
    for step in steps:
        buffer.add(**step)
    return buffer


def leaves(batch):
    for name, part in batch.items():
        for key, leaf in part.items() if isinstance(part, dict) else [("", part)]:
            yield f"{name}/{key}", leaf


def rows_of(draw):
    """Returns each transition that many batches show, by its number."""
    rows = {}
    for _ in range(60):
        batch = draw()
        for place, number in enumerate(batch["reward"].tolist()):
            rows[number] = {name: x if x is None else x[place] for name, x in leaves(batch)}
    return rows


def check_same_rows(own, other, tolerance):
    assert own and own.keys() == other.keys()
    for number, row in own.items():
        assert list(row) == list(other[number])
        for name, leaf in row.items():  # dtypes, shapes and devices too
            most = tolerance if "images" in name else 0
            torch.testing.assert_close(leaf, other[number][name], rtol=0, atol=most)


def check_same(own, other, tolerance):
    assert len(own) == len(other)
    assert len(own.sample(1000)["reward"]) == len(other.sample(1000)["reward"])
    check_same_rows(rows_of(lambda: own.sample(16)), rows_of(lambda: other.sample(16)), tolerance)


@pytest.mark.parametrize(("images", "tolerance"), [("uint8", HALF_A_LEVEL), (None, 0)])
@pytest.mark.parametrize("count", [1, 17, 47])
@pytest.mark.parametrize("info", [False, True])
def test_batches_are_the_same_sets(images, tolerance, count, info):
    buffers = ReplayBuffer(20, **PLAIN, images=images), theirs.ReplayBuffer(20, **PLAIN)
    steps = list(transitions(count, breaks=True, info=info))
    check_same(*(filled(buffer, steps) for buffer in buffers), tolerance)


def test_a_missing_next_state_is_the_next_step_s_state():
    steps = [step | {"next_state": None} for step in transitions(17, breaks=True)]
    kinds = ReplayBuffer, theirs.ReplayBuffer
    check_same(*(filled(k(20, **PLAIN, optimize_memory=True), steps) for k in kinds), HALF_A_LEVEL)


def test_optimize_memory_keeps_a_next_state_that_is_given():
    """LeRobot's then gives the next episode's first state, so it is compared without the option."""
    buffers = ReplayBuffer(20, **PLAIN, optimize_memory=True), theirs.ReplayBuffer(20, **PLAIN)
    steps = list(transitions(47, breaks=True))
    check_same(*(filled(buffer, steps) for buffer in buffers), HALF_A_LEVEL)


@pytest.mark.parametrize("async_prefetch", [False, True])
@pytest.mark.parametrize("online_ratio", [0.5, 1.0])
def test_mixed_and_augmented_iterators_give_the_same_sets(async_prefetch, online_ratio):
    steps, rows = list(transitions(24, breaks=True)), []
    options = {"device": "cpu", "image_augmentation_function": lambda images: images.flip(-1)}
    for kind in (ReplayBuffer, theirs.ReplayBuffer):
        buffers = filled(kind(20, **options), steps[:12]), filled(kind(20, **options), steps[12:])
        batches = OnlineOfflineMixer(*buffers, online_ratio).get_iterator(12, async_prefetch)
        rows.append(rows_of(batches.__next__))
        batches.close()
    check_same_rows(*rows, HALF_A_LEVEL)


def test_the_default_augmentation_gives_the_same_set_of_images():
    (step,) = transitions(1)
    seen = []
    for buffer in (
        ReplayBuffer(500, "cpu", images=None),
        theirs.ReplayBuffer(500, "cpu", image_augmentation_function=theirs.random_shift),
    ):
        filled(buffer, [step] * 500)
        batches = [buffer.sample(500)["state"][FRONT] for _ in range(4)]
        seen.append(torch.cat(batches).unique(dim=0))
    assert len(seen[0]) == 81 and torch.equal(*seen)


@pytest.mark.parametrize("images", ["uint8", None])
@pytest.mark.parametrize("waits", [False, True])
def test_data_sets_are_the_same_out_and_in(tmp_path, images, waits):
    steps = list(transitions(27, breaks=True))
    steps[-1] |= {"next_state": None} if waits else {}
    options = PLAIN | {"optimize_memory": True}
    buffers = ReplayBuffer(20, **options, images=images), theirs.ReplayBuffer(20, **options)
    own, other = (
        filled(buffer, steps).to_lerobot_dataset("a/b", 10, tmp_path / str(place), "reach")
        for place, buffer in enumerate(buffers)
    )
    assert (len(own), own.num_episodes, own.fps) == (len(other), other.num_episodes, other.fps)
    for key, feature in other.features.items():
        assert own.features[key]["dtype"] == feature["dtype"]
        assert tuple(own.features[key]["shape"]) == tuple(feature["shape"])
    for index in range(len(own)):
        frame, wanted = own[index], other[index]
        assert frame.pop("task") == wanted.pop("task") and frame.keys() == wanted.keys()
        for key, value in frame.items():  # LeRobot rounds images down, and we to the nearest
            most = 2 * HALF_A_LEVEL if "images" in key else 0
            torch.testing.assert_close(value, wanted[key], rtol=0, atol=most)
    check_same(
        ReplayBuffer.from_lerobot_dataset(own, state_keys=KEYS, images=images, **PLAIN),
        theirs.ReplayBuffer.from_lerobot_dataset(own, state_keys=KEYS, **PLAIN),
        0,
    )


def test_a_data_set_joins_no_two_writers_steps(tmp_path):
    steps = [step | {"done": False, "truncated": False} for step in transitions(8)]
    with Server([Table("shared", max_size=20, signature="infer", items=Transitions())]) as server:
        writers = [ReplayBuffer(20, **PLAIN, table=server.attach("shared")) for _ in range(2)]
        for number in (0, 4, 1, 5, 2, 6, 3, 7):
            writers[number // 4].add(**steps[number])
        dataset = writers[0].to_lerobot_dataset("a/b", root=tmp_path / "set")
    frames = [dataset[index] for index in range(8)]
    assert [int(frame["next.reward"]) for frame in frames] == list(range(8))
    assert [int(frame["episode_index"]) for frame in frames] == [0] * 4 + [1] * 4


def test_videos_that_are_opened_for_training_give_floats_of_0_to_1(tmp_path):
    features = {
        FRONT: {"dtype": "video", "shape": (3, 64, 64), "names": ["channels", "height", "width"]},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
    }
    recording = LeRobotDataset.create("a/b", 10, features, tmp_path / "set")
    for number in range(6):
        frame = {FRONT: torch.full((3, 64, 64), number / 6), "action": torch.zeros(2)}
        recording.add_frame(frame | {"next.reward": torch.tensor([number / 1]), "task": "reach"})
    recording.save_episode()
    recording.finalize()
    as_bytes = LeRobotDataset("a/b", tmp_path / "set", return_uint8=True)
    assert as_bytes[0][FRONT].dtype == torch.uint8
    as_floats = LeRobotDataset("a/b", tmp_path / "set")
    check_same(
        ReplayBuffer.from_lerobot_dataset(as_bytes, state_keys=[FRONT], **PLAIN),
        theirs.ReplayBuffer.from_lerobot_dataset(as_floats, state_keys=[FRONT], **PLAIN),
        0,
    )
