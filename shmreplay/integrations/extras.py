"""Importing the package that an integration is for."""

from __future__ import annotations

import importlib
from types import ModuleType


def require(package: str, extra: str | None = None) -> ModuleType:
    """Imports `package`, or says which extra installs it: by default the one of the same name."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package.partition(".")[0]:
            raise  # It is installed but broken, and its own error says how.
        raise ModuleNotFoundError(
            f"This integration needs {error.name}: pip install 'shmreplay[{extra or error.name}]'",
            name=error.name,
        ) from None
