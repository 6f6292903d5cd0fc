"""Seeded random programs in Reverb's API, which print everything that they observe.

`reverb_differential.py` runs this file once with each library. The programs keep clear of the
differences that docs/coming-from-reverb.md lists, so the two outputs must be the same.
"""

import argparse
import faulthandler
import importlib
import json
import random
import time

import numpy as np

STEP = {
    "action": ((), "int32"),
    "done": ((), "bool"),
    "image": ((2, 3), "uint8"),
    "name": ((), "string"),
    "reward": ((), "float32"),
}
KEEP = 4
OPERATIONS = 80
PROGRAMS_A_SERVER = 25


def plain(value):
    """As JSON, with the types, dtypes and shapes that a program could tell apart."""
    if isinstance(value, dict):
        return {str(key): plain(child) for key, child in sorted(value.items())}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(plain, value)]
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype.name}{value.shape} {value.tolist()}"
    return repr(value)


class Program:
    """Tables with deterministic selectors, and random operations through one kind of writer."""

    def __init__(self, reverb, spec, seed, patience_ms):
        self.reverb, self.spec, self.patience_ms = reverb, spec, patience_ms
        self.random = random.Random(seed)
        self.trace, self.keys = [], {}
        self.steps = 0
        self.backlogged = False
        self.tables = {}
        self.signatures = {}
        self.refunds = set()  # Reverb's queues and stacks get no room back from a delete
        self.squeezed = set()  # Reverb mistakes the first axis of a squeezed column for time
        # Whether an item overtakes one that another table has blocked is a race in Reverb.
        self.blocks = self.chance(0.6)
        for name in [f"a{seed}"] if self.blocks else [f"a{seed}", f"b{seed}"]:
            self.signatures[name] = self.choose_signature()
            self.tables[name] = self.make_table(name)

    def chance(self, probability):
        return self.random.random() < probability

    def choose_signature(self):
        """A dict of names to (shape, dtype), or None."""
        fields = self.random.sample(sorted(STEP), self.random.randint(1, 3))
        leads = self.random.choice([[()], [(2,)], [(None,)], [(), (1,), (3,), (None,)]])
        signature = {
            field: (self.random.choice(leads) + STEP[field][0], STEP[field][1]) for field in fields
        }
        return signature if self.chance(0.7) else None

    def make_table(self, name):
        selectors, limiters = self.reverb.selectors, self.reverb.rate_limiters
        kinds = [selectors.Fifo, selectors.Lifo, selectors.MinHeap, selectors.MaxHeap]
        size = self.random.randint(2, 6)
        signature = self.signatures[name] and self.specs(self.signatures[name])
        if self.blocks and self.chance(0.5):
            self.refunds.add(name)
            make = self.random.choice([self.reverb.Table.queue, self.reverb.Table.stack])
            return make(name, size, signature=signature)
        least = self.random.randint(1, 2)
        limiter = limiters.MinSize(least)
        if self.blocks:
            ratio = self.random.choice([0.5, 1.0, 1.5, 3.0])
            limiter = limiters.SampleToInsertRatio(ratio, least, self.random.choice([3.0, 7.5]))
        sampler, remover = self.random.choice(kinds)(), self.random.choice(kinds)()
        times = self.random.choice([0, 0, 1, 3])
        return self.reverb.Table(name, sampler, remover, size, limiter, times, signature=signature)

    def specs(self, fields):
        return {field: self.spec(*fields[field]) for field in sorted(fields)}

    def step(self, fields):
        self.steps += 1
        number = self.steps
        values = {
            "action": np.int32(number % 5),
            "done": self.chance(0.3),
            "image": np.arange(number, number + 6).astype("uint8").reshape(3, 2).T,
            "name": f"stép {number}",
            "reward": np.float32((-1) ** number * number / 4),
        }
        return {field: values[field] for field in fields}

    def priority(self):
        return self.random.choice([-1.0, 0.0, 1.0, 1.0, 2.5, 7])

    def table(self):
        return self.random.choice(sorted(self.tables))

    def observe(self, what, call):
        """Notes the result or the exception. Returns whether the call succeeded."""
        try:
            self.trace.append([what, plain(call())])
            return True
        except Exception as error:
            kinds = [kind.__name__ for kind in type(error).__mro__[:-3]]
            self.trace.append([what, {"raises": kinds, "message": str(error)}])
            return False

    def run(self, client):
        self.client = client
        self.start()
        operations = (
            [self.write] * self.random.choice([5, 10, 20]) + [self.sample] * 3 + [self.mutate]
        )
        for _ in range(OPERATIONS):
            self.random.choice(operations)()
            if self.chance(0.03):
                self.random.choice([self.reset, self.read_dataset, self.read_dataset])()
        self.settle()
        while self.backlogged:  # Reverb cannot drop a writer whose items are blocked
            self.reset()
            self.settle()
        self.finish()
        return self.trace

    def inserts(self):
        infos = [table.info for table in self.tables.values()]
        return [info.rate_limiter_info.insert_stats.completed for info in infos]

    def settle(self):
        """Waits until the writer's items are in or blocked, and notes the tables' state."""
        self.backlogged = not self.flush()
        self.trace.append(["blocked", self.backlogged])
        for name, table in self.tables.items():
            info, limiter = table.info, table.info.rate_limiter_info
            state = {
                "size": info.current_size,
                "episodes": [info.num_episodes, info.num_deleted_episodes],
                "unique": info.num_unique_samples,
                "completed": [limiter.insert_stats.completed, limiter.sample_stats.completed],
                "can_insert": [table.can_insert(count) for count in (1, 3)],
                "can_sample": table.can_sample(1),
            }
            self.trace.append([f"info {name}", state])

    def flush(self):
        while True:
            before = self.inserts()
            try:
                self.writer.flush(timeout_ms=self.patience_ms)
                return True
            except self.reverb.DeadlineExceededError:
                full = not all(table.can_insert(1) for table in self.tables.values())
                if full and self.inserts() == before:
                    return False

    def info_of(self, info):
        """Keys are random, so each is known by the order in which it was first seen."""
        number = self.keys.setdefault(int(np.ravel(info.key)[0]), len(self.keys))
        return [number, type(info.key).__name__, *info[1:]]

    def sample(self):
        name = self.table()
        self.settle()
        if not self.tables[name].can_sample(1):
            return
        options = {
            "emit_timesteps": name not in self.squeezed and self.chance(0.5),
            "unpack_as_table_signature": self.chance(0.5),
        }

        def draw():
            (found,) = self.client.sample(name, **options)
            samples = found if options["emit_timesteps"] else [found]
            return [[self.info_of(sample.info), sample.data] for sample in samples]

        self.observe(f"sample {name} {options}", draw)

    def mutate(self):
        name = self.table()
        self.settle()
        recent = list(self.keys)[-6:]
        updates = {key: self.priority() for key in recent if self.chance(0.5)}
        deletes = [key for key in recent if self.chance(0.2) and name not in self.refunds]
        self.observe("mutate", lambda: self.client.mutate_priorities(name, updates, deletes))

    def reset(self):
        self.settle()
        self.observe("reset", lambda: self.client.reset(self.table()))

    def dataset(self, name, **options):
        """None if the table's signature does not describe what is in it."""
        return None

    def read_dataset(self):
        name, most, size = self.table(), self.random.randint(1, 5), self.random.randint(1, 3)
        drop = self.chance(0.3)
        self.settle()
        if self.backlogged:
            return
        options = {"max_samples": most, "rate_limiter_timeout_ms": 5 * self.patience_ms}
        if (dataset := self.dataset(name, max_in_flight_samples_per_worker=1, **options)) is None:
            return
        if size > 1:
            dataset = dataset.batch(size, drop_remainder=drop)
        samples = dataset.as_numpy_iterator()
        self.observe(
            f"dataset {name} {most} {size} {drop}",
            lambda: [[self.info_of(sample.info), sample.data] for sample in samples],
        )


