"""The programs of examples/offline, on files that the formats' own libraries write."""

import importlib.util
import runpy
import textwrap

import numpy as np
import pytest
from support import ROOT, run_python

from shmreplay import Spec, Transitions

FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")
EXAMPLES = ROOT / "examples" / "offline"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """`follow(name)` runs that program in `tmp_path`, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    namespaces = []

    def run(name):
        namespaces.append(runpy.run_path(EXAMPLES / name))
        return namespaces[-1]

    yield run
    for names in namespaces:
        if "server" in names:
            names["server"].stop()


def contents(handle):
    return handle.get(handle.keys()).data


def untidy(arrays):
    """The same data with flags as floats, scalars as `[n, 1]`, and float64 for float32."""

    def change(array):
        if array.dtype in (bool, np.float32):
            array = array.astype(np.float32 if array.dtype == bool else np.float64)
        return array[:, None] if array.ndim == 1 else array

    return {name: change(array) for name, array in arrays.items()}


def test_every_program_has_a_test_here():
    with open(__file__) as file:
        source = file.read()
    assert [path.name for path in EXAMPLES.glob("*.py") if f'"{path.name}"' not in source] == []


@pytest.mark.filterwarnings("ignore:.*is (set to )?None")  # Minari asks for an author, and more
def test_a_minari_data_set_goes_in_and_comes_back_out(follow, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    minari, gymnasium = pytest.importorskip("minari"), pytest.importorskip("gymnasium")
    env = gymnasium.make("CartPole-v1", max_episode_steps=15)
    env.action_space.seed(0)
    buffers = []
    for seed in range(8):
        observations, rows = [env.reset(seed=seed)[0]], []
        while not rows or not any(rows[-1][2:]):
            action = env.action_space.sample()
            observation, _, terminated, truncated, _ = env.step(action)
            observations.append(observation)
            rows.append((action, len(rows) / 4, terminated, truncated and not terminated))
        columns = dict(zip(FIELDS[1:], map(np.array, zip(*rows, strict=True)), strict=True))
        buffers.append(
            minari.data_collector.EpisodeBuffer(observations=np.array(observations), **columns)
        )
    assert {bool(buffer.terminations[-1]) for buffer in buffers} == {False, True}
    minari.create_dataset_from_buffers("cartpole/random-v0", buffers, env=env)

    replay = follow("minari_data_set.py")["replay"]
    assert len(replay) == sum(len(buffer.rewards) for buffer in buffers)
    assert contents(replay)["reward"][0] == pytest.approx(0.99 * 0.25 + 0.99**2 * 0.5)
    written = minari.load_dataset("cartpole/replayed-v0").iterate_episodes()
    for episode, buffer in zip(written, buffers, strict=True):
        for field in FIELDS:
            np.testing.assert_array_equal(getattr(episode, field), getattr(buffer, field))


@pytest.mark.filterwarnings("ignore:.*is (set to )?None")
def test_a_minari_data_set_of_nests_and_text(follow, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    minari, spaces = pytest.importorskip("minari"), pytest.importorskip("gymnasium.spaces")
    space = spaces.Dict(at=spaces.Tuple([spaces.Box(0, 9, (2,))] * 2), mission=spaces.Text(9))
    path = np.arange(8, dtype="float32").reshape(4, 2)
    observations = {"at": (path, path + 1), "mission": list("abcd")}
    columns = [0, 1, 0], [1.0, 2.0, 3.0], [False, False, True], [False] * 3
    buffer = minari.data_collector.EpisodeBuffer(
        observations=observations, **dict(zip(FIELDS[1:], map(np.array, columns), strict=True))
    )
    minari.create_dataset_from_buffers(
        "cartpole/random-v0", [buffer], observation_space=space, action_space=spaces.Discrete(2)
    )
    assert contents(follow("minari_data_set.py")["replay"])["observation"][
        "mission"
    ].tolist() == list("abc")
    (written,) = minari.load_dataset("cartpole/replayed-v0").iterate_episodes()
    np.testing.assert_equal(written.observations, observations)


def d4rl_arrays(endings):
    """Episodes of the given lengths and endings. Row n has the reward n."""
    random = np.random.default_rng(0)
    paths = [random.normal(size=(length + 1, 3)).astype("float32") for length, _ in endings]
    ending = np.array([how * (t == length - 1) for length, how in endings for t in range(length)])
    return {
        "observations": np.concatenate([path[:-1] for path in paths]),
        "next_observations": np.concatenate([path[1:] for path in paths]),
        "actions": random.normal(size=(len(ending), 2)).astype("float32"),
        "rewards": np.arange(len(ending), dtype="float32"),
        "terminals": ending == "terminal",
        "timeouts": ending == "timeout",
    }


def load_d4rl(follow, arrays):
    """Returns the table's handle, once a clean file and an untidy one have given the same."""
    h5py = pytest.importorskip("h5py")
    handles = []
    for variant in (arrays, untidy(arrays)):
        with h5py.File("hopper.hdf5", "w") as file:
            file.update(variant)
        handles.append(follow("d4rl_file.py")["replay"])
    np.testing.assert_equal(*map(contents, handles))
    return handles[0]


