"""Any space, and a reward for each agent, reach the table in every autoreset mode.

Most of these run a worker's loop in this process, which spares an interpreter for each case.
"""

import copy
import functools

import numpy as np
import pytest
from support import make_table

gymnasium = pytest.importorskip("gymnasium")

from counting import Counting, record, vector  # noqa: E402
from gymnasium import spaces  # noqa: E402
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper  # noqa: E402

from shmreplay import Episodes, Ragged, Server, SignatureError, Spec, Transitions  # noqa: E402
from shmreplay.integrations.gymnasium import Collector  # noqa: E402
from shmreplay.integrations.gymnasium.resets import autoreset_mode  # noqa: E402

MODES = [None, *AutoresetMode]
BOX, ANY = spaces.Box(-1, 1, (2,), np.float32), Spec((), object)
GRAPH = spaces.Graph(BOX, spaces.Discrete(3))


class Mission(gymnasium.Space):
    """Another library's space, with no shape."""

    def sample(self, mask=None, probability=None):
        return {"goal": f"door {self.np_random.integers(99)}", "at": self.np_random.random(2)}

    def __eq__(self, other):
        return isinstance(other, Mission)


class Point(Mission):
    """Another library's space, with a shape."""

    def __init__(self):
        super().__init__((2,), np.float64)

    def sample(self, mask=None, probability=None):
        return self.np_random.random(2)


class Sentences(gymnasium.Space):
    """Like Minigrid's MissionSpace: no shape, and the dtype str."""

    def __init__(self):
        super().__init__(dtype=str)

    def sample(self, mask=None, probability=None):
        return f"open door {self.np_random.integers(99)}"

    def __eq__(self, other):
        return isinstance(other, Sentences)


class Sampling(gymnasium.Env):
    """Observes samples of the space, in episodes of the given length, and logs its transitions."""

    def __init__(self, space, length, log):
        self.observation_space, self.action_space = copy.deepcopy(space), space
        self.observation_space.seed(length)
        self.length, self.log = length, log

    def reset(self, *, seed=None, options=None):
        self.age, self.observation = 0, self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        before, self.observation = self.observation, self.observation_space.sample()
        self.log.append([before, action, self.observation])
        self.age += 1
        return self.observation, 0.0, self.age == self.length, False, {}


def environment(make, mode):
    """Episodes of 2 steps and, in a vector environment, of 3."""
    if mode is None:
        return make(2)
    return SyncVectorEnv([functools.partial(make, length) for length in (2, 3)], True, "same", mode)


def run(handle, env, calls=7):
    episodes = record(handle, env, calls)
    return [handle.get([key]).data for key in handle.keys()], episodes  # noqa: SIM118


def plain(value):
    if isinstance(value, dict):
        return [(key, plain(value[key])) for key in sorted(value)]
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return list(map(plain, value)) if isinstance(value, list | tuple | Ragged) else value


def row(batch, index):
    if isinstance(batch, dict):
        return {key: row(part, index) for key, part in batch.items()}
    return [row(part, index) for part in batch] if isinstance(batch, tuple) else batch[index]


# Each space, with a declaration that is the space itself, or the one that its error gives.
SPACES = {
    "graph": (GRAPH, ANY),
    "one of": (spaces.OneOf([BOX, spaces.Discrete(4)]), ANY),
    "sequences": (spaces.Sequence(spaces.Sequence(BOX)), ANY),
    "sequence of dicts": (spaces.Sequence(spaces.Dict(at=BOX)), ANY),
    "foreign": (Mission(), ANY),
    "foreign by field": (Mission(), {"goal": Spec((), str), "at": Spec((2,), "float64")}),
    "graph in a dict": (spaces.Dict(graph=GRAPH, at=BOX), {"graph": ANY, "at": BOX}),
    "whole dict": (spaces.Dict(graph=GRAPH, pair=spaces.Tuple([BOX, BOX])), ANY),
    "tuple as an array": (spaces.Tuple([spaces.Discrete(99)] * 2), Spec((2,), "int64")),
    "point": (Point(), Point()),
    "sequence": (spaces.Sequence(BOX, stack=True),) * 2,
    "mission": (spaces.Dict(mission=Sentences(), at=BOX),) * 2,
    "text": (spaces.Dict(note=spaces.Text(9), at=BOX),) * 2,
}
FIELDS = ("observation", "action", "next_observation")
INFERABLE = ("point", "mission", "text", "tuple as an array")


@pytest.fixture(scope="module")
def server():
    tables = [make_table("none", None)]
    tables += [make_table(f"{name} inferred", "infer") for name in INFERABLE]
    for name, (_, declared) in SPACES.items():
        step = dict.fromkeys(FIELDS, declared)
        tables += [
            make_table(f"{name} items", step),
            make_table(f"{name} episodes", step, items=Episodes()),
            make_table(name, dict.fromkeys(FIELDS[:2], declared), items=Transitions()),
        ]
    with Server(tables) as running:
        yield running


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.sampled(4)
def test_a_space_s_values_are_stored_in_every_table_and_mode(server, name):
    tables = [name, f"{name} items", f"{name} episodes", "none"]
    for table in tables + [f"{name} inferred"] * (name in INFERABLE):
        handle = server.attach(table)
        for mode in MODES:
            log = []
            make = functools.partial(Sampling, SPACES[name][0], log=log)
            batches, _ = run(handle, environment(make, mode))
            steps = [batch[0] if table == "none" else row(batch, 0) for batch in batches]
            if table.endswith("episodes"):
                lengths = [len(first_leaf(episode)) for episode in steps]
                steps = [
                    row(one, t) for one, n in zip(steps, lengths, strict=True) for t in range(n)
                ]
            found = [[step[field] for field in FIELDS] for step in steps]
            assert len(log) >= 7
            assert sorted(map(repr, plain(found))) == sorted(map(repr, plain(log))), (table, mode)


