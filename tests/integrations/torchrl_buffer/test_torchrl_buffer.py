"""Real TorchRL code on a table."""

import copy
import io
import multiprocessing
import pickle

import numpy as np
import pytest
from support import make_table

pytest.importorskip("torchrl")

import torch
from tensordict import NonTensorStack, TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv, RenameTransform, SerialEnv
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.objectives.value import GAE
from torchrl.trainers import ReplayBufferTrainer, Trainer
from torchrl.weight_update import SharedMemWeightSyncScheme

from shmreplay import DeadlineExceededError, Spec, Table, Windows, selectors
from shmreplay.integrations.torchrl import ReplayBuffer
from shmreplay.integrations.torchrl.priorities import reduce_by_key


@pytest.fixture
def make_buffer(open_table):
    def make(sampler=None, max_size=1000, **options):
        sampler = sampler or selectors.Prioritized(1)
        return ReplayBuffer(
            open_table(signature="infer", sampler=sampler, max_size=max_size), **options
        )

    return make


def numbered(*shape):
    numbers = torch.arange(np.prod(shape)).reshape(shape)
    return TensorDict({"n": numbers, "next": {"n": numbers[..., None] + 1.0}}, shape)


def priorities(buffer):
    return buffer.handle.get(buffer.handle.keys()).info.priority.tolist()


def cart_pole():
    return GymEnv("CartPole-v1")


def q_policy():
    return QValueActor(torch.nn.Linear(4, 2), in_keys=["observation"], spec=cart_pole().action_spec)


def dqn_loss(policy):
    loss = DQNLoss(policy, action_space="one_hot")
    return loss, SoftUpdate(loss, eps=0.9)


@pytest.mark.slow
def test_a_multi_process_collector_writes_and_dqn_and_gae_consume_the_batches(make_buffer):
    buffer = make_buffer(item_ndim=1, batch_size=6, eps=0)
    policy = q_policy()
    weights = SharedMemWeightSyncScheme(atomic=True)
    collector = MultiSyncCollector(
        [cart_pole] * 2,
        policy,
        frames_per_batch=20,
        total_frames=100,
        replay_buffer=buffer,
        weight_sync_schemes={"policy": weights},
    )
    try:
        assert list(collector) == [None] * 5
    finally:
        collector.shutdown()
        weights.shutdown()  # left to its __del__, this hangs the interpreter's exit
    assert (len(buffer), buffer.write_count) == (10, 10)

    batch = buffer.sample()
    assert batch.batch_size == (6, 10)
    goes_on = ~batch["next", "done"][:, :-1, 0]
    assert torch.equal(
        batch["observation"][:, 1:][goes_on], batch["next", "observation"][:, :-1][goes_on]
    )

    critic = TensorDictModule(torch.nn.Linear(4, 1), ["observation"], ["state_value"])
    estimated = GAE(gamma=0.9, lmbda=0, value_network=critic)(batch.clone())
    future = 0.9 * critic.module(batch["next", "observation"]) * ~batch["next", "terminated"]
    expected = batch["next", "reward"] + future - critic.module(batch["observation"])
    torch.testing.assert_close(estimated["advantage"], expected)

    dqn_loss(policy)[0](batch)["loss"].backward()
    assert any(parameter.grad.any() for parameter in policy.parameters())
    buffer.update_tensordict_priority(batch)
    stored = buffer.handle.get(batch["index"][:, 0]).info.priority
    np.testing.assert_allclose(stored, batch["td_error"].reshape(6, -1).amax(1), rtol=1e-6)


def test_a_trainer_runs_on_a_vector_environment_s_steps(make_buffer):
    buffer = make_buffer(item_ndim=0, batch_size=8)
    policy = q_policy()
    loss, _ = dqn_loss(policy)
    trainer = Trainer(
        collector=Collector(SerialEnv(2, cart_pole), policy, frames_per_batch=10, total_frames=30),
        total_frames=30,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.SGD(loss.parameters(), 0.01),
        progress_bar=False,
    )
    ReplayBufferTrainer(buffer).register(trainer)
    trainer.train()
    assert (buffer.write_count, buffer.handle.info.num_sampled) == (30, 48)
    assert len(set(priorities(buffer))) > 5


