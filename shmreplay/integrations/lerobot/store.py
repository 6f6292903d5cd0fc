"""The table behind a buffer: its own, or one that other processes use too."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from shmreplay import (
    Jpeg,
    OutOfSpaceError,
    SignatureError,
    Spec,
    Table,
    TableHandle,
    Transitions,
    attach,
    rate_limiters,
)
from shmreplay.common import forks
from shmreplay.common.log import logger
from shmreplay.data.nests import Nest
from shmreplay.integrations.lerobot.datasets import steps_of
from shmreplay.integrations.lerobot.images import is_image
from shmreplay.integrations.lerobot.steps import INFO, Step
from shmreplay.private_server import PrivateServer


class Store:
    """Writes steps from any thread. Its own table starts with the first, which has the shapes."""

    def __init__(self, capacity: int, images: str | Jpeg | None, shared: TableHandle | None):
        self.capacity, self.images, self.is_shared = capacity, images, shared is not None
        self.table: TableHandle | None = None
        self._signature: Nest = None
        self._has_warned = False
        self._begin_in_this_process()
        if shared is not None:
            _check_table(shared.table, capacity, images)
            self.table = _for_reading(shared)
            self.signature()

    def _begin_in_this_process(self) -> None:
        self._pid, self._lock = forks.pid, threading.Lock()
        self._stream: Any = None
        self._waiting: Step | None = None
        """The last step, if its next state is to be the next step's state."""

    def signature(self) -> Nest:
        """Returns the table's, or None if no step has fixed it. It refuses one that is unfit."""
        if self._signature is None and self.table is not None and self.table.signature:
            _check_signature(self.table, self.images)
            self._signature = self.table.signature
        return self._signature

    def __len__(self) -> int:
        stored = 0 if self.table is None else len(self.table)
        return min(stored + (self._waiting is not None), self.capacity)

    def add(self, step: Step, next_observation: Nest) -> None:
        """Stores a step. Without its next observation, it waits for the next step's."""
        if self._pid != forks.pid:  # the stream and its episode are the parent's
            self._begin_in_this_process()
        with self._lock:
            if self.table is None:
                self._start(step, next_observation)
            if signature := self.signature():
                self._drop_new_info(step.extras, signature["extras"])
            if self._waiting is not None or next_observation is None:
                step.check(signature, next_observation)  # so that a refused step changes nothing
            if self._waiting is not None:
                self._write(self._waiting, step.observation)
                self._waiting = None
            if next_observation is None:
                self._waiting = copy.deepcopy(step)
            else:
                self._write(step, next_observation)

    def _start(self, step: Step, next_observation: Nest) -> None:
        signature = step.signature()
        step.check(signature, next_observation)
        compress: Any = False
        if isinstance(self.images, Jpeg):
            keys = filter(is_image, step.observation)
            compress = {f"observation.{key}": self.images for key in keys}
            if not compress:
                raise ValueError(
                    "images=Jpeg(...) is for the keys that begin with 'observation.image', and the "
                    f"state has only {list(step.observation)}; rename its images"
                )
        options = {"signature": signature, "items": Transitions(), "compress": compress}
        try:
            self._server = PrivateServer(self, Table("lerobot", max_size=self.capacity, **options))
        except OutOfSpaceError as error:
            advice = "This buffer's max_size is its capacity, and images=Jpeg(90) takes far less"
            raise OutOfSpaceError(f"{error}. {advice}") from None
        self.table = _for_reading(self._server.attach("lerobot", seed=new_seed()))

    def _drop_new_info(self, extras: dict[str, Any], declared: dict[str, Any]) -> None:
        """LeRobot's learner adds interventions to demonstrations that lack some of their info."""
        given, known = extras.get(INFO, {}), declared.get(INFO, {})
        if new := [key for key in given if key not in known]:
            extras[INFO] = {key: value for key, value in given.items() if key in known}
            if not self._has_warned:
                self._has_warned = True
                logger().warning(
                    "as in LeRobot, a buffer keeps only the keys of %s that its first transition "
                    "had, so it leaves out %s",
                    *(INFO, new),
                )
        if INFO in declared:
            extras.setdefault(INFO, {})
        else:
            extras.pop(INFO, None)

    def _write(self, step: Step, next_observation: Nest) -> None:
        if self._stream is None:
            assert self.table is not None
            self._stream = self.table.stream()
        self._stream.step(
            step.action,
            step.reward,
            next_observation,
            step.terminated,
            step.extras["truncated"],
            observation=step.observation,
            extras=step.extras,
        )

    def steps(self) -> Iterator[Step]:
        """Yields the steps, oldest first. Those of several writers come episode by episode."""
        assert self.table is not None
        waiting = self._waiting
        is_over = waiting is not None and len(self.table) == self.capacity
        yield from islice(steps_of(self.table, ends_runs=self.is_shared), int(is_over), None)
        if waiting is not None:
            yield waiting


def new_seed() -> int:
    """LeRobot seeds torch's global generator, so a run's seed fixes its batches too."""
    return int(torch.randint(2**62, ()))


def _for_reading(table: TableHandle) -> TableHandle:
    """With this discount, a batch's "bootstrap_discount" is 0 at `done`, and otherwise 1."""
    return table.view(discount=1.0)


def as_handle(given: TableHandle | str) -> TableHandle:
    if not isinstance(given, TableHandle | str):
        raise TypeError(
            "table must be a live table's name or handle, as server.attach(name) gives; not a "
            f"{type(given).__name__}"
        )
    return attach(given, seed=new_seed()) if isinstance(given, str) else given


def _check_table(table: Table, capacity: int, images: str | Jpeg | None) -> None:
    """Refuses a table that cannot behave as LeRobot's buffer with these arguments would."""
    items = table.items
    if not isinstance(items, Transitions) or items.n_step > 1 or items.frame_stack or items.future:
        raise ValueError(
            f"LeRobot's batches are of single steps, and table {table.name!r} has items={items}; "
            "declare it with items=Transitions()"
        )
    if table.rate_limiter != rate_limiters.MinSize(1) or table.max_times_sampled:
        raise ValueError(
            f"LeRobot's add and sample never wait, and table {table.name!r} could make them; "
            "declare it without rate_limiter and max_times_sampled"
        )
    if table.max_size != capacity:
        raise ValueError(
            f"capacity is {capacity:,}, and table {table.name!r} holds {table.max_size:,}; give "
            "them the same size"
        )
    if isinstance(images, Jpeg):
        raise ValueError(
            "a shared table does its own compressing; leave out images=, and declare it with "
            f"compress={{'observation.observation.images.CAMERA': {images}}}"
        )


def _check_signature(table: TableHandle, images: str | Jpeg | None) -> None:
    """A table converts what it is given, so bytes would go into floats as 0 to 255."""
    signature = table.signature
    observation, extras = signature["observation"], signature.get("extras")
    if isinstance(observation, dict) and isinstance(extras, dict) and "reward" not in signature:
        leaves = {"action": signature["action"], **observation}
        wanted = {key: "uint8" if images and is_image(key) else "float32" for key in leaves}
        leaves |= {f"{INFO}.{key}": spec for key, spec in extras.get(INFO, {}).items()}
        fits = all(
            isinstance(spec, Spec) and spec.dtype == wanted.get(key, "float32")
            for key, spec in leaves.items()
        )
        if fits and extras.keys() - {INFO} == {"truncated"}:
            return
    raise SignatureError(
        f"table {table.table.name!r} has the signature {signature}, which is not that of a LeRobot "
        f"buffer with images={images!r}; declare it with signature='infer', and give every buffer "
        "that uses it the same images="
    )
