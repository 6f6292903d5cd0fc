"""Copies of a `ReplayBuffer` in other processes and threads, and the life of its server."""

import copy
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import audit, has_ended, python_command, run_python

import shmreplay
from shmreplay import ReplayBuffer, ServerStoppedError
from shmreplay.coordinator import registry

STEPS = 200


def act(replay, actor, turn):
    """Adds one long episode, in step with the other actors."""
    for number in range(1000 * actor, 1000 * actor + STEPS):
        replay.add(number, actor, 1, number + 1, False)
        if number % 20 == 0:
            turn.wait(60)


def act_sample_and_close(replay, actor, turn):
    with replay:
        act(replay, actor, turn)
        assert replay.sample(4).data["reward"].shape == (4,)


def assert_whole_episodes(replay, actors):
    data = replay.get(replay.keys()).data
    ends = [(1000 * actor + step, STEPS - step) for actor in actors for step in range(STEPS)]
    found = zip(data["observation"], data["next_observation"], data["reward"], strict=True)
    assert sorted(found) == [(at, at + min(left, 3), min(left, 3)) for at, left in ends]
    assert audit(replay) == []


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_each_process_adds_episodes_of_its_own_for_a_learner_that_waits(method):
    context = multiprocessing.get_context(method)
    turn = context.Barrier(2)
    with ReplayBuffer(1000, n_step=3, discount=1, min_size=10) as replay:
        actors = [
            context.Process(target=act_sample_and_close, args=(replay, actor, turn))
            for actor in (1, 2)
        ]
        for actor in actors:
            actor.start()
        assert set(replay.sample(8).data["action"]) <= {1, 2}  # before any signature is fixed
        for actor in actors:
            actor.join()
        assert [actor.exitcode for actor in actors] == [0, 0]
        assert_whole_episodes(replay, (1, 2))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_an_actor_that_exits_without_closing_loses_no_step(method):
    context = multiprocessing.get_context(method)
    turn = context.Barrier(1)
    with ReplayBuffer(1000, n_step=3, discount=1) as replay:
        actor = context.Process(target=act, args=(replay, 1, turn))
        actor.start()
        actor.join()
        assert actor.exitcode == 0
        assert_whole_episodes(replay, [1])


def test_nor_does_a_copy_that_is_dropped():
    with ReplayBuffer(1000, n_step=3, discount=1) as replay, ThreadPoolExecutor(1) as pool:
        dropped = copy.copy(replay)
        pool.submit(act, dropped, 1, threading.Barrier(1)).result()
        pool.submit(int).result()  # so the thread has let go of its last task
        assert len(replay) == STEPS - 2
        del dropped
        assert_whole_episodes(replay, [1])


def test_an_exit_leaves_the_episodes_of_running_threads_and_of_the_parent_open():
    def add_in_two_threads():
        added = threading.Event()

        def add_and_stay():
            replay.add(20, 0, 0, 21, False)
            added.set()
            threading.Event().wait()

        threading.Thread(target=add_and_stay, daemon=True).start()
        added.wait()
        ended = threading.Thread(target=replay.add, args=(30, 0, 0, 31, False))
        ended.start()
        ended.join()

    with ReplayBuffer(10, n_step=2) as replay:
        replay.add(10, 0, 0, 11, False)
        child = multiprocessing.get_context("fork").Process(target=add_in_two_threads)
        child.start()
        child.join()
        assert replay.get(replay.keys()).data["observation"].tolist() == [30]


def test_a_fork_in_mid_episode_leaves_the_parents_episode_alone():
    with ReplayBuffer(10, n_step=2, discount=1) as replay:
        replay.add(0, 0, 1, 1, False)
        context = multiprocessing.get_context("fork")
        child = context.Process(target=replay.add, args=(1, 0, 10, 50, True))
        child.start()
        child.join()
        replay.add(1, 0, 2, 2, True)
        assert replay.get(replay.keys()).data["reward"].tolist() == [10, 3, 2]


def test_each_thread_adds_episodes_of_its_own():
    with ReplayBuffer(1000, n_step=3, discount=1) as original:
        turn = threading.Barrier(3)
        with copy.copy(original) as replay, ThreadPoolExecutor(3) as pool:
            actors = [pool.submit(act, replay, actor, turn) for actor in range(3)]
            original.sample(1)
            for actor in actors:
                actor.result()
        assert_whole_episodes(original, range(3))
        with pytest.raises(ValueError, match="is closed"):
            replay.add(0, 0, 0, 0, False)


