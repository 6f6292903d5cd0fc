"""The state of a sharded table."""

from __future__ import annotations

import collections
import dataclasses
from dataclasses import dataclass
from typing import Any

from shmreplay.engine.config import TableConfig
from shmreplay.handle.info import TableInfo, make_info
from shmreplay.integrations.ray.links import Links


@dataclass(frozen=True)
class ShardInfo:
    """Of a lost shard, `table` is None, `fault` says why, and the rest is as last heard."""

    number: int
    node_id: str
    server: str
    """Its server's name, for `shmreplay.attach` and the command line on its node."""
    table: TableInfo | None
    fault: str | None
    restarted: bool
    restored_from: str | None


@dataclass(frozen=True)
class ClusterInfo(TableInfo):
    """The counts and `max_size` are sums over the shards that answered."""

    shards: tuple[ShardInfo, ...] = ()

    @property
    def lost(self) -> tuple[int, ...]:
        """The numbers of the shards that did not."""
        return tuple(shard.number for shard in self.shards if shard.table is None)


def cluster_info(links: Links, config: TableConfig, signature: Any) -> ClusterInfo:
    totals: collections.Counter[str] = collections.Counter()
    shards = []
    for call in links.ask_all("counters"):
        link, table = call.link, None
        if answer := call.value():
            totals.update(answer[0])
            table = make_info(config, signature, *answer)
        shards.append(
            ShardInfo(
                link.number,
                link.node,
                link.server,
                table,
                None if table else link.fault,
                link.restarted,
                link.restored_from,
            )
        )
    tables = [shard.table for shard in shards if shard.table]
    whole = dataclasses.replace(config, max_size=config.max_size * len(tables))
    finished = bool(tables) and all(table.finished for table in tables)
    return ClusterInfo(**vars(make_info(whole, signature, totals, finished)), shards=tuple(shards))
