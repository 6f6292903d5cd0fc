"""Camera images: from floats to bytes and back, and the default augmentation."""

from __future__ import annotations

import numpy as np
import torch

from shmreplay import _core
from shmreplay.data.values import Array

_MOST_SHIFT = 4


def is_image(key: str) -> bool:
    """Goes by LeRobot's names: "observation.image", and "observation.images.CAMERA"."""
    return isinstance(key, str) and key.startswith("observation.image")


def to_bytes(key: str, image: Array) -> Array:
    """Rounds float32 values from 0 to 1 to the nearest of 256 levels, and refuses any others."""
    levels = _core.to_levels(image)
    if levels is None:
        raise ValueError(
            f"{key!r} has values from {image.min():g} to {image.max():g}, and an image is stored "
            "in 8 bits only from floats of 0 to 1; scale it, or keep floats with images=None"
        )
    return levels


def to_floats(images: torch.Tensor) -> torch.Tensor:
    """Undoes `to_bytes`, on the device where the images are. Floats stay as they are."""
    if images.dtype != torch.uint8:
        return images
    if not images.is_cpu:
        return images / 255
    # In new memory from torch, page faults would take most of the time.
    floats = _core.empty_batch(images.shape, np.dtype(np.float32))
    return torch.from_numpy(floats).copy_(images).div_(255)


def random_shift(images: torch.Tensor) -> torch.Tensor:
    """Moves each image of a batch by up to 4 pixels each way, and repeats its edges (DrQ)."""
    if images.ndim != 4:
        raise ValueError(
            f"use_drq shifts images of shape [channels, height, width], not {[*images.shape[1:]]}; "
            "add each with a batch axis of size 1, or pass use_drq=False"
        )
    count, _, height, width = images.shape
    padded = torch.nn.functional.pad(images, [_MOST_SHIFT] * 4, mode="replicate")
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)  # [image, channel, top, left, y, x]
    top, left = torch.randint(2 * _MOST_SHIFT + 1, (2, count), device=images.device)
    return windows[torch.arange(count, device=images.device), :, top, left]
