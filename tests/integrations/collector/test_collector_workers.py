"""A collector's workers: their pace, weights, failures and ends."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import wait_until

gymnasium = pytest.importorskip("gymnasium")

from counting import Counting, Remembering, vector  # noqa: E402

from shmreplay import DeadlineExceededError, Spec, Table, TableFinishedError  # noqa: E402
from shmreplay.integrations.gymnasium import Collector, WorkerError, collector  # noqa: E402

pytestmark = pytest.mark.slow

STEP = {"observation": Counting.observation_space, "action": Spec((), "int64")}


@pytest.fixture
def replay(open_table):
    return open_table(signature=STEP, max_size=1000)


@pytest.fixture
def queue(serve):
    return serve(Table.queue("queue", 4, signature=STEP)).attach("queue")


def stored(replay):
    return replay.get(replay.keys()).data


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def failing_once_present(path):
    def step_that_fails():
        while not path.exists():
            time.sleep(0.01)
        raise KeyError("the reactor")

    return lambda: Counting(on_step=step_that_fails)


def touch_once_sampling_waits(replay, path):
    wait_until(replay._attached().core.waiters)
    path.touch()


def test_in_lock_step_each_round_is_exact_and_uses_the_newest_weights(replay):
    options = {"num_workers": 2, "lockstep": True, "weights": {"value": 7}}
    with Collector(replay, Counting, Remembering, **options) as workers:
        assert len(replay) == 0
        workers.collect(5)
        for value in range(20):
            weights = {"value": value}
            workers.update_weights(weights)
            weights["value"] = -1
            workers.collect(1)
    assert stored(replay)["action"].tolist() == [7] * 10 + np.arange(20).repeat(2).tolist()


def test_weights_are_passed_on_without_waiting_for_a_blocked_worker(queue):
    with Collector(queue, Counting, Remembering) as workers:
        wait_until(queue._attached().core.waiters)
        for value in range(1, 6):
            workers.update_weights({"value": value, "bulk": np.zeros(1_000_000)})
        actions = [queue.sample(1).data["action"][0] for _ in range(7)]
        assert actions == [0] * 5 + [5] * 2
        with pytest.raises(ValueError, match="lockstep=True"):
            workers.collect(1)


def test_a_round_that_the_limiter_blocks_says_so_and_can_be_completed(queue):
    with Collector(queue, Counting, lockstep=True) as workers:
        workers.collect(6, wait=False)
        wait_until(queue._attached().core.waiters)
        with pytest.raises(DeadlineExceededError, match="rate limiter holds back"):
            workers.collect(0, timeout=0.01)
        queue.sample(2)
        workers.collect(0)
        assert (workers.steps, len(queue)) == (6, 4)
        queue.finish()
        with pytest.raises(TableFinishedError):
            workers.collect(1)


def test_a_killed_worker_is_replaced_with_the_weights_a_new_seed_and_its_quota(replay):
    with Collector(replay, Counting, Remembering, num_workers=2, lockstep=True, seed=0) as workers:
        workers.update_weights({"value": 3})
        workers.collect(2)
        for number, kind in enumerate([signal.SIGKILL, signal.SIGTERM], 1):
            os.kill(workers.pids[0], kind)
            workers.collect(2)
            wait_until(lambda: workers.restarts == number and len(workers.pids) == 2)  # noqa: B023
            workers.collect(1)
        assert workers.steps == 16
    data = stored(replay)
    assert data["action"].tolist() == [3] * 16
    assert len(set(data["observation"][:, 0])) == 4


def test_a_seed_repeats_a_run_and_differs_by_worker(replay):
    def run(seed):
        replay.reset()
        policies = [None, lambda: lambda _: np.random.randint(1_000_000)]
        with Collector(replay, Counting, policies, lockstep=True, seed=seed) as workers:
            workers.collect(3)
        data = stored(replay)
        return set(data["observation"][:, 0]), set(data["action"])

    identities, actions = run(1)
    assert (len(identities), len(actions)) == (2, 6)
    assert run(1) == (identities, actions)
    assert not any(map(set.intersection, run(2), (identities, actions)))


def test_a_crash_loop_ends_in_an_error_that_names_the_signal(replay):
    def crash():
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(WorkerError, match=r"killed by signal 9 .*after 2 restarts"):  # noqa: SIM117
        with Collector(replay, lambda: Counting(on_step=crash), max_restarts=2):
            replay.sample(1)


def test_an_error_in_a_factory_is_raised_by_the_constructor(replay):
    with pytest.raises(WorkerError, match="NoSuchGame") as raised:
        Collector(replay, lambda: gymnasium.make("NoSuchGame-v0"))
    assert isinstance(raised.value.__cause__, gymnasium.error.NameNotFound)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_error_reaches_a_learner_that_is_blocked_in_sampling(replay, tmp_path, prefetch):
    workers = Collector(replay, failing_once_present(tmp_path / "go"), num_workers=1)
    with workers, ThreadPoolExecutor() as pool:
        pool.submit(touch_once_sampling_waits, replay, tmp_path / "go")
        with pytest.raises(WorkerError, match=r"(?s)in step_that_fails.*the reactor") as raised:
            next(replay.batches(1, prefetch=prefetch))
        assert isinstance(raised.value.__cause__, KeyError)
        assert not replay.info.finished
        with pytest.raises(WorkerError):
            workers.update_weights({})


def test_an_error_reaches_a_learner_on_another_thread(replay, tmp_path):
    def learn():
        with Collector(replay, failing_once_present(tmp_path / "go")):
            replay.sample(1)

    with ThreadPoolExecutor() as pool:
        learner = pool.submit(learn)
        touch_once_sampling_waits(replay, tmp_path / "go")
        with pytest.raises(WorkerError, match="the reactor"):
            learner.result()


def test_one_failure_stops_all_workers_even_if_it_cannot_be_pickled(replay):
    def fail():
        raise ValueError(step for step in ())

    workers = Collector(replay, [Counting, lambda: Counting(on_step=fail)], lockstep=True)
    with workers:
        with pytest.raises(WorkerError, match=r"(?s)worker 1 failed.*ValueError: <generator"):
            workers.collect(10**9)
        wait_until(lambda: workers.pids == [])


def test_closing_ends_blocked_and_stopped_workers_and_closes_their_environments(queue, tmp_path):
    def make_env():
        return Counting(on_close=(tmp_path / str(os.getpid())).touch)

    with Collector(queue, make_env, num_workers=2) as workers:
        wait_until(lambda: len(queue._attached().core.waiters()) == 2)
        pids = workers.pids
        os.kill(pids[0], signal.SIGSTOP)
    assert sorted(int(path.name) for path in tmp_path.iterdir()) == sorted(pids)
    assert not any(map(psutil.pid_exists, pids))
    assert workers.restarts == 0


def test_closing_kills_a_worker_that_is_stuck(replay, tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "GRACE", 0.1)
    stuck = tmp_path / "stuck"
    with Collector(replay, lambda: Counting(on_step=lambda: (stuck.touch(), time.sleep(999)))) as c:
        wait_until(stuck.exists)
        (pid,) = c.pids
    assert not psutil.pid_exists(pid)


def test_the_subprocesses_of_a_killed_worker_go_with_it(replay):
    with Collector(replay, lambda: vector("NextStep", gymnasium.vector.AsyncVectorEnv)) as workers:
        worker = psutil.Process(workers.pids[0])
        children = worker.children()
        assert len(children) >= 2
        for child in children:
            child.suspend()
        worker.kill()
        wait_until(lambda: workers.restarts == 1 and all(map(ended, children)))


SCRIPT = """
    import os, sys, time
    import gymnasium
    import shmreplay
    from shmreplay.integrations.gymnasium import Collector

    print("started", flush=True)
    replay = shmreplay.attach(sys.argv[1])
