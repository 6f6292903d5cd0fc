"""What `install` does short of TensorFlow. with_tensorflow/ has the rest."""

import threading
import time

import numpy as np
import pytest
from reverb_support import info, step, write_numbers
from support import run_python

import shmreplay
from shmreplay.common.arguments import Deadline
from shmreplay.errors import DeadlineExceededError, ServerStoppedError, TableNotFoundError
from shmreplay.integrations.reverb import feeds
from shmreplay.reverb.sampler import TrajectoryBatches

FINDING = """
import importlib.util, multiprocessing, os, subprocess, sys
from shmreplay.integrations.reverb import install

def found():
    return importlib.util.find_spec("reverb").origin.split(os.sep)[-2]

if __name__ == "__main__":
    with open("reverb.py", "w"):
        pass
    install()
    print(found())
    install(compress=True)
    install(compress=True)
    print(found(), os.environ["PYTHONPATH"].count("search_path"), "tensorflow" in sys.modules)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(found))
    code = "import importlib.util as u; print(u.find_spec('reverb').origin.split('/')[-2])"
    print(subprocess.check_output([sys.executable, "-c", code], text=True, cwd="/"))
"""


def test_this_process_and_its_children_find_ours_first(tmp_path):
    (tmp_path / "program.py").write_text(FINDING)
    run = "import subprocess, sys; subprocess.run([sys.executable, 'program.py'], check=True)"
    words = run_python(run, cwd=tmp_path).stdout.split()
    assert words == ["plain", "compressed", "1", "False", "compressed", "compressed"]


def test_errors_name_the_remedy():
    code = """
import sys, types
from shmreplay.integrations.reverb import install

def tell(call):
    try:
        call()
    except Exception as error:
        print(type(error).__name__, error)

sys.modules["reverb"] = types.ModuleType("reverb")
tell(install)
del sys.modules["reverb"]
tell(lambda: install(compress=["observation"]))
install()
sys.modules["tensorflow"] = None
tell(lambda: __import__("reverb.client"))
"""
    too_late, no_bool, no_tensorflow = run_python(code).stdout.splitlines()
    assert too_late.startswith("RuntimeError") and "call install() before" in too_late
    assert no_bool.startswith("TypeError compress must be True or False")
    assert no_tensorflow.endswith("pip install 'shmreplay[reverb]'")


def numbers_of(client, table, kind=shmreplay.TrajectoryDataset, shape=(), **options):
    return kind(client.server_address, table, ["int64"], [shape], 1, **options)


def fill(client, table, numbers):
    with client.trajectory_writer(1) as writer:
        write_numbers(writer, table, numbers)


def answers_of(feed):
    """Yields the last leaf of each answer. Any call may run out of its slice on a busy machine."""
    while True:
        try:
            yield feed()[-1].tolist()
        except DeadlineExceededError:
            continue
        except (StopIteration, shmreplay.TableFinishedError):
            return


def until_the_end(feed):
    return list(answers_of(feed))


def test_a_feed_returns_while_it_waits_and_keeps_what_it_has_drawn(client, fresh):
    table = fresh("queue")
    feed = feeds.batch_feed(numbers_of(client, table), 4, True)
    fill(client, table, range(3))
    while info(client, table).current_size:
        with pytest.raises(DeadlineExceededError):
            feed()
    fill(client, table, range(3, 9))
    assert next(answers_of(feed)) == [0, 1, 2, 3]
    assert info(client, table).current_size == 5


def test_a_timeout_spans_the_slices_of_a_wait(client, fresh):
    table = fresh("queue")
    fill(client, table, range(5))
    feed = feeds.batch_feed(numbers_of(client, table, rate_limiter_timeout_ms=250), 4, False)
    began = time.monotonic()
    assert until_the_end(feed) == [[0, 1, 2, 3], [4]]
    assert time.monotonic() - began >= 0.25