def test_extend_itself_takes_untidy_arrays(open_table):
    step = {"observation": Spec((3,), "float32"), "action": Spec((2,), "float32")}
    handle = open_table(signature=step, items=Transitions(2))
    arrays, tables = d4rl_arrays([(4, "terminal"), (5, "timeout")]), []
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    for variant in (arrays, untidy(arrays)):
        handle.reset()
        with handle.stream() as stream:
            assert len(stream.extend(*(variant[name] for name in names))) == 9
        tables.append(contents(handle))
    np.testing.assert_equal(*tables)


def test_a_d4rl_file_with_next_observations(follow):
    arrays = d4rl_arrays([(4, "terminal"), (5, "timeout"), (3, ""), (1, "timeout"), (2, "")])
    replay = load_d4rl(follow, arrays)
    data = contents(replay)
    for field in ("observation", "action", "reward", "next_observation"):
        np.testing.assert_array_equal(data[field], arrays[field + "s"])
    np.testing.assert_array_equal(data["bootstrap_discount"] == 0, arrays["terminals"])
    assert [len(run["rewards"]) for run in replay.episodes()] == [4, 5, 3, 1, 2]


def test_a_d4rl_file_without_next_observations(follow):
    arrays = d4rl_arrays(
        [(4, "terminal"), (1, "timeout"), (5, "timeout"), (1, "terminal"), (3, "")]
    )
    successors = arrays.pop("next_observations")
    replay = load_d4rl(follow, arrays)
    data = contents(replay)
    rows = data["reward"].astype(int)
    assert rows.tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 10, 11, 12]
    goes_on = data["bootstrap_discount"] != 0
    np.testing.assert_array_equal(goes_on, ~arrays["terminals"][rows])
    np.testing.assert_array_equal(data["observation"], arrays["observations"][rows])
    np.testing.assert_array_equal(data["next_observation"][goes_on], successors[rows][goes_on])
    assert [len(run["rewards"]) for run in replay.episodes()] == [4, 4, 1, 2]


@pytest.mark.parametrize("has_successors", [False, True])
def test_a_d4rl_file_without_timeouts(follow, has_successors):
    endings = [(4, "terminal"), (1000, "timeout"), (1000, "timeout"), (1000, "terminal"), (3, "")]
    arrays = d4rl_arrays(endings)
    if not has_successors:
        del arrays["next_observations"]
    expected = contents(load_d4rl(follow, arrays))
    del arrays["timeouts"]
    replay = load_d4rl(follow, arrays)
    np.testing.assert_equal(contents(replay), expected)
    lengths = [4, 1000, 1000, 1000, 3] if has_successors else [4, 999, 999, 1000, 2]
    assert [len(run["rewards"]) for run in replay.episodes()] == lengths


def test_a_dreamer_chunk_is_cut_at_its_episodes_and_at_the_length_in_its_name(follow, tmp_path):
    (tmp_path / "episodes").mkdir()
    chunk = {"image": np.zeros((8, 64, 64, 3), "uint8"), "action": np.zeros((8, 6))}
    chunk |= {"reward": np.arange(8), "is_first": np.arange(8) == 2, "is_terminal": np.zeros(8)}
    np.savez("episodes/20230101T000000F000000-a1-b2-5.npz", **chunk)
    runs = follow("dreamer_episodes.py")["replay"].episodes()
    assert [run["reward"].tolist() for run in runs] == [[0, 1], [2, 3, 4]]


def test_dreamer_episodes(follow, tmp_path):
    random = np.random.default_rng(0)
    episodes = [
        {
            "image": random.integers(256, size=(length, 64, 64, 3), dtype="uint8"),
            "action": random.normal(size=(length, 6)).astype("float32"),
            "reward": random.normal(size=length).astype("float32"),
            "is_first": np.arange(length) == 0,
            "is_terminal": np.arange(length) == length - 1,
        }
        for length in (66, 5, 64)
    ]
    (tmp_path / "episodes").mkdir()
    for change in (dict, untidy):
        for number, episode in enumerate(episodes):
            np.savez(f"episodes/{number}.npz", discount=episode["reward"], **change(episode))
        replay = follow("dreamer_episodes.py")["replay"]
        assert contents(replay).mask.sum(axis=1).tolist() == [64, 64, 64, 5, 64]
        np.testing.assert_equal(list(replay.episodes()), episodes)


