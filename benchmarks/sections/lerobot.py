"""The buffer for LeRobot, beside its own. $LEROBOT names a checkout of LeRobot."""

from __future__ import annotations

import itertools
import os
import runpy
import sys
import timeit
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks.harness.results import Check, Row, factor, number
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure, Turn, interleave, repeated
from benchmarks.workloads import camera, ours
from benchmarks.workloads.items import Call
from shmreplay import Jpeg
from shmreplay.integrations.lerobot import ReplayBuffer

PEER, BYTES = "LeRobot", '`"uint8"`'
IMAGES = {BYTES: "uint8", "`Jpeg(90)`": Jpeg(90), "`None`": None}
BATCH, EPISODE = 256, 120
# As its learner makes them, but without the augmentation. `optimize_memory` halves LeRobot's work.
OPTIONS = {"device": "cpu", "use_drq": False, "optimize_memory": True}
FILL, ADD, SAMPLE = "add a step, as it fills", "add a step, when it is full", f"sample {BATCH}"


def rows(settings: Settings) -> Iterator[Row]:
    if not settings.wants(FILL, ADD, SAMPLE, PEER, *IMAGES):
        return
    capacity = 300 if settings.quick else 5000
    buffers = {side: ReplayBuffer(capacity, **OPTIONS, images=how) for side, how in IMAGES.items()}
    if "LEROBOT" in os.environ:
        buffers[PEER] = _own_buffer_class(os.environ["LEROBOT"])(capacity, **OPTIONS)
    episode = _episode()
    adds = {side: _adding(buffer, episode) for side, buffer in buffers.items()}
    # A first lap also pays for new pages, and so is timed apart.
    turns = {side: _counted(add, capacity // 10) for side, add in adds.items()}
    filling = Row.of_times("lerobot", FILL, interleave(turns, rounds=9, warm_up=1))
    yield _with_lead(filling, at_least=1.0)
    for side in IMAGES:
        ours.settle(buffers[side].table)
    turns = {side: repeated(add, 0.05) for side, add in adds.items()}
    yield _with_lead(settings.times("lerobot", ADD, turns), at_least=1.0)
    turns = {side: repeated(lambda own=own: own.sample(BATCH)) for side, own in buffers.items()}
    yield _with_lead(settings.times("lerobot", SAMPLE, turns, rounds=7), at_least=1.5)
    for side, buffer in buffers.items():
        size = {"Memory a step": Figure.of([_bytes_of(buffer) / capacity / 1000])}
        yield Row("lerobot memory", side, "KB", size, {"PSNR, dB": _psnr(buffer, episode)})


def _counted(call: Call, count: int) -> Turn:
    return lambda: timeit.timeit(call, number=count) / count


def _with_lead(row: Row, at_least: float) -> Row:
    if PEER in row.figures:
        ratio = row.ratio(PEER, BYTES)
        row.notes[f"Gain with {BYTES}"] = factor(ratio)
        row.checks.append(Check(f"{PEER} / ours", ratio, at_least))
    return row


def _own_buffer_class(checkout: str) -> Any:
    """Runs that one module, without the package around it, which needs another Python and torch."""
    names = ("tqdm", "lerobot.datasets", "lerobot.utils.constants", "lerobot.utils.transition")
    sys.modules.update(
        stand_ins := {name: mock.Mock() for name in names if name not in sys.modules}
    )
    try:
        return runpy.run_path(os.path.join(checkout, "src/lerobot/rl/buffer.py"))["ReplayBuffer"]
    finally:
        for name in stand_ins:
            del sys.modules[name]


def _episode() -> list[dict[str, Any]]:
    """Gives the arguments of each `add`, as LeRobot's actor makes them. The reward is the time."""
    states = [{"observation.state": torch.randn(1, 18)} for _ in range(EPISODE + 1)]
    for view, frames in camera.views(EPISODE + 1).items():
        images = torch.from_numpy(frames).permute(0, 3, 1, 2).contiguous() / 255
        for state, image in zip(states, images, strict=True):
            state[f"observation.images.{view}"] = image[None]
    return [
        {"state": state, "action": torch.randn(1, 7), "reward": float(time), "next_state": after}
        | {"done": time == EPISODE - 1, "truncated": False}
        | {"complementary_info": {"discrete_penalty": torch.zeros(1), "is_intervention": False}}
        for time, (state, after) in enumerate(itertools.pairwise(states))
    ]


def _adding(buffer: Any, episode: list[dict[str, Any]]) -> Call:
    steps = itertools.cycle(episode)
    return lambda: buffer.add(**next(steps))


def _bytes_of(buffer: Any) -> int:
    if isinstance(buffer, ReplayBuffer):
        return buffer.table.info.allocated_bytes
    arrays = [*buffer.states.values(), *buffer.complementary_info.values(), *vars(buffer).values()]
    return sum(array.nbytes for array in arrays if isinstance(array, torch.Tensor))


def _psnr(buffer: Any, episode: list[dict[str, Any]]) -> str:
    """Of sampled images, against those that were added."""
    batch = buffer.sample(BATCH)
    errors = [
        (images[row] - episode[int(time)]["state"][key][0]).square().mean()
        for key, images in batch["state"].items()
        if "images" in key
        for row, time in enumerate(batch["reward"])
    ]
    error = torch.stack(errors).mean()
    return number(float(-10 * error.log10())) if error else "exact"