"""


def start_script(tmp_path, replay, rest, **options):
    (path := tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT) + textwrap.dedent(rest))
    command = [sys.executable, path, f"{replay._server}/{replay._table}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def test_a_script_needs_neither_a_main_guard_nor_close(open_table, tmp_path):
    replay = open_table(signature="infer")
    rest = """
        push = lambda observation: int(observation[2] > 0)
        Collector(replay, lambda: gymnasium.make("CartPole-v1"), lambda: push)
        replay.sample(1)
    """
    with start_script(tmp_path, replay, rest, stderr=subprocess.STDOUT) as script:
        assert (script.stdout.read(), script.wait()) == ("started\n", 0)
    data = stored(replay)
    assert len(data["action"]) > 0
    np.testing.assert_array_equal(data["action"], data["observation"][:, 2] > 0)


def test_no_worker_outlives_a_killed_parent_though_it_holds_the_gil(open_table, tmp_path):
    rest = """
        def hog(observation):
            print(os.getpid(), flush=True)
            sum(range(10**18))

        Collector(replay, lambda: gymnasium.make("CartPole-v1"), lambda: hog)
        os.fork()
        sys.stdin.read()
    """
    replay = open_table(signature="infer")
    with start_script(tmp_path, replay, rest, stdin=subprocess.PIPE) as script:
        assert script.stdout.readline() == "started\n"
        worker = psutil.Process(int(script.stdout.readline()))
        try:
            wait_until(lambda: len(psutil.Process(script.pid).children()) == 2)
            script.kill()
            wait_until(lambda: ended(worker))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
