"""Views in `ReplayDataset` and in the TorchRL buffer."""

import pickle

import numpy as np
import pytest
from support import NUMBER, make_table

from shmreplay import At, Goal, Later, Server, Spec, Transitions, Windows, mix

torch = pytest.importorskip("torch")

from shmreplay.integrations.torch import ReplayDataset  # noqa: E402

CHUNK = {"now": At("time"), "actions": At("time", range(-1, 3), mask=True)}


@pytest.fixture(scope="module")
def server():
    step = {"time": NUMBER, "words": Spec((None,), "int32")}
    tables = [
        make_table("windows", step, items=Windows(3, before=1)),
        make_table(
            "goals", {"observation": NUMBER, "action": NUMBER}, items=Transitions(future="")
        ),
        make_table("inferred", "infer"),
    ]
    with Server(tables) as server:
        times = np.arange(6)
        with server.attach("windows").stream() as stream:
            stream.extend({"time": times, "words": [[7] * time for time in times]})
        with server.attach("goals").stream() as stream:
            stream.extend(times, times, times, times + 1, times == 5, times < 0)
        yield server


def assert_chunks(now, actions, mask):
    times = now[:, None] + torch.arange(-1, 3)
    assert torch.equal(actions, times.clamp(min=0))
    assert torch.equal(mask, times >= 0)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("is_mix", [False, True])
def test_a_dataset_gives_a_views_data(server, prefetch, is_mix):
    table = mix({server.attach("windows"): 1}) if is_mix else server.attach("windows")
    view = table.view(CHUNK | {"said": At("words", 1)})
    dataset = pickle.loads(
        pickle.dumps(ReplayDataset(view, 20, prefetch=prefetch, fill={"said": 0}))
    )
    data = next(iter(dataset)).data
    assert_chunks(data["now"], *data["actions"])
    assert torch.equal(data["said"].steps.sum(1), 7 * (data["now"] + 1))
    with pytest.raises(ValueError, match="fill names 'words'"):
        ReplayDataset(view, 20, fill={"words": 0})


def test_a_dataset_keeps_a_goals_type(server):
    goal = next(
        iter(ReplayDataset(server.attach("goals").view(Later("observation", discount=1)), 4))
    )
    assert isinstance(goal.data, Goal)
    assert torch.equal(goal.data.value, torch.full((4,), 6))


def test_the_torchrl_buffer_gives_a_views_data(server):
    pytest.importorskip("torchrl")
    from tensordict import TensorDict

    from shmreplay.integrations.torchrl import ReplayBuffer

    windows = server.attach("windows")
    buffer = pickle.loads(pickle.dumps(ReplayBuffer(windows.view(CHUNK), batch_size=20)))
    for batch in (buffer.sample(), next(iter(buffer)), buffer[:]):
        assert batch.batch_dims == 1
        assert_chunks(batch["now"], batch["actions", "steps"], batch["actions", "mask"])
    assert ReplayBuffer(windows.view({"time": "time"})).sample(2).shape == (2, 3)
    padded = ReplayBuffer(windows.view({"t": At("time", [-1, 0])}), item_ndim=1)
    assert padded.sample(2).shape == (2, 2)

    later = server.attach("goals").view({"goal": Later("observation", discount=1)})
    assert ReplayBuffer(later).sample(2)["goal", "value"].tolist() == [6, 6]

    renamed = ReplayBuffer(server.attach("inferred").view({"a": "next.b"}))
    renamed.extend(TensorDict({"a": torch.zeros(2), "next": {"b": torch.ones(2)}}, [2]))
    assert renamed.sample(3)["a"].tolist() == [1, 1, 1]
