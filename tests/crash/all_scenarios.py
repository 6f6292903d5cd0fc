"""Every scenario of the crash walk, by name."""

import scenarios_of_additions  # noqa: F401
from crash_scenarios import SCENARIOS

__all__ = ["SCENARIOS"]
