"""Tensors, lists, strided and float64 arrays, in and out, beside a NumPy ring given the same."""

from __future__ import annotations

import contextlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness.results import OURS, Row
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import repeated
from benchmarks.peers import numpy_ring
from benchmarks.workloads import ours
from benchmarks.workloads.items import VECTOR, Call, Fields, Workload
from shmreplay import Server, Spec, TableHandle, Transitions, Windows, mix

BY_HAND = "By hand"
WIDE = Workload(
    "24 fields",
    {f"f{n}": ((n % 5,), "float32") for n in range(24) if n % 5}
    | {f"n{n}": ((), "int64") for n in range(5)},
    50_000,
    64,
)
PICTURE = Workload(
    "picture", {"rgb": ((48, 64, 3), "uint8"), "pose": ((7, 2), "float32")}, 4_000, 32
)
FILE_STEPS = 4_000
# The ring's time over ours, where it is to be more than 1.
LEADS = {
    "vector: insert one, tensors": 1.5,
    "vector: extend by 8, tensors": 1.5,
    "vector: `to_tensors(sample(256))`": 1.7,
    "vector: `ReplayDataset`, 256": 1.7,
    "vector: `sample(256, out=tensors)`": 1.7,
}


def rows(settings: Settings) -> Iterator[Row]:
    if not importlib.util.find_spec("torch"):
        return
    for work in map(settings.scaled, (VECTOR, WIDE, PICTURE)):
        with contextlib.ExitStack() as stack:
            sides = _Sides(stack, work)
            for name, make in sides.works().items():
                name = f"{work.name}: {name}"
                if settings.wants(name):
                    yield _row(settings, name, *make()).expect_lead(BY_HAND, LEADS.get(name, 1))
    yield from _float64_row(settings)
    yield from _mix_rows(settings)
    yield from _file_rows(settings)


def _row(settings: Settings, name: str, call: Call, by_hand: Call) -> Row:
    turns = {OURS: repeated(call, 0.005), BY_HAND: repeated(by_hand, 0.005)}
    return settings.times("doors", name, turns, rounds=9).with_ratio(BY_HAND, OURS)


def _forms() -> dict[str, Callable[[Any], Any]]:
    import torch

    return {
        "tensors": lambda array: torch.tensor(np.asarray(array)),
        "lists": lambda array: array.tolist(),
        "strided": lambda array: np.stack([array, array], -1)[..., 0],
        "float64": lambda array: array.astype(
            np.float64 if array.dtype.kind == "f" else array.dtype
        ),
    }


def _as(form: str, fields: Fields) -> Fields:
    return {name: _forms()[form](array) for name, array in fields.items()}


class _Sides:
    """Makes pairs of calls, ours and the ring's. Nothing is set up before a pair is wanted."""

    def __init__(self, stack: contextlib.ExitStack, work: Workload) -> None:
        self._stack, self._work = stack, work
        self._full: tuple[TableHandle, numpy_ring.Ring] | None = None

    def works(self) -> dict[str, Callable[[], tuple[Call, Call]]]:
        work = self._work
        many = 1024 if work.item_bytes < 1000 else 32
        works: dict[str, Any] = {}
        for form in _forms():
            works[f"insert one, {form}"] = lambda form=form: self._insert(form)
            for count in (8, many):
                works[f"extend by {count:,}, {form}"] = lambda f=form, n=count: self._extend(f, n)
            if "obs" in work.fields:
                works[f"a step of 64, {form}"] = lambda form=form: self._step(form, 64)
        for size in (work.batch, 16 * work.batch):
            works[f"`to_tensors(sample({size}))`"] = lambda size=size: self._to_tensors(size)
            works[f"`ReplayDataset`, {size}"] = lambda size=size: self._dataset(size)
            works[f"`sample({size}, out=tensors)`"] = lambda size=size: self._out(size)
        return works

    def _both(self) -> tuple[TableHandle, numpy_ring.Ring]:
        if self._full is None:
            replay = self._stack.enter_context(ours.full_table(self._work))
            self._full = replay, numpy_ring.full_ring(self._work)
        return self._full

    def _insert(self, form: str) -> tuple[Call, Call]:
        (replay, ring), item = self._both(), _as(form, self._work.item())
        return lambda: replay.insert(item), lambda: ring.add(item)

    def _extend(self, form: str, count: int) -> tuple[Call, Call]:
        (replay, ring), items = self._both(), _as(form, self._work.items(count))
        columns = tuple(items.values())
        return lambda: replay.extend(items), lambda: ring.extend(*columns)

    def _step(self, form: str, count: int) -> tuple[Call, Call]:
        work, ring = self._work, self._both()[1]
        signature = {
            "observation": Spec(*work.fields["obs"]),
            "action": Spec(*work.fields["action"]),
        }
        table = work.resized(20_000).table(signature=signature, items=Transitions(1))
        replay = self._stack.enter_context(Server([table])).attach("replay")
        stream = self._stack.enter_context(replay.stream(count, autoreset="next_step"))
        given = _as(form, work.items(count) | {"done": np.zeros(count, bool)})
        obs, action, reward, next_obs, done = given.values()
        stream.start(obs)
        return (
            lambda: stream.step(action, reward, next_obs, done, done),
            lambda: ring.extend(obs, action, reward, next_obs, done),
        )

    def _ring_tensors(self, size: int) -> Call:
        from torch import from_numpy

        ring = self._both()[1]
        return lambda: {name: from_numpy(array) for name, array in ring.sample(size).items()}

    def _to_tensors(self, size: int) -> tuple[Call, Call]:
        from shmreplay.integrations.torch import to_tensors

        replay = self._both()[0]
        return lambda: to_tensors(replay.sample(size)), self._ring_tensors(size)

    def _dataset(self, size: int) -> tuple[Call, Call]:
        from shmreplay.integrations.torch import ReplayDataset

        return iter(ReplayDataset(self._both()[0], size)).__next__, self._ring_tensors(size)

    def _out(self, size: int) -> tuple[Call, Call]:
        replay, out = self._both()[0], _as("tensors", self._work.items(size))
        return lambda: replay.sample(size, out=out), self._ring_tensors(size)


