"""Items that no signature describes, and that therefore carry their own description.

The blob's first piece is the length of a JSON schema, as uint32, and that schema. The rest is as in
`blobs`, with every dimension taken as varying, so that items of one structure share a description.
"""

from __future__ import annotations

import functools
import json
import struct
from typing import Any

from shmreplay.storage.blobs import BlobCodec, Pieces, aligned
from shmreplay.storage.nests import Nest
from shmreplay.storage.schema import Schema
from shmreplay.storage.spec import Spec
from shmreplay.storage.values import Array

_LENGTH = struct.Struct("<I")


def encode(item: Nest) -> Pieces:
    exact = Schema.infer(item)
    schema = Schema(exact.unflatten([Spec([None] * len(s.shape), s.dtype) for s in exact.specs]))
    text = json.dumps(schema.to_json(), separators=(",", ":")).encode()
    codec = BlobCodec(schema.specs, schema.names)
    return [_LENGTH.pack(len(text)) + text, *codec.encode(schema.flatten(item))]


def decode(blob: Array) -> Nest:
    """The item, whose arrays are views of the blob."""
    schema, leaves = decode_flat(blob)
    return schema.unflatten(leaves)


def decode_flat(blob: Array) -> tuple[Schema, list[Any]]:
    end = _LENGTH.size + _LENGTH.unpack_from(blob.data)[0]
    schema, codec = _parse(blob[_LENGTH.size : end].tobytes())
    return schema, codec.decode(blob, aligned(end), unpickle=False)


@functools.lru_cache(maxsize=256)
def _parse(text: bytes) -> tuple[Schema, BlobCodec]:
    schema = Schema.from_json(json.loads(text))
    return schema, BlobCodec(schema.specs, schema.names)