class TrajectoryProgram(Program):
    def start(self):
        self.validates = self.chance(0.7)
        self.writer = self.client.trajectory_writer(KEEP, validate_items=self.validates)
        # Reverb takes the steps that an item has in one chunk to be consecutive.
        self.unchunked = self.chance(0.5)
        for field in STEP if self.unchunked else ():
            self.writer.configure((field,), num_keep_alive_refs=KEEP, max_chunk_length=1)
        self.open_fields = set()
        self.append()

    def write(self):
        weights = {self.append: 8, self.create_item: 10, self.look: 2, self.end_episode: 1}
        self.random.choices(list(weights), list(weights.values()))[0]()

    def append(self):
        share = self.random.choice([1, 1, 1, 0.6])
        fields = [field for field in STEP if self.chance(share)]
        # Reverb's writer is not fit for use after it has refused a field that was set twice.
        fields = [field for field in fields if field not in self.open_fields]
        step, partial = self.step(fields), self.chance(0.15)
        if fields:
            self.observe(f"append {fields}", lambda: self.writer.append(step, partial_step=partial))
            self.open_fields = self.open_fields.union(fields) if partial else set()
            self.observe("episode_steps", lambda: self.writer.episode_steps)

    def index(self, lead, length):
        """A selection with that time axis, in one of the ways to write it."""
        end = self.random.choice([0, 0, 0, -1, -2])
        if not lead:
            return end - 1 + length if self.chance(0.3) and end + length > 0 else end - 1
        count = lead[0] or self.random.randint(1, 3)
        if self.chance(0.2):
            scattered = self.random.sample(range(-KEEP, 0), count)
            return scattered if self.unchunked else list(range(end - count, end))
        start = end - count
        start += length if self.chance(0.3) and start + length >= 0 else 0
        return slice(start, end or None)

    def create_item(self):
        name, priority = self.table(), self.priority()
        wanted = self.signatures[name] if self.chance(0.85) else None
        wanted = wanted or self.choose_signature() or {"action": ((None,), "int32")}
        leads = {f: shape[: len(shape) - len(STEP[f][0])] for f, (shape, _) in wanted.items()}
        if () in leads.values():
            self.squeezed.add(name)
        length = self.length()
        indices = {field: self.index(lead, length) for field, lead in leads.items()}

        def create():
            history = self.writer.history
            columns = {field: history[field][index] for field, index in indices.items()}
            self.writer.create_item(name, priority, columns)

        self.observe(f"create_item {name} {indices}", create)

    def length(self):
        try:
            return len(next(iter(self.writer.history.values())))
        except RuntimeError:
            return 0

    def look(self):
        field = self.random.choice(sorted(STEP))
        index = self.index(self.random.choice([(), (None,)]), self.length())

        def column():
            found = self.writer.history[field][index]
            return [len(found), found.shape, found.is_squeezed, found.numpy()]

        self.observe(f"history {field} {index}", column)
        self.observe("gaps", lambda: [ref is None for ref in self.writer.history[field]])

    def end_episode(self):
        clear = self.chance(0.6)
        self.settle()
        if not self.open_fields:
            timeout = self.patience_ms if self.backlogged else None
            self.observe("end_episode", lambda: self.writer.end_episode(clear, timeout))

    def dataset(self, name, **options):
        signature = self.signatures[name]
        if signature and self.validates and all(None not in s for s, _ in signature.values()):
            address = self.client.server_address
            return self.reverb.TrajectoryDataset.from_table_signature(address, name, **options)
        return None

    def finish(self):
        self.writer.close()


