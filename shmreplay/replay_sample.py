"""What sampling returns."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class SampleInfo(NamedTuple):
    """Facts about each draw: arrays for a batch, numbers for one item."""

    key: Any
    probability: Any
    table_size: Any
    priority: Any
    times_sampled: Any

    def importance_weights(self, beta: float, *, normalize: bool = True) -> NDArray[np.float32]:
        """`(table_size * probability) ** -beta`, over the batch's largest if `normalize`."""
        if not math.isfinite(beta):
            raise ValueError(f"beta must be a finite number, not {beta}")
        import shmreplay._core  # which needs this module's types as it loads

        chances = np.asarray(self.table_size) * np.asarray(self.probability)
        return shmreplay._core.importance_weights(chances, beta, bool(normalize))

    @classmethod
    def zeros(cls) -> SampleInfo:
        return cls(0, 0.0, 0, 0.0, 0)

    @classmethod
    def tf_dtypes(cls) -> SampleInfo:
        """The fields' types in a dataset, as NumPy dtypes, which TensorFlow accepts."""
        return cls(*map(np.dtype, ("uint64", "float64", "int64", "float64", "int32")))

    @classmethod
    def tf_shapes(cls) -> SampleInfo:
        return cls((), (), (), (), ())


class ReplaySample(NamedTuple):
    info: SampleInfo
    data: Any


class Padded(NamedTuple):
    """The data of `Windows(pad=True)`. `mask[b, t]` is False where the steps are zero padding."""

    steps: Any
    mask: Any
