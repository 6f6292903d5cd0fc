"""What an item of a sequence table is. The table's signature then describes one step."""

from __future__ import annotations

import abc
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from shmreplay.common.arguments import LARGEST_COUNT, flag, whole_number
from shmreplay.data.fields import field_names
from shmreplay.data.reads import checked_discount
from shmreplay.data.spec import MOST_AXES
from shmreplay.engine.items_config import ItemsConfig

_LONGEST_WINDOW = 1 << 20
_LONGEST_TRANSITION = 4096


def _before(steps: int) -> int:
    return whole_number("before", steps, 0, _LONGEST_TRANSITION)


class Items(abc.ABC):
    """The base of the kinds of item that a stream cuts from steps."""

    @abc.abstractmethod
    def _config(self) -> ItemsConfig:
        """Checks the arguments, and returns them as the engine takes them."""

    def __post_init__(self) -> None:
        self._config()
        for name, value in vars(self).items():
            if isinstance(value, float) and name != "discount":  # a size such as 1e3
                object.__setattr__(self, name, int(value))

    @staticmethod
    def _from_config(config: ItemsConfig) -> Items:
        kinds = {"windows": Windows, "episodes": Episodes, "transitions": Transitions}
        kind: Any = kinds[config.kind]
        known = config._asdict() | {
            "n_step": config.length,
            "max_length": None if config.length == LARGEST_COUNT else config.length,
            "frame_padding": "zero" if config.zero_padding else "first",
        }
        items: Items = kind(**{field.name: known[field.name] for field in fields(kind)})
        return items


@dataclass(frozen=True)
class Windows(Items):
    """Makes each item a fixed number of consecutive steps of one episode.

    Windows that overlap share their steps, so each step is stored once.

    Args:
        length: The steps in a window.
        stride: The steps from the start of one window to the start of the next.
        pad: Whether a last window, filled up with zeros, covers the steps that no full one does.
            A batch's data is then `Padded(steps, mask)`.
        tails: Whether every `stride`-th step starts a window, up to the episode's last step, as
            action chunks need. It needs `pad`.
        before: How many earlier steps a view can read, at negative offsets.

    Raises:
        ValueError: `length` or `stride` is below 1, `length` is above 2**20, or `tails` comes
            without `pad`.

    Example:
        >>> from shmreplay import Server, Spec, Table, Windows
        >>> table = Table.queue("windows", 10, signature=Spec((), "int64"), items=Windows(3))
        >>> with Server([table]) as server, server.attach("windows") as windows:
        ...     with windows.stream() as stream:
        ...         keys = stream.extend(np.arange(4))
        ...     windows.sample(2).data.tolist()
        [[0, 1, 2], [1, 2, 3]]
    """

    length: int
    stride: int = 1
    pad: bool = False
    _: KW_ONLY
    tails: bool = False
    before: int = 0

    def _config(self) -> ItemsConfig:
        length = whole_number("length", self.length, 1, _LONGEST_WINDOW)
        stride = whole_number("stride", self.stride, 1)
        pad, tails = flag("pad", self.pad), flag("tails", self.tails)
        if tails and not pad:
            raise ValueError("tails makes windows that reach past an episode's end; pass pad=True")
        return ItemsConfig("windows", length, stride, pad, tails=tails, before=_before(self.before))


@dataclass(frozen=True)
class Episodes(Items):
    """Makes each item a whole episode. A batch's leaves are `Ragged`.

    Args:
        max_length: A longer episode is split into items of at most this many steps.

    Raises:
        ValueError: `max_length` is below 1.

    Example:
        >>> from shmreplay import Episodes, Server, Spec, Table
        >>> table = Table.queue("episodes", 10, signature=Spec((), "int64"), items=Episodes(3))
        >>> with Server([table]) as server, server.attach("episodes") as episodes:
        ...     with episodes.stream() as stream:
        ...         keys = stream.extend(np.arange(4))
        ...     list(episodes.sample(2).data)
        [array([0, 1, 2]), array([3])]
    """

    max_length: int | None = None

    def _config(self) -> ItemsConfig:
        limit = LARGEST_COUNT if self.max_length is None else self.max_length
        length = whole_number("max_length", limit, 1)
        return ItemsConfig("episodes", length, length, pad=True)


