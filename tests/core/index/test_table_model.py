"""Every sampler, remover and rate limiter does what the model in table_model.py does."""

import copy
import itertools
import random

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from model_layouts import Numbers, Records
from support import usage
from table_model import SELECTORS, Limits, Model, Pairing

from shmreplay import Table, mix, rate_limiters
from shmreplay.storage import Memmap, SharedMemory

# Each limiter, beside the numbers that it must stand for.
LIMITERS = {
    "min_size": (rate_limiters.MinSize(2), Limits(1, 2)),
    "ratio": (rate_limiters.SampleToInsertRatio(1.5, 2, 4), Limits(1.5, 2, -1, 7)),
    "queue": (rate_limiters.Queue(4), Limits(1, 1, 0, 4, refunds_deletes=True)),
    "stack": (rate_limiters.Stack(6), Limits(1, 1, 0, 6, refunds_deletes=True)),
    "bare": (rate_limiters.RateLimiter(0.5, 3, -2, 3), Limits(0.5, 3, -2, 3)),
}

priorities = st.sampled_from([1.0, 0.0, 0.25, 4.0, 9.0])  # few, so that there are ties
ages = st.integers(0, 7)
CLAIM_ENDINGS = ["commit", "abandon", "drop"]


def define(sampler, remover, max_size, limiter, limits, max_times_sampled, storage, layout):
    name = f"{sampler}-{remover}"
    remover = "fifo" if remover == "recent" else remover  # which is only a sampler
    table = Table(
        name,
        SELECTORS[sampler],
        SELECTORS[remover],
        max_size,
        limiter,
        max_times_sampled,
        storage=storage,
        **layout.options,
    )
    return table, (sampler, remover, max_size, limits, max_times_sampled), layout


def pair_up(server, definitions):
    return [
        Pairing(table, server.attach(table.name, seed=0), Model(*arguments), copy.deepcopy(layout))
        for table, arguments, layout in definitions
    ]


class Tables(RuleBasedStateMachine):
    """Makes each call on all its tables, so that no pair of selectors is left to chance."""

    def __init__(self, pairings):
        super().__init__()
        self.pairings = pairings

    def each(self, call, *arguments):
        for pairing in self.pairings:
            try:
                call(pairing, *arguments)
            except (AssertionError, pytest.fail.Exception) as error:
                raise AssertionError(f"table {pairing.table.name} and its model differ") from error

    @rule(priority=st.none() | priorities)
    def insert(self, priority):
        self.each(Pairing.insert, priority)

    @rule(values=st.lists(priorities, min_size=2, max_size=7))
    def extend(self, values):
        self.each(Pairing.extend, values)

    @rule(priority=st.none() | priorities)
    def reserve(self, priority):
        self.each(Pairing.reserve, priority)

    @rule(commit=st.booleans())
    def end_reservation(self, commit):
        self.each(Pairing.end_reservation, commit)

    @rule(count=st.integers(1, 7))
    def sample(self, count):
        self.each(Pairing.sample, count)

    @rule(count=st.integers(1, 2))
    def borrow(self, count):
        self.each(Pairing.sample, count, True)

    @rule(count=st.integers(1, 3))
    def claim(self, count):
        self.each(Pairing.claim, count)

    @rule(number=st.integers(0, 3), way=st.sampled_from(CLAIM_ENDINGS))
    def end_claim(self, number, way):
        self.each(Pairing.end_claim, number, way)

    @rule(steps=st.integers(-4, 2))
    def expire(self, steps):
        self.each(Pairing.expire, steps)

    @rule(updates=st.lists(st.tuples(ages, priorities), min_size=1, max_size=4))
    def update(self, updates):
        self.each(Pairing.update, *zip(*updates, strict=True))

    @rule(chosen=st.lists(ages, min_size=1, max_size=2))
    def delete(self, chosen):
        self.each(Pairing.delete, chosen)

    @rule(action=st.sampled_from([Pairing.reset, Pairing.finish]), last_batch=st.integers(1, 3))
    def end_run(self, action, last_batch):
        """Goes on to a new run, so that few steps are spent on a finished table."""
        self.each(action)
        self.each(Pairing.sample, last_batch)
        self.each(Pairing.claim, 3)
        self.each(Pairing.end_reservation, True)
        self.each(Pairing.insert, None)
        self.each(Pairing.compare)
        self.each(Pairing.reset)
        self.each(Pairing.extend, [4.0, 0.0, 1.0])

    @invariant()
    def agree(self):
        self.each(Pairing.compare)

    def teardown(self):
        self.each(Pairing.close)


@pytest.mark.parametrize("limiter", LIMITERS)
@pytest.mark.sampled(3)
def test_every_pair_of_selectors_follows_the_model(serve, tmp_path, limiter):
    # Over the limiters, each pair meets every max_times_sampled and both storages.
    shift = list(LIMITERS).index(limiter)
    storages = (SharedMemory(), Memmap(tmp_path))
    definitions = []
    for number, pair in enumerate(itertools.product(SELECTORS, repeat=2), shift):
        times, storage = (0, 1, 3)[number % 3], storages[number % 2]
        layout = Records() if number % 11 == 0 else Numbers(versioned=number % 5 > 1)
        definitions.append(define(*pair, 4, *LIMITERS[limiter], times, storage, layout))
    server = serve(*(table for table, *_ in definitions))
    run_state_machine_as_test(
        lambda: Tables(pair_up(server, definitions)),
        settings=settings(
            max_examples=8, stateful_step_count=30, suppress_health_check=list(HealthCheck)
        ),
    )