def _float64_row(settings: Settings) -> Iterator[Row]:
    name = "vector: extend by 1,024, float64, beside our float32"
    if settings.wants(name):
        narrow = VECTOR.items(1024)
        wide = _as("float64", narrow)
        with ours.full_table(settings.scaled(VECTOR)) as replay:
            row = _row(settings, name, lambda: replay.extend(wide), lambda: replay.extend(narrow))
        yield row.expect_lead(BY_HAND, 1 / 1.5)


def _mix_rows(settings: Settings) -> Iterator[Row]:
    for work, size in ((VECTOR, 256), (VECTOR, 4096), (WIDE, 64), (PICTURE, 32)):
        name = f"{work.name}: a mix of two, {size}, beside two samples joined"
        if settings.wants(name):
            yield _mix_row(settings, name, settings.scaled(work), size)


def _mix_row(settings: Settings, name: str, work: Workload, size: int) -> Row:
    with ours.full_table(work) as first, ours.full_table(work) as second:
        mixed = mix({first: 1, second: 1})

        def joined() -> Fields:
            one, other = first.sample(size // 2).data, second.sample(size // 2).data
            return {field: np.concatenate([one[field], other[field]]) for field in one}

        row = _row(settings, name, lambda: mixed.sample(size), joined)
    return row.expect_lead(BY_HAND, 1.3)


def _file_rows(settings: Settings) -> Iterator[Row]:
    for library in filter(importlib.util.find_spec, ("zarr", "h5py")):
        name = f"picture: `stream.extend` from {library}, beside NumPy pieces"
        if settings.wants(name):
            with tempfile.TemporaryDirectory() as folder:
                yield _file_row(settings, name, _in_files(library, folder))


def _in_files(library: str, folder: str) -> Fields:
    module = importlib.import_module(library)
    arrays = {}
    for name, values in PICTURE.items(FILE_STEPS).items():
        layout = {"shape": values.shape, "dtype": values.dtype, "chunks": (1000, *values.shape[1:])}
        if library == "zarr":
            arrays[name] = module.open(f"{folder}/{name}", mode="w", **layout)
        else:
            file = module.File(f"{folder}/{name}", "w")
            arrays[name] = file.create_dataset(name, compression="lzf", **layout)
        arrays[name][:] = values // 64
    return arrays


def _file_row(settings: Settings, name: str, arrays: Fields) -> Row:
    table = PICTURE.table(items=Windows(8))
    with Server([table]) as server, server.attach("replay").stream() as stream:

        def in_pieces() -> None:
            for begin in range(0, FILE_STEPS, 1000):
                stream.extend({key: each[begin : begin + 1000] for key, each in arrays.items()})

        turns = {OURS: repeated(lambda: stream.extend(arrays)), BY_HAND: repeated(in_pieces)}
        row = settings.times("doors", name, turns, rounds=3)
    return row.with_ratio(BY_HAND, OURS).expect_lead(BY_HAND, 1 / 2.5)
