"""A nest of specs, taken apart once."""

from __future__ import annotations

import inspect
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from shmreplay import _core
from shmreplay.data import nests
from shmreplay.data.jpeg_frames import Frames
from shmreplay.data.nests import Nest, Path
from shmreplay.data.ragged import Ragged
from shmreplay.data.spec import (
    Spec,
    dtype_name,
    is_boxed,
    spec_of_declaration,
    spec_of_value,
    unwrap_space,
)
from shmreplay.data.values import Array, Lead, as_array, coerce, natural_array
from shmreplay.errors import SignatureError


class Schema:
    """The specs of a nest's leaves, in their order, and the structure that holds them."""

    inferred = False
    """Whether a table took it from its first item, which errors then say."""
    notes: dict[str, Any] | None = None
    """JSON that an integration keeps with the signature, for every process and in checkpoints."""

    def __init__(self, signature: Nest) -> None:
        self.specs: list[Spec] = []
        self.paths: list[Path] = []
        self.frames: dict[int, Frames] = {}
        """Of the leaves that a table stores as JPEG, whose values may be files."""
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
        """Finds the schema of an example, less its leading axes. No leaf becomes an object."""

        def spec_of(path: Path, value: Any) -> Spec:
            spec = inferred_spec(value, nests.name_of(path))
            if len(spec.shape) < lead_axes:
                raise SignatureError(
                    f"{nests.name_of(path)} has shape {spec.shape}, and lacks a leading axis; a "
                    "list counts as a nest until the signature is known, so pass arrays"
                )
            return Spec(spec.shape[lead_axes:], spec.dtype)

        signature = nests.transform(example, spec_of)
        if lead_axes:
            _warn_of_lists(signature, ())
        return cls(signature)

    @property
    def signature(self) -> Nest:
        """The nest of specs."""
        return self.unflatten(self.specs)

    def flatten(self, nest: Nest) -> list[Any]:
        """Returns the values at the leaves, or raises a SignatureError that names the field."""
        leaves = self.structure.flatten(nest)
        if leaves is not None:
            return leaves
        try:
            return list(nests.match(self.numbers, nest))
        except SignatureError as error:
            self.explain(error)
            raise

    def coerce(self, leaf: int, value: Any, lead: Lead = ()) -> Array:
        """Converts a value to an array that fits this leaf's spec, or raises SignatureError."""
        try:
            if leaf in self.frames:
                value = self.frames[leaf].read_files(value, self.names[leaf], lead)
            return coerce(value, self.specs[leaf], self.names[leaf], lead)
        except SignatureError as error:
            self.explain(error, f"{self.names[leaf]} as {self.specs[leaf]}")
            raise

    def take_frames(self, other: Schema, fields: dict[str, str]) -> None:
        """Lets each of these top-level fields take files as the named one of `other` does."""
        frames = {other.paths[leaf]: each for leaf, each in other.frames.items()}
        for leaf, (field, *rest) in enumerate(self.paths):
            if found := frames.get((fields.get(str(field), field), *rest)):
                self.frames[leaf] = found

    def explain(self, error: SignatureError, fixed: str = "its fields, shapes and dtypes") -> None:
        """Adds to the error's message where an inferred signature came from, and the remedy."""
        if self.inferred:
            error.args = (
                f"{error}. The table has signature='infer', so its first item fixed {fixed}; to "
                "choose, declare the signature with a Spec(shape, dtype) for each leaf, such as "
                "Spec((), 'float32'), or write a first item of the types that you want",
            )

    def to_json(self) -> dict[str, Any]:
        """Describes the schema as shared memory and checkpoints hold it."""
        leaves = [{"shape": list(s.shape), "dtype": dtype_name(s.dtype)} for s in self.specs]
        description = {"structure": nests.to_json(self.numbers), "leaves": leaves}
        if self.notes:
            description["notes"] = self.notes
        return description

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> Schema:
        """Rebuilds the schema that `to_json` described."""
        specs = [Spec(leaf["shape"], leaf["dtype"]) for leaf in description["leaves"]]
        structure = _core.Structure(nests.from_json(description["structure"]))
        schema = cls(structure.unflatten(specs))
        schema.notes = description.get("notes")
        return schema


