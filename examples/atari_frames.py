"""Actors play an Atari game into a table that stores each frame once, while a learner samples.

The learner gets what a DQN needs: stacks of 4 frames, 3-step rewards, and the stacks 3 steps on.
Needs: pip install 'shmreplay[atari]'
"""

import argparse
import multiprocessing
import time

import numpy as np
from ale_py.vector_env import AtariVectorEnv

import shmreplay
from shmreplay import Server, Spec, Table, Transitions, rate_limiters, selectors

FRAME = (84, 84)
STACK = 4
BATCH_SIZE = 32
ENVS_PER_ACTOR = 4


def act(game, steps, seed):
    """Plays at random. The environments give single frames: the table does the stacking."""
    envs = AtariVectorEnv(game, ENVS_PER_ACTOR, stack_num=1, num_threads=1)
    envs.action_space.seed(seed)
    replay = shmreplay.attach("frames")
    with replay.stream(ENVS_PER_ACTOR, autoreset=envs.metadata["autoreset_mode"]) as stream:
        frames, _ = envs.reset(seed=seed * ENVS_PER_ACTOR)
        stream.start(frames[:, 0])
        for _ in range(steps // ENVS_PER_ACTOR):
            actions = envs.action_space.sample()
            frames, rewards, terminated, truncated, _ = envs.step(actions)
            stream.step(actions, rewards, frames[:, 0], terminated, truncated)
    envs.close()


def learn(replay, actors):
    """Samples for as long as anyone plays, and prints the rates."""
    began = time.perf_counter()
    while any(actor.is_alive() for actor in actors):
        try:
            # With a network, the target is: reward + bootstrap_discount * max Q(next_observation)
            replay.sample(BATCH_SIZE, timeout=0.05)
        except shmreplay.DeadlineExceededError:
            began = time.perf_counter()  # the actors are still loading the game
    if any(actor.exitcode for actor in actors):
        raise SystemExit("an actor failed")
    seconds, info = time.perf_counter() - began, replay.info
    print(f"wrote {info.num_inserted:,} transitions, {info.num_inserted / seconds:,.0f} a second")
    print(f"sampled {info.num_sampled:,} transitions, {info.num_sampled / seconds:,.0f} a second")


def report_memory(replay):
    stacks = replay.sample(BATCH_SIZE).data["observation"]
    print(f"a batch of observations has shape {stacks.shape}")
    stored, plain = replay.info.allocated_bytes / len(replay), 2 * stacks[0].nbytes
    print(f"the table takes {stored:,.0f} bytes a frame, and a raw frame has {np.prod(FRAME):,}")
    print(f"two plain stacks to a transition would take {plain:,}, {plain / stored:.1f}x as much")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="pong")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10_000, help="of each actor")
    options = parser.parse_args()
    if options.actors < 1 or options.steps < 100:
        parser.error("it takes at least one actor and 100 steps")

    table = Table(
        "frames",
        sampler=selectors.Uniform(),
        remover=selectors.Fifo(),
        max_size=options.actors * options.steps * 3 // 4,  # so that it fills, and evicts
        rate_limiter=rate_limiters.MinSize(BATCH_SIZE),
        signature={"observation": Spec(FRAME, "uint8"), "action": Spec((), "int64")},
        items=Transitions(n_step=3, discount=0.99, frame_stack=STACK),
    )
    with Server([table]):
        actors = [
            multiprocessing.Process(
                target=act, args=(options.game, options.steps, seed), daemon=True
            )
            for seed in range(options.actors)
        ]
        for actor in actors:
            actor.start()
        replay = shmreplay.attach("frames")
        learn(replay, actors)
        report_memory(replay)


if __name__ == "__main__":
    main()
