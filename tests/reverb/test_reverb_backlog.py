import gc
import multiprocessing
import subprocess
import threading
import tracemalloc

import numpy as np
import pytest
from reverb_support import drain, info, write_numbers
from support import python_command, run_python, wait_until

import shmreplay as reverb
from shmreplay.reverb import backlog


def read(client, table, count):
    return [int(steps[0].data[0]) for steps in client.sample(table, count, timeout_ms=30_000)]


def test_one_thread_can_queue_more_than_fits_and_then_sample_it(client, fresh):
    table, writer = fresh("short_queue"), client.trajectory_writer(1)
    write_numbers(writer, table, range(50))
    assert info(client, table).current_size == 2
    assert read(client, table, 50) == list(range(50))
    wait_until(lambda: "shmreplay writer" not in [one.name for one in threading.enumerate()])


def test_a_timeout_keeps_the_items_and_the_episode(client, fresh):
    table, writer = fresh("short_queue"), client.trajectory_writer(1)
    write_numbers(writer, table, range(5))
    writer.flush(3, timeout_ms=0)
    for call in (lambda: writer.flush(2, timeout_ms=0), lambda: writer.end_episode(timeout_ms=5)):
        with pytest.raises(reverb.DeadlineExceededError, match=f"3 items wait for table '{table}'"):
            call()
    assert writer.episode_steps == 5
    assert read(client, table, 5) == list(range(5))
    writer.end_episode()
    assert writer.episode_steps == 0


def test_a_blocked_table_does_not_hold_up_another(client, fresh):
    blocked, free, writer = fresh("short_queue"), fresh("queue"), client.trajectory_writer(1)
    write_numbers(writer, blocked, range(3))
    write_numbers(writer, free, [3])
    assert drain(client, free) == [[3]]
    assert read(client, blocked, 3) == [0, 1, 2]


@pytest.mark.parametrize(("size", "most"), [(1, backlog.MOST_ITEMS), (1 << 20, 64)])
def test_a_writers_memory_stays_flat_with_no_reader(module_server, client, fresh, size, most):
    table, writer, created = fresh("short_queue"), client.trajectory_writer(1), []

    def write():
        with pytest.raises(reverb.TableFinishedError):
            for number in range(10 * most):
                write_numbers(writer, table, [np.zeros(size, "uint8")])
                created.append(number)

    thread = threading.Thread(target=write)
    thread.start()
    wait_until(lambda: len(created) >= 2 + most)
    tracemalloc.start()
    thread.join(0.2)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    module_server.attach(table).finish()
    thread.join()
    assert len(created) == 2 + most
    assert grown < 4 << 20


def test_closing_or_dropping_a_writer_loses_nothing(client, fresh):
    for end in (reverb.TrajectoryWriter.close, id):
        table, writer = fresh("short_queue"), client.trajectory_writer(1)
        write_numbers(writer, table, range(6))
        end(writer)
        del writer
        gc.collect()
        assert read(client, table, 6) == list(range(6))


def test_an_error_reaches_the_writer_and_its_items_outlast_it(module_server, client, fresh):
    table, writer = fresh("short_queue"), client.trajectory_writer(1)
    write_numbers(writer, table, range(4))
    module_server.attach(table).finish()
    with pytest.raises(reverb.TableFinishedError):
        writer.flush()
    client.reset(table)
    writer.flush()
    assert drain(client, table) == [[2], [3]]


def test_stopping_the_server_releases_a_flush(serve):
    server = serve(reverb.Table.queue("q", 1))
    writer = server.localhost_client().trajectory_writer(1)
    write_numbers(writer, "q", range(2))
    stopping = threading.Thread(target=server.stop)
    stopping.start()
    with pytest.raises(reverb.ServerStoppedError):
        writer.flush()
    stopping.join()


def test_ctrl_c_leaves_a_with_block_at_once(client, fresh):
    table = fresh("short_queue")
    with pytest.raises(KeyboardInterrupt), client.trajectory_writer(1) as writer:
        write_numbers(writer, table, range(3))
        raise KeyboardInterrupt
    assert read(client, table, 3) == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_child_neither_repeats_its_parents_items_nor_loses_its_own(client, fresh):
    table, writer = fresh("short_queue"), client.trajectory_writer(1)
    write_numbers(writer, table, range(5))
    arguments = (writer, table, range(5, 10))
    child = multiprocessing.get_context("fork").Process(target=write_numbers, args=arguments)
    child.start()
    assert sorted(read(client, table, 10)) == list(range(10))
    child.join()
    writer.flush()
    assert (child.exitcode, drain(client, table)) == (0, [])


ENDS_WITH_A_BACKLOG = """
    import contextlib, sys
    import shmreplay as reverb
    from shmreplay.reverb import backlog

    backlog.EXIT_PATIENCE = backlog._SLICE = 0.01
    address, table, ending = sys.argv[1:]
    server = address == "own" and reverb.Server([reverb.Table.queue(table, 2)])
    writer = reverb.Client(server.name if server else address).trajectory_writer(1)
    for number in range(5):
        writer.append(number)
        writer.create_item(table, 1, writer.history[-1])
    if ending == "gives up":
        with contextlib.suppress(reverb.DeadlineExceededError):
            writer.flush(timeout_ms=1)
    writer.close()
"""


def test_a_process_stays_until_a_closed_writers_items_are_in(client, fresh):
    table = fresh("short_queue")
    command = python_command(ENDS_WITH_A_BACKLOG, client.server_address, table, "closes")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "holds up the exit: 3 items wait" in process.stderr.readline()
        assert read(client, table, 5) == list(range(5))
    assert process.returncode == 0


def test_a_process_ends_if_it_gave_up_or_takes_the_server_with_it(client, fresh):
    for address, ending in [(client.server_address, "gives up"), ("own", "closes")]:
        result = run_python(ENDS_WITH_A_BACKLOG, address, fresh("short_queue"), ending)
        assert "3 items have not gone into table" in result.stderr
