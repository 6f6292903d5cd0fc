"""One Reverb program, run by real Reverb and by shmreplay in turns.

Each library runs in a process of its own, with its server, and waits while the other is timed.
Reverb is tried in several set-ups, and its fastest counts.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.results import OURS, Row
from benchmarks.reverb_environment import reverb_python
from benchmarks.timing import interleave

if TYPE_CHECKING:  # Reverb's process runs this file too, and has no shmreplay.
    from benchmarks.settings import Settings

BATCH = 256
TRANSITION = {
    "obs": ((17,), "float32"),
    "action": ((6,), "float32"),
    "reward": ((), "float32"),
    "next_obs": ((17,), "float32"),
    "done": ((), "bool"),
}
TARGETS = {"insert": 5, "read": 50}
LABELS = {
    "insert": "`append` and `create_item`",
    "read": f"a batch of {BATCH} from `TrajectoryDataset`",
}
# For inserts, the steps that a writer keeps, which bound the length of Reverb's chunks. For reads,
# the workers of an iterator and the samples that each has in flight.
SET_UPS = {
    "reverb": {"insert": [[2], [100]], "read": [[1, 2 * BATCH], [2, 2 * BATCH], [1, 8 * BATCH]]},
    "shmreplay": {"insert": [[2]], "read": [[1, 2 * BATCH]]},
}


class Program:
    """What both libraries run."""

    def __init__(self, library: str, capacity: int) -> None:
        self.reverb = reverb = importlib.import_module(library)
        spec = getattr(reverb, "Spec", None) or importlib.import_module("tensorflow").TensorSpec
        tables = [
            reverb.Table(
                name,
                reverb.selectors.Uniform(),
                reverb.selectors.Fifo(),
                capacity,
                reverb.rate_limiters.MinSize(1),
                signature={field: spec(*TRANSITION[field]) for field in TRANSITION},
            )
            for name in ("written", "read")
        ]
        self.server = reverb.Server(tables)
        self.client = reverb.Client(f"localhost:{self.server.port}")
        random = np.random.default_rng(0)
        self.steps = [
            {
                "obs": random.random(17, np.float32),
                "action": random.random(6, np.float32),
                "reward": np.float32(random.random()),
                "done": np.bool_(random.random() < 0.01),
            }
            for _ in range(1000)
        ]
        self.writer = functools.cache(self.writer)
        self.iterator = functools.cache(self.iterator)
        # Reverb reads fastest when each item has chunks of its own.
        self.write(self.writer(2), "read", capacity)
        self.write(self.writer(100), "written", capacity)

    def writer(self, keep: int) -> Any:
        writer = self.client.trajectory_writer(num_keep_alive_refs=keep)
        writer.append(self.steps[0])
        return writer

    def write(self, writer: Any, table: str, count: int) -> None:
        for number in range(count):
            writer.append(self.steps[number % len(self.steps)])
            history = writer.history
            transition = {
                "obs": history["obs"][-2],
                "action": history["action"][-2],
                "reward": history["reward"][-2],
                "next_obs": history["obs"][-1],
                "done": history["done"][-2],
            }
            writer.create_item(table, 1.0, transition)
        writer.flush()

    def iterator(self, workers: int, in_flight: int) -> Any:
        dataset = self.reverb.TrajectoryDataset.from_table_signature(
            self.client.server_address, "read", in_flight, num_workers_per_iterator=workers
        )
        return dataset.batch(BATCH).as_numpy_iterator()

    def insert(self, count: int, keep: int) -> None:
        self.write(self.writer(keep), "written", count)

    def read(self, count: int, workers: int, in_flight: int) -> None:
        batches = self.iterator(workers, in_flight)
        for _ in range(count):
            batch = next(batches)
        assert batch.data["next_obs"].shape == (BATCH, 17)


def serve_turns(library: str, capacity: int) -> None:
    """Answers each line of stdin with the seconds that one operation took."""
    program = Program(library, capacity)
    print("ready", flush=True)
    for operation, count, set_up in map(json.loads, sys.stdin):
        began = time.perf_counter()
        getattr(program, operation)(count, *set_up)
        each = (time.perf_counter() - began) / count
        if library == "reverb":
            time.sleep(0.1)  # its workers go on reading ahead, which must not slow the next turn
        print(each, flush=True)
    program.iterator.cache_clear()
    program.server.stop()


@contextlib.contextmanager
def started(python: str, library: str, capacity: int) -> Iterator[Any]:
    """Gives a function that has the library's process take one turn."""
    command = [python, "-m", "benchmarks.reverb_api", library, str(capacity)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    root = Path(__file__).resolve().parent.parent
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=root, stderr=log, **pipes) as process,
    ):

        def answer() -> str:
            line = process.stdout.readline()
            if not line:
                log.seek(0)
                raise SystemExit(f"the {library} side failed:\n{log.read()[-4000:]}")
            return line

        def turn(*request: Any) -> float:
            print(json.dumps(request), file=process.stdin, flush=True)
            return float(answer())

        answer()
        yield turn


def rows(settings: Settings) -> Iterator[Row]:
    operations = [operation for operation, name in LABELS.items() if settings.wants(name)]
    if "Reverb" not in settings.peers or not operations:
        return
    capacity, rounds, warm_up = (5_000, 3, 1) if settings.quick else (100_000, 11, 2)
    counts = {
        "reverb": {"insert": 2_000, "read": 60},
        "shmreplay": {"insert": 20_000, "read": 3_000},
    }
    with (
        started(reverb_python(), "reverb", capacity) as theirs,
        started(sys.executable, "shmreplay", capacity) as ours,
    ):
        libraries = (("Reverb", "reverb", theirs), (OURS, "shmreplay", ours))
        for operation in operations:
            turns = {
                f"{side}: {set_up}": functools.partial(
                    turn, operation, counts[library][operation], set_up
                )
                for side, library, turn in libraries
                for set_up in SET_UPS[library][operation]
            }
            row = Row.of_times("reverb", LABELS[operation], interleave(turns, rounds, warm_up))
            yield row.against_fastest_peer(TARGETS[operation])


if __name__ == "__main__":
    serve_turns(sys.argv[1], int(sys.argv[2]))
