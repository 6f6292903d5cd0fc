"""The buffers for Stable-Baselines3, against its own and under its algorithms.

They are in one file, so that only one test process imports SB3.
"""

import copy
import gc
import lzma
import os
import pickle
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import make_table, run_python, with_own_mounts

sb3 = pytest.importorskip("stable_baselines3")

import torch  # noqa: E402
from gymnasium import spaces  # noqa: E402
from sb3_support import (  # noqa: E402
    GOALS,
    IMAGE,
    TORQUE,
    VECTOR,
    assert_same_batches,
    distinct_rows,
    each,
    fill,
    make,
    noise,
    parts,
    play,
)
from stable_baselines3.common import buffers  # noqa: E402
from stable_baselines3.common.vec_env import (  # noqa: E402
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)

from shmreplay import Server, Transitions, attach, rate_limiters, selectors  # noqa: E402
from shmreplay.errors import (  # noqa: E402
    DeadlineExceededError,
    OutOfSpaceError,
    SignatureError,
    TableNotFoundError,
)
from shmreplay.handle.transition_stream import TransitionStream  # noqa: E402
from shmreplay.integrations.sb3 import (  # noqa: E402
    HerReplayBuffer,
    ReplayBuffer,
    format_1,
    shared_store,
)

COLOUR = spaces.Box(0, 255, (20, 24, 3), "uint8")
DEPTH = spaces.Box(0, 9, (20, 24, 1), "float32")
FLAT_DEPTH = spaces.Box(0, 9, (20, 24), "float32")
KINDS = (ReplayBuffer, buffers.ReplayBuffer)
QUEUE = {
    "sampler": selectors.Fifo(),
    "max_times_sampled": 1,
    "rate_limiter": rate_limiters.Queue(9),
}
MIXED = spaces.Dict(
    {
        "arm.angle": spaces.Box(-1, 1, (2, 2), "float64"),
        "gear": spaces.Discrete(5),
        "keys": spaces.MultiBinary(3),
        "dials": spaces.MultiDiscrete([3, 4]),
    }
    | {dtype: spaces.Box(0, 100, (1,), dtype) for dtype in ("int8", "uint16", "uint64", "float16")}
)


@pytest.fixture(autouse=True)
def seeded():
    """A buffer takes its seed from NumPy's global generator."""
    np.random.seed(0)


