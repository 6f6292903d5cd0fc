"""Camera images: `Jpeg` in memory, error and time, and what noise costs a lossless table."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import simplejpeg

from benchmarks.harness.results import OURS, Check, Row, number
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure, repeated
from benchmarks.sections.decoding import BY_HAND, COMPRESSED, RAW, on_threads, scaling
from benchmarks.workloads import camera, ours
from benchmarks.workloads.items import Call
from shmreplay import Jpeg, Server, Spec, Table, TableHandle, Transitions

BATCH = 256
QUALITIES = (75, 90, 95)
VIEWS = dict.fromkeys(camera.CLIPS, Spec(camera.VIEW, "uint8"))


def rows(settings: Settings) -> Iterator[Row]:
    for quality in QUALITIES:
        if settings.wants(name := f"`Jpeg({quality})`"):
            yield _memory_and_error(name, quality, 300 if settings.quick else 10_000)
    count = 300 if settings.quick else 3000
    if settings.wants("camera, JPEG"):
        yield from _jpeg_times(settings, count)
    if settings.wants("camera, raw", "camera, noise"):
        yield from _lossless_times(settings, count)


def _memory_and_error(name: str, quality: int, count: int) -> Row:
    """Of a robot's transitions, with everything that the table has allocated."""
    step = {
        "observation": VIEWS | {"state": Spec((18,), "float32")},
        "action": Spec((7,), "float32"),
    }
    compress = {f"observation.{view}": Jpeg(quality) for view in VIEWS}
    table = Table("replay", max_size=count, signature=step, items=Transitions(), compress=compress)
    with Server([table]) as server, server.attach("replay") as replay, replay.stream() as stream:
        for first in range(0, count, 100):
            seen = camera.views(101, first) | {"state": np.zeros((101, 18))}
            now, later = ({k: v[at : at + 100] for k, v in seen.items()} for at in (0, 1))
            no = np.zeros(100, bool)
            stream.extend(now, np.zeros((100, 7)), no, later, no, no)
        kilobytes = replay.info.allocated_bytes / len(replay) / 1000
        found = replay.get(replay.keys()[:250]).data["observation"]
    errors = [np.mean((found[v] - x.astype(float)) ** 2) for v, x in camera.views(250).items()]
    row = Row("camera memory", name, "KB a step", {OURS: Figure.of([kilobytes])})
    row.notes["PSNR, dB"] = number(10 * np.log10(255**2 / np.mean(errors)))
    if quality == 90:
        row.checks.append(Check("KB a step", kilobytes, at_most=13))
    return row


@contextlib.contextmanager
def _holding(count: int, compress: Any) -> Iterator[TableHandle]:
    with Server([Table("replay", max_size=count, signature=VIEWS, compress=compress)]) as server:
        replay = server.attach("replay")
        for first in range(0, count, 100):
            replay.extend(camera.views(100, first))
        ours.settle(replay)
        yield replay


def _steps(count: int) -> list[dict[str, Any]]:
    views = camera.views(count)
    return [{view: frames[at] for view, frames in views.items()} for at in range(count)]


def _jpeg_times(settings: Settings, count: int) -> Iterator[Row]:
    """The loop calls simplejpeg, the thinnest wrapper of libjpeg-turbo, with the same settings."""

    def encode(step: dict[str, Any]) -> dict[str, bytes]:
        return {
            view: simplejpeg.encode_jpeg(x, 90, "RGB", "420", False) for view, x in step.items()
        }

    steps = _steps(250)
    files = list(map(encode, steps))
    random, out = np.random.default_rng(0), camera.views(BATCH)

    def decode() -> None:
        for row, at in enumerate(random.integers(0, len(files), BATCH).tolist()):
            for view, file in files[at].items():
                simplejpeg.decode_jpeg(file, buffer=out[view][row])

    step, step_of_files = itertools.cycle(steps).__next__, itertools.cycle(files).__next__
    with _holding(count, {"": Jpeg(90)}) as replay:
        work: dict[str, tuple[Call, Call | None]] = {
            f"sample {BATCH}": (ours.sample(replay, BATCH), decode),
            "insert one": (lambda: replay.insert(step()), lambda: encode(step())),
            "insert one as files": (lambda: replay.insert(step_of_files()), None),
        }
        yield scaling(settings, f"sample {BATCH}, camera, JPEG", ours.sample(replay, BATCH), True)
        for name, (call, by_hand) in work.items():
            turns = {OURS: on_threads(1, call)} | ({BY_HAND: repeated(by_hand)} if by_hand else {})
            row = settings.times("camera times", f"{name}, camera, JPEG", turns)
            yield (
                row.with_ratio(OURS, BY_HAND, 1.15 if by_hand is decode else None)
                if by_hand
                else row
            )


def _lossless_times(settings: Settings, count: int) -> Iterator[Row]:
    step, batch = itertools.cycle(_steps(120)).__next__, camera.views(64)

    def calls_of(replay: TableHandle) -> dict[str, Call]:
        return {
            "insert one": lambda: replay.insert(step()),
            "extend by 64": lambda: replay.extend(batch),
            f"sample {BATCH}": ours.sample(replay, BATCH),
        }

    with _holding(count, False) as raw, _holding(count, True) as compressed:
        yield scaling(settings, f"sample {BATCH}, camera, raw", ours.sample(raw, BATCH), True)
        sides = {RAW: calls_of(raw), COMPRESSED: calls_of(compressed)}
        for work in sides[RAW]:
            turns = {side: repeated(calls[work]) for side, calls in sides.items()}
            row = settings.times("noisy frames", f"{work}, camera, noise", turns)
            yield row.with_ratio(COMPRESSED, RAW, at_most=1.2)
