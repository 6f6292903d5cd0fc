"""The replay for DreamerV3, against the contract that DreamerV3's loop relies on."""

import gc
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from support import run_python, wait_until, with_own_mounts

from shmreplay import CheckpointError, SignatureError
from shmreplay.coordinator import registry
from shmreplay.integrations.dreamer import Replay


def step(number, worker=0):
    return {
        "number": np.int64(number),
        "worker": np.int32(worker),
        "image": np.full((32, 32, 3), number % 256, np.uint8),
        "is_first": np.bool_(number % 7 == 0),
        "is_last": np.bool_(False),
        "dyn/deter": np.zeros(4, np.float32),
        "log/image": np.zeros(number % 3),
    }


def fill(replay, steps, workers=1, first=0):
    for number in range(first, first + steps):
        for worker in range(workers):
            replay.add(step(number, worker), worker)


def assert_consecutive(batch):
    numbers = batch["number"]
    assert (numbers == numbers[:, :1] + np.arange(numbers.shape[1])).all()
    assert (batch["worker"] == batch["worker"][:, :1]).all()
    assert (batch["image"][:, :, 5, 5, 1] == numbers % 256).all()


def test_sequences_their_boundaries_and_the_statistics():
    replay = Replay(5, 2e1, compress=True)
    assert len(replay) == replay.stats()["items"] == 0
    for number in range(12):
        fill(replay, 1, workers=3, first=number)
        assert len(replay) == min(20, 3 * max(0, number - 3))
    batch = replay.sample(300)
    assert set(batch) == set(step(0)) - {"log/image"} | {"stepid"}
    assert batch["stepid"].shape == (300, 5, 20)
    assert_consecutive(batch)
    assert len({(row[0], row[1]) for row in np.c_[batch["number"][:, 0], batch["worker"]]}) == 20
    starts = batch["number"] % 7 == 0
    assert batch["is_first"][:, 0].all()
    assert (batch["is_first"][:, 1:] == starts[:, 1:]).all()
    assert (batch["is_last"] == np.c_[starts[:, 1:], np.zeros(300, bool)]).all()

    replay.sample(4, "report")
    stats = replay.stats()
    assert (stats["inserts"], stats["samples"], stats["streams"]) == (24, 300, 3)
    assert stats["replay_ratio"] == 5 * 300 / 24
    assert stats["ram_gb"] > 0
    assert replay.stats()["samples"] == 0


def test_a_late_update_that_starts_inside_its_windows_reaches_every_sequence():
    replay = Replay(4, 30)
    fill(replay, 12, workers=2)
    batch = replay.sample(3)
    fill(replay, 2, workers=2, first=12)
    numbers, workers = batch["number"][:, 1:], batch["worker"][:, 1:]
    latents = np.repeat((numbers + 100 * workers + 1)[..., None], 4, axis=2)
    replay.update({"stepid": batch["stepid"][:, 1:], "dyn/deter": latents})
    assert replay.stats()["updates"] == 9

    later = replay.sample(200)
    names = later["number"] + 100 * later["worker"] + 1
    expected = np.where(np.isin(names, latents), names, 0)
    np.testing.assert_array_equal(later["dyn/deter"][..., 0], expected)

    fill(replay, 40, workers=2, first=14)
    replay.update({"stepid": batch["stepid"][:, 1:], "dyn/deter": latents})
    assert not replay.sample(200)["dyn/deter"].any()

    with pytest.raises(SignatureError, match="not mutable"):
        replay.update({"stepid": batch["stepid"], "number": batch["number"]})
    with pytest.raises(ValueError, match="no priority"):
        replay.update({"stepid": batch["stepid"], "priority": np.ones((3, 4))})
    with pytest.raises(ValueError, match="stepid must be"):
        replay.update({"stepid": batch["stepid"][0], "dyn/deter": latents})
    with pytest.raises(ValueError, match="consecutive"):
        replay.update({"stepid": batch["stepid"][:, ::2], "dyn/deter": latents[:, :2]})
    with pytest.raises(ValueError, match="the same steps"):
        replay.update({"stepid": batch["stepid"], "dyn/deter": latents})
    with pytest.raises(SignatureError, match="extra"):
        replay.add(step(0) | {"extra": 1})


