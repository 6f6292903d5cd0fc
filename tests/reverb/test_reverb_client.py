import importlib
import pickle
import socket
import threading

import numpy as np
import pytest
from reverb_support import drain, info, step
from support import make_table, run_python, usage

import shmreplay as reverb
from shmreplay import Spec


def test_reverbs_names_and_module_paths_exist():
    paths = {
        "item_selectors": "Prioritized",
        "structured_writer": "StructuredWriter",
        "reverb_types": "TableInfo",
        "replay_sample": "ReplaySample",
        "errors": "DeadlineExceededError",
        "client": "Writer",
        "server": "Table",
        "trajectory_writer": "TrajectoryColumn",
        "pattern_dataset": "pattern_dataset_with_info",
        "platform.checkpointers_lib": "DefaultCheckpointer",
    }
    for path, name in paths.items():
        assert hasattr(importlib.import_module(f"shmreplay.{path}"), name)
    assert all(hasattr(reverb, name) for name in reverb.__all__)
    assert reverb.structured.Condition and reverb.checkpointers.TempDirCheckpointer


def test_a_client_finds_its_server_by_any_local_address(module_server):
    hosts = ["localhost", "127.0.0.1", "[::1]", "dns:///LOCALHOST", socket.gethostname()]
    for address in [module_server.name, *(f"{host}:{module_server.port}" for host in hosts)]:
        copy = pickle.loads(pickle.dumps(reverb.Client(address)))
        assert copy.server_address == address
        assert "queue0" in copy.server_info(timeout=0)
    with pytest.raises(ValueError, match="another machine"):
        reverb.Client(f"elsewhere.invalid:{module_server.port}").server_info()


def test_a_client_waits_for_its_server_and_follows_a_restart(serve, server_name):
    client = reverb.Client(server_name)
    with pytest.raises(reverb.DeadlineExceededError, match=server_name):
        client.server_info(timeout=0.01)
    early = threading.Thread(target=client.insert, args=(1, {"replay": 1}))
    early.start()
    server = serve(make_table(), name=server_name)
    early.join()
    assert info(client, "replay").current_size == 1
    server.stop()
    for call in (client.server_info, lambda: next(client.sample("replay"))):
        with pytest.raises(reverb.ServerStoppedError):
            call()
    server = serve(make_table(), name=server_name)
    client.insert(2, {"replay": 1})
    assert drain(client, "replay") == [[[2]]]
    server.stop()


def test_leaves_come_back_flat_with_reverbs_dtypes(client, fresh):
    table = fresh("queue")
    big_endian = np.arange(3, dtype=">i2")[::-1]
    data = {"z": [1, 2.5, True], "a": ("é", b"\0", np.array(["x", "yz"])), "m": big_endian}
    client.insert(data, {table: 1})
    ((sample,),) = client.sample(table)
    assert [(leaf.dtype, leaf.tolist()) for leaf in sample.data] == [
        (object, "é".encode()),
        (object, b"\0"),
        (object, [b"x", b"yz"]),
        ("int16", [2, 1, 0]),
        ("int64", 1),
        ("float64", 2.5),
        (bool, True),
    ]
    assert sample.info[1:] == (1.0, 1, 1.0, 1)
    assert list(map(type, sample.info)) == [int, float, int, float, int]


@pytest.mark.parametrize("leaf", [object(), None, 2**70, {1}, np.datetime64("2020")])
def test_what_is_no_array_is_refused_by_name(client, leaf):
    with pytest.raises(TypeError, match="'bad'"):
        client.insert({"good": 1, "bad": leaf}, {"queue0": 1})


def test_an_insert_is_checked_against_every_table_before_any_changes(client, fresh):
    free, strict = fresh("queue"), fresh("step_queue")
    with pytest.raises(ValueError, match=r"'obs' is float64 .* never cast"):
        client.insert({"obs": np.zeros(2), "reward": 0.0}, {free: 1, strict: 1})
    with pytest.raises(ValueError, match="finite"):
        client.insert(step(0), {free: 1, strict: float("inf")})
    with pytest.raises(ValueError, match="no table 'missing'"):
        client.insert(step(0), {free: 1, "missing": 1})
    assert drain(client, free) == []
    client.insert([np.ones(2, "float32"), 1.0], {free: 1, strict: np.float32(1)})
    assert drain(client, free) == drain(client, strict) == [[[[1, 1]], [1]]]


def test_an_unknown_table_is_caught_by_either_of_reverbs_handlers(client):
    for kind in (RuntimeError, ValueError, reverb.TableNotFoundError):
        with pytest.raises(kind, match="queue0"):
            client.reset("missing")


def test_sampling_reads_nothing_ahead_and_pins_nothing(module_server, client, fresh):
    table = fresh("queue")
    for number in range(4):
        client.insert(number, {table: 1})
    samples = client.sample(table, 4)
    assert [next(samples)[0].data for _ in range(2)] == [[0], [1]]
    assert info(client, table).rate_limiter_info.sample_stats.completed == 2
    core = module_server.attach(table)._attached().core
    usage(module_server.attach(table))
    assert not any(any(pins.values()) for _, _, pins in core.clients())
    del samples
    assert drain(client, table) == [[[2]], [[3]]]


