"""Sharded tables on one real Ray cluster: two nodes with shards, and this process on the first.

A shard takes a second or two to start, so most tests share one server and have a table each. Both
nodes are on this machine, which lets a test reach into either shard.
"""

import collections
import concurrent.futures
import contextlib
import functools
import inspect
import io
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from docstring_examples import REPLAY, examples_in, run_example
from interrupts import each_place
from ray_support import (
    PROPORTIONAL,
    assert_drawn_as_reported,
    fit,
    joined,
    opened,
    received_bytes,
    retry_start,
)
from support import NUMBER, ROOT, make_table, wait_until

import shmreplay
from shmreplay import (
    CheckpointError,
    DeadlineExceededError,
    SignatureError,
    Spec,
    Table,
    TableFinishedError,
    TableNotFoundError,
    checkpointers,
    rate_limiters,
    selectors,
)
from shmreplay.handle.mix_keys import MixKeys

pytestmark = [pytest.mark.timeout(300), pytest.mark.slow, pytest.mark.ray]

MIXED = {"tokens": Spec((None,), "int32"), "name": Spec((), str), "any": Spec((), object)}
MIXED["number"] = NUMBER
PIXELS = {"frame": Spec((64, 64), "uint8"), "tokens": Spec((None,), "int32"), "number": NUMBER}
STEP = {"extras": {"version": NUMBER, "value": Spec((2,), "float32")}}
CHANGING = {"version": "extras.version", "mutable": ["extras.value"]}
VERSIONED = {
    "plain": (STEP, None),
    "windows": (STEP, shmreplay.Windows(3, 3, pad=True)),
    "episodes": (STEP, shmreplay.Episodes()),
    "transitions": (STEP | {"observation": NUMBER, "action": NUMBER}, shmreplay.Transitions(2)),
}
TABLES = [
    REPLAY,
    make_table("uniform"),
    make_table("prioritized", sampler=PROPORTIONAL),
    make_table("softened", sampler=selectors.Prioritized(0.5)),
    make_table("recent", sampler=selectors.Recent(2)),
    make_table("stratified", sampler=selectors.Prioritized(1, stratified=True)),
    make_table("warming", rate_limiter=rate_limiters.MinSize(10)),
    make_table("ratio", rate_limiter=rate_limiters.RateLimiter(1, 1, 0, 1000)),
    make_table("twice", max_times_sampled=2),
    make_table("never", max_size=5, rate_limiter=rate_limiters.MinSize(6)),
    make_table("mixed", MIXED),
    make_table("free", None),
    make_table("windows", items=shmreplay.Windows(3, pad=True)),
    make_table("episodes", items=shmreplay.Episodes()),
    Table.queue("queue", 20, signature=NUMBER),
    make_table(
        "hindsight",
        {"observation": Spec((2, 600), "int16"), "action": NUMBER, "reward": Spec((2,), "float32")},
        items=shmreplay.Transitions(frame_stack=2, stack_axis=0, future=[""]),
        compress=True,
    ),
    make_table("pixels", PIXELS, compress=True),
    make_table("camera", Spec((2, 64, 64, 3), "uint8"), compress={"": shmreplay.Jpeg(50)}),
    *(
        Table.queue(f"versioned {kind}", 20, signature=step, items=items, **CHANGING)
        for kind, (step, items) in VERSIONED.items()
    ),
]


@pytest.fixture(scope="module")
def server(cluster):
    with cluster.start(TABLES, nodes=[cluster.here, cluster.there], patience=60) as server:
        yield server


@pytest.fixture(scope="module")
def afar(cluster):
    """Two shards, neither on this node."""
    with cluster.start(TABLES, name="afar", nodes=[cluster.there] * 2, patience=60) as server:
        yield server


def count_calls(monkeypatch, replay):
    """The number of Ray calls from now on, by shard."""
    calls = collections.Counter()
    for link in replay._links.all:

        def counted(*arguments, link=link, start=link.start, **options):
            call = start(*arguments, **options)
            calls[link.number] += bool(call.references)
            return call

        monkeypatch.setattr(link, "start", counted)
    return calls


def test_the_example_learns_from_both_nodes(ray_example):
    """First, so that its cluster has ended before this module's starts."""
    command = [sys.executable, ROOT / "examples" / "ray_cluster.py"]

    def run():
        result = subprocess.run(command, capture_output=True, text=True, timeout=280)
        assert "Ray has started" in result.stdout, result.stderr
        return result

    result = retry_start(run)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "step 300" in result.stdout


