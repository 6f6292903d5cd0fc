"""Tables that are sharded over the nodes of a Ray cluster. Needs the extra `shmreplay[ray]`."""

from shmreplay.integrations.extras import require

require("ray")

from shmreplay.integrations.ray.cluster_handle import ClusterHandle  # noqa: E402
from shmreplay.integrations.ray.cluster_info import ClusterInfo, ShardInfo  # noqa: E402
from shmreplay.integrations.ray.sharded_server import ShardedServer, attach  # noqa: E402

__all__ = ["ClusterHandle", "ClusterInfo", "ShardInfo", "ShardedServer", "attach"]
