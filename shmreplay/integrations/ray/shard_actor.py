"""The Ray actor that owns one shard."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import os
import pickle
import time
import warnings
from typing import Any, NamedTuple

import cloudpickle
import ray

from shmreplay.common.arguments import Deadline
from shmreplay.common.log import logger
from shmreplay.coordinator import registry
from shmreplay.engine.config import TableConfig
from shmreplay.integrations.ray.ledger import Reporter
from shmreplay.integrations.ray.saving import shard_checkpointer
from shmreplay.integrations.ray.shard_table import KEYS_PER_SHARD, ShardTable
from shmreplay.integrations.ray_janitor import Charge, start_janitor
from shmreplay.server import Server
from shmreplay.table import Table

ACTOR_PREFIX = "shmreplay/"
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

    def actor_name(self, shard: int) -> str:
        return f"{ACTOR_PREFIX}{self.name}/{shard}"

    def ledger_name(self) -> str:
        return f"{ACTOR_PREFIX}{self.name}/ledger-{self.token}"


class Origin(NamedTuple):
    """What an actor says of itself with each answer."""

    node: str
    restarted: bool = False
    restored_from: str | None = None
    loss: str | None = None
    """Says when and how its server started again, if that was not from memory."""
    is_down: bool = False
    """Whether its server could not start, or was stopped."""
    replacements: int = 0
    """The table's count of resets and loads as the server started."""


class ShardActor:
    """Owns one shard's server. It takes one call at a time, so each caller's keep their order."""

    def __init__(
        self,
        plan: Plan,
        number: int,
        tables: list[Table],
        checkpointer: Any,
        started_at: float,
    ) -> None:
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
        actor = (os.getpid(), plan.actor_name(number), plan.token, self._node)
        charge = Charge(*actor, context.gcs_address, context.namespace)
        self._life_line = start_janitor(self._name, charge)
        # Not an argument: Ray logs an error for a handle among those of an actor that can restart.
        ledger = ray.get_actor(plan.ledger_name())
        self._reporter = Reporter(ledger, number, started_at, recall=self._restarted)
        self._origin = Origin(self._node)
        self._server: Server | None = None
        self._tables: dict[str, ShardTable] = {}
        self._failure: Exception | None = None
        self._next_start = Deadline(0)
        self._stopping: concurrent.futures.Future[None] | None = None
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
            self._server = self._start_server()
            self._failure = None
        except Exception as error:
            if self._restarted and str(error) != str(self._failure):
                logger().error("%s could not start again: %s", self._describe(), error)
            self._failure, self._next_start = error, Deadline(_TIME_BETWEEN_STARTS)
            self._origin = Origin(self._node, self._restarted, is_down=True)

    def _start_server(self) -> Server:
        checkpointer = self._checkpointer and shard_checkpointer(
            self._checkpointer, self._number, len(self._plan.homes)
        )
        folder = checkpointer.path if checkpointer else None
        server = Server(self._definitions, None, checkpointer, name=self._name, resume=True)
        source, loss = server.restored_from, None
        if self._restarted and source != "memory":
            try:
                self._reporter.restore(server._attachments, folder, source)
            except BaseException:
                self._free(server)
                raise
            loss = f"{self._describe()} started again at {time.strftime('%X')}"
            if source:
                loss += f" from {source!r}, and has lost any items that came after that checkpoint"
            else:
                loss += " and has lost its items, since it had no checkpoint"
            logger().warning("%s", loss)
        self._origin = Origin(self._node, self._restarted, source, loss)
        self._tables = {name: ShardTable(table) for name, table in server._attachments.items()}
        self._reporter.follow(server._attachments, folder)
        return server

    def _describe(self) -> str:
        return f"shard {self._number} of server {self._plan.name!r}"

    def restored_from(self) -> str | None:
        return self._origin.restored_from

    def identity(self) -> tuple[str, str]:
        return self._plan.token, self._node

    def plan(self) -> Plan:
        return self._plan

    def failure(self) -> Exception | None:
        return self._failure

    def call(self, request: bytes, parts: int) -> bytes | list[bytes]:
        """Serves a pickled request. Ray passes bytes faster than it serializes objects."""
        table, changes, operation, arguments = pickle.loads(request)
        self._keep_running()
        origin = self._origin
        if self._server is None:
            answer: tuple[Any, ...] = (f"its server is not running: {self._failure}", None)
        else:
            answer = self._tables[table].serve(changes, operation, arguments)
            origin = origin._replace(replacements=self._tables[table].first_replacements)
            was_reset = operation == "reset" and answer[1] is True
            self._reporter.report(was_reset=table if was_reset else None)
            if operation in ("finish", "reset"):
                self._reporter.await_receipt(min(self._plan.patience / 4, 10))
        reply: bytes = cloudpickle.dumps((tuple(origin), *answer))
        if parts == 1:
            return reply
        step = len(reply) // parts + 1
        return [reply[part * step : (part + 1) * step] for part in range(parts)]

    def stop(self) -> bool:
        """Returns whether all is freed. It answers in time either way, so ask until it is."""
        if self._stopping is None:
            server, self._server = self._server, None
            self._next_start = Deadline(None)
            self._failure = RuntimeError("it was stopped")
            self._origin = self._origin._replace(is_down=True)
            self._stopping = concurrent.futures.ThreadPoolExecutor(1).submit(self._free, server)
        if concurrent.futures.wait([self._stopping], min(self._plan.patience / 4, 10)).not_done:
            return False
        self._stopping.result()
        return True

    def _free(self, server: Server | None) -> None:
        try:
            if server:
                server.stop()
        except OSError as error:  # No later server could resume them, so they do not stay.
            raise type(error)(str(error).partition(". Its tables stay")[0]) from None
        finally:
            registry.remove_if_dead(registry.server_id(self._name), resumable_too=True)
