"""The buffer for LeRobot, without LeRobot. scripts/check_lerobot.py compares the two."""

import gc
import multiprocessing
import os
import signal
import threading

import pytest

torch = pytest.importorskip("torch")

from shmreplay import (  # noqa: E402
    Jpeg,
    OutOfSpaceError,
    ServerStoppedError,
    SignatureError,
    Table,
    Transitions,
    Windows,
    rate_limiters,
)
from shmreplay.integrations.lerobot import ReplayBuffer  # noqa: E402

FRONT, WRIST, JOINTS = "observation.images.front", "observation.images.wrist", "observation.state"
INFO = "complementary_info"
RAMP = torch.arange(3 * 8 * 6).reshape(1, 3, 8, 6)


def state(number):
    """Its images lie on the 256 levels, so they come back exactly."""
    return {
        WRIST: (RAMP + number) % 256 / 255,
        JOINTS: torch.full((1, 2), float(number)),
        FRONT: (RAMP - number) % 256 / 255,
    }


def transition(number, **changes):
    return {
        "state": state(number),
        "action": torch.tensor([[number, 0]]),
        "reward": number,
        "next_state": state(number + 1),
        "done": False,
        "truncated": False,
    } | changes


def make(capacity=20, steps=0, **options):
    buffer = ReplayBuffer(capacity, **{"device": "cpu", "use_drq": False} | options)
    for number in range(steps):
        buffer.add(**transition(number))
    return buffer


def numbers_of(states):
    """Checks that each row is a whole state, and returns their numbers."""
    numbers = states[JOINTS][:, 0].int().tolist()
    assert list(states) == [WRIST, JOINTS, FRONT]
    for key, rows in states.items():
        wanted = torch.cat([state(number)[key] for number in numbers])
        torch.testing.assert_close(rows, wanted, rtol=0, atol=0)
    return numbers


def rows_in(batch):
    numbers = numbers_of(batch["state"])
    assert batch["reward"].tolist() == batch["action"][:, 0].tolist() == numbers
    flags = batch["done"].tolist(), batch["truncated"].tolist()
    return set(zip(numbers, numbers_of(batch["next_state"]), *flags, strict=True))


def contents(buffer):
    return sorted(set().union(*(rows_in(buffer.sample(len(buffer))) for _ in range(25))))


def chain(start, stop):
    return [(number, number + 1, 0, 0) for number in range(start, stop)]


@pytest.fixture(autouse=True)
def seeded_and_collected():
    torch.manual_seed(0)
    yield
    gc.collect()


@pytest.fixture
def shared(serve):
    def start(**changes):
        declared = {"max_size": 20, "signature": "infer", "items": Transitions()} | changes
        return serve(Table("online", **declared)).attach("online", seed=0)

    return start


@pytest.mark.parametrize("images", ["uint8", None])
@pytest.mark.parametrize("optimize_memory", [False, True])
def test_batches_have_the_newest_transitions_as_they_were_added(images, optimize_memory):
    rows = [(1, 2, 0, 0), (2, 3, 1, 0), (3, 4, 0, 1), (4, 5, 1, 1), (5, 9, 0, 0), (6, 6, 0, 0)]
    buffer = make(6, 1, images=images, optimize_memory=optimize_memory)
    for number, after, done, truncated in rows:
        flags = {"done": torch.tensor(bool(done)), "truncated": bool(truncated)}
        buffer.add(**transition(number, next_state=state(after), **flags))
    assert (len(buffer), buffer.size, buffer.capacity) == (6, 6, 6)
    assert contents(buffer) == rows
    batch = buffer.sample(100)
    assert list(batch) == ["state", "action", "reward", "next_state", "done", "truncated", INFO]
    assert batch[INFO] is None and batch["done"].shape == (6,)
    assert {batch[key].dtype for key in ("action", "reward", "done", "truncated")} == {
        torch.float32
    }
    assert buffer.sample(0)["state"][FRONT].shape == (0, 3, 8, 6)


def test_images_are_rounded_to_the_nearest_level():
    image = torch.rand(3, 40, 40, dtype=torch.float64, requires_grad=True).transpose(0, 2)
    edges = torch.tensor([-0.0, 0, 1, 1.0000004, -1e-7])  # as resizing gives them
    buffer, given = make(), {FRONT: image, WRIST: edges}
    buffer.add(**transition(0, state=given, next_state=given))
    found = buffer.sample(1)["state"]
    assert (found[FRONT][0] - image).abs().max() < 0.501 / 255
    assert found[WRIST].tolist() == [[0, 0, 1, 1, 0]]