@pytest.mark.parametrize("ending", ["close", "collection"])
def test_a_copy_that_outlives_the_server_raises_and_joins_no_later_buffer(ending, server_name):
    replay = ReplayBuffer(10, name=server_name)
    replay.add(0, 0, 0, 1, False)
    pid, pickled = replay._own_server.pid, pickle.dumps(replay)
    used = pickle.loads(pickled)
    used.add(0, 0, 0, 1, False)
    if ending == "close":
        replay.close()
        replay.close()
        with pytest.raises(ValueError, match="is closed"):
            replay.add(1, 0, 0, 2, False)
    else:
        del replay
    assert has_ended(pid)
    with ReplayBuffer(10, name=server_name) as later:
        for stale in (used, pickle.loads(pickled)):
            for call in (lambda it: it.add(1, 0, 0, 2, False), lambda it: it.sample(1), len):
                with pytest.raises(ServerStoppedError):
                    call(stale)
            stale.close()
        assert len(later) == 0


@pytest.mark.parametrize(
    "parting", ["replay.close()", "del replay", "sys.exit()", "os.kill(os.getpid(), 9)"]
)
def test_it_ends_with_the_original_although_a_fork_has_a_copy(parting):
    code = f"""
        import os, sys, time, shmreplay

        replay = shmreplay.ReplayBuffer(10)
        print(replay._server, flush=True)
        if fork := os.fork():
            replay.sample(1)
            {parting}
            os.waitpid(fork, 0)
            sys.exit()
        try:
            while True:
                replay.add(0, 0, 0, 0, False)
                time.sleep(0.01)
        except shmreplay.ServerStoppedError:
            print("stopped")
    """
    # The pipes end only with the fork and the coordinator.
    result = subprocess.run(python_command(code), capture_output=True, text=True, timeout=100)
    name, outcome = result.stdout.split()
    assert (outcome, result.stderr) == ("stopped", "")
    assert not [file for file in os.listdir("/dev/shm") if registry.server_id(name) in file]


def test_actors_that_are_left_to_the_exit_handlers_keep_it_to_their_end():
    code = """
        import atexit, multiprocessing.util, shmreplay

        def act():
            exiting.wait()
            replay.add(0, 0, 0, 0, False)
            print(len(replay))

        context = multiprocessing.get_context("fork")
        exiting = context.Event()
        atexit.register(exiting.set)  # runs after the server's handler, and before the join
        replay = shmreplay.ReplayBuffer(10)
        context.Process(target=act).start()
    """
    result = run_python(code)  # whose pipes end only with the coordinator
    assert (result.stdout, result.stderr) == ("1\n", "")


def test_a_killed_actor_loses_only_the_steps_that_were_waiting():
    def add_and_die():
        for number in range(5):
            replay.add(number, 0, 1, number + 1, False)
        os.kill(os.getpid(), signal.SIGKILL)

    with ReplayBuffer(10, n_step=2) as replay:
        actor = multiprocessing.get_context("fork").Process(target=add_and_die)
        actor.start()
        actor.join()
        replay.add(7, 0, 1, 8, True)
        assert replay.get(replay.keys()).data["observation"].tolist() == [0, 1, 2, 3, 7]
        assert audit(replay) == []


class Scaling(ReplayBuffer):
    scale = 1

    def add(self, observation, action, reward, *rest):
        return super().add(observation, action, reward * self.scale, *rest)


def test_a_subclass_keeps_its_attributes_in_a_copy():
    with Scaling(10) as replay:
        replay.scale = 3
        pickle.loads(pickle.dumps(replay)).add(0, 0, 2, 1, False)
        assert replay.sample(1).data["reward"] == [6]


def test_a_name_lets_others_attach_and_shows_in_the_cli(server_name):
    with ReplayBuffer(10, name=server_name) as named, ReplayBuffer(10):
        named.add(3, 0, 0, 4, False)
        code = "import sys, shmreplay; print(shmreplay.attach(sys.argv[1]).sample(1).data)"
        assert "'observation': array([3])" in run_python(code, server_name).stdout
        command = [sys.executable, "-m", "shmreplay", "info", server_name]
        assert server_name in subprocess.check_output(command, text=True)


def test_one_without_a_name_is_not_taken_for_another_table(open_table):
    with ReplayBuffer(10):
        open_table().insert(1)
        assert len(shmreplay.attach("replay")) == 1
