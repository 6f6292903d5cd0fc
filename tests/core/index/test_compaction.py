"""The list of key spans follows the model while it is compacted, and while keys do not rise."""

import random

import numpy as np
import pytest
from model_layouts import Numbers
from support import audit, make_table
from table_model import SELECTORS, Limits, Model, Pairing


def pair_up(local_table, sampler, remover, max_size, max_times_sampled):
    arguments = {"sampler": SELECTORS[sampler], "remover": SELECTORS[remover]}
    arguments |= {"max_size": max_size, "max_times_sampled": max_times_sampled}
    handle = local_table(**arguments)
    model = Model(sampler, remover, max_size, Limits(1, 1), max_times_sampled)
    return Pairing(None, handle, model, Numbers())


def compare(pairing):
    """Looks up the keys that have gone too, since their rows have other items now."""
    handle, items = pairing.handle, pairing.model.items
    assert handle.keys().tolist() == list(items)
    found = handle.get(pairing.all_keys)
    assert dict(zip(found.info.key.tolist(), found.data.tolist(), strict=True)) == {
        key: item.value for key, item in items.items()
    }
    assert audit(handle) == []


@pytest.mark.parametrize(
    ("sampler", "remover"),
    [("lifo", "uniform"), ("fifo", "uniform"), ("lifo", "min_heap"), ("uniform", "lifo")],
)
def test_thousands_of_removals_in_any_order_follow_the_model(local_table, sampler, remover):
    """Most items have a span of their own, so a compaction lasts for several turns."""
    pairing, rng = pair_up(local_table, sampler, remover, 300, 1), random.Random(0)
    pairing.extend(rng.choices(range(9), k=300))
    core, turns_in_compaction = pairing.handle._attached().core, 0
    for turn in range(900):
        for _ in range(3):
            pairing.insert(rng.random())
        pairing.delete([rng.randrange(600) for _ in range(3)])
        pairing.update([rng.randrange(600)], [rng.random()])
        if turn % 2:
            pairing.claim(rng.choice([1, 2, 25]))
        if len(pairing.claims) > 2:
            pairing.end_claim(rng.randrange(3), "commit" if turn % 20 == 1 else "abandon")
        is_compacting = core.usage()["compacted_spans"] > 0
        turns_in_compaction += is_compacting
        if is_compacting or turn % 20 == 0:
            compare(pairing)
    assert turns_in_compaction >= 5
    counts = pairing.model.counts
    assert counts["deleted"] + counts["evicted"] > 2000 and counts["consumed"]


@pytest.mark.parametrize("sampler", ["fifo", "lifo"])
def test_keys_of_several_loads_are_found_and_keep_their_order(local_table, tmp_path, sampler):
    """Each table starts its keys elsewhere, so some are below those that it has loaded."""
    rng, expected, gone = random.Random(0), {}, []
    options = {"sampler": SELECTORS[sampler], "max_times_sampled": 1, "max_size": 5000}
    names = sorted("abcdef", key=lambda name: make_table(name)._config.key_range())
    for number, name in enumerate(names[place] for place in (5, 3, 4, 1, 2, 0)):
        handle = local_table(name=name, **options)
        if number:
            handle.load(tmp_path / "saved")
        for value in range(1000 * number, 1000 * number + 700):
            expected[handle.insert(value)] = value
            if value % 3:
                gone.append(rng.choice(list(expected)))
                del expected[gone[-1]]
                assert handle.delete(gone[-1:]) == 1
        assert handle.keys().tolist() == list(expected)
        found = handle.get(gone + list(expected))
        assert found.data.tolist() == list(expected.values())
        assert audit(handle) == []
        handle.save(tmp_path / "saved")
    assert (np.diff(handle.keys()) < 0).sum() == 3
    drawn = handle.sample(len(expected)).info.key.tolist()
    assert drawn == list(expected)[:: 1 if sampler == "fifo" else -1]