@pytest.mark.parametrize("shape", [(5,), (5, 3)])
def test_a_sample_is_laid_out_as_torchrl_s_own(make_buffer, shape):
    ours = make_buffer(selectors.Uniform(), item_ndim=len(shape) - 1)
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(10))

    def layout(buffer):
        data = numbered(*shape).set("half", torch.ones(*shape, 2, dtype=torch.bfloat16))
        index = buffer.extend(data)
        sample = buffer.sample(4)
        leaves = {key: (t.shape, t.dtype) for key, t in sample.items(True, True)}
        return index.shape, "index" in data, sample.shape, sample["next"].shape, leaves

    assert layout(ours) == layout(theirs)


def test_priorities_set_in_one_process_weight_the_samples_of_another(make_buffer):
    buffer = make_buffer(beta=1, eps=0)
    index = buffer.extend(numbered(2))
    twin = pickle.loads(pickle.dumps(buffer))
    learner = multiprocessing.get_context("fork").Process(
        target=twin.update_priority, args=(index, [1, 3])
    )
    learner.start()
    learner.join()
    batch, info = buffer.sample(4000, return_info=True)
    assert batch["n"].float().mean() == pytest.approx(0.75, abs=0.03)
    torch.testing.assert_close(batch["priority_weight"], 1 / (1 + 2.0 * batch["n"]))
    assert torch.equal(info["index"], index[batch["n"]])


def test_priorities_come_with_writes_and_are_not_stored_as_data(make_buffer):
    buffer = make_buffer(max_size=3, eps=0.5)
    first = buffer.add(numbered(1)[0].set("td_error", torch.tensor(2.0)))
    buffer.extend(numbered(2).set("td_error", torch.tensor([[0.0], [4.0]])))
    assert priorities(buffer) == [2.5, 0.5, 4.5]
    buffer.extend(buffer.sample(1))  # with its index and weight, and no priority
    buffer.update_priority(first, 9)
    assert priorities(buffer) == [0.5, 4.5, 4.5]
    assert set(buffer.handle.signature) == {"n", "next"}
    with pytest.raises(KeyError, match="td_error"):
        buffer.update_tensordict_priority(buffer.sample(1))
    with pytest.raises(ValueError, match=r"shape \[3\] do not fit indices of shape \[2\]"):
        buffer.update_priority(buffer[:2]["index"], torch.ones(3))


@pytest.mark.parametrize("key", ["n", ("next", "n")])
@pytest.mark.parametrize("sampler", [selectors.Prioritized(1), selectors.Uniform()])
def test_a_field_that_also_gives_the_priorities_is_stored(make_buffer, sampler, key):
    buffer, steps = make_buffer(sampler, priority_key=key, eps=0), numbered(4)
    buffer.extend(steps[:3])
    buffer.add(steps[3])
    assert torch.equal(buffer[:][key], steps[key])
    if isinstance(sampler, selectors.Prioritized):
        assert priorities(buffer) == steps[key].flatten().tolist()


@pytest.mark.parametrize("flattened", [False, True])
def test_a_trajectory_s_priority_is_reduced_over_its_steps(make_buffer, flattened):
    buffer = make_buffer(item_ndim=1, reduction="mean", eps=0)
    buffer.extend(numbered(2, 3))
    batch = buffer[:].reshape(-1)[1:] if flattened else buffer[:]
    buffer.update_tensordict_priority(batch.set("td_error", batch["next", "n"]))
    assert priorities(buffer) == [2.5 if flattened else 2, 5]


def test_batch_dimensions_that_could_mean_two_things_are_refused(make_buffer):
    buffer = make_buffer()
    for write, data in [(buffer.extend, numbered(2, 3)), (buffer.add, numbered(2))]:
        with pytest.raises(ValueError, match="item_ndim=0"):
            write(data)
    assert buffer.handle.signature is None
    with pytest.raises(DeadlineExceededError):
        buffer.sample(1, wait=False)


