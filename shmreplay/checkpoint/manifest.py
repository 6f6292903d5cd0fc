"""The JSON file that says what a checkpoint holds."""

from __future__ import annotations

import json
import os
from typing import Any

import numpy as np
import xxhash

from shmreplay.checkpoint.arrays import damaged, opened
from shmreplay.data.schema import Schema
from shmreplay.errors import CheckpointError

NAME = "manifest.json"
FORMAT = "shmreplay checkpoint"
VERSION = 3

COUNTERS = (
    "inserted",
    "sampled",
    "consumed",
    "evicted",
    "deleted",
    "refunded",
    "unique_sampled",
    "episodes",
    "deleted_episodes",
    "epoch",
    "size",
)
LATER_COUNTERS = ("abandoned", "expired", "forfeited", "short_episodes", "cut_episodes")
"""Older checkpoints may lack these."""
PAIRS = {"episode_item": "uint32", "episode": "uint32"}
FIELDS = PAIRS | {
    "key": "int64",
    "priority": "float64",
    "times_sampled": "uint32",
    "form": "uint8",
    "drawn_in_epoch": "uint8",
    "tie_rank": "uint64",
    "age": "uint64",
    "step": "uint32",
    "length": "uint32",
}
STEPS = {"next": "int32", "previous": "int32", "ending": "uint8", "id": "int64"}
TERMINATED, ENDED = 1, 2
"""The values of `ending`."""
SUMMED = 5
"""The form of a transition from an older checkpoint that had only the sum of its rewards."""

_MOST_BYTES = 256 << 20


def long_double_bits(schema: Schema | None) -> int | None:
    """Tells apart the processors' formats of `longdouble`, if a leaf has one, by its mantissa."""
    if schema is None or not any(spec.dtype.char in "gG" for spec in schema.specs):
        return None
    return int(np.finfo(np.longdouble).nmant)


def _checksum(contents: dict[str, Any]) -> str:
    text = json.dumps(contents, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_64_hexdigest(text.encode())


def write(path: str, contents: dict[str, Any]) -> None:
    contents = {"format": FORMAT, "version": VERSION} | contents
    with open(path, "w", encoding="ascii") as file:
        file.write(json.dumps(contents | {"xxh3_64": _checksum(contents)}))  # `indent` is slow


def parse(path: str) -> dict[str, Any]:
    """Reads a manifest of any version, and checks only that it is one."""
    with opened(path) as file:
        if os.fstat(file.fileno()).st_size > _MOST_BYTES:
            raise damaged(path, f"it is over the limit of {_MOST_BYTES:,} bytes")
        text = file.read()
    try:
        contents = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from None
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise CheckpointError(f"{path!r} is not the manifest of a {FORMAT}")
    return contents


def read(path: str) -> dict[str, Any]:
    """Reads a manifest, and checks its version and its checksum."""
    contents = parse(path)
    version = contents.get("version")
    if version not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{path!r} has format version {version!r}, and this shmreplay reads versions up to "
            f"{VERSION}; upgrade shmreplay"
        )
    checksum = contents.pop("xxh3_64", None)
    if checksum != _checksum(contents):
        raise damaged(path, "its checksum is wrong")
    return contents | {"xxh3_64": checksum}
