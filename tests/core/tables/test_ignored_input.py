"""Every argument and assignment is obeyed or refused."""

import collections
import dataclasses
import pickle

import numpy as np
import pytest
from support import NUMBER, make_table, run_python

from shmreplay import (
    SampleInfo,
    Server,
    Spec,
    Table,
    Transitions,
    Windows,
    attach,
    mix,
    rate_limiters,
    selectors,
    storage,
)


@pytest.fixture(scope="module")
def shared_server():
    with Server([make_table(), make_table("windows", items=Windows(2))]) as server:
        yield server


FLAGS = {
    "pad": lambda _, value: Windows(4, pad=value),
    "tails": lambda _, value: Windows(4, pad=True, tails=value),
    "keep_rewards": lambda _, value: Transitions(keep_rewards=value),
    "preallocate": lambda _, value: storage.SharedMemory(preallocate=value),
    "normalize": lambda _, value: SampleInfo(1, [1.0], 1, 1, 1).importance_weights(
        1, normalize=value
    ),
    "drop_last": lambda handle, value: handle.batches(1, drop_last=value),
    "drop_last of a mix": lambda handle, value: mix({handle: 1}).batches(1, drop_last=value),
    "incremental": lambda handle, value: handle.save("saved", incremental=value),
    "allow_pickle": lambda handle, value: handle.load("saved", allow_pickle=value),
}


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_takes_only_booleans(empty, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    handle = empty("replay")
    handle.save("saved")
    for value in ("edge", "false", 2, None, [False]):
        with pytest.raises(TypeError, match=f"{name.split()[0]} must be True or False"):
            FLAGS[name](handle, value)
    FLAGS[name](handle, np.True_)


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: Transitions(frame_padding="zero"), "needs a frame_stack"),
        (lambda: Transitions(frame_stack=4, stacked={"a": True, "b": False}), "must list fields"),
        (lambda: make_table(signature={}), "has no leaves"),
        (lambda: make_table(sampler=selectors.Selector()), "no selector that a table can run"),
        (lambda: Spec(True, "int8"), "must be an integer"),
        (lambda: Spec({84, 3}, "int8"), "a shape is a tuple"),
    ],
)
def test_a_declaration_that_would_be_ignored_or_guessed_at_is_refused(declare, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        declare()


def test_an_assignment_that_would_have_no_effect_is_refused(empty):
    handle, windows = empty("replay"), empty("windows")
    for target, name in [
        (make_table(), "max_size"),
        (make_table(), "name"),
        (selectors.Uniform(), "priority_exponent"),
        (selectors.Prioritized(1.0), "priority_exponent"),
        (rate_limiters.MinSize(1), "min_size_to_sample"),
        (Windows(2), "length"),
        (NUMBER, "shape"),
        (handle, "timeout"),
        (handle, "signature"),
        (handle.batches(2), "batch_size"),
        (handle.reserve(), "priority"),
        (handle.reserve(), "key"),
        (mix({handle: 1}), "shares"),
        (windows.stream(), "num_envs"),
        (windows.episodes(), "timeout"),
    ]:
        with pytest.raises(AttributeError):
            setattr(target, name, 5)


def test_a_subclass_has_attributes_of_its_own_and_a_method_can_be_wrapped(empty):
    class Labelled(Table):
        pass

    table = Labelled.queue("queue", 4)
    table.label = "mine"
    handle = empty("replay")
    handle.sample = lambda size: size
    assert (table.label, handle.sample(3)) == ("mine", 3)


@pytest.mark.parametrize("kind", [Table.queue, Table.stack])
@pytest.mark.parametrize("size", [2, 20])
def test_a_resized_queue_takes_as_many_items_as_it_holds(kind, size):
    table = kind("queue", 10).replace(max_size=size)
    assert table.can_insert(size) and not table.can_insert(size + 1)


@pytest.mark.parametrize("declared", ["specs", "infer", None])
@pytest.mark.parametrize("make_class", [collections.namedtuple, dataclasses.make_dataclass])
def test_classes_with_one_name_and_the_same_fields_stay_apart(serve, make_class, declared):
    classes = {name: make_class("Twin", ["x", "y"]) for name in ("first", "second")}
    server = serve(
        *[
            make_table(name, kind(NUMBER, NUMBER) if declared == "specs" else declared)
            for name, kind in classes.items()
        ]
    )
    for name, kind in classes.items():
        server.attach(name).insert(kind(1, 2))
    for name, kind in classes.items():
        for handle in server.attach(name), pickle.loads(pickle.dumps(server.attach(name))):
            data = handle.sample(1).data
            assert type(data[0] if declared is None else data) is kind


def test_another_process_tells_the_classes_of_two_modules_apart(serve, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    tables = []
    for name in ("twin_one", "twin_two"):
        source = "import collections\nStep = collections.namedtuple('Step', 'x')"
        (tmp_path / f"{name}.py").write_text(source)
        tables.append(make_table(name, __import__(name).Step(NUMBER)))
    server = serve(*tables)
    attach(f"{server.name}/twin_one").insert((1,))
    code = """
        import sys
        sys.path.append(sys.argv[2])
        import shmreplay, twin_one, twin_two
        shmreplay.Spec.like(twin_two.Step(0))
        assert type(shmreplay.attach(sys.argv[1]).sample(1).data) is twin_one.Step
    """
    run_python(code, f"{server.name}/twin_one", tmp_path)
