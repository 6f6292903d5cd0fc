"""The JSON file that says what a checkpoint holds."""

from __future__ import annotations

import json
import os
from typing import Any

import xxhash

from shmreplay.checkpoint.arrays import damaged, opened
from shmreplay.errors import CheckpointError

NAME = "manifest.json"
FORMAT = "shmreplay checkpoint"
VERSIONS = (1, 2)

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
OPTIONAL_COUNTERS = ("abandoned", "expired", "forfeited")
"""Only claims and expiry move these. They are left out while they are 0."""
ITEM_FIELDS = {
    "key": "int64",
    "priority": "float64",
    "times_sampled": "uint32",
    "form": "uint8",
    "drawn_in_epoch": "uint8",
    "tie_rank": "uint64",
}
RUN_FIELDS = {
    "start": "uint32",
    "length": "uint32",
    "anchor": "uint32",
    "reward": "float32",
    "bootstrap_discount": "float32",
}
EPISODE_FIELDS = {"episode_item": "uint32", "episode": "uint32"}
FORMS = 5

_MOST_BYTES = 256 << 20
_KEYS_OF_FORMAT_1 = {
    "table": "config counters finished rows fields leaves described",
    "config": "name sampler remover max_size max_times_sampled limiter signature items directory "
    "max_bytes preallocate key_floor key_span",
    "items": "kind length stride pad discount frame_stack stacked zero_padding",
    "counters": " ".join(COUNTERS),
}


def _checksum(contents: dict[str, Any]) -> str:
    text = json.dumps(contents, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_64_hexdigest(text.encode())


def _fits_format_1(table: dict[str, Any]) -> bool:
    """Says whether a table's entry has only what format 1 has."""
    items = table["config"]["items"] or {}
    paths = [leaf["path"] for leaf in table["leaves"]]
    if items.get("kind") == "transitions" and ["reward"] in paths:
        return False
    found = {
        "table": table,
        "config": table["config"],
        "items": items,
        "counters": table["counters"],
    }
    return all(set(found[part]) <= set(keys.split()) for part, keys in _KEYS_OF_FORMAT_1.items())


def write(path: str, contents: dict[str, Any]) -> None:
    """Writes a manifest, with the lowest version that can hold its tables."""
    version = 1 if all(map(_fits_format_1, contents["tables"])) else 2
    contents = {"format": FORMAT, "version": version} | contents
    with open(path, "w", encoding="ascii") as file:
        json.dump(contents | {"xxh3_64": _checksum(contents)}, file, indent=1)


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
    if version not in VERSIONS:
        raise CheckpointError(
            f"{path!r} has format version {version!r}, and this shmreplay reads versions up to "
            f"{VERSIONS[-1]}; upgrade shmreplay"
        )
    if contents.pop("xxh3_64", None) != _checksum(contents):
        raise damaged(path, "its checksum is wrong")
    return contents
