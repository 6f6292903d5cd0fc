"""The core with crash points: building it, and importing it in place of the installed one.

This module must not import shmreplay, which would bring in the installed core.
"""

import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import nanobind

ROOT = Path(__file__).parents[2]
CACHE = ROOT / "build" / "crash-points"
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")


def build():
    """Returns the library's path. It is built again only when a source has changed."""
    digest = hashlib.sha256(nanobind.__version__.encode())
    for source in [ROOT / "CMakeLists.txt", *sorted(ROOT.glob("shmreplay/**/*.[ch]pp"))]:
        digest.update(source.read_bytes())
    library = CACHE / f"{digest.hexdigest()[:16]}{SUFFIX}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            for outdated in CACHE.glob(f"*{SUFFIX}"):
                outdated.unlink()
            _compile(library)
    return library


def _compile(library):
    # The environment need not be activated for its cmake and ninja to be the ones used.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    options = {
        "SHMREPLAY_CRASH_POINTS": "ON",
        "CMAKE_BUILD_TYPE": "Debug",
        "CMAKE_CXX_FLAGS_DEBUG": "-O0 -D_GLIBCXX_ASSERTIONS",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        for arguments in (["-S", ROOT, "-B", folder, "-GNinja", *definitions], ["--build", folder]):
            subprocess.run(["cmake", *arguments], env=os.environ | {"PATH": path}, check=True)
        shutil.move(Path(folder) / f"_core{SUFFIX}", library)


def import_instead(library):
    assert "shmreplay" not in sys.modules

    class Finder:
        @staticmethod
        def find_spec(name, path, target=None):
            if name == "shmreplay._core":
                return importlib.util.spec_from_file_location(name, library)
            return None

    sys.meta_path.insert(0, Finder)