@dataclass(frozen=True)
class Transitions(Items):
    """Makes each item an n-step transition, and stores each observation once.

    The signature is a dict of "observation", "action" and, optionally, "extras". A batch has those,
    and "reward", "bootstrap_discount" and "next_observation". For rewards that are vectors, add
    `"reward": Spec((n,), "float32")` to the signature.

    Args:
        n_step: How many steps' rewards are added up. Fewer are at an episode's end.
        discount: The factor, from 0 to 1, by which each later reward counts less.
        frame_stack: Gives each observation as a stack of this many, oldest first.
        stacked: The names of the parts of a dict observation to stack. By default, all.
        frame_padding: What stands for the frames before an episode's start: "first" repeats the
            first frame, and "zero" gives zeros.
        stack_axis: For an environment that stacks frames itself. The signature, the writes and the
            samples then all have the stacked shape, in which this axis holds the `frame_stack`
            frames end to end, oldest first. Each frame is still stored once.
        future: For hindsight, fields of the observation; "" is all of it. A batch gains
            "future_observation", which has them at a later step of the same episode, and
            "future_offset", the steps up to that one. Items go in when their episode ends.
        keep_rewards: Has no effect, since each step's own reward is always kept.
        before: How many earlier steps a view can read, at negative offsets.

    Raises:
        ValueError: An argument is out of range, or `stacked`, `frame_padding` or `stack_axis`
            comes without `frame_stack`.

    Example:
        >>> from shmreplay import Server, Spec, Table, Transitions
        >>> step = {"observation": Spec((), "float32"), "action": Spec((), "int64")}
        >>> table = Table.queue("steps", 10, signature=step, items=Transitions(2, discount=0.5))
        >>> with Server([table]) as server, server.attach("steps") as steps:
        ...     with steps.stream() as stream:
        ...         _ = stream.start(0.0)
        ...         _ = stream.step(1, 10.0, 1.0, False, False)
        ...         _ = stream.step(1, 10.0, 2.0, False, False)
        ...         data = steps.sample(1).data
        >>> data["reward"].tolist(), data["bootstrap_discount"].tolist()
        ([15.0], [0.25])
    """

    n_step: int = 1
    discount: float = 0.99
    frame_stack: int | None = None
    _: KW_ONLY
    stacked: Collection[str | int] | str | None = None
    frame_padding: str = "first"
    stack_axis: int | None = None
    future: Collection[str | int] | str | None = None
    keep_rewards: bool = False
    before: int = 0

    def _config(self) -> ItemsConfig:
        discount = checked_discount(self.discount)
        if self.frame_padding not in ("first", "zero"):
            raise ValueError(f"frame_padding must be 'first' or 'zero', not {self.frame_padding!r}")
        if self.stacked is not None and self.frame_stack is None:
            raise ValueError("stacked names the leaves to stack, so it needs a frame_stack")
        if self.frame_padding != "first" and self.frame_stack is None:
            raise ValueError("frame_padding fills up a stack of frames, so it needs a frame_stack")
        frames = self.frame_stack
        if frames is not None:
            frames = whole_number("frame_stack", frames, 1, _LONGEST_TRANSITION)
        stacked = [self.stacked] if isinstance(self.stacked, str) else self.stacked
        if stacked is not None and not (isinstance(stacked, Collection) and len(stacked)):
            raise ValueError(f"stacked must list one or more names, or be None, not {stacked!r}")
        n_step = whole_number("n_step", self.n_step, 1, _LONGEST_TRANSITION)
        return ItemsConfig(
            "transitions",
            n_step,
            discount=discount,
            frame_stack=frames,
            stacked=None if stacked is None else [*field_names("stacked", stacked)],
            zero_padding=self.frame_padding == "zero",
            stack_axis=self._checked_stack_axis(),
            future=self._checked_future(),
            keep_rewards=flag("keep_rewards", self.keep_rewards),
            before=_before(self.before),
        )

    def _checked_stack_axis(self) -> int | None:
        if self.stack_axis is None:
            return None
        if self.frame_stack is None:
            raise ValueError("stack_axis needs a frame_stack, which says how many frames it holds")
        return whole_number("stack_axis", self.stack_axis, -MOST_AXES, MOST_AXES - 1)

    def _checked_future(self) -> list[str] | None:
        if self.future is None:
            return None
        fields = field_names("future", self.future)
        if not fields:
            raise ValueError("future must list one or more fields of the observation, or be None")
        return fields