def test_training_batches_take_new_steps_first_and_once():
    replay = Replay(3, 16, online=True)
    fill(replay, 10, workers=2)
    replay.sample(5, "report")
    first, second = replay.sample(4), replay.sample(4)
    assert first["number"][:, 0].tolist() == [1, 1, 4, 4]
    assert first["worker"][:, 0].tolist() == [0, 1, 0, 1]
    assert second["number"][:2, 0].tolist() == [7, 7]
    assert_consecutive(second)
    replay.update({"stepid": second["stepid"][:1], "dyn/deter": np.ones((1, 3, 4))})
    later = replay.sample(100)
    expected = (later["number"] >= 7) & (later["worker"] == 0)
    np.testing.assert_array_equal(later["dyn/deter"].all(axis=2), expected)

    fill(replay, 30, workers=2, first=10)  # most of the queue is evicted before it is read
    assert replay.sample(6)["number"][:, 0].tolist() == [31, 31, 34, 34, 37, 37]


def test_a_run_resumes_with_its_latents(tmp_path):
    replay = Replay(3, 100, tmp_path / "replay")
    replay.load(replay.save())  # as a new run does, before any step
    fill(replay, 20)
    replay.save()
    batch = replay.sample(200)
    replay.update({"stepid": batch["stepid"], "dyn/deter": np.ones((200, 3, 4))})
    replay.load(replay.save())
    assert len(replay) == 18

    resumed = Replay(3, 100, str(tmp_path / "replay"), compress=True)
    resumed.load(None, amount=10)
    assert len(resumed) == 10
    assert resumed.sample(50)["dyn/deter"].all()
    fill(resumed, 5, first=1000)
    assert_consecutive(resumed.sample(100))
    assert len(resumed) == 13

    longer = Replay(4, 100)
    with pytest.raises(CheckpointError, match="length"):
        longer.load(directory=tmp_path / "replay")
    fill(longer, 4)
    with pytest.raises(CheckpointError, match="length"):
        longer.load(directory=tmp_path / "replay")
    assert len(longer) == 1


def run(folder, first, steps, **loading):
    """Adds steps from that number on to a new replay, which loads only if asked to, and saves."""
    replay = Replay(3, 1000, folder)
    if loading:
        replay.load(**loading)
    fill(replay, steps, first=first)
    replay.save()
    return replay


def first_numbers(replay):
    """Where each sequence starts, oldest first."""
    data = replay._table.get(replay._table.keys()).data
    assert_consecutive(data)
    return data["number"][:, 0].tolist()


def loaded(folder):
    replay = Replay(3, 1000, folder)
    replay.load()
    return first_numbers(replay)


def write_chunk(folder, name, numbers, step_id="stepid"):
    steps = [step(number) for number in numbers]
    arrays = {key: [one[key] for one in steps] for key in steps[0] if key != "log/image"}
    np.savez(folder / name, **arrays, **{step_id: np.zeros((len(steps), 16), np.uint8)})


@pytest.mark.parametrize("earlier", ["checkpoint", "chunks"])
def test_a_run_that_never_loads_keeps_an_earlier_runs_steps(earlier, tmp_path):
    if earlier == "chunks":
        write_chunk(tmp_path, "20260101-a-b-101.npz", range(101))
    else:
        run(tmp_path, 0, 101)
    second = run(tmp_path, 200, 5)
    fill(second, 1, first=205)
    second.save()
    assert len(second) == 4
    both = [*range(99), *range(200, 204)]
    assert loaded(tmp_path) == both

    second.load()
    second.load()
    assert sorted(first_numbers(second)) == both
    run(tmp_path, 300, 3, data=None)
    assert loaded(tmp_path) == [*both, 300]
    assert not list(tmp_path.glob("shmreplay-run-*"))