@pytest.mark.parametrize("example", examples_in(ray=True))
def test_a_docstrings_example_prints_what_it_shows(server, example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with opened(server, "replay")[0] as replay:
        run_example(example, replay=replay, server=server)


def test_a_task_finds_the_table_by_name_and_writes_to_its_own_nodes_shard(cluster, server):
    replay, near, far = opened(server, "uniform")
    assert [shard.node_id for shard in replay.info.shards] == [cluster.here, cluster.there]

    def write(passed):
        from shmreplay.integrations.ray import attach

        local = attach("uniform").local()
        return type(local), [local.insert(1), passed.insert(2)]

    task = cluster.ray.remote(num_cpus=0)(write)
    on_node = cluster.example.on_node(cluster.there)
    kind, keys = cluster.ray.get(task.options(scheduling_strategy=on_node).remote(replay))
    assert kind is shmreplay.TableHandle
    assert far.keys().tolist() == keys
    assert [pickle.loads(pickle.dumps(replay)).insert(3)] == near.keys().tolist()
    info = cluster.attach("default/uniform").info
    assert (info.current_size, info.num_inserted, info.max_size, info.lost) == (3, 3, 200, ())
    assert [shard.table.current_size for shard in info.shards] == [1, 2]
    assert info.allocated_bytes == sum(shard.table.allocated_bytes for shard in info.shards) > 0


@pytest.mark.parametrize("prefetch", [0, 8])
def test_prioritized_sampling_is_global_over_unequal_shards(server, prefetch):
    replay, near, far = opened(server, "softened")
    priorities = np.r_[np.arange(1, 31), 400, 900, 1600, 2500, 3600.0]
    near.extend(np.arange(30), priorities[:30])
    far.extend(np.arange(30, 35), priorities[30:])
    assert len(replay) == 35
    batches = replay.batches(100, prefetch=prefetch)
    info, data = joined(next(batches) for _ in range(200))
    batches.close()
    weights = priorities**0.5
    assert_drawn_as_reported(info, data, weights)
    assert (info.table_size == 35).all()
    assert (info.priority == priorities[data]).all()
    assert 0.4 < (data[::100] >= 30).mean() < 0.8, "the first place of a batch is like any other"
    in_shard = np.r_[weights[:30] / weights[:30].sum(), weights[30:] / weights[30:].sum()]
    for wrong_shares in ([1, 1], [30, 5]):
        assert fit(data, in_shard * np.repeat(wrong_shares, [30, 5])) < 1e-9


def test_uniform_sampling_reaches_a_shard_whose_share_is_under_one_item(server):
    replay, near, far = opened(server, "uniform")
    near.extend(np.arange(19))
    far.insert(19)
    assert len(replay) == 20
    info, data = joined(replay.sample(4) for _ in range(300))
    assert_drawn_as_reported(info, data, np.ones(20))
    assert 40 < (data == 19).sum() < 80
    assert info.importance_weights(1.0, normalize=False) == pytest.approx(1)


def test_a_split_from_stale_masses_reports_the_true_probability(server, monkeypatch):
    monkeypatch.setattr("shmreplay.integrations.ray.links._OLDEST_STATUS", 1e9)
    replay, near, far = opened(server, "prioritized")
    near.extend(np.arange(2), [1, 2])
    far.insert(2, 1.0)
    assert len(replay) == 3
    far.insert(3, 9.0)
    stale = replay.sample(20_000)
    assert_drawn_as_reported(*stale, [1, 2, 0.1, 0.9])
    assert (stale.info.table_size == 4).all()
    weights = stale.info.importance_weights(1.0, normalize=False)
    assert (weights * stale.data).mean() == pytest.approx(1.5, abs=0.1)
    assert_drawn_as_reported(*replay.sample(20_000), [1, 2, 1, 9])


def test_a_shard_is_asked_again_if_it_was_empty_or_the_handle_was_idle(server, monkeypatch):
    monkeypatch.setattr("shmreplay.integrations.ray.links._OLDEST_STATUS", 1e9)
    replay, near, far = opened(server, "uniform")
    near.insert(0)
    assert len(replay) == 1
    far.insert(1)
    assert sorted(replay.sample(2).data) == [0, 1]
    monkeypatch.setattr("shmreplay.integrations.ray.links._OLDEST_STATUS", 0)
    far.extend([1, 1])
    assert replay.sample(400).data.sum() == 300


def test_a_batch_and_its_update_take_one_call_to_the_other_shard(server, monkeypatch):
    monkeypatch.setattr("shmreplay.integrations.ray.links._OLDEST_STATUS", 1e9)
    monkeypatch.setattr("shmreplay.integrations.ray.courier._LONGEST_DEFERRAL", 60)
    replay, near, far = opened(server, "prioritized")
    near.insert(0, 1.0)
    far.insert(1, 1.0)
    assert len(replay) == 2
    calls = count_calls(monkeypatch, replay)
    for step in range(1, 11):
        batch = replay.sample(8)
        assert set(batch.data) == {0, 1}
        assert (batch.info.priority == step).all()
        replay.update_priorities(batch.info.key, np.full(8, step + 1), wait=False)
    assert calls == {0: 0, 1: 10}
    replay.close()
    assert far.get(far.keys()).info.priority == [11]


def test_priority_zero_is_drawn_only_when_no_shard_has_any_other(server):
    replay, near, far = opened(server, "prioritized")
    near.extend(np.arange(3), 0.0)
    key = far.insert(3, 0.0)
    assert len(replay) == 4
    assert_drawn_as_reported(*replay.sample(4000), np.ones(4))
    replay.update_priorities([key], [1e-20])
    info, data = replay.sample(50)
    assert (set(data), set(info.probability), set(info.table_size)) == ({3}, {1.0}, {4})


def test_updates_and_deletes_reach_the_shard_of_each_key(server):
    replay, near, far = opened(server, "prioritized")
    keys = np.stack([near.extend(np.arange(3), 1.0), far.extend(np.arange(3), 1.0)], 1)
    assert replay.update_priorities(keys, [[2, 3], [4, 5], [6, 7]]) == 6
    assert replay.update_priorities([keys[0, 1], keys[0, 1]], [8, 9]) >= 1
    assert near.get(near.keys()).info.priority.tolist() == [2, 4, 6]
    assert far.get(far.keys()).info.priority.tolist() == [9, 5, 7]
    assert replay.delete(keys[1]) == 2
    assert replay.delete(keys[1]) == replay.delete([]) == 0
    assert (len(near), len(far)) == (2, 2)
    assert replay.update_priorities(keys[2], [10, 11], wait=False) is None
    wait_until(lambda: far.get(keys[2, 1:]).info.priority == [11])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, -1.0, 1e300, "high", 1j])
def test_one_bad_priority_changes_no_shard(server, bad):
    replay, near, far = opened(server, "prioritized")
    keys = [near.insert(0, 1.0), far.insert(1, 1.0)]
    with pytest.raises((ValueError, TypeError)) as alone:
        far.update_priorities([keys[1]] * 2, [5.0, bad])
    with pytest.raises(alone.type) as sharded:
        replay.update_priorities(keys, [5.0, bad])
    assert str(sharded.value).replace(".0", "") == str(alone.value).replace(".0", "")
    assert near.get(keys[:1]).info.priority == far.get(keys[1:]).info.priority == [1]


@pytest.mark.parametrize("dtype", ["int32", "uint32", "float64"])
def test_keys_that_have_lost_bits_are_refused_as_on_one_machine(server, dtype):
    replay, near, _ = opened(server, "prioritized")
    keys = near.extend([0, 1], 1.0).astype(dtype)
    with pytest.raises(TypeError) as alone:
        near.delete(keys)
    for call in (lambda: replay.delete(keys), lambda: replay.update_priorities(keys, [2, 2])):
        with pytest.raises(TypeError) as sharded:
            call()
        assert str(sharded.value) == str(alone.value)