class StructuredProgram(Program):
    def start(self):
        self.structured = self.reverb.structured
        self.configs = [self.config() for _ in range(self.random.randint(1, 3))]
        self.writer = self.client.structured_writer(self.configs)
        self.open_fields = set()
        self.share = self.random.choice([1, 1, 0.7])
        self.observe("infer_signature", self.inferred)

    def inferred(self):
        signature = self.structured.infer_signature(self.configs[:1], self.specs(STEP))
        return {field: len(spec.shape) for field, spec in signature.items()}

    def config(self):
        name, structure = self.table(), dict.fromkeys(STEP)
        reference = self.structured.create_reference_step(structure)
        fields = self.signatures[name] or self.random.sample(sorted(STEP), 2)
        pattern = {}
        for field in fields:
            stop = self.random.choice([None, None, -1])
            start = (stop or 0) - self.random.randint(1, 3)
            window = slice(start, stop)
            if squeeze := self.chance(0.3):
                self.squeezed.add(name)
            pattern[field] = reference[field][start if squeeze else window]
        conditions = [self.condition(structure) for _ in range(self.random.choice([0, 1, 1, 2]))]
        priority = self.structured.constant_priority_fn(self.priority())
        if "reward" in pattern and self.chance(0.5):
            priority = self.structured.td_error(0.75, structure, lambda step: step["reward"])
        self.trace.append(["config", f"{name} {sorted(fields)} {len(conditions)}"])
        return self.structured.create_config(pattern, name, conditions, priority)

    def condition(self, structure):
        condition = self.structured.Condition
        if self.chance(0.2):
            return condition.is_end_episode()
        data = condition.data(structure)
        counters = [condition.step_index(), condition.steps_since_applied()]
        left = self.random.choice([*counters, *counters, data["action"], data["done"]])
        right = self.random.randint(0, 3)
        return self.random.choice(
            [
                *(left == right, left != right, left < right, left <= right),
                *(left > right, left >= right, left % 2 == right % 2, left % 3 != right),
            ]
        )

    def write(self):
        if self.chance(0.15) and not self.open_fields:
            clear = self.chance(0.6)
            self.settle()
            if not self.backlogged:
                self.end_episode(clear)
            return
        partial = self.chance(0.15)
        share = 0.5 if partial else self.share
        fields = [field for field in STEP if self.chance(share) and field not in self.open_fields]
        step = dict.fromkeys(STEP) | self.step(fields)
        self.observe(f"append {fields}", lambda: self.writer.append(step, partial_step=partial))
        self.open_fields = self.open_fields.union(fields, ["open"]) if partial else set()
        self.observe("step_is_open", lambda: self.writer.step_is_open)

    def end_episode(self, clear):
        """Its own items may block it, and only then is it given a timeout that it can miss."""
        while True:
            try:
                self.writer.end_episode(clear, self.patience_ms)
                return self.trace.append(["end_episode", clear])
            except self.reverb.DeadlineExceededError:
                if not self.flush():
                    return self.trace.append(["end_episode", "blocked"])

    def finish(self):
        """Strides are tried only here, where Reverb has no chunks to misread them from."""
        structure = dict.fromkeys(STEP)
        reference = self.structured.create_reference_step(structure)
        window = self.random.choice([slice(-4, None, 2), slice(-3, -1, 2), slice(-2, None)])
        pattern = {"name": reference["name"][-1], "image": reference["image"][window]}
        configs = [self.structured.create_config(pattern, "none", [self.condition(structure)])]
        steps, respect = [self.step(STEP) for _ in range(20)], self.chance(0.5)
        if self.reverb.__name__ == "reverb":
            columns = {field: np.array([step[field] for step in steps]) for field in STEP}
            steps = importlib.import_module("tensorflow").data.Dataset.from_tensor_slices(columns)
        dataset = self.reverb.PatternDataset(steps, configs, respect, lambda step: step["done"])
        self.observe("patterns", lambda: list(dataset.as_numpy_iterator()))


