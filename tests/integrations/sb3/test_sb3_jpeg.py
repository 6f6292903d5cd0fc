import pickle

import numpy as np
import pytest
from camera_frames import frames, lossy

from shmreplay import Jpeg

pytest.importorskip("stable_baselines3")

from gymnasium import spaces

from shmreplay.integrations import sb3

TORQUE = spaces.Box(-9, 9, (1,), "float32")
NUMBERS = np.array([[0, 0], [0, 1], [1, 2], [2, 3], [3, 4]])


def stacks(pixels):
    """Of [step, frame, height, width, channel], with the channels first as SB3 has them."""
    return np.moveaxis(pixels, -1, 2).reshape(len(pixels), 6, 40, 56)


@pytest.mark.parametrize("is_dict", [False, True])
def test_stacked_images_are_encoded_once_and_survive_a_pickle(is_dict):
    given, space = stacks(frames(NUMBERS)), spaces.Box(0, 255, (6, 40, 56), "uint8")
    buffer = sb3.ReplayBuffer(
        10,
        spaces.Dict(front=space) if is_dict else space,
        TORQUE,
        device="cpu",
        frame_stack=2,
        compress={"observation.front" if is_dict else "observation": Jpeg()},
    )
    for n in range(4):
        pair = [{"front": each} if is_dict else each for each in given[n : n + 2, None]]
        buffer.add(*pair, np.array([[n]]), np.zeros(1), np.zeros(1), [{}])
    expected = stacks(lossy(frames(NUMBERS)))
    for each in (buffer, pickle.loads(pickle.dumps(buffer))):
        batch = each.sample(32)
        found = batch.next_observations["front"] if is_dict else batch.next_observations
        assert np.array_equal(found, expected[batch.actions.int().numpy()[:, 0] + 1])