def test_iteration_is_one_pass_without_replacement_and_drains_a_queue(make_buffer, serve):
    epochs = make_buffer(selectors.WithoutReplacement(), batch_size=4)
    server = serve(Table.queue("queue", 10, signature="infer"))
    queue = ReplayBuffer(server.attach("queue"), batch_size=4)
    for buffer in (epochs, queue):
        buffer.extend(numbered(10))
    queue.handle.finish()
    for buffer in (epochs, epochs, queue):
        batches = list(buffer)
        assert [len(batch) for batch in batches] == [4, 4, 2]
        assert sorted(torch.cat(batches)["n"].tolist()) == list(range(10))


def test_items_are_read_by_index_or_by_age_and_can_be_removed(make_buffer):
    buffer = make_buffer(max_size=3)
    assert len(buffer[:]) == 0
    index = buffer.extend(numbered(4))
    assert buffer["n"].tolist() == [1, 2, 3]
    assert buffer[-1:]["next", "n"].tolist() == [[4]]
    assert (buffer[index[2]]["n"].item(), buffer[index[[3, 1]]]["n"].tolist()) == (2, [3, 1])
    with pytest.raises(IndexError, match="has gone"):
        buffer[index[0]]
    buffer.empty(empty_write_count=False)
    assert (len(buffer), buffer.write_count) == (0, 4)
    buffer.empty()
    assert buffer.write_count == 0


def test_transforms_apply_to_reads_and_their_inverses_to_writes(make_buffer):
    buffer = make_buffer(transform=RenameTransform(["m"], ["n"], ["m"], ["n"]))
    buffer.append_transform(lambda batch: batch.set("double", 2 * batch["n"]))
    buffer.extend(TensorDict({"n": [7]}, [1]))
    assert set(buffer.handle.signature) == {"m"}
    assert copy.deepcopy(buffer).sample(1)["double"].tolist() == [14]


def test_text_jagged_tensors_and_windows_become_tensordict_entries(serve):
    server = serve(
        make_table("texts", {"prompt": Spec((), str), "tokens": Spec((None,), "int64")}),
        make_table("windows", {"n": Spec((), "int64")}, items=Windows(3, pad=True)),
    )
    texts = ReplayBuffer(server.attach("texts"))
    tokens = torch.nested.nested_tensor([[1], [2, 3]], layout=torch.jagged)
    texts.extend(TensorDict({"prompt": NonTensorStack("a", "b"), "tokens": tokens}, [2]))
    assert list(texts[:]["prompt"]) == ["a", "b"]
    assert [row.tolist() for row in texts[:]["tokens"].unbind()] == [[1], [2, 3]]

    with server.attach("windows").stream() as stream:
        stream.extend({"n": [5, 6]})
    batch = ReplayBuffer(server.attach("windows")).sample(1)
    assert (batch.shape, batch["n"].tolist()) == ((1, 3), [[5, 6, 0]])
    assert batch["collector", "mask"].tolist() == [[True, True, False]]


@pytest.mark.parametrize("how", ["dumps", "state_dict"])
def test_a_saved_buffer_comes_back_with_its_indices_and_priorities(make_buffer, tmp_path, how):
    saved, restored = make_buffer(eps=0), make_buffer()
    index = saved.extend(numbered(2).set("td_error", torch.tensor([1.0, 3.0])))
    for _ in range(2):
        if how == "dumps":
            saved.dumps(tmp_path / "buffer")
            restored.loads(tmp_path / "buffer")
        else:
            torch.save(saved.state_dict(), file := io.BytesIO())
            restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert (restored[index] == saved[index]).all()
    assert (priorities(restored), restored.write_count) == ([1, 3], 2)


@pytest.mark.parametrize("reduction", ["max", "min", "mean", "median"])
@pytest.mark.parametrize("distinct", [1, 9, 100, 2**62])
def test_all_the_values_for_an_index_are_reduced_to_one(reduction, distinct):
    rng = np.random.default_rng(0)
    keys, rows = rng.integers(distinct, size=30), rng.random((30, 3))
    right = {key: getattr(np, reduction)(rows[keys == key]) for key in keys}
    assert dict(zip(*reduce_by_key(keys, rows, reduction), strict=True)) == pytest.approx(right)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[np.nan, 1.0], [1.0, np.nan]])
