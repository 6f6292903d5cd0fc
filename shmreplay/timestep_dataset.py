"""Reverb's path to `TimestepDataset`."""

from shmreplay.reverb.sampling_datasets import TimestepDataset

__all__ = ["TimestepDataset"]
