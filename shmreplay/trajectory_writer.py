"""Reverb's path to `shmreplay.reverb.trajectory_writer`."""

from shmreplay.reverb.trajectory_writer import TrajectoryColumn, TrajectoryWriter

__all__ = ["TrajectoryColumn", "TrajectoryWriter"]
