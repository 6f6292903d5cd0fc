"""Writing steps into a table of windows or episodes."""

from __future__ import annotations

import math
from typing import Any

from shmreplay.data.nests import Nest
from shmreplay.data.row_format import RowFormat
from shmreplay.data.schema import Schema
from shmreplay.data.values import Lead, as_priorities
from shmreplay.handle.pieces import (
    Piece,
    Pieces,
    flags_of,
    must_go_whole,
    piece_length,
    plain_length,
    write_pieces,
)
from shmreplay.handle.stream_base import Keys, Stream


class StepStream(Stream):
    """The stream of a `Windows` or `Episodes` table.

    With `num_envs`, a step has a leading environment axis. Each write returns the keys of the items
    that it completed, by environment and then oldest first. One that is refused, or times out, has
    stored nothing.

    Example:
        >>> from shmreplay import Server, Spec, Table, Windows
        >>> table = Table.queue("pairs", 10, signature=Spec((), "int64"), items=Windows(2))
        >>> with Server([table]) as own:
        ...     pairs = own.attach("pairs")
        ...     stream = pairs.stream()
        ...     keys = stream.append(1)
        ...     keys = stream.extend([2, 3])
        ...     keys = stream.end_episode()
        ...     stream.close()
        ...     print(pairs.sample(2).data.tolist())
        [[1, 2], [2, 3]]
    """

    _row: RowFormat | None = None
    _piece_length = 0

    def append(
        self, step: Nest, priority: Any = None, *, where: Any = None, timeout: float | None = None
    ) -> Keys:
        """Adds one step to each environment's episode.

        Args:
            step: A nest that fits the table's signature.
            priority: Of the items that this completes: one number, one for each environment, or
                None for the highest in the table.
            where: A mask of the environments meant. The default is all.
            timeout: Seconds to wait for the rate limiter. None waits for ever.

        Returns:
            The keys of the completed items.

        Raises:
            SignatureError: The step does not fit.
            DeadlineExceededError: The timeout ran out.
        """
        mask = None if where is None else self._mask(where)
        if priority is not None:
            priority = as_priorities(priority)
        row = self._row or self._find_row(step, self._lead, priority, timeout)
        return self._core.append(row.packer, step, mask, priority, timeout)

    def extend(
        self, steps: Nest, priority: Any = None, *, ends: Any = None, timeout: float | None = None
    ) -> Keys:
        """Adds several steps to each environment's episode.

        Args:
            steps: A nest with a leading time axis, in front of any environment axis.
            priority: As for `append`.
            ends: Flags of shape [time] or [time, num_envs], true at an episode's last step. By
                default no episode ends.
            timeout: Seconds to wait for the rate limiter. None waits for ever.

        Returns:
            The keys of the completed items.

        Raises:
            SignatureError: The steps do not fit.
            DeadlineExceededError: The timeout ran out.
            ValueError: With a timeout, the rate limiter could never admit all the items at once.
        """
        if priority is not None:
            priority = as_priorities(priority)
        lead = (None, *self._lead)
        row = self._row or self._find_row(steps, lead, priority, timeout, ends)
        leaves = row.schema.structure.flatten(steps)
        length = plain_length(leaves[0] if leaves else None)
        # Most writes are short, and need none of the work below.
        if 0 <= length <= self._piece_length:
            if ends is not None:
                ends = flags_of(ends, "ends", (length, *self._lead))
            return self._core.extend_steps((row.packer, steps, lead, None), ends, priority, timeout)
        return self._extend_in_pieces(row, steps, priority, ends, timeout)

    def _extend_in_pieces(
        self, row: RowFormat, steps: Nest, priority: Any, ends: Any, timeout: float | None
    ) -> Keys:
        lead = (None, *self._lead)
        pieces = Pieces(row.schema, steps, self._lead, whole=must_go_whole(self._core, timeout))
        if ends is not None:
            ends = flags_of(ends, "ends", (pieces.length, *self._lead))
        if not pieces.is_one:
            for piece in pieces:
                row.payload(piece.values, lead)  # so that no piece is refused after another went in

        def write(piece: Piece, timeout: float | None) -> Keys:
            own_ends = None if ends is None else ends[piece.times]
            payload = row.payload(piece.values, lead)
            return self._core.extend_steps(payload, own_ends, priority, timeout)

        return write_pieces(self._core, pieces, write, timeout)

    def _find_row(
        self, nest: Nest, lead: Lead, priority: Any, timeout: float | None, ends: Any = None
    ) -> RowFormat:
        attachment = self._attachment
        # A write that will be refused must not fix a signature.
        attachment.core.check_priorities(priority, math.prod(self._lead))
        if attachment.format is None and ends is not None:
            for leaf in Schema.infer(nest, len(lead)).flatten(nest)[:1]:
                flags_of(ends, "ends", (len(leaf), *self._lead))
        item_format = attachment.format or attachment.infer_signature(nest, lead, None, timeout)
        self._piece_length = piece_length(item_format.schema.specs, self._lead)
        self._row = item_format.row
        return item_format.row
