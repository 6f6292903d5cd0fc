"""Tables behind the interface of Stable-Baselines3's replay buffers. Needs `shmreplay[sb3]`."""

from shmreplay.integrations.extras import require

require("stable_baselines3", "sb3")

from shmreplay.integrations.sb3.buffer import ReplayBuffer  # noqa: E402
from shmreplay.integrations.sb3.hindsight import HerReplayBuffer  # noqa: E402

__all__ = ["HerReplayBuffer", "ReplayBuffer"]
