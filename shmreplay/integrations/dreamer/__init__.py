"""A replay for DreamerV3, which takes the place of `embodied.replay.Replay`."""

from shmreplay.integrations.dreamer.replay import Replay

__all__ = ["Replay"]
