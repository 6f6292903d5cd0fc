"""Real Reverb, in an environment of its own: it pins TensorFlow, NumPy and Python."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

VARIABLE = "REVERB_PYTHON"
TENSORFLOW_VARIABLE = "TENSORFLOW_PYTHON"
ENVIRONMENT = Path(__file__).resolve().parents[2] / ".venv-reverb"
REQUIREMENTS = ("dm-reverb==0.14.0", "tensorflow==2.15.1", "numpy<2")
# The versions that both of those have wheels for.
INTERPRETERS = ("python3.11", "python3.10")


def reverb_python() -> str:
    """Finds a Python that imports `reverb`: $REVERB_PYTHON, or one that is set up on first use."""
    return _given(VARIABLE) or _own_python()


@functools.cache
def tensorflow_python() -> str:
    """Finds a Python with TensorFlow, pytest and shmreplay.

    It is $TENSORFLOW_PYTHON, or else Reverb's own, into which this checkout is installed afresh.
    """
    if given := _given(TENSORFLOW_VARIABLE):
        return given
    python = _own_python()
    print(f"Installing shmreplay into {ENVIRONMENT}", file=sys.stderr)
    wanted = [ENVIRONMENT.parent, "pytest", *REQUIREMENTS]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
    return python


def _given(variable: str) -> str | None:
    given = os.environ.get(variable)
    found = shutil.which(given) if given else None
    if given and found is None:
        raise SystemExit(f"${variable} is {given!r}, which is not a program")
    return found


def _own_python() -> str:
    python = ENVIRONMENT / "bin" / "python"
    # Written last, so that an installation that was cut off is made again.
    stamp = ENVIRONMENT / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != list(REQUIREMENTS):
        print(f"Installing Reverb and TensorFlow into {ENVIRONMENT}", file=sys.stderr)
        subprocess.run([_interpreter(), "-m", "venv", "--clear", ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS], check=True)
        stamp.write_text("\n".join(REQUIREMENTS))
    return str(python)


def _interpreter() -> str:
    if "python{}.{}".format(*sys.version_info) in INTERPRETERS:
        return sys.executable
    for found in filter(None, map(shutil.which, INTERPRETERS)):
        # A version manager's shim exists even where its Python does not.
        if subprocess.run([found, "--version"], capture_output=True).returncode == 0:
            return found
    raise SystemExit(
        f"Reverb 0.14 needs {' or '.join(INTERPRETERS)} on PATH; install one, or set ${VARIABLE} "
        "to a Python that has dm-reverb"
    )
