"""A nest of specs, taken apart once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shmreplay import _core
from shmreplay.data import nests
from shmreplay.data.nests import Nest, Path
from shmreplay.data.spec import (
    Spec,
    dtype_name,
    spec_of_declaration,
    spec_of_value,
    unwrap_space,
)
from shmreplay.data.values import Array, Lead, coerce
from shmreplay.errors import SignatureError


class Schema:
    """The specs of a nest's leaves, in their order, and the structure that holds them."""

    def __init__(self, signature: Nest) -> None:
        self.specs: list[Spec] = []
        self.paths: list[Path] = []
        self.numbers: Nest = nests.transform(signature, self._add_leaf, unwrap_space)
        """The nest, with each leaf's number in its place."""
        self.names = [nests.name_of(path) for path in self.paths]
        self.structure = _core.Structure(self.numbers)
        self.unflatten: Callable[[list[Any]], Nest] = self.structure.unflatten

    def _add_leaf(self, path: Path, leaf: Any) -> int:
        try:
            self.specs.append(leaf if isinstance(leaf, Spec) else spec_of_declaration(leaf))
        except (ValueError, TypeError) as error:
            raise ValueError(f"the signature of {nests.name_of(path)}: {error}") from error
        self.paths.append(path)
        return len(self.specs) - 1

    @classmethod
    def infer(cls, example: Nest, lead_axes: int = 0) -> Schema:
        """What the example fits, without its leading axes. No leaf is ever taken for an object."""

        def spec_of(path: Path, value: Any) -> Spec:
            spec = inferred_spec(value, nests.name_of(path))
            if len(spec.shape) < lead_axes:
                raise SignatureError(
                    f"{nests.name_of(path)} has shape {spec.shape}, and lacks a leading axis; a "
                    "list counts as a nest until the signature is known, so pass arrays"
                )
            return Spec(spec.shape[lead_axes:], spec.dtype)

        return cls(nests.transform(example, spec_of))

    @property
    def signature(self) -> Nest:
        return self.unflatten(self.specs)

    def flatten(self, nest: Nest) -> list[Any]:
        """The values at this schema's leaves, or a SignatureError that names the field."""
        leaves = self.structure.flatten(nest)
        return list(nests.match(self.numbers, nest)) if leaves is None else leaves

    def coerce(self, leaf: int, value: Any, lead: Lead = ()) -> Array:
        return coerce(value, self.specs[leaf], self.names[leaf], lead)

    def to_json(self) -> dict[str, Any]:
        leaves = [{"shape": list(s.shape), "dtype": dtype_name(s.dtype)} for s in self.specs]
        return {"structure": nests.to_json(self.numbers), "leaves": leaves}

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> Schema:
        specs = [Spec(leaf["shape"], leaf["dtype"]) for leaf in description["leaves"]]
        structure = _core.Structure(nests.from_json(description["structure"]))
        return cls(structure.unflatten(specs))


def inferred_spec(value: Any, name: str) -> Spec:
    """The spec of a value that no signature describes."""
    try:
        spec = spec_of_value(value)
    except (ValueError, TypeError) as error:
        raise SignatureError(f"{name}: {error}") from error
    if spec.dtype.kind != "O":
        return spec
    if hasattr(value, "flat"):
        for kind in (bytes, str):
            if all(isinstance(element, kind) for element in value.flat):
                return Spec(spec.shape, kind)
    raise SignatureError(
        f"{name} holds a {type(value).__name__} that is no array of numbers, number or string; to "
        "store Python objects, declare the leaf as Spec((), object)"
    )


def schema_difference(old: Schema, new: Schema) -> str | None:
    """What keeps items of the one from fitting the other. The order of a dict is irrelevant."""
    old_specs, new_specs = (dict(zip(s.names, s.specs, strict=True)) for s in (old, new))
    for name in old_specs | new_specs:
        before, after = old_specs.get(name, "absent"), new_specs.get(name, "absent")
        if before != after:
            return f"{name} was {before}, and is now {after}"
    if old.paths != new.paths or old.numbers != new.numbers:
        return "the fields are nested or ordered differently"
    return None
