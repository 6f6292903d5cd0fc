"""Keys that have lost bits, as in `jax.jit`, name no item or the wrong one."""

import numpy as np
import pytest


@pytest.fixture
def filled(module_server, fresh):
    """A table's name, its handle, and the keys of its two items."""
    table = fresh("queue")
    handle = module_server.attach(table)
    return table, handle, handle.extend([1, 2], 1.0)


NARROWED = {
    "array": lambda keys: keys.astype(np.int32),
    "unsigned": lambda keys: keys.astype(np.uint32),
    "one of several": lambda keys: [int(keys[0]), keys[1].astype(np.int32)],
    "tensor": lambda keys: pytest.importorskip("torch").tensor(keys).int(),
}


@pytest.mark.parametrize("kind", NARROWED)
def test_narrow_keys_are_refused_and_change_nothing(client, filled, kind):
    table, handle, keys = filled
    narrow = NARROWED[kind](keys)
    with pytest.raises(TypeError, match="64 bits"):
        client.mutate_priorities(table, deletes=narrow)
    with pytest.raises(TypeError, match="64 bits"):
        client.mutate_priorities(table, dict.fromkeys(narrow, 2.0), deletes=keys[:1])
    assert handle.get(keys).info.priority.tolist() == [1, 1]


def test_wide_keys_of_any_type_are_taken(client, filled):
    table, handle, keys = filled
    client.mutate_priorities(table, {keys[1].astype(np.uint64): 2.0}, [np.array(keys[0]), 7])
    assert handle.get(keys).info.priority.tolist() == [2]
