"""The versions of items that have already been drawn."""

from __future__ import annotations

import numpy as np

from shmreplay.data.formats import Format
from shmreplay.data.nests import Nest
from shmreplay.data.values import Array
from shmreplay.engine.items_config import ItemsConfig


def versions_of(item_format: Format, items: ItemsConfig | None, data: Nest) -> Array:
    """Returns each item's version, as its table reckons it."""
    row, output = item_format.row, item_format.output
    assert row.roles.version is not None
    path = row.schema.paths[row.roles.version]
    leaves = dict(zip(output.paths, output.flatten(data), strict=True))
    if items is None or items.kind == "transitions":
        versions = leaves[path]
        # Of a stacked observation, the newest frame is the transition's first step.
        return np.asarray(versions if versions.ndim == 1 else versions[:, -1])
    if items.kind == "windows" and items.pad:
        windows = zip(leaves[("steps", *path)], data.mask, strict=True)
        return np.array([steps[is_real].min() for steps, is_real in windows])
    return np.array([steps.min() for steps in leaves[path]])
