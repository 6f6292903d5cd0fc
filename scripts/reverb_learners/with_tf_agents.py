"""TF-Agents' DQN, through `ReverbReplayBuffer` and `ReverbAddTrajectoryObserver`."""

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

from reverb_learners.cues import CUES, EVALUATION_EPISODES, TRAINING_STEPS, Cues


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


def train_dqn() -> tuple[float, float]:
    """Learns from pairs of steps. Returns the mean return before the training, and after."""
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
        driver = py_driver.PyDriver(
            environment, greedy, [steps.append], max_episodes=EVALUATION_EPISODES
        )
        driver.run(environment.reset())
        return sum(step.reward for step in steps) / EVALUATION_EPISODES

    before = evaluate()
    collector = py_driver.PyDriver(environment, exploring, [observer], max_steps=5)
    batches = iter(buffer.as_dataset(32, num_steps=2, num_parallel_calls=3).prefetch(3))
    train = tf.function(lambda: agent.train(next(batches)[0]))
    step = environment.reset()
    for number in range(TRAINING_STEPS // 5):
        step, _ = collector.run(step)
        if number >= 20:
            train()
    return before, evaluate()
