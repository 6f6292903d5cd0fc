"""`shmreplay peek --png`: the image leaves of items, drawn on one sheet."""

from __future__ import annotations

import io
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from shmreplay.cli.status import Facts
from shmreplay.data.ragged import Ragged
from shmreplay.data.spec import is_boxed
from shmreplay.data.values import Array
from shmreplay.engine.items_config import ItemsConfig

_LEAST_SIDE = 7  # MiniGrid's view
_MOST_CHANNELS = 32
_MOST_FRAMES = 256  # of one leaf of one item
_MOST_PIXELS = 80_000_000  # Pillow warns whoever opens a much larger file
_LEAST_DRAWN_SIDE = 64
_WIDTH = 1500
_GAP = 4
_CAPTION_HEIGHT = 14
_CAPTION_CHARACTERS = 120
_PAPER, _INK = (235, 235, 240), (20, 20, 20)


class Strip(NamedTuple):
    """The frames of one leaf of one item, each shaped (height, width, 1 or 3)."""

    key: int
    name: str
    frames: list[Array]
    left_out: int

    @property
    def caption(self) -> str:
        total = len(self.frames) + self.left_out
        cut = f"  (the first {len(self.frames)} of {total:,} frames)" * bool(self.left_out)
        # The default font has few letters beyond ASCII.
        return f"key {self.key}  {ascii(self.name[:_CAPTION_CHARACTERS])[1:-1]}{cut}"


def write_png(items: list[Facts], sequences: ItemsConfig | None, path: Path) -> int:
    """Draws a captioned strip for each image leaf of each item. Returns how many frames it drew."""
    strips = []
    for item in items:
        for name, spec, value in item["data"]:
            if is_boxed(spec.dtype) or spec.dtype.kind == "c":
                continue
            frames = _frames_of_leaf(value, sequences)
            if frames:
                left_out = max(0, len(frames) - _MOST_FRAMES)
                strips.append(Strip(item["key"], name, frames[:_MOST_FRAMES], left_out))
    if not strips:
        raise ValueError(
            f"--png found no image to draw: that is a leaf of numbers with a height and a width "
            f"of {_LEAST_SIDE} or more"
        )
    encoded = io.BytesIO()  # so that a failure leaves an earlier file as it is
    _draw(strips).save(encoded, "PNG")
    path.write_bytes(encoded.getvalue())
    return sum(len(strip.frames) for strip in strips)


def _frames_of_leaf(value: Any, sequences: ItemsConfig | None) -> list[Array]:
    has_time_axis = sequences is not None and sequences.kind != "transitions"
    if isinstance(value, Ragged) or (has_time_axis and np.ndim(value)):
        return [frame for step in value for frame in _frames_of_leaf(step, None)]
    return _split_frames(np.asarray(value), sequences.frame_stack if sequences else None)


def _split_frames(array: Array, frame_stack: int | None) -> list[Array]:
    """Cuts an array into gray or RGB frames, by its shape. Gives none if it is no image."""
    if array.ndim < 2 or not array.size:
        return []
    if array.ndim == 2:
        array = array[None]
    elif array.shape[-1] <= _MOST_CHANNELS and array.shape[-1] < min(array.shape[-3:-1]):
        array = np.moveaxis(array, -1, -3)
    channels, height, width = array.shape[-3:]
    if min(height, width) < _LEAST_SIDE:
        return []
    is_gray_stack = array.ndim == 3 and channels == frame_stack
    is_rgb = channels % 3 == 0 and channels <= _MOST_CHANNELS and not is_gray_stack
    frames = array.reshape(-1, 3 if is_rgb else 1, height, width)
    return list(np.moveaxis(frames, 1, -1))


def _draw(strips: list[Strip]) -> Image.Image:
    captions, tiles = [], []
    top = _GAP
    for strip in strips:
        captions.append((strip.caption, top))
        top += _CAPTION_HEIGHT
        left, line_height = _GAP, 0
        for frame in strip.frames:
            zoom = math.ceil(_LEAST_DRAWN_SIDE / max(frame.shape[:2]))
            height, width = zoom * frame.shape[0], zoom * frame.shape[1]
            if left > _GAP and left + width > _WIDTH:
                left, top, line_height = _GAP, top + line_height + _GAP, 0
            tiles.append((strip.name, frame, (left, top), (width, height)))
            left, line_height = left + width + _GAP, max(line_height, height)
        top += line_height + 2 * _GAP

    measure = ImageDraw.Draw(Image.new("RGB", (1, 1))).textlength
    right_edges = [left + width for _, _, (left, _), (width, _) in tiles]
    right_edges += [_GAP + math.ceil(measure(caption)) for caption, _ in captions]
    sheet_width = max(right_edges) + _GAP
    if sheet_width * top > _MOST_PIXELS:
        raise ValueError(
            f"the picture would have {sheet_width * top:,} pixels, and may have "
            f"{_MOST_PIXELS:,}; draw fewer items with --count, or use `shmreplay export`"
        )
    sheet = Image.new("RGB", (sheet_width, top), _PAPER)
    for caption, caption_top in captions:
        ImageDraw.Draw(sheet).text((_GAP, caption_top), caption, _INK)
    ranges = _value_ranges(strips)
    for name, frame, corner, size in tiles:
        levels = _levels(frame, *ranges[name])
        image = Image.fromarray(levels[..., 0] if levels.shape[-1] == 1 else levels)
        sheet.paste(image.resize(size, Image.Resampling.NEAREST), corner)
    return sheet


def _value_ranges(strips: list[Strip]) -> dict[str, tuple[float, float]]:
    """Finds each leaf's black and white, over all the items so that they can be compared."""
    extremes: dict[str, list[float]] = {strip.name: [] for strip in strips}
    for strip in strips:
        for frame in strip.frames:
            values = _as_floats(frame)
            finite = values[np.isfinite(values)]
            if finite.size:
                extremes[strip.name] += [finite.min(), finite.max()]
    ranges = {}
    for name, values_found in extremes.items():
        low, high = min(values_found, default=0), max(values_found, default=0)
        ranges[name] = (0.0, 1.0) if low >= 0 and high <= 1 else (low, high)
    return ranges


def _levels(frame: Array, black: float, white: float) -> Array:
    if frame.dtype == np.uint8:
        return frame
    # In halves, since the difference of two floats can overflow.
    shares = (_as_floats(frame) / 2 - black / 2) / (white / 2 - black / 2 or 1)
    levels: Array = np.rint(255 * np.nan_to_num(shares).clip(0, 1))
    return levels.astype(np.uint8)


def _as_floats(frame: Array) -> Array:
    with np.errstate(over="ignore"):  # a long double may become infinite
        return frame.astype(np.float64)
