"""The same seeded random programs give the same TensorDicts here and in TorchRL's own buffer.

The two draw different items, so each item has a serial number, by which a sample of ours is
compared with the same items read from TorchRL's.
"""

import itertools
import math
import pickle
import random

import pytest
from support import make_table

pytest.importorskip("torchrl")

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack, tensorclass
from tensordict.utils import is_non_tensor
from torchrl.data import (
    LazyTensorStorage,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.envs import Compose, RenameTransform, SelectTransform
from torchrl.trainers import ReplayBufferTrainer

from shmreplay import Server, SignatureError, Spec, selectors
from shmreplay.integrations.torchrl import ReplayBuffer

PROGRAMS, CAPACITY, BATCH = 24, 12, 5
DTYPES = [torch.float32, torch.int64, torch.bool, torch.uint8, torch.bfloat16]
OBJECTS = [None, 3, 0.5, "text", {"tool": ["search", 2]}, [1, 2], ("a",)]


@pytest.fixture(scope="module")
def new_table():
    sampler = selectors.WithoutReplacement()
    names = [f"table {number}" for number in range(2 * PROGRAMS + 12)]
    tables = [make_table(name, "infer", CAPACITY, sampler=sampler) for name in names]
    with Server(tables) as server:
        yield lambda: server.attach(names.pop(), seed=0)


def random_kind(rng, depth=0, kinds=("tensor", "text", "object", "group", "agents", "lazy")):
    """Returns a function that makes an entry of one structure, for a given batch size and names."""
    kind = rng.choice(kinds if depth < 3 else kinds[:3])
    if kind == "tensor":
        shape, dtype = rng.choice([(), (1,), (2, 3)]), rng.choice(DTYPES)
        return lambda size, _: (200 * torch.rand((*size, *shape))).to(dtype)
    if kind in ("text", "object"):
        choices = ["a", "", "long text"] if kind == "text" else OBJECTS
        values = itertools.cycle(choices)
        return lambda size, _: non_tensor(size, values)
    if kind == "group":
        return random_group(rng, depth)
    name, count = rng.choice([None, f"agent {depth}"]), rng.randint(2, 3)
    if kind == "agents":
        group = random_group(rng, depth)
        return lambda size, names: group((*size, count), [*names, name])
    shared = random_group(rng, depth)
    own = [rng.choice([None, random_kind(rng, 3, ("tensor",))]) for _ in range(count)]

    def make_stack(size, names):
        members = [shared(size, names) for _ in own]
        for number, (member, make) in enumerate(zip(members, own, strict=True)):
            if make:
                member.set(f"own {number % 2}", make(size, names))
        return lazy_stack(members, len(size), stack_dim_name=name)

    return make_stack


def random_group(rng, depth):
    makers = {f"key {number}": random_kind(rng, depth + 1) for number in range(rng.randint(1, 3))}

    def make(size, names):
        entries = {key: make(size, names) for key, make in makers.items()}
        return TensorDict(entries, size, names=names if any(names) else None)

    return make


def non_tensor(size, values):
    if not size:
        return NonTensorData(next(values))
    return NonTensorStack(*(non_tensor(size[1:], values) for _ in range(size[0])))


def contents(value):
    """All that a user can see of it, as plain values. Lazy and dense stacks look alike."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if is_non_tensor(value):
        return "non-tensor", value.batch_size, value.tolist()
    if value.batch_dims:
        return value.batch_size, value.names, [contents(part) for part in value.unbind(0)]
    return {key: contents(child) for key, child in value.items() if key != "index"}


class Program:
    """Applies each call to both buffers."""

    def __init__(self, seed, new_table):
        torch.manual_seed(seed)
        self.rng, self.new_table = random.Random(seed), new_table
        self.item_shape = self.rng.choice([(), (), (2,)])
        self.item_names = [self.rng.choice([None, "time"]) for _ in self.item_shape]
        self.make_group = random_group(self.rng, 0)
        self.options = {"batch_size": BATCH, "item_ndim": len(self.item_shape)}
        self.ours = ReplayBuffer(new_table(), **self.options)
        self.theirs = TensorDictReplayBuffer(
            storage=LazyTensorStorage(CAPACITY),
            sampler=SamplerWithoutReplacement(),
            batch_size=BATCH,
        )
        self.written = 0
        self.indices = {}
        """For each serial number, the index in our buffer and in theirs."""

    def data(self, *lead):
        size = (*lead, *self.item_shape)
        data = self.make_group(size, [None] * len(lead) + self.item_names)
        serials = self.written + torch.arange(math.prod(lead))
        self.written += len(serials)
        spread = serials.reshape((*lead, *[1] * len(self.item_shape))).expand(size)
        return data.set("serial", spread.clone())

    def serials(self, batch):
        return batch["serial"].reshape(len(batch), -1)[:, 0].tolist()

    def write(self, data):
        pairs = zip(self.ours.extend(data.clone()), self.theirs.extend(data.clone()), strict=True)
        self.indices.update(zip(self.serials(data), pairs, strict=True))

    def extend(self):
        self.write(self.data(self.rng.randint(2, 5)))

    def extend_by_lazy_stack(self):
        self.write(lazy_stack([self.data() for _ in range(self.rng.randint(2, 3))]))

    def add(self):
        data = self.data()
        self.indices[self.written - 1] = self.ours.add(data.clone()), self.theirs.add(data.clone())

    def check(self, batch):
        ours, theirs = zip(*map(self.indices.get, self.serials(batch)), strict=True)
        assert contents(batch) == contents(self.theirs[torch.tensor(theirs)])
        assert batch["index"].reshape(len(batch), -1)[:, 0].tolist() == list(map(int, ours))

    def sample(self):
        self.check(self.ours.sample(2))

    def sample_from_a_new_buffer(self):
        """It shares nothing with the writer but the table, as one in another process."""
        handle = pickle.loads(pickle.dumps(self.ours.handle))
        self.check(ReplayBuffer(handle, **self.options).sample(2))

    def read_one(self):
        ours, theirs = self.indices[self.written - 1]
        assert contents(self.ours[int(ours)]) == contents(self.theirs[int(theirs)])

    def restore(self):
        state, self.ours = self.ours.state_dict(), ReplayBuffer(self.new_table(), **self.options)
        self.ours.load_state_dict(state, allow_pickle=True)

    def run(self):
        writes = [self.extend, self.extend, self.extend_by_lazy_stack, self.add]
        reads = [self.sample, self.sample_from_a_new_buffer, self.read_one]
        calls = [self.extend, *self.rng.choices(writes + reads, k=6)]
        if self.rng.random() < 0.3:
            calls.insert(self.rng.randint(1, len(calls)), self.restore)
        for call in calls:
            call()
            assert len(self.ours) == len(self.theirs)
            assert self.ours.write_count == self.theirs.write_count
        assert self.serials(self.ours[:]) == sorted(self.serials(self.theirs[:]))
        self.check(self.ours[-3:])


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program_reads_what_it_would_from_torchrl_s_buffer(new_table, seed):
    Program(seed, new_table).run()


@pytest.fixture
def both(new_table):
    parts = {"storage": LazyTensorStorage(CAPACITY), "sampler": SamplerWithoutReplacement()}
    return ReplayBuffer(new_table(), batch_size=2), TensorDictReplayBuffer(batch_size=2, **parts)


def numbers(first, count):
    return TensorDict({"n": torch.arange(first, first + count)}, [count])


def test_a_trainer_s_epochs_hold_what_was_written_since_it_made_its_iterator(both):
    for buffer in both:
        trainer = ReplayBufferTrainer(buffer, iterate=True)
        for size in (3, 6, 9):
            trainer.extend(numbers(size - 3, 3))
            epoch = torch.cat(list(iter(lambda: trainer.sample(None), ...)))  # noqa: B023
            assert sorted(epoch["n"].tolist()) == list(range(size))


def test_items_written_during_a_pass_are_drawn_in_it(both):
    for buffer in both:
        buffer.extend(numbers(0, 4))
        batches = iter(buffer)
        first = next(batches)
        buffer.extend(numbers(4, 3))
        assert set(torch.cat([first, *batches])["n"].tolist()) == set(range(7))


@pytest.mark.filterwarnings("ignore:include_info", "ignore:Got conflicting batch_sizes")
def test_inverted_and_inserted_transforms_and_include_info(both):
    def outcome(buffer):
        buffer.append_transform(lambda data: data.set("double", 2 * data["n"]), invert=True)
        buffer.insert_transform(0, RenameTransform(["double"], ["twice"]), invert=True)
        buffer.append_transform(Compose(SelectTransform("twice")))
        buffer.extend(numbers(7, 1))
        samples = [buffer.sample(1, False, flag) for flag in (None, True, False)]
        _, info = buffer.sample(1, return_info=True, include_info=False)
        return [(set(one.keys()), contents(one)) for one in samples], set(info)

    ours, theirs = map(outcome, both)
    assert ours == theirs
    assert [keys for keys, _ in ours[0]] == [{"twice", "index"}, {"twice", "index"}, {"twice"}]


def test_items_that_differ_in_their_keys_are_refused_by_name(new_table):
    buffer, first = ReplayBuffer(new_table()), TensorDict({"agent": {"n": 1}})
    with pytest.raises(SignatureError, match=r"field 'agent'.*\['more', 'n'\]"):
        buffer.extend(lazy_stack([first, first.clone().set(("agent", "more"), 2)]))
    assert buffer.handle.signature is None


def test_a_key_that_one_agent_gains_later_is_refused_and_not_dropped(new_table):
    buffer = ReplayBuffer(new_table())
    agents = lazy_stack([numbers(0, 2), numbers(2, 2)], 1)
    buffer.extend(TensorDict({"agents": agents}, [2]))
    agents.tensordicts[1]["more"] = torch.ones(2)
    with pytest.raises(SignatureError, match="field 'agents'"):
        buffer.extend(TensorDict({"agents": agents}, [2]))


def test_items_of_a_lazy_stack_may_differ_in_length(new_table):
    buffer = ReplayBuffer(new_table())
    buffer.extend(lazy_stack([TensorDict({"tokens": torch.arange(n)}) for n in (1, 3)]))
    assert [row.tolist() for row in buffer[:]["tokens"].unbind()] == [[0], [0, 1, 2]]


def test_a_tensorclass_is_read_as_a_tensordict_of_its_fields(new_table):
    @tensorclass
    class Note:
        score: torch.Tensor
        text: str

    buffer, note = ReplayBuffer(new_table()), Note(torch.ones(2, 3), "a", batch_size=[2, 3])
    buffer.extend(TensorDict({"note": note}, [2]))
    found = buffer[:]["note"]
    assert (found.batch_size, found["score"].sum()) == ((2, 3), 6)
    assert found.get("text").tolist() == [["a"] * 3] * 2


def test_a_whole_item_may_be_a_lazy_stack_of_agents(new_table):
    buffer = ReplayBuffer(new_table(), item_ndim=1)
    agents = lazy_stack([numbers(0, 2), numbers(2, 2).set("more", torch.ones(2))], 1)
    buffer.extend(agents)
    assert contents(buffer[:]) == contents(agents)


def test_only_non_tensor_values_other_than_text_are_pickled(new_table):
    buffer = ReplayBuffer(new_table())
    buffer.extend(TensorDict({"text": NonTensorData("a"), "count": NonTensorData(3)}, [2]))
    assert buffer.handle.signature == {"text": Spec((), str), "count": Spec((), object)}
    assert buffer[:0].batch_size == (0,)


def test_a_declared_signature_keeps_agents_for_the_writer_and_its_copies(open_table):
    number = Spec((), "int64")
    signature = {"team": {"n": Spec((3,), "int64")}, "mixed": [{"n": number}, {"m": number}]}
    team = TensorDict({"n": torch.arange(6).reshape(2, 3)}, [2, 3], names=[None, "agent"])
    mixed = lazy_stack([numbers(0, 2), numbers(2, 2).rename_key_("n", "m")], 1)
    data = TensorDict({"team": team, "mixed": mixed}, [2])
    buffer = ReplayBuffer(open_table(signature=signature))
    buffer.extend(data)
    for reader in (buffer, pickle.loads(pickle.dumps(buffer))):
        assert contents(reader[:]) == contents(data)
    assert contents(ReplayBuffer(buffer.handle)[:]["mixed"]) == contents(mixed)