def first_leaf(nest):
    if isinstance(nest, dict):
        nest = list(nest.values())
    return first_leaf(nest[0]) if isinstance(nest, list) else nest


@pytest.mark.parametrize("name", ["graph", "one of", "sequence of dicts", "foreign", "whole dict"])
def test_a_space_that_is_no_spec_gives_the_declaration_that_works(name):
    with pytest.raises(ValueError, match=r"field 'x.*declare Spec\(\(\), object\) in its place"):
        make_table(signature={"x": SPACES[name][0]})


def test_sequences_of_sequences_are_arrays_until_their_lengths_differ(open_table):
    handle = open_table(signature=spaces.Sequence(spaces.Sequence(spaces.Discrete(9))))
    assert handle.get([handle.insert(((1, 2), (3, 4)))]).data[0].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(SignatureError, match=r"declare the leaf as Spec\(\(\), object\)"):
        handle.insert(((1, 2), (3,)))


class Agents(gymnasium.Env):
    """Agent a gets the reward 10a + t at step t. Agent 0 ends at once, and agent 1 at step 2."""

    observation_space = action_space = spaces.Discrete(3)

    def __init__(self, form):
        self.form = form

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return 0, {}

    def step(self, action):
        self.age += 1
        reward, terminated = [self.age, 10 + self.age], [True, False]
        return self.age, *map(self.form, (reward, terminated, [False, self.age == 2])), {}


class VectorAgents(gymnasium.vector.VectorEnv):
    """Three of them. Gymnasium's own vector environments have one reward for each environment."""

    num_envs, single_observation_space = 3, Agents.observation_space
    single_action_space, action_space = Agents.action_space, spaces.MultiDiscrete([3] * 3)
    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012

    def __init__(self):
        self.one = Agents(lambda values: np.array([values] * 3))

    def reset(self, *, seed=None, options=None):
        return np.full(3, self.one.reset()[0]), {}

    def step(self, actions):
        age, *rest = self.one.step(0)
        return np.full(3, age), *rest


def by_name(values):
    return dict(zip("ab", values, strict=True))


def test_a_reward_for_each_agent_is_stored_and_an_episode_ends_with_its_last_agent(open_table):
    signature = {"reward": Spec((2,), "float32"), "truncated": Spec((2,), bool)}
    handle = open_table(signature=signature, items=Episodes())
    factories = [lambda: Agents(list), VectorAgents]
    with Collector(handle, factories, lockstep=True) as collector:
        collector.collect(4)
        assert [episode[:2] for episode in collector.take_episodes()] == [(26, 2)] * 8
    data = handle.get(handle.keys()).data
    assert plain(data["reward"]) == [[[1, 11], [2, 12]]] * 8
    assert plain(data["truncated"]) == [[[False, False], [False, True]]] * 8


def test_rewards_may_be_a_dict_by_agent(open_table):
    batches, episodes = run(open_table(signature="infer"), Agents(by_name), 2)
    assert [row(batch["reward"], 0) for batch in batches] == [by_name([1, 11]), by_name([2, 12])]
    assert episodes == [(26, 2, 0)]


@pytest.mark.parametrize(("shape", "right"), [((), [11]), ((1,), [[11]]), ((None,), [[11]])])
def test_a_reward_of_one_element_takes_the_declared_shape(open_table, shape, right):
    handle = open_table(signature={"reward": Spec(shape, "float32")})
    (batch,), _ = run(handle, Agents(lambda values: np.array(values[1:])), 1)
    assert plain(batch["reward"]) == right


def test_the_mode_is_the_environment_s_own_though_another_shares_its_metadata(open_table):
    def make(mode):
        env = vector(mode)
        env.metadata = Counting.metadata  # as Gymnasium did before 1.4
        env.metadata["autoreset_mode"] = env.autoreset_mode
        return env

    def make_policy():
        make("NextStep")
        return lambda observations: np.zeros(2, int)

    def make_env():
        env = VectorWrapper(make("SameStep"))
        make("Disabled")
        return env

    handle = open_table(signature="infer")
    with Collector(handle, make_env, make_policy, lockstep=True) as collector:
        collector.collect(6)
    data = handle.get(handle.keys()).data
    assert (data["next_observation"] - data["observation"]).tolist() == [[0, 0, 1]] * 12


def test_a_wrapper_may_state_another_mode():
    env = VectorWrapper(vector("Disabled"))
    env.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    assert autoreset_mode(env) == "same_step"
