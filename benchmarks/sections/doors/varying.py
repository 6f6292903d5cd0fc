"""Leaves of varying size, text, and items with no signature, beside a list of dicts."""

from __future__ import annotations

import contextlib
import copy
import functools
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.settings import Settings
from benchmarks.peers import list_ring
from benchmarks.sections.doors.cases import Calls, Case, Group, later, serve, value_in_form
from benchmarks.workloads.items import VECTOR, Fields
from shmreplay import Spec, Table, TableHandle, Windows, mix

ROLLOUT = {
    "tokens": Spec((None,), "int32"),
    "log_probs": Spec((None,), "float32"),
    "text": Spec((), str),
    "reward": Spec((), "float32"),
}
ARRAYS = ("tokens", "log_probs")
DTYPES = {name: ROLLOUT[name].dtype for name in ARRAYS}
# The rollouts in a batch, and the mean of their lengths.
SIZES = [(256, 500), (8, 20), (4096, 8), (16, 30_000)]


def _rollouts(count: int, length: int) -> list[Fields]:
    random = np.random.default_rng(0)
    return [
        {
            "tokens": random.integers(0, 50_000, size, np.int32),
            "log_probs": random.random(size, np.float32),
            "text": f"What is the sum of the first {size} odd numbers? Show your work.",
            "reward": 1.0,
        }
        for size in random.integers(length // 2, length * 3 // 2, count, endpoint=True)
    ]


def _columns(items: list[Fields]) -> Fields:
    columns: Fields = {name: [item[name] for item in items] for name in ROLLOUT}
    return columns | {"reward": np.array(columns["reward"], np.float32)}


def _with_signature(
    count: int, length: int, stack: contextlib.ExitStack, _: Settings
) -> Iterator[Case]:
    @functools.cache
    def both() -> tuple[TableHandle, list_ring.ListRing]:
        items = _rollouts(4 * count, length)
        replay = serve(stack, Table("replay", max_size=len(items), signature=ROLLOUT))
        replay.extend(_columns(items))
        return replay, list_ring.ListRing(items)

    def sample(method: str | None, finish: Any) -> Calls:
        replay, ring = both()

        def finished() -> object:
            data = replay.sample(count).data
            return [getattr(data[name], method)() for name in ARRAYS]

        call = finished if method else lambda: replay.sample(count)
        return call, lambda: ring.sample(count, finish)

    def batches() -> Calls:
        replay, ring = both()
        return replay.batches(count).__next__, lambda: ring.sample(count, list_ring.copies)

    def tensors() -> Calls:
        from torch import from_numpy

        from shmreplay.integrations.torch import to_tensors

        def by_hand() -> object:
            batch = ring.sample(count, lambda arrays: [*map(from_numpy, list_ring.padded(arrays))])
            return batch | {"reward": from_numpy(batch["reward"])}

        replay, ring = both()
        return lambda: to_tensors(replay.sample(count), fill=0), by_hand

    def mixed() -> Calls:
        """By hand is two samples, joined."""
        first = both()[0]
        second = copy.copy(first)
        halves = mix({first: 1, second: 1})

        def by_hand() -> Fields:
            one, other = first.sample(count // 2).data, second.sample(count // 2).data
            return {
                name: [*leaf, *other[name]]
                if name in ARRAYS
                else np.concatenate([leaf, other[name]])
                for name, leaf in one.items()
            }

        return lambda: halves.sample(count), by_hand

    def append() -> Calls:
        table = Table("replay", max_size=4 * count, signature=ROLLOUT, items=Windows(2))
        stream, ring = stack.enter_context(serve(stack, table).stream()), both()[1]
        (item,) = _rollouts(1, length)
        for _ in range(4 * count + 300):  # until the table has all the memory that it will need
            stream.append(item)
        return lambda: stream.append(item), lambda: ring.add(item, DTYPES)

    def get() -> Calls:
        replay, ring = both()
        keys, items = replay.sample(count).info.key, ring.choose(count)
        return lambda: replay.get(keys), lambda: list_ring.batch_of(items, list_ring.copies)

    def save(is_load: bool) -> Calls:
        """By hand is a pickle of the list, which is neither checksummed nor synced."""
        (replay, ring), folder = both(), stack.enter_context(tempfile.TemporaryDirectory())
        ours, theirs = Path(folder, "checkpoint"), Path(folder, "pickle")
        saves = lambda: replay.save(ours), lambda: theirs.write_bytes(pickle.dumps(ring.items))
        if not is_load:
            return saves
        for call in saves:
            call()
        return lambda: replay.load(ours), lambda: pickle.loads(theirs.read_bytes())

    def insert(form: str) -> Calls:
        (replay, ring), (item,) = both(), _rollouts(1, length)
        item |= {name: value_in_form(form, item[name]) for name in ARRAYS}
        return lambda: replay.insert(item), lambda: ring.add(item, DTYPES)

    def extend() -> Calls:
        (replay, ring), items = both(), _rollouts(count, length)
        columns = _columns(items)
        return lambda: replay.extend(columns), lambda: [ring.add(item, DTYPES) for item in items]

    detail = f"{count:,} rollouts of {length:,} tokens"
    yield Case("`sample`", detail, later(sample, None, list_ring.copies))
    yield Case("`sample` and `padded`", detail, later(sample, "padded", list_ring.padded))
    yield Case("`sample` and `packed`", detail, later(sample, "packed", list_ring.packed))
    yield Case("`batches`", detail, batches)
    yield Case("`to_tensors`", f"{detail}, padded", tensors)
    yield Case("a mix's `sample`", detail, mixed)
    yield Case("`get`", detail, get)
    if count >= 256:
        for door in ("`save`", "`load`"):
            whole = f"{4 * count:,} rollouts of {length:,} tokens"
            yield Case(door, whole, later(save, door == "`load`"))
    yield Case("`extend`", detail, extend)
    yield Case("a stream's `append`", f"a rollout of {length:,} tokens", append)
    for form in ("arrays", "tensors", "lists"):
        yield Case("`insert`", f"a rollout of {length:,} tokens, {form}", later(insert, form))


def _without_signature(kind: str, stack: contextlib.ExitStack, _: Settings) -> Iterator[Case]:
    @functools.cache
    def both() -> tuple[TableHandle, list_ring.ListRing]:
        items = _rollouts(4096, 100)
        if kind == "vector":
            columns = VECTOR.items(len(items)).items()
            items = [{name: all[row] for name, all in columns} for row in range(len(items))]
        replay = serve(stack, Table("replay", max_size=len(items)))
        replay.extend(items)
        return replay, list_ring.ListRing(items)

    def sample(count: int) -> Calls:
        replay, ring = both()
        return lambda: replay.sample(count), lambda: [*map(list_ring.copy, ring.choose(count))]

    def insert() -> Calls:
        replay, ring = both()
        item = ring.items[0]
        return lambda: replay.insert(item), lambda: ring.add_any(item)

    def extend(count: int) -> Calls:
        replay, ring = both()
        items = ring.items[:count]
        return lambda: replay.extend(items), lambda: [*map(ring.add_any, items)]

    for count in (8, 256):
        yield Case("`sample`", f"{count} {kind}, no signature", later(sample, count))
    for count in (8, 256):
        yield Case("`extend`", f"{count} {kind}, no signature", later(extend, count))
    yield Case("`insert`", f"{kind}, no signature", insert)


GROUPS: list[Group] = [
    *(functools.partial(_with_signature, *sizes) for sizes in SIZES),
    *(functools.partial(_without_signature, kind) for kind in ("vector", "rollouts")),
]
