"""How leaves of variable size are written into one blob of the arena, and read back.

A blob is a run of pieces, each of which starts at a multiple of 16 bytes. The first holds, as
int64, the size of every varying dimension of every leaf. Then comes each leaf: numbers as one
piece, in C order; text, bytes and objects as the int64 length of each element, and then all the
elements.
"""

from __future__ import annotations

import itertools
import math
import pickle
import struct
from typing import Any

import numpy as np

from shmreplay.errors import SignatureError
from shmreplay.storage.spec import Spec, is_boxed, least_shape
from shmreplay.storage.values import Array, check_size, coerce, object_array

Pieces = list[Any]
"""Bytes and C-contiguous arrays, which the core copies into a blob."""

ALIGNMENT = 16


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


class BlobCodec:
    def __init__(self, specs: list[Spec], names: list[str]) -> None:
        self._leaves = [
            (spec, name, [axis for axis, size in enumerate(spec.shape) if size is None])
            for spec, name in zip(specs, names, strict=True)
        ]
        self._sizes = struct.Struct(f"<{sum(len(axes) for _, _, axes in self._leaves)}q")

    def encode(self, values: list[Any]) -> Pieces:
        """Checks and converts one value for each leaf."""
        sizes: list[int] = []
        pieces: Pieces = [b""]
        total = 0
        for (spec, name, varying), value in zip(self._leaves, values, strict=True):
            array = coerce(value, spec, name)
            sizes += [array.shape[axis] for axis in varying]
            if is_boxed(spec.dtype):
                elements = [_to_bytes(element, spec, name) for element in array.flat]
                lengths = list(map(len, elements))
                check_size(total := total + sum(lengths), "the item")
                pieces += [np.array(lengths, np.int64), b"".join(elements)]
            else:
                check_size(total := total + array.nbytes, "the item")
                pieces.append(array)
        pieces[0] = self._sizes.pack(*sizes)
        return pieces

    def decode(self, blob: Array | None, start: int = 0, *, unpickle: bool = True) -> list[Any]:
        """The leaves: views of the blob, and new objects. With no blob, their blanks.

        Without `unpickle`, an object comes as the bytes of its pickle.
        """
        if blob is None:
            return [blank(spec) for spec, _, _ in self._leaves]
        sizes = iter(self._sizes.unpack_from(blob.data, start))
        offset = start + self._sizes.size
        values: list[Any] = []
        for spec, _, _ in self._leaves:
            shape = [next(sizes) if size is None else size for size in spec.shape]
            offset = aligned(offset)
            if not is_boxed(spec.dtype):
                values.append(np.ndarray(shape, spec.dtype, blob, offset))
                offset += values[-1].nbytes
                continue
            lengths: Array = np.ndarray(math.prod(shape), np.int64, blob, offset)
            first = aligned(offset + lengths.nbytes)
            bounds = list(itertools.accumulate(lengths.tolist(), initial=first))
            elements = [
                _from_bytes(blob[begin:end].tobytes(), spec, unpickle)
                for begin, end in itertools.pairwise(bounds)
            ]
            values.append(object_array(elements).reshape(shape) if shape else elements[0])
            offset = bounds[-1]
        return values


def blank(spec: Spec, lead: tuple[int, ...] = ()) -> Any:
    """The smallest value that fits: zeros, empty text or None."""
    shape = lead + least_shape(spec)
    if not is_boxed(spec.dtype):
        return np.zeros(shape, spec.dtype)
    element = {"U": "", "S": b"", "O": None}[spec.dtype.kind]
    return np.full(shape, element, object) if shape else element


def _to_bytes(element: Any, spec: Spec, name: str) -> bytes:
    if spec.dtype.kind == "U":
        return str.encode(element, "utf-8", "surrogatepass")
    if spec.dtype.kind == "S":
        return bytes(element)
    import cloudpickle

    try:
        pickled: bytes = cloudpickle.dumps(element)
    except Exception as error:  # a __reduce__ can raise anything
        raise SignatureError(f"{name} cannot be pickled: {error}") from error
    return pickled


def _from_bytes(data: bytes, spec: Spec, unpickle: bool) -> Any:
    if spec.dtype.kind == "U":
        return data.decode("utf-8", "surrogatepass")
    return pickle.loads(data) if spec.dtype.kind == "O" and unpickle else data