@pytest.mark.parametrize("wait", [True, False])
def test_a_key_of_no_shard_is_refused_and_changes_nothing(server, wait):
    replay, near, far = opened(server, "versioned plain")
    write_versions(near, "plain", [0])
    of_a_mix = shmreplay.mix({replay: 1}).sample(1).info.key[0]
    keys = [write_versions(shard, "plain", [0]) for shard in (near, far)]
    with pytest.raises(ValueError, match="not a key of this mix"):
        shmreplay.mix({replay: 1}).update_priorities(keys, [5, 5])
    for stranger in (2**63 - 1, keys[1] + 2**53, 0, 7, of_a_mix):
        for call, arguments in [
            (functools.partial(replay.update_priorities, wait=wait), [[5, 5, 5]]),
            (replay.update, [{"extras": {"value": np.ones((3, 2))}}]),
            (replay.delete, []),
        ]:
            with pytest.raises(ValueError, match="not a key of"):
                call([*keys, stranger], *arguments)
    info, data = replay.sample(2)
    assert info.priority.tolist() == [1, 1] and not data["extras"]["value"].any()


def test_flags_take_only_booleans_and_assignments_are_refused(server, tmp_path):
    replay = opened(server, "prioritized")[0]
    for call in [
        lambda: replay.update_priorities([], [], wait="no"),
        lambda: replay.insert(1, wait="no"),
        lambda: replay.batches(1, drop_last="no"),
        lambda: replay.save(tmp_path, incremental="no"),
        lambda: replay.load(tmp_path, allow_pickle="no"),
    ]:
        with pytest.raises(TypeError, match="must be True or False"):
            call()
    assert os.listdir(tmp_path) == []
    for target, name in [(server, "patience"), (server, "name"), (replay, "seed")]:
        with pytest.raises(AttributeError):
            setattr(target, name, 1)


def test_the_checkpoints_of_an_unsharded_table_are_not_passed_over(cluster, serve, tmp_path):
    checkpointer = checkpointers.DefaultCheckpointer(tmp_path)
    serve(make_table(), checkpointer=checkpointer).checkpoint()
    with pytest.raises(CheckpointError, match="not sharded"):
        cluster.start([make_table()], name="plain", nodes=[cluster.here], checkpointer=checkpointer)


def test_both_handles_take_the_arguments_of_their_protocol(server):
    replay, near, _ = opened(server, "uniform")
    calls = [name for name, member in vars(shmreplay.Handle).items() if inspect.isfunction(member)]
    for name in [name for name in calls if not name.startswith("_")]:
        wanted = list(inspect.signature(getattr(shmreplay.Handle, name)).parameters.values())[1:]
        for handle in (replay, near):
            found = inspect.signature(getattr(handle, name)).parameters
            assert [(p.kind, p.default) for p in wanted] == [
                (found[p.name].kind, found[p.name].default) for p in wanted
            ]


def test_a_bad_timeout_changes_no_shard(server, tmp_path):
    replay, near, far = opened(server, "prioritized")
    keys = [near.insert(0, 1.0), far.insert(1, 1.0)]
    calls = {"update_priorities": [keys, [2, 2]], "delete": [keys], "finish": [], "reset": []}
    calls |= {"update": [keys, {}], "expire": [1]}
    for name, arguments in (calls | {"save": [tmp_path], "load": [tmp_path]}).items():
        with pytest.raises(ValueError, match="timeout must be"):
            getattr(replay, name)(*arguments, timeout=-1)
    assert replay.sample(8).info.priority.tolist() == [1] * 8
    assert (len(replay), replay.info.finished, os.listdir(tmp_path)) == (2, False, [])


@pytest.mark.parametrize("writes", [False, True])
def test_closing_a_handle_wakes_its_blocked_call(afar, writes):
    replay, one, other = opened(afar, "queue")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        if writes:
            call = threads.submit(replay.extend, np.arange(41), timeout=60)
            wait_until(lambda: len(one) + len(other) == 40)
        else:
            began = time.monotonic()
            call = threads.submit(replay.sample, 1, timeout=60)
            wait_until(lambda: replay._links.all[0].heard_at > began)
        replay.close()
        with pytest.raises(ValueError, match="closed"):
            call.result()


def test_bad_arguments_are_refused(server):
    replay = opened(server, "prioritized")[0]
    for error, message, call in [
        (ValueError, "same shape", lambda: replay.update_priorities([1, 2], [1.0])),
        (TypeError, "integers", lambda: replay.delete([1.5])),
        (ValueError, "between 0", lambda: replay.delete([-1])),
        (ValueError, "batch size", lambda: replay.sample(0)),
        (ValueError, "timeout", lambda: replay.sample(1, timeout=-1)),
        (SignatureError, "in out", lambda: replay.sample(2, out=np.zeros(3, np.int64))),
        (ValueError, "never be sampled", lambda: server.attach("never").sample(1)),
        (ValueError, r"local\(\).stream", lambda: server.attach("windows").insert(1)),
        (TypeError, r"pass handle\.local\(\)", lambda: shmreplay.attach(replay)),
        (TableNotFoundError, "'uniform'", lambda: server.attach("unifrom")),
    ]:
        with pytest.raises(error, match=message):
            call()
    replay.close()
    with pytest.raises(ValueError, match="closed"):
        replay.sample(1)


def test_a_shard_below_its_minimum_size_does_not_stall_the_other(server):
    replay, near, far = opened(server, "warming")
    near.extend(np.arange(10, 19))
    with pytest.raises(DeadlineExceededError, match="hold 9 items"):
        replay.sample(1, timeout=0)
    threading.Timer(0.05, far.extend, [np.arange(10)]).start()
    info, data = replay.sample(2000, timeout=30)
    assert_drawn_as_reported(info, data, np.ones(10))
    assert (info.table_size == 10).all()


@pytest.mark.parametrize("known", [True, False])
def test_a_shard_short_of_credit_gives_what_it_may_and_weights_stay_right(server, known):
    replay, near, far = opened(server, "ratio")
    near.extend(np.zeros(100, int))
    far.extend(np.ones(100, int))
    assert len(replay) == 200
    far.sample(90)  # another learner
    if known:
        assert len(replay) == 200
    info, data = replay.sample(80, timeout=0)
    assert np.bincount(data).tolist() == [70, 10]
    weights = info.importance_weights(1.0, normalize=False)
    assert weights.mean() == pytest.approx(1)
    if known:
        assert info.probability == pytest.approx(np.where(data, 10, 70) / 80 / 100)
        assert (weights * data).mean() == pytest.approx(0.5)
    with pytest.raises(DeadlineExceededError, match="allow 30 samples"):
        replay.sample(31, timeout=0)
    assert replay.info.num_sampled == 170, "a batch that cannot be whole takes nothing"


