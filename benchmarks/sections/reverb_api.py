"""One Reverb program, run by real Reverb and by shmreplay in turns.

Each library runs in a process of its own, with its server, and waits while the other is timed.
Reverb is tried in several set-ups, and its fastest counts.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from benchmarks.harness.results import OURS, Row
from benchmarks.harness.timing import interleave
from benchmarks.peers.reverb_turns import INSTALLED, answer_turns, load, started
from benchmarks.sections import reverb_atari

if TYPE_CHECKING:  # Reverb's process runs this file too, and has no shmreplay.
    from benchmarks.harness.settings import Settings

BATCH = 256
TRANSITION = {
    "obs": ((17,), "float32"),
    "action": ((6,), "float32"),
    "reward": ((), "float32"),
    "next_obs": ((17,), "float32"),
    "done": ((), "bool"),
}


class Case(NamedTuple):
    """A row. Each side has the operations in a turn, and its set-ups."""

    name: str
    operation: str
    library: str
    theirs: tuple[int, list[list[Any]]]
    ours: tuple[int, list[list[Any]]]
    target: float | None
    rounds: int = 11


# An insert's set-up is the steps that a writer keeps, which bound the length of Reverb's chunks.
# A read's is its pipeline, the workers of an iterator, and the samples that each has in flight.
DIRECT = [["direct", 1, 2 * BATCH], ["direct", 2, 2 * BATCH], ["direct", 1, 8 * BATCH]]
ACME = [["acme", 1, 2 * BATCH]]
SINGLES = [["singles", 1, 3 * BATCH // 32]]
READ = f"a batch of {BATCH} from `TrajectoryDataset`"
TRACED = "`tf.data`, in `tf.function`"
TF_AGENTS = "`tf.data`, as TF-Agents reads it"
SUSTAINED = ", with the time to read ahead"
QUIET_TIME = 0.05
CASES = (
    Case(
        "`append` and `create_item`",
        "insert",
        "shmreplay",
        (2_000, [[2], [100]]),
        (20_000, [[2]]),
        5,
    ),
    Case(READ, "read", "shmreplay", (60, DIRECT), (3_000, DIRECT[:1]), 50),
    Case("`tf.data`, straight to NumPy", "read", INSTALLED, (60, DIRECT), (2_000, DIRECT[:1]), 5),
    Case(TRACED, "trace", INSTALLED, (60, DIRECT), (500, DIRECT[:1]), 5),
    Case("`tf.data`, as Acme reads it", "read", INSTALLED, (300, ACME), (600, ACME), 5),
    Case(TF_AGENTS, "trace", INSTALLED, (20, SINGLES), (20, SINGLES), 5),
    # In the rows above, TensorFlow can prefetch all of a turn's batches before its clock starts.
    Case(TRACED + SUSTAINED, "sustain", INSTALLED, (100, DIRECT), (2_000, DIRECT[:1]), None, 5),
    Case(TF_AGENTS + SUSTAINED, "sustain", INSTALLED, (40, SINGLES), (150, SINGLES), None, 5),
)


class Program:
    """What both libraries run."""

    def __init__(self, library: str, capacity: int) -> None:
        self.reverb = reverb = load(library)
        spec = reverb.Spec if library == "shmreplay" else sys.modules["tensorflow"].TensorSpec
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
        self.traced_reader = functools.cache(self.traced_reader)
        # Reverb reads fastest when each item has chunks of its own.
        self.write(self.writer(2), "read", capacity)
        if library != INSTALLED:  # which only reads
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

    def dataset(self, pipeline: str, workers: int, in_flight: int) -> Any:
        def items() -> Any:
            return self.reverb.TrajectoryDataset.from_table_signature(
                self.client.server_address, "read", in_flight, num_workers_per_iterator=workers
            )

        if pipeline == "direct":
            return items().batch(BATCH)
        tf = importlib.import_module("tensorflow")
        if pipeline == "acme":  # whole batches, from 12 iterators
            return tf.data.Dataset.range(12).interleave(
                lambda _: items().batch(BATCH, drop_remainder=True),
                cycle_length=12,
                num_parallel_calls=12,
                deterministic=False,
            )

        def with_longer_info(sample: Any) -> Any:
            info = tf.nest.map_structure(lambda field: tf.repeat(field, [2]), sample.info)
            return sample._replace(info=info)

        # Single items, each through a function, from 32 iterators.
        singles = tf.data.Dataset.range(32).interleave(
            lambda _: items().map(with_longer_info),
            cycle_length=32,
            num_parallel_calls=tf.data.AUTOTUNE,
            deterministic=False,
        )
        return singles.batch(BATCH, drop_remainder=True)

    def iterator(self, *set_up: Any) -> Any:
        return self.dataset(*set_up).as_numpy_iterator()

    def traced_reader(self, *set_up: Any) -> Any:
        """Makes a `tf.function` that reads a number of batches."""
        tf = importlib.import_module("tensorflow")
        batches = iter(self.dataset(*set_up))

        def add_a_reward(total: Any) -> list[Any]:
            return [total + batches.get_next().data["reward"][-1]]

        @tf.function(input_signature=[tf.TensorSpec((), "int32")], autograph=False)
        def read(count: Any) -> Any:
            return tf.while_loop(lambda _: True, add_a_reward, [0.0], maximum_iterations=count)[0]

        return read

    def trace(self, count: int, *set_up: Any) -> None:
        assert self.traced_reader(*set_up)(count) > 0

    def sustained_seconds_each(self, count: int, *set_up: Any) -> float:
        """Does as `trace`, but also times the reading ahead that follows, and counts every draw."""
        drawn_before, began = self.items_drawn(), time.perf_counter()
        self.trace(count, *set_up)
        while self.items_drawn() == drawn_before:  # a buffer that has shrunk is not refilled
            self.trace(count, *set_up)
        seconds = self.await_rest() - began
        return seconds * BATCH / (self.items_drawn() - drawn_before)

    def items_drawn(self) -> int:
        return self.client.server_info()["read"].rate_limiter_info.sample_stats.completed

    def await_rest(self) -> float:
        """Waits until nothing is reading ahead any more, which would slow the next turn.

        Returns the last time at which the reading is known to have gone on.
        """
        drawn = self.items_drawn()
        busy_at = changed_at = looked_at = time.perf_counter()
        while looked_at - changed_at < QUIET_TIME:
            time.sleep(QUIET_TIME / 5)
            drawn_before, drawn = drawn, self.items_drawn()
            if drawn != drawn_before:
                busy_at, changed_at = looked_at, time.perf_counter()
            looked_at = time.perf_counter()
        return busy_at

    def insert(self, count: int, keep: int) -> None:
        self.write(self.writer(keep), "written", count)

    def read(self, count: int, *set_up: Any) -> None:
        batches = self.iterator(*set_up)
        for _ in range(count):
            batch = next(batches)
        assert batch.data["next_obs"].shape == (BATCH, 17)


def serve_turns(library: str, capacity: int) -> None:
    program = Program(library, capacity)

    def seconds_each(operation: str, count: int, set_up: list[Any]) -> float:
        if operation == "sustain":
            return program.sustained_seconds_each(count, *set_up)
        began = time.perf_counter()
        getattr(program, operation)(count, *set_up)
        each = (time.perf_counter() - began) / count
        if library != "shmreplay":
            program.await_rest()
        return each

    answer_turns(seconds_each)
    if library == "reverb":
        os._exit(0)  # all that it holds is in this process, and needs no freeing item by item
    program.iterator.cache_clear()
    program.traced_reader.cache_clear()
    program.server.stop()


def rows(settings: Settings) -> Iterator[Row]:
    yield from timed_rows(settings)
    yield from reverb_atari.rows(settings)


def timed_rows(settings: Settings) -> Iterator[Row]:
    cases = [case for case in CASES if settings.wants(case.name)]
    if "Reverb" not in settings.peers or not cases:
        return
    capacity, warm_up = (5_000, 1) if settings.quick else (100_000, 2)
    libraries = dict.fromkeys(["reverb", *(case.library for case in cases)])
    with started(__name__, libraries, capacity) as processes:
        for case in cases:
            sides = (("Reverb", "reverb", case.theirs), (OURS, case.library, case.ours))
            turns = {
                f"{side}: {set_up}": functools.partial(
                    processes[library],
                    case.operation,
                    count // (3 if settings.quick else 1),
                    set_up,
                )
                for side, library, (count, set_ups) in sides
                for set_up in set_ups
            }
            rounds = 3 if settings.quick else case.rounds
            row = Row.of_times("reverb", case.name, interleave(turns, rounds, warm_up))
            yield row.against_fastest_peer(case.target)


if __name__ == "__main__":
    serve_turns(sys.argv[1], int(sys.argv[2]))
