"""Tables whose coordinator is this process, for tests in which the server plays no part.

They are ready in a millisecond, where a server must start an interpreter. No name finds them, and
nothing reaps their dead clients. Their memory goes with the last handle.
"""

import dataclasses
import secrets

from shmreplay import TableHandle
from shmreplay.coordinator import registry
from shmreplay.data.attachment import Attachment
from shmreplay.data.schema import Schema
from shmreplay.engine.table_files import create_table, remove_table


def local_attachment(config, **key_range):
    """`key_floor` and `key_span`, if given, bound the first key but not the keys of a load."""
    stem = f"{registry.user_prefix()}local-{secrets.token_hex(6)}"
    try:
        create_table(dataclasses.replace(config, **key_range), stem, 0)
        attachment = Attachment(config, stem)
    finally:
        remove_table(config, stem)
    attachment.core.serve(30)
    if config.signature != "infer":
        attachment.fix_signature(config.signature and Schema.from_json(config.signature))
    return attachment


class LocalTables:
    """Stands in for a `Server` of these tables, as far as `attach` goes."""

    def __init__(self, *tables):
        self._attachments = {table.name: local_attachment(table._config) for table in tables}

    def attach(self, name, *, seed=None):
        return TableHandle("local", name, self._attachments[name], seed)
