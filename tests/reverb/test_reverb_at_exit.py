"""Writers and iterators in exit handlers, and in daemon threads while the process ends."""

import subprocess
import threading
import time

import pytest
from reverb_support import drain
from support import make_table, python_command, run_python

import shmreplay as reverb

PRELUDE = """
    import atexit, itertools, sys, threading
    import numpy as np
    import shmreplay as reverb

    address, table = sys.argv[1:]

    def write(numbers, after_each=lambda: None):
        writer = reverb.Client(address).trajectory_writer(1)
        for number in numbers:
            writer.append(number)
            writer.create_item(table, 1, writer.history[-1])
            after_each()
        writer.close()

    def be_impatient():
        from shmreplay.reverb import backlog

        backlog.EXIT_PATIENCE = backlog._SLICE = 0.02
        backlog.MOST_ITEMS = 50
"""


def test_an_exit_handlers_items_all_go_in(client, fresh):
    table = fresh("short_queue")
    program = PRELUDE + "\n    atexit.register(write, range(20))"
    with subprocess.Popen(python_command(program, client.server_address, table)) as process:
        items = client.sample(table, 20, timeout_ms=20_000)
        assert [int(steps[0].data[0]) for steps in items] == list(range(20))
    assert process.returncode == 0


def test_an_exit_handler_is_told_of_an_item_that_cannot_go_in(client, fresh):
    table = fresh("short_queue")
    program = PRELUDE + "\n    be_impatient(); atexit.register(write, range(20))"
    assert "DeadlineExceededError" in run_python(program, client.server_address, table).stderr
    assert drain(client, table) == [[0], [1]]


def test_an_exit_handler_can_read_with_old_iterators_and_new_ones(module_server, client, fresh):
    table = fresh("queue")
    module_server.attach(table).extend(list(range(10)))
    program = (
        PRELUDE
        + """
    @atexit.register
    def read():
        print(next(prefetched).data)
        prefetched.close()
        dataset = reverb.TrajectoryDataset(address, table, "int64", (), 1)
        print(next(iter(dataset.batch(2))).data.shape, next(iter(dataset)).data.shape)

    prefetched = reverb.attach(f"{address}/{table}").batches(1, prefetch=1)
    """
    )
    result = run_python(program, module_server.name, table)
    assert (result.stdout, result.stderr) == ("[array(0)]\n(2,) ()\n", "")


@pytest.mark.parametrize("has_reader", [False, True])
def test_a_daemon_threads_writer_does_not_keep_the_process(module_server, fresh, has_reader):
    table = fresh("short_queue")
    queue = module_server.attach(table)

    def read_slowly():
        for _ in queue.batches(1) if has_reader else ():
            time.sleep(0.002)  # so that the backlog never empties by itself

    reader = threading.Thread(target=read_slowly)
    reader.start()
    program = (
        PRELUDE
        + """
    be_impatient()
    written = threading.Semaphore(0)
    threading.Thread(target=write, args=[itertools.count(), written.release], daemon=True).start()
    for _ in range(40):
        written.acquire()
    """
    )
    try:
        errors = run_python(program, module_server.name, table).stderr
    finally:
        queue.finish()
        reader.join()
    assert "Traceback" not in errors
    assert has_reader or errors.count("have not gone into table") == 1


def test_daemon_threads_that_read_datasets_let_the_process_end(serve):
    signature = {"x": reverb.Spec((1 << 16,), "uint8"), "name": reverb.Spec((), str)}
    table = make_table("t", signature)
    program = (
        PRELUDE
        + """
    reverb.Client(address).insert({"x": np.zeros(1 << 16, "uint8"), "name": "a"}, {table: 1})
    dataset = reverb.TrajectoryDataset.from_table_signature(address, table, 1)
    prefetched = reverb.attach(f"{address}/{table}").batches(8, prefetch=2)

    def read(elements, began):
        for _ in elements:
            began.set()

    for elements in (dataset, dataset.batch(8), prefetched):
        began = threading.Event()
        threading.Thread(target=read, args=[elements, began], daemon=True).start()
        began.wait()
    """
    )
    assert run_python(program, serve(table).name, "t").stderr == ""
