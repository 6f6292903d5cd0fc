"""The modules of the package `reverb`: shmreplay's, with TensorFlow's versions of some names."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

from shmreplay.integrations.reverb import datasets, pattern_dataset, serving, specs, tf_client

# Each has the names of the shmreplay module at the same path. A package precedes its modules.
_PATHS = (
    "",
    ".checkpointers",
    ".client",
    ".errors",
    ".item_selectors",
    ".pattern_dataset",
    ".platform",
    ".platform.checkpointers_lib",
    ".platform.default",
    ".platform.default.checkpointers",
    ".rate_limiters",
    ".replay_sample",
    ".reverb_types",
    ".server",
    ".structured_writer",
    ".timestep_dataset",
    ".trajectory_dataset",
    ".trajectory_writer",
)
_REPLACEMENTS: dict[str, Any] = {
    "Client": serving.Client,
    "PatternDataset": pattern_dataset.PatternDataset,
    "ReplaySample": specs.ReplaySample,
    "SampleInfo": specs.SampleInfo,
    "Server": serving.Server,
    "Table": serving.Table,
    "TimestepDataset": datasets.TimestepDataset,
    "TrajectoryDataset": datasets.TrajectoryDataset,
    "infer_signature": specs.infer_signature,
    "pattern_dataset_with_info": pattern_dataset.pattern_dataset_with_info,
}


def register(compress: bool) -> None:
    """Puts the package and all its modules into `sys.modules`, where imports then find them."""
    serving.set_compress(compress)
    names = {f"reverb{path}": _names_of(f"shmreplay{path}") for path in _PATHS}
    names["reverb.tf_client"] = {"TFClient": tf_client.TFClient}
    modules: dict[str, ModuleType] = {}
    for name, members in names.items():
        is_package = any(other.startswith(f"{name}.") for other in names)
        spec = importlib.machinery.ModuleSpec(name, None, origin=__file__, is_package=is_package)
        modules[name] = importlib.util.module_from_spec(spec)
        vars(modules[name]).update(members)
        parent, _, own_name = name.rpartition(".")
        if parent:
            setattr(modules[parent], own_name, modules[name])
    vars(modules["reverb"]).update(
        TFClient=tf_client.TFClient,
        structured=modules["reverb.structured_writer"],
        _set_compress=serving.set_compress,
    )
    sys.modules.update(modules)


def _names_of(module_name: str) -> dict[str, Any]:
    module = importlib.import_module(module_name)
    public = getattr(module, "__all__", None) or [n for n in vars(module) if not n.startswith("_")]
    return {name: _REPLACEMENTS.get(name) or getattr(module, name) for name in public}
