"""Two actor processes add steps to a buffer, and a learner samples them by priority."""

import multiprocessing

import numpy as np

import shmreplay


def act(replay):
    rng = np.random.default_rng()
    observation = rng.random(17, np.float32)
    for _ in range(5_000):
        action, reward, next_observation = rng.integers(4), 1.0, rng.random(17, np.float32)
        replay.add(observation, action, reward, next_observation, terminated=False)
        observation = next_observation


if __name__ == "__main__":
    replay = shmreplay.ReplayBuffer(1_000_000, priority_exponent=0.6, min_size=1_000)
    actors = [multiprocessing.Process(target=act, args=(replay,)) for _ in range(2)]
    for actor in actors:
        actor.start()
    info, batch = replay.sample(256)  # waits for 1,000 steps
    replay.update_priorities(info.key, np.random.rand(256))
    for actor in actors:
        actor.join()
    print(batch["observation"].shape, len(replay))  # (256, 17) 10000
