"""Sharded tables whose actors, nodes and owners hang or die, on a real Ray cluster."""

import concurrent.futures
import contextlib
import itertools
import os
import secrets
import shutil
import signal
import threading
import time

import numpy as np
import psutil
import pytest
from ray_support import (
    PROPORTIONAL,
    actor_process,
    assert_drawn_as_reported,
    joined,
    opened,
    retry_start,
    stopped,
)
from support import NUMBER, make_table, wait_until

import shmreplay
from shmreplay import (
    DeadlineExceededError,
    ServerStoppedError,
    Table,
    TableFinishedError,
    checkpointers,
    rate_limiters,
)
from shmreplay.coordinator import finding, registry

pytestmark = [pytest.mark.timeout(600), pytest.mark.slow, pytest.mark.ray]

TABLES = [
    make_table("uniform"),
    make_table("prioritized", sampler=PROPORTIONAL),
    Table.queue("queue", 20, signature=NUMBER),
    make_table("ratio", version="", rate_limiter=rate_limiters.RateLimiter(1, 1, 0, 1000)),
    make_table("notes", {"note": NUMBER}, mutable=["note"]),
]


@pytest.fixture(scope="module")
def server(cluster):
    with cluster.start(TABLES, nodes=[cluster.here, cluster.there], patience=60) as server:
        yield server


@pytest.fixture
def start(cluster):
    """`start(*nodes, **options)` starts a server that ends with the test."""
    with contextlib.ExitStack() as servers:

        def start(*nodes, **options):
            options = {"name": secrets.token_hex(4), "nodes": nodes, "patience": 60} | options
            return servers.enter_context(cluster.start(TABLES, **options))

        yield start


@pytest.fixture
def spare_node(cluster):
    """A node that the test may kill. This process is not on it, and it is not the head."""
    node = retry_start(lambda: cluster.add_node(**cluster.example.NODE_OPTIONS))
    yield node
    if node in cluster.worker_nodes:
        cluster.remove_node(node, allow_graceful=False)


def eventually(condition):
    """As `wait_until`, for what takes Ray a restart or two."""
    return wait_until(lambda: condition() or time.sleep(0.05), timeout=200)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def kill(*processes):
    for process in processes:
        process.kill()
    wait_until(lambda: all(map(has_ended, processes)))


def await_restart(replay):
    """Returns the table's info. Call it once the actor has been killed."""
    return eventually(lambda: not (info := replay.info).lost and info)


def await_freeing(shards):
    identities = {registry.server_id(shard.server) for shard in shards}
    eventually(
        lambda: not [name for name in os.listdir("/dev/shm") for it in identities if it in name]
    )
    eventually(lambda: not [process for shard in shards for process in janitors(shard)])


def janitors(shard):
    wanted = {"shmreplay.integrations.ray_janitor", shard.server}
    return [
        it for it in psutil.process_iter(["cmdline"]) if wanted <= set(it.info["cmdline"] or ())
    ]


@contextlib.contextmanager
def kept_away(shard, *, wiped=False):
    """Kills the shard's actor and coordinator. Holding the server's name keeps the shard away."""
    actor, record = actor_process(shard), finding.live_server(shard.server)
    actor.suspend()
    kill(psutil.Process(record.pid))
    custody = wait_until(lambda: registry.NameLock.take(registry.server_id(record.name)))
    try:
        if wiped:  # as a machine takes its memory with it
            custody.remove_segments(record)
        kill(actor)
        yield
        if wiped:
            custody.unregister()
    finally:
        del custody


def impatient(server, table):
    """A handle that soon gives up on the second shard. The first is read directly."""
    replay, near, far = opened(server, table)
    replay._links.patience = 0.3
    return replay, near, far


def test_a_hung_shard_is_passed_over_until_it_answers(server, monkeypatch):
    monkeypatch.setattr("shmreplay.integrations.ray.links._OLDEST_STATUS", 1e9)
    replay, near, far = impatient(server, "prioritized")
    near.extend(np.arange(2), [1, 3])
    key = far.insert(2, 4.0)
    wait_until(lambda: len(replay) == 3)
    with stopped(actor_process(server.attach("queue").info.shards[1])):
        for _ in range(2):  # The first finds out in the middle of the batch.
            info, data = replay.sample(2000, timeout=0)
            assert_drawn_as_reported(info, data, [1, 3])
            assert (info.table_size == 2).all()
        assert replay.update_priorities([key], [5.0]) == 0
        info = replay.info
        assert (info.lost, info.current_size) == ((1,), 2)
        assert "no answer" in info.shards[1].fault
        with pytest.raises(ServerStoppedError, match=r"nothing was saved.*shard 1 is lost"):
            replay.save("unused")
    wait_until(lambda: set(replay.sample(1000).info.table_size) == {3})


