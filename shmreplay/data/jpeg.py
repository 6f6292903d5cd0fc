"""The lossy codec for camera images."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from shmreplay.common.arguments import whole_number


@dataclass(frozen=True)
class Jpeg:
    """Stores a field's frames as JPEG, in `Table(compress={field: Jpeg()})`. It loses detail.

    It takes `uint8` leaves of shape (height, width), (height, width, channels) or (channels,
    height, width), with one channel or three. Any axes in front of those count frames. Samples
    have the declared shape and dtype. A frame is encoded once, and checkpoints keep those bytes.

    A write may give a frame as the `bytes` of a JPEG file, and several frames as a list or an
    object array of them. They are checked, and stored without being encoded again.

    Args:
        quality: From 1 to 100. Even 100 is lossy, since colour is kept at half the resolution.
        layout: "hwc" if the channels come last, or "chw" if they come first. It is needed only
            where the shape allows both.

    Raises:
        TypeError, ValueError: An argument is of the wrong kind or out of range.

    Example:
        >>> from shmreplay import Jpeg, Server, Spec, Table
        >>> signature = {"front": Spec((64, 64, 3), "uint8"), "depth": Spec((64, 64), "uint16")}
        >>> compress = {"front": Jpeg(90), "depth": True}
        >>> table = Table.queue("views", 10, signature=signature, compress=compress)
        >>> with Server([table]) as server, server.attach("views") as views:
        ...     key = views.insert({"front": np.full((64, 64, 3), 99), "depth": np.eye(64)})
        ...     views.sample(1).data["front"].shape
        (1, 64, 64, 3)
    """

    quality: int = 90
    _: KW_ONLY
    layout: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "quality", whole_number("quality", self.quality, 1, 100))
        if not isinstance(self.layout, str | None) or self.layout not in (None, "hwc", "chw"):
            raise ValueError(f"layout must be 'hwc', 'chw' or None, not {self.layout!r}")