def test_a_batch_that_was_ready_starts_the_timeout_afresh(client, fresh):
    table, day = fresh("step_queue"), 24 * 3600
    dtypes, shapes = ["float32", "float64"], [(2,), ()]
    dataset = shmreplay.TrajectoryDataset(
        client.server_address, table, dtypes, shapes, 1, rate_limiter_timeout_ms=1000 * day
    )
    sampler = feeds.SlicedSampler(dataset)
    batches = TrajectoryBatches(sampler, 1, False, feeds.SLICE)
    client.insert(step(0), {table: 1.0})
    next(batches)
    sampler._wait = Deadline(0)  # as if a wait had all but used up its day
    client.insert(step(1), {table: 1.0})
    assert next(batches).data[1].tolist() == [1]
    with pytest.raises(DeadlineExceededError):
        next(batches)


def test_a_chunk_is_within_what_may_be_in_flight_and_max_samples(client, fresh):
    table = fresh("step_queue")
    for number in range(9):
        client.insert(step(number), {table: 1.0})
    dtypes, shapes = ["float32", "float64"], [(2,), ()]
    dataset = shmreplay.TrajectoryDataset(
        client.server_address, table, dtypes, shapes, 1, max_samples=7
    )
    assert until_the_end(feeds.chunk_feed(dataset, 3)) == [[0, 1, 2], [3, 4, 5], [6]]
    assert info(client, table).current_size == 2


@pytest.mark.parametrize("of_steps", [False, True])
def test_items_of_varying_length_come_in_runs_of_one_shape(client, fresh, of_steps):
    table, items = fresh("queue"), [[0, 1], [2], [3], [4, 5], [6, 7], [8]]
    with client.writer(2) as writer:
        for item in items:
            writer.append_sequence(np.array(item))
            writer.create_item(table, len(item), 1.0)
    kind = shmreplay.TimestepDataset if of_steps else shmreplay.TrajectoryDataset
    dataset = numbers_of(client, table, kind, () if of_steps else (None,), max_samples=6)
    runs = [[[0, 1]], [[2], [3]], [[4, 5], [6, 7]], [[8]]]
    steps = [[0, 1], [2, 3], [4, 5, 6, 7, 8]]
    assert until_the_end(feeds.chunk_feed(dataset, 4)) == (steps if of_steps else runs)


def test_many_waiting_feeds_still_take_less_than_a_batch(client, fresh):
    table, done = fresh("queue"), threading.Event()

    def read():
        feed = feeds.batch_feed(numbers_of(client, table), 50, True)
        while not done.is_set():
            with pytest.raises(DeadlineExceededError):
                feed()

    readers = [threading.Thread(target=read) for _ in range(8)]
    for reader in readers:
        reader.start()
    time.sleep(0.05)
    fill(client, table, range(5))
    deadline = time.monotonic() + 10
    while info(client, table).current_size and time.monotonic() < deadline:
        time.sleep(0.01)
    left = info(client, table).current_size
    done.set()
    for reader in readers:
        reader.join()
    assert left == 0


def connecting(address):
    dataset = shmreplay.TrajectoryDataset(address, "q", ["int64"], [()], 1)
    return feeds.ConnectingFeed(dataset, lambda dataset: feeds.chunk_feed(dataset, 1))


def test_a_feed_waits_for_its_server_in_slices_and_knows_why_it_stopped(
    server_name, serve, monkeypatch
):
    feed = connecting(server_name)
    monkeypatch.setattr(feeds, "CONNECT_TIMEOUT", 0)
    with pytest.raises(TableNotFoundError, match="no server has appeared"):
        connecting(server_name)()
    with pytest.raises(DeadlineExceededError):
        feed()
    server = serve(shmreplay.Table.queue("q", 5), name=server_name)
    fill(server.localhost_client(), "q", [3])
    assert next(answers_of(feed)) == [3]
    attachment = server.attach("q")._attached()
    server.stop()
    with pytest.raises(ServerStoppedError):
        feed()
    feeds.stopped_on_purpose.add(attachment)
    with pytest.raises(StopIteration):
        feed()
