"""The memory that an Acme Atari agent's replay takes on Reverb, and here with `compress=True`.

The writes are those of Acme's adders: stacks of four frames along the last axis, as the items of
its DQN or R2D2. Memory is the growth of the process, and of our table's shared memory, a step.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from benchmarks.harness.results import OURS, Row
from benchmarks.harness.timing import Figure
from benchmarks.peers.reverb_turns import answer_turns, load, started
from benchmarks.workloads import atari_recordings

if TYPE_CHECKING:  # Reverb's process runs this file too, and has no shmreplay.
    from benchmarks.harness.settings import Settings

GAMES = ("Pong", "Seaquest", "MsPacman", "Enduro")
STACKED = (*atari_recordings.FRAME, atari_recordings.STACK)
# The steps that an item spans, and those from one item to the next. Both are Acme's defaults.
ITEMS = {"5-step transitions": (6, 1), "sequences of 121, every 40 steps": (121, 40)}
WARM_UP_STEPS = 1000


@functools.lru_cache(1)
def first_steps(game: str, count: int) -> list[atari_recordings.Step]:
    """They are all in memory from the start, so that reading them adds nothing to the growth."""
    return list(atari_recordings.steps_of(game, count))


def memory_a_step(reverb: Any, game: str, kind: str, steps: int) -> float:
    span, period = ITEMS[kind]
    spec = getattr(reverb, "Spec", None) or sys.modules["tensorflow"].TensorSpec
    lead = () if period == 1 else (None,)
    signature = {"observation": spec((*lead, *STACKED), "uint8"), "action": spec(lead, "int64")}
    if period == 1:
        signature["next_observation"] = signature["observation"]
    selectors = reverb.selectors.Prioritized(0.6), reverb.selectors.Fifo()
    room = (WARM_UP_STEPS + steps) // period + 100
    options = {"compress": True} if reverb.__name__ == "shmreplay" else {}
    limiter = reverb.rate_limiters.MinSize(1)
    table = reverb.Table("replay", *selectors, room, limiter, signature=signature, **options)
    server = reverb.Server([table])
    writer = server.localhost_client().trajectory_writer(span)
    recorded = iter(first_steps(game, WARM_UP_STEPS + steps))

    def write(count: int) -> int:
        """Returns the bytes in use afterwards."""
        for step in itertools.islice(recorded, count):
            if step.is_first:
                writer.end_episode()
            stack = np.ascontiguousarray(np.moveaxis(step.observation, 0, -1))
            writer.append({"observation": stack, "action": step.action})
            if item := item_due(writer, span, period, step.terminated or step.truncated):
                writer.create_item("replay", 1.0, item)
                writer.flush(5)
        writer.flush()
        ctypes.CDLL(None).malloc_trim(0)
        used = psutil.Process().memory_info()
        return used.rss - used.shared + getattr(table.info, "allocated_bytes", 0)

    before = write(WARM_UP_STEPS)
    growth = write(steps) - before
    writer.close()
    server.stop()
    return growth / steps


def item_due(writer: Any, span: int, period: int, is_last: bool) -> dict[str, Any] | None:
    history, steps = writer.history, writer.episode_steps
    if period == 1:
        first = -min(span, steps)
        item = {name: column[first] for name, column in history.items()}
        return item | {"next_observation": history["observation"][-1]} if steps > 1 else None
    beyond_last_item = (steps - span) % period
    if steps >= span and beyond_last_item == 0:
        length = span
    elif is_last:
        length = steps if steps < span else span - period + beyond_last_item
    else:
        return None
    return {name: column[-length:] for name, column in history.items()}


def rows(settings: Settings) -> Iterator[Row]:
    games = GAMES[:1] if settings.quick else GAMES
    cases = [case for case in itertools.product(games, ITEMS) if settings.wants(", ".join(case))]
    if "Reverb" not in settings.peers or not cases:
        return
    steps = 2_000 if settings.quick else 8_000
    with started(__name__, ["shmreplay", "reverb"]) as processes:
        sides = {OURS: processes["shmreplay"], "Reverb": processes["reverb"]}
        for game, kind in cases:
            atari_recordings.path_of(game)  # Reverb's environment has no emulator
            for side in sides.values():  # nothing is timed, so they write side by side
                side.begin_turn(game, kind, steps)
            figures = {name: Figure.of([float(side.answer())]) for name, side in sides.items()}
            row = Row("reverb-atari", f"{game}, {kind}", "bytes a step", figures)
            yield row.with_ratio(OURS, "Reverb", at_most=1)


if __name__ == "__main__":
    library = load(sys.argv[1])
    answer_turns(lambda *case: memory_a_step(library, *case))
