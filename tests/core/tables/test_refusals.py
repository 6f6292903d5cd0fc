"""Bad input gets a clear error, and leaves the table as it was."""

import logging
import math

import numpy as np
import pytest
from core_support import state
from support import make_table

import shmreplay
from shmreplay import Server, SignatureError, Spec, Table, selectors
from shmreplay.rate_limiters import MinSize, Queue, RateLimiter, SampleToInsertRatio, Stack
from shmreplay.storage import Memmap, SharedMemory

SIGNATURE = {
    "pixels": Spec((2,), "uint8"),
    "reward": Spec((), "float32"),
    "action": Spec((), "int32"),
    "done": Spec((), "bool"),
}
GOOD = {"pixels": [1, 2], "reward": 0.5, "action": 3, "done": False}
TABLES = [
    make_table("weighted", SIGNATURE, 2, sampler=selectors.Prioritized(2)),
    make_table("weighted remover", SIGNATURE, 2, remover=selectors.Prioritized(1)),
    make_table("heap", SIGNATURE, 2, sampler=selectors.MinHeap()),
]


def batch_of(*items):
    return {field: [item[field] for item in items] for field in items[-1]}


@pytest.fixture
def full(empty):
    """`full(name)` is a full table, so that any insert would evict. It must stay as it is."""
    tables = []

    def fill(name="weighted"):
        table = empty(name)
        table.extend(batch_of(GOOD, GOOD), [1, 2])
        tables.append((table, state(table)))
        return table

    yield fill
    for table, before in tables:
        assert state(table) == before


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("pixels", [1, 2, 3]),
        ("pixels", 1),
        ("pixels", np.ones((1, 2), "uint8")),
        ("pixels", [1, 256]),
        ("pixels", np.array([-1, 0])),
        ("pixels", [[1], 2]),
        ("pixels", b"ab"),
        ("reward", 1e39),
        ("reward", np.float64(-1e300)),
        ("reward", 10**400),
        ("reward", 1j),
        ("reward", "1.0"),
        ("reward", None),
        ("reward", {"x": 1}),
        ("reward", [1.0]),
        ("action", 2**31),
        ("action", -(2**31) - 1),
        ("action", 2**70),
        ("action", np.uint64(2**63)),
        ("action", 1.5),
        ("action", math.nan),
        ("action", math.inf),
        ("action", object()),
        ("done", 2),
        ("done", 0.5),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_value_that_does_not_fit_is_refused_by_its_fields_name(full, field, value):
    table, item = full(), GOOD | {field: value}
    with pytest.raises(SignatureError, match=field):
        table.insert(item)
    with pytest.raises(SignatureError, match=field):
        table.extend(batch_of(*[GOOD] * 300, item))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (GOOD | {"extra": 1}, "extra"),
        ({field: GOOD[field] for field in ("pixels", "action", "done")}, "reward"),
        (list(GOOD.values()), "list"),
        (None, "None"),
    ],
)
def test_an_item_of_another_structure_is_refused(full, item, message):
    with pytest.raises(SignatureError, match=message):
        full().insert(item)


def test_extend_needs_one_leading_axis_of_one_length(full):
    table = full()
    with pytest.raises(SignatureError, match="shape"):
        table.extend(GOOD)
    with pytest.raises(SignatureError, match=r"reward.*shape"):
        table.extend(batch_of(GOOD, GOOD) | {"reward": [1.0, 2.0, 3.0]})


def assert_priority_is_refused(table, priority, error, message):
    def reserve():
        with table.reserve(priority):
            pytest.fail("the row was given out")

    for call in (
        lambda: table.insert(GOOD, priority),
        lambda: table.extend(batch_of(*[GOOD] * 301), [1] * 300 + [priority]),
        lambda: table.update_priorities(table.keys(), [5, priority]),
        reserve,
    ):
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("priority", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["weighted", "heap"])
def test_a_priority_must_be_finite(full, name, priority):
    assert_priority_is_refused(full(name), priority, ValueError, "finite")


@pytest.mark.parametrize("name", ["weighted", "weighted remover"])
def test_a_prioritized_table_takes_no_negative_priority(full, name):
    assert_priority_is_refused(full(name), -1e-9, ValueError, "negative")


