"""Lets pickles that an earlier release wrote find the classes that have since moved.

A pickle names a class by its module. Importing an old module gives a stand-in, which looks each
name up in the new one.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# From each old module to the one that has its names now.
MOVED_MODULES = {
    "shmreplay.compat": "shmreplay.reverb",
    "shmreplay.compat.columns": "shmreplay.reverb.columns",
    "shmreplay.compat.connection": "shmreplay.reverb.connection",
    "shmreplay.compat.dataset": "shmreplay.reverb.dataset",
    "shmreplay.compat.destination": "shmreplay.reverb.destination",
    "shmreplay.compat.history": "shmreplay.reverb.history",
    "shmreplay.compat.patterns": "shmreplay.reverb.patterns",
    "shmreplay.compat.sampling_datasets": "shmreplay.reverb.sampling_datasets",
    "shmreplay.index": "shmreplay.engine",
    "shmreplay.index.config": "shmreplay.engine.config",
    "shmreplay.storage.nests": "shmreplay.data.nests",
    "shmreplay.storage.ragged": "shmreplay.data.ragged",
    "shmreplay.storage.schema": "shmreplay.data.schema",
    "shmreplay.storage.spec": "shmreplay.data.spec",
    "shmreplay.table_info": "shmreplay.handle.info",
}


class _MovedModules:
    """An import finder and loader for the modules in MOVED_MODULES."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in MOVED_MODULES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # which asks for a plain module

    def exec_module(self, module: ModuleType) -> None:
        new_home = importlib.import_module(MOVED_MODULES[module.__name__])
        vars(module)["__getattr__"] = lambda name: getattr(new_home, name)


def install() -> None:
    """Makes the old modules importable. It goes last, so that no other import is slowed."""
    sys.meta_path.append(_MovedModules())
