"""The facts about servers and tables, in the form that `--json` prints.

Nothing here takes a table's lock or enrols this process as its client.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import sys
from collections.abc import Mapping
from typing import Any

import psutil

from shmreplay.cli.targets import ready_servers
from shmreplay.cli.text import counted, plain
from shmreplay.coordinator import finding
from shmreplay.coordinator.registry import Record
from shmreplay.data.attachment import Attachment
from shmreplay.data.fields import dotted
from shmreplay.data.leaf_roles import codecs_by_field
from shmreplay.data.schema import Schema
from shmreplay.data.spec import dtype_name
from shmreplay.engine.config import LimiterConfig, TableConfig
from shmreplay.engine.items_config import ItemsConfig
from shmreplay.engine.selector_config import SelectorConfig
from shmreplay.errors import ServerStoppedError
from shmreplay.handle.info import compression_ratio
from shmreplay.items import Items

Facts = dict[str, Any]

COUNTERS = ("inserted", "sampled", "consumed", "evicted", "deleted")
OPTIONAL_COUNTERS = ("expired", "abandoned", "short_episodes")
"""Those that only some tables move, and that a checkpoint may lack."""
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def open_tables(
    servers: list[Record] | None = None, refusals: list[str] | None = None
) -> list[tuple[Record, Attachment]]:
    """Opens the tables of these servers, or of all. Says in `refusals` why any is out of reach."""
    tables = []
    for server in ready_servers() if servers is None else servers:
        try:
            tables += [(server, finding.open_table(server, name)) for name in server.table_names()]
        except ServerStoppedError:
            continue
        except (RuntimeError, ValueError, PermissionError) as error:
            if refusals is not None:
                refusals.append(f"server {server.name!r} is out of reach: {error}")
    return tables


def of_server(server: Record) -> Facts:
    live = server.is_live()
    return {
        "name": server.name,
        "state": server.state if live else "dead",
        "resumable": not live and server.can_resume(),
        "pid": server.pid,
        "owner_pid": server.owner_pid,
        "local": server.is_local(),
        "port": server.port,
        "started_at": server.started_at,
        "bytes": server.allocated_bytes(),
    }


def of_contents(config: TableConfig, counters: Mapping[str, int], finished: bool) -> Facts:
    """Gives the facts that a live table and a saved one both have."""
    return {
        "table": config.name,
        "size": counters["size"],
        "max_size": config.max_size,
        "finished": finished,
        **{name: counters[name] for name in COUNTERS},
        **{name: counters.get(name, 0) for name in OPTIONAL_COUNTERS},
        "min_version": counters.get("min_version"),
    }


def of_table(server: Record, attachment: Attachment) -> Facts:
    """Gives the facts that change as a table is used, and are cheap to read."""
    core = attachment.core
    usage, counters = core.usage(), core.counters()
    open_to_inserts = not core.finished() and core.can_insert(1)
    can_sample = core.can_sample(1)
    holder = core.lock_holder()
    return {
        "server": server.name,
        **of_contents(attachment.config, counters, core.finished()),
        "bytes": usage["index_bytes"] + usage["rows_bytes"] + usage["arena_bytes"],
        "compression_ratio": compression_ratio(usage) if attachment.config.compress else None,
        "claimed": counters["claimed"],
        "claim_holders": _claim_holders(attachment) if counters["claimed"] else [],
        "can_insert": open_to_inserts,
        "can_sample": can_sample,
        "missing_for_sample": None if can_sample else core.missing_for_sample(1),
        # One that needs nothing more is still in line until it, or an older one, has woken.
        "waiting": [
            {
                "pid": pid,
                "call": call,
                "count": count,
                "missing": missing if "needed" in missing else None,
            }
            for pid, call, count, missing in core.waiters()
        ],
        "stopped_lock_holder": holder if holder and of_process(holder)["stopped"] else None,
    }


def _claim_holders(attachment: Attachment) -> list[Facts]:
    counts: collections.Counter[int] = collections.Counter()
    for pid, _, pins in attachment.core.clients():  # several clients may have one process id
        counts[pid] += pins.get("claiming", 0)
    holders = [of_process(pid) for pid, count in counts.items() if count]
    return [
        holder | {"name": _short_name(holder["command"]), "claimed": counts[holder["pid"]]}
        for holder in holders
    ]


def _short_name(command: list[str] | None) -> str:
    """Names a process by its script or module. Its arguments may be long, or secret."""
    if not command:
        return "unknown"
    program = os.path.basename(command[0])
    words = iter(command[1:] if program.startswith("python") else [])
    for word in words:
        if word in ("-c", "-"):
            break
        if word in ("-W", "-X"):
            next(words, None)  # the option's value
        elif not word.startswith("-"):
            return os.path.basename(word)
    return program


def of_definition(config: TableConfig, schema: Schema | None) -> Facts:
    leaves = schema and [
        {"name": dotted(path), "shape": list(spec.shape), "dtype": dtype_name(spec.dtype)}
        for path, spec in zip(schema.paths, schema.specs, strict=True)
    ]
    return {
        "sampler": _of_selector(config.sampler),
        "remover": _of_selector(config.remover),
        "rate_limiter": of_limiter(config.limiter),
        "max_times_sampled": config.max_times_sampled,
        "items": config.items and _of_items(config.items),
        "signature": leaves or config.signature,
        **of_leaf_options(config),
    }


def of_leaf_options(config: TableConfig) -> Facts:
    compress = config.compress
    if isinstance(compress, dict):
        compress = {
            f: c if isinstance(c, bool) else {"type": "jpeg"} | c for f, c in compress.items()
        }
    return {"compress": compress, "mutable": config.mutable or [], "version": config.version}


def compressed_fields(table: Facts) -> list[str]:
    """Lists the fields that `compress` names, and says which have another codec than zstd."""
    names = []
    for field, codec in codecs_by_field(table["compress"]).items():
        how = f"JPEG {codec['quality']}" if isinstance(codec, dict) else "raw"
        names.append(field if codec is True else f"{field} ({how})".strip())
    return names


def of_limiter(limiter: LimiterConfig) -> Facts:
    return {
        "samples_per_insert": limiter.samples_per_insert,
        "min_size_to_sample": limiter.min_size_to_sample,
        "min_diff": None if limiter.min_diff == -sys.float_info.max else limiter.min_diff,
        "max_diff": None if limiter.max_diff == sys.float_info.max else limiter.max_diff,
    }


def of_memory(attachment: Attachment) -> Facts:
    usage = attachment.core.usage()
    return {
        "index_bytes": usage["index_bytes"],
        "rows_bytes": usage["rows_bytes"],
        "arena_bytes": usage["arena_bytes"],
        "bytes_per_row": usage["row_bytes"],
        "max_bytes": usage["max_bytes"],
        "directory": attachment.config.directory,
    }


def of_clients(server: Record, attachment: Attachment) -> list[Facts]:
    coordinator = server.pid if server.is_local() else -server.pid
    return [
        of_process(pid) | {"pins": pins}
        for pid, lives, pins in attachment.core.clients()
        if lives and pid != coordinator
    ]


def of_process(pid: int) -> Facts:
    """Describes a process. Its command is None if it has just ended, or cannot be seen."""
    if pid > 0:  # the core negates the id of a process in another PID namespace
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            stopped = process.status() in _STOPPED
            return {"pid": pid, "command": process.cmdline(), "stopped": stopped}
    return {"pid": pid, "command": None, "stopped": False}


def _of_selector(selector: SelectorConfig) -> Facts:
    return {"type": selector.kind} | selector.arguments


def _of_items(items: ItemsConfig) -> Facts:
    declared: Any = Items._from_config(items)
    return {"type": items.kind} | dataclasses.asdict(declared)


def hindrances(table: Facts) -> list[str]:
    """Says who is blocked and why, the gravest first, and then who would be."""
    found = []
    holder = table["stopped_lock_holder"]
    if holder:
        found.append(f"stopped process {holder} holds the lock: `kill -CONT {holder}` resumes it")
    waiting = {
        call: [waiter for waiter in table["waiting"] if waiter["call"] == call]
        for call in ("sample", "insert")
    }
    for call, role in (("sample", "learner"), ("insert", "actor")):
        waiters = waiting[call]
        if waiters:
            who = counted(len(waiters), f"{role} waits", f"{role}s wait")
            oldest_blocked = next((waiter for waiter in waiters if waiter["missing"]), waiters[0])
            found.append(f"{who}: {reason_of(oldest_blocked)}")
    is_held_up = table["waiting"] or not (table["can_sample"] and table["can_insert"])
    if table["claimed"] and is_held_up:
        found.append(describe_claims(table))
    if table["finished"]:
        return [*found, "finished"]
    if not table["can_sample"] and not waiting["sample"]:
        found.append(f"cannot sample yet: {table['missing_for_sample']}")
    if not table["can_insert"] and not waiting["insert"]:
        found.append("cannot insert until more is sampled")
    return found


def describe_claims(table: Facts) -> str:
    holders = ", ".join(
        f"{holder['claimed']:,} by {plain(holder['name'])} "
        f"(process {holder['pid']}{', stopped' * holder['stopped']})"
        for holder in table["claim_holders"]
    )
    return f"{counted(table['claimed'], 'item')} claimed" + f": {holders}" * bool(holders)


def additions(table: Facts) -> dict[str, str]:
    """Describes, by title, each feature that is in use, and the episodes that made no item.

    `table` has the leaf options too. That of a checkpoint has no ratio and no claims.
    """
    lines = {}
    if table["compress"]:
        fields = (
            "large leaves" if table["compress"] is True else ", ".join(compressed_fields(table))
        )
        ratio = table.get("compression_ratio")
        lines["Compressed"] = f"{ratio:,.1f} to 1: {fields}" if ratio else fields
    if table["mutable"]:
        lines["Mutable"] = ", ".join(table["mutable"])
    if table["version"] is not None:
        floor = table["min_version"]
        least = "no floor" if floor is None else f"from {floor} on"
        lines["Version"] = f"{table['version']}, {least}; {table['expired']:,} expired"
    if table["short_episodes"]:
        episodes = counted(table["short_episodes"], "episode")
        lines["Too short"] = f"{episodes} shorter than a window made no item; pad=True keeps those"
    if table.get("claimed") or table["abandoned"]:
        held = f"{describe_claims(table)}; " if table.get("claimed") else ""
        lines["Claims"] = f"{held}{table['abandoned']:,} abandoned"
    return lines


def reason_of(waiter: Facts) -> str:
    return str(waiter["missing"] or "admitted, about to wake")


def percent_full(table: Facts) -> int:
    return int(100 * table["size"] // table["max_size"])


def colour_of(table: Facts) -> str:
    if table["stopped_lock_holder"]:
        return "red"
    return "yellow" if table["waiting"] else "dim"