@pytest.mark.parametrize("max_times_sampled", [0, 2])
def test_calls_of_hundreds_of_items_follow_the_model(serve, max_times_sampled):
    """The core works 256 items at a time, and its trees have several levels at this size."""
    kinds = list(SELECTORS)
    definitions = [
        define(sampler, remover, 300, *LIMITERS["min_size"], max_times_sampled, None, Numbers())
        for sampler, remover in zip(kinds, kinds[3:] + kinds[:3], strict=True)
    ]
    server = serve(*(table for table, *_ in definitions))
    rng = random.Random(max_times_sampled)
    for pairing in pair_up(server, definitions):
        for _ in range(2):
            pairing.extend(rng.choices(range(20), k=350))
            pairing.update(rng.choices(range(400), k=270), rng.choices(range(20), k=270))
            pairing.sample(260)
            pairing.compare()
            pairing.delete(rng.choices(range(600), k=270))
            pairing.insert(None)
            pairing.compare()


@pytest.mark.parametrize("max_size", [12, 330])
def test_many_open_claims_and_a_moving_floor_follow_the_model(serve, max_size):
    """Selectors pass over long runs of claimed items, and choose among few unclaimed ones."""
    kinds = list(SELECTORS)
    pairs = [*zip(kinds, kinds[3:] + kinds[:3], strict=True), ("fifo", "fifo"), ("lifo", "fifo")]
    limiters = itertools.cycle(
        [LIMITERS["min_size"], (rate_limiters.Queue(max_size), Limits(1, 1, 0, max_size, True))]
    )
    definitions = [
        define(*pair, max_size, *next(limiters), 1, None, Numbers(True)) for pair in pairs
    ]
    server = serve(*(table for table, *_ in definitions))
    rng = random.Random(max_size)
    sizes = [1, 2, max_size // 12, max_size // 6, max_size * 5 // 6]
    for pairing in pair_up(server, definitions):
        claims = 0
        for _ in range(600 // max_size + 5):
            pairing.extend(rng.choices(range(5), k=rng.choice(sizes[2:])))
            for _ in range(3):
                pairing.claim(rng.choice(sizes))
            claims += len(pairing.claims)
            pairing.update(rng.choices(range(max_size), k=5), rng.choices(range(5), k=5))
            pairing.delete(rng.choices(range(max_size), k=2))
            pairing.expire(rng.choice([-4, -4, -2, 0]))
            pairing.sample(rng.choice(sizes[:3]))
            pairing.compare()
            for _ in range(2):
                pairing.end_claim(rng.randrange(9), rng.choice(CLAIM_ENDINGS))
                pairing.claim(1)
                pairing.end_claim(-1, "commit")
            pairing.compare()
        assert claims >= 5 and pairing.model.counts["expired"]
        pairing.close()


def sample_a_mix(mixed, pairings, counts, priorities):
    """Holds a batch of the mix, and an update by its keys, to the models of its tables."""
    info, data = mixed.sample(sum(counts), timeout=0)
    places = mixed.source(info.key)
    assert places.tolist() == np.repeat(range(len(counts)), counts).tolist()
    drawn = []
    for row, place in enumerate(places):
        model, layout = pairings[place].model, pairings[place].layout
        value = layout.decode({leaf: values[row] for leaf, values in data.items()})
        (key,) = [key for key, item in model.items.items() if item.value == value]
        chance, (_, size, priority, times_sampled, _) = model.sample(key)
        if model.sampler in ("fifo", "lifo", "min_heap", "max_heap"):
            chance = 1 / size
        assert [field[row] for field in info[1:]] == pytest.approx(
            [chance, size, priority, times_sampled]
        )
        drawn.append((model, key))
    updates = zip(drawn, priorities, strict=True)
    live = sum(model.update(key, priority) for (model, key), priority in updates)
    assert mixed.update_priorities(info.key, priorities) == live


def test_a_mix_of_compressed_tables_that_change_follows_their_models(serve):
    """The scenes change, so dictionaries are made, renewed and freed along the way."""
    kinds = [("prioritized", "fifo", 0), ("fifo", "uniform", 1), ("max_heap", "min_heap", 2)]
    definitions = [
        define(sampler, remover, 30, *LIMITERS["min_size"], times, None, Records())
        for sampler, remover, times in kinds
    ]
    pairings = pair_up(serve(*(table for table, *_ in definitions)), definitions)
    mixed = mix({pairings[0].handle: 1, pairings[1].handle: 2, pairings[2].handle: 1}, seed=0)
    rng = random.Random(0)
    dictionary_bytes = set()
    for _ in range(25):
        for pairing in pairings:
            pairing.expire(rng.choice([-4, -2]))
            pairing.extend(rng.choices(range(1, 9), k=25))
            pairing.update(rng.choices(range(40), k=6), rng.choices(range(1, 9), k=6))
            pairing.claim(2)
        sample_a_mix(mixed, pairings, [2, 4, 2], rng.choices(range(1, 9), k=8))
        for pairing in pairings:
            pairing.end_claim(0, rng.choice(CLAIM_ENDINGS))
            pairing.compare()
            dictionary_bytes.add(usage(pairing.handle)["dictionary_bytes"])
    one = min(dictionary_bytes - {0})
    assert {0, one, 2 * one} <= dictionary_bytes
    for pairing in pairings:
        pairing.delete(range(len(pairing.all_keys)))
        assert usage(pairing.handle)["arena_live_bytes"] == 0
