"""Saving and loading at exit, in signal handlers, and beside other saves and moving items."""

import contextlib
import os
import signal

import numpy as np
import pytest
from local_tables import LocalTables
from support import make_table, run_python

from shmreplay import DeadlineExceededError, Spec, _core, checkpoint
from shmreplay.checkpoint import folders, locks
from shmreplay.checkpointers import DefaultCheckpointer
from shmreplay.coordinator import finding, saver


@pytest.mark.parametrize("can_start_threads", [True, False])
def test_saving_and_loading_work_at_exit(tmp_path, can_start_threads):
    code = """
        import atexit, sys, threading
        from shmreplay import Server, Spec, Table

        def refuse(thread):  # as Python 3.12 does
            raise RuntimeError("can't create new thread at interpreter shutdown")

        if sys.argv[2] == "False":
            threading.Thread.start = refuse
        server = Server([Table.queue("queue", 5, signature=Spec((), "int64"))])
        queue = server.attach("queue")
        queue.insert(7)
        atexit.register(lambda: print(queue.sample(1, timeout=0).data, bool(server.checkpoint())))
        atexit.register(queue.load, sys.argv[1])
        atexit.register(queue.reset)
        atexit.register(queue.save, sys.argv[1])
    """
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    result = run_python(code, tmp_path / "saved", can_start_threads, env=environment)
    assert (result.stdout, result.stderr) == ("[7] True\n", "")


def test_a_signal_handler_is_refused_its_threads_path_and_can_save_to_any_other(
    local_table, tmp_path
):
    replay = local_table()
    replay.insert(1)
    path, similar = tmp_path / ("x" * 60), tmp_path / ("x" * 61)
    (tmp_path / "alias").symlink_to(tmp_path)
    refusals = []

    def on_signal(*_):
        for same in (path, tmp_path / "alias" / path.name):
            with pytest.raises(DeadlineExceededError, match="signal handler") as refusal:
                replay.save(same)
            refusals.append(refusal)
        replay.save(similar)

    previous = signal.signal(signal.SIGUSR1, on_signal)
    try:
        for _ in ("a new checkpoint", "one that exists"):
            checkpoint.save(
                [replay._attached()],
                path,
                progress=lambda *_: refusals or signal.raise_signal(signal.SIGUSR1),
            )
            assert refusals
            refusals.clear()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    for saved in (path, similar):
        checkpoint.Checkpoint(saved).table().verify()


@pytest.mark.parametrize("way", ["same path", "series"])
@pytest.mark.parametrize("has_locks", [True, False])
def test_a_load_beside_a_save_gives_one_of_the_two(tmp_path, monkeypatch, way, has_locks):
    table = make_table(signature=Spec((1 << 20,), "uint8"), max_size=16)
    server = LocalTables(table, table.replace("copy"))
    replay, copy = server.attach("replay"), server.attach("copy")
    if not has_locks:
        monkeypatch.setattr(locks, "folder_lock", lambda *_: contextlib.nullcontext(True))
    numbers = [1, 2, 3]

    def save_next(*_):
        if not numbers:
            return
        replay.extend(np.full((16, 1 << 20), numbers.pop(0), np.uint8))
        if way == "series":
            saver.add_checkpoint(DefaultCheckpointer(tmp_path)._policy(), [replay._attached()], max)
        else:
            replay.save(tmp_path)

    save_next()
    checkpoint.load(copy._attached(), tmp_path, progress=save_next)
    assert np.unique(copy.get(copy.keys()).data[:, -1]).tolist() == [1 if has_locks else 3]
    assert len(copy) == 16
    numbers.append(4)
    save_next()
    assert len(list(tmp_path.rglob("shmreplay-*"))) == 1
    assert len(folders.series(str(tmp_path))) == (way == "series")


def test_tables_are_saved_in_the_servers_order_so_a_moving_item_is_never_missed(
    server_name, serve, tmp_path, monkeypatch
):
    source_table, target_table = make_table("source"), make_table("target")
    first = serve(target_table, source_table, name=server_name)
    key = first.attach("source").insert(7)
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    checkpointer = DefaultCheckpointer(tmp_path / "series")
    server = serve(
        source_table, target_table, name=server_name, resume=True, checkpointer=checkpointer
    )
    assert list(checkpoint.Checkpoint(server.checkpoint()).tables) == ["source", "target"]

    take_snapshot = _core.Snapshot

    def move_after_the_snapshot(*arguments):
        snapshot = take_snapshot(*arguments)
        if len(server.attach("source")):
            server.attach("target").insert(7)
            server.attach("source").delete(key)
        return snapshot

    monkeypatch.setattr(_core, "Snapshot", move_after_the_snapshot)
    record = finding.live_server(server_name)
    tables = [finding.open_table(record, name) for name in record.table_names()]
    saved = checkpoint.Checkpoint(checkpoint.save(tables, tmp_path / "own"))
    assert [table.read([0]).tolist() for table in saved.tables.values()] == [[7], [7]]
