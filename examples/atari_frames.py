"""Trains a DQN on an Atari game, from a table that stores each frame once, compressed.

    workers  --- stacks of 4 frames --->  "replay"  --- batches, by priority --->  learner
    workers  <---------------------- the newest network -------------------------  learner

Run it again, and it goes on from its last checkpoint. A minute shows the rates and the memory;
learning to play takes millions of steps. Needs: pip install ".[atari,torch]"
"""

import argparse
import copy
import functools
import io
import signal
import sys
import time
from pathlib import Path

import ale_py
import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import AtariPreprocessing, ClipReward, FrameStackObservation
from torch import nn

from shmreplay import (
    DeadlineExceededError,
    Server,
    Spec,
    Table,
    Transitions,
    checkpointers,
    rate_limiters,
    selectors,
)
from shmreplay.integrations.gymnasium import Collector
from shmreplay.integrations.torch import to_tensors

STACK = 4
BATCH_SIZE = 32
PUBLISH_EVERY, COPY_TARGET_EVERY = 50, 1_000  # learner steps
REPORT_EVERY, CHECKPOINT_EVERY = 10, 30  # seconds


def make_environment(game):
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    emulator = gymnasium.make(f"ALE/{game}-v5", frameskip=1)  # the wrapper skips frames
    return FrameStackObservation(ClipReward(AtariPreprocessing(emulator), -1, 1), STACK)


def make_tables(environment, capacity, warm_up):
    replay = Table(
        "replay",
        sampler=selectors.Prioritized(0.6),
        remover=selectors.Fifo(),
        max_size=capacity,
        rate_limiter=rate_limiters.MinSize(warm_up),
        signature={
            "observation": environment.observation_space,
            "action": environment.action_space,
        },
        # The environment stacks along axis 0, and the table keeps only each stack's new frame.
        items=Transitions(n_step=3, discount=0.99, frame_stack=STACK, stack_axis=0),
        compress=True,
    )
    # This table's one item is the learner's state, so that a checkpoint holds the whole run.
    learner = Table(
        "learner",
        sampler=selectors.Lifo(),
        remover=selectors.Fifo(),
        max_size=1,
        rate_limiter=rate_limiters.MinSize(1),
        signature=Spec((), "bytes"),
    )
    return [replay, learner]


class QNetwork(nn.Sequential):
    def __init__(self, actions):
        super().__init__(
            nn.Conv2d(STACK, 32, kernel_size=8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, kernel_size=3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * 7 * 7, 512),
            nn.ReLU(),
            nn.Linear(512, actions),
        )

    def forward(self, stacks):
        return super().forward(stacks / 255)


class Policy:
    """Takes the best action by the newest network, but for a share `epsilon` of random ones."""

    def __init__(self, actions, epsilon):
        self.network, self.actions, self.epsilon = QNetwork(actions), actions, epsilon

    def load_state_dict(self, weights):
        self.network.load_state_dict(weights)

    @torch.inference_mode()
    def __call__(self, stack):
        if np.random.random() < self.epsilon:
            return np.random.randint(self.actions)
        return self.network(torch.from_numpy(stack)[None]).argmax().item()


class Learner:
    """Double DQN, with prioritized replay and 3-step returns."""

    def __init__(self, actions, device):
        self.device = device
        self.network = QNetwork(actions).to(device)
        self.target = copy.deepcopy(self.network)
        self.optimizer = torch.optim.Adam(self.network.parameters(), lr=6.25e-5, eps=1.5e-4)
        self.updates = 0

    def update(self, batch):
        """Takes a gradient step, and returns the transitions' new priorities."""
        data = to_tensors(batch.data, device=self.device)
        rows = torch.arange(BATCH_SIZE, device=self.device)
        with torch.no_grad():
            next_actions = self.network(data["next_observation"]).argmax(dim=1)
            next_values = self.target(data["next_observation"])[rows, next_actions]
            returns = data["reward"] + data["bootstrap_discount"] * next_values
        values = self.network(data["observation"])[rows, data["action"]]
        losses = nn.functional.huber_loss(values, returns, reduction="none")
        weights = to_tensors(batch.info.importance_weights(0.4), device=self.device)
        self.optimizer.zero_grad()
        (weights * losses).mean().backward()
        self.optimizer.step()

        self.updates += 1
        if self.updates % COPY_TARGET_EVERY == 0:
            self.target.load_state_dict(self.network.state_dict())
        return (values.detach() - returns).abs().cpu().numpy() + 0.001

    def to_bytes(self):
        parts = (self.network, self.target, self.optimizer)
        file = io.BytesIO()
        torch.save([self.updates, [part.state_dict() for part in parts]], file)
        return file.getvalue()

    def restore(self, saved):
        self.updates, states = torch.load(io.BytesIO(saved), self.device, weights_only=True)
        for part, state in zip((self.network, self.target, self.optimizer), states, strict=True):
            part.load_state_dict(state)


