"""Every public call explains itself in `help()`, and its example runs.

An example starts in an empty folder, and may assume:
- `np` and `shmreplay`;
- `replay`, a fresh handle of the empty table that `TableHandle`'s docstring declares;
- `server`, which holds that table and `Table.queue("queue", 100)`, and which it must not stop;
- `client`, that server's `localhost_client()`.

Ray's examples run in tests/ray_cluster.
"""

import importlib
import inspect
import re

import pytest
from docstring_examples import REPLAY, examples_in, parse, run_example
from public_names import PUBLIC_MODULES, RETURNED, skip_without_extra

from shmreplay import Handle, Server, Table

# Users get these from other calls, so their constructors are not public.
NEVER_CONSTRUCTED = {
    *(name for names in RETURNED.values() for name in names),
    *("TableHandle", "ClusterHandle", "StructuredWriter", "TrajectoryWriter", "Writer"),
    *("TableInfo", "ClusterInfo", "ShardInfo", "Config", "WorkerError", "Handle"),
}


@pytest.fixture(scope="module")
def shared_server():
    with Server([REPLAY, Table.queue("queue", 100)]) as server:
        yield server


@pytest.mark.parametrize("example", examples_in(ray=False))
@pytest.mark.sampled(2)
def test_the_example_prints_what_it_shows(example, shared_server, tmp_path, monkeypatch):
    skip_without_extra(example.name)
    monkeypatch.chdir(tmp_path)
    shared_server.attach("queue").reset()
    with shared_server.attach("replay", seed=0) as replay:
        replay.reset()
        client = shared_server.localhost_client()
        run_example(example, replay=replay, server=shared_server, client=client)


@pytest.mark.parametrize("text", [">>> 1 + 1\n3", ">>> 1 / 0", ">>> print(1)"])
def test_a_wrong_example_would_fail(text):
    with pytest.raises(AssertionError, match="Failed example"):
        run_example(parse(text))


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("shmreplay")


def members(kind):
    """The public methods and properties that the class has from this package, as functions."""
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if not name.startswith("_") and inspect.isfunction(function) and is_ours(function):
            yield function, isinstance(member, property)


def arguments_of(thing):
    if inspect.isclass(thing):
        is_tuple = issubclass(thing, tuple)
        if thing.__name__ in NEVER_CONSTRUCTED or not (is_tuple or is_ours(thing.__init__)):
            return []
    names = inspect.signature(thing).parameters
    return [name for name in names if name not in ("self", "cls") and not name.startswith("_")]


def faults_of(thing, *, needs_example=True):
    """What the docstring lacks. An argument is named by a line "name: ..." or "one, two: ..."."""
    text = thing.__doc__ or ""
    if not text or text.startswith(f"{thing.__name__}("):  # as dataclasses and named tuples make
        return ["a docstring"]
    lines = re.findall(r"^ +\**(\w+(?:, \w+)*):", text, re.MULTILINE)
    named = {name for line in lines for name in line.split(", ")}
    faults = [f"the argument {name}" for name in arguments_of(thing) if name not in named]
    if needs_example and ">>>" not in text:
        faults.append("an example")
    return faults


def public_calls(module_name):
    """Each with whether it needs an example: a method can leave that to its class's."""
    module = importlib.import_module(module_name)
    for name in RETURNED.get(module_name) or module.__all__:
        thing = getattr(module, name)
        if is_ours(thing) and inspect.isfunction(thing):
            yield thing, True
        elif is_ours(thing) and inspect.isclass(thing):
            yield thing, True
            for function, is_property in [] if thing is Handle else members(thing):
                is_shown = f".{function.__name__}(" in (thing.__doc__ or "")
                yield function, not (is_property or is_shown)


@pytest.mark.parametrize("module_name", [*PUBLIC_MODULES, *RETURNED])
def test_each_public_call_has_a_docstring_with_its_arguments_and_an_example(module_name):
    skip_without_extra(module_name)
    calls = list(public_calls(module_name))
    assert calls
    faults = [
        f"{thing.__module__}.{thing.__qualname__} lacks {fault}"
        for thing, needs_example in calls
        for fault in faults_of(thing, needs_example=needs_example)
    ]
    assert not faults, "\n".join(dict.fromkeys(faults))


def test_a_poor_docstring_would_be_found():
    def silent(size): ...

    def partial(size, first, last, name):
        """Mentions a name.

        Args:
            size: How many.
            first, last: The ends.
        """

    assert faults_of(silent) == ["a docstring"]
    assert faults_of(partial) == ["the argument name", "an example"]