def test_a_jpeg_takes_less_memory_and_gives_similar_floats():
    image = torch.linspace(0.1, 0.9, 64).expand(1, 3, 64, 64) + 0.02 * torch.rand(1, 3, 64, 64)
    buffer, given = make(images=Jpeg(90)), {FRONT: image, JOINTS: torch.tensor([[-3.0, 7.0]])}
    buffer.add(**transition(0, state=given, next_state=given))
    found = buffer.sample(1)["next_state"]
    assert 1 / 255 < (found[FRONT] - image).abs().max() < 0.05
    assert found[JOINTS].tolist() == [[-3, 7]]
    assert buffer.table.table.compress == {f"observation.{FRONT}": Jpeg(90)}
    with pytest.raises(ValueError, match="rename its images"):
        make(images=Jpeg(90)).add(**transition(0, state={"a": image}, next_state={"a": image}))


BAD_PARTS = [
    ({FRONT: RAMP / 142.9}, ValueError, "images.front' has values from 0 to 1.0007"),
    ({FRONT: RAMP / 255 - 0.001}, ValueError, "from -0.001 to"),
    ({FRONT: 1 / RAMP}, ValueError, "to inf"),
    ({FRONT: RAMP / RAMP}, ValueError, "from nan"),
    ({FRONT: RAMP.byte()}, TypeError, "has integers"),
    ({FRONT: torch.zeros(1, 3, 8, 7)}, SignatureError, "images.front"),
    ({JOINTS: "far"}, TypeError, "must be a tensor"),
    ({"observation.more": torch.zeros(2)}, SignatureError, "observation.more"),
]
BAD_ARGUMENTS = [
    *(
        ({side: state(3) | part}, *rest)
        for part, *rest in BAD_PARTS
        for side in ("state", "next_state")
    ),
    ({"state": {}}, ValueError, "state is empty"),
    ({"state": RAMP}, TypeError, "dict of tensors"),
    ({"action": torch.zeros(2, 2)}, SignatureError, "action"),
    ({"reward": torch.zeros(2)}, ValueError, "one number"),
    ({"done": None}, TypeError, "done"),
]


@pytest.mark.parametrize("waits", [False, True])
def test_a_refused_transition_changes_nothing(waits):
    buffer = make(steps=1, optimize_memory=True)
    buffer.add(**transition(1, next_state=None if waits else state(2)))
    for changes, error, words in BAD_ARGUMENTS:
        with pytest.raises(error, match=words):
            buffer.add(**transition(50) | changes)
        assert len(buffer) == 2
    buffer.add(**transition(2))
    assert contents(buffer) == chain(0, 3)


def test_a_refused_first_transition_fixes_no_shapes():
    buffer = make()
    with pytest.raises(SignatureError):
        buffer.add(**transition(0, state={JOINTS: torch.zeros(9)}))
    buffer.add(**transition(0))
    assert contents(buffer) == chain(0, 1)


def test_a_buffer_that_could_never_be_full_is_refused_at_its_first_add():
    with pytest.raises(OutOfSpaceError, match="its capacity"):
        make(10**9, steps=1)


def test_dropping_a_buffer_and_its_iterator_ends_its_server():
    buffer = make(steps=2)
    table, batches = buffer.table, buffer.get_iterator(2)
    next(batches), next(batches)
    del buffer, batches
    with pytest.raises(ServerStoppedError):
        table.sample(1)


def test_without_8_bits_any_floats_are_kept():
    buffer, given = make(images=None), {FRONT: 100 * torch.randn(1, 1, 4, 4)}
    buffer.add(**transition(0, state=given, next_state=given))
    assert torch.equal(buffer.sample(1)["state"][FRONT], given[FRONT])


def test_a_missing_next_state_is_the_next_state_that_is_added():
    buffer, reused = make(3, optimize_memory=True), state(0)
    for number in (0, 1, 7):
        for key, value in state(number).items():
            reused[key].copy_(value)
        buffer.add(**transition(number, state=reused, next_state=None, done=number == 1))
        if number == 0:
            with pytest.raises(RuntimeError, match="empty buffer"):
                buffer.sample(1)
    assert len(buffer) == 3 and contents(buffer) == [(0, 1, 0, 0), (1, 7, 1, 0)]
    buffer.add(**transition(8))
    assert contents(buffer) == [(1, 7, 1, 0), *chain(7, 9)]
    with pytest.raises(ValueError, match="only with optimize_memory"):
        make().add(**transition(0, next_state=None))


