"""A million real Atari steps in one table, and the peers' memory for the same frames.

It is slow, so it runs only when it is asked for. The first run records the steps.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import xxhash

from benchmarks.harness.results import SB3_EXTRA, Row, number
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure, interleave, repeated
from benchmarks.peers import pixel_memory
from benchmarks.sections import pixels
from benchmarks.workloads import ours
from benchmarks.workloads.atari_recordings import steps_of
from shmreplay import Server

GAME = "Seaquest"  # its frames are of middling size among the eight games'
STEPS = 1_000_000
CHECKED_BATCHES = 1_000
SHARING = {"shares_observations": True}
# The peer, its set-up in words and as options, and the steps on which it is measured.
PEER_CASES = (
    ("SB3", "as it comes", {"codec": None}, 20_000),
    ("SB3", "`optimize_memory_usage`", {"codec": None} | SHARING, 20_000),
    (SB3_EXTRA, "lz4", {"codec": "lz4-block/0"}, 100_000),
    (SB3_EXTRA, "lz4 level 9, `optimize_memory_usage`", {"codec": "lz4-block/9"} | SHARING, 20_000),
    (SB3_EXTRA, "zstd level 3, `optimize_memory_usage`", {"codec": "zstd3"} | SHARING, 20_000),
    ("Reverb", "chunks of 5 frames", {"chunk_length": 5}, 100_000),
    ("Reverb", "chunks of 100 frames", {"chunk_length": 100}, 100_000),
)


def rows(settings: Settings) -> Iterator[Row]:
    shrink = 50 if settings.quick else 1
    for compress, steps in ((True, STEPS), (True, 100_000), (False, 100_000)):
        name = "shmreplay" + ", `compress=True`" * compress
        if settings.wants(name):
            yield _ours(settings, name, steps // shrink, compress)
    for peer, set_up, options, steps in PEER_CASES:
        name = f"{peer}, {set_up}"
        if peer in settings.peers and settings.wants(name):
            kind = "reverb" if peer == "Reverb" else "sb3"
            size = pixel_memory.bytes_a_step(kind, options, GAME, steps // shrink)
            yield _row(name, size, steps // shrink)


def _row(name: str, size: float, steps: int) -> Row:
    notes = {"GB for a million": number(size / 1e3), "Steps stored": f"{steps:,}"}
    return Row("a million steps", name, "bytes a step", {"Memory": Figure.of([size])}, notes)


def _digest(observation: np.ndarray, next_observation: np.ndarray, action: int) -> int:
    stacks = xxhash.xxh3_64(observation, seed=int(action))
    stacks.update(next_observation)
    return stacks.intdigest()


def _ours(settings: Settings, name: str, steps: int, compress: bool) -> Row:
    """Fills a table, and checks that what it samples was written."""
    written = set()
    with Server([pixels.make_table(steps, compress=compress)]) as server:
        replay = server.attach("replay")
        with pixels.adding(replay) as add:
            for step in steps_of(GAME, steps):
                add(step)
                written.add(_digest(step.observation, step.next_observation, step.action))
        ours.settle(replay)
        if len(replay) != steps:
            raise RuntimeError(f"the table holds {len(replay)} of {steps} steps")
        row = _row(name, replay.info.allocated_bytes / steps, steps)
        for _ in range(settings.rounds(CHECKED_BATCHES)):
            data = replay.sample(pixels.BATCH_SIZE).data
            items = zip(data["observation"], data["next_observation"], data["action"], strict=True)
            if not written.issuperset(itertools.starmap(_digest, items)):
                raise RuntimeError("a transition was sampled that was never written")
        turn = repeated(ours.sample(replay, pixels.BATCH_SIZE))
        seconds = interleave({name: turn}, settings.rounds(15))[name].median
    row.notes[f"µs to sample {pixels.BATCH_SIZE}"] = number(1e6 * seconds)
    return row
