"""Trains an agent of Acme or TF-Agents on a tiny task, and fails unless it learns.

Run it with a Python that has the agent's library, and shmreplay with its `reverb` extra.

In the task, each of an episode's steps shows one of four cues, and the action of the same number
earns 1. Random play earns a quarter of the most.
"""

from __future__ import annotations

import argparse
import time

import dm_env
import numpy as np
from dm_env import specs

from shmreplay.integrations.reverb import install

CUES = 4
EPISODE_STEPS = 10
STEPS = 1500
LEARNED = 0.9 * EPISODE_STEPS


class Cues(dm_env.Environment):
    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def _show(self) -> np.ndarray:
        self._cue = self._random.integers(CUES)
        return np.eye(CUES, dtype="float32")[self._cue]

    def reset(self) -> dm_env.TimeStep:
        self._steps = 0
        return dm_env.restart(self._show())

    def step(self, action: int) -> dm_env.TimeStep:
        self._steps += 1
        reward, ends = np.float32(action == self._cue), self._steps == EPISODE_STEPS
        kind = dm_env.StepType.LAST if ends else dm_env.StepType.MID
        return dm_env.TimeStep(kind, reward, np.float32(not ends), self._show())

    def observation_spec(self) -> specs.Array:
        return specs.Array((CUES,), "float32")

    def action_spec(self) -> specs.DiscreteArray:
        return specs.DiscreteArray(CUES)

    def reward_spec(self) -> specs.Array:
        return specs.Array((), "float32")

    def discount_spec(self) -> specs.BoundedArray:
        return specs.BoundedArray((), "float32", 0, 1)


def run_acme(builder, make_networks) -> tuple[float, float]:
    """Returns the mean return of an evaluation before the training, and of one after."""
    from acme.jax import experiments
    from acme.utils import loggers

    evaluations = loggers.InMemoryLogger()
    experiment = experiments.ExperimentConfig(
        builder=builder,
        network_factory=make_networks,
        environment_factory=Cues,
        max_num_actor_steps=STEPS,
        seed=0,
        logger_factory=lambda label, *_: (
            evaluations if label == "evaluator" else loggers.NoOpLogger()
        ),
        checkpointing=None,
    )
    experiments.run_experiment(experiment, eval_every=STEPS, num_eval_episodes=10)
    returns = [float(row["episode_return"]) for row in evaluations.data]
    return np.mean(returns[:10]), np.mean(returns[-10:])


def acme_dqn() -> tuple[float, float]:
    """Transitions, sampled by priority."""
    import haiku as hk
    from acme.agents.jax import dqn
    from acme.jax import networks

    def make_networks(_):
        model = hk.without_apply_rng(hk.transform(lambda cue: hk.nets.MLP([32, CUES])(cue)))
        example = np.zeros((1, CUES), "float32")
        network = networks.FeedForwardNetwork(lambda key: model.init(key, example), model.apply)
        return dqn.DQNNetworks(networks.non_stochastic_network_to_typed(network))

    config = dqn.DQNConfig(
        epsilon=0.5,
        eval_epsilon=1e-6,
        learning_rate=0.01,
        discount=0.5,
        n_step=1,
        batch_size=32,
        min_replay_size=100,
        samples_per_insert=8,
    )
    loss = dqn.PrioritizedDoubleQLearning(discount=config.discount)
    return run_acme(dqn.DQNBuilder(config, loss_fn=loss), make_networks)


def acme_r2d2() -> tuple[float, float]:
    """Overlapping sequences of varying length, sampled by priority."""
    import haiku as hk
    from acme.agents.jax import r2d2
    from acme.jax import networks

    class Core(hk.RNNCore):
        def __init__(self) -> None:
            super().__init__()
            self._layers = hk.DeepRNN([hk.LSTM(16), hk.Linear(CUES)])

        def __call__(self, cue, state):
            return self._layers(cue, state)

        def initial_state(self, batch_size):
            return self._layers.initial_state(batch_size)

        def unroll(self, cues, state):
            return hk.static_unroll(self, cues, state)

    config = r2d2.R2D2Config(
        discount=0.5,
        target_update_period=20,
        num_epsilons=1,
        variable_update_period=1,
        burn_in_length=0,
        trace_length=4,
        sequence_period=2,
        learning_rate=0.02,
        bootstrap_n=1,
        samples_per_insert=8,
        min_replay_size=100,
        batch_size=16,
    )
    return run_acme(
        r2d2.R2D2Builder(config), lambda spec: networks.make_unrollable_network(spec, Core)
    )


