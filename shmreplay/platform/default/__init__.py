"""Reverb's path to the checkpointers of its open-source build."""

from shmreplay.platform.default import checkpointers

__all__ = ["checkpointers"]