def test_a_timeout_is_how_long_a_silent_shard_is_waited_for(server):
    replay, _, far = impatient(server, "prioritized")
    key = far.insert(2, 4.0)
    actor = actor_process(server.attach("queue").info.shards[1])
    with stopped(actor):
        threading.Timer(0.5, actor.resume).start()
        assert replay.update_priorities([key], [5.0], timeout=60) == 1
    with stopped(actor), pytest.raises(DeadlineExceededError, match="shard 1 is lost"):
        replay.save("unused", timeout=0)


@pytest.mark.parametrize("interrupted", [False, True])
def test_what_a_hung_shard_takes_from_its_queue_is_delivered_late(server, monkeypatch, interrupted):
    monkeypatch.setattr("shmreplay.integrations.ray.links._OLDEST_STATUS", 1e9)
    replay, near, far = (opened if interrupted else impatient)(server, "queue")
    near.extend(np.arange(4))
    far.extend(np.arange(10, 16))
    wait_until(lambda: len(replay) == 10)

    def interrupt():
        wait_until(lambda: len(near) == 2)
        os.kill(os.getpid(), signal.SIGINT)

    with stopped(actor_process(server.attach("queue").info.shards[1])):
        if interrupted:
            threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt if interrupted else DeadlineExceededError):
            replay.sample(5, timeout=0)
    wait_until(lambda: len(far) == 3)
    data = replay.sample(10, timeout=60).data
    assert data[data < 10].tolist() == list(range(4))
    assert data[data >= 10].tolist() == list(range(10, 16))


def test_a_shard_whose_coordinator_is_killed_resumes_from_memory(server):
    replay, near, _ = opened(server, "uniform")
    key = replay.insert(5)
    coordinator = psutil.Process(finding.live_server(replay.info.shards[0].server).pid)
    coordinator.kill()
    wait_until(lambda: not near._attached().core.server_runs())
    assert replay.local().keys().tolist() == [key]
    replay.insert(6)
    shard = replay.info.shards[0]
    assert (shard.restarted, shard.restored_from, shard.table.current_size) == (True, "memory", 2)


@pytest.mark.parametrize("every", [None, 3600], ids=["from memory", "from a last checkpoint"])
def test_a_shard_s_items_and_state_survive_its_actor(cluster, start, tmp_path, caplog, every):
    checkpointer = every and checkpointers.DefaultCheckpointer(tmp_path, every=every)
    server = start(cluster.here, cluster.there, checkpointer=checkpointer)
    queue, near, far = opened(server, "queue")
    near.extend([0, 1])
    far.extend([2, 3, 4])
    queue.finish()
    ratio, near, far = opened(server, "ratio")
    keys = far.extend(np.arange(10, 20))
    far.sample(4)
    ratio.expire(12)
    actors = [actor_process(shard) for shard in ratio.info.shards]
    near.finish()  # just before the kill, and unknown to the actor
    kill(*actors)

    assert sorted(joined(queue.batches(2, timeout=200))[1]) == [0, 1, 2, 3, 4]
    info = await_restart(ratio)
    assert (info.min_version, info.current_size, info.num_sampled) == (12, 8, 4)
    assert [shard.table.finished for shard in info.shards] == [True, False]
    with pytest.raises(DeadlineExceededError, match="allow 6 samples"):
        ratio.sample(7, timeout=0)
    assert ratio.delete(keys) == 8
    assert all(shard.restarted for shard in info.shards)
    assert [shard.restored_from == "memory" for shard in info.shards] == [not every] * 2
    assert "lost its items" not in caplog.text
    server.stop()
    await_freeing(info.shards)


def test_a_shard_survives_ray_s_own_killing_of_its_actor_and_of_its_children(cluster, server):
    replay, _, far = opened(server, "uniform")
    far.insert(7)
    shard = replay.info.shards[1]
    actor = actor_process(shard)
    cluster.ray.kill(server._actors[1], no_restart=False)
    eventually(lambda: has_ended(actor))
    replay.finish(timeout=200)
    assert replay.sample(1).data == [7]
    assert [shard.table.finished for shard in replay.info.shards] == [True, True]
    eventually(lambda: len(janitors(shard)) == 1)


