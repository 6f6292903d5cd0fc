"""Reverb's path to `shmreplay.reverb.pattern_dataset`."""

from shmreplay.reverb.pattern_dataset import PatternDataset, pattern_dataset_with_info

__all__ = ["PatternDataset", "pattern_dataset_with_info"]
