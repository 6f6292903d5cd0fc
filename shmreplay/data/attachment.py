"""A table as one process has it: its engine, and the format of its items."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Callable
from typing import Any

from shmreplay import _core
from shmreplay.common.arguments import Deadline
from shmreplay.data.compression import load_codec, load_libjpeg
from shmreplay.data.formats import Format, make_format
from shmreplay.data.jpeg_frames import is_file, spec_of_files
from shmreplay.data.leaf_roles import jpeg_leaves
from shmreplay.data.nests import Nest, is_namedtuple
from shmreplay.data.row_format import RowFormat
from shmreplay.data.schema import Schema
from shmreplay.data.values import Lead
from shmreplay.engine import table_files
from shmreplay.engine.config import TableConfig, check_room
from shmreplay.errors import DeadlineExceededError, SignatureError

_SIGNATURE_POLL = 0.02
_EXPECTED_COMPRESSION = 16


def signature_text(schema: Schema | None) -> str:
    """Returns a signature as the table keeps it."""
    return json.dumps(schema and schema.to_json(), separators=(",", ":"))


def _part_of(nest: Nest, key: Any) -> Nest:
    return getattr(nest, key) if is_namedtuple(nest) and isinstance(key, str) else nest[key]


class Attachment:
    """One process's hold on a table. Its handles, clients and threads share it."""

    def __init__(self, config: TableConfig, stem: str) -> None:
        self.config = config
        self.stem = stem
        if config.compress:
            load_codec()
        self.core = table_files.open_engine(config, stem)
        self._format: Format | None = None
        self.declared_signature: Nest = None
        """The signature as it was written, in the process that wrote it."""

    @property
    def format(self) -> Format | None:
        """None until the first insert has fixed a signature that is inferred."""
        text = "" if self._format else self.core.signature()
        if text:
            description = json.loads(text)
            schema = None if description is None else Schema.from_json(description)
            if schema:
                schema.inferred = self.config.signature == "infer"
            item_format = self.format_for(schema)
            self.row_shape(item_format.row)  # which tells this process's core of its JPEG leaves
            self._format = item_format
        return self._format

    @property
    def schema(self) -> Schema | None:
        """Of an item or, in a sequence table, a step. None if there is none, or none yet."""
        item_format = None if self.config.signature is None else self.format
        return item_format.schema if item_format else None

    @property
    def signature(self) -> Nest:
        if self.declared_signature is not None:
            return self.declared_signature
        return self.schema and self.schema.signature

    def fix_signature(self, schema: Schema | None, timeout: float | None = None) -> Format:
        """Sets the signature unless another process was first, and returns the table's format."""
        return self._publish(schema, self.format_for(schema), timeout)

    def _publish(self, schema: Schema | None, proposed: Format, timeout: float | None) -> Format:
        text = signature_text(schema)
        self.core.publish_signature(text, self.row_shape(proposed.row), timeout)
        if self.core.signature() == text:
            if schema:
                schema.inferred = self.config.signature == "infer"
            self._format = proposed
        assert self.format is not None
        return self.format

    def format_for(self, schema: Schema | None) -> Format:
        """Returns the format that this table has, or would have, with that schema."""
        return make_format(schema, self.config.items, self.config.leaf_options)

    def row_shape(self, row: RowFormat) -> _core.RowShape:
        """Describes rows of that format to the core."""
        expected_bytes = row.row_bytes + sum(row.packed_sizes) // _EXPECTED_COMPRESSION
        return row.to_core(*self.config.chunk_shape(expected_bytes, has_blobs=bool(row.variable)))

    def infer_signature(
        self,
        example: Nest,
        lead: Lead,
        priorities: Any,
        timeout: float | None,
        schema: Schema | None = None,
    ) -> Format:
        """For a first write, which may bring its schema. One that is refused fixes nothing."""
        schema = schema or Schema.infer(example, len(lead))
        if not schema.specs:
            raise SignatureError("an item with no leaves cannot fix a table's signature")
        try:
            schema = self._with_pictures(schema, example)
            proposed = self.format_for(schema)
        except ValueError as error:  # such as for a field of mutable= that the item lacks
            raise SignatureError(
                f"this first write cannot fix the signature of table {self.config.name!r}: {error}"
            ) from None
        row = proposed.written
        lead = row.payload(example, lead).lead
        values = row.schema.flatten(example)
        for leaf in row.fixed:
            lead = row.schema.coerce(leaf, values[leaf], lead).shape[: len(lead)]
        self.core.check_priorities(priorities, lead[0] or 0 if lead else 1)
        check_room([(self.config, proposed.row.row_bytes)])
        return self._publish(schema, proposed, timeout)

    def _with_pictures(self, schema: Schema, example: Nest) -> Schema:
        """Where a first write gives files for a `Jpeg`, their headers tell the leaf's shape."""
        codecs = jpeg_leaves(schema, self.config.compress)
        values = {leaf: functools.reduce(_part_of, schema.paths[leaf], example) for leaf in codecs}
        files = [n for n in codecs if schema.specs[n].dtype.kind == "S" or is_file(values[n])]
        if not files:
            return schema
        if self.config.items and self.config.items.stack_axis is not None:
            raise ValueError("files do not tell the shape of a stack; declare the signature")
        load_libjpeg()
        specs = list(schema.specs)
        for leaf in files:
            specs[leaf] = spec_of_files(values[leaf], specs[leaf], codecs[leaf], schema.names[leaf])
        return Schema(schema.unflatten(specs))

    def await_format(
        self, deadline: Deadline, while_waiting: Callable[[], None] = lambda: None
    ) -> Format:
        """Returns the format, once a first insert has fixed it."""
        began = time.monotonic()
        while self.format is None:
            while_waiting()
            self.core.check_server()
            self.core.refuse_if_finished()
            if deadline.passed():
                raise DeadlineExceededError(
                    f"timed out waiting for the first insert into table {self.config.name!r}: "
                    f"{self.core.missing_for_sample(1)}"
                )
            if deadline.timeout is None:
                self.core.warn_if_alone(time.monotonic() - began)
            time.sleep(_SIGNATURE_POLL)
        return self.format
