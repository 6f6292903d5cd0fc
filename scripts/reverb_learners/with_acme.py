"""Two of Acme's JAX agents. Each function returns the mean return before training, and after."""

import haiku as hk
import numpy as np
from acme.agents.jax import dqn, r2d2
from acme.jax import experiments, networks
from acme.utils import loggers

from reverb_learners.cues import CUES, EVALUATION_EPISODES, TRAINING_STEPS, Cues

SHARED_SETTINGS = {"discount": 0.5, "min_replay_size": 100, "samples_per_insert": 8}


def train_dqn() -> tuple[float, float]:
    """Transitions, sampled by priority."""
    config = dqn.DQNConfig(
        epsilon=0.5,
        eval_epsilon=1e-6,
        learning_rate=0.01,
        n_step=1,
        batch_size=32,
        **SHARED_SETTINGS,
    )
    loss = dqn.PrioritizedDoubleQLearning(discount=config.discount)
    return run_experiment(dqn.DQNBuilder(config, loss_fn=loss), make_dqn_networks)


def make_dqn_networks(_):
    model = hk.without_apply_rng(hk.transform(lambda cue: hk.nets.MLP([32, CUES])(cue)))
    example = np.zeros((1, CUES), "float32")
    network = networks.FeedForwardNetwork(lambda key: model.init(key, example), model.apply)
    return dqn.DQNNetworks(networks.non_stochastic_network_to_typed(network))


def train_r2d2() -> tuple[float, float]:
    """Overlapping sequences of varying length, sampled by priority."""
    config = r2d2.R2D2Config(
        target_update_period=20,
        num_epsilons=1,
        variable_update_period=1,
        burn_in_length=0,
        trace_length=4,
        sequence_period=2,
        learning_rate=0.02,
        bootstrap_n=1,
        batch_size=16,
        **SHARED_SETTINGS,
    )
    return run_experiment(
        r2d2.R2D2Builder(config), lambda spec: networks.make_unrollable_network(spec, RecurrentCore)
    )


class RecurrentCore(hk.RNNCore):
    def __init__(self) -> None:
        super().__init__()
        self._layers = hk.DeepRNN([hk.LSTM(16), hk.Linear(CUES)])

    def __call__(self, cue, state):
        return self._layers(cue, state)

    def initial_state(self, batch_size):
        return self._layers.initial_state(batch_size)

    def unroll(self, cues, state):
        return hk.static_unroll(self, cues, state)


def run_experiment(builder, make_networks) -> tuple[float, float]:
    evaluations = loggers.InMemoryLogger()
    experiment = experiments.ExperimentConfig(
        builder=builder,
        network_factory=make_networks,
        environment_factory=Cues,
        max_num_actor_steps=TRAINING_STEPS,
        seed=0,
        logger_factory=lambda label, *_: (
            evaluations if label == "evaluator" else loggers.NoOpLogger()
        ),
        checkpointing=None,
    )
    experiments.run_experiment(experiment, TRAINING_STEPS, EVALUATION_EPISODES)
    returns = [float(row["episode_return"]) for row in evaluations.data]
    return np.mean(returns[:EVALUATION_EPISODES]), np.mean(returns[-EVALUATION_EPISODES:])
