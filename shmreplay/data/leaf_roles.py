"""Which leaves of a schema are compressed, mutable, or the version."""

from __future__ import annotations

from typing import Any, NamedTuple

from shmreplay.data.fields import select_leaves
from shmreplay.data.jpeg import Jpeg
from shmreplay.data.jpeg_frames import Frames
from shmreplay.data.schema import Schema
from shmreplay.data.spec import fixed_bytes, is_boxed, is_fixed
from shmreplay.engine.config import Compress, LeafOptions

LEAST_COMPRESSED_BYTES = 1024
"""What `compress=True` takes."""


class LeafRoles(NamedTuple):
    compressed: tuple[int, ...]
    mutable: tuple[int, ...]
    version: int | None
    frames: dict[int, Frames]
    """Of the compressed leaves that are JPEG."""


def find_roles(schema: Schema, options: LeafOptions) -> LeafRoles:
    """Resolves the options' fields. Raises ValueError for a leaf that cannot have its role."""
    mutable = _mutable_leaves(schema, options.mutable) if options.mutable else ()
    version = None if options.version is None else _version_leaf(schema, options.version)
    if version in mutable:
        raise ValueError(
            f"version {options.version!r} cannot be mutable, since the table keeps track of it; "
            "take it out of mutable"
        )
    compressed = _compressed_leaves(schema, options.compress, set(mutable))
    frames = {
        leaf: Frames.of(schema.specs[leaf], codec, schema.names[leaf])
        for leaf, codec in jpeg_leaves(schema, options.compress).items()
    }
    return LeafRoles(
        tuple(leaf for leaf in compressed if leaf != version), mutable, version, frames
    )


def codecs_by_field(compress: Compress) -> dict[str, Any]:
    """Returns the fields that `compress` names, as a new dict."""
    if isinstance(compress, bool):
        return {}
    return dict.fromkeys(compress, True) if isinstance(compress, list) else dict(compress)


def _codecs_by_leaf(schema: Schema, compress: Compress) -> dict[int, Any]:
    """Where one field lies within another, the inner one decides."""
    if isinstance(compress, list):  # at once, since it may name thousands
        return dict.fromkeys(select_leaves(schema, compress, "compress"), True)
    fields = sorted(codecs_by_field(compress).items(), key=lambda pair: len(pair[0]))
    return {
        leaf: codec
        for field, codec in fields
        for leaf in select_leaves(schema, [field], "compress")
    }


def jpeg_leaves(schema: Schema, compress: Compress) -> dict[int, Jpeg]:
    """Returns the leaves that `compress` gives a `Jpeg`."""
    codecs = _codecs_by_leaf(schema, compress) if isinstance(compress, dict) else {}
    return {leaf: Jpeg(**codec) for leaf, codec in codecs.items() if isinstance(codec, dict)}


def _mutable_leaves(schema: Schema, fields: list[str]) -> tuple[int, ...]:
    leaves = select_leaves(schema, fields, "mutable")
    for leaf in leaves:
        if not is_fixed(schema.specs[leaf]):
            raise ValueError(
                f"mutable takes numbers of fixed size, and {schema.names[leaf]} is "
                f"{schema.specs[leaf]}; take it out of mutable, or give it a fixed shape"
            )
    return tuple(leaves)


def _version_leaf(schema: Schema, field: str) -> int:
    leaves = select_leaves(schema, [field], "version")
    spec = schema.specs[leaves[0]]
    if len(leaves) > 1 or spec.shape != () or spec.dtype.kind not in "iu":
        found = f"{len(leaves)} leaves" if len(leaves) > 1 else spec
        raise ValueError(
            f"version must name one integer, such as Spec((), 'int64'), and {field!r} is {found}"
        )
    return leaves[0]


def _compressed_leaves(schema: Schema, compress: Compress, mutable: set[int]) -> list[int]:
    if isinstance(compress, bool):
        return [
            leaf
            for leaf, spec in enumerate(schema.specs)
            if compress
            and leaf not in mutable
            and not is_boxed(spec.dtype)
            and (not is_fixed(spec) or fixed_bytes(spec) >= LEAST_COMPRESSED_BYTES)
        ]
    leaves = sorted(leaf for leaf, codec in _codecs_by_leaf(schema, compress).items() if codec)
    for leaf in leaves:
        name = schema.names[leaf]
        if leaf in mutable:
            raise ValueError(f"{name} cannot be both compressed and mutable; take it out of one")
        if is_boxed(schema.specs[leaf].dtype):
            raise ValueError(
                f"compress takes numbers, and {name} is {schema.specs[leaf]}; name only the "
                "fields that are numbers, or pass compress=True"
            )
    return leaves