def test_complementary_info_has_the_first_transition_s_keys(caplog):
    buffer = make()
    for number in range(3):
        info = {"force": torch.tensor([[number, 1]]), "by_person": True, "n": number}
        buffer.add(**transition(number), complementary_info=info | ({"new": 1} if number else {}))
    assert caplog.text.count("leaves out ['new']") == 1
    for lacking in (None, {"n": 1}):
        with pytest.raises(SignatureError, match="force"):
            buffer.add(**transition(3), complementary_info=lacking)
    batch = buffer.sample(3)
    numbers = batch["reward"]
    wanted = {"force": torch.stack([numbers, torch.ones(3)], 1), "by_person": torch.ones(3)}
    torch.testing.assert_close(batch[INFO], wanted | {"n": numbers})

    without = make(steps=1)
    without.add(**transition(1), complementary_info=info)
    assert contents(without) == chain(0, 2) and without.sample(1)[INFO] is None


def test_the_default_augmentation_shifts_each_image_by_up_to_4_pixels():
    buffer = make(400, use_drq=True)
    for _ in range(400):
        buffer.add(**transition(0, next_state=state(0)))
    batch = buffer.sample(400)
    rows, columns = torch.arange(8)[:, None], torch.arange(6)
    shifted = [
        state(0)[FRONT][:, :, (rows + down).clamp(0, 7), (columns + right).clamp(0, 5)]
        for down in range(-4, 5)
        for right in range(-4, 5)
    ]
    images = batch["state"][FRONT], batch["next_state"][FRONT]
    assert torch.equal(torch.cat(images).unique(dim=0), torch.cat(shifted).unique(dim=0))
    assert not torch.equal(*images) and not batch["state"][JOINTS].any()
    buffer.use_drq = False
    assert rows_in(buffer.sample(2)) == {(0, 0, 0, 0)}


def test_another_augmentation_gets_all_images_as_floats_in_one_call():
    calls = []
    buffer = make(
        steps=5, use_drq=True, image_augmentation_function=lambda x: calls.append(x) or -x
    )
    batch = buffer.sample(4)
    assert [images.shape for images in calls] == [(16, 3, 8, 6)]
    for side in ("state", "next_state"):
        batch[side] |= {key: -batch[side][key] for key in (FRONT, WRIST)}
    assert rows_in(batch) <= set(chain(0, 5))


@pytest.mark.parametrize("async_prefetch", [False, True])
def test_an_iterator_grows_with_the_buffer_and_sees_new_transitions(async_prefetch):
    buffer = make(4)
    with pytest.raises(RuntimeError, match="empty buffer"):
        next(buffer.get_iterator(3, async_prefetch))
    batches, sizes = buffer.get_iterator(3, async_prefetch), []
    for number in range(8):
        buffer.add(**transition(number))
        sizes.append(len(next(batches)["done"]))
    assert sizes == [1, 2, 3, 3, 3, 3, 3, 3]
    later = [rows_in(next(batches)) for _ in range(30)][5:]
    assert sorted(set().union(*later)) == chain(4, 8)
    threads = [thread for thread in threading.enumerate() if "prefetch" in thread.name]
    assert len(threads) == async_prefetch
    batches.close()
    for thread in threads:
        thread.join()


@pytest.mark.slow
def test_batches_go_to_the_device_and_follow_torch_s_seed():
    def draws():
        torch.manual_seed(1)
        return make(steps=20).sample(20)["reward"].tolist()

    assert draws() == draws()
    batch = make(steps=2, device="meta", use_drq=True).sample(2)
    tensors = [*batch["state"].values(), batch["done"], batch["truncated"], batch["action"]]
    assert {(tensor.device.type, tensor.dtype) for tensor in tensors} == {("meta", torch.float32)}


def test_threads_can_add_together():
    buffer = make(40)

    def add(start):
        for number in range(start, start + 10):
            buffer.add(**transition(number))

    threads = [threading.Thread(target=add, args=[start]) for start in (0, 10, 20, 30)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert contents(buffer) == chain(0, 40)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"capacity": 0}, ValueError, "greater than 0"),
        ({"capacity": "many"}, TypeError, "capacity"),
        ({"storage_device": "cuda:0"}, ValueError, "shared memory"),
        ({"device": "gpu"}, RuntimeError, "gpu"),
        ({"images": "jpeg"}, ValueError, "a Jpeg or None"),
        ({"image_augmentation_function": "shift"}, TypeError, "a function"),
        ({"use_drq": "no"}, TypeError, "use_drq"),
        ({"table": Table("online", max_size=20)}, TypeError, "live table"),
    ],
)
def test_a_bad_argument_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        make(**options)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("device", "gpu", "gpu"),
        ("image_augmentation_function", "shift", "a function"),
        ("use_drq", "no", "use_drq"),
        ("optimize_memory", "no", "optimize_memory"),
    ],
)
def test_a_bad_assignment_is_refused_and_changes_nothing(name, value, words):
    buffer = make()
    before = getattr(buffer, name)
    with pytest.raises((RuntimeError, TypeError), match=words):
        setattr(buffer, name, value)
    assert getattr(buffer, name) == before


