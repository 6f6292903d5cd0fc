"""A refused call names its cause, stores nothing, and leaves the stream usable."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import NUMBER, make_table, usage, wait_until

from shmreplay import (
    DeadlineExceededError,
    Episodes,
    OutOfSpaceError,
    Server,
    ServerStoppedError,
    SignatureError,
    Spec,
    Table,
    TableFinishedError,
    Transitions,
    Windows,
    storage,
)

STEP = {"observation": NUMBER, "action": Spec((), "uint8")}
NO, YES = np.zeros(2, bool), np.ones(2, bool)


@pytest.fixture(scope="module")
def server():
    tables = [
        make_table("plain"),
        make_table("windows", {"x": Spec((), "uint8"), "text": Spec((), str)}, items=Windows(2)),
        make_table("numbers", items=Windows(2, pad=True)),
        make_table("inferred", "infer", items=Windows(2)),
        make_table("episodes", items=Episodes()),
        make_table("small", items=Episodes(), storage=storage.SharedMemory(1 << 16)),
        make_table("transitions", STEP, items=Transitions(2, 1.0)),
        make_table("extras", STEP | {"extras": {"value": NUMBER}}, items=Transitions()),
        Table.queue("queue", 2, signature=NUMBER, items=Windows(2, pad=True)),
    ]
    with Server(tables) as running:
        yield running


@pytest.fixture
def attach(server):
    def empty(name):
        handle = server.attach(name)
        handle.reset()
        return handle

    return empty


def contents(handle):
    return handle.get(handle.keys()).data


def test_a_step_that_does_not_fit_leaves_the_window_open(attach):
    handle = attach("windows")
    with handle.stream() as stream:
        stream.append({"x": 1, "text": "a"})
        for step, cause in [
            ({"x": 256, "text": "b"}, "'x' holds 256"),
            ({"x": [2], "text": "b"}, "'x' must have shape"),
            ({"x": 2, "text": 3}, "'text'.*int"),
            ({"x": 2}, "'text' is missing"),
            ({"x": 2, "text": "b", "y": 0}, "'y' is not in the signature"),
            (None, "must have the fields"),
        ]:
            with pytest.raises(SignatureError, match=cause):
                stream.append(step)
        for steps, cause in [
            ({"x": [2, 256], "text": ["b", "c"]}, "'x' holds 256"),
            ({"x": [2], "text": ["b", "c"]}, "'x' must have shape"),
            ({"x": [2, 3], "text": "bc"}, "'text' must be a list"),
        ]:
            with pytest.raises(SignatureError, match=cause):
                stream.extend(steps)
        for option in ({"priority": np.nan}, {"priority": [1, 2]}, {"timeout": -1}):
            with pytest.raises(ValueError, match=r"priorit|timeout"):
                stream.append({"x": 2, "text": "b"}, **option)
        assert len(stream.extend({"x": [], "text": []})) == 0
        assert usage(handle)["rows_in_use"] == 1
        stream.append({"x": 9, "text": "z"})
    assert contents(handle)["x"].tolist() == [[1, 9]]
    assert contents(handle)["text"].tolist() == [["a", "z"]]


def test_a_transition_that_does_not_fit_leaves_the_episode_open(attach):
    handle = attach("transitions")
    good = {"action": 1, "reward": 1, "next_observation": 1, "terminated": 0, "truncated": 0}
    with handle.stream() as stream:
        with pytest.raises(SignatureError, match="'observation'"):
            stream.start(0.5)
        stream.start(0)
        for change, cause in [
            ({"action": -1}, "'action' holds -1"),
            ({"next_observation": [1], "terminated": True}, "'observation' must have shape"),
            ({"reward": 1e39}, "'reward' holds 1e"),
            ({"reward": 10**400}, "reward"),
            ({"reward": None}, "reward"),
            ({"reward": np.ones(1)}, "'reward' must have shape"),
            ({"terminated": 2}, "terminated holds 2"),
            ({"truncated": {}}, "truncated"),
            ({"extras": 1}, "'extras' is not in the signature"),
        ]:
            with pytest.raises(SignatureError, match=cause):
                stream.step(**(good | change))
        stream.step(**good)
    assert contents(handle)["next_observation"].tolist() == [1]
    with attach("extras").stream() as stream, pytest.raises(SignatureError, match="'extras'"):
        stream.start(0)
        stream.step(**good)


def test_calls_out_of_order_say_what_to_call(attach):
    handle = attach("transitions")
    with handle.stream() as stream:
        with pytest.raises(RuntimeError, match=r"call start\(\) before step"):
            stream.step(0, 0.0, 1, False, False)
        stream.start(0)
        stream.step(0, 0.0, 1, False, False)
        with pytest.raises(RuntimeError, match=r"call end_episode\(\) before start"):
            stream.start(10)
        stream.step(0, 0.0, 2, True, False)
        with pytest.raises(RuntimeError, match="has ended its episode"):
            stream.step(0, 0.0, 3, False, False)
        stream.start(10)
        stream.step(0, 0.0, 11, False, False)
    assert contents(handle)["next_observation"].tolist() == [2, 2, 11]
    stream.close()
    with pytest.raises(RuntimeError, match="closed"):
        stream.start(0)


def test_one_environment_out_of_order_holds_back_the_whole_step(attach):
    handle = attach("transitions")
    with handle.stream(2, autoreset="disabled") as stream:
        stream.start([0, 10], where=[True, False])
        with pytest.raises(RuntimeError, match="environment 1 has no first observation"):
            stream.step([0, 0], [0, 0], [1, 11], YES, NO)
        for where, error in [([0, 1], TypeError), ([True], SignatureError), (True, SignatureError)]:
            with pytest.raises(error, match="where"):
                stream.start([0, 10], where=where)
        stream.start([0, 10], where=[False, True])
        with pytest.raises(SignatureError, match="'reward' holds"):
            stream.step([0, 0], [np.nan, 1e39], [1, 11], YES, NO)
        stream.step([0, 0], [0, 0], [2, 12], YES, YES)
    assert contents(handle)["next_observation"].tolist() == [2, 12]


def test_same_step_needs_a_final_observation_that_fits(attach):
    handle = attach("transitions")
    with handle.stream(2, autoreset="same_step") as stream:
        stream.start([0, 10])
        step = ([0, 0], [0, 0], [1, 20], [False, True], NO)
        for final, cause in [
            (None, r"final_observation=info\['final_obs'\]"),
            ([11, None], r"final_observation=info\['final_obs'\]"),
            ([11], "final_observation must have 2 values"),
            ([None, 11.5], "'final_observation' holds 11.5"),
        ]:
            with pytest.raises(SignatureError, match=cause):
                stream.step(*step, final_observation=final)
        stream.step(*step, final_observation=[None, 11])
    assert contents(handle)["next_observation"].tolist() == [11, 1]


def test_a_refused_first_step_fixes_no_signature(server):
    handle = server.attach("inferred")
    with handle.stream(2) as stream:
        assert len(stream.end_episode()) == 0
        with pytest.raises(SignatureError, match="shape"):
            stream.append(np.zeros(3, np.int8))
        with pytest.raises(ValueError, match="priorit"):
            stream.append(np.zeros(2, np.int8), np.inf)
        assert handle.signature is None
        stream.extend(np.zeros((2, 2, 5), np.float16))
    assert handle.signature == Spec((5,), "float16")
    assert contents(handle).shape == (2, 2, 5)


def test_a_write_that_times_out_stores_nothing_and_can_be_repeated(attach):
    handle = attach("queue")
    with handle.stream() as stream:
        stream.extend([1, 2])
        with pytest.raises(DeadlineExceededError, match="1 more sample"):
            stream.extend([3, 4], timeout=0.01)
        with pytest.raises(ValueError, match="admits at most 2 at once"):
            stream.extend([3, 4, 5], timeout=60)
        assert (len(handle), usage(handle)["rows_in_use"]) == (1, 2)
        handle.sample(1)
        stream.extend([3, 4], timeout=0)
        stream.end_episode(timeout=0)
        stream.append(5, timeout=0)
        with pytest.raises(DeadlineExceededError):
            stream.close(timeout=0)
        assert handle.sample(2).data.steps.tolist() == [[2, 3], [3, 4]]
    assert handle.sample(1).data.steps.tolist() == [[5, 0]]


def test_a_write_without_a_timeout_goes_in_as_the_limiter_admits(attach):
    handle = attach("queue")
    with handle.stream() as stream, ThreadPoolExecutor(1) as pool:
        keys = pool.submit(stream.extend, np.arange(21))
        wait_until(lambda: len(handle) == 2)
        with pytest.raises(RuntimeError, match="give each thread its own"):
            stream.append(0)
        info, windows = next(handle.batches(20, timeout=60))
    assert windows.steps.tolist() == [[step, step + 1] for step in range(20)]
    assert info.key.tolist() == keys.result().tolist()


@pytest.mark.parametrize(("steps", "kept"), [([1], [[1, 0]]), ([1, 2, 3], [[1, 2], [2, 3]])])
def test_an_exception_closes_the_stream_without_waiting(attach, steps, kept):
    handle = attach("queue")
    with pytest.raises(KeyboardInterrupt), handle.stream(2) as stream:
        for step in steps:
            stream.append([step, 0], where=[True, False])
        stream.append([0, 9], where=[False, len(steps) > 1])
        raise KeyboardInterrupt
    assert contents(handle).steps.tolist() == kept
    assert usage(handle)["rows_in_use"] == len(steps)


def test_an_episode_that_outgrows_the_storage_can_still_be_ended(attach):
    handle = attach("small")
    with handle.stream() as stream:
        stream.extend(np.arange(5000))
        with pytest.raises(OutOfSpaceError, match="max_bytes"):
            stream.extend(np.arange(5000))
    assert np.array_equal(contents(handle)[0], np.arange(5000))


def test_a_finished_table_refuses_steps_and_its_streams_close_quietly(attach):
    handle = attach("episodes")
    with handle.stream() as stream:
        stream.append(1)
        handle.finish()
        with pytest.raises(TableFinishedError):
            stream.append(2)
    assert usage(handle)["rows_in_use"] == 0


def test_a_stream_outlives_its_handle_and_notices_its_server_stop(serve):
    server = serve(make_table(items=Windows(1)))
    with server.attach("replay") as handle:
        stream = handle.stream()
    with stream:
        assert len(stream.append(1)) == 1
        server.stop()
        with pytest.raises(ServerStoppedError):
            stream.append(2)


def test_each_table_names_the_way_to_write_to_it(attach):
    numbers, transitions = attach("numbers"), attach("transitions")
    for call, cause in [
        (lambda: numbers.insert(1), "stream"),
        (lambda: numbers.extend([1]), "stream"),
        (numbers.reserve, "stream"),
        (attach("plain").stream, "insert"),
        (lambda: numbers.stream(0), "num_envs"),
        (lambda: numbers.stream(2, autoreset="next_step"), "end_episode"),
        (lambda: transitions.stream(2), "autoreset must be one of"),
        (lambda: transitions.stream(2, autoreset=True), "autoreset must be one of"),
        (lambda: attach("episodes").sample(1, out=np.zeros((1, 1), int)), "varies"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    with numbers.stream() as stream, pytest.raises(TypeError, match="pass the handle"):
        pickle.dumps(stream)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Windows(0), "length"),
        (lambda: Windows(2.5), "length"),
        (lambda: Windows(2, stride=0), "stride"),
        (lambda: Episodes(0), "max_length"),
        (lambda: Transitions(0), "n_step"),
        (lambda: Transitions(discount=1.5), "discount"),
        (lambda: Transitions(discount=np.nan), "discount"),
        (lambda: Transitions(frame_stack=0), "frame_stack"),
        (lambda: Transitions(frame_stack=2, frame_padding="reset"), "frame_padding"),
        (lambda: Transitions(stacked=["pixels"]), "needs a frame_stack"),
        (lambda: Transitions(frame_stack=2, stacked=[]), "stacked"),
        (lambda: Transitions(frame_stack=2, stacked=True), "stacked"),
        (lambda: make_table(items=Windows), "items"),
        (lambda: make_table(signature=None, items=Windows(2)), "signature of one step"),
        (lambda: make_table(signature={"obs": NUMBER}, items=Transitions()), "'observation'"),
        (lambda: make_table(signature=STEP | {"reward": NUMBER}, items=Transitions()), "'extras'"),
        (
            lambda: make_table(signature=STEP, items=Transitions(frame_stack=2, stacked="pixels")),
            "stacked names 'pixels'",
        ),
    ],
)
def test_a_bad_configuration_is_refused_when_it_is_made(make, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make()


@pytest.mark.parametrize("mode", ["next_step", "disabled"])
def test_a_final_observation_under_another_mode_names_the_likely_one(attach, mode):
    handle = attach("transitions")
    with handle.stream(2, autoreset=mode) as stream:
        stream.start([0, 10])
        stream.step([0, 0], [0, 0], [1, 11], NO, NO, final_observation=None)
        with pytest.raises(ValueError, match=f"has autoreset='{mode}'.*autoreset='same_step'"):
            stream.step([0, 0], [0, 0], [2, 0], [False, True], NO, final_observation=[None, 12])
    assert contents(handle)["next_observation"].tolist() == [1, 11]


@pytest.mark.parametrize("info", [{}, {"lives": 3}, [{}, {}]])
def test_an_environments_info_in_the_wrong_place_is_named(attach, info):
    handle = attach("transitions")
    with handle.stream(2, autoreset="next_step") as stream:
        with pytest.raises(SignatureError, match=r"pass env.reset\(\)\[0\]"):
            stream.start((np.array([0, 10]), info))
        stream.start((0, 10))
        with pytest.raises(TypeError, match="sixth argument of step is the priority"):
            stream.step([0, 0], [0, 0], [1, 11], NO, NO, info)
    assert len(handle) == 0