def test_queues_deliver_each_item_once_and_in_the_order_of_its_shard(server):
    replay, *shards = opened(server, "queue")

    def write(shard, first):
        shard.extend(np.arange(first, first + 203), timeout=60)
        shard.finish()

    writers = [
        threading.Thread(target=write, args=pair) for pair in zip(shards, (0, 1000), strict=True)
    ]
    for writer in writers:
        writer.start()
    batches = list(replay.batches(50, prefetch=4, timeout=60))  # more than both queues hold
    for writer in writers:
        writer.join()
    assert [len(batch.data) for batch in batches] == [50] * 8 + [6]
    info, data = joined(batches)
    assert data[data < 1000].tolist() == list(range(203))
    assert data[data >= 1000].tolist() == list(range(1000, 1203))
    assert (info.probability == 1).all()
    assert replay.info.finished


def test_items_taken_before_a_timeout_come_with_the_next_calls(server):
    replay, near, far = opened(server, "queue")
    far.extend(np.arange(20))
    with pytest.raises(DeadlineExceededError, match="20 are kept"):
        replay.sample(25, timeout=0)
    near.extend(np.arange(20, 23))
    assert replay.sample(15).data.tolist() == list(range(15))
    replay.finish()
    with pytest.raises(TableFinishedError, match="8 samples left"):
        replay.sample(9)
    assert [batch.data.tolist() for batch in replay.batches(9)] == [list(range(15, 23))]


def test_prefetched_items_come_with_the_next_calls_once_the_loop_is_left(server):
    replay, _, far = opened(server, "queue")
    far.extend(np.arange(20))
    batches = replay.batches(2, prefetch=6)
    assert next(batches).data.tolist() == [0, 1]
    wait_until(lambda: len(far) <= 8)
    batches.close()
    batches._thread.join()
    assert replay.sample(18, timeout=30).data.tolist() == list(range(2, 20))


@pytest.mark.parametrize("was_reset", [False, True])
def test_a_queue_s_prefetched_items_outlive_their_handle_but_not_a_reset(server, was_reset):
    replay, _, far = opened(server, "queue")
    far.extend(np.arange(20))
    batches = replay.batches(2, prefetch=6)
    assert next(batches).data.tolist() == [0, 1]
    wait_until(lambda: len(far) <= 8)
    thread = batches._thread
    del batches, replay
    thread.join()
    if was_reset:
        far.reset()
        far.extend(np.arange(100, 118))
    first = 100 if was_reset else 2
    data = server.attach("queue").sample(18, timeout=30).data
    assert data.tolist() == list(range(first, first + 18)) and data.flags.writeable


def test_closing_an_iterator_ends_its_blocked_thread(server):
    batches = opened(server, "queue")[0].batches(1, prefetch=2, timeout=0)
    with pytest.raises(DeadlineExceededError):
        next(batches)
    batches.close()
    wait_until(lambda: not batches._thread.is_alive())


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_iterator_goes_on_after_ctrl_c(server, prefetch):
    replay, near, far = opened(server, "queue")
    for interrupt in each_place(step=1 if prefetch else 5):  # each takes several calls to Ray
        replay.reset()
        near.extend(np.arange(6))
        far.extend(np.arange(6, 12))
        replay.finish()
        batches = replay.batches(4, prefetch=prefetch, timeout=60)
        found = [next(batches)]
        interrupt(lambda: found.append(next(batches)))  # noqa: B023
        reader = threading.Thread(target=found.extend, args=[batches], daemon=True)
        reader.start()
        reader.join(60)
        numbers = joined(found)[1].tolist()
        assert len(numbers) == len(set(numbers)) >= 8


def test_max_times_sampled_holds_across_shards(server):
    replay, near, far = opened(server, "twice")
    near.extend(np.arange(3))
    far.extend(np.arange(3, 8))
    assert np.bincount(replay.sample(16, timeout=0).data).tolist() == [2] * 8
    assert len(replay) == 0


def test_threads_share_a_handle(afar):
    replay = opened(afar, "queue")[0]
    found = []
    readers = [
        threading.Thread(target=lambda: found.extend(replay.batches(7, timeout=60)))
        for _ in range(3)
    ]
    for reader in readers:
        reader.start()
    replay.extend(np.arange(300), timeout=60)
    replay.finish()
    for reader in readers:
        reader.join()
    assert sorted(joined(found)[1]) == list(range(300))


def test_a_node_with_no_shard_writes_to_the_shards_in_turn(cluster, afar):
    replay, one, other = opened(afar, "prioritized")
    with pytest.raises(TableNotFoundError, match="no shard"):
        cluster.attach("afar/prioritized").local()
    keys = [replay.insert(number, number + 1) for number in range(4)]
    assert (len(one), len(other)) == (2, 2)
    keys += replay.extend([4, 5, 6], [5, 6, 7]).tolist()
    out = np.zeros((400, 2), np.int64)[:, 0]
    info, data = replay.sample(400, out=out)
    assert data is out
    assert (info.key == np.array(keys)[data]).all()
    assert_drawn_as_reported(info, data, np.arange(1, 8))
    for error, items, priorities in [
        (SignatureError, [1, 2.5], None),
        (ValueError, [1, 2], [1, -1]),
        (ValueError, [1, 2], [1, 2, 3]),
    ]:
        with pytest.raises(error):
            replay.extend(items, priorities)
    assert len(replay) == 7


def test_a_write_from_afar_passes_over_a_full_shard_and_tells_what_went_in(afar):
    replay, one, other = opened(afar, "queue")
    one.extend(np.arange(17))
    with pytest.raises(DeadlineExceededError, match="7 more to insert") as raised:
        replay.extend(np.arange(100, 130), timeout=0)
    owners = {key: shard for shard in (one, other) for key in shard.keys().tolist()}
    stored = [owners[key].get([key]).data for key in raised.value.keys]
    assert np.concatenate(stored).tolist() == list(range(100, 123))
    replay.finish()
    with pytest.raises(TableFinishedError):
        replay.insert(0)


