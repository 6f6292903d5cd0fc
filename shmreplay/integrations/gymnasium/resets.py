"""How an environment resets itself: by its own word, by the user's, and by what its steps show."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from shmreplay.handle.autoreset import declared_mode


def autoreset_mode(env: Any, stated: str | None = None) -> str:
    """Returns how the environment resets itself. Call it before any other environment is made."""
    if not isinstance(env, VectorEnv):
        return stated or "disabled"
    declared = declared_mode(env, "Pass Collector(autoreset=)", stated)
    if stated and stated != declared:
        raise ValueError(
            f"autoreset is {stated!r}, and the environment declares {declared!r}; omit "
            "autoreset=, or correct the environment's metadata['autoreset_mode']"
        )
    return declared


class AtariGames:
    """Tells which games of an `AtariVectorEnv` were really reset.

    With `life_loss_info`, a lost life ends the episode and the game goes on. Nothing but the frame
    numbers shows that this option is set.
    """

    def __init__(self, env: Any, info: Any) -> None:
        if env.unwrapped.batch_size != env.num_envs:
            raise ValueError(
                "with batch_size, an AtariVectorEnv steps other games in each call, so their "
                "episodes would be mixed up; omit batch_size"
            )
        self._began = self._first_frames(info)

    @classmethod
    def of(cls, env: Any, info: Any) -> AtariGames | None:
        """Takes the first reset's info. Returns None for any other kind of environment."""
        ale = sys.modules.get("ale_py.vector_env")
        return cls(env, info) if ale and isinstance(env.unwrapped, ale.AtariVectorEnv) else None

    def were_reset(self, info: Any) -> Any:
        """Returns where a game has begun since the last call."""
        before, self._began = self._began, self._first_frames(info)
        return before != self._began

    @staticmethod
    def _first_frames(info: Any) -> Any:
        if not isinstance(info, Mapping) or "episode_frame_number" not in info:
            raise ValueError(
                "a wrapper hides the frame numbers in the AtariVectorEnv's info, which tell a lost "
                "life from a reset; leave the info a dict, with its keys"
            )
        return np.asarray(info["frame_number"]) - np.asarray(info["episode_frame_number"])