class StepProgram(Program):
    """`Writer` and `Client.insert`, which cannot time out, and so write only when there is room."""

    def choose_signature(self):
        if not hasattr(self, "fields"):
            self.fields = sorted(self.random.sample(sorted(STEP), self.random.randint(1, 3)))
        lead = self.random.choice([(), (), (1,), (2,), (None,)])
        signature = {field: (lead + STEP[field][0], STEP[field][1]) for field in self.fields}
        return signature if self.chance(0.7) else None

    def start(self):
        # With longer chunks that a flush has cut short, Reverb makes items that it cannot read.
        self.writer = self.client.writer(3, chunk_length=1)

    def flush(self):
        return True

    def write(self):
        name, priority, count = self.table(), self.priority(), self.random.randint(1, 4)
        step = self.step(self.fields)
        if self.chance(0.3):
            self.observe("append", lambda: self.writer.append(step))
        elif self.chance(0.2):
            sequence = {field: np.array([value] * count) for field, value in step.items()}
            self.observe("append_sequence", lambda: self.writer.append_sequence(sequence))
        elif self.tables[name].can_insert(1):
            before = self.inserts()
            if self.chance(0.4):
                made = self.observe("insert", lambda: self.client.insert(step, {name: priority}))
            else:
                made = self.observe(
                    f"create_item {name} {count}",
                    lambda: self.writer.create_item(name, count, priority),
                )
                self.writer.flush()
            while made and self.inserts() == before:  # Reverb's flush can return too soon
                time.sleep(0.001)

    def dataset(self, name, **options):
        step = {field: STEP[field] for field in self.fields}
        if self.signatures[name] not in (None, step):
            return None
        specs = self.specs(step)
        dtypes = {field: spec.dtype for field, spec in specs.items()}
        shapes = {field: spec.shape for field, spec in specs.items()}
        address = self.client.server_address
        return self.reverb.TimestepDataset(address, name, dtypes, shapes, **options)

    def finish(self):
        self.writer.close()


KINDS = (TrajectoryProgram, StructuredProgram, TrajectoryProgram, StepProgram)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["reverb", "shmreplay"])
    parser.add_argument("patience_ms", type=int, help="how long a wait lasts to count as blocked")
    parser.add_argument("seeds", type=int, nargs="+")
    arguments = parser.parse_args()
    reverb = importlib.import_module(arguments.library)
    spec = getattr(reverb, "Spec", None) or importlib.import_module("tensorflow").TensorSpec
    for first in range(0, len(arguments.seeds), PROGRAMS_A_SERVER):
        programs = {
            seed: KINDS[seed % len(KINDS)](reverb, spec, seed, arguments.patience_ms)
            for seed in arguments.seeds[first : first + PROGRAMS_A_SERVER]
        }
        server = reverb.Server([t for one in programs.values() for t in one.tables.values()])
        for seed, program in programs.items():
            faulthandler.dump_traceback_later(arguments.patience_ms, exit=True)  # 1,000 waits
            trace = program.run(reverb.Client(f"localhost:{server.port}"))
            print(json.dumps({"seed": seed, "trace": trace}), flush=True)
        server.stop()
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
