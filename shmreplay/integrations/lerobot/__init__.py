"""A stand-in for LeRobot's replay buffer. Needs `shmreplay[torch]`."""

from shmreplay.integrations.extras import require

require("torch")
require("optree", "torch")

from shmreplay.integrations.lerobot.buffer import ReplayBuffer  # noqa: E402

__all__ = ["ReplayBuffer"]