@pytest.fixture
def no_courier(monkeypatch):
    """Leaves what is not waited for in the handle, until a call needs it sent."""
    monkeypatch.setattr("shmreplay.integrations.ray.courier.Courier.send_for", lambda *_: None)
    monkeypatch.setattr("shmreplay.integrations.ray.remote_writer._LONGEST_TRUST", 1e6)
    monkeypatch.setattr("shmreplay.integrations.ray.links._OLDEST_STATUS", 1e9)


def contents(shards):
    return sorted(number for shard in shards for number in shard.get(shard.keys()).data.tolist())


def test_writes_that_do_not_wait_share_calls_and_keep_order_and_priorities(
    afar, monkeypatch, no_courier
):
    replay, *shards = opened(afar, "prioritized")
    replay.insert(0, 1.0)
    calls = count_calls(monkeypatch, replay)
    reused = np.zeros(1, np.int64)
    for number in range(1, 170):
        reused[0] = number
        assert replay.extend(reused, None if number % 2 else number, wait=False) is None
    for error, item, priority in [(SignatureError, 2.5, 1), (ValueError, 1, -1)]:
        with pytest.raises(error):
            replay.insert(item, priority, wait=False)
    assert not calls.total()
    last = replay.insert(170, 170)
    assert calls.total() == 3
    assert contents(shards) == list(range(171)), "no shard got more than it holds"
    for shard in shards:
        info, data = shard.get(shard.keys())
        assert (np.diff(data) > 0).all() and (data[-1] == 170) == (info.key[-1] == last)
        given = np.where(data % 2, 1, np.maximum(data, 1))
        assert (info.priority == np.maximum.accumulate(given)).all()


@pytest.mark.parametrize(
    "call", ["sample", "iterate", "mix", "len", "flush", "finish", "save", "close"]
)
def test_a_process_s_later_calls_follow_the_writes_that_did_not_wait(
    afar, tmp_path, no_courier, call
):
    replay, *shards = opened(afar, "queue")
    other = afar.attach("queue")
    batches, mixed = other.batches(3, timeout=0), shmreplay.mix({other: 1})
    replay.insert(0)
    replay.extend([1, 2], wait=False)
    assert sum(map(len, shards)) == 1
    draws = {"sample": lambda: other.sample(3, timeout=0), "iterate": batches.__next__}
    if draw := (draws | {"mix": lambda: mixed.sample(3, timeout=0)}).get(call):
        assert sorted(draw().data) == [0, 1, 2]
        return
    if call == "save":
        other.save(tmp_path)
        other.reset()
        other.load(tmp_path)
    else:
        {"len": other.__len__, "close": replay.close}.get(call, getattr(other, call, None))()
    assert sum(map(len, shards)) == 3


def test_an_idle_writer_s_last_items_arrive_though_its_handle_is_dropped(afar, monkeypatch):
    monkeypatch.setattr("shmreplay.integrations.ray.remote_writer._LONGEST_TRUST", 1e6)
    replay, *shards = opened(afar, "mixed")
    tokens = np.zeros(3, np.int32)
    for number in range(5):
        tokens[:] = number
        replay.insert({"tokens": tokens, "name": "", "any": None, "number": number}, wait=False)
    del replay
    wait_until(lambda: sum(map(len, shards)) == 5)
    data = afar.attach("mixed").sample(50).data
    assert (np.stack(data["tokens"]) == data["number"][:, None]).all()


def test_a_program_s_last_writes_arrive_as_it_exits(cluster, afar):
    _, *shards = opened(afar, "uniform")
    program = """
import atexit, sys, ray
ray.init(sys.argv[1], namespace=sys.argv[2])
from shmreplay.integrations.ray import attach
replay = attach("afar/uniform", timeout=60)
atexit.register(replay.insert, 50, wait=False)
for number in range(50):
    replay.insert(number, wait=False)
"""
    arguments = [cluster.address, cluster.ray.get_runtime_context().namespace]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True, timeout=200)
    assert contents(shards) == list(range(51))


def test_writes_that_do_not_wait_still_wait_for_the_limiter_and_for_memory(
    afar, monkeypatch, no_courier
):
    replay, *shards = opened(afar, "queue")
    for number in range(40):
        replay.insert(number, wait=False, timeout=0)
    with pytest.raises(DeadlineExceededError, match="1 more to insert"):
        replay.insert(40, wait=False, timeout=0)
    assert contents(shards) == list(range(40))

    monkeypatch.setattr("shmreplay.integrations.ray.remote_writer._MOST_BYTES", 1000)
    replay, *shards = opened(afar, "uniform")
    for number in range(50):
        replay.insert(number, wait=False)
        assert sum(map(len, shards)) > number - 5
    replay.close()


def test_items_whose_room_another_writer_took_wait_for_more(afar, no_courier):
    replay, *shards = opened(afar, "queue")
    replay.insert(0)
    replay.extend([1, 2, 3], wait=False)
    for shard in shards:
        shard.extend(np.full(20 - len(shard), -1))
    replay._links.patience = 0.5
    with pytest.raises(DeadlineExceededError, match="wait=False"):
        replay.finish()
    replay._links.patience = 60
    for call in (replay.flush, functools.partial(replay.insert, 4, wait=False)):
        with pytest.raises(DeadlineExceededError, match="wait=False"):
            call(timeout=0)
    assert not replay.info.finished
    assert sorted(replay.sample(40, timeout=0).data)[-2:] == [-1, 0]
    replay.flush()
    assert contents(shards) == [1, 2, 3]


@pytest.mark.parametrize("call", ["insert", "flush", "close"])
def test_items_that_come_too_late_are_reported(afar, caplog, no_courier, call):
    replay, *shards = opened(afar, "queue")
    replay.insert(0)
    replay.extend([1, 2, 3], wait=False)
    for shard in shards:
        shard.finish()
    assert len(replay) == 1
    assert "3 items that were written with wait=False are given up" in caplog.text
    with pytest.raises(TableFinishedError, match="3 items"):
        replay.insert(4, wait=False) if call == "insert" else getattr(replay, call)()


def test_ctrl_c_neither_repeats_items_nor_loses_them_silently(afar, no_courier):
    replay, *shards = opened(afar, "uniform")
    replay.insert(-1)
    for interrupt in each_place():
        for shard in shards:
            shard.reset()
        replay.extend([0, 1, 2], wait=False)
        interrupt(replay.flush)
        try:
            replay.flush()
        except InterruptedError:
            len(replay)
            assert len(set(found := contents(shards))) == len(found)
            replay.insert(-1)
        else:
            assert contents(shards) == [0, 1, 2]