def train(learner, replay, saved_learner, collector, options):
    began = reported = stored = time.monotonic()
    steps_before, updates_before = collector.steps, learner.updates
    is_over = False
    while not is_over:
        try:
            batch = replay.sample(BATCH_SIZE, timeout=0.5)
        except DeadlineExceededError:
            pass  # the workers have yet to play the warm-up
        else:
            replay.update_priorities(batch.info.key, learner.update(batch))
            if learner.updates % PUBLISH_EVERY == 0:
                collector.update_weights(learner.network.state_dict())

        now = time.monotonic()
        updates = learner.updates - updates_before
        is_over = now - began >= options.seconds or updates >= options.updates
        if now - stored >= CHECKPOINT_EVERY:
            saved_learner.insert(learner.to_bytes())
            stored = now
        if is_over or now - reported >= REPORT_EVERY:
            info, returns = replay.info, [episode.reward for episode in collector.take_episodes()]
            print(
                f"{now - began:4.0f} s {info.current_size:9,} steps "
                f"{info.allocated_bytes / max(1, info.current_size):7,.0f} bytes a step "
                f"{(collector.steps - steps_before) / (now - began):6,.0f} steps/s "
                f"{updates / (now - began):6.1f} updates/s"
                + (f"   clipped return {np.mean(returns):.1f}" if returns else ""),
                flush=True,
            )
            reported = now


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--game", default="Pong", help="such as Breakout or MsPacman (Pong)")
    add("--seconds", type=float, default=60, help="how long to train (60)")
    add("--updates", type=float, default=np.inf, help="end sooner, after this many updates")
    add("--actors", type=int, default=2, help="how many worker processes (2)")
    add("--capacity", type=int, default=1_000_000, help="the most steps to keep (1,000,000)")
    add("--warm-up", type=int, default=2_000, help="steps before the first update (2,000)")
    add("--device", default="cpu", help="the learner's, such as cuda (cpu)")
    add("--checkpoints", type=Path, help="their folder (build/atari-dqn/GAME)")
    options = parser.parse_args()
    if options.game.islower():  # the emulator's own spelling, such as ms_pacman
        options.game = options.game.title().replace("_", "")
    if f"ALE/{options.game}-v5" not in gymnasium.registry:
        parser.error(f"ale-py has no game {options.game!r}")
    if options.actors < 1 or not 1 <= options.warm_up <= options.capacity:
        parser.error("it takes at least one actor, and a --warm-up from 1 to the --capacity")
    options.checkpoints = options.checkpoints or Path("build", "atari-dqn", options.game)
    return options


def main():
    options = parse_options()
    torch.set_num_threads(max(1, torch.get_num_threads() - options.actors))
    make_env = functools.partial(make_environment, options.game)
    with make_env() as environment:
        tables = make_tables(environment, options.capacity, options.warm_up)
        actions = int(environment.action_space.n)
    learner = Learner(actions, options.device)
    # Each save writes only the steps that are new. The server saves once more as it ends.
    checkpointer = checkpointers.DefaultCheckpointer(
        options.checkpoints, every=CHECKPOINT_EVERY, incremental=True
    )

    with Server(tables, checkpointer=checkpointer) as server:
        replay, saved_learner = server.attach("replay"), server.attach("learner")
        if len(saved_learner):
            learner.restore(saved_learner.sample(1).data[0])
        verb = "Resuming" if server.restored_from else "Starting"
        print(f"{verb} with {len(replay):,} steps and {learner.updates:,} updates.", flush=True)

        # Some workers explore more than others.
        epsilons = np.geomspace(0.4, 0.05, options.actors)
        policies = [functools.partial(Policy, actions, epsilon) for epsilon in epsilons]
        weights = learner.network.state_dict()
        try:
            with Collector(replay, make_env, policies, weights=weights) as collector:
                train(learner, replay, saved_learner, collector, options)
        finally:
            saved_learner.insert(learner.to_bytes())
        info = replay.info

    print(f"Each frame is stored once, compressed {info.compression_ratio:.1f} to 1.")
    print(
        f"Saved {info.current_size:,} steps and {learner.updates:,} updates in "
        f"{options.checkpoints}."
    )


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
