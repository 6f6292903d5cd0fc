"""Writing from a node that has no shard."""

from __future__ import annotations

import itertools
import math
import secrets
from typing import Any

import numpy as np

from shmreplay.data.formats import Format
from shmreplay.data.nests import Nest
from shmreplay.data.values import Array, Lead
from shmreplay.engine.config import TableConfig
from shmreplay.errors import (
    DeadlineExceededError,
    ReplayError,
    ServerStoppedError,
    TableFinishedError,
)
from shmreplay.integrations.ray.checks import checked_priorities
from shmreplay.integrations.ray.links import Link, Links, Pauses
from shmreplay.integrations.ray.shard_table import MOST_SHARDS


class RemoteWriter:
    """Gives each write to the next shard in turn whose limiter has room."""

    def __init__(self, links: Links, config: TableConfig, item_format: Format) -> None:
        self._links, self._config, self._format = links, config, item_format
        self._turns = itertools.count(secrets.randbelow(MOST_SHARDS))

    def write(self, items: Nest, lead: Lead, priorities: Any, pauses: Pauses) -> Array:
        count, fixed, blobs = self._encode(items, lead)
        if priorities is not None:
            priorities = checked_priorities(self._config, priorities)
            if priorities.shape not in ((), (count,) if lead else ()):
                shapes = f" or have shape ({count},)" if lead else ""
                raise ValueError(f"priorities must be one number{shapes}, not {priorities.shape}")
            priorities = np.broadcast_to(priorities, count)
        keys = np.empty(count, np.int64)
        done = 0
        try:
            while done < count:
                link = self._next_with_room(pauses, count - done)
                part = slice(done, min(count, done + link.status.room))
                new_keys, error = self._send(
                    link,
                    pauses,
                    part.stop - done,
                    [leaf[part] for leaf in fixed],
                    blobs and blobs[part],
                    None if priorities is None else priorities[part],
                )
                keys[done : done + len(new_keys)] = new_keys
                done += len(new_keys)
                if error and not isinstance(error, TableFinishedError):
                    raise error
                # There may be room, to which a waiting writer on the shard's node has first claim.
                if not len(new_keys) and not error and not pauses.sleep():
                    raise self._timed_out(pauses, count - done)
        except BaseException as error:
            error.keys = keys[:done]  # type: ignore[attr-defined]
            raise
        return keys

    def _encode(self, items: Nest, lead: Lead) -> tuple[int, list[Array], Any]:
        """Checks every item, so that a bad one keeps all out, whichever shards they would go to."""
        row = self._format.row
        _, values, lead, blobs = self._format.payload(items, lead)
        if blobs is None:
            values = row.schema.flatten(values)
        fixed = []
        for leaf, value in zip(row.fixed, values, strict=True):
            array = row.schema.coerce(leaf, value, lead)
            lead = array.shape[: len(lead)]
            fixed.append(array if lead else array[np.newaxis])
        return (lead[0] or 0) if lead else 1, fixed, blobs

    def _next_with_room(self, pauses: Pauses, missing: int) -> Link:
        links = self._links.current()
        for looks in itertools.count():
            ready = [link for link in links if link.status.room and not link.status.finished]
            if ready:
                break
            if looks and links and all(link.status.finished for link in links):
                raise TableFinishedError(f"table {self._config.name!r} is finished")
            if looks and not pauses.sleep():
                raise self._timed_out(pauses, missing)
            links = self._links.fresh()
        return ready[next(self._turns) % len(ready)]

    def _send(self, link: Link, pauses: Pauses, *arguments: Any) -> tuple[Any, ReplayError | None]:
        call = link.start("extend", *arguments)
        left = pauses.left()
        self._links.await_answers([call], math.inf if left is None else left)
        if call.value() is None:  # To send them elsewhere could insert them twice.
            raise (ServerStoppedError if call.done else DeadlineExceededError)(
                f"shard {link.number} of table {self._config.name!r} was lost during a write "
                f"({link.fault}), so it may or may not have the items; later writes go to the "
                "other shards"
            )
        return call.result  # type: ignore[no-any-return]

    def _timed_out(self, pauses: Pauses, missing: int) -> DeadlineExceededError:
        return DeadlineExceededError(
            f"timed out after {pauses.timeout:g} s with {missing} more to insert into table "
            f"{self._config.name!r}: no shard's rate limiter has room, and more samples are needed"
            f"{self._links.describe_losses()}"
        )
