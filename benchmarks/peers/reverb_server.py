"""Reverb, in a process of its own environment that does one turn for each line that it is sent.

It inserts too slowly to fill a table of a million items, so its tables hold at most 20,000. That
favours it.
"""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

MOST_ITEMS = 20_000
INSERTS_A_TURN = 500


@contextlib.contextmanager
def turns(workload: Any, alpha: float | None) -> Iterator[Callable[[str], Callable[[], float]]]:
    """Gives a function from "insert" or "sample" to a turn."""
    from benchmarks.peers.reverb_environment import reverb_python

    settings = [workload.fields, min(workload.capacity, MOST_ITEMS), workload.batch, alpha]
    command = [str(reverb_python()), "-m", "benchmarks.peers.reverb_server", json.dumps(settings)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, stderr=subprocess.DEVNULL, **pipes) as worker:

        def ask(operation: str) -> float:
            print(operation, file=worker.stdin, flush=True)
            answer = worker.stdout.readline()
            if not answer:
                raise RuntimeError(f"Reverb's process ended; to see why, run {command}")
            return float(answer)

        yield lambda operation: lambda: ask(operation)


def main(fields: dict[str, Any], capacity: int, batch_size: int, alpha: float | None) -> None:
    import numpy as np
    import reverb
    import tensorflow as tf

    sampler = reverb.selectors.Prioritized(alpha) if alpha else reverb.selectors.Uniform()
    signature = {name: tf.TensorSpec(*field) for name, field in fields.items()}
    limiter = reverb.rate_limiters.MinSize(1)
    table = reverb.Table(
        "replay", sampler, reverb.selectors.Fifo(), capacity, limiter, 0, (), signature
    )
    server = reverb.Server([table])
    client = server.localhost_client()
    writer = client.trajectory_writer(num_keep_alive_refs=1)
    random = np.random.default_rng(0)
    item = {
        name: np.array(random.random(size) * 255).astype(kind)
        for name, (size, kind) in fields.items()
    }

    def insert(count: int = INSERTS_A_TURN) -> int:
        for _ in range(count):
            writer.append(item)
            writer.create_item("replay", 1.0, {name: writer.history[name][-1] for name in item})
        writer.flush()
        return count

    insert(capacity)
    dataset = reverb.TrajectoryDataset.from_table_signature(
        client.server_address, "replay", max_in_flight_samples_per_worker=2 * batch_size
    )
    batches = iter(dataset.batch(batch_size))

    def sample(count: int = 20) -> int:
        for _ in range(count):
            next(batches)
        return count

    for line in sys.stdin:
        began = time.perf_counter()
        calls = {"insert": insert, "sample": sample}[line.strip()]()
        seconds = time.perf_counter() - began
        time.sleep(0.02)  # its workers read ahead, and must not do so during another side's turn
        print(seconds / calls, flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
