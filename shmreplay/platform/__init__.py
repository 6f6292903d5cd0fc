"""Reverb's path to the checkpointers."""

from shmreplay.platform import checkpointers_lib

__all__ = ["checkpointers_lib"]
