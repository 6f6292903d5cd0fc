"""Reverb's path to `TrajectoryDataset`."""

from shmreplay.reverb.sampling_datasets import TrajectoryDataset

__all__ = ["TrajectoryDataset"]
