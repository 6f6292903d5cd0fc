"""Trains a DQN agent on CartPole, with actor processes and a learner that share a replay buffer.

    actors  --- steps --->  replay buffer      --- batches, by priority --->  learner
    actors  <-------------  queue of networks  <--- the newest network -----  learner

Needs `shmreplay[gymnasium]`. Exits with 0 only if the greedy policy averages at least 195 over 20
episodes. With `--seconds 120` it keeps training, so that `shmreplay top` can be watched in another
terminal.
"""

import os

# The matrices are tiny, and the cores are better spent on actors. NumPy reads this at its import.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import argparse
import contextlib
import itertools
import multiprocessing
import signal
import sys
import time

import gymnasium
import numpy as np
from q_network import Adam, gradients, new_network, q_values

import shmreplay

LAYER_SIZES = (4, 64, 64, 2)
BATCH_SIZE = 128
REWARD_SCALE = 0.1  # keeps the Q-values below 10
PUBLISH_EVERY, COPY_TARGET_EVERY, EVALUATE_EVERY = 25, 25, 250  # learner steps
# An actor takes a network from the queue, and plays this many steps with it. So whichever side is
# faster waits, and a step is drawn 16 times on average, whatever the machine and the actors.
STEPS_PER_NETWORK = 200
FIRST_STEPS = 1_000  # before learning begins
GOAL, GOAL_EPISODES = 195, 20
# Training ends at this score or this step. The score is well above the goal, since it may be luck.
ENOUGH_SCORE, MOST_STEPS = 400, 20_000


def make_environment():
    # The network learns sooner when the cart's and the pole's numbers are of a similar size.
    scale = np.array([2, 1, 10, 1], np.float32)
    environment = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(environment, lambda state: state * scale, None)


def act(replay, networks, epsilon):
    """Plays with the learner's networks, but for a share `epsilon` of random actions."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the learner ends the run for all
    environment, rng = make_environment(), np.random.default_rng()
    observation, _ = environment.reset()
    # The first error is the learner's way to say that the run is over. The second means it died.
    with contextlib.suppress(shmreplay.TableFinishedError, shmreplay.ServerStoppedError):
        while True:
            network = networks.borrow(1)[0].data  # views of shared memory: nothing is copied
            for _ in range(STEPS_PER_NETWORK):
                explore = rng.random() < epsilon
                action = rng.integers(2) if explore else q_values(network, observation).argmax()
                following, reward, terminated, truncated, _ = environment.step(action)
                # With no priority given, a new transition gets the highest in the buffer.
                replay.add(
                    observation, action, reward * REWARD_SCALE, following, terminated, truncated
                )
                observation = environment.reset()[0] if terminated or truncated else following


def learn(replay, networks, seconds):
    """Double DQN, for at least `seconds`. Returns the best network that it came by."""
    network = target = new_network(LAYER_SIZES, np.random.default_rng())
    optimizer = Adam(network, learning_rate=2e-3)
    for _ in range(2 * FIRST_STEPS // STEPS_PER_NETWORK):  # with some to spare
        networks.insert(network, timeout=60)
    began, best_score, best = time.monotonic(), 0.0, network
    rows = np.arange(BATCH_SIZE)

    for step in itertools.count(1):
        info, data = replay.sample(BATCH_SIZE, timeout=60)
        next_actions = q_values(network, data["next_observation"]).argmax(axis=1)
        next_values = q_values(target, data["next_observation"])[rows, next_actions]
        returns = data["reward"] + data["bootstrap_discount"] * next_values
        errors = q_values(network, data["observation"])[rows, data["action"]] - returns
        replay.update_priorities(info.key, np.abs(errors) + 0.01)

        # The slope of the Huber loss, weighted to make up for the bias of sampling by priority.
        slopes = np.zeros((BATCH_SIZE, LAYER_SIZES[-1]), np.float32)
        slopes[rows, data["action"]] = info.importance_weights(0.4) * errors.clip(-1, 1)
        network = optimizer.step(network, gradients(network, data["observation"], slopes))

        if step % PUBLISH_EVERY == 0:
            networks.insert(network, timeout=60)
        if step % COPY_TARGET_EVERY == 0:
            target = network
        if step % EVALUATE_EVERY == 0:
            score, elapsed, counts = evaluate(network), time.monotonic() - began, replay.info
            if score > best_score:
                best_score, best = score, network
            print(
                f"{elapsed:5.1f} s {step:7,} updates {counts.num_inserted:8,} inserted "
                f"{counts.num_sampled:10,} sampled   greedy return {score:5.1f}",
                flush=True,
            )
            if elapsed >= seconds and (best_score >= ENOUGH_SCORE or step >= MOST_STEPS):
                return best


def evaluate(network):
    """The greedy policy's average return, on episodes that it has not been trained on."""
    environment, total = make_environment(), 0.0
    for _ in range(GOAL_EPISODES):
        observation, _ = environment.reset()
        terminated = truncated = False
        while not (terminated or truncated):
            action = q_values(network, observation).argmax()
            observation, reward, terminated, truncated, _ = environment.step(action)
            total += reward
    return total / GOAL_EPISODES


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--actors", type=int, default=3, help="how many actor processes (3)")
    parser.add_argument("--seconds", type=float, default=0, help="train for at least this long")
    options = parser.parse_args()
    if options.actors < 1:
        parser.error("--actors must be at least 1")

    # The buffer makes 3-step transitions of single steps.
    replay = shmreplay.ReplayBuffer(
        100_000, n_step=3, priority_exponent=0.6, min_size=FIRST_STEPS, name="cartpole"
    )
    server = shmreplay.Server([shmreplay.Table.queue("networks", 2, signature="infer")])
    # Both, and all their memory, go when this block or this process ends.
    with replay, server:
        print(f"{replay} is up, with {options.actors} actors.", flush=True)
        networks = server.attach("networks")
        actors = [
            multiprocessing.Process(target=act, args=(replay, networks, epsilon), daemon=True)
            for epsilon in np.geomspace(0.4, 0.05, options.actors)
        ]
        for actor in actors:
            actor.start()
        network = learn(replay, networks, options.seconds)
        networks.finish()
        for actor in actors:
            actor.join()

    score = evaluate(network)
    verdict = "Solved" if score >= GOAL else "Not solved"
    print(f"{verdict}: the greedy policy averages {score:.1f} over {GOAL_EPISODES} new episodes.")
    return 0 if score >= GOAL else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
