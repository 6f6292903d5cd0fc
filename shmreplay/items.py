"""What an item of a sequence table is. The table's signature then describes one step."""

from __future__ import annotations

import abc
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass

from shmreplay.common.arguments import LARGEST_COUNT, real_number, whole_number
from shmreplay.engine.config import ItemsConfig

_LONGEST_WINDOW = 1 << 20
_LONGEST_TRANSITION = 4096


class Items(abc.ABC):
    @abc.abstractmethod
    def _config(self) -> ItemsConfig:
        """Checks the arguments too."""

    def __post_init__(self) -> None:
        self._config()


@dataclass(frozen=True)
class Windows(Items):
    """Runs of `length` steps, one every `stride` steps of an episode.

    With `pad`, a last window, filled up with zeros, covers the steps that no full one does, and the
    data is `Padded(steps, mask)`.
    """

    length: int
    stride: int = 1
    pad: bool = False

    def _config(self) -> ItemsConfig:
        length = whole_number("length", self.length, 1, _LONGEST_WINDOW)
        return ItemsConfig(
            "windows", length, whole_number("stride", self.stride, 1), bool(self.pad)
        )


@dataclass(frozen=True)
class Episodes(Items):
    """Whole episodes, as `Ragged` leaves. One longer than `max_length` is split."""

    max_length: int | None = None

    def _config(self) -> ItemsConfig:
        limit = LARGEST_COUNT if self.max_length is None else self.max_length
        length = whole_number("max_length", limit, 1)
        return ItemsConfig("episodes", length, length, pad=True)


@dataclass(frozen=True)
class Transitions(Items):
    """An observation and action, the discounted reward of `n_step` steps, and what was seen then.

    With `frame_stack`, each observation comes with those before it, oldest first. `stacked` names
    the parts of a dict observation to stack. At an episode's start, the missing frames repeat the
    first one or, with `frame_padding="zero"`, are zeros.
    """

    n_step: int = 1
    discount: float = 0.99
    frame_stack: int | None = None
    _: KW_ONLY
    stacked: Collection[str | int] | str | None = None
    frame_padding: str = "first"

    def _config(self) -> ItemsConfig:
        if not 0 <= real_number("discount", self.discount) <= 1:
            raise ValueError(f"discount must be from 0 to 1, not {self.discount}")
        if self.frame_padding not in ("first", "zero"):
            raise ValueError(f"frame_padding must be 'first' or 'zero', not {self.frame_padding!r}")
        if self.stacked is not None and self.frame_stack is None:
            raise ValueError("stacked names the leaves to stack, so it needs a frame_stack")
        frames = self.frame_stack
        if frames is not None:
            frames = whole_number("frame_stack", frames, 1, _LONGEST_TRANSITION)
        stacked = [self.stacked] if isinstance(self.stacked, str) else self.stacked
        if stacked is not None and not (isinstance(stacked, Collection) and len(stacked)):
            raise ValueError(f"stacked must list one or more names, or be None, not {stacked!r}")
        return ItemsConfig(
            "transitions",
            whole_number("n_step", self.n_step, 1, _LONGEST_TRANSITION),
            discount=float(self.discount),
            frame_stack=frames,
            stacked=None if stacked is None else [str(name) for name in sorted(stacked, key=str)],
            zero_padding=self.frame_padding == "zero",
        )
