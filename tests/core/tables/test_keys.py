"""Keys that cannot be a table's own are refused, and those of its items that have gone are not."""

import numpy as np
import pytest
from core_support import state
from support import NUMBER, make_table

from shmreplay import Client, Server, mix

CALLS = {
    "update": lambda table, keys: table.update(keys, {"note": np.full(len(keys), 9)}),
    "delete": lambda table, keys: table.delete(keys),
    "update_priorities": lambda table, keys: table.update_priorities(keys, np.full(len(keys), 9)),
    "get": lambda table, keys: len(table.get(keys).info.key),
}


def noted(name):
    return make_table(name, {"note": NUMBER}, 4, mutable=["note"])


def fill(table):
    return table.extend({"note": np.arange(4)})


def assert_harmless(table, keys):
    before = state(table)
    assert [call(table, keys) for call in CALLS.values()] == [0] * len(CALLS)
    assert state(table) == before


@pytest.fixture(scope="module")
def server():
    with Server([noted("own"), noted("other")]) as running:
        yield running


@pytest.fixture
def wrong_keys(server):
    own, other = server.attach("own"), server.attach("other")
    fill(own)
    of_other = fill(other)
    of_mix = mix({own: 1, other: 1}).sample(2).info.key
    return [0, 3, 2**31, of_other[0], *of_mix]


@pytest.mark.parametrize("call", CALLS)
def test_a_key_that_cannot_be_the_tables_changes_nothing(server, wrong_keys, call):
    own = server.attach("own")
    before = state(own)
    for key in wrong_keys:
        remedy = "not positions" if key < 2**32 else "a mix or from another table"
        with pytest.raises(ValueError, match=f"{key} is not a key of table 'own'.*{remedy}"):
            CALLS[call](own, np.array([*np.tile(own.keys(), 200), key]))
    assert state(own) == before


def test_a_mix_refuses_positions_and_its_tables_keys(server):
    own = server.attach("own")
    mixed, table_keys = mix({own: 1, "other": 0}), fill(own)
    good = mixed.sample(1).info.key[0]
    before = state(own)
    for key in (0, table_keys[0]):
        for call in (mixed.source, lambda keys: mixed.update_priorities(keys, [9, 9])):
            with pytest.raises(ValueError, match=f"{key} is not a key of this mix"):
                call([good, key])
    assert state(own) == before


def test_reverbs_client_passes_over_any_key(server, wrong_keys):
    own = server.attach("own")
    before, keys = state(own), list(map(int, wrong_keys))
    Client(server.name).mutate_priorities("own", dict.fromkeys(keys, 9.0), keys)
    assert state(own) == before


def test_keys_stay_harmless_after_an_eviction_a_reset_and_a_load(local_table, tmp_path):
    table = local_table(signature={"note": NUMBER}, max_size=4, mutable=["note"])
    evicted, saved = fill(table), fill(table)
    assert_harmless(table, evicted)
    table.save(tmp_path)
    table.reset()
    assert_harmless(table, saved)
    later = fill(table)
    table.load(tmp_path)
    assert_harmless(table, np.concatenate([evicted, later]))


@pytest.mark.parametrize(("name", "saved_items"), [("own", None), ("new", 4), ("new", 0)])
def test_nor_does_a_new_server_refuse_them(serve, tmp_path, name, saved_items):
    with Server([noted("own")]) as first:
        table = first.attach("own")
        evicted, saved = fill(table), fill(table)
        table.delete(saved[saved_items or 0 :])
        table.save(tmp_path)
        unsaved = fill(table)
    table = serve(noted(name)).attach(name)
    if saved_items is not None:
        table.load(tmp_path)
    fill(table)
    assert_harmless(table, np.concatenate([evicted, saved, unsaved]))
