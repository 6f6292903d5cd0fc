"""When a table lets inserts and samples go ahead."""

from __future__ import annotations

import sys
from typing import ClassVar

from shmreplay.common.arguments import real_number, whole_number
from shmreplay.common.log import logger
from shmreplay.engine.config import LimiterConfig

__all__ = ["MinSize", "Queue", "RateLimiter", "SampleToInsertRatio", "Stack"]


class RateLimiter:
    """Keeps `inserts * samples_per_insert - samples` between `min_diff` and `max_diff`.

    Below `min_size_to_sample` items, inserts are free and samples wait. A limiter has no state of
    its own, so one object can serve any number of tables.
    """

    _refunds_deletes: ClassVar[bool] = False

    def __init__(
        self, samples_per_insert: float, min_size_to_sample: int, min_diff: float, max_diff: float
    ) -> None:
        self._config = config = LimiterConfig(
            real_number("samples_per_insert", samples_per_insert),
            whole_number("min_size_to_sample", min_size_to_sample, 1),
            max(real_number("min_diff", min_diff, finite=False), -sys.float_info.max),
            min(real_number("max_diff", max_diff, finite=False), sys.float_info.max),
            self._refunds_deletes,
        )
        if config.samples_per_insert <= 0:
            raise ValueError(f"samples_per_insert must be above 0, not {samples_per_insert}")
        if config.min_diff > config.max_diff:
            raise ValueError(f"min_diff ({min_diff}) must not be above max_diff ({max_diff})")

    def __repr__(self) -> str:
        fields = list(self._config._asdict().items())[:-1]
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in fields)})"


class MinSize(RateLimiter):
    """Samples wait until the table has that many items. Inserts never wait."""

    def __init__(self, min_size_to_sample: int) -> None:
        super().__init__(1.0, min_size_to_sample, -sys.float_info.max, sys.float_info.max)


class SampleToInsertRatio(RateLimiter):
    """Holds the samples per insert near a target, by making the faster side wait.

    `error_buffer` is how many samples either side may run ahead, or a pair (min_diff, max_diff).
    """

    def __init__(
        self,
        samples_per_insert: float,
        min_size_to_sample: int,
        error_buffer: float | tuple[float, float],
    ) -> None:
        ratio = real_number("samples_per_insert", samples_per_insert)
        start = ratio * whole_number("min_size_to_sample", min_size_to_sample, 1)
        if isinstance(error_buffer, tuple | list):
            if len(error_buffer) != 2:
                raise ValueError(f"error_buffer must be a number or a pair, not {error_buffer}")
            low, high = error_buffer
        else:
            buffer = real_number("error_buffer", error_buffer, finite=False)
            if buffer < 0:
                raise ValueError(f"error_buffer must not be negative, and is {buffer}")
            low, high = start - buffer, start + buffer
        super().__init__(ratio, min_size_to_sample, low, high)
        if high - low < 2 * max(1.0, ratio):
            raise ValueError(
                f"error_buffer leaves a range of {high - low}, in which inserts and samples could "
                f"block each other; make the range at least {2 * max(1.0, ratio)}"
            )
        if low > start:
            raise ValueError(
                f"the lower bound {low} is above samples_per_insert * min_size_to_sample = "
                f"{start}, so sampling could not begin at the minimum size; lower it"
            )
        if high < start:
            logger().warning(
                "the upper bound %s is below samples_per_insert * min_size_to_sample = %s, so "
                "inserts will wait at the minimum size until sampling has caught up",
                high,
                start,
            )


class _Buffer(RateLimiter):
    _refunds_deletes = True

    def __init__(self, size: int) -> None:
        super().__init__(1.0, 1, 0.0, whole_number("size", size, 1))


class Queue(_Buffer):
    """At most `size` items are inserted and not yet sampled."""


class Stack(_Buffer):
    """The same rule as `Queue`; the table's selectors make it a stack."""
