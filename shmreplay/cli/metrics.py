"""`shmreplay metrics`: Prometheus's text format, version 0.0.4."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator

from shmreplay.cli import status, targets, text
from shmreplay.cli.status import Facts

# The name, the table's fact that it reports, and its help. Those that end in _total are counters.
# A table whose fact is None has no such series.
_METRICS = (
    ("items", "size", "Items in the table."),
    ("max_items", "max_size", "The table's max_size."),
    ("inserted_total", "inserted", "Items inserted."),
    ("sampled_total", "sampled", "Samples drawn."),
    ("consumed_total", "consumed", "Items removed on reaching max_times_sampled."),
    ("evicted_total", "evicted", "Items removed to make room."),
    ("deleted_total", "deleted", "Items deleted by key."),
    ("expired_total", "expired", "Items removed, or never stored, for being below min_version."),
    ("min_version", "min_version", "The floor that expire() has set."),
    ("claimed_items", "claimed", "Items that are claimed now."),
    ("abandoned_total", "abandoned", "Claimed items that were put back."),
    ("compression_ratio", "compression_ratio", "Compressed leaves' size over what they take."),
    ("memory_bytes", "bytes", "Bytes allocated to the table."),
    ("processes", "processes", "Processes that use the table."),
    ("waiting_inserts", "waiting_inserts", "Inserts that wait for the rate limiter."),
    ("waiting_samples", "waiting_samples", "Samples that wait for the rate limiter."),
    ("can_insert", "can_insert", "1 if an insert would go ahead now."),
    ("can_sample", "can_sample", "1 if a sample would go ahead now."),
    ("finished", "finished", "1 after finish()."),
    ("lock_holder_stopped", "lock_holder_stopped", "1 while a stopped process holds the lock."),
)
# A name's own backslash, where it could be read as the start of a spelled-out character.
_AMBIGUOUS_BACKSLASH = re.compile(r"\\(?=[tr]|x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


def run(target: str | None, as_json: bool) -> None:
    refusals: list[str] = []
    opened = (
        status.open_tables(refusals=refusals) if target is None else [targets.live_table(target)]
    )
    for refusal in refusals:
        text.complain(refusal)
    tables = []
    for server, attachment in opened:
        facts = status.of_table(server, attachment)
        calls = [waiter["call"] for waiter in facts["waiting"]]
        facts["waiting_inserts"] = calls.count("insert")
        facts["waiting_samples"] = calls.count("sample")
        facts["processes"] = len(status.of_clients(server, attachment))
        facts["lock_holder_stopped"] = facts["stopped_lock_holder"] is not None
        values = {
            f"shmreplay_{name}": int(facts[fact]) if isinstance(facts[fact], bool) else facts[fact]
            for name, fact, _ in _METRICS
            if facts[fact] is not None
        }
        tables.append(
            {"server": server.name, "table": facts["table"], "metrics": values}
            | status.of_leaf_options(attachment.config)
            | {"claim_holders": facts["claim_holders"]}
        )
    if as_json:
        text.print_json({"tables": tables})
    else:
        # The format is UTF-8, whatever the locale.
        sys.stdout.buffer.write("".join(f"{line}\n" for line in _lines(tables)).encode())


def _lines(tables: list[Facts]) -> Iterator[str]:
    for short_name, _, meaning in _METRICS:
        name = f"shmreplay_{short_name}"
        yield from _heading(name, meaning)
        for table in tables:
            if name in table["metrics"]:
                yield _series(name, table, table["metrics"][name])

    name = "shmreplay_process_claimed_items"
    yield from _heading(name, "Items that a process has claimed.")
    for table in tables:
        for holder in table["claim_holders"]:
            yield _series(
                name, table, holder["claimed"], pid=str(holder["pid"]), process=holder["name"]
            )

    name = "shmreplay_fields_info"
    yield from _heading(name, "1, with the table's compress, mutable and version as labels.")
    for table in tables:
        compress = (
            "true" if table["compress"] is True else ",".join(status.compressed_fields(table))
        )
        mutable, version = ",".join(table["mutable"]), table["version"]
        if compress or mutable or version is not None:
            yield _series(name, table, 1, compress=compress, mutable=mutable, version=version or "")


def _heading(name: str, meaning: str) -> Iterator[str]:
    yield f"# HELP {name} {meaning}"
    yield f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}"


def _series(name: str, table: Facts, value: float, **more_labels: str) -> str:
    labels = {"server": table["server"], "table": table["table"]} | more_labels
    pairs = ",".join(f'{label}="{_escaped(words)}"' for label, words in labels.items())
    return f"{name}{{{pairs}}} {value}"


def _escaped(name: str) -> str:
    """Returns a label's value that no other name has.

    The format has an escape for a line feed alone, so other control characters are spelled out.
    """
    name = _AMBIGUOUS_BACKSLASH.sub(r"\\x5c", name)
    lines = (text.plain(line) for line in name.split("\n"))
    return "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in lines)
