"""Items that stay in their table until the work on them is done."""

from __future__ import annotations

from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from shmreplay import _core
from shmreplay.data.nests import Nest
from shmreplay.replay_sample import SampleInfo


class Claim:
    """A batch whose items stay in the table, hidden from samplers, as `handle.claim` returns it.

    Leaving a `with` block commits it. It is abandoned after an exception there, when it is dropped,
    and when its process dies. It ends once: later calls do nothing.

    Attributes:
        data: The items, as `sample` gives them. The arrays are copies, which outlive the claim.
        info: Their `SampleInfo`.
        deliveries: How often each has been claimed since the server's start or the last load,
            this time included.

    Example:
        >>> from shmreplay import Server, Spec, Table
        >>> with Server([Table.queue("work", 10, signature=Spec((), "int64"))]) as own:
        ...     work = own.attach("work")
        ...     keys = work.extend([1, 2, 3])
        ...     work.claim(1).abandon()
        ...     with work.claim(2) as claim:
        ...         claim.data.tolist(), claim.deliveries.tolist(), len(work)
        ...     len(work)
        ([1, 2], [2, 1], 3)
        1
    """

    __slots__ = ("_held", "data", "deliveries", "info")

    def __init__(
        self, held: _core.Claim, info: SampleInfo, data: Nest, deliveries: NDArray[np.int32]
    ) -> None:
        self._held = held
        self.info = info
        self.data = data
        self.deliveries = deliveries

    def commit(self, *, timeout: float | None = None) -> int:
        """Consumes the items, which then count as sampled.

        Args:
            timeout: Seconds to wait for the table's lock. After a timeout the claim is still open.

        Returns:
            How many of the items were live. That is 0 if the claim has ended, in a forked child,
            and after a reset, a load or a resume.

        Example:
            >>> from shmreplay import Server, Table
            >>> with Server([Table.queue("work", 10)]) as own, own.attach("work") as work:
            ...     keys = work.extend(["a", "b"])
            ...     claim = work.claim(2)
            ...     claim.commit(), claim.commit()
            (2, 0)
        """
        return self._held.commit(timeout)

    def abandon(self) -> None:
        """Puts the items back, with their age and their current priority.

        Example:
            >>> from shmreplay import Server, Table
            >>> with Server([Table.queue("work", 10)]) as own, own.attach("work") as work:
            ...     keys = work.extend(["a", "b"])
            ...     work.claim(1).abandon()
            ...     work.sample(2).data
            ['a', 'b']
        """
        self._held.abandon()

    def __enter__(self) -> Claim:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._held.commit(None)
        finally:
            self._held.abandon()  # which does nothing after a commit

    def __reduce__(self) -> NoReturn:
        raise TypeError("a claim belongs to the process that made it; send its data instead")

    def __repr__(self) -> str:
        return f"<Claim of {len(self.deliveries)} items>"
