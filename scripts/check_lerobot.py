"""Runs LeRobot's own tests, and its learner, on our buffer, and compares the two buffers' batches.

Run it with a Python that has `lerobot[dataset,grpcio-dep]`, pytest and `shmreplay[torch]`. Further
arguments go to pytest.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import pytest

CHECKS = Path(__file__).resolve().parent / "lerobot_checks"
OUR_TESTS = [CHECKS / "check_batches.py", CHECKS / "check_learner.py"]
ITS_TESTS = [
    "tests/utils/test_replay_buffer.py",
    "tests/rl/test_data_mixer.py",
    "tests/rl/test_actor_learner.py::test_learner_algorithm_wiring",
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a checkout of LeRobot, 0.6 or later")
    options, for_pytest = parser.parse_known_args()
    checkout = options.checkout.resolve()
    if not (checkout / ITS_TESTS[0]).is_file():
        parser.error(f"{checkout} is no checkout of LeRobot: it lacks {ITS_TESTS[0]}")
    sys.path[:0] = map(str, [checkout / "src", checkout, CHECKS])
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"HF_HOME": cache, "HF_HUB_OFFLINE": "1"}
        os.chdir(checkout)
        alone = ["--config-file", os.devnull, "--rootdir", checkout, "-p", "no:cacheprovider"]
        arguments = [*alone, "-p", "stand_in", "-rxf", *ITS_TESTS, *OUR_TESTS, *for_pytest]
        return pytest.main(list(map(str, arguments)))


if __name__ == "__main__":
    sys.exit(main())