def test_a_write_that_waits_for_its_node_s_shard_outlasts_the_actor(cluster, start):
    replay, near = opened(start(cluster.here), "queue")
    near.extend(np.arange(20))
    with concurrent.futures.ThreadPoolExecutor() as threads:
        writes = [
            threads.submit(replay.insert, 20, timeout=200),
            threads.submit(replay.extend, [21], timeout=200),
        ]
        wait_until(lambda: len(near._attached().core.waiters()) == 2)
        kill(actor_process(replay.info.shards[0]))
        wait_until(lambda: not near._attached().core.server_runs())
        assert sorted(replay.sample(22, timeout=200).data) == list(range(22))
        for write in writes:
            write.result()


@pytest.mark.parametrize("number", [0, 1], ids=["near", "far"])
def test_changes_for_a_lost_shard_reach_it_when_it_is_back(server, number):
    replay, *handles = opened(server, "notes")
    keys = handles[number].extend({"note": [0, 1, 2]}, 1.0)
    shard = replay.info.shards[number]
    replay._links.patience = 0.3
    with kept_away(shard):
        # The last of these is on its way when the loss is found.
        last = next(n for n in itertools.count(2) if not replay.update_priorities(keys[:2], [n, n]))
        assert replay.update_priorities(keys[1:2], [5]) == 0
        replay.update_priorities(keys[1:2], [6], wait=False)
        assert replay.update(keys[:1], {"note": [9]}) == replay.delete(keys[2:]) == 0
    # The handle that made them is not used again.
    back = shmreplay.attach(f"{shard.server}/notes", timeout=200)
    eventually(lambda: len(back) == 2)
    info, data = back.get(keys[:2])
    assert (info.priority.tolist(), data["note"].tolist()) == ([last, 6], [9, 1])
    await_restart(server.attach("notes"))


def test_items_that_were_on_their_way_to_a_shard_that_died_are_reported(
    cluster, start, monkeypatch, tmp_path
):
    monkeypatch.setattr("shmreplay.integrations.ray.remote_writer._LONGEST_TRUST", 1e6)
    monkeypatch.setattr("shmreplay.integrations.ray.links._OLDEST_STATUS", 1e9)
    server = start(cluster.there, checkpointer=checkpointers.DefaultCheckpointer(tmp_path))
    replay, far = opened(server, "uniform")
    replay.insert(0)
    actor = actor_process(replay.info.shards[0])
    replay._links.patience = 0.3
    with stopped(actor):
        replay.insert(1, wait=False)
        with pytest.raises(DeadlineExceededError, match="shard 0 is lost"):
            replay.flush(timeout=0)
    replay.flush()
    assert far.get(far.keys()).data.tolist() == [0, 1], "a shard that was only slow loses nothing"

    replay._links.patience = 60
    replay.insert(2)
    actor.suspend()
    replay.extend([3, 4], wait=False)
    wait_until(lambda: (sent := replay._writer._under_way) and sent.call)
    kill(actor)
    with pytest.raises(ServerStoppedError, match=r"2 items .* may or may not"):
        replay.flush()
    await_restart(replay)
    replay.insert(5)
    replay.insert(6, wait=False)
    server.checkpoint()
    saved = checkpointers.DefaultCheckpointer(tmp_path / "shard-0-of-1")
    with shmreplay.Server(TABLES, checkpointer=saved) as own, own.attach("uniform") as loaded:
        assert loaded.get(loaded.keys()).data.tolist() == [0, 1, 2, 5, 6]


def test_changes_for_a_lost_shard_are_refused_before_they_fill_the_memory(server, monkeypatch):
    monkeypatch.setattr("shmreplay.integrations.ray.links._MOST_KEPT_BYTES", 1)
    replay, near, far = impatient(server, "prioritized")
    keys = [near.insert(0, 1.0), far.insert(1, 1.0)]
    with stopped(actor_process(server.attach("queue").info.shards[1])):
        assert replay.info.lost == (1,)
        assert replay.update_priorities(keys, [2, 2]) == 1
        with pytest.raises(ServerStoppedError, match="this call changed nothing"):
            replay.update_priorities(keys, [3, 3])
    eventually(lambda: far.get(keys[1:]).info.priority == [2])
    assert near.get(keys[:1]).info.priority == [2]


