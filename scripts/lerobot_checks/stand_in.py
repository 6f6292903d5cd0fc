"""A pytest plug-in that gives LeRobot's tests our buffer, and lists those that must fail."""

import lerobot.rl.buffer
import pytest
import torch

from shmreplay.integrations.lerobot import ReplayBuffer
from shmreplay.integrations.torch import to_tensors


class WithArrays(ReplayBuffer):
    """Keeps floats, and shows its table as the ring of arrays that some tests read."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options | {"images": None})

    def _ring(self):
        keys = torch.from_numpy(self.table.keys())
        return to_tensors(self.table.get(keys.roll(self.table.info.num_inserted)).data)

    states = property(lambda self: self._ring()["observation"])
    next_states = property(lambda self: self._ring()["next_observation"])
    actions = property(lambda self: self._ring()["action"])
    rewards = property(lambda self: self._ring()["reward"])
    dones = property(lambda self: self._ring()["bootstrap_discount"] == 0)
    truncateds = property(lambda self: self._ring()["extras"]["truncated"])


ARRAYS = (AttributeError, "it reads the arrays inside LeRobot's buffer")
ROUNDING = (AssertionError, "it wants random floats back exactly, and images have 8 bits")
RANGE = (ValueError, "its images have values up to 9")
SIZES = (AssertionError, "it compares the buffers' tensors, and ours has none")
# For each buffer, the tests that fail, each with its error and the reason.
FAILURES = {
    ReplayBuffer: {
        "test_add_transition": ARRAYS,
        "test_add_over_capacity": ARRAYS,
        "test_to_lerobot_dataset": ARRAYS,
        "test_from_lerobot_dataset": ARRAYS,
        "test_sample_with_1_transition": ROUNDING,
        "test_sample_batch": ROUNDING,
        "test_async_iterator_shapes_basic": RANGE,
        "test_async_iterator_multiple_iterations": RANGE,
        "test_memory_optimization": SIZES,
    },
    WithArrays: {"test_memory_optimization": SIZES},
}


def pytest_generate_tests(metafunc):
    if metafunc.module.__name__.startswith("check_"):  # which compare with LeRobot's own buffer
        return
    cases = []
    for kind, failures in FAILURES.items():
        error, reason = failures.get(metafunc.function.__name__, (None, ""))
        mark = pytest.mark.xfail(error is not None, reason=reason, raises=error, strict=True)
        cases.append(pytest.param(kind, id=kind.__name__, marks=mark))
    metafunc.parametrize("stand_in", cases, indirect=True)


@pytest.fixture(autouse=True)
def stand_in(request, monkeypatch):
    if hasattr(request, "param"):
        monkeypatch.setattr(lerobot.rl.buffer, "ReplayBuffer", request.param)
        monkeypatch.setattr(request.module, "ReplayBuffer", request.param, raising=False)