def test_what_it_lacks_of_lerobot_s_attributes_is_refused():
    buffer = make()
    for name in ("capacity", "size", "storage_device", "position", "rewards"):
        with pytest.raises(AttributeError):
            setattr(buffer, name, 0)
    with pytest.raises(AttributeError, match="no arrays"):
        _ = buffer.states


@pytest.mark.parametrize("is_shared", [False, True])
def test_what_a_killed_process_added_stays(shared, is_shared):
    buffer = make(steps=2, table=shared() if is_shared else None)

    def add_and_die(steps):
        for step in steps:
            buffer.add(**step)
        os.kill(os.getpid(), signal.SIGKILL)

    steps = [transition(number) for number in (10, 11)]
    child = multiprocessing.get_context("fork").Process(target=add_and_die, args=[steps])
    child.start()
    child.join()
    buffer.add(**transition(2))
    assert contents(buffer) == chain(0, 3) + chain(10, 12)


def test_a_new_buffer_finds_a_table_s_transitions_by_its_name(shared):
    table = shared(items=Transitions(discount=0))
    reader = make(table="online")
    assert len(reader) == 0
    make(steps=3, table=table)
    assert contents(reader) == contents(make(table="online")) == chain(0, 3)


@pytest.mark.parametrize(
    ("declared", "options", "words"),
    [
        ({"items": Windows(2)}, {}, "single steps"),
        ({"items": Transitions(3)}, {}, "single steps"),
        ({"items": Transitions(frame_stack=2)}, {}, "single steps"),
        ({"rate_limiter": rate_limiters.MinSize(5)}, {}, "never wait"),
        ({"max_times_sampled": 2}, {}, "never wait"),
        ({"max_size": 30}, {}, "same size"),
        ({}, {"images": Jpeg()}, "its own compressing"),
    ],
)
def test_a_table_that_would_behave_otherwise_is_refused(shared, declared, options, words):
    with pytest.raises(ValueError, match=words):
        make(table=shared(**declared), **options)


@pytest.mark.parametrize(("first", "second"), [("uint8", None), (None, "uint8")])
def test_the_buffers_of_a_table_must_agree_on_images(shared, first, second):
    table = shared()
    early, writer = make(table=table, images=second), make(steps=1, table=table, images=first)
    for call in (lambda: make(table=table, images=second), lambda: early.add(**transition(1))):
        with pytest.raises(SignatureError, match="the same images="):
            call()
    writer.optimize_memory = True
    with pytest.raises(ValueError, match="a kill would lose"):
        writer.add(**transition(1, next_state=None))
    assert contents(writer) == chain(0, 1)


def frames(episodes, done=None):
    """Stands for a data set."""
    return [
        {key: value[0] for key, value in state(number).items()}
        | {"action": torch.tensor([number, 0.0]), "next.reward": torch.tensor(float(number))}
        | {"episode_index": torch.tensor(episode), f"{INFO}.n": torch.tensor(number)}
        | ({} if done is None else {"next.done": torch.tensor(number in done)})
        for number, episode in enumerate(episodes)
    ]


def load(dataset, **options):
    plain = {"device": "cpu", "state_keys": [WRIST, JOINTS, FRONT], "use_drq": False}
    return ReplayBuffer.from_lerobot_dataset(dataset, **plain | options)


def test_a_data_set_s_episodes_end_in_their_last_frames():
    buffer = load(frames([0, 0, 1, 1]))
    assert buffer.capacity == 4
    assert contents(buffer) == [(0, 1, 0, 0), (1, 1, 1, 0), (2, 3, 0, 0), (3, 3, 1, 0)]
    batch = buffer.sample(4)
    assert torch.equal(batch[INFO]["n"], batch["reward"])
    flagged = frames([0, 0, 1, 1], done=[2])
    for frame in flagged:
        frame[FRONT] = (255 * frame[FRONT]).round().byte()  # as videos give them
    assert contents(load(flagged)) == [(0, 1, 0, 0), (1, 1, 0, 0), (2, 2, 1, 0), (3, 3, 0, 0)]


def test_a_data_set_that_cannot_be_loaded_whole_and_once_is_refused(shared):
    dataset, table = frames([0, 0, 1]), shared()
    assert load(dataset, table=table).capacity == 20
    for options, words in [
        ({"capacity": 2}, "has 3 frames"),
        ({"state_keys": None}, "state_keys"),
        ({"state_keys": ["observation.top"]}, "needs 'observation.top'"),
        ({"table": table}, "3 transitions already"),
    ]:
        with pytest.raises(ValueError, match=words):
            load(dataset, **options)
    assert len(table) == 3
    with pytest.raises(ValueError, match="buffer is empty"):
        make().to_lerobot_dataset("a/b")
