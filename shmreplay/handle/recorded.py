"""Writing recorded transitions: whole rows, as data sets and compiled rollouts hold them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shmreplay import _core
from shmreplay.common.forks import delaying_forks
from shmreplay.data.blobs import BlobCodec
from shmreplay.data.plans import Plan, Read, Selection
from shmreplay.data.row_format import Payload
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec
from shmreplay.data.transition_layout import TransitionLayout
from shmreplay.data.values import Array, split_rows
from shmreplay.handle.pieces import Piece, Pieces, write_pieces

_DIGEST_BYTES = 32


class Flags(NamedTuple):
    """Booleans, each of shape [time] or [time, num_envs]."""

    terminated: Array
    truncated: Array
    where: Array | None


class RecordedRows:
    """Checks and writes the rows of one stream's `extend`."""

    def __init__(
        self,
        layout: TransitionLayout,
        table: _core.Engine,
        stream: _core.Stream,
        lead: tuple[int, ...],
    ) -> None:
        self._layout, self._table, self._stream, self._lead = layout, table, stream, lead
        written = layout.written.schema
        step = written.signature
        self.schema = Schema(
            {"observations": step["observation"], "next_observations": step["observation"]}
            | {"actions": step["action"], "rewards": layout.reward}
            | ({"extras": step["extras"]} if "extras" in step else {})
        )
        """Of one row, under the names of `extend`'s arguments."""
        fields = {"observations": "observation", "next_observations": "observation"}
        self.schema.take_frames(written, fields | {"actions": "action"})
        self._observation = Schema({"observation": step["observation"]})
        reads = [
            layout.read_observed(leaf, Selection())
            if leaf in layout.stack_axes
            else Read(Selection(), leaf)
            for leaf in layout.observed
        ]
        self._observations_as_written = Plan(layout.row, self._observation, reads)
        self._fixed = [leaf in layout.written.offsets for leaf in layout.observed]
        variable = [leaf for leaf in layout.observed if leaf not in layout.written.offsets]
        specs, names = [written.specs[n] for n in variable], [written.names[n] for n in variable]
        self._codec = BlobCodec(specs, names)
        # The table's own objects are compared as their pickles, which unpickling might change.
        pickles = [Spec(spec.shape, bytes) if spec.dtype.kind == "O" else spec for spec in specs]
        self._stored_codec = BlobCodec(pickles, names)

    def write(
        self,
        pieces: Pieces,
        flags: Flags,
        refuses_breaks: bool,
        priority: Any,
        timeout: float | None,
    ) -> Array:
        """Checks every row, and only then writes them. Returns the keys."""
        begins = self._find_begins(pieces, flags, refuses_breaks)

        def write_piece(piece: Piece, timeout: float | None) -> Array:
            times = piece.times
            return self._stream.extend_transitions(
                steps=self._payload(piece, "next_observations"),
                firsts=self._payload(piece, "observations"),
                begins=begins[times],
                terminated=flags.terminated[times],
                truncated=flags.truncated[times],
                where=None if flags.where is None else flags.where[times],
                priority=priority,
                timeout=timeout,
            )

        return write_pieces(self._stream, pieces, write_piece, timeout)

    def _payload(self, piece: Piece, observations: str) -> Payload:
        values = piece.values
        step = {"observation": values[observations], "action": values["actions"]}
        if "extras" in values:
            step["extras"] = values["extras"]
        step["reward"] = values["rewards"]
        return self._layout.written.payload(step, (len(values["rewards"]), *self._lead))

    def _find_begins(self, pieces: Pieces, flags: Flags, refuses_breaks: bool) -> Array:
        """Marks the rows that start an episode. It raises for all that a write would refuse."""
        latest, under_way = self._read_latest()
        ends = flags.terminated | flags.truncated
        begins = np.empty(ends.shape, bool)
        for piece in pieces:
            times = piece.times
            if self._layout.written.variable and not pieces.is_one:
                self._payload(piece, "next_observations")  # for its checks
            where = None if flags.where is None else flags.where[times]
            observations = self._comparable(piece, "observations")
            if self._layout.written.schema.frames:
                self._restore_lossy(latest, under_way, observations, where)
            leaves = zip(
                observations, self._comparable(piece, "next_observations"), latest, strict=True
            )
            broken = _core.find_begins(list(leaves), ends[times], where, under_way, begins[times])
            if broken >= 0 and refuses_breaks:
                time, environment = divmod(broken, len(under_way))
                self._refuse_break((times.start or 0) + time, environment, flags.where)
        return begins

    def _read_latest(self) -> tuple[list[Array], Array]:
        """Returns each environment's latest observation, and whether a row has to continue it."""
        rows = self._stream.latest_rows()
        values = self._observations_as_written.gather(self._table, rows, unpickle=False)
        under_way = rows != 0
        columns = [value for value, fixed in zip(values, self._fixed, strict=True) if not fixed]
        arrays = [value for value, fixed in zip(values, self._fixed, strict=True) if fixed]
        if columns:
            digests = np.zeros((len(rows), _DIGEST_BYTES), np.uint8)
            for number in np.flatnonzero(under_way).tolist():
                digests[number] = _digest(self._stored_codec, [each[number] for each in columns])
            arrays.append(digests)
        return arrays, under_way

    def _restore_lossy(
        self, latest: list[Array], under_way: Array, observations: list[Array], where: Array | None
    ) -> None:
        """Puts back the exact frames of a latest observation, if its next row brings them again."""
        written = self._layout.written
        fixed = [leaf for leaf in self._layout.observed if leaf in written.offsets]
        for leaf, stored, given in zip(fixed, latest, observations, strict=False):
            frames = written.schema.frames.get(leaf)
            if frames is None or len(given) == 0:
                continue
            given = given.reshape(len(given), *stored.shape)
            times = 0 if where is None else where.reshape(given.shape[:2]).argmax(axis=0)
            firsts = given[times, np.arange(len(stored))]
            for environment in np.flatnonzero(under_way):
                if frames.is_stored_as(firsts[environment], stored[environment]):
                    stored[environment] = firsts[environment]

    def _comparable(self, piece: Piece, observations: str) -> list[Array]:
        """Returns the fixed leaves of these observations, and a digest of each one's others."""
        values = self._observation.flatten({"observation": piece.values[observations]})
        lead = (len(piece.values["rewards"]), *self._lead)
        arrays = [value for value, fixed in zip(values, self._fixed, strict=True) if fixed]
        columns = [
            split_rows(value, lead, observations)[0]
            for value, fixed in zip(values, self._fixed, strict=True)
            if not fixed
        ]
        if columns:
            digests = np.empty((math.prod(lead), _DIGEST_BYTES), np.uint8)
            for number, row in enumerate(zip(*columns, strict=True)):
                digests[number] = _digest(self._codec, list(row))
            arrays.append(digests)
        return arrays

    def _refuse_break(self, time: int, environment: int, where: Array | None) -> NoReturn:
        earlier = np.arange(time)
        if where is not None:
            earlier = earlier[where.reshape(len(where), -1)[:time, environment]]
        of_whom = f" of environment {environment}" if self._lead else ""
        before = f"row {earlier[-1]}{of_whom}" if len(earlier) else f"the latest step{of_whom}"
        raise ValueError(
            f"{before} is neither terminated nor truncated, but its next observation is not the "
            f"observation of row {time}; mark where episodes end, or pass breaks='truncate' to end "
            "an episode at each such row"
        )


def _digest(codec: BlobCodec, values: list[Any]) -> Array:
    with delaying_forks():
        import hashlib  # which `import shmreplay` is spared

    digest = hashlib.blake2b(digest_size=_DIGEST_BYTES)
    for piece in codec.encode(values):
        digest.update(piece if isinstance(piece, bytes) else piece.reshape(-1).view(np.uint8))
    return np.frombuffer(digest.digest(), np.uint8)
