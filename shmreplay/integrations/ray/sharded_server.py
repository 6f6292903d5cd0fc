"""Starting a shard on each node, and finding the shards by name."""

from __future__ import annotations

import atexit
import contextlib
import os
import secrets
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shmreplay.checkpointers import DefaultCheckpointer
from shmreplay.common.arguments import Deadline, real_number
from shmreplay.common.log import logger
from shmreplay.common.sealed import Sealed
from shmreplay.errors import DeadlineExceededError, ServerStoppedError, TableNotFoundError
from shmreplay.integrations.ray import saving
from shmreplay.integrations.ray.checks import check_shardable
from shmreplay.integrations.ray.cluster_handle import ClusterHandle
from shmreplay.integrations.ray.ledger import Ledger
from shmreplay.integrations.ray.links import Links, Pauses, require_cluster, this_node
from shmreplay.integrations.ray.remote_writer import busy_writers, flush_writers
from shmreplay.integrations.ray.shard_actor import ACTOR_PREFIX, Plan, ShardActor
from shmreplay.integrations.ray.shard_table import MOST_SHARDS
from shmreplay.server import _checked_tables
from shmreplay.table import Table, checked_name

_DEFAULT_NAME = "default"
_LONGEST_NAME = 256
_LEAST_WAIT_FOR_PLAN = 2.0
_MOST_PATIENCE = 1e9

_ACTOR_OPTIONS: dict[str, Any] = {
    "max_restarts": -1,
    "enable_task_events": False,
    # No CPU, so that a busy node still gets its shard. But it must take something, as Ray ignores
    # the soft affinity of an actor that needs no resource.
    "num_cpus": 0,
    "memory": 1 << 20,
}
_Actor: Any = ray.remote(**_ACTOR_OPTIONS)(ShardActor)
_Ledger: Any = ray.remote(**_ACTOR_OPTIONS, max_task_retries=-1)(Ledger)