def test_a_forked_child_is_refused_before_it_can_hang(afar, no_courier):
    replay = opened(afar, "queue")[0]
    mixed = shmreplay.mix({replay: 1})
    replay.insert(0)
    replay.insert(1, wait=False)

    def child():
        for call in (replay.sample, mixed.sample, replay.insert, replay.delete):
            with pytest.raises(RuntimeError, match="forked"):
                call(1)
        replay.close()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert (process.exitcode, len(replay)) == (0, 2)


def test_items_of_any_kind_cross_nodes(afar):
    def item(n):
        return {"tokens": np.arange(n), "name": f"né{n}", "any": {n}, "number": n}

    replay = opened(afar, "mixed")[0]
    replay.insert(item(0))
    replay.extend({field: [item(n)[field] for n in (1, 2, 3)] for field in MIXED})
    data = replay.sample(40).data
    assert set(data["number"]) == {0, 1, 2, 3}
    for row, n in enumerate(data["number"]):
        np.testing.assert_equal({field: data[field][row] for field in MIXED}, item(n))

    replay = opened(afar, "free")[0]
    keys = [replay.insert({"a": 1}), *replay.extend(["text", (2.0, 3)])]
    info, data = replay.sample(30)
    assert data == [[{"a": 1}, "text", (2.0, 3)][keys.index(key)] for key in info.key]


def test_sequences_cross_nodes(server):
    for table in ("windows", "episodes"):
        replay, *shards = opened(server, table)
        for shard, steps in zip(shards, ([1, 2], [7, 8, 9]), strict=True):
            with shard.stream() as stream:
                stream.extend(np.array(steps))
        data = replay.sample(20).data
        if table == "windows":
            data = [steps[mask] for steps, mask in zip(*data, strict=True)]
        assert {tuple(steps) for steps in data} == {(1, 2), (7, 8, 9)}


def test_stacks_vector_rewards_and_goals_cross_nodes_and_episodes_are_local(server):
    def stack(older, newer):
        return np.repeat([[older], [newer]], 600, axis=1)

    replay, *shards = opened(server, "hindsight")
    for shard, first in zip(shards, (10, 20), strict=True):
        with shard.stream() as stream:
            stream.start(stack(first, first))
            for n in range(first, first + 3):
                stream.step(n, [n, -n], stack(n, n + 1), False, False)
    data = replay.sample(60).data
    assert set(data["action"]) == {10, 11, 12, 20, 21, 22}
    for row, n in enumerate(data["action"]):
        goal = n + data["future_offset"][row]
        assert n < goal <= n // 10 * 10 + 3 and data["reward"][row].tolist() == [n, -n]
        assert (data["next_observation"][row] == stack(n, n + 1)).all()
        assert (data["future_observation"][row] == stack(goal - 1, goal)).all()
    (run,) = replay.local().episodes()
    assert run["actions"].tolist() == [10, 11, 12]


def test_writers_from_afar_fill_compressed_shards_which_save_incrementally(afar, tmp_path):
    def item(n):
        return {"frame": np.full((64, 64), n), "tokens": np.full(500 + n, n), "number": n}

    replay, *shards = opened(afar, "pixels")
    for numbers in (range(10), range(10, 20)):
        replay.extend({field: [item(n)[field] for n in numbers] for field in PIXELS})
    info = replay.info
    ratios = [shard.table.compression_ratio for shard in info.shards]
    assert 2 < min(ratios) <= info.compression_ratio <= max(ratios)

    def files():
        return {(path.stat().st_ino, path.stat().st_mtime_ns) for path in tmp_path.rglob("*.npy")}

    replay.save(tmp_path, incremental=True)
    before = files()
    replay.insert(item(20))
    replay.save(tmp_path, incremental=True)
    assert before & files()
    data = replay.sample(400).data
    assert set(data["number"]) == set(range(21)) and all(map(len, shards))
    for row, n in enumerate(data["number"]):
        np.testing.assert_equal({field: data[field][row] for field in PIXELS}, item(n))


@pytest.mark.parametrize("wait", [True, False])
def test_jpeg_files_reach_the_shard_as_they_are_and_the_reader_so_too(afar, wait):
    from PIL import Image

    pixels = np.indices((2, 64, 64, 3)).sum(0).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels[0]).save(file, "JPEG", quality=95)
    replay, *shards = opened(afar, "camera")
    expected = shards[0].get([shards[0].insert([file.getvalue(), pixels[1]])]).data
    replay.reset()
    for _ in range(3):
        replay.insert([file.getvalue(), pixels[1]], wait=wait)
        with pytest.raises(SignatureError, match="whole JPEG files"):
            replay.extend([[file.getvalue()[:-200], pixels[1]]], wait=wait)
    assert len(replay) == 3
    for shard in shards:
        core = shard._attached().core
        pinned = core.look_up(shard.keys(), None)
        assert core.stored_blobs(pinned.rows())[0].tobytes().count(file.getvalue()) == len(shard)
    with received_bytes(replay) as received:
        data = replay.sample(3).data
    assert (data == expected).all() and sum(received) < data.nbytes / 5


def write_versions(shard, kind, versions):
    """Writes an episode with these versions, and returns the key of its first item."""
    steps = {"extras": {"version": versions, "value": np.zeros((len(versions), 2))}}
    if kind == "plain":
        return shard.extend(steps)[0]
    with shard.stream() as stream:
        if kind == "transitions":
            stream.start(0)
            extras = [{"version": version, "value": [0, 0]} for version in versions]
            keys = [stream.step(0, 0.0, 0, False, False, extras=own) for own in extras]
        else:
            keys = [stream.extend(steps)]
        return np.concatenate([*keys, stream.end_episode()])[0]


def extras_of(batch):
    return getattr(batch.data, "steps", batch.data)["extras"]