def tf_agents_dqn() -> tuple[float, float]:
    """Pairs of steps, through `ReverbReplayBuffer` and `ReverbAddTrajectoryObserver`."""
    import reverb
    import tensorflow as tf
    from tf_agents.agents.dqn import dqn_agent
    from tf_agents.drivers import py_driver
    from tf_agents.environments import py_environment
    from tf_agents.networks import q_network
    from tf_agents.policies import py_tf_eager_policy
    from tf_agents.replay_buffers import reverb_replay_buffer, reverb_utils
    from tf_agents.specs import array_spec, tensor_spec
    from tf_agents.trajectories import time_step

    class Environment(py_environment.PyEnvironment):
        cues = Cues(0)

        def observation_spec(self):
            return array_spec.ArraySpec((CUES,), "float32")

        def action_spec(self):
            return array_spec.BoundedArraySpec((), "int32", 0, CUES - 1)

        def _reset(self):
            return time_step.restart(self.cues.reset().observation)

        def _step(self, action):
            step = self.cues.step(action)
            make = time_step.termination if step.last() else time_step.transition
            return make(step.observation, step.reward)

    environment = Environment(handle_auto_reset=True)
    step_spec = tensor_spec.from_spec(environment.time_step_spec())
    action_spec = tensor_spec.from_spec(environment.action_spec())
    agent = dqn_agent.DqnAgent(
        step_spec,
        action_spec,
        q_network.QNetwork(step_spec.observation, action_spec, fc_layer_params=(32,)),
        tf.keras.optimizers.Adam(0.01),
        epsilon_greedy=0.5,
        gamma=0.5,
    )
    table = reverb.Table(
        "replay",
        reverb.selectors.Uniform(),
        reverb.selectors.Fifo(),
        10_000,
        reverb.rate_limiters.MinSize(1),
        signature=tensor_spec.add_outer_dim(agent.collect_data_spec),
    )
    buffer = reverb_replay_buffer.ReverbReplayBuffer(
        agent.collect_data_spec, "replay", sequence_length=2, local_server=reverb.Server([table])
    )
    observer = reverb_utils.ReverbAddTrajectoryObserver(buffer.py_client, "replay", 2)
    greedy, exploring = (
        py_tf_eager_policy.PyTFEagerPolicy(policy, use_tf_function=True)
        for policy in (agent.policy, agent.collect_policy)
    )

    def evaluate() -> float:
        steps = []
        driver = py_driver.PyDriver(environment, greedy, [steps.append], max_episodes=10)
        driver.run(environment.reset())
        return sum(step.reward for step in steps) / 10

    before = evaluate()
    collector = py_driver.PyDriver(environment, exploring, [observer], max_steps=5)
    batches = iter(buffer.as_dataset(32, num_steps=2, num_parallel_calls=3).prefetch(3))
    train = tf.function(lambda: agent.train(next(batches)[0]))
    step = environment.reset()
    for number in range(STEPS // 5):
        step, _ = collector.run(step)
        if number >= 20:
            train()
    return before, evaluate()


AGENTS = {"acme-dqn": acme_dqn, "acme-r2d2": acme_r2d2, "tf-agents-dqn": tf_agents_dqn}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("agents", nargs="+", choices=AGENTS)
    parser.add_argument("--real", action="store_true", help="run on Reverb itself")
    options = parser.parse_args()
    if not options.real:
        install(compress=True)
    for name in options.agents:
        began = time.monotonic()
        before, after = AGENTS[name]()
        seconds = time.monotonic() - began
        print(f"{name}: a return of {before:.1f}, then {after:.1f}; {seconds:.0f} s", flush=True)
        if after < LEARNED:
            raise SystemExit(f"{name} has not learned: it should earn {LEARNED:g} or more")


if __name__ == "__main__":
    main()
