import collections
import multiprocessing
import pickle

import numpy as np
import pytest
from dm_env import specs
from reverb_support import info, step, write_numbers
from support import make_table

import shmreplay as reverb
from shmreplay.reverb import reading

Transition = collections.namedtuple(
    "Transition", "observation action reward discount next_observation extras"
)


def of_signature(client, table, kind=reverb.TrajectoryDataset, **options):
    return kind.from_table_signature(client.server_address, table, 1, **options)


def act(client, actor, steps):
    """Writes as Acme's adders do: an observation opens a step, and what came of it closes it."""
    writer = client.trajectory_writer(num_keep_alive_refs=3)
    writer.append({"observation": np.float32([actor, 0])}, partial_step=True)
    for number in range(steps):
        outcome = {"action": np.int32(number), "reward": np.float32(-number)}
        writer.append(outcome | {"discount": np.float32(1), "extras": ()})
        writer.append({"observation": np.float32([actor, number + 1])}, partial_step=True)
        history, now = writer.history, writer.episode_steps - 1
        fields = {name: history[name][now] for name in Transition._fields[:4]}
        successor = history["observation"][now + 1]
        writer.create_item(
            "replay", 1.0, Transition(**fields, next_observation=successor, extras=())
        )
        writer.flush(5)
    writer.end_episode()


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_an_acme_style_agent_runs_at_its_samples_per_insert(serve, monkeypatch):
    scalar, observation = specs.Array((), "float32"), specs.Array((2,), "float32")
    signature = Transition(observation, specs.DiscreteArray(999), scalar, scalar, observation, ())
    limiter = reverb.rate_limiters.SampleToInsertRatio(8.0, 100, error_buffer=80.0)
    selectors = reverb.selectors.Uniform(), reverb.selectors.Fifo()
    table = reverb.Table("replay", *selectors, 1_000_000, limiter, signature=signature)
    client = serve(table).localhost_client()
    context = multiprocessing.get_context("fork")
    actors = [context.Process(target=act, args=(client, number, 210)) for number in range(2)]
    for actor in actors:
        actor.start()
    monkeypatch.setattr(reading, "read_items", None)  # so it must gather whole batches
    batches = of_signature(client, "replay").batch(256, drop_remainder=True).as_numpy_iterator()
    for _ in range(10):
        sample = next(batches)
        data = sample.data
        assert (type(data), data.extras, data.observation.shape) == (Transition, (), (256, 2))
        np.testing.assert_array_equal(data.next_observation, data.observation + [0, 1])  # noqa: RUF005
        np.testing.assert_array_equal([data.action, -data.reward], [data.observation[:, 1]] * 2)
        assert [field.dtype for field in sample.info] == list(reverb.SampleInfo.tf_dtypes())
        client.mutate_priorities("replay", dict(zip(sample.info.key, -data.reward, strict=True)))
    for actor in actors:
        actor.join()
    assert [actor.exitcode for actor in actors] == [0, 0]
    assert (table.info.current_size, table.info.num_sampled, table.info.num_episodes) == (
        420,
        2560,
        2,
    )


def test_a_dataset_draws_no_more_than_it_yields(client, fresh):
    table = fresh("step_queue")
    for number in range(9):
        client.insert(step(number), {table: 1})
    dataset = pickle.loads(pickle.dumps(of_signature(client, table)))
    (first,) = dataset.prefetch(8).take(1)
    assert (first.data["reward"], type(first.info.key)) == (0, np.uint64)
    assert next(iter(dataset.batch(2))).data["reward"].tolist() == [1, 2]
    rewards = of_signature(client, table, max_samples=3).batch(2).map(lambda s: s.data["reward"])
    assert [batch.tolist() for batch in rewards] == [[3, 4], [5]]
    assert info(client, table).num_sampled == 6


@pytest.mark.parametrize(("drop", "sizes"), [(False, [4, 3]), (True, [4])])
@pytest.mark.parametrize("timeout_ms", [0, 5, -1])
def test_a_timeout_or_a_finish_ends_a_dataset(
    module_server, client, fresh, timeout_ms, drop, sizes
):
    table = fresh("step_queue")
    handle = module_server.attach(table)
    handle.extend({"obs": np.zeros((7, 2)), "reward": np.arange(7)})
    if timeout_ms == -1:
        handle.finish()
    batches = of_signature(client, table, rate_limiter_timeout_ms=timeout_ms).batch(4, drop)
    assert [len(batch.info.key) for batch in batches] == sizes


def test_a_batch_larger_than_its_queue_is_drawn_in_order(client, fresh):
    table = fresh("short_queue")
    write_numbers(client.trajectory_writer(1), table, range(9))
    dataset = reverb.TrajectoryDataset(client.server_address, table, ["int64"], [()], 1)
    np.testing.assert_equal(next(iter(dataset.batch(9))).data, (np.arange(9),))


