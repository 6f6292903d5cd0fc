import numpy as np
from camera_frames import frame, frames, lossy

from shmreplay import Jpeg
from shmreplay.integrations.dreamer import Replay


def test_images_are_encoded_once_and_survive_a_save(tmp_path):
    replay, other = (Replay(3, 20, tmp_path, compress={"image": Jpeg()}) for _ in range(2))
    for n in range(8):
        flags = {"is_first": np.bool_(n == 0), "is_last": np.bool_(False)}
        replay.add({"image": frame(n), "n": np.int64(n)} | flags)
    other.load(replay.save())
    for each in (replay, other):
        batch = each.sample(8)
        assert np.array_equal(batch["image"], lossy(frames(batch["n"])))
