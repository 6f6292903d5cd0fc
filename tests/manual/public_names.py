"""Where the public names are."""

import importlib.util

import pytest

EXTRAS = ("gymnasium", "torch", "torchrl", "ray", "sb3", "lerobot")
PACKAGES = {"sb3": "stable_baselines3", "lerobot": "torch"}  # where an integration needs another
PUBLIC_MODULES = [
    "shmreplay",
    "shmreplay.checkpointers",
    "shmreplay.integrations.dreamer",
    "shmreplay.integrations.reverb",
    "shmreplay.pattern_dataset",
    "shmreplay.rate_limiters",
    "shmreplay.selectors",
    "shmreplay.storage",
    "shmreplay.structured_writer",
    *(f"shmreplay.integrations.{extra}" for extra in EXTRAS),
]
# The modules whose public classes are given out by the handle, under no name of the package's.
RETURNED = {
    "shmreplay.handle.batches": ["Batches"],
    "shmreplay.handle.mix": ["Mix"],
    "shmreplay.handle.claims": ["Claim"],
    "shmreplay.handle.reservation": ["Reservation"],
    "shmreplay.handle.step_stream": ["StepStream"],
    "shmreplay.handle.transition_stream": ["TransitionStream"],
}


def skip_without_extra(name):
    for extra in EXTRAS:
        package = PACKAGES.get(extra, extra)
        if f"integrations.{extra}." in f"{name}." and not importlib.util.find_spec(package):
            pytest.skip(f"needs {extra}")
