"""Streams, and the windows, transitions and episodes that they make."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.harness.settings import Settings
from benchmarks.peers import list_ring, numpy_ring
from benchmarks.sections.doors.cases import (
    BOARD,
    FORMS,
    PICTURE,
    PLAIN_CALL,
    WIDE,
    Calls,
    Case,
    Group,
    in_form,
    later,
    serve,
)
from benchmarks.workloads import ours
from benchmarks.workloads.items import TINY, VECTOR, Fields, Workload
from shmreplay import Episodes, Spec, TableHandle, Transitions, Windows

STEPS, WINDOW, EPISODE = 20_000, 12, 200
# The episodes in a batch, and the mean of their lengths.
EPISODES = [(32, 100), (512, 5), (4, 5000)]
FILE_STEPS, FILE_CHUNK = 2_000, 500


def _windows(work: Workload, stack: contextlib.ExitStack, _: Settings) -> Iterator[Case]:
    work = work.resized(min(work.capacity, STEPS))

    @functools.cache
    def both() -> tuple[TableHandle, numpy_ring.Ring]:
        replay, episode = serve(stack, work.table(items=Windows(WINDOW))), work.items(EPISODE)
        with replay.stream() as stream:
            for _ in range(work.capacity // EPISODE):
                stream.extend(episode)
                stream.end_episode()
        ours.settle(replay)
        return replay, numpy_ring.full_ring(work)

    def sample(count: int) -> Calls:
        (replay, ring), offsets = both(), np.arange(WINDOW)
        starts = np.flatnonzero(np.arange(work.capacity) % EPISODE <= EPISODE - WINDOW)[:, None]
        return (
            lambda: replay.sample(count),
            lambda: ring.take(starts.take(ring.draw(len(starts), count), 0) + offsets),
        )

    def episodes() -> Calls:
        replay, ring = both()

        def by_hand() -> None:
            for start in range(0, work.capacity, EPISODE):
                {name: all[start : start + EPISODE].copy() for name, all in ring.arrays.items()}

        return lambda: sum(1 for _ in replay.episodes()), by_hand

    def append(form: str, num_envs: int | None) -> Calls:
        replay, ring = both()
        stream = stack.enter_context(replay.stream(num_envs))
        step = in_form(form, work.items(num_envs) if num_envs else work.item())
        columns = tuple(step.values())
        by_hand = (lambda: ring.extend(*columns)) if num_envs else (lambda: ring.add(step))
        return lambda: stream.append(step), by_hand

    def extend(form: str, count: int) -> Calls:
        (replay, ring), steps = both(), in_form(form, work.items(count))
        stream, columns = stack.enter_context(replay.stream()), tuple(steps.values())
        return lambda: stream.extend(steps), lambda: ring.extend(*columns)

    for count in (4, 64):
        yield Case("`sample` of windows", f"{count} {work.name}", later(sample, count))
    yield Case("`episodes`", f"{work.capacity // EPISODE} of {work.name}", episodes)
    for form in ("arrays", "tensors", "float64"):
        door = "a stream's `append`"
        yield Case(door, f"{work.name}, {form}", later(append, form, None))
        yield Case(door, f"16 environments, {work.name}, {form}", later(append, form, 16))
        for count in (8, EPISODE):
            detail = f"{count} {work.name}, {form}"
            yield Case("a stream's `extend`", detail, later(extend, form, count))


def _transitions(work: Workload, stack: contextlib.ExitStack, _: Settings) -> Iterator[Case]:
    work = work.resized(STEPS)

    @functools.cache
    def both() -> tuple[TableHandle, numpy_ring.Ring]:
        fields = work.fields
        signature = {"observation": Spec(*fields["obs"]), "action": Spec(*fields["action"])}
        replay = serve(stack, work.table(signature=signature, items=Transitions(1)))
        ours.fill_by_steps(replay, work)
        return replay, numpy_ring.full_ring(work)

    def sample(count: int) -> Calls:
        replay, ring = both()
        return lambda: replay.sample(count), lambda: ring.sample(count)

    def step(form: str, num_envs: int | None) -> Calls:
        replay, ring = both()
        stream = stack.enter_context(replay.stream(num_envs, autoreset="next_step"))
        values = work.items(num_envs or 1) | {"done": np.zeros(num_envs or 1, bool)}
        if num_envs is None:
            values = {name: array[0] for name, array in values.items()}
        obs, action, reward, next_obs, done = in_form(form, values).values()
        add = ring.extend if num_envs else ring.add_transition
        stream.start(obs)
        return (
            lambda: stream.step(action, reward, next_obs, done, done),
            lambda: add(obs, action, reward, next_obs, done),
        )

    for count in (8, 256):
        yield Case("`sample` of transitions", f"{count} {work.name}", later(sample, count))
    for form in FORMS:
        door = "a stream's `step`"
        yield Case(door, f"{work.name}, {form}", later(step, form, None))
        yield Case(door, f"64 environments, {work.name}, {form}", later(step, form, 64))


def _episodes(count: int, length: int, stack: contextlib.ExitStack, _: Settings) -> Iterator[Case]:
    @functools.cache
    def both() -> tuple[TableHandle, list_ring.ListRing]:
        replay = serve(stack, VECTOR.resized(4 * count).table(items=Episodes()))
        sizes = np.random.default_rng(0).integers(length // 2, length * 3 // 2, 4 * count)
        episodes = [VECTOR.items(size) for size in sizes]
        with replay.stream() as stream:
            for episode in episodes:
                stream.extend(episode)
                stream.end_episode()
        return replay, list_ring.ListRing(episodes)

    def plain() -> Calls:
        replay, ring = both()
        return lambda: replay.sample(count), lambda: ring.sample(count, list_ring.copies)

    def padded() -> Calls:
        replay, ring = both()
        return (
            lambda: [leaf.padded() for leaf in replay.sample(count).data.values()],
            lambda: ring.sample(count, list_ring.padded),
        )

    detail = f"{count} episodes of {length:,} steps"
    yield Case("`sample` of episodes", detail, plain)
    yield Case("`sample` and `padded`", detail, padded)
    yield Case(
        "`sample` and `padded`",
        f"{detail}, beside `sample`",
        lambda: (padded()[0], plain()[0]),
        1 / 2,
        PLAIN_CALL,
    )


def _files(stack: contextlib.ExitStack, _: Settings) -> Iterator[Case]:
    def extend(library: str) -> Calls:
        arrays = _in_files(library, stack.enter_context(tempfile.TemporaryDirectory()))
        stream = stack.enter_context(serve(stack, PICTURE.table(items=Windows(8))).stream())

        def in_pieces() -> None:
            for begin in range(0, FILE_STEPS, FILE_CHUNK):
                stream.extend({key: all[begin : begin + FILE_CHUNK] for key, all in arrays.items()})

        return lambda: stream.extend(arrays), in_pieces

    for library in filter(importlib.util.find_spec, ("zarr", "h5py")):
        detail = f"pictures in {library}, beside NumPy pieces"
        yield Case("a stream's `extend`", detail, later(extend, library), 1 / 2.5, PLAIN_CALL)


def _in_files(library: str, folder: str) -> Fields:
    module = importlib.import_module(library)
    arrays: dict[str, Any] = {}
    for name, values in PICTURE.items(FILE_STEPS).items():
        chunks = (FILE_CHUNK, *values.shape[1:])
        layout = {"shape": values.shape, "dtype": values.dtype, "chunks": chunks}
        if library == "zarr":
            arrays[name] = module.open(f"{folder}/{name}", mode="w", **layout)
        else:
            file = module.File(f"{folder}/{name}", "w")
            arrays[name] = file.create_dataset(name, compression="lzf", **layout)
        arrays[name][:] = values // 64
    return arrays


GROUPS: list[Group] = [
    *(functools.partial(_windows, work) for work in (VECTOR, WIDE, PICTURE, BOARD)),
    *(functools.partial(_transitions, work) for work in (VECTOR, TINY)),
    *(functools.partial(_episodes, *sizes) for sizes in EPISODES),
    _files,
]
