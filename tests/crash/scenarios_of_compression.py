"""The scenarios of compression."""

import camera_frames
import numpy as np
from crash_scenarios import (
    scenario,
    small_table,
)

from shmreplay import Jpeg, Spec, Transitions, Windows

FRAME = Spec((1024,), "uint8")
# A writer takes its first dictionary after so many rows. If the scene then changes, it takes
# the next after the second number.
ROWS_TO_A_DICTIONARY, ROWS_TO_A_RENEWAL = 32, 208


def frames(count, scene=0):
    """Noise, which compresses only by a dictionary of its own scene."""
    batch = np.tile(np.random.default_rng(scene).integers(0, 256, 1024, np.uint8), (count, 1))
    batch[:, 0] = np.arange(count)
    return batch


def dictionary_bytes(handle):
    return handle._attached().core.usage()["dictionary_bytes"]


@scenario(small_table(FRAME, 1, compress=True), repairs=True, stride=5)
def make_and_free_a_dictionary(handle):
    handle.extend(frames(ROWS_TO_A_DICTIONARY))
    assert dictionary_bytes(handle) == 0
    yield
    key = handle.insert(frames(1)[0])
    assert dictionary_bytes(handle) > 0
    yield
    handle.delete([key])
    assert dictionary_bytes(handle) == 0
    yield


@scenario(small_table(FRAME, 1, compress=True, items=Windows(1)), stride=3)
def renew_a_dictionary(handle):
    writer = handle.stream()
    writer.extend(frames(ROWS_TO_A_DICTIONARY))
    writer.extend(frames(ROWS_TO_A_RENEWAL - ROWS_TO_A_DICTIONARY - 1, scene=1))
    writer.append(frames(1)[0])  # the last user of the old dictionary
    assert dictionary_bytes(handle) > 0
    yield
    writer.append(frames(1, scene=1)[0])
    assert dictionary_bytes(handle) > 0
    yield


@scenario(small_table(FRAME, 1, compress=True))
def reserve_a_compressed_row(handle):
    handle.insert(np.zeros(1024, np.uint8))
    yield
    with handle.reserve() as row:
        row[:] = 7
    yield


@scenario(small_table(camera_frames.FRAME, 1, compress={"": Jpeg()}), repairs=True)
def replace_a_jpeg_frame_with_a_file(handle):
    handle.insert(camera_frames.frame(0))
    yield
    handle.insert(camera_frames.camera_file(1))
    yield


VIEW = {"observation": camera_frames.FRAME, "action": Spec((), "int64")}


@scenario(small_table(VIEW, 1, compress={"observation": Jpeg()}, items=Transitions(frame_stack=2)))
def step_with_a_stack_of_jpeg_frames(handle):
    writer = handle.stream()
    writer.start(camera_frames.frame(0))
    writer.step(0, 1.0, camera_frames.camera_file(1), False, False)
    yield
    writer.step(1, 1.0, camera_frames.frame(2), True, False)
    yield