def small():
    """Arguments for a quick model. They are made anew, since SAC changes its `policy_kwargs`."""
    sizes = {"buffer_size": 200, "batch_size": 8, "learning_starts": 30}
    return sizes | {"seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [8]}}


def with_halves(steps):
    """The steps, with actions that scaling does not round."""
    return [(obs, after, (actions > 0) / 2, *rest) for obs, after, actions, *rest in steps]


def ended(steps):
    """The steps, with a time limit at the last, so that no transition waits for more."""
    *first, (obs, next_obs, actions, rewards, _, infos) = steps
    infos = [info | {"TimeLimit.truncated": True} for info in infos]
    return [*first, (obs, next_obs, actions, rewards, np.ones(len(infos), bool), infos)]


@pytest.mark.parametrize(
    ("theirs", "observation_space", "action_space", "options"),
    [
        (buffers.ReplayBuffer, VECTOR, TORQUE, {}),
        (buffers.ReplayBuffer, spaces.Discrete(99), TORQUE, {"handle_timeout_termination": False}),
        (buffers.DictReplayBuffer, MIXED, spaces.Discrete(4), {}),
    ],
)
def test_batches_equal_sb3s_after_the_buffer_wraps(
    theirs, observation_space, action_space, options
):
    env = noise(observation_space, action_space)
    steps = play(env, 40) + play(env, 10)  # the second reset is one that `add` is not told of
    ours, theirs = (fill(make(kind, env, 62, **options), steps) for kind in (ReplayBuffer, theirs))
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    assert_same_batches(ours, theirs)


def test_n_step_batches_equal_sb3s_even_where_rewards_are_clipped():
    env = noise(VECTOR)
    steps, options = ended(play(env, 18)), {"n_steps": 3, "gamma": 0.9}
    ours = fill(make(ReplayBuffer, env, **options), steps)
    theirs = fill(make(buffers.NStepReplayBuffer, env, **options), steps)
    assert_same_batches(ours, theirs)
    normalizer = VecNormalize(env, clip_reward=0.7, clip_obs=1.0)
    play(normalizer, 20)
    assert_same_batches(ours, theirs, normalizer)

    for buffer in (ours, theirs):
        buffer.reset()
    with pytest.raises(ValueError, match="empty"):
        ours.sample(1)
    obs, next_obs, actions, rewards, _, _ = steps[0]
    unfinished = [(obs, next_obs, actions, rewards, np.zeros(3, bool), [{}] * 3)]
    assert_same_batches(fill(ours, unfinished), fill(theirs, unfinished))


@pytest.mark.parametrize(
    ("space", "theirs", "options"),
    [
        (IMAGE, buffers.NStepReplayBuffer, {"n_steps": 2}),
        (spaces.Dict({"front.rgb": IMAGE, "joints": VECTOR}), buffers.DictReplayBuffer, {}),
        (spaces.Dict(colour=COLOUR, depth=DEPTH), buffers.DictReplayBuffer, {}),
        (spaces.Dict(depth=DEPTH, rgb=COLOUR, flat=FLAT_DEPTH), buffers.DictReplayBuffer, {}),
    ],
)
def test_stacked_frames_come_back_whole_and_are_stored_once(space, theirs, options, caplog):
    env = VecTransposeImage(VecFrameStack(noise(space), 4))
    steps = ended(play(env, 12))
    ours = fill(make(ReplayBuffer, env, frame_stack=4, compress=True, **options), steps)
    assert_same_batches(ours, fill(make(theirs, env, **options), steps), draws=500)
    assert not caplog.records
    frame_bytes = sum(part.nbytes for part in parts(space.sample()).values() if part.ndim > 1)
    frames = ours._store.table._attached().core.usage()["compressed_raw_bytes"] / frame_bytes
    assert 36 < frames <= 36 + sum(step[4].sum() for step in steps)


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("copy_info_dict", [False, True])
def test_hindsight_batches_equal_sb3s(copy_info_dict, strategy):
    env = noise(GOALS, n_envs=2)
    steps, options = play(env, 16), {"env": env, "copy_info_dict": copy_info_dict}
    options["goal_selection_strategy"] = strategy
    ours = make(HerReplayBuffer, env, **options)
    with pytest.raises(RuntimeError, match="end of the first episode"):
        ours.sample(1)
    theirs = fill(make(sb3.HerReplayBuffer, env, **options), steps)
    assert_same_batches(fill(ours, steps), theirs, draws=5000)
    normalizer = VecNormalize(env)
    play(normalizer, 10)
    assert_same_batches(ours, theirs, normalizer, draws=5000)
    stored = {goal.tobytes() for step in steps for goal in step[0]["desired_goal"]}
    goals = ours.sample(10).observations["desired_goal"].numpy()
    assert [goal.tobytes() in stored for goal in goals] == [True] * 2 + [False] * 8


def counted_episode(length):
    """One environment's steps, whose goals and bonuses count them. The last is terminal."""
    seen = [dict.fromkeys(GOALS, np.full((1, 3), time, np.float32)) for time in range(length + 1)]
    return [
        (
            seen[time],
            seen[time + 1],
            np.zeros((1, 2)),
            [-1],
            [time + 1 == length],
            [{"bonus": time}],
        )
        for time in range(length)
    ]


@pytest.mark.parametrize("how", ["argument", "assignment", "pickle", "shared"])
def test_the_episode_strategy_gives_every_step_every_goal_as_often(how, shared):
    env = noise(GOALS, n_envs=1)
    options = {} if how == "assignment" else {"goal_selection_strategy": "episode"}
    if how == "shared":
        options["table"] = f"{shared.name}/whole episodes"
    ours = make(HerReplayBuffer, env, env=env, **options)
    ours.goal_selection_strategy, ours.her_ratio = "episode", 1
    fill(ours, counted_episode(5))
    if how == "pickle":
        ours.goal_selection_strategy = "final"
        ours = pickle.loads(pickle.dumps(ours))
        ours.set_env(env)
        ours.goal_selection_strategy = "episode"
    seen = ours.sample(25_000).observations
    pairs = (5 * seen["observation"] + seen["desired_goal"] - 1)[:, 0].long()
    counts = np.bincount(pairs, minlength=25)
    assert len(counts) == 25
    assert ((counts - 1000) ** 2 / 1000).sum() < 60  # chi-square, with 24 degrees of freedom
    if how == "shared":
        with pytest.raises(ValueError, match=r"more than the 5 steps.*before="):
            fill(ours, counted_episode(6)).sample(1000)


@pytest.mark.parametrize("is_shared", [False, True])
def test_hindsight_with_n_steps_computes_each_steps_reward_for_the_new_goal(is_shared, shared):
    env = noise(GOALS, n_envs=1)
    options = {"table": f"{shared.name}/more goals"} if is_shared else {"copy_info_dict": True}
    ours = make(HerReplayBuffer, env, env=env, n_steps=3, gamma=0.5, **options)
    batch = fill(ours, counted_episode(6)).sample(500)
    now, goal = (batch.observations[name][:, 0].int() for name in ("observation", "desired_goal"))
    columns = [batch.next_observations["observation"][:, :1], batch.dones, batch.discounts]
    found = np.hstack([*columns, batch.rewards]).tolist()
    for row, (first, goal_time) in enumerate(zip(now.tolist(), goal.tolist(), strict=True)):
        times = range(first, min(first + 3, 6))
        rewards = [
            3 * (t + 1 - goal_time) + t * (not is_shared) if row >= 100 else -1 for t in times
        ]
        total = sum(0.5**delay * reward for delay, reward in enumerate(rewards))
        assert found[row] == [times.stop, times.stop == 6, 0.5 ** len(times), total]
    assert len(set(zip(now[100:].tolist(), goal[100:].tolist(), strict=True))) == 21


@pytest.mark.parametrize(
    ("achieved", "desired"),
    [("float32", "int64"), ("float64", "float32"), ("int16", "float32"), ("int64", "uint8")],
)
def test_hindsight_goals_of_two_dtypes_are_as_in_sb3(achieved, desired):
    goals = {"achieved_goal": achieved, "desired_goal": desired}
    space = spaces.Dict({name: spaces.Box(0, 99, (2,), dtype) for name, dtype in goals.items()})
    env = noise(space, n_envs=1)
    steps = ended(play(env, 8))
    kinds = (HerReplayBuffer, sb3.HerReplayBuffer)
    assert_same_batches(*(fill(make(kind, env, env=env), steps) for kind in kinds), draws=3000)


def test_a_pickle_holds_the_data_and_the_open_episodes():
    env = noise(VECTOR)
    steps = ended(play(env, 18))
    saved = fill(make(ReplayBuffer, env, n_steps=4), steps[:9])
    assert saved._store.has_waiting_steps()
    pickled = pickle.dumps(saved, pickle.HIGHEST_PROTOCOL)
    theirs = fill(make(buffers.NStepReplayBuffer, env, n_steps=4), steps)
    assert_same_batches(fill(saved, steps[9:]), theirs)
    del saved
    assert_same_batches(fill(pickle.loads(pickled), steps[9:]), theirs)


def test_a_loaded_hindsight_buffer_goes_on_with_its_episodes_or_truncates_them():
    env = noise(GOALS)
    steps = play(env, 14)
    ours, theirs = (
        fill(make(kind, env, env=env), steps[:7]) for kind in (HerReplayBuffer, sb3.HerReplayBuffer)
    )
    ours = copy.deepcopy(ours)
    with pytest.raises(RuntimeError, match="set_env"):
        ours.sample(1)
    ours.set_env(env)
    for buffer in (ours, theirs):
        fill(buffer, steps[7:])
        with pytest.warns(UserWarning, match="will be truncated"):
            buffer.truncate_last_trajectory()
    assert_same_batches(ours, theirs, draws=10_000)


def test_the_first_releases_pickles_load():
    """The file has both classes, each with an open episode, and must load for ever as it is."""
    with (Path(__file__).parent / "buffers-format-1.pickle").open("rb") as file:
        n_step, hindsight = pickle.load(file)
    n_step.add(np.array([[3.0]]), np.array([[4.0]]), np.array([1]), [8.0], [True], [{}])
    batch = n_step.sample(200)
    rows = np.hstack([batch.observations, batch.rewards, batch.dones, batch.discounts]).tolist()
    expected = {(0, 2, 0, 0.25), (1, 4, 0, 0.25), (2, 8, 1, 0.25), (3, 8, 1, 0.5)}
    assert set(map(tuple, rows)) == expected
    hindsight.set_env(noise(hindsight.observation_space))
    with pytest.warns(UserWarning, match="will be truncated"):
        hindsight.truncate_last_trajectory()
    assert set(hindsight.sample(200).observations["achieved_goal"][:, 0].tolist()) == {0, 1, 2}


@pytest.mark.parametrize("items_at_once", [1, 1024])
@pytest.mark.parametrize(
    "case",
    [
        *("single steps", "n-step", "n-step, wrapped", "n-step stacks", "n-step dict"),
        *("two axes", "hindsight"),
    ],
)
def test_pickles_of_format_1_give_what_a_new_buffer_gives(case, items_at_once, monkeypatch):
    """The file has each case's pickle, the steps that went into it, and some that came next."""
    monkeypatch.setattr(format_1, "_ITEMS_AT_ONCE", items_at_once)
    with lzma.open(Path(__file__).with_name("buffers-format-1-with-steps.pickle.xz")) as file:
        saved = pickle.load(file)[case]
    old = pickle.loads(pickle.dumps(pickle.loads(saved["pickled"])))
    env = noise(old.observation_space, n_envs=old.n_envs)
    options = {"n_steps": old.n_steps, "gamma": old.gamma}
    if case == "hindsight":
        old.set_env(env)
        options |= {"env": env, "copy_info_dict": True}
    new = fill(make(type(old), env, old.buffer_size * old.n_envs, **options), saved["added"])
    assert_same_batches(old, new, draws=4000)
    assert len(old._store) == len(new._store)
    later = ended(saved["later"])
    assert_same_batches(fill(old, later), fill(new, later), draws=6000)


def test_an_interrupted_add_never_joins_the_wrong_observations(monkeypatch):
    env = noise(VECTOR)
    steps = play(env, 6)
    ours = fill(make(ReplayBuffer, env), steps[:2])
    store_step = TransitionStream.step

    def interrupted(*arguments, **options):
        store_step(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TransitionStream, "step", interrupted)
        fill(ours, steps[2:3])
    assert_same_batches(fill(ours, steps[2:]), fill(make(buffers.ReplayBuffer, env), steps))


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize(
    ("algorithm", "kind", "make_env", "options"),
    [
        (
            sb3.DQN,
            ReplayBuffer,
            lambda: VecFrameStack(noise(IMAGE, spaces.Discrete(3)), 2),
            {"optimize_memory_usage": True, "replay_buffer_kwargs": {"frame_stack": 2}},
        ),
        (
            sb3.SAC,
            ReplayBuffer,
            lambda: VecNormalize(noise(spaces.Dict(joints=VECTOR))),
            {"replay_buffer_kwargs": {"n_steps": 3}},
        ),
        (sb3.TD3, HerReplayBuffer, lambda: noise(GOALS), {}),
    ],
)
def test_algorithms_train_save_and_resume(algorithm, kind, make_env, options, tmp_path):
    env = make_env()
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    model = algorithm(policy, env, replay_buffer_class=kind, **small(), **options).learn(48)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model = algorithm.load(tmp_path / "model", env)
    model.load_replay_buffer(tmp_path / "buffer")
    updates = model._n_updates
    model.learn(48)
    assert type(model.replay_buffer) is kind
    assert model.replay_buffer.size() == 32
    assert model._n_updates > updates > 0


def sac(env=None, kind=ReplayBuffer, **options):
    return sb3.SAC("MlpPolicy", env or noise(VECTOR), replay_buffer_class=kind, **small() | options)


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize("options", [{"n_steps": 3}, {"replay_buffer_kwargs": {"n_steps": 3}}])
def test_the_buffer_takes_the_models_gamma_and_n_steps(options, tmp_path):
    class Subclass(ReplayBuffer):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)

    env = noise(VECTOR)
    steps = ended(play(env, 12))
    theirs = fill(sac(kind=None, gamma=0.9, n_steps=3).replay_buffer, steps)
    model = sac(kind=Subclass, gamma=0.9, **options)
    assert_same_batches(fill(model.replay_buffer, steps), theirs)

    sac(gamma=0.5, **options).save(tmp_path / "model")
    model = sb3.SAC.load(tmp_path / "model", env, gamma=0.9)
    assert_same_batches(fill(model.replay_buffer, steps), theirs)
    (tmp_path / "buffer").write_bytes(pickle.dumps(fill(make(ReplayBuffer, env, n_steps=3), steps)))
    model.load_replay_buffer(tmp_path / "buffer")
    assert_same_batches(model.replay_buffer, theirs)


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_a_model_that_disagrees_with_its_buffer_is_not_built(shared):
    sums = f"{shared.name}/sums"
    for options, keywords, message in [
        ({"gamma": 0.9}, {"n_steps": 3, "gamma": 0.8}, "gamma=0.9, and its buffer gamma=0.8"),
        ({"n_steps": 3}, {"n_steps": 2}, "n_steps=3, and its buffer n_steps=2"),
        ({"gamma": 0.5, "n_steps": 3}, {"table": sums}, r"Transitions\(n_step=3\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            sac(replay_buffer_kwargs=keywords, **options)


@pytest.mark.parametrize("count", [5, 27])
@pytest.mark.parametrize("names", [("pos", "full"), ("full", "pos"), ("full",)])
def test_clearing_pos_and_full_drops_the_steps_that_sb3_drops(count, names):
    env = noise(VECTOR)
    steps = play(env, count + 3)
    both = [fill(make(kind, env), steps[:count]) for kind in KINDS]
    for buffer in both:
        for name in names:
            setattr(buffer, name, {"pos": 0, "full": False}[name])
        fill(buffer, steps[count:])
    assert both[0].size() == both[1].size()
    assert_same_batches(*both)


def test_other_assignments_are_obeyed_or_refused(shared):
    env, goal_env = noise(VECTOR), noise(GOALS)
    steps = ended(play(env, 12))
    ours = make(ReplayBuffer, env, 3)
    ours.buffer_size, ours.n_steps, ours.device = 20, 3, "cpu"
    fill(ours, steps).gamma = 0.5
    theirs = fill(make(buffers.NStepReplayBuffer, env, n_steps=3, gamma=0.5), steps)
    hindsight = fill(make(HerReplayBuffer, goal_env, env=goal_env), play(goal_env, 1))
    sharing = make(ReplayBuffer, env, table=f"{shared.name}/steps")
    for buffer, values in [
        (ours, {"pos": 3, "full": True, "n_steps": 2, "buffer_size": 5, "n_envs": 1, "gamma": 2}),
        (ours, {"rewards": 0, "dones": 0, "_get_samples": 0, "observation_space": IMAGE}),
        (ours, {"handle_timeout_termination": "no", "optimize_memory_usage": None}),
        (hindsight, {"goal_selection_strategy": "episode", "copy_info_dict": True, "her_ratio": 2}),
        (hindsight, {"n_steps": 2, "ep_length": 0}),
        (sharing, {"pos": 0, "full": False, "gamma": None, "n_steps": 2, "buffer_size": 5}),
    ]:
        for name, value in values.items():
            with pytest.raises((AttributeError, TypeError, ValueError), match=name):
                setattr(buffer, name, value)
    assert_same_batches(ours, theirs)
    hindsight.n_sampled_goal = 1
    assert hindsight.her_ratio == 0.5
    ours.to_torch = lambda array: torch.tensor(array).double()
    assert ours.sample(1).rewards.dtype == torch.float64
    ours.optimize_memory_usage = True
    with pytest.raises(TypeError, match="no array 'dones'"):
        ours.dones[0] = True


def in_a_child(work, meanwhile=lambda: None):
    """Forks, and runs `work` in the child once the parent has run `meanwhile`."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(reading, 1)
            work()
            gc.collect()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    try:
        meanwhile()
    finally:
        os.write(writing, b"!")
        os.close(reading)
        os.close(writing)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("action", ["add", "reset", "assign", "add after the parent"])
def test_a_forked_child_has_a_buffer_of_its_own(action):
    env = noise(VECTOR)
    steps = ended(play(env, 16))
    kinds = (ReplayBuffer, buffers.NStepReplayBuffer)
    both = [fill(make(kind, env, n_steps=3), steps[:8]) for kind in kinds]

    def go_on():
        assert_same_batches(*(fill(buffer, steps[8:]) for buffer in both))

    def child():
        for buffer in both:
            if action == "reset":
                buffer.reset()
            elif action == "assign":
                buffer.pos, buffer.full = 0, False
        go_on()
        del both[0]

    def late_child():
        for call in (go_on, lambda: both[0].sample(1)):
            with pytest.raises(RuntimeError, match="changed this replay buffer since the fork"):
                call()
        for buffer in both:
            buffer.reset()
        child()

    if action == "add after the parent":
        in_a_child(late_child, go_on)
        assert_same_batches(*both)
    else:
        in_a_child(child)
        go_on()


def test_deep_copies_are_snapshots_that_pass_one_server_on():
    env = noise(VECTOR)
    steps = play(env, 40)
    ours, theirs = (fill(make(kind, env), steps[:10]) for kind in KINDS)
    gc.collect()
    before, started = set(psutil.Process().children()), set()
    for first in (10, 20, 30):
        copies = copy.deepcopy([ours, theirs])  # drops the last copy, as parallel training does
        for buffer in (ours, theirs):
            fill(buffer, steps[first : first + 10])
        assert_same_batches(*(fill(twin, steps[:1]) for twin in copies))
        assert_same_batches(ours, theirs)
        started |= set(psutil.Process().children()) - before
    assert len(started) == 1
    del copies, ours, buffer
    assert not any(server.is_running() for server in started)


def test_a_saved_model_loads_without_shmreplay(tmp_path):
    sac(replay_buffer_kwargs={"frame_stack": 3}).save(tmp_path / "model")
    program = """
        import sys
        sys.modules["shmreplay"] = None
        from stable_baselines3 import SAC

        plain = {"replay_buffer_class": None, "replay_buffer_kwargs": {}, "n_steps": 1}
        SAC.load(sys.argv[1], custom_objects=plain).predict([0, 0, 0])
    """
    run_python(program, tmp_path / "model")


TRAINER = """
    import os, signal, sys
    import numpy as np
    from stable_baselines3 import DQN
    from shmreplay import OutOfSpaceError
    from shmreplay.integrations.sb3 import ReplayBuffer

    np.random.seed(0)
    sys.path.insert(0, sys.argv[1])
    from sb3_support import IMAGE, noise, spaces

    def new_model(**keywords):
        env, sizes = noise(IMAGE, spaces.Discrete(2), 1), {"net_arch": [2]}
        return DQN("MlpPolicy", env, buffer_size=50_000, policy_kwargs=sizes,
                   replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=keywords)

    def add(model, count):
        frames = np.random.randint(0, 256, (count + 1, 1, 1, 36, 36), np.uint8)
        for before, after in zip(frames, frames[1:]):
            model.replay_buffer.add(before, after, [0], [1], [False], [{}])

    def reload(model):
        size = len(model.replay_buffer._store)
        model.save_replay_buffer(sys.argv[2])
        model.load_replay_buffer(sys.argv[2])
        model.replay_buffer.sample(1)
        assert len(model.replay_buffer._store) == size > 500
"""


def trainer(program, tmp_path):
    return TRAINER + program, Path(__file__).parent, tmp_path / "buffer.pkl"


@pytest.mark.parametrize("fills_its_room", [False, True])
def test_a_buffer_is_saved_and_loaded_with_a_full_tmpdir_and_no_second_room(
    fills_its_room, tmp_path
):
    (small_folder := tmp_path / "small").mkdir()
    program = f"""
    model = new_model(compress=True)
    try:
        add(model, {40_000 if fills_its_room else 15_000})
    except OutOfSpaceError:
        print("full")
    reload(model)
    assert not any("shmreplay" in name for name in os.listdir(os.environ["TMPDIR"]))
    """
    prefix = with_own_mounts(**{str(small_folder): "64k", "/dev/shm": "40m"})
    environment = os.environ | {"TMPDIR": str(small_folder)}
    result = run_python(*trainer(program, tmp_path), prefix=prefix, env=environment)
    assert ("full" in result.stdout) == fills_its_room


def test_a_handler_saves_the_buffer_after_sigterm_to_the_whole_job(tmp_path):
    program = """
    import psutil

    model = new_model()
    add(model, 1000)
    [server] = psutil.Process().children()

    def save(*_):
        try:
            server.wait(1)  # a server that ends on the signal has ended by then
        except psutil.TimeoutExpired:
            pass
        reload(model)
        print("saved")

    signal.signal(signal.SIGTERM, save)
    server.terminate()
    signal.raise_signal(signal.SIGTERM)
    """
    assert "saved" in run_python(*trainer(program, tmp_path)).stdout


def test_its_server_is_private_seeded_and_lasts_from_the_first_add_until_it_is_dropped():
    gc.collect()
    before = set(psutil.Process().children())
    env = noise(VECTOR)
    steps, batches = play(env, 5), []
    for _ in range(2):
        np.random.seed(1)
        ours = pickle.loads(pickle.dumps(make(ReplayBuffer, env)))
        assert set(psutil.Process().children()) <= before
        batches.append(fill(ours, steps).sample(20).rewards.tolist())
        assert len(set(psutil.Process().children()) - before) == 1
        with pytest.raises(TableNotFoundError):
            attach("sb3", timeout=0)
        del ours
    assert set(psutil.Process().children()) <= before
    assert batches[0] == batches[1]


def test_what_cannot_work_is_refused_with_a_remedy():
    env, goal_env = noise(VECTOR), noise(GOALS)
    for options, message in [
        ({"goal_selection_strategy": "random"}, "must be 'future', 'final' or 'episode'"),
        ({"n_sampled_goal": -1}, "n_sampled_goal"),
        ({"table": "replay", "compress": True}, "the table decides"),
        ({"stack_axis": 0}, "needs a frame_stack"),
        ({"frame_stack": 2}, "has shape .* cannot hold 2 frames; .* n_stack"),
        ({"frame_stack": 3, "stack_axis": 1}, "axis 1 cannot hold"),
        ({"gamma": 2}, "gamma"),
    ]:
        with pytest.raises(ValueError, match=message):
            make(HerReplayBuffer, goal_env, env=goal_env, **options)
    with pytest.raises(ValueError, match="desired_goal"):
        make(HerReplayBuffer, env, env=env)
    with pytest.raises(TypeError, match=r"server\.attach"):
        make(ReplayBuffer, env, table=make_table())
    with pytest.raises(TypeError, match="buffer_size"):
        make(ReplayBuffer, env, 0.5)
    with pytest.raises(TypeError, match="override sample"):
        make(type("Augmenting", (ReplayBuffer,), {"_get_samples": lambda *_: None}), env)
    with pytest.raises(AttributeError, match="call sample"):
        make(ReplayBuffer, env).observations  # noqa: B018
    with pytest.raises(ValueError, match=r"must have shape \(3, 3\)"):
        fill(make(ReplayBuffer, env), play(noise(IMAGE), 1))
    huge = noise(spaces.Box(0, 255, (1000, 1000), "uint8"), n_envs=1)
    with pytest.raises(OutOfSpaceError, match="buffer_size"):
        fill(make(ReplayBuffer, huge, 10**7), play(huge, 1))


@pytest.fixture(scope="module")
def shared():
    step = {"observation": VECTOR, "action": TORQUE}
    one_step = {"signature": step, "items": Transitions()}
    tables = [
        make_table("steps", **one_step),
        make_table("sums", step, items=Transitions(2, 0.5)),
        make_table("ratio", rate_limiter=rate_limiters.SampleToInsertRatio(1, 6, 6), **one_step),
        make_table(
            "goals", step | {"observation": GOALS}, items=Transitions(future="achieved_goal")
        ),
        *(
            make_table(name, step | {"observation": GOALS}, items=Transitions(future="", before=5))
            for name in ("more goals", "whole episodes")
        ),
        make_table("prioritized", sampler=selectors.Prioritized(0.6), **one_step),
        make_table("heap", sampler=selectors.MaxHeap(), **one_step),
        make_table("queue", step, items=Transitions(2, 0.5), **QUEUE),
        make_table("plain", step),
        make_table("frames", step, items=Transitions(frame_stack=2)),
        make_table("myopic", step, items=Transitions(4, discount=0)),
    ]
    with Server(tables) as server:
        yield server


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
