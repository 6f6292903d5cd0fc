"""The codecs of compressed tables, and the format of their blobs, which checkpoints share.

In a table that compresses, a row's blob is *stored*. It is a run of numbers, each in unsigned
LEB128, and bytes:

    the raw size of all parts; how many of the parts are packed leaves
    for each part: its raw size; its stored size; its stored bytes

The parts are the row's *packed* leaves, which are those of fixed size that are compressed, in the
order of the leaves; and then the sections of the plain blob that `blobs` describes. A part whose
two sizes are equal is stored as it is. Any other is one of these:

- a zstd frame;
- a byte 0, and a zstd frame of the part in planes, as storage/planes.hpp describes;
- a byte 1; the height, width and channels of a picture; 1 if its channels come first, or else 0;
  and for each picture the size of its JPEG file, and that file.

A blob may name a dictionary, which has this same format, with no part compressed. Its part n is the
raw-content dictionary of the blob's part n.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from shmreplay import _core
from shmreplay.common.forks import delaying_forks
from shmreplay.data.values import Array

if TYPE_CHECKING:
    from shmreplay.data.row_format import RowFormat

ZSTANDARD = "zstandard[cffi]>=0.23,<0.27"
_LIBJPEG_INTERFACES = {"6.2": (62, 520, 632), "8.0": (80, 584, 656)}
"""For each that libjpeg-turbo is built with: its number, and the sizes of its two objects."""


@functools.cache
def load_codec() -> None:
    """Hands libzstd to the core, which then calls it without the GIL.

    `zstandard` does not promise that its cffi backend shows libzstd's functions, so pyproject.toml
    allows only the releases that are known to.
    """
    backend: Any

    def address_of(name: str) -> int:
        return int(backend.ffi.cast("uintptr_t", backend.ffi.addressof(backend.lib, name)))

    try:
        with delaying_forks():
            from zstandard import backend_cffi as backend
        _core.load_zstd(address_of)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            "compressed tables need libzstd from the cffi backend of `zstandard`, which could not "
            f"be loaded ({error}); run: pip install '{ZSTANDARD}'"
        ) from error


@functools.cache
def load_libjpeg() -> None:
    """Hands the core the libjpeg that Pillow is linked to, which it then calls without the GIL."""
    try:
        with delaying_forks():
            import ctypes

            from PIL import Image, features

            # A search of a library for a name goes on in the libraries that it needs.
            library = ctypes.CDLL(Image.core.__file__)  # type: ignore[attr-defined]
            interface = _LIBJPEG_INTERFACES[str(features.version_codec("jpg"))]
        _core.load_libjpeg(
            lambda name: ctypes.cast(library[name], ctypes.c_void_p).value or 0, *interface
        )
    except (ImportError, AttributeError, OSError, KeyError) as error:
        raise ImportError(
            f"Jpeg needs the libjpeg-turbo of Pillow, which could not be loaded ({error!r}); run: "
            "pip install --force-reinstall --only-binary pillow pillow"
        ) from error


def decode_stored(
    row: RowFormat,
    stored: Array,
    lengths: Array,
    ids: Array,
    dictionaries: dict[int, bytes],
    *,
    keep_files: bool = False,
) -> tuple[list[Array], list[Array | None]]:
    """Decodes what `Engine.stored_blobs` gave, with no table. Raises ValueError if it is damaged.

    Returns an array for each leaf of `row.packed`, with zeros for an item that describes itself,
    and each row's plain blob. With `keep_files`, a write of those arrays encodes no frame again.
    """
    load_codec()
    kept: Any = {n: each for n, each in enumerate(row.jpeg_formats) if each and keep_files}
    leaves, blobs = _core.decode_stored(stored, lengths, ids, dictionaries, row.packed_sizes, kept)
    specs = [row.schema.specs[leaf] for leaf in row.packed]
    shapes: list[Any] = [(len(lengths), *spec.shape) for spec in specs]
    parts = zip(leaves, specs, shapes, strict=True)
    return [leaf.view(spec.dtype).reshape(shape) for leaf, spec, shape in parts], blobs