def test_a_run_that_loads_only_some_keeps_the_rest(tmp_path):
    run(tmp_path, 0, 22)
    second = run(tmp_path, 100, 3, amount=5)
    assert first_numbers(second) == [*range(15, 20), 100]
    assert loaded(tmp_path) == [*range(20), 100]
    second.load()
    assert sorted(first_numbers(second)) == [*range(20), 100]


def test_loading_a_part_again_and_again_repeats_no_sequence(tmp_path):
    run(tmp_path, 0, 22)
    second = run(tmp_path, 100, 3, amount=5)
    for _ in range(3):
        second.load(amount=5)
        assert sorted(first_numbers(second)) == [*range(15, 20), 100]
    second.load()
    assert sorted(first_numbers(second)) == [*range(20), 100]


def test_two_runs_in_one_folder_keep_each_others_steps(tmp_path):
    one = run(tmp_path, 0, 4)
    run(tmp_path, 100, 3, data=None)
    fill(one, 1, first=4)
    one.save()
    assert sorted(loaded(tmp_path)) == [0, 1, 2, 100]


def test_a_released_save_loads_with_its_latents(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("dreamer-save.zip"), tmp_path)
    replay = Replay(3, 100, tmp_path)
    replay.load()
    assert first_numbers(replay) == np.repeat(range(6), 2).tolist()
    batch = replay.sample(50)
    assert (batch["dyn/deter"] == batch["number"][..., None]).all()


def test_chunks_of_older_releases_give_each_written_step_once(tmp_path, caplog):
    write_chunk(tmp_path, "20230101-a-0-3.npz", [0, 1, 2, 77, 77, 77], "id")
    write_chunk(tmp_path, "20230101-a-b-6.npz", range(6), "id")  # the same chunk, saved again
    write_chunk(tmp_path, "20230102-b-0-3.npz", [6, 7, 8, 77, 77, 77], "id")
    write_chunk(tmp_path, "20230103-c-0-9.npz", [50, 51, 52], "id")
    replay = Replay(3, None, tmp_path)
    replay.load()
    fill(replay, 3, first=20)
    assert first_numbers(replay) == [*range(7), 20]
    assert "fewer steps than the 9" in caplog.text


def test_a_replay_that_filled_its_room_loads_into_the_same_room(tmp_path):
    program = """
        import sys
        import numpy as np
        from shmreplay import OutOfSpaceError
        from shmreplay.integrations.dreamer import Replay

        replay, random = Replay(4, 100_000, sys.argv[1], compress=True), np.random.default_rng(0)
        replay.load()
        try:
            while not len(replay) or sys.argv[2] == "fill":
                replay.add({"image": random.integers(0, 16, (64, 64), np.uint8)})
        except OutOfSpaceError:
            replay.save()
        print(len(replay))
    """
    prefix = with_own_mounts(**{"/dev/shm": "24m"})
    saved, found = (run_python(program, tmp_path, job, prefix=prefix) for job in ("fill", "load"))
    assert int(found.stdout) == int(saved.stdout) > 1000


def test_with_no_capacity_it_takes_memory_for_its_steps_only(tmp_path):
    replay = Replay(3, None, tmp_path)
    fill(replay, 12)
    replay.save()
    resumed = Replay(3, None, tmp_path)
    resumed.load()
    assert len(resumed) == 10
    assert max(one.stats()["ram_gb"] for one in (replay, resumed)) < 16 / 1024