def test_a_shard_that_comes_back_empty_says_so_and_keeps_its_state(cluster, start, caplog):
    server = start(cluster.there)
    queue, far = opened(server, "queue")
    keys = far.extend([1, 2])
    queue.finish()
    server.attach("ratio").expire(5)
    opened(server, "uniform")[1].finish()  # which only the actor's watch can see

    def recalled():
        return cluster.ray.get(server._ledger.recall.remote(0))

    eventually(lambda: recalled()["uniform"].finished)
    # Ray may kill the ledger's actor too.
    pid = cluster.ray.get(server._ledger.__ray_call__.remote(lambda _: os.getpid()))
    kill(psutil.Process(pid))
    eventually(recalled)
    with kept_away(queue.info.shards[0], wiped=True):
        pass
    assert list(cluster.attach(f"{server.name}/queue").batches(1, timeout=200)) == []
    assert "has lost its items" in caplog.text
    assert queue.delete(keys) == 0
    assert server.attach("ratio").info.min_version == 5
    with pytest.raises(TableFinishedError):
        server.attach("uniform").insert(1)
    assert not server.attach("notes").info.finished


def test_a_start_says_which_shards_alone_found_no_checkpoint(cluster, start, tmp_path, caplog):
    checkpointer = checkpointers.DefaultCheckpointer(tmp_path)
    with start(cluster.here, cluster.there, checkpointer=checkpointer) as server:
        server.checkpoint()
    assert "found no checkpoint" not in caplog.text
    shutil.rmtree(tmp_path / "shard-1-of-2")
    start(cluster.here, cluster.there, checkpointer=checkpointer)
    assert "shards [1] of server" in caplog.text


def test_a_checkpoint_undoes_no_later_reset_or_floor(cluster, start, tmp_path):
    server = start(cluster.there, checkpointer=checkpointers.DefaultCheckpointer(tmp_path))
    names = ("queue", "ratio", "uniform")
    (queue, _), (ratio, _), (uniform, _) = tables = [opened(server, name) for name in names]
    for _, far in tables:
        far.extend([1, 2, 3])
    queue.finish()
    server.checkpoint()
    queue.reset()
    ratio.expire(3)
    uniform.finish()
    with kept_away(queue.info.shards[0], wiped=True):
        pass
    infos = [await_restart(replay) for replay in (queue, ratio, uniform)]
    assert [(it.current_size, it.finished) for it in infos] == [(0, False), (1, False), (3, True)]


@pytest.mark.parametrize("every", [None, 3600])
def test_shards_save_and_free_their_tables_when_their_owner_is_killed(cluster, tmp_path, every):
    class Owner:
        def start(self, start, table, node, checkpointer):
            self.server = start(
                [table],
                name=f"orphan {every}",
                nodes=[node],
                checkpointer=checkpointer,
                patience=60,
            )
            return os.getpid(), self.server.attach("replay")

    owner = cluster.ray.remote(num_cpus=0)(Owner).remote()
    checkpointer = checkpointers.DefaultCheckpointer(tmp_path, every=every)
    started = owner.start.remote(cluster.start, make_table(), cluster.here, checkpointer)
    pid, replay = cluster.ray.get(started)
    key = replay.local().insert(7)
    shards = replay.info.shards
    os.kill(pid, signal.SIGKILL)
    await_freeing(shards)
    if every:
        saved = checkpointers.DefaultCheckpointer(tmp_path / "shard-0-of-1")
        with shmreplay.Server([make_table()], checkpointer=saved) as server:
            assert server.attach("replay").get([key]).data == [7]


def test_stopping_frees_a_shard_that_is_silent_or_restarting(cluster, start):
    server = start(cluster.here, cluster.there)
    replay, *handles = opened(server, "uniform")
    for handle in handles:
        handle.insert(1)
    shards = replay.info.shards
    silent = actor_process(shards[0])
    silent.suspend()
    kill(actor_process(shards[1]))
    server._plan = server._plan._replace(patience=0.3)
    server.stop()
    with contextlib.suppress(psutil.NoSuchProcess):
        silent.resume()
    await_freeing(shards)


def test_a_failed_last_checkpoint_is_raised_and_leaves_nothing(cluster, start, tmp_path):
    checkpointer = checkpointers.DefaultCheckpointer(tmp_path / "run", every=3600)
    server = start(cluster.there, checkpointer=checkpointer)
    replay, far = opened(server, "uniform")
    far.insert(1)
    shards = replay.info.shards
    shutil.rmtree(tmp_path / "run", ignore_errors=True)
    (tmp_path / "run").touch()
    with pytest.raises(OSError, match="no last checkpoint") as raised:
        server.stop()
    assert "stay in memory" not in str(raised.value)
    await_freeing(shards)