def inferred_spec(value: Any, name: str) -> Spec:
    """Finds the spec of a leaf that no signature describes. Raises SignatureError for a nest."""
    if value is None or isinstance(value, list | tuple | Mapping):
        raise SignatureError(f"{name} is a nest, and not a leaf")
    if isinstance(value, Ragged):
        return Spec((len(value), *value.spec.shape), value.spec.dtype)
    try:
        spec = _own_spec(value) or _spec_of_elements(value)
    except (ValueError, TypeError) as error:
        raise SignatureError(f"{name}: {error}") from error
    if spec.dtype.kind == "O":
        raise SignatureError(
            f"{name} holds a {type(value).__name__} that is no array of numbers, number or string; "
            "to store Python objects, declare the leaf as Spec((), object)"
        )
    return spec


def _own_spec(value: Any) -> Spec | None:
    """Returns the spec that a value states, unless its dtype is object or is not NumPy's."""
    try:
        spec = spec_of_value(value)
    except TypeError:  # such as the dtypes of pandas
        return None
    return None if spec.dtype.kind == "O" else spec


def _spec_of_elements(value: Any) -> Spec:
    array = as_array(value)
    if array.dtype.kind != "O":
        return Spec(array.shape, array.dtype)
    for kind in (bytes, str):
        if all(isinstance(element, kind) for element in array.flat):
            return Spec(array.shape, kind)
    array = natural_array(array)
    # NumPy makes text of the numbers that lie beside text.
    return Spec(array.shape, object if is_boxed(array.dtype) else array.dtype)


def _warn_of_lists(signature: Nest, path: Path) -> None:
    """Warns of each list in a first batch that could as well be meant as a list of items."""
    if isinstance(signature, dict):
        keys = list(signature)
    elif isinstance(signature, list | tuple):
        keys = list(range(len(signature)))
    else:
        return
    if isinstance(signature, list) and _are_alike(signature):
        parts = len(signature)
        warnings.warn(
            f"{nests.name_of(path) if path else 'the batch'} is a list of {parts}, which "
            f"signature='infer' takes for a nest: each item has {parts} parts, and the first axis "
            f"of each array counts the items. If you meant {parts} items, stack them, as with "
            "numpy.stack; if you meant a nest, pass a tuple or declare the signature",
            stacklevel=_caller_level(),
        )
        return
    for key in keys:
        _warn_of_lists(signature[key], (*path, key))


def _are_alike(signatures: list[Nest]) -> bool:
    """Whether these have leaves, and all have one structure and the same shapes."""
    schemas = list(map(Schema, signatures))
    outlines = {(*schema.paths, *(spec.shape for spec in schema.specs)) for schema in schemas}
    return len(outlines) == 1 and outlines != {()}


def _caller_level() -> int:
    """Returns the stacklevel at which a warning names the nearest line outside this package."""
    modules = [entry.frame.f_globals.get("__name__", "") for entry in inspect.stack(0)]
    inside = itertools.takewhile(lambda name: name.startswith("shmreplay."), modules)
    return len(list(inside))


def schema_difference(
    old: Schema, new: Schema, wording: str = "{} was {}, and is now {}"
) -> str | None:
    """Says why items of the one do not fit the other, or returns None if they do."""
    old_specs, new_specs = (dict(zip(s.names, s.specs, strict=True)) for s in (old, new))
    for name in old_specs | new_specs:
        before, after = old_specs.get(name, "absent"), new_specs.get(name, "absent")
        if before != after:
            return wording.format(name, before, after)
    if old.paths != new.paths or old.numbers != new.numbers:
        return "the fields are nested or ordered differently"
    return None
