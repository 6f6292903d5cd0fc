import pickle

import numpy as np
import pytest
from reverb_support import drain, step

import shmreplay as reverb
from shmreplay import Spec
from shmreplay.pattern_dataset import pattern_dataset_with_info
from shmreplay.structured_writer import (
    Condition,
    create_config,
    create_reference_step,
    infer_signature,
    pattern_from_transform,
    td_error,
    unpack_pattern,
)

STRUCTURE = {"obs": None, "reward": None}
OBS, REWARD = create_reference_step(STRUCTURE).values()
X = create_reference_step(None)
INDEX, SINCE = Condition.step_index(), Condition.steps_since_applied()


@pytest.mark.parametrize(
    ("pattern", "conditions", "expected"),
    [
        (X[-3], [], [0, 1, 4]),
        (X[-3::2], [], [[0, 2], [1, 3], [4, 6]]),
        (X[-3:-1], [INDEX != 2], [[1, 2]]),
        (X[-1], [INDEX % 2 == 1], [1, 3, 5]),
        (X[-1], [INDEX % 3 >= 2], [2, 6]),
        (X[-1], [INDEX > 0, INDEX <= 1], [1, 5]),
        (X[-1], [SINCE >= 3], [2, 5]),
        (X[-4:], [Condition.is_end_episode()], [[0, 1, 2, 3]]),
        (X[-1], [Condition.data(None) < 2], [0, 1]),
    ],
)
def test_writers_and_datasets_cut_the_same_items(client, fresh, pattern, conditions, expected):
    table = fresh("queue")
    configs = pickle.loads(pickle.dumps([create_config(pattern, table, conditions)]))
    writer = client.structured_writer(configs)
    for number in range(7):
        writer.append(number)
        if number in (3, 6):
            writer.end_episode()
    assert drain(client, table) == [[item] for item in expected]
    dataset = reverb.PatternDataset(range(7), configs, True, lambda number: number in (3, 6))
    assert [item.tolist() for item in dataset] == expected


def test_patterns_span_episodes_only_if_buffers_are_kept():
    configs = [create_config({"x": X[-2:]}, "")]
    dataset = pattern_dataset_with_info(range(3), configs, False, lambda _: True)
    (batch,) = dataset.batch(5)
    assert (batch.data["x"].tolist(), batch.info.key.tolist()) == ([[0, 1], [1, 2]], [0, 0])


def test_a_config_fires_once_a_step_as_soon_as_its_cells_are_there(client, fresh):
    table = fresh("queue")
    writer = client.structured_writer([create_config([REWARD[-2], OBS[-1]], table)])
    writer.append({"obs": None, "reward": 1})
    writer.append({"obs": 2, "reward": None}, partial_step=True)
    assert (writer.step_is_open, drain(client, table)) == (True, [[1, 2]])
    writer.append({"obs": None, "reward": None})
    writer.append({"obs": 3, "reward": 3})
    with pytest.raises(ValueError, match="1 leaves"):
        writer.append({"obs": 4})
    writer.end_episode()
    assert (writer.step_is_open, drain(client, table)) == (False, [])


def test_items_that_fit_take_the_fixed_layout_and_their_td_priority(module_server, client, fresh):
    table = fresh("pair_queue")
    pattern = pattern_from_transform(STRUCTURE, lambda s: {name: s[name][-2:] for name in s})
    priority = td_error(0.75, STRUCTURE, lambda s: s["reward"])
    writer = client.structured_writer([create_config(pattern, table, priority=priority)])
    writer.append(step(2))
    writer.append(step(-6))
    batch = module_server.attach(table).sample(1)
    assert (batch.data["reward"].tolist(), batch.info.priority.tolist()) == ([[2, -6]], [5.5])


@pytest.mark.parametrize(
    "make",
    [
        list,
        lambda: [create_config(X[0], "t")],
        lambda: [create_config(X[:-2], "t")],
        lambda: [create_config(X[-1:-2], "t")],
        lambda: [create_config(X[-2::0], "t")],
        lambda: [create_config(X[-1], "")],
        lambda: [create_config({}, "t")],
        lambda: [create_config(X[-1], "t", [INDEX % 0 == 0])],
        lambda: [
            create_config(OBS[-1], "t", priority=td_error(1, STRUCTURE, lambda s: s["reward"]))
        ],
    ],
)
def test_a_config_that_cannot_mean_what_it_says_is_refused(client, make):
    with pytest.raises(ValueError):
        client.structured_writer(make())


def test_a_chained_comparison_is_refused():
    with pytest.raises(TypeError, match="one by one"):
        create_config(X[-1], "t", [1 < INDEX < 3])


def test_the_inferred_signature_fits_every_config():
    specs = {"obs": Spec((2,), "float32"), "reward": np.zeros((), "float64")}
    configs = [create_config((OBS[-n:], REWARD[-3::2], REWARD[-n]), "t") for n in (1, 2)]
    assert unpack_pattern(configs[0]) == (OBS[-1:], REWARD[-3::2], REWARD[-1])
    expected = (Spec((None, 2), "float32"), Spec((2,), "float64"), Spec((), "float64"))
    assert infer_signature(configs, specs) == expected
    for pattern, table in [(OBS[-1], "u"), ([OBS[-1]], "t"), (OBS[-1:], "t"), (REWARD[-2:], "t")]:
        with pytest.raises(ValueError):
            infer_signature([create_config(OBS[-1], "t"), create_config(pattern, table)], specs)
