"""Runs the tests of `integrations.reverb` that need TensorFlow, in an environment that has it.

Further arguments go to pytest.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from benchmarks.peers.reverb_environment import tensorflow_python  # noqa: E402

CHECKS = "tests/reverb/with_tensorflow/check_tensorflow.py"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--real", action="store_true", help="run them on Reverb itself")
    options, for_pytest = parser.parse_known_args()
    environment = os.environ | {"CHECK_REAL_REVERB": "1" if options.real else ""}
    # The suite's settings and fixtures need packages that this environment lacks.
    alone = ["--noconftest", "--config-file", os.devnull, "--rootdir", str(ROOT)]
    command = [tensorflow_python(), "-m", "pytest", *alone, CHECKS, *for_pytest]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
