"""Every scenario of the crash walk, by name."""

import scenarios_of_checkpoints  # noqa: F401
import scenarios_of_hindsight  # noqa: F401
import scenarios_of_index  # noqa: F401
import scenarios_of_items  # noqa: F401
import scenarios_of_memory  # noqa: F401
import scenarios_of_streams  # noqa: F401
from crash_scenarios import SCENARIOS

__all__ = ["SCENARIOS"]
import scenarios_of_claims_and_expiry  # noqa: F401
import scenarios_of_compression  # noqa: F401
import scenarios_of_mixes  # noqa: F401
import scenarios_of_recorded_steps  # noqa: F401
import scenarios_of_updates  # noqa: F401