def test_ctrl_c_as_it_is_collected_leaves_no_process_or_descriptor():
    program = """
        import gc, itertools, sys
        import psutil
        from shmreplay.integrations.dreamer import Replay

        def collect(interrupted_call):
            replay, calls = Replay(2), itertools.count()
            replay.add({"reward": 1.0})

            def interrupt(frame, event, _):
                if event == "call" and next(calls) == interrupted_call:
                    raise KeyboardInterrupt

            sys.settrace(interrupt)
            del replay
            sys.settrace(None)
            gc.collect()
            assert not psutil.Process().children(), interrupted_call
            return next(calls), psutil.Process().num_fds()

        sys.unraisablehook = lambda _: None
        calls, descriptors = collect(None)
        assert calls > 2
        for call in range(0, calls, 1 + calls // 12):
            assert collect(call)[1] == descriptors, call
    """
    run_python(program)


def test_assignments_are_obeyed_or_refused(tmp_path):
    replay = Replay(3, 100)
    replay.length, replay.capacity, replay.directory = 2, 4.0, tmp_path / "new"
    fill(replay, 10)
    replay.save()
    assert first_numbers(replay) == [5, 6, 7, 8]
    assert (tmp_path / "new" / "manifest.json").exists()
    for name, value in {"length": 3, "capacity": 5, "sampler": object()}.items():
        with pytest.raises(AttributeError, match=r"cannot change|uniformly"):
            setattr(replay, name, value)
    for name in ("online", "save_wait"):
        with pytest.raises(TypeError, match=name):
            Replay(3, **{name: "no"})
    with pytest.raises(TypeError, match="directory="):
        replay.load(tmp_path)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_samples_and_changes_nothing():
    replay = Replay(3, 100)
    fill(replay, 5)
    if not (child := os.fork()):
        try:
            ids = replay.sample(20)["stepid"]
            with pytest.raises(RuntimeError, match="make a new Replay"):
                replay.update({"stepid": ids, "dyn/deter": np.ones((20, 3, 4))})
            with pytest.raises(RuntimeError, match="make a new Replay"):
                replay.add(step(0), "a new worker")
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert not replay.sample(20)["dyn/deter"].any()


def test_it_takes_over_the_files_of_dreamers_own_replay(tmp_path, caplog):
    for part in range(3):
        for worker in range(2):
            steps = [step(number, worker) for number in range(4 * part, 4 * part + 4)]
            arrays = {key: [one[key] for one in steps] for key in steps[0] if key != "log/image"}
            name = f"20260101T00000{part}F{worker}-w{worker}p{part}-w{worker}p{part + 1}-4.npz"
            np.savez_compressed(tmp_path / name, stepid=np.zeros((4, 20), np.uint8), **arrays)
    (tmp_path / "20260101T000009F0-cut-short-4.npz").write_bytes(b"PK\x03\x04")
    replay = Replay(6, None, tmp_path)
    replay.load()
    assert len(replay) == 2 * 7
    assert_consecutive(replay.sample(100))
    assert "cannot be read" in caplog.text


def test_threads_and_the_end_of_its_server():
    def servers():
        return {server.name for server in registry.scan()}

    replay = Replay(5, 50_000_000)
    batches = []
    sampler = threading.Thread(target=lambda: batches.extend(replay.sample(2) for _ in range(50)))
    sampler.start()

    def add_steps(add, worker):
        for number in range(200):
            add(step(number, worker), worker)

    adders = [threading.Thread(target=add_steps, args=[replay.add, n]) for n in range(4)]
    for adder in adders:
        adder.start()
    for thread in [sampler, *adders]:
        thread.join()
    assert (len(replay), len(batches)) == (4 * 196, 50)
    for batch in batches:
        assert_consecutive(batch)

    name = replay._table._server
    assert name in servers()
    replay = None
    gc.collect()
    wait_until(lambda: name not in servers())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"selector": object()}, "no selector"),
        ({"directory": "gs://bucket/replay"}, "local folder"),
        ({"length": 0}, "length"),
        ({"capacity": -1}, "capacity"),
    ],
)
def test_what_it_cannot_do_is_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        Replay(**({"length": 3} | arguments))
