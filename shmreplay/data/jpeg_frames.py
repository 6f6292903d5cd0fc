"""Leaves under `Jpeg`: how they divide into frames, and frames that are given as files."""

from __future__ import annotations

import contextlib
import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from shmreplay import _core
from shmreplay.data.jpeg import Jpeg
from shmreplay.data.spec import Spec, is_fixed
from shmreplay.data.values import Array, Lead, as_array, coerce, object_array, split_rows
from shmreplay.errors import SignatureError

_CHANNELS = (1, 3)
_LONGEST_SIDE = 65500


class JpegFormat(NamedTuple):
    """Of one frame, as the core takes it."""

    height: int
    width: int
    channels: int
    is_planar: bool
    quality: int


class Frames(NamedTuple):
    """The frames of one leaf."""

    format: JpegFormat
    counts: tuple[int, ...]
    """The sizes of the leaf's axes in front of a frame's."""
    shape: tuple[int, ...]
    """Of one frame."""
    stack: tuple[int, ...] = ()
    """If writes bring several such leaves end to end along an axis: how many."""
    stack_axis: int = 0

    @classmethod
    def of(cls, spec: Spec, codec: Jpeg, name: str) -> Frames:
        """Raises ValueError for a leaf that is no picture, or could be one in two ways."""
        refusal = f"Jpeg cannot take {name}, which is {spec} in each step"
        if not is_fixed(spec) or spec.dtype != np.uint8 or len(spec.shape) < 2:
            remedy = "name only those fields"
            if spec.dtype.kind == "f" and len(spec.shape) >= 2:
                remedy = "convert it, as by (image * 255).round().astype('uint8')"
            raise ValueError(f"{refusal}; it takes uint8 pictures of fixed size, so {remedy}")
        shape: Any = spec.shape
        layout = codec.layout or _layout_of(shape, refusal)
        axes = min(len(layout), len(shape))
        sizes = dict(zip(layout if axes == 3 else "hw", shape[-axes:], strict=True))
        height, width, channels = sizes["h"], sizes["w"], sizes.get("c", 1)
        if channels not in _CHANNELS:
            raise ValueError(f"{refusal}: as {layout!r} it has {channels} channels, not 1 or 3")
        if 0 in shape or max(height, width) > _LONGEST_SIDE:
            raise ValueError(f"{refusal}: each side must be from 1 to {_LONGEST_SIDE:,} pixels")
        is_planar = layout == "chw" and channels > 1
        jpeg_format = JpegFormat(height, width, channels, is_planar, codec.quality)
        return cls(jpeg_format, shape[:-axes], shape[-axes:])

    def stacked(self, count: int, axis: int) -> Frames:
        """Returns these frames, for writes that bring them in stacks."""
        return self._replace(stack=(count,), stack_axis=axis)

    def read_files(self, value: Any, name: str, lead: Lead) -> Any:
        """Decodes a value that has a file for a frame, and returns any other as it is.

        While the result exists, a write of its pixels stores the files: see given_files.hpp.
        """
        listed = _as_lists(value)
        if not _has_file(listed, len(lead + self.stack + self.counts)):
            return value
        files, sizes = split_rows(listed, lead + self.stack + self.counts, name)
        try:
            decoded = _core.decode_jpeg([self._checked(file, name) for file in files], self.format)
        except SignatureError:
            raise
        except ValueError as error:
            raise SignatureError(
                f"{name} takes whole JPEG files of shape {self.shape}, and {error}"
            ) from None
        frames = decoded.reshape(*(size or 0 for size in sizes), *self.shape)
        if not self.stack:
            return frames
        stacks = np.concatenate(np.moveaxis(frames, len(lead), 0), len(lead) + self.stack_axis)
        weakref.finalize(stacks, len, decoded)  # only to keep it
        return stacks

    def _checked(self, frame: Any, name: str) -> bytes | Array:
        if is_file(frame):
            return bytes(frame)
        return coerce(frame, Spec(self.shape, np.uint8), f"a frame of {name}")

    def as_files(self, values: Array) -> Array:
        """Returns an object array of the files that a table would store for these values."""
        files = object_array(_core.encode_jpeg(values, self.format))
        return files.reshape(values.shape[: -len(self.shape)])

    def is_stored_as(self, given: Array, stored: Array) -> bool:
        """Says whether a value of the leaf, once written, could read back as `stored`."""
        given, stored = self._split(given), self._split(stored)
        differ = (given != stored).any(axis=1)  # a file, or a stack's padding, loses nothing
        files = _core.encode_jpeg(given[differ], self.format)
        return np.array_equal(_core.decode_jpeg(files, self.format), stored[differ])

    def _split(self, value: Array) -> Array:
        if self.stack:
            value = np.stack(np.split(value, self.stack[0], self.stack_axis))
        return value.reshape(-1, math.prod(self.shape))


def _layout_of(shape: tuple[int, ...], refusal: str) -> str:
    if len(shape) == 2:
        return "hw"
    first, height, last = shape[-3:]
    if first in _CHANNELS and last in _CHANNELS:
        raise ValueError(
            f"{refusal}, whose channels could come first or last; pass layout='chw' or 'hwc'"
        )
    if last in _CHANNELS:
        return "hwc"
    if first in _CHANNELS:
        return "chw"
    if first < min(height, last):  # a stack of grey frames
        return "hw"
    raise ValueError(
        f"{refusal}: it takes 1 or 3 channels, not {last}. Put an alpha or depth channel in a "
        "field of its own, and declare a stack with frame_stack and stack_axis"
    )


def is_file(value: Any) -> bool:
    """Says whether a value is given as a file, and not as pixels."""
    if isinstance(value, np.ndarray):  # OpenCV's imencode gives a row, or a column
        is_line = value.dtype == np.uint8 and value.ndim > 0 and value.shape[1:] in ((), (1,))
        return is_line and value[:2].tobytes() == b"\xff\xd8"
    is_flat = isinstance(value, memoryview) and value.ndim == 1
    return is_flat or isinstance(value, bytes | bytearray)


def _as_lists(value: Any) -> Any:
    """Unpacks an array of objects or bytes, which may be Arrow's, pandas' or TensorFlow's."""
    with contextlib.suppress(ValueError, TypeError, RuntimeError):  # its conversion will say why
        if hasattr(value, "__array__") and (array := as_array(value)).dtype.kind in "OS":
            return array.tolist()
    return value


def _has_file(value: Any, axes: int) -> bool:
    """Says whether there is a file under that many levels of lists, or bytes under fewer."""
    if isinstance(value, list | tuple):
        return axes > 0 and any(_has_file(_as_lists(part), axes - 1) for part in value)
    return isinstance(value, bytes) or (axes == 0 and is_file(value))


def spec_of_files(files: Any, spec: Spec, codec: Jpeg, name: str) -> Spec:
    """Infers a leaf from the header of its first file. `spec` was inferred from the files."""
    if is_file(files):
        files, spec = bytes(files), Spec((), bytes)
    try:
        height, width, channels = _core.read_jpeg_header(np.array(files, object).flat[0])
    except (ValueError, IndexError) as error:
        raise SignatureError(f"{name} holds no JPEG file: {error}") from None
    frame = (channels, height, width) if codec.layout == "chw" else (height, width, channels)
    return Spec(spec.shape + frame, np.uint8)
