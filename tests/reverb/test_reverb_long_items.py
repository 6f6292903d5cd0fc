import numpy as np
import pytest

from shmreplay import Spec, Table


@pytest.mark.parametrize("frame_bytes", [84 * 84, 7001])
def test_a_sequence_of_stacks_takes_little_more_than_its_frames(serve, frame_bytes):
    """The frames are noise, so all that can be gained is that each is in four stacks."""
    frames = np.random.default_rng(0).integers(0, 256, (64, frame_bytes), "uint8")
    stacks = np.stack([frames[start : start + 61] for start in range(4)], axis=-1)
    # A length that is no multiple of four leaves bytes outside the planes.
    items = [stacks.reshape(-1), stacks.reshape(-1)[:-3]]
    table = Table.queue("sequences", 4, signature=Spec((None,), "uint8"), compress=True)
    client = serve(table).localhost_client()
    for item in items:
        client.insert(item, {"sequences": 1.0})
    assert table.info.compression_ratio > 3
    for item, (sample,) in zip(items, client.sample("sequences", 2), strict=True):
        np.testing.assert_array_equal(sample.data[0], item)
