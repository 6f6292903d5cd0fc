"""The Ray actor that owns one shard."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import warnings
from typing import Any, NamedTuple

import cloudpickle
import ray

from shmreplay.common.arguments import Deadline
from shmreplay.coordinator import registry
from shmreplay.engine.config import TableConfig
from shmreplay.integrations.ray.saving import shard_checkpointer
from shmreplay.integrations.ray.shard_table import KEYS_PER_SHARD, ShardTable
from shmreplay.server import Server
from shmreplay.table import Table

_TIME_BETWEEN_STARTS = 1.0


class Plan(NamedTuple):
    """What stays the same for as long as a sharded server runs."""

    name: str
    token: str
    """Tells its shards from others of that name, whose nodes may be on the same machine."""
    homes: list[str]
    """The id of the node that each shard started on."""
    tables: dict[str, TableConfig]
    patience: float
    """How many seconds a shard may take to answer before it counts as lost."""

    def server_name(self, shard: int) -> str:
        return f"{self.name}.{self.token}.shard-{shard}"


class ShardActor:
    """Owns one shard's server. It has one thread, so each caller's calls keep their order."""

    def __init__(self, plan: Plan, number: int, tables: list[Table], checkpointer: Any) -> None:
        for table in tables:
            table._config = dataclasses.replace(
                table._config, key_floor=number * KEYS_PER_SHARD, key_span=KEYS_PER_SHARD
            )
        self._plan, self._name = plan, plan.server_name(number)
        self._number = number
        self._definitions, self._checkpointer = tables, checkpointer
        context = ray.get_runtime_context()
        self._node = context.get_node_id()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Ray warns of its own code behind this property
            self._restarted = bool(context.was_current_actor_reconstructed)
        self._server: Server | None = None
        self._tables: dict[str, ShardTable] = {}
        self._failure: Exception | None = None
        self._next_start = Deadline(0)
        self._keep_running()

    def _keep_running(self) -> None:
        """Starts the server if it has ended, since Ray restarts only this process."""
        if self._server and not self._server._coordinator.runs():
            ended, self._server = self._server, None
            self._restarted = True
            # An error is that of its last checkpoint, and no reason not to start again.
            with contextlib.suppress(Exception):
                ended.stop()
        if self._server or not self._next_start.passed():
            return
        try:
            checkpointer = self._checkpointer and shard_checkpointer(
                self._checkpointer, self._number, len(self._plan.homes)
            )
            self._server = Server(
                self._definitions, None, checkpointer, name=self._name, resume=True
            )
        except Exception as error:
            self._failure, self._next_start = error, Deadline(_TIME_BETWEEN_STARTS)
        else:
            self._failure = None
            attachments = self._server._attachments
            self._tables = {name: ShardTable(table) for name, table in attachments.items()}

    def plan(self) -> Plan:
        return self._plan

    def failure(self) -> Exception | None:
        return self._failure

    def call(self, request: bytes, parts: int) -> bytes | list[bytes]:
        """Serves a pickled request. Ray passes bytes faster than it serializes objects."""
        table, *work = pickle.loads(request)
        self._keep_running()
        if self._server is None:
            answer: tuple[Any, ...] = (f"its server is not running: {self._failure}", None)
        else:
            answer = self._tables[table].serve(*work)
        origin = (self._node, self._restarted, self._server and self._server.restored_from)
        reply: bytes = cloudpickle.dumps((origin, *answer))
        if parts == 1:
            return reply
        step = len(reply) // parts + 1
        return [reply[part * step : (part + 1) * step] for part in range(parts)]

    def stop(self) -> None:
        server, self._server = self._server, None
        self._next_start = Deadline(None)
        self._failure = RuntimeError("it was stopped")
        try:
            if server:
                server.stop()
        finally:
            registry.remove_if_dead(registry.server_id(self._name), resumable_too=True)
