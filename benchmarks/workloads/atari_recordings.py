"""Real Atari frames from random play, recorded once and kept under build/.

`python -m benchmarks.workloads.atari_recordings Seaquest --parts 50` records a million steps
ahead of a run.
"""

from __future__ import annotations

import argparse
import itertools
import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

GAMES = (
    "Pong",
    "Breakout",
    "Seaquest",
    "MontezumaRevenge",
    "Enduro",
    "SpaceInvaders",
    "MsPacman",
    "Qbert",
)
FRAME = (84, 84)
STACK = 4
PART_STEPS = 20_000
FOLDER = Path(__file__).resolve().parents[2] / "build" / "atari"


class Step(NamedTuple):
    is_first: bool
    observation: np.ndarray
    action: np.int64
    reward: float
    next_observation: np.ndarray
    terminated: bool
    truncated: bool


@dataclass(frozen=True)
class Recording:
    """Whole episodes, end to end. The last is cut off, and so truncated."""

    frames: np.ndarray
    """What the player saw before each step."""
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    ends: np.ndarray
    """True at each episode's last step."""
    last_frames: np.ndarray
    """What the player saw after each episode's last step."""

    def steps(self) -> Iterator[Step]:
        """Gives the steps with stacked observations, as `FrameStackObservation` shows them."""
        begin = 0
        for last, last_frame in zip(np.flatnonzero(self.ends), self.last_frames, strict=True):
            padding = [self.frames[begin]] * (STACK - 1)
            frames = np.concatenate([padding, self.frames[begin : last + 1], [last_frame]])
            for time, step in enumerate(range(begin, last + 1)):
                yield Step(
                    is_first=time == 0,
                    observation=frames[time : time + STACK],
                    action=self.actions[step],
                    reward=float(self.rewards[step]),
                    next_observation=frames[time + 1 : time + 1 + STACK],
                    terminated=bool(self.terminated[step]),
                    truncated=bool(self.ends[step] and not self.terminated[step]),
                )
            begin = last + 1


def path_of(game: str, part: int = 0) -> Path:
    """Records that part of a game, unless it is there already. Each part has its own seed."""
    path = FOLDER / f"{game}-{part}.npz"
    if not path.exists():
        _save(_play(game, seed=part), path)
    return path


def recording(game: str, part: int = 0) -> Recording:
    with np.load(path_of(game, part)) as arrays:
        return Recording(**arrays)


def steps_of(game: str, count: int) -> Iterator[Step]:
    """Gives a game's first steps, with one part in memory at a time."""
    steps = (step for part in itertools.count() for step in recording(game, part).steps())
    return itertools.islice(steps, count)


def _play(game: str, seed: int) -> Recording:
    import ale_py
    import gymnasium

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    emulator = gymnasium.make(f"ALE/{game}-v5", frameskip=1, obs_type="grayscale")
    environment = gymnasium.wrappers.AtariPreprocessing(emulator)
    environment.action_space.seed(seed)

    frames = np.empty((PART_STEPS, *FRAME), np.uint8)
    actions, rewards = np.empty(PART_STEPS, np.int64), np.empty(PART_STEPS, np.float32)
    terminated, ends = np.empty(PART_STEPS, bool), np.empty(PART_STEPS, bool)
    last_frames = []
    frame, _ = environment.reset(seed=seed)
    for step in range(PART_STEPS):
        frames[step], actions[step] = frame, environment.action_space.sample()
        frame, rewards[step], terminated[step], truncated, _ = environment.step(actions[step])
        ends[step] = terminated[step] or truncated or step == PART_STEPS - 1
        if ends[step]:
            last_frames.append(frame)
            frame, _ = environment.reset()
    environment.close()
    return Recording(frames, actions, rewards, terminated, ends, np.stack(last_frames))


def _save(played: Recording, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}")
    # numpy.savez_compressed has no level, and its own takes a good part of the emulator's time.
    with zipfile.ZipFile(unfinished, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in vars(played).items():
            with archive.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array(file, array)
    unfinished.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("games", nargs="*", default=GAMES)
    parser.add_argument("--parts", type=int, default=1, help=f"of {PART_STEPS:,} steps each")
    options = parser.parse_args()
    for game in options.games:
        for part in range(options.parts):
            print(path_of(game, part), flush=True)


if __name__ == "__main__":
    main()
