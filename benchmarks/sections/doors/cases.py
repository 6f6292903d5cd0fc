"""What the sweep is made of: cases, and the items and the forms of values that they use."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.harness.settings import Settings
from benchmarks.workloads.items import Call, Fields, Workload
from shmreplay import Server, Table, TableHandle

BY_HAND = "By hand"
PLAIN_CALL = "The plain call"
Calls = tuple[Call, Call]
"""Ours, and the one that it stands beside."""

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
BOARD = Workload(
    "board",
    {"planes": ((9, 9, 7), "uint8"), "policy": ((82,), "float16"), "value": ((), "float32")},
    40_000,
    128,
)
FORMS = ("arrays", "tensors", "lists", "strided", "float64")


@dataclass(frozen=True)
class Case:
    door: str
    detail: str
    make_calls: Callable[[], Calls]
    """Sets up what it needs, so a case that is not wanted costs nothing."""
    lead: float = 1
    """The least that the other call's time over ours should be."""
    beside: str = BY_HAND

    @property
    def name(self) -> str:
        return f"{self.door}: {self.detail}"


Group = Callable[[contextlib.ExitStack, Settings], Iterator[Case]]
"""Yields cases that share tables, which last as long as the stack."""


def later(make_calls: Callable[..., Calls], *arguments: Any) -> Callable[[], Calls]:
    return functools.partial(make_calls, *arguments)


def serve(stack: contextlib.ExitStack, table: Table) -> TableHandle:
    return stack.enter_context(Server([table])).attach(table.name)


def in_form(form: str, fields: Fields) -> Fields:
    return {name: value_in_form(form, value) for name, value in fields.items()}


def value_in_form(form: str, array: Any) -> Any:
    if form == "tensors":
        import torch

        return torch.tensor(np.asarray(array))
    if form == "lists":
        return array.tolist()
    if form == "strided":
        return np.stack([array, array], -1)[..., 0]
    return array.astype(np.float64) if form == "float64" and array.dtype.kind == "f" else array
