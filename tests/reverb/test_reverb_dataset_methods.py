import importlib

import numpy as np
import pytest
from reverb_support import info, step

import shmreplay as reverb
from shmreplay import Spec, structured
from shmreplay.reverb.sampler import Sampler


@pytest.fixture
def steps(client, fresh):
    table = fresh("step_queue")
    for number in range(8):
        client.insert(step(number), {table: 1.0})
    return reverb.TrajectoryDataset.from_table_signature(client.server_address, table, 1)


def test_map_unpacks_plain_tuples_for_functions_that_need_the_parts(steps):
    pairs = steps.take(1).map(lambda sample: (sample.data["reward"], 10))
    assert list(pairs.map(lambda reward, scale: reward + scale)) == [10]
    assert list(pairs.map(lambda *parts: parts)) == [(1, 10)]
    assert list(pairs.map(lambda pair: pair[0])) == [2]
    assert list(pairs.map(sum)) == [13]
    assert list(steps.take(1).map(lambda *whole: len(whole))) == [1]


def test_element_spec_follows_the_batches(steps):
    batches = steps.batch(2, drop_remainder=True).take(3).prefetch(1).batch(3)
    assert batches.element_spec.data["obs"] == Spec((None, 2, 2), "float32")
    assert batches.element_spec.info.key == Spec((None, 2), "uint64")
    assert next(iter(batches)).data["obs"].shape == (3, 2, 2)
    with pytest.raises(AttributeError, match="after map"):
        _ = steps.map(len).batch(2).element_spec


def test_every_iterator_has_get_next_and_every_method_a_name(steps):
    datasets = [
        steps,
        steps.batch(1, num_parallel_calls=2, deterministic=False, name="b"),
        steps.take(1, name="t"),
        steps.map(lambda sample: sample, num_parallel_calls=2, name="m"),
        steps.prefetch(1, name="p").take(1).batch(1),
    ]
    rewards = [iter(dataset).get_next().data["reward"].item() for dataset in datasets]
    assert rewards == [0, 1, 2, 3, 4]
    with pytest.raises(StopIteration):
        steps.take(0).as_numpy_iterator().get_next()


def test_a_pattern_dataset_has_an_element_spec_and_loses_no_step_for_it():
    reference = structured.create_reference_step({"x": 0, "word": 0})
    config = structured.create_config({"x": reference["x"][-2:], "w": reference["word"][-1]}, "t")
    once = ({"x": np.float32(n), "word": "a"} for n in range(3))
    dataset = reverb.pattern_dataset.pattern_dataset_with_info(
        once, [config], True, lambda _: False
    )
    expected = {"x": Spec((None, 2), "float32"), "w": Spec((None,), bytes)}
    assert dataset.batch(2).element_spec.data == dataset.batch(2).element_spec.data == expected
    assert [sample.data["x"].tolist() for sample in dataset] == [[0, 1], [1, 2]]
    with pytest.raises(ValueError, match="first step"):
        _ = reverb.PatternDataset([], [config], True, bool).element_spec


def test_a_pattern_dataset_draws_nothing_for_the_spec_of_a_dataset(client, steps):
    reward = structured.create_reference_step(steps.element_spec).data["reward"]
    dataset = reverb.PatternDataset(steps, [structured.create_config(reward[-3:], "t")], True, bool)
    assert dataset.element_spec == Spec((3,), "float64")
    assert info(client, steps._table).num_sampled == 0


@pytest.mark.parametrize(
    ("path", "name", "expected"),
    [
        ("timestep_dataset", "TimestepDataset", reverb.TimestepDataset),
        ("trajectory_dataset", "TrajectoryDataset", reverb.TrajectoryDataset),
        (
            "platform.default.checkpointers",
            "DefaultCheckpointer",
            reverb.checkpointers.DefaultCheckpointer,
        ),
    ],
)
def test_reverbs_module_paths(path, name, expected):
    assert getattr(importlib.import_module(f"shmreplay.{path}"), name) is expected


def test_an_argument_or_assignment_that_would_be_ignored_is_refused():
    dataset = reverb.TrajectoryDataset("nowhere", "queue", "int64", (), 1)
    with pytest.raises(TypeError, match="drop_remainder must be True or False"):
        dataset.batch(2, "no")
    with pytest.raises(TypeError, match="batch_size"):
        dataset.map(abs, batch_size=2)
    with pytest.raises(TypeError, match="map_func must be a function"):
        dataset.map(None)
    with pytest.raises(AttributeError, match="would have no effect"):
        dataset.max_samples = 5


def test_the_part_of_a_batch_that_a_dropped_iterator_held_comes_with_the_next(
    client, fresh, monkeypatch
):
    table = fresh("short_queue")
    batches = reverb.TrajectoryDataset(client.server_address, table, "int64", (), 1).batch(3)
    for number in (0, 1):
        client.insert(number, {table: 1.0})
    draw = Sampler.pin_some

    def draw_or_interrupt(sampler, most):
        if not info(client, table).current_size:
            raise KeyboardInterrupt
        return draw(sampler, most)

    monkeypatch.setattr(Sampler, "pin_some", draw_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        next(iter(batches))
    client.insert(2, {table: 1.0})
    assert next(iter(batches)).data.tolist() == [0, 1, 2]