class ShardedServer(Sealed):
    """Starts a Ray actor on each node, which owns an ordinary `Server` with all the tables.

    The shards end on `stop()`, or with this process. Call `ray.init()` first.

    Args:
        tables: The tables. `max_size` and the rate limiter apply to each shard.
        checkpointer: A `DefaultCheckpointer`, in whose folder each shard keeps its checkpoints.
        name: `attach("NAME/TABLE")` finds a table within the Ray namespace.
        nodes: The "NodeID"s of `ray.nodes()` that get a shard. By default, every live node.
        patience: The seconds that a shard may take to answer, before it counts as lost until it
            does.
        timeout: The seconds that the shards may take to start.

    Raises:
        ValueError: A table has no right meaning across shards, or the name is taken.
        DeadlineExceededError: A shard did not start in time.

    Example:
        >>> import ray
        >>> from shmreplay import Table, checkpointers
        >>> from shmreplay.integrations.ray import ShardedServer
        >>> server = ShardedServer(
        ...     [Table.queue("unrolls", 100)],
        ...     checkpointer=checkpointers.DefaultCheckpointer("run-1"),
        ...     name="impala",
        ...     nodes=[ray.get_runtime_context().get_node_id()],
        ...     patience=30,
        ... )
        >>> key = server.attach("unrolls").insert([1, 2, 3])
        >>> server.checkpoint()
        '/.../run-1'
        >>> server.stop()
    """

    def __init__(
        self,
        tables: Sequence[Table],
        *,
        checkpointer: DefaultCheckpointer | None = None,
        name: str = _DEFAULT_NAME,
        nodes: Sequence[str] | None = None,
        patience: float = 2.0,
        timeout: float | None = None,
    ) -> None:
        tables = _checked_tables(tables)
        for table in tables:
            check_shardable(table._config)
        if "/" in checked_name("a server", name) or len(name) > _LONGEST_NAME:
            raise ValueError(
                f"the name of a sharded server has at most {_LONGEST_NAME} characters and no '/', "
                f"unlike {name!r}"
            )
        if not isinstance(checkpointer, DefaultCheckpointer | None):
            raise TypeError(f"checkpointer must be a DefaultCheckpointer, not {checkpointer!r}")
        patience = min(real_number("patience", patience), _MOST_PATIENCE)
        if patience <= 0:
            raise ValueError(f"patience must be above 0 seconds, not {patience:g}")
        deadline = Deadline(timeout)
        require_cluster()
        if name in _shard_actors():
            raise ValueError(f"a sharded server named {name!r} is running; choose another name=")
        configs = {table.name: table._config for table in tables}
        self._plan = Plan(name, secrets.token_hex(4), _checked_nodes(nodes), configs, patience)
        self._checkpointer = checkpointer
        self._owner_pid = os.getpid()
        self._actors: list[Any] = []
        beside_owner = NodeAffinitySchedulingStrategy(this_node(), soft=True)
        ledger = _Ledger.options(name=self._plan.ledger_name(), scheduling_strategy=beside_owner)
        self._ledger = ledger.remote()
        shared = (tables, checkpointer, time.time())
        atexit.register(self.stop)
        try:
            for number, node in enumerate(self._plan.homes):
                # Soft, so that the shard of a dead node starts again on another.
                placed = _Actor.options(
                    name=self._plan.actor_name(number),
                    scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True),
                )
                self._actors.append(placed.remote(self._plan, number, *shared))
            self._await_start(deadline)
        except BaseException:
            self.stop()
            raise

    def _await_start(self, deadline: Deadline) -> None:
        empty = []
        for number, actor in enumerate(self._actors):
            try:
                asked = [actor.failure.remote(), actor.restored_from.remote()]
                failure, source = ray.get(asked, timeout=deadline.left())
            except TimeoutError:
                raise DeadlineExceededError(
                    f"shard {number} did not start within {deadline.timeout:g} s"
                ) from None
            except RayError as error:
                raise ServerStoppedError(
                    f"shard {number} could not start; every node needs the same shmreplay: {error}"
                ) from None
            if failure:
                raise failure
            if source is None:
                empty.append(number)
        if 0 < len(empty) < len(self._actors):
            logger().warning(
                "shards %s of server %r found no checkpoint and start empty, unlike the others; "
                "the checkpointer's folder should be on a file system that all the nodes share",
                *(empty, self.name),
            )
        ray.wait([self._ledger.recall.remote(0)], timeout=deadline.left())

    @property
    def name(self) -> str:
        """The name that `attach` finds the server by."""
        return self._plan.name

    def _running(self) -> list[Any]:
        if not self._actors:
            raise ServerStoppedError(f"sharded server {self.name!r} has stopped")
        return self._actors

    def attach(self, table: str, *, seed: int | None = None) -> ClusterHandle:
        """Returns a `ClusterHandle` of one of the server's tables.

        Args:
            table: The table's name.
            seed: Makes the handle's draws repeatable.

        Raises:
            TableNotFoundError: The server has no such table.
        """
        return ClusterHandle(self._plan, table, self._running(), seed)

    def checkpoint(self) -> str:
        """Has every shard save its tables now, and returns the checkpointer's folder.

        Raises:
            ValueError: The server has no checkpointer.
            ServerStoppedError: A shard is lost.
        """
        if self._checkpointer is None:
            raise ValueError("this server has no checkpointer=; give it one, or use handle.save")
        links = Links(self._plan, next(iter(self._plan.tables)), self._running())
        flush_writers(self._plan.token, None, self._plan.patience)
        links.require_all("ping", outcome="nothing was saved")
        saving.on_each(links, saving.checkpoint)
        return self._checkpointer.path

    def stop(self) -> None:
        """Ends the shards, and waits until those that answer have freed everything.

        It can be repeated. It raises the error of a last checkpoint that failed.
        """
        if os.getpid() != self._owner_pid:
            return
        actors, self._actors = self._actors, []
        atexit.unregister(self.stop)
        if not actors or not ray.is_initialized():
            return
        try:
            for writer in busy_writers(self._plan.token):  # for the last checkpoint
                writer.offer()
            errors = self._stop_shards(actors)
        finally:
            for actor in (*actors, self._ledger):  # A silent one's janitor frees its tables.
                ray.kill(actor)
        pauses = Pauses(self._plan.patience)
        while self.name in _shard_actors():  # so that the name can be reused
            if not pauses.sleep():
                break
        if errors:
            raise errors[0]

    def _stop_shards(self, actors: list[Any]) -> list[BaseException]:
        """Waits for each shard for as long as it answers, since a last checkpoint can take long."""
        errors = []
        while actors:
            asked = {actor.stop.remote(): actor for actor in actors}
            answers, _ = ray.wait(list(asked), num_returns=len(asked), timeout=self._plan.patience)
            actors = []
            for answer in answers:
                try:
                    if not ray.get(answer):
                        actors.append(asked[answer])
                except RayTaskError as error:
                    errors.append(error.cause)
                except RayError:
                    pass  # It has died.
        return errors

    def __enter__(self) -> ShardedServer:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __reduce__(self) -> Any:
        raise TypeError("a server stays in the process that made it; pass server.attach(table)")

    def __repr__(self) -> str:
        tables, shards = list(self._plan.tables), len(self._plan.homes)
        return f"ShardedServer({tables}, name={self.name!r}, shards={shards})"


