import contextlib
import importlib.util
import runpy
import signal
import types

import pytest
from ray_support import retry_start
from support import ROOT


@pytest.fixture(scope="session")
def ray_example():
    """The example's names, Ray among them."""
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs shmreplay[ray]")
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "ray_cluster.py")))


@pytest.fixture(scope="module")
def cluster(ray_example):
    """Has Ray, the integration, this process's node `here`, and another node `there`."""
    from shmreplay.integrations import ray as integration

    ray, handler = ray_example.ray, signal.getsignal(signal.SIGTERM)
    # Ray takes a node for dead after this many refused checks, or as many silences of 10 s.
    checks = {"initial_delay_ms": 0, "period_ms": 500, "failure_threshold": 5}
    config = {f"health_check_{name}": value for name, value in checks.items()}
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, handler)
        cluster = retry_start(
            lambda: stack.enter_context(ray_example.local_cluster(_system_config=dict(config)))
        )
        cluster.ray, cluster.example = ray, ray_example
        cluster.start, cluster.attach = integration.ShardedServer, integration.attach
        cluster.here = ray.get_runtime_context().get_node_id()
        (cluster.there,) = {node["NodeID"] for node in ray.nodes()} - {cluster.here}
        yield cluster
