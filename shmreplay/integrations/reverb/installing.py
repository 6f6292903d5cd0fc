"""Putting our `reverb` first on the search path of this process and of its children."""

from __future__ import annotations

import os
import sys
from pathlib import Path

# Each holds a reverb.py. So the path alone carries the choice, also through a fork server.
_FOLDERS = {
    False: str(Path(__file__).resolve().parent / "search_path" / "plain"),
    True: str(Path(__file__).resolve().parent / "search_path" / "compressed"),
}


def install(*, compress: bool = False) -> None:
    """Makes `import reverb` give shmreplay, in this process and in those that it starts.

    Under that name, datasets are `tf.data` datasets, specs are TensorFlow's, and there is a
    `TFClient`. TensorFlow is loaded by `import reverb`, not by this call. It changes `sys.path`
    and $PYTHONPATH, and can be repeated.

    Args:
        compress: Whether each `reverb.Table` that is made from now on has `compress=True`.

    Raises:
        RuntimeError: Another `reverb` has been imported already.

    Example:
        >>> import subprocess, sys
        >>> program = '''
        ... from shmreplay.integrations.reverb import install
        ... install(compress=True)
        ... import importlib.util
        ... print("shmreplay" in importlib.util.find_spec("reverb").origin)
        ... '''
        >>> subprocess.check_output([sys.executable, "-c", program], text=True).strip()
        'True'
    """
    if not isinstance(compress, bool):
        raise TypeError(f"compress must be True or False, not {compress!r}")
    imported = sys.modules.get("reverb")
    if imported is not None:
        if not hasattr(imported, "_set_compress"):
            raise RuntimeError(
                f"{imported!r} has been imported already, and what uses it would keep it; call "
                "install() before anything imports reverb, acme or tf_agents"
            )
        imported._set_compress(compress)
    sys.path[:] = _with_folder_first(sys.path, compress)
    inherited = os.environ.get("PYTHONPATH")
    entries = inherited.split(os.pathsep) if inherited else []
    os.environ["PYTHONPATH"] = os.pathsep.join(_with_folder_first(entries, compress))


def _with_folder_first(entries: list[str], compress: bool) -> list[str]:
    others = [entry for entry in entries if entry not in _FOLDERS.values()]
    return [_FOLDERS[compress], *others]
