"""Stable-Baselines3's buffer and sb3-extra-buffers' compressed one, for stacked Atari frames."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from sb3_extra_buffers.compressed import CompressedReplayBuffer, find_buffer_dtypes
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks.workloads.atari_recordings import FRAME, STACK, Step

# The fast levels of each of its codecs. A negative level trades size for speed.
CODECS = (
    "lz4-block/-8",
    "lz4-block/0",
    "lz4-block/1",
    "lz4-frame/0",
    "zstd-100",
    "zstd-5",
    "zstd1",
    "zstd3",
    "igzip0",
    "gzip1",
    "rle-jit",
)
SPACES = (Box(0, 255, (STACK, *FRAME), np.uint8), Discrete(18))


def make_buffer(capacity: int, codec: str | None, shares_observations: bool = False) -> Any:
    """Makes SB3's own buffer if there is no codec. Neither handles time limits, which is faster."""
    options = {"optimize_memory_usage": shares_observations, "handle_timeout_termination": False}
    if codec is None:
        return ReplayBuffer(capacity, *SPACES, "cpu", **options)
    dtypes = find_buffer_dtypes(SPACES[0].shape, np.uint8, codec)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its guess at the memory, for frames that do not compress
        return CompressedReplayBuffer(
            capacity, *SPACES, "cpu", dtypes=dtypes, compression_method=codec, **options
        )


def arguments_of(step: Step) -> tuple[Any, ...]:
    """Gives the arguments of `add`, with the environment axis that SB3's environments add."""
    scalars = (np.array([value]) for value in (step.action, step.reward, step.terminated))
    return step.observation[None], step.next_observation[None], *scalars, [{}]


def adder(buffer: Any) -> Callable[[Step], None]:
    return lambda step: buffer.add(*arguments_of(step))