@pytest.mark.parametrize("kind", VERSIONED)
def test_an_update_reaches_each_key_s_shard_and_a_bad_one_reaches_none(server, kind):
    replay, near, far = opened(server, f"versioned {kind}")
    keys = [write_versions(shard, kind, [0, 0, 0]) for shard in (far, near, far)]
    has_steps = kind in ("windows", "episodes")
    values = np.arange(1, 13).reshape(3, 2, 2) if has_steps else np.arange(1, 7).reshape(3, 2)

    def stored():
        shards = zip(keys, (far, near, far), strict=True)
        return [extras_of(shard.get([key]))["value"][0].tolist() for key, shard in shards]

    untouched = stored()
    for error, fields, start in [
        (SignatureError, {"version": values[..., 0]}, 0),
        (SignatureError, {"value": values[:2]}, 0),
        (SignatureError, {"value": values[..., :1]}, 0),
        (ValueError, {"value": values}, [0, 0, -1]),
        (ValueError, {"value": values}, [0, 0, 2]),
        (ValueError, {"value": values}, [0, 0, 2**63 - 1]),
    ]:
        with pytest.raises(error):
            replay.update(keys, {"extras": fields}, start=start)
    assert stored() == untouched

    start = [1, 0, 1] if has_steps else 0
    assert replay.update(keys, {"extras": {"value": values}}, start=start) == 3
    first, second, third = values.tolist()
    if has_steps:
        first, second, third = [[0, 0], *first], [*second, [0, 0]], [[0, 0], *third]
    assert stored() == [first, second, third]
    replay.delete(keys[:1])
    assert replay.update(keys, {"extras": {"value": values}}) == 2


@pytest.mark.parametrize("kind", VERSIONED)
def test_expiry_covers_every_shard_and_the_items_drawn_before_a_timeout(server, kind):
    replay, near, far = opened(server, f"versioned {kind}")
    has_steps = kind in ("windows", "episodes")

    def write(shard, version):
        write_versions(shard, kind, [9, version] if has_steps else [version])

    for shard, version in [(near, 1), (near, 6), (far, 2), (far, 5)]:
        write(shard, version)
    with pytest.raises(DeadlineExceededError, match="4 are kept"):
        replay.sample(50, timeout=0)
    for shard, version in [(near, 3), (far, 4), (far, 7)]:
        write(shard, version)
    assert replay.info.min_version is None
    assert replay.expire(5) == 2
    write(far, 4)
    near.expire(6)
    info = replay.info
    assert (info.min_version, info.num_expired, info.current_size) == (5, 3, 1)
    replay.finish()
    (batch,) = replay.batches(50)
    versions = extras_of(batch)["version"]
    assert sorted(version[1] if has_steps else version for version in versions) == [5, 6, 7]


@pytest.mark.parametrize("kind", VERSIONED)
def test_equal_views_share_what_was_drawn_before_a_timeout_and_it_expires(server, kind):
    replay, near, far = opened(server, f"versioned {kind}")
    keys = [
        write_versions(shard, kind, [9, version] if kind in ("windows", "episodes") else [version])
        for shard, version in [(near, 1), (near, 5), (far, 2), (far, 6)]
    ]
    with pytest.raises(DeadlineExceededError, match="4 are kept"):
        replay.view({"v": "extras.value"}).sample(50, timeout=0)
    replay.view("extras")
    replay.expire(5)
    info, data = replay.view({"v": "extras.value"}).sample(2, timeout=0)
    assert (sorted(info.key), list(data), len(data["v"])) == ([keys[1], keys[3]], ["v"], 2)
    write_versions(far, kind, [9])
    view = replay.view("extras.value")
    with pytest.raises(DeadlineExceededError, match="1 are kept"):
        view.sample(50, timeout=0)
    replay.reset()
    with pytest.raises(DeadlineExceededError, match="0 are kept"):
        view.sample(2, timeout=0)