def test_timesteps_run_on_across_items_of_every_form(module_server, client, fresh):
    table = fresh("step_queue")
    with client.writer(3) as writer:
        for number in range(3):
            writer.append(step(number))
            writer.create_item(table, number + 1, number)
    module_server.attach(table).insert(step(9), 3)
    (batch,) = of_signature(client, table, reverb.TimestepDataset, max_samples=4).batch(7).batch(2)
    assert batch.data["reward"].tolist() == [[0, 0, 1, 0, 1, 2, 9]]
    assert batch.info.priority.tolist() == [[0, 1, 1, 2, 2, 2, 3]]


def test_specs_may_have_the_time_axis_of_a_one_step_item(client, fresh):
    table = fresh("step_queue")
    client.insert(step(1), {table: 1})
    shapes = {"obs": (None, 2), "reward": [1]}
    dtypes = {"obs": np.float32, "reward": "float64"}
    dataset = reverb.TrajectoryDataset(client.server_address, table, dtypes, shapes, 1)
    assert next(iter(dataset.batch(1))).data["obs"].shape == (1, 1, 2)


def test_an_item_that_contradicts_the_specs_is_never_misread(client, fresh):
    table, writer = fresh("step_queue"), client.trajectory_writer(1, validate_items=False)
    client.insert(step(1), {table: 1})
    write_numbers(writer, table, [7])
    with pytest.raises(reverb.SignatureError, match=r"\[int64 of shape \(\)\]"):
        next(iter(of_signature(client, table).batch(2)))


def test_an_item_that_does_not_fit_keeps_its_chance_in_a_running_dataset(serve):
    client = serve(make_table("replay", {"x": reverb.Spec((), "float32")})).localhost_client()
    for _ in range(3):
        client.insert({"x": np.float32(1)}, {"replay": 1})
    batches = iter(of_signature(client, "replay").batch(1))
    assert [next(batches).data["x"].tolist() for _ in range(2)] == [[1], [1]]
    write_numbers(client.trajectory_writer(1, validate_items=False), "replay", [7])
    met = 0
    for _ in range(2000):
        try:
            next(batches)
        except reverb.SignatureError:
            met += 1
    assert 350 < met < 650  # 500 ± 19; drawing again after each meeting would give 125


def test_later_batches_have_the_form_of_the_first_and_end_at_max_samples(client, fresh):
    table = fresh("step_queue")
    for number in range(9):
        client.insert(step(number), {table: 1})
    dtypes, shapes = ["float32", "float64"], [(2,), ()]
    dataset = reverb.TrajectoryDataset(
        client.server_address, table, dtypes, shapes, 1, max_samples=5
    )
    batches = list(dataset.batch(2))
    assert [batch.data[1].tolist() for batch in batches] == [[0, 1], [2, 3], [4]]
    assert {(type(b.data), b.info.key.dtype.name) for b in batches} == {(tuple, "uint64")}
    assert info(client, table).num_sampled == 5


def test_bad_dataset_arguments_are_refused(client):
    for table, options in [
        ("missing", {}),
        ("queue0", {}),
        ("step_queue0", {"max_samples": 0}),
        ("step_queue0", {"num_workers_per_iterator": -2}),
        ("step_queue0", {"rate_limiter_timeout_ms": -2}),
    ]:
        with pytest.raises(ValueError):
            of_signature(client, table, **options)
    with pytest.raises(ValueError, match="structure of dtypes"):
        reverb.TrajectoryDataset(client.server_address, "queue0", {"a": "int8"}, {"b": ()}, 1)


def test_items_that_may_vary_are_batched_if_they_agree_and_fit(client, fresh):
    table = fresh("run_queue")
    with client.writer(3) as writer:
        for number, length in enumerate([2, 2, 3, 3, 2, 3, 3, 3]):
            for place in range(length):
                writer.append(step(10 * number + place))
            writer.create_item(table, length, 1.0)

    def batches(length):
        dtypes, shapes = ["float32", "float64"], [(length, 2), (length,)]
        dataset = reverb.TrajectoryDataset(client.server_address, table, dtypes, shapes, 1)
        return iter(dataset.batch(2))

    obs, reward = next(batches(2)).data
    assert obs[..., 1].tolist() == reward.tolist() == [[0, 1], [10, 11]]
    of_any_length = batches(None)
    assert next(of_any_length).data[1].tolist() == [[20, 21, 22], [30, 31, 32]]
    with pytest.raises(ValueError, match="cannot be stacked"):
        next(of_any_length)
    with pytest.raises(reverb.SignatureError):
        next(batches(2))


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_an_iterator_of_batches_goes_on_in_a_forked_child(client, fresh):
    table = fresh("step_queue")
    for number in range(7):
        client.insert(step(number), {table: 1})
    batches = iter(of_signature(client, table, rate_limiter_timeout_ms=0).batch(2))
    next(batches)

    def read_the_rest():
        assert [batch.data["reward"].tolist() for batch in batches] == [[2, 3], [4, 5], [6]]

    child = multiprocessing.get_context("fork").Process(target=read_the_rest)
    child.start()
    child.join()
    assert (child.exitcode, list(batches)) == (0, [])
