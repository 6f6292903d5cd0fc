"""The scenarios of updates."""

from crash_scenarios import (
    SHORT,
    items,
    scenario,
    small_table,
)

from shmreplay import Windows

# Updates. Each step has two leaves, which a kill must leave both old or both new.

NOTED = {"data": SHORT, "first": SHORT, "second": SHORT}
MUTABLE = ["first", "second"]


def noted(count):
    return dict.fromkeys(NOTED, items(1, count))


@scenario(small_table(NOTED, mutable=MUTABLE), batch=2, repairs=True)
def update(handle, count):
    keys = handle.extend(noted(3))
    yield
    handle.update(keys[:count], dict.fromkeys(MUTABLE, items(50, count)))
    yield


@scenario(small_table(NOTED, mutable=MUTABLE, items=Windows(3)), batch=2)
def update_shared_steps(handle, count):
    with handle.stream() as writer:
        keys = writer.extend(noted(4))
    yield
    handle.update(keys[:1], dict.fromkeys(MUTABLE, items(50, count)[None]), start=1)
    yield
