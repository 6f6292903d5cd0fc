"""What the buffer's own table and a shared one have in common."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

Step = dict[str, Any]
"""One step of every environment, as the keyword arguments of a stream's `step`."""


def copied(step: Step) -> Step:
    return {
        name: copied(part) if isinstance(part, dict) else copy.copy(part)
        for name, part in step.items()
    }


def new_seed() -> int:
    """SB3 seeds NumPy's global generator, so a model's seed fixes its batches too."""
    return int(np.random.randint(2**63))