def test_a_priority_whose_weight_would_overflow_is_refused(full):
    assert_priority_is_refused(full(), 1e200, ValueError, "scale the priorities")


@pytest.mark.parametrize("priority", ["1", 1j, object()], ids=["text", "complex", "object"])
def test_a_priority_must_be_a_real_number(full, priority):
    assert_priority_is_refused(full(), priority, TypeError, "priorit")


@pytest.mark.parametrize("priorities", [1.0, [1.0], [1.0] * 3, [[1.0], [1.0]]], ids=str)
def test_priorities_must_have_the_shape_of_their_keys(full, priorities):
    table = full()
    with pytest.raises(ValueError, match=r"same shape, not \(2,\) and \("):
        table.update_priorities(table.keys(), priorities)
    if priorities != 1.0:
        with pytest.raises(ValueError, match=r"shape \(2,\), not \("):
            table.extend(batch_of(GOOD, GOOD), priorities)


@pytest.mark.parametrize("key", [1.5, "1", None, -1, 2**63, 2**70], ids=str)
def test_one_bad_key_refuses_the_whole_call(full, key):
    table = full()
    keys = [int(table.keys()[0]), key]
    for call in (table.delete, table.get, lambda keys: table.update_priorities(keys, [7, 7])):
        with pytest.raises((TypeError, ValueError), match=r"keys .*2\*\*63"):
            call(keys)


def test_a_mask_is_not_taken_for_keys(full):
    with pytest.raises(TypeError, match="not bool"):
        full().delete([True, False])


@pytest.mark.parametrize(
    ("size", "error"),
    [(size, ValueError) for size in (0, -1, 2**24 + 1, 2**70)]
    + [(size, TypeError) for size in (2.5, "2", None, True, (2,))],
)
def test_a_bad_batch_size_is_refused(full, size, error):
    table = full()
    for call in (table.sample, table.borrow, table.batches):
        with pytest.raises(error, match="batch size"):
            call(size)


@pytest.mark.parametrize(
    ("timeout", "error"),
    [(-1, ValueError), (math.nan, ValueError), (10**400, ValueError), ("1", TypeError)],
    ids=["negative", "nan", "huge", "text"],
)
def test_a_bad_timeout_is_refused(full, timeout, error):
    table = full()
    for call, *arguments in [
        (table.insert, GOOD),
        (table.extend, batch_of(GOOD)),
        (table.sample, 1),
        (table.borrow, 1),
        (table.batches, 1),
        (table.delete, table.keys()),
        (table.reset,),
        (shmreplay.attach, "weighted"),
    ]:
        with pytest.raises(error, match="timeout"):
            call(*arguments, timeout=timeout)


def test_other_bad_arguments_of_a_handle_are_refused(full, shared_server):
    table = full()
    with pytest.raises(ValueError, match="prefetch"):
        table.batches(1, prefetch=-1)
    with pytest.raises(ValueError, match="no streams"):
        table.stream()
    with pytest.raises(TypeError, match="seed"):
        shared_server.attach("weighted", seed=1.5)
    with pytest.raises(TypeError, match="by its name"):
        shmreplay.attach(TABLES[0])