def _checked_nodes(nodes: Sequence[str] | None) -> list[str]:
    # By address, so that a later run gives each machine the shard whose checkpoint it has.
    known = ray.nodes()  # type: ignore[no-untyped-call]
    known.sort(key=lambda node: (node["NodeManagerAddress"], node["NodeID"]))
    live = [node["NodeID"] for node in known if node["Alive"]]
    if isinstance(nodes, str):
        raise TypeError("nodes is a list of node ids; pass [node]")
    nodes = live if nodes is None else list(nodes)
    if not 0 < len(nodes) <= MOST_SHARDS:
        raise ValueError(f"a table has from 1 to {MOST_SHARDS:,} shards, not {len(nodes):,}")
    for node in nodes:
        if node not in live:
            raise ValueError(f'{node!r} is not the "NodeID" of a live node in ray.nodes()')
    return nodes


def _shard_actors() -> dict[str, dict[int, str]]:
    """Lists the names of the actors in this Ray namespace, by server and shard."""
    servers: dict[str, dict[int, str]] = {}
    for name in ray.util.list_named_actors():
        server, _, number = name.removeprefix(ACTOR_PREFIX).partition("/")
        if name.startswith(ACTOR_PREFIX) and number.isdecimal():
            servers.setdefault(server, {})[int(number)] = name
    return servers


def attach(table: str, *, timeout: float | None = 10.0, seed: int | None = None) -> ClusterHandle:
    """Finds a sharded table in this process's Ray namespace.

    Args:
        table: "SERVER/TABLE", or the "TABLE" of the server that was given no name.
        timeout: The seconds to wait for it to appear. None waits for ever.
        seed: Makes the handle's draws repeatable.

    Returns:
        A `ClusterHandle`.

    Raises:
        TableNotFoundError: It did not appear. The message lists the servers that there are.

    Example:
        >>> from shmreplay.integrations.ray import attach
        >>> attach("replay")
        ClusterHandle('default/replay', shards=2)
    """
    if not isinstance(table, str):
        raise TypeError(f"a table is found by its name, not by a {type(table).__name__}")
    require_cluster()
    server, name = table.split("/", 1) if "/" in table else (_DEFAULT_NAME, table)
    pauses = Pauses(timeout)
    while True:
        actors = {}
        for number, actor_name in _shard_actors().get(server, {}).items():
            with contextlib.suppress(ValueError):  # it has just ended
                actors[number] = ray.get_actor(actor_name)
        plan = _ask_for_plan(list(actors.values()), pauses)
        # A shard that is not there may be about to start.
        if (plan and len(actors) == len(plan.homes)) or not pauses.sleep():
            break
    if plan is None:
        raise TableNotFoundError(
            f"found no table {table!r}, as no shard of a server {server!r} answers; the sharded "
            f"servers in Ray namespace {ray.get_runtime_context().namespace!r} are "
            f'{list(_shard_actors())}, and their tables are named "SERVER/TABLE"'
        )
    return ClusterHandle(plan, name, [actors.get(n) for n in range(len(plan.homes))], seed)


def _ask_for_plan(actors: list[Any], deadline: Deadline) -> Plan | None:
    """Returns the plan from whichever shard answers first, or None if none does."""
    asked = [actor.plan.remote() for actor in actors]
    while asked:
        left = deadline.left()
        seconds = None if left is None else max(left, _LEAST_WAIT_FOR_PLAN)
        ready, asked = ray.wait(asked, timeout=seconds)
        if not ready:
            break
        with contextlib.suppress(RayError):
            plan: Plan = ray.get(ready[0])
            return plan
    return None
