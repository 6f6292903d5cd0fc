"""The scenarios of mixes."""

from crash_scenarios import (
    SHORT,
    fill,
    scenario,
)

from shmreplay import Table, mix

# A mix draws from its tables in turn. Here both are the same one.


@scenario(Table.queue("queue", 4, signature=SHORT), batch=2, prefixes=(1,))
def sample_a_mix(handle, count):
    fill(handle)
    twin = type(handle)("walk", "queue", handle._attached())
    mixed = mix({handle: 1, twin: count - 1}, seed=0)
    yield
    mixed.sample(count)
    yield