def refusal(make, error, message):
    return pytest.param(make, error, message, id=message)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        refusal(lambda: make_table(""), ValueError, "name of a table"),
        refusal(lambda: make_table("x" * 1025), ValueError, "1024 characters"),
        refusal(lambda: make_table("a\0b"), ValueError, "without NUL"),
        refusal(lambda: make_table(b"name"), TypeError, "must be a string"),
        refusal(lambda: make_table(max_size=0), ValueError, "max_size must be from 1"),
        refusal(lambda: make_table(max_size=2**31), ValueError, "max_size must be at most"),
        refusal(lambda: make_table(max_size=2.5), TypeError, "max_size must be an integer"),
        refusal(lambda: make_table(max_times_sampled=1.5), TypeError, "max_times_sampled"),
        refusal(lambda: make_table(sampler=selectors.Uniform), TypeError, "sampler must be"),
        refusal(lambda: make_table(remover="fifo"), TypeError, "remover must be"),
        refusal(lambda: make_table(rate_limiter=10), TypeError, "rate_limiter must be"),
        refusal(lambda: make_table(extensions=[1]), ValueError, "extensions must be empty"),
        refusal(lambda: make_table(storage="/tmp"), TypeError, "storage must be"),
        refusal(lambda: make_table(items=4), TypeError, "items must be"),
        refusal(lambda: make_table(signature="auto"), ValueError, "is 'infer'"),
        refusal(lambda: make_table(signature={"x": "float32"}), ValueError, "x"),
        refusal(lambda: Table.queue("queue", 0), ValueError, "max_size must be from"),
        refusal(lambda: make_table().can_sample(0), ValueError, "num_samples"),
        refusal(lambda: make_table().can_insert(-1), ValueError, "num_inserts"),
        refusal(lambda: selectors.Prioritized(math.nan), ValueError, "must be a finite"),
        refusal(lambda: selectors.Prioritized("1"), TypeError, "priority_exponent"),
        refusal(lambda: MinSize(0), ValueError, "min_size_to_sample must be from 1"),
        refusal(lambda: MinSize(1.5), TypeError, "min_size_to_sample must be an integer"),
        refusal(lambda: Queue(0), ValueError, "size must be from 1"),
        refusal(lambda: Stack(None), TypeError, "size must be an integer"),
        refusal(lambda: RateLimiter(1, 0, 0, 1), ValueError, "min_size_to_sample"),
        refusal(lambda: RateLimiter(1, 1, 2, 1), ValueError, "must not be above max_diff"),
        refusal(lambda: RateLimiter(1, 1, math.nan, 1), ValueError, "min_diff must be"),
        refusal(lambda: SampleToInsertRatio(0, 1, 5), ValueError, "must be above 0"),
        refusal(lambda: SampleToInsertRatio(4, 1, 3), ValueError, "range at least 8"),
        refusal(lambda: SampleToInsertRatio(0.1, 1, 0.5), ValueError, "range at least 2"),
        refusal(lambda: SampleToInsertRatio(1, 1, -5), ValueError, "must not be negative"),
        refusal(lambda: SampleToInsertRatio(1, 1, (5, 9)), ValueError, "lower bound"),
        refusal(lambda: SampleToInsertRatio(1, 1, (0, 5, 9)), ValueError, "number or a pair"),
        refusal(lambda: SharedMemory(0), ValueError, "max_bytes must be from 1"),
        refusal(lambda: Memmap("folder", 0.5), TypeError, "max_bytes must be an integer"),
        refusal(lambda: Server([]), ValueError, "tables, not 0"),
        refusal(lambda: Server(make_table()), TypeError, "tables is a list"),
        refusal(lambda: Server(["replay"]), TypeError, "must hold Table objects"),
        refusal(lambda: Server([make_table()] * 2), ValueError, "two tables are named"),
        refusal(lambda: Server([make_table()], 65_536), ValueError, "port must be from"),
        refusal(lambda: Server([make_table()], name="a/b"), ValueError, "cannot contain"),
        refusal(lambda: Server([make_table()], name=""), ValueError, "name of a server"),
        refusal(lambda: Server([make_table()], resume=True), ValueError, "needs a name"),
    ],
)
def test_a_bad_configuration_is_refused_when_it_is_made(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_minimum_above_max_size_is_a_warning_and_then_an_error_not_a_hang(local_table, caplog):
    with caplog.at_level(logging.WARNING, "shmreplay"):
        table = local_table(max_size=2, rate_limiter=MinSize(3))
    assert "can never be sampled" in caplog.text
    table.extend([1, 2, 3])
    for read in (table.sample, table.borrow, lambda size: next(table.batches(size))):
        with pytest.raises(ValueError, match="of 3 is above its max_size of 2"):
            read(1)


@pytest.mark.parametrize(
    ("error", "built_in"),
    [
        (shmreplay.DeadlineExceededError, TimeoutError),
        (shmreplay.SignatureError, ValueError),
        (shmreplay.TableNotFoundError, LookupError),
        (shmreplay.TableFinishedError, RuntimeError),
        (shmreplay.ServerStoppedError, RuntimeError),
        (shmreplay.OutOfSpaceError, OSError),
        (shmreplay.CheckpointError, ValueError),
    ],
)
def test_each_error_is_also_the_built_in_that_a_caller_would_catch(error, built_in):
    assert issubclass(error, built_in)
    assert issubclass(error, shmreplay.ReplayError)
    assert issubclass(error, shmreplay.ReverbError)