def test_nan_among_the_values_for_an_index_is_refused(make_buffer, values):
    buffer = make_buffer()
    index = buffer.extend(TensorDict(x=torch.zeros(1), batch_size=[1]))
    with pytest.raises(ValueError, match="finite"):
        buffer.update_priority(index.repeat(2), torch.tensor(values, requires_grad=True))


@pytest.mark.parametrize("sampler", [selectors.Prioritized(1), selectors.Uniform()])
def test_indices_that_were_narrowed_are_refused(make_buffer, sampler):
    buffer = make_buffer(sampler)
    narrowed = buffer.extend(numbered(2)).int()
    with pytest.raises(TypeError, match="64 bits"):
        buffer.update_priority(narrowed, 1)
    with pytest.raises(TypeError, match="64 bits"):
        buffer[narrowed]


def test_assigning_to_an_item_names_the_way_to_change_it(open_table):
    buffer = ReplayBuffer(open_table(signature={"reward": Spec((), "float32")}, mutable=["reward"]))
    index = buffer.extend(TensorDict(reward=torch.zeros(2), batch_size=[2]))
    with pytest.raises(TypeError, match=r"mutable=.*buffer\.handle\.update\(index, "):
        buffer[index] = buffer[index]
    buffer.handle.update(index, {"reward": torch.ones(2)})
    assert buffer[index]["reward"].tolist() == [1, 1]


def test_an_assignment_is_obeyed_or_refused(make_buffer):
    buffer = make_buffer(batch_size=2, eps=0)
    buffer.batch_size, buffer.beta, buffer.priority_key = 64, torch.tensor(1.0), ("next", "error")
    buffer.extend(numbered(2).set(("next", "error"), torch.tensor([1.0, 2.0])))
    batch = buffer.sample()
    assert len(batch) == 64 and set(batch["priority_weight"].tolist()) == {0.5, 1}
    for name in ("eps", "alpha", "reduction", "device", "transform", "handle", "storage", "shared"):
        with pytest.raises(AttributeError):
            setattr(buffer, name, None)
    for name, value in [("beta", -1), ("batch_size", 0), ("priority_key", None)]:
        with pytest.raises((TypeError, ValueError), match=name.replace("_", ".")):
            setattr(buffer, name, value)


def test_a_bad_argument_is_refused_before_anything_changes(make_buffer):
    buffer = make_buffer(batch_size=1)
    buffer.extend(numbered(2))
    for call in (
        lambda: buffer.sample(1, "no"),
        lambda: buffer.sample(include_info="no"),
        lambda: buffer.sample(wait=0.5),
        lambda: buffer.extend(numbered(2), update_priority=0),
        lambda: buffer.empty("no"),
        lambda: buffer.append_transform(print, invert="no"),
        lambda: buffer.loads("nowhere", allow_pickle="no"),
    ):
        with pytest.raises(TypeError, match="must be True or False"):
            call()
    with pytest.raises(ValueError, match="shares its table"):
        buffer.share(False)
    with pytest.raises(ValueError, match="eps must be at least 0"):
        ReplayBuffer(buffer.handle, eps=-1)
    assert (len(buffer), buffer.handle.info.num_sampled) == (2, 0)


def test_priorities_that_no_selector_reads_are_still_stored(make_buffer):
    buffer = make_buffer(selectors.Uniform())
    buffer.update_priority(buffer.extend(numbered(2)), [3, 4])
    assert priorities(buffer) == [3, 4]


def test_a_loop_that_is_left_loses_nothing_of_a_queue(serve):
    queue = serve(Table.queue("queue", 4, signature="infer")).attach("queue")
    buffer = ReplayBuffer(queue, batch_size=6, timeout=0)
    buffer.extend(numbered(8)[:4])
    with pytest.raises(DeadlineExceededError):
        next(iter(buffer))  # which has drawn the four, to make room
    buffer.extend(numbered(8)[4:])
    assert next(iter(buffer))["n"].tolist() == [0, 1, 2, 3, 4, 5]
    assert buffer.sample(2)["n"].tolist() == [6, 7]
