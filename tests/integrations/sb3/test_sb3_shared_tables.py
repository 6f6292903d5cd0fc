"""The buffers for Stable-Baselines3 on a table that other processes use too."""

import numpy as np
import pytest
from support import run_python

pytest.importorskip("stable_baselines3")

import stable_baselines3 as sb3
from sb3_support import (
    GOALS,
    IMAGE,
    VECTOR,
    assert_same_batches,
    distinct_rows,
    each,
    ended,
    fill,
    in_a_child,
    make,
    noise,
    play,
    small,
)
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import VecNormalize

from shmreplay.errors import (
    DeadlineExceededError,
    SignatureError,
)
from shmreplay.integrations.sb3 import HerReplayBuffer, ReplayBuffer, shared_store


def with_halves(steps):
    """The steps, with actions that scaling does not round."""
    return [(obs, after, (actions > 0) / 2, *rest) for obs, after, actions, *rest in steps]


def test_a_learner_trains_on_what_another_process_collects(shared, tmp_path):
    actor = """
        import sys, shmreplay

        with shmreplay.attach(sys.argv[1]).stream() as stream:
            stream.start([20, 20, 20])
            stream.step([2, -1], 4, [21, 21, 21], False, False)
            stream.step([2, -1], 4, [22, 22, 22], False, False)
    """
    run_python(actor, f"{shared.name}/sums")
    options = {"replay_buffer_class": ReplayBuffer, "gamma": 0.5, **small()}
    table = shared.attach("sums")
    model = sb3.SAC("MlpPolicy", noise(VECTOR), replay_buffer_kwargs={"table": table}, **options)
    batch = model.replay_buffer.sample(100)
    rows = np.hstack([batch.observations[:, :1], batch.actions, batch.rewards, batch.discounts])
    assert set(map(tuple, rows.tolist())) == {(20, 1, -0.5, 6, 0.25), (21, 1, -0.5, 4, 0.5)}
    model.learn(36)
    assert table.info.num_sampled == 100 + 2 * 8
    assert 1 < abs(table.get(table.keys()[2:]).data["action"]).max() <= 2

    size = len(table)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert (len(table), model.replay_buffer.size()) == (size, -(-size // 3))
    model.replay_buffer_kwargs["table"] = "a table that has gone"
    model.save(tmp_path / "model")
    assert sb3.SAC.load(tmp_path / "model").predict(np.zeros(3))[0].shape == (2,)


@pytest.mark.parametrize("n_steps", [1, 3, 4])
def test_a_shared_table_gives_the_models_horizon_and_gamma_with_each_reward_clipped(
    n_steps, shared
):
    env = noise(VECTOR)
    steps, options = with_halves(ended(play(env, 18))), {"n_steps": n_steps, "gamma": 0.9}
    ours = make(ReplayBuffer, env, table=f"{shared.name}/myopic", **options)
    ours.reset()
    kind = buffers.NStepReplayBuffer if n_steps > 1 else buffers.ReplayBuffer
    theirs = fill(make(kind, env, **options if n_steps > 1 else {}), steps)
    assert_same_batches(fill(ours, steps), theirs)
    normalizer = VecNormalize(env, clip_reward=0.7)
    play(normalizer, 20)
    ours.gamma = theirs.gamma = 0.5
    assert_same_batches(ours, theirs, normalizer)


def test_hindsight_on_a_shared_table_gives_what_another_buffer_added(shared):
    env = noise(GOALS)
    steps = with_halves(ended(play(env, 8)))
    actor, learner = (
        make(HerReplayBuffer, env, env=env, table=f"{shared.name}/goals") for _ in range(2)
    )
    fill(actor, steps)
    assert_same_batches(learner, fill(make(sb3.HerReplayBuffer, env, env=env), steps), draws=5000)


def test_hindsight_names_what_a_shared_table_does_not_reach(shared):
    env = noise(GOALS)
    options = {"env": env, "goal_selection_strategy": "episode", "table": f"{shared.name}/goals"}
    with pytest.raises(ValueError, match=r"earlier goals.*Transitions\(before="):
        fill(make(HerReplayBuffer, env, **options), play(env, 1))


def test_a_rate_limiter_never_leaves_a_learner_waiting_for_itself(shared, monkeypatch):
    env, table = noise(VECTOR), shared.attach("ratio")
    steps = with_halves(play(env, 9))
    ours = fill(make(ReplayBuffer, env, 12, table=table), steps[:8])
    assert len(table) == 12
    with pytest.raises(DeadlineExceededError, match="held back this model's last 4 steps"):
        fill(ours, steps[8:])
    ours.sample(6)
    assert len(table) == 18
    fill(ours, steps[8:])
    ours.sample(12)
    added = distinct_rows(fill(make(buffers.ReplayBuffer, env), steps).sample(1000))
    stored = table.view(ours._reads(1, False)).get(table.keys()).data
    assert distinct_rows(ours._as_samples(stored, None)) == added
    ours.sample(9)
    monkeypatch.setattr(shared_store, "PATIENCE", 0.01)
    with pytest.raises(DeadlineExceededError, match="Nobody inserted"):
        ours.sample(3)


def test_steps_that_were_held_back_keep_their_values_and_their_episodes(shared):
    env = noise(VECTOR)
    steps = with_halves(ended(play(env, 9)) + ended(play(env, 9)))
    ours = make(ReplayBuffer, env, table=f"{shared.name}/queue")
    for obs, next_obs, *rest in steps:
        reused = each(np.copy, obs)
        ours.add(reused, next_obs, *rest)
        reused[:] = 0
    theirs = fill(make(buffers.NStepReplayBuffer, env, n_steps=2, gamma=0.5), steps)
    expected, found = distinct_rows(theirs.sample(3000)), {}
    for _ in range(3 * len(steps)):
        found |= distinct_rows(ours.sample(1))
    assert found.keys() == expected.keys()
    np.testing.assert_allclose(
        *([rows[key][0] for key in found] for rows in (found, expected)), 1e-5
    )


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_goes_on_adding_to_a_shared_table(shared):
    env, table = noise(VECTOR), shared.attach("steps")
    steps = with_halves(play(env, 9))
    ours = fill(make(ReplayBuffer, env, table=table), steps[:3])
    in_a_child(lambda: fill(ours, steps[6:]))
    assert_same_batches(fill(ours, steps[3:6]), fill(make(buffers.ReplayBuffer, env), steps))


@pytest.mark.parametrize(
    ("table", "space", "options", "message"),
    [
        ("plain", VECTOR, {}, "items=Transitions"),
        ("frames", VECTOR, {}, "stack_axis"),
        ("prioritized", VECTOR, {}, "samples by priority"),
        ("heap", VECTOR, {}, "samples by priority"),
        ("sums", VECTOR, {"n_steps": 3}, r"Transitions\(n_step=3\)"),
        ("steps", IMAGE, {}, "the model needs"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(shared, table, space, options, message):
    env = noise(space)
    with pytest.raises((ValueError, SignatureError), match=message):
        fill(make(ReplayBuffer, env, table=shared.attach(table), **options), play(env, 1))
