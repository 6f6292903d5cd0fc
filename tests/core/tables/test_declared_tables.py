"""`handle.table` is the table as it was declared, in a process that never saw the declaration."""

import pickle

import pytest

from shmreplay import (
    Episodes,
    Server,
    Spec,
    Table,
    Transitions,
    Windows,
    rate_limiters,
    selectors,
    storage,
)

STEP = {
    "observation": {"pixels": Spec((4, 8), "uint8"), "goal": Spec((2,), "float32")},
    "action": Spec((), "int64"),
    "extras": {"policy": Spec((), "int64"), "value": Spec((), "float32")},
}
PLAIN = Table("t", selectors.Uniform(), selectors.Fifo(), 50, rate_limiters.MinSize(3), 2, (), STEP)
CHANGES = [
    {},
    {"sampler": selectors.Prioritized(0.5), "remover": selectors.Prioritized(-1)},
    {"sampler": selectors.Prioritized(0, stratified=True), "max_times_sampled": 0},
    {"sampler": selectors.Recent(2.5)},
    {"sampler": selectors.WithoutReplacement(), "remover": selectors.MinHeap()},
    {"rate_limiter": rate_limiters.SampleToInsertRatio(4, 10, 20)},
    {"rate_limiter": rate_limiters.RateLimiter(1, 1, 5, 20)},
    {"rate_limiter": rate_limiters.Queue(50), "signature": "infer"},
    {"rate_limiter": rate_limiters.Stack(50), "sampler": selectors.Lifo()},
    {"storage": storage.SharedMemory(2**24, preallocate=True)},
    {"items": Windows(5, 2, pad=True, tails=True), "mutable": ["extras.value"]},
    {"items": Episodes(), "version": "extras.policy"},
    {"items": Episodes(7), "compress": ["observation.pixels"]},
    {"items": Transitions(3, 0.5, 4, stacked=["pixels"], frame_padding="zero", stack_axis=0)},
    {"items": Transitions(future=["goal"]), "compress": True},
]
ARGUMENTS = (
    *("name", "sampler", "remover", "max_size", "rate_limiter", "max_times_sampled", "signature"),
    *("storage", "items", "compress", "mutable", "version"),
)


@pytest.mark.parametrize("changes", CHANGES, ids=lambda changes: " ".join(changes))
def test_a_copy_of_a_handle_has_every_argument(changes):
    declared = PLAIN.replace(**changes)
    with Server([declared]) as server:
        table = pickle.loads(pickle.dumps(server.attach("t"))).table
    for name in ARGUMENTS:
        assert getattr(table, name) == changes.get(name, getattr(declared, name))
    assert type(table.rate_limiter) is type(declared.rate_limiter)


def test_it_is_live_and_read_only_and_can_be_declared_again(tmp_path):
    with Server([Table.queue("t", 4, storage=storage.Memmap(tmp_path))]) as server:
        handle = server.attach("t")
        table = handle.table
        handle.insert(1)
        assert table.storage == storage.Memmap(tmp_path)
        assert (table.signature, table.info.current_size, table.can_sample(1)) == (None, 1, True)
        with pytest.raises(AttributeError):
            table.max_size = 5
        with Server([table.replace(max_size=2)]) as other:
            assert other.attach("t").table.rate_limiter == rate_limiters.Queue(2)


def test_a_name_and_a_size_are_enough(serve):
    table = Table("replay", max_size=1e6)
    assert (table.sampler, table.remover) == (selectors.Uniform(), selectors.Fifo())
    assert table.rate_limiter == rate_limiters.MinSize(1)
    assert type(table.max_size) is int and table.max_size == 1_000_000
    replay = serve(table).attach("replay")
    replay.insert(7)
    assert list(replay.sample(2.0).data) == [7, 7]
    assert list(next(replay.batches(2.0)).data) == [7, 7]


def test_a_table_needs_a_size_that_is_a_whole_number():
    with pytest.raises(TypeError, match="needs its size"):
        Table("replay")
    for size in (2.5, float("nan"), float("-inf")):
        with pytest.raises(TypeError, match="max_size must be an integer"):
            Table("replay", max_size=size)
    with pytest.raises(ValueError, match="at most"):
        Table("replay", max_size=1e12)


def test_a_whole_float_is_taken_wherever_a_size_is():
    assert Table.stack("newest", 1e3).rate_limiter == rate_limiters.Stack(1000)
    assert Table.queue("oldest", 10).replace(max_size=1e2).max_size == 100
    assert rate_limiters.MinSize(1e3) == rate_limiters.MinSize(1000)
    assert Windows(8.0, stride=2.0) == Windows(8, stride=2)
    assert type(Windows(8.0).length) is int
    assert Spec((3.0,), "float32").shape == (3,)