def test_insert_and_sample_can_time_out(client, fresh):
    table = fresh("short_queue")
    with pytest.raises(reverb.DeadlineExceededError, match="1 more item"):
        next(client.sample(table, timeout_ms=0))
    client.insert(0, {table: 1})
    client.insert(1, {table: 1})
    with pytest.raises(reverb.DeadlineExceededError, match="1 more sample"):
        client.insert(2, {table: 1}, timeout_ms=1)
    assert drain(client, table) == [[[0]], [[1]]]


def test_priorities_are_mutated_whole_or_not_at_all(module_server, client, fresh):
    table = fresh("plain")
    handle = module_server.attach(table)
    first, second = keys = handle.extend([1, 2], 1.0).astype("uint64")
    with pytest.raises(ValueError):
        client.mutate_priorities(table, {first: 5, second: float("nan")}, [first])
    with pytest.raises(TypeError):
        client.mutate_priorities(table, deletes=[-1])
    assert handle.get(keys).info.priority.tolist() == [1, 1]
    client.mutate_priorities(table, {first: 2, int(second): np.float32(3), 2**64 - 1: 4}, keys[:1])
    assert handle.get(keys).info.priority.tolist() == [3]
    client.reset(table)
    assert len(handle) == 0


@pytest.mark.parametrize("kind", ["queue", "step_queue"])
def test_items_written_either_way_are_read_either_way(module_server, client, fresh, kind):
    table = fresh(kind)
    handle = module_server.attach(table)
    client.insert(step(1), {table: 1})
    np.testing.assert_equal(handle.borrow(1)[0].data, step(1))
    handle.extend([step(2)] * 2 if kind == "queue" else {"obs": [[2, 2]] * 2, "reward": [2, 2]})
    ((one_step,),) = client.sample(table)
    np.testing.assert_equal(one_step.data, [[2, 2], 2])
    assert drain(client, table) == [[[2, 2], 2]]


def test_every_kind_of_signature_is_written_and_read(serve):
    text = {"blob": Spec((), bytes), "tokens": Spec((None,), "int32"), "word": Spec((), str)}
    server = serve(
        make_table("text", text),
        make_table("inferred", "infer"),
        make_table("windows", {"x": Spec((), "int64")}, items=reverb.Windows(2)),
        make_table("episodes", {"x": Spec((), "int64")}, items=reverb.Episodes()),
    )
    client = server.in_process_client()
    item = {"blob": b"\xff", "tokens": np.arange(3, dtype="int32"), "word": "é"}
    client.insert(item, {"text": 1, "inferred": 1})
    np.testing.assert_equal(server.attach("text").borrow(1)[0].data, item)
    ((found,),) = client.sample("text", unpack_as_table_signature=True)
    np.testing.assert_equal(found.data, item)
    assert server.attach("inferred").signature["tokens"] == Spec((3,), "int32")
    for table in ("windows", "episodes"):
        with server.attach(table).stream() as stream:
            stream.extend({"x": [4, 5]})
        (steps,) = client.sample(table, unpack_as_table_signature=True)
        assert [one.data for one in steps] == [{"x": 4}, {"x": 5}]
        timesteps = reverb.TimestepDataset.from_table_signature(server.name, table, 1)
        assert next(iter(timesteps.batch(4))).data["x"].tolist() == [4, 5, 4, 5]
        items = reverb.TrajectoryDataset.from_table_signature(server.name, table, 1)
        assert next(iter(items.batch(2))).data["x"].tolist() == [[4, 5], [4, 5]]
        with pytest.raises(ValueError, match="stream"):
            client.insert({"x": 1}, {table: 1})


def test_a_checkpoint_keeps_the_time_axes_of_items(serve, tmp_path):
    def start():
        checkpointer = reverb.checkpointers.DefaultCheckpointer(str(tmp_path))
        table = reverb.Table.queue("q", 9, signature=Spec((2,), "float32"))
        return serve(table, checkpointer=checkpointer).localhost_client()

    client = start()
    client.insert(np.float32([1, 2]), {"q": 1})
    with client.trajectory_writer(3, validate_items=False) as writer:
        for number in range(3):
            writer.append(np.float32(number))
        writer.create_item("q", 1, writer.history[-2:])
        writer.create_item("q", 1, writer.history[-3:])
    assert client.checkpoint().startswith(str(tmp_path))
    items = [[one.data[0].tolist() for one in steps] for steps in start().sample("q", 3)]
    assert items == [[[1, 2]], [1, 2], [0, 1, 2]]


def test_a_pickled_client_works_in_another_interpreter(client, fresh):
    table = fresh("queue")
    code = (
        "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1])).insert(7, {sys.argv[2]: 1})"
    )
    run_python(code, pickle.dumps(client).hex(), table)
    assert drain(client, table) == [[[7]]]