def test_a_new_shard_frees_those_that_were_killed_with_their_janitors(cluster, start):
    killed = start(cluster.there)
    replay, far = opened(killed, "uniform")
    far.insert(1)
    (shard,) = replay.info.shards
    kill(*janitors(shard))
    cluster.ray.kill(killed._actors[0])
    eventually(lambda: not finding.live_server(shard.server))
    assert registry.server_id(shard.server) in registry.identities()
    start(cluster.there)
    await_freeing([shard])


def test_a_node_that_ends_leaves_nothing_on_its_machine(cluster, server, start, spare_node):
    replay, far = opened(start(spare_node.node_id), "uniform")
    far.insert(1)
    shards = replay.info.shards
    # Or Ray would start it again on another node of this machine, which would take the tables.
    near, other = (actor_process(shard).parent() for shard in server.attach("queue").info.shards)
    with stopped(near), stopped(other):
        cluster.remove_node(spare_node, allow_graceful=False)
        await_freeing(shards)


@pytest.mark.parametrize("call", ["save", "load", "checkpoint"])
def test_a_call_gives_up_on_a_node_that_falls_silent_under_it(
    cluster, start, spare_node, tmp_path, monkeypatch, call
):
    from shmreplay.integrations.ray import saving

    checkpointer = checkpointers.DefaultCheckpointer(tmp_path / "run")
    server = start(cluster.here, spare_node.node_id, checkpointer=checkpointer)
    replay = opened(server, "uniform")[0]
    replay.save(tmp_path / "saved")
    actor = actor_process(replay.info.shards[1])
    with contextlib.ExitStack() as silence:

        def on_each(links, *arguments, real=saving.on_each, **options):
            silence.enter_context(stopped(actor.parent()))
            silence.enter_context(stopped(actor))
            links.patience = 1
            real(links, *arguments, **options)

        monkeypatch.setattr(saving, "on_each", on_each)
        with pytest.raises(ServerStoppedError, match=r"shard 1 was lost during.*no answer in 1 s"):
            server.checkpoint() if call == "checkpoint" else getattr(replay, call)(
                tmp_path / "saved"
            )
        nodes = {node["NodeID"]: node for node in cluster.ray.nodes()}
        assert nodes[spare_node.node_id]["Alive"], "it did not wait for Ray to find out"


def test_sampling_outlives_a_node_and_its_shard_returns_from_the_checkpoint(
    cluster, start, spare_node, tmp_path, caplog
):
    checkpointer = checkpointers.DefaultCheckpointer(tmp_path)
    server = start(cluster.here, spare_node.node_id, checkpointer=checkpointer)
    replay, near, far = opened(server, "prioritized")
    near.extend(np.arange(2), [1, 3])
    key = far.insert(2, 4.0)
    assert server.checkpoint() == str(tmp_path)
    unsaved_key = far.insert(3, 4.0)
    replay.finish()
    shard = replay.info.shards[1]
    replay._links.patience = 2
    batches = replay.batches(64, prefetch=2, timeout=60)
    wait_until(lambda: 3 in next(batches).data)

    raylet = actor_process(shard).parent()
    raylet.suspend()  # or it would start the actor again
    with kept_away(shard, wiped=True):
        cluster.remove_node(spare_node, allow_graceful=False)
        wait_until(lambda: set(next(batches).data) == {0, 1})
        assert replay.info.lost == (1,)
        assert_drawn_as_reported(*replay.sample(2000), [1, 3])
    eventually(lambda: 2 in next(batches).data)
    batches.close()
    replay._links.patience = 60
    info = await_restart(replay)
    shard = info.shards[1]
    assert shard.node_id in (cluster.here, cluster.there) and shard.restarted and info.finished
    assert shard.restored_from.startswith(str(tmp_path / "shard-1-of-2"))
    assert "has lost any items that came after that checkpoint" in caplog.text
    assert replay.update_priorities([key, unsaved_key], [8.0, 8.0]) == 1
    assert replay.local().keys().tolist() == near.keys().tolist()
    server.stop()
    with pytest.raises(ServerStoppedError, match="has stopped"):
        wait_until(lambda: replay.sample(1) is None)