def test_a_lerobot_file_gives_action_chunks(follow):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    episode = np.repeat([0, 1, 2], [20, 3, 17])
    action = np.arange(1, 241, dtype="float32").reshape(40, 6) / 7
    ahead = np.arange(40)[:, None] + np.arange(16)
    is_real = np.append(episode, np.full(16, -1))[ahead] == episode[:, None]
    for kind in (pyarrow.list_(pyarrow.float32(), 6), pyarrow.list_(pyarrow.float64())):
        columns = {
            "observation.state": pyarrow.array((-action).tolist(), kind),
            "action": pyarrow.array(action.tolist(), kind),
            "episode_index": episode,
        }
        parquet.write_table(pyarrow.table(columns), "file-000.parquet", row_group_size=15)
        names = follow("lerobot_file.py")
        assert (names["state"].shape, names["actions"].shape) == ((32, 6), (32, 16, 6))
        steps, mask = contents(names["replay"])
        np.testing.assert_array_equal(mask, is_real)
        np.testing.assert_array_equal(steps["state"][:, 0], -action)
        np.testing.assert_array_equal(steps["action"], action[ahead % 40] * is_real[..., None])


def test_hindsight_relabelling(follow):
    names = follow("hindsight.py")
    data, relabelled = names["data"], names["relabelled"]
    assert (data["reward"][~relabelled] == -1).all()
    reached_at_once = relabelled & (data["future_offset"] == 1)
    assert reached_at_once.any() and (data["reward"][reached_at_once] == 0).all()
    ahead = {}  # by position: the positions after it in its episode
    for run in names["replay"].episodes():
        path = run["next_observations"]["achieved_goal"].tolist()
        ahead |= {tuple(position): path[time:] for time, position in enumerate(path)}
    for row in np.flatnonzero(relabelled):
        later = ahead[tuple(data["next_observation"]["achieved_goal"][row].tolist())]
        goal = data["observation"]["desired_goal"][row].tolist()
        assert goal == later[data["future_offset"][row] - 1]


def test_pettingzoo_agents_come_and_go(follow):
    pettingzoo, spaces = pytest.importorskip("pettingzoo"), pytest.importorskip("gymnasium.spaces")
    # For each agent: when it arrives, and when it leaves. The game is cut off at time 6.
    stays = {"early": (0, 2), "late": (3, 5), "steady": (0, 9), "last": (5, 9)}

    class Shifts(pettingzoo.ParallelEnv):
        possible_agents = tuple(stays)

        def observation_space(self, agent):
            return spaces.Box(0, 9, (2,))

        def action_space(self, agent):
            return spaces.Discrete(3)

        def observe(self, agents):
            return {a: np.float32([list(stays).index(a), self.time]) for a in agents}

        def reset(self, seed=None, options=None):
            self.time, self.agents = 0, [agent for agent in stays if stays[agent][0] == 0]
            return self.observe(self.agents), {agent: {} for agent in self.agents}

        def step(self, actions):
            self.time += 1
            seen = self.agents + [agent for agent in stays if stays[agent][0] == self.time]
            terminated = {agent: stays[agent][1] == self.time for agent in seen}
            truncated = dict.fromkeys(seen, self.time == 6)
            self.agents = [agent for agent in seen if not (terminated[agent] or truncated[agent])]
            rewards = dict.fromkeys(seen, self.time / 2)
            return self.observe(seen), rewards, terminated, truncated, {a: {} for a in seen}

    server, replay = follow("pettingzoo_agents.py")["record"](Shifts())
    with server:
        runs = list(replay.episodes())
    assert len(runs) == 3 * len(stays)
    for run in runs:
        number = int(run["observations"][0, 0])
        arrives, leaves = list(stays.values())[number]
        times = range(arrives, min(leaves, 6))
        assert run["observations"].tolist() == [[number, time] for time in times]
        assert run["rewards"].tolist() == [(time + 1) / 2 for time in times]
        assert run["terminated"][-1] == (leaves <= 6)


@pytest.mark.slow
def test_a_jax_loop_and_importance_weights_inside_jit(monkeypatch):
    if importlib.util.find_spec("jax") is None:
        pytest.skip("needs jax")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiles sooner
    checks = """
        import numpy as np

        info, data = replay.get(replay.keys())
        assert len(replay) == 10 * 32 * ENVS and len(np.unique(info.priority)) > 100
        assert -50 < weights[0] < -1
        # Only an episode's end leaves the square, and one episode of each environment is left open.
        is_outside = np.abs(data["next_observation"]).max(axis=1) > 1
        assert (is_outside == (data["bootstrap_discount"] == 0)).all()
        starts = np.count_nonzero((data["observation"] == 0).all(axis=1))
        assert starts == replay.info.num_episodes

        @jax.jit
        def weigh(info, beta):
            return [info.importance_weights(beta, normalize=n) for n in (True, False)]

        info = batch.info
        for beta in (0.7, 0.0, -0.5):
            for found, normalize in zip(weigh(info, beta), (True, False)):
                assert found.dtype == "float32"
                expected = info.importance_weights(beta, normalize=normalize)
                np.testing.assert_allclose(found, expected, 1e-5)
        unlikely = info._replace(probability=info.probability * 1e-300)
        assert np.isfinite(weigh(unlikely, 1.0)[0]).all()
        assert type(jax.device_put(info).importance_weights(0.5)) is np.ndarray
        server.stop()
    """
    # In a process of its own, since JAX's threads do not survive the forks of other tests.
    run_python((EXAMPLES / "jax_loop.py").read_text() + textwrap.dedent(checks))
