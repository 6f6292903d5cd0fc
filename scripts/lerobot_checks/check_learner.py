"""LeRobot's own learner on our buffer: demonstrations, interventions, a checkpoint and a resume.

The task is to push left or right, by the side of the image that is lit.
"""

import functools
import queue
import types

import pytest
import torch
from lerobot.configs.default import DatasetConfig
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.datasets import LeRobotDataset
from lerobot.envs.configs import HILSerlRobotEnvConfig
from lerobot.policies.gaussian_actor.configuration_gaussian_actor import GaussianActorConfig
from lerobot.policies.gaussian_actor.modeling_gaussian_actor import GaussianActorPolicy
from lerobot.rl import learner
from lerobot.rl.algorithms.sac import SACAlgorithmConfig
from lerobot.rl.train_rl import TrainRLServerPipelineConfig
from lerobot.transport.utils import transitions_to_bytes

from shmreplay import Jpeg
from shmreplay.integrations.lerobot import ReplayBuffer

CAMERA, JOINTS = "observation.images.front", "observation.state"
EPISODES, LENGTH, UPDATES = 20, 5, 200
FEATURES = {
    CAMERA: PolicyFeature(FeatureType.VISUAL, (3, 64, 64)),
    JOINTS: PolicyFeature(FeatureType.STATE, (2,)),
    "action": PolicyFeature(FeatureType.ACTION, (2,)),
}


def state_for(side):
    image = 0.02 * torch.rand(1, 3, 64, 64)
    image[..., slice(32, None) if side > 0 else slice(32)] += 0.9
    return {CAMERA: image, JOINTS: 0.1 * torch.rand(1, 2)}


def episode(*, info):
    sides = (2 * torch.randint(2, (LENGTH + 1,)) - 1).tolist()
    states = [state_for(side) for side in sides]
    for time in range(LENGTH):
        action = 2 * torch.rand(1, 2) - 1
        more = {"discrete_penalty": torch.zeros(1), "is_intervention": time == 2}
        yield {
            "state": states[time],
            "action": action,
            "reward": sides[time] * float(action[0, 0]),
            "next_state": states[time + 1],
            "done": time == LENGTH - 1,
            "truncated": False,
            "complementary_info": more if info else None,
        }


def make_config(folder):
    policy = GaussianActorConfig(
        device="cpu",
        push_to_hub=False,
        dataset_stats=None,
        freeze_vision_encoder=False,
        image_encoder_hidden_dim=8,
        latent_dim=32,
        state_encoder_hidden_dim=32,
        online_buffer_capacity=1000,
        offline_buffer_capacity=1000,
        online_step_before_learning=EPISODES * LENGTH,
    )
    names = {key: key for key in FEATURES}
    config = TrainRLServerPipelineConfig(
        policy=policy,
        env=HILSerlRobotEnvConfig(task="push", features=FEATURES, features_map=names),
        dataset=DatasetConfig("a/b", root=str(folder / "demonstrations"), use_imagenet_stats=False),
        algorithm=SACAlgorithmConfig(discount=0.5, temperature_init=0.02, actor_lr=1e-3),
        output_dir=folder / "run",
        batch_size=16,
        save_freq=UPDATES,
    )
    config.validate()
    return config


def train(config, updates):
    """Runs the learner on new episodes, until it has saved a checkpoint after so many updates."""
    episodes = queue.Queue()
    for _ in range(EPISODES):
        episodes.put(transitions_to_bytes(list(episode(info=True))))
    checkpoint = learner.get_step_checkpoint_dir(
        config.output_dir, config.policy.online_steps, updates
    )
    stop = types.SimpleNamespace(is_set=checkpoint.exists)
    learner.add_actor_information_and_train(
        config, None, stop, episodes, queue.Queue(), queue.Queue()
    )
    return checkpoint


def saved_lengths(config):
    folders = (config.output_dir / name for name in ("dataset", "dataset_offline"))
    return [len(LeRobotDataset("a/b", folder)) for folder in folders]


@pytest.mark.parametrize("images", ["uint8", Jpeg(90)], ids=str)
def test_the_learner_learns_saves_and_resumes(tmp_path, monkeypatch, images):
    class Buffer(ReplayBuffer):
        __init__ = functools.partialmethod(ReplayBuffer.__init__, images=images)

    monkeypatch.setattr(learner, "ReplayBuffer", Buffer)
    torch.manual_seed(0)
    demonstrations = ReplayBuffer(100, "cpu")
    for _ in range(4):
        for transition in episode(info=False):
            demonstrations.add(**transition)
    demonstrations.to_lerobot_dataset("a/b", root=tmp_path / "demonstrations")

    config = make_config(tmp_path)
    checkpoint = train(config, UPDATES)
    assert saved_lengths(config) == [EPISODES * LENGTH, 4 * LENGTH + EPISODES]
    policy = GaussianActorPolicy.from_pretrained(checkpoint / "pretrained_model")
    rewards = [side * policy.select_action(state_for(side))[0, 0] for side in [-1, 1] * 20]
    assert torch.stack(rewards).mean() > 0.6  # random play earns 0, and the most is 1

    config.resume, config.save_freq = True, 5
    train(config, UPDATES + 5)
    assert saved_lengths(config) == [2 * EPISODES * LENGTH, 4 * LENGTH + 2 * EPISODES]
