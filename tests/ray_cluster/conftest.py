import importlib.util
import runpy
import types

import pytest
from support import ROOT


@pytest.fixture(scope="session")
def ray_example():
    """The example's names, Ray among them."""
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs shmreplay[ray]")
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "ray_cluster.py")))