def test_a_view_reads_from_every_shard_and_only_its_bytes_cross(afar):
    replay, *shards = opened(afar, "hindsight")
    for number, shard in enumerate(shards):
        times = 10 * number + np.arange(6)
        stacks = np.broadcast_to(times[:, None, None] + [[-1], [0]], (6, 2, 600))
        is_last = np.arange(5) == 4
        with shard.stream() as stream:
            steps = (stacks[:-1], times[:-1], np.ones((5, 2)), stacks[1:])
            stream.extend(*steps, is_last, np.zeros(5, bool))
    reads = collections.namedtuple("Unknown", "actions reward")  # which no shard could unpickle
    view = replay.view(reads(shmreplay.At("action", range(3)), "reward"), n_step=2, discount=0.5)
    with received_bytes(view) as received:
        info, (actions, reward) = view.sample(200)
    assert 0 < sum(received) - sum(array.nbytes for array in (*info, actions, reward)) < 2000
    first = actions[:, :1]
    assert set(first.ravel()) == {*range(5), *range(10, 15)}
    assert (actions == np.minimum(first + range(3), first // 10 * 10 + 4)).all()
    assert (reward == np.where(first % 10 == 4, 1, 1.5)).all()

    goals = replay.view({"now": "action", "goal": shmreplay.Later("observation", discount=1)})
    goals, mixed = pickle.loads(pickle.dumps(goals)), shmreplay.mix({goals: 1})
    out = goals.sample(8).data
    with contextlib.closing(goals.batches(8, prefetch=4)) as batches:
        found = [next(batches), goals.sample(8, out=out), mixed.get(mixed.sample(8).info.key)]
    for _, data in found:
        assert (data["goal"].value[:, 1, 0] == data["now"] // 10 * 10 + 5).all()
        assert (data["goal"].offset == 5 - data["now"] % 10).all()
    with pytest.raises(ValueError, match="raise before"):
        replay.view(shmreplay.At("action", -1))


def test_a_view_s_local_handle_has_the_view(server):
    replay, _, _ = opened(server, "replay")
    view = replay.view("reward")
    view.insert({"obs": np.zeros(3), "reward": 2.0})
    assert view.local().sample(1).data.tolist() == [2]


def test_claims_are_local_and_global_draws_pass_over_them_and_wait_for_them(server):
    replay, near, far = opened(server, "queue")
    for name in ("claim", "episodes"):
        with pytest.raises(AttributeError, match=rf"use handle\.local\(\)\.{name}\(\)"):
            getattr(replay, name)
    near.extend([0, 1, 2])
    far.extend([3, 4, 5])
    own, other = replay.local().claim(2), far.claim(2)
    assert (len(replay), replay.info.current_claimed) == (6, 4)
    info, data = replay.sample(2)
    assert (data.tolist(), info.table_size.tolist()) == ([2, 5], [2, 2])
    replay.finish()
    batches = replay.batches(3, timeout=0)
    for call in (batches.__next__, lambda: replay.sample(1, timeout=0)):
        with pytest.raises(DeadlineExceededError):
            call()
    other.abandon()
    assert [batch.data.tolist() for batch in batches] == [[3, 4]], "without waiting for its own"
    assert own.commit() == 2
    assert (len(replay), replay.info.num_abandoned, replay.info.num_consumed) == (0, 2, 6)


def test_a_mix_takes_sharded_tables_beside_ordinary_ones(server):
    replay, near, far = opened(server, "prioritized")
    queue, _, far_queue = opened(server, "queue")
    plain = opened(server, "uniform")[1]
    near.insert(0, 1.0)
    far.insert(1, 3.0)
    plain.insert(2)
    mixed = shmreplay.mix({replay: 2, plain: 1, queue: 1}, seed=0)
    replay.close()
    with pytest.raises(DeadlineExceededError, match="table 'queue'"):
        mixed.sample(8, timeout=0)
    far_queue.extend([3, 4, 5])
    queue.finish()
    (info, data), last = mixed.batches(8)
    assert (sorted(data[:4]), data[4:].tolist()) == ([0, 1, 1, 1], [2, 2, 3, 4])
    assert last.data[2:].tolist() == [2, 5]
    assert mixed.source(info.key).tolist() == [0, 0, 0, 0, 1, 1, 2, 2]
    weights = np.array([2, 2 / 3, 1, 1, 1])[data]
    assert info.importance_weights(1, normalize=False) == pytest.approx(weights)
    assert pickle.loads(pickle.dumps(mixed)).update_priorities(info.key, data + 10) == 6
    assert [shard.get(shard.keys()).info.priority for shard in (near, far)] == [10, 11]
    mixed.close()


def test_a_mix_reads_changes_and_deletes_the_items_of_shards(server):
    replay, near, far = opened(server, "versioned plain")
    for shard, versions in ((near, [0, 1]), (far, [2, 3])):
        shard.extend({"extras": {"version": versions, "value": np.zeros((2, 2))}})
    mixed = shmreplay.mix({replay: 1})
    keys = MixKeys(1).of_table(0, np.concatenate([far.keys(), near.keys()]))
    assert mixed.delete(keys[1]) == 1
    assert mixed.update(keys, {"extras": {"value": np.arange(8).reshape(4, 2)}}) == 3
    info, data = mixed.get(keys)
    assert info.key.tolist() == keys[[0, 2, 3]].tolist()
    assert data["extras"]["version"].tolist() == [2, 0, 1]
    assert data["extras"]["value"][:, 0].tolist() == [0, 4, 6]
    assert mixed.get(keys[1:2]).data["extras"]["value"].shape == (0, 2)
    mixed.close()


def test_recent_counts_ages_within_each_shard(server):
    replay, near, far = opened(server, "recent")
    assert replay.table.sampler == selectors.Recent(2)
    near.extend([0, 1])
    far.delete(far.extend([2, 3, 4, -1, 5, -1])[[3, 5]])
    assert len(replay) == 6
    weights = 0.5 ** (np.array([1, 0, 5, 4, 3, 1]) / 2)
    assert_drawn_as_reported(*joined(replay.sample(500) for _ in range(20)), weights)


def test_each_prefetched_batch_is_stratified(server):
    replay, near, far = opened(server, "stratified")
    near.extend([0, 1], [1, 2])
    far.extend([2, 3], [4, 1])
    assert len(replay) == 4
    batches = replay.batches(8, prefetch=8)
    for _ in range(20):
        info, data = next(batches)
        assert np.bincount(data).tolist() == [1, 2, 4, 1]
        assert info.probability == pytest.approx(np.array([1, 2, 4, 1])[data] / 8)
    batches.close()


def test_load_brings_back_every_shard_or_none(server, tmp_path):
    replay, near, far = opened(server, "prioritized")
    keys = [near.insert(0, 1.0), far.insert(1, 3.0)]
    for _ in range(2):
        replay.save(tmp_path, incremental=True)
    assert len(list(tmp_path.glob("shard-*/*/*.order.npy"))) == 2
    replay.reset()
    replay.load(tmp_path)
    info, data = replay.sample(400)
    assert_drawn_as_reported(info, data, [1, 3])
    assert (info.key == np.array(keys)[data]).all()
    assert replay.delete([near.insert(2), far.insert(3), *keys]) == 4

    next(tmp_path.glob("shard-1-of-2/*/*leaf0.npy")).write_bytes(b"")
    with pytest.raises(CheckpointError, match="shard-1-of-2"):
        replay.load(tmp_path)
    assert len(replay) == 0
    (tmp_path / "shard-2-of-3").mkdir()
    with pytest.raises(CheckpointError, match="3 shards"):
        replay.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sampler": selectors.MinHeap()}, "min_heap sampler"),
        ({"sampler": selectors.MaxHeap(), "max_times_sampled": 1}, "max_heap sampler"),
        ({"sampler": selectors.Fifo()}, "Table.queue"),
        ({"sampler": selectors.Lifo()}, "Table.stack"),
        ({"sampler": selectors.WithoutReplacement()}, "epoch"),
        ({"signature": "infer"}, "Spec.like"),
    ],
)
def test_a_table_with_no_right_meaning_across_shards_is_refused(cluster, changes, message):
    with pytest.raises(ValueError, match=f"cannot be sharded.*{message}"):
        cluster.start([make_table(**changes)], name="refused")


def test_a_failed_start_raises_the_cause_and_frees_the_name(cluster, server):
    with pytest.raises(ValueError, match="is running"):
        cluster.start(TABLES)
    with pytest.raises(ValueError, match="live node"):
        cluster.start(TABLES, name="failed", nodes=["first"])
    huge = make_table(signature=Spec((1 << 20,), "uint8"), max_size=1 << 30)
    with pytest.raises(shmreplay.OutOfSpaceError):
        cluster.start([huge], name="failed", nodes=[cluster.there], patience=60)
    with pytest.raises(TableNotFoundError, match=r"servers in Ray namespace .* are \[.*'default'"):
        cluster.attach("failed/replay", timeout=0)
