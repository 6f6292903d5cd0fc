"""Reverb's path to the checkpointers."""

from shmreplay.platform import checkpointers_lib, default

__all__ = ["checkpointers_lib", "default"]
