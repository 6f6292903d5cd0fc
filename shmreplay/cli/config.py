"""The TOML file of `shmreplay serve`. Its keys are the arguments of the Python classes."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from shmreplay import (
    Episodes,
    Jpeg,
    Server,
    Spec,
    Table,
    Transitions,
    Windows,
    checkpointers,
    rate_limiters,
    selectors,
    storage,
)
from shmreplay.data.fields import dotted
from shmreplay.data.nests import MOST_DEPTH, Nest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Makers = dict[str, Callable[..., Any]]
Place = tuple[str, ...]

_MOST_CHARACTERS = 4 << 20
_LEAF = re.compile(r"\s*(\w+)\s*(?:\[([^]]*)\])?\s*")
_VARYING = ("none", "?", "-1")
_PATHS = ("path", "directory", "fallback_checkpoint_path")


def _by_name(*classes: type) -> Makers:
    return {re.sub("(?<!^)(?=[A-Z])", "_", kind.__name__).lower(): kind for kind in classes}


_SELECTORS = _by_name(*(vars(selectors)[name] for name in selectors.__all__ if name != "Selector"))
_CHOICES: dict[str, Makers] = {
    "sampler": _SELECTORS,
    "remover": _SELECTORS,
    "rate_limiter": _by_name(*(vars(rate_limiters)[name] for name in rate_limiters.__all__)),
    "storage": _by_name(storage.SharedMemory, storage.Memmap),
    "items": _by_name(Windows, Episodes, Transitions),
}
_TABLES: Makers = {"table": Table, "queue": Table.queue, "stack": Table.stack}


class ConfigError(ValueError):
    """A fault in the file. Its message names the place."""


def read(path: Path) -> dict[str, Any]:
    """Reads the file, and returns the arguments of `Server`."""
    try:
        return _Reader(path.absolute().parent).arguments(Server, _parse(path), ())
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _parse(path: Path) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            content = file.read(_MOST_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise ConfigError("it is not UTF-8, which TOML requires; save it as UTF-8") from None
    if len(content) > _MOST_CHARACTERS:
        raise ConfigError(f"it has more than {_MOST_CHARACTERS:,} characters")
    try:
        document: dict[str, Any] = tomllib.loads(content)
    except RecursionError:
        raise ConfigError("it is nested too deeply") from None
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = ": " + content.split("\n")[int(at[1]) - 1].strip()[:120] if at else ""
        hint = "; a backslash needs 'single quotes'" * ("\\" in line)
        raise ConfigError(f"it is not valid TOML: {error}{line}{hint}") from None
    return document


class _Reader:
    """Turns the parsed file into objects. Relative paths start at `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def arguments(self, make: Callable[..., Any], given: Any, place: Place) -> dict[str, Any]:
        if not isinstance(given, dict):
            raise _fault(place, f"must be a section of keys, not {given!r}")
        parameters = dict(inspect.signature(make).parameters)
        for unusable in ("extensions", "replace"):  # `serve` starts only one server
            parameters.pop(unusable, None)
        for key in given:
            if key not in parameters:
                raise _fault(place, f"unknown key {key!r}; {_advice(key, parameters, place)}")
        missing = [
            name
            for name, parameter in parameters.items()
            if (parameter.default is parameter.empty or name == "max_size") and name not in given
        ]
        if missing:
            raise _fault(place, f"lacks {', '.join(missing)}{_example(missing[0], make, place)}")
        return {
            key: self._value(parameters[key], value, (*place, key)) for key, value in given.items()
        }

    def _make(self, make: Callable[..., Any], given: Any, place: Place) -> Any:
        arguments = self.arguments(make, given, place)
        with _blaming(place):
            return make(**arguments)

    def _choose(self, makers: Makers, given: Any, place: Place) -> Any:
        """Makes an object from "name", or { type = "name", argument = ... }."""
        arguments = dict(given) if isinstance(given, dict) else {"type": given}
        chosen = arguments.pop("type", None)
        if not isinstance(chosen, str):
            raise _fault(place, f"needs a type, which is one of {', '.join(makers)}")
        folded = {name.replace("_", ""): make for name, make in makers.items()}
        make = folded.get(re.sub(r"[\s_-]|\(\)", "", chosen).lower())
        if make is None:
            advice = _advice(chosen, makers)
            if "(" in chosen:
                advice = 'write arguments as { type = "NAME", ARGUMENT = VALUE }'
            raise _fault(place, f"unknown type {chosen!r}; {advice}")
        return self._make(make, arguments, place)

    def _value(self, parameter: inspect.Parameter, value: Any, place: Place) -> Any:
        key = parameter.name
        if key in _CHOICES:
            return self._choose(_CHOICES[key], value, place)
        if key == "tables":
            return self._tables(value)
        if key == "checkpointer":
            return self._make(checkpointers.DefaultCheckpointer, value, place)
        if key == "signature":
            word = value.strip().lower() if isinstance(value, str) else None
            return None if word == "none" else word if word == "infer" else _nest(value, place)
        if key in _PATHS:
            if not isinstance(value, str) or not value:
                raise _fault(place, f"must be a path in quotes, not {value!r}")
            if "://" in value:  # for the class to refuse; joining would make a folder of it
                return value
            return str(self._folder / os.path.expanduser(value))
        if key == "compress":
            return self._compress(value, place)
        if isinstance(parameter.default, bool) and not isinstance(value, bool):
            raise _fault(place, f"must be true or false, without quotes, not {value!r}")
        return value.lower() if key == "frame_padding" and isinstance(value, str) else _whole(value)

    def _tables(self, given: Any) -> list[Table]:
        """Makes tables from [tables.NAME] sections, or from [[tables]] that each have a name."""
        named = list(given.items()) if isinstance(given, dict) else given
        if isinstance(given, list) and all(isinstance(t, dict) and "name" in t for t in given):
            named = [(table["name"], table) for table in given]
        elif not isinstance(given, dict) or not all(isinstance(t, dict) for t in given.values()):
            raise _fault(("tables",), "each table is a section with its name, as [tables.replay]")
        tables = []
        for name, table in named:
            place = ("tables", str(name))
            if table.get("name", name) != name:
                raise _fault(place, f"has a second name, {table['name']!r}; remove one")
            tables.append(self._choose(_TABLES, {"type": "table", "name": name} | table, place))
        return tables

    def _compress(self, given: Any, place: Place) -> Any:
        if isinstance(given, dict):
            return dict(self._codecs(given, place, ()))
        is_quoted_flag = isinstance(given, str) and given.lower() in ("true", "false")
        if is_quoted_flag or not isinstance(given, bool | str | list):
            raise _fault(
                place, f"must be true or false, without quotes, or a list of fields, not {given!r}"
            )
        return given

    def _codecs(
        self, given: dict[str, Any], place: Place, path: Place
    ) -> Iterator[tuple[str, Any]]:
        """Yields each field with its codec. TOML reads a dotted key without quotes as a nest."""
        for key, codec in given.items():
            field = (*path, key)
            if (
                isinstance(codec, dict)
                and codec
                and not codec.keys() & {"type", "quality", "layout"}
            ):
                yield from self._codecs(codec, place, field)
            elif isinstance(codec, bool):
                yield dotted(field), codec
            else:
                yield dotted(field), self._choose(_by_name(Jpeg), codec, place + field)


def _nest(given: Any, place: Place) -> Nest:
    if len(place) > MOST_DEPTH + 3:
        raise _fault(place[:6], f"a signature may be {MOST_DEPTH} levels deep")
    if isinstance(given, list):
        return tuple(_nest(child, (*place, str(number))) for number, child in enumerate(given))
    if not isinstance(given, dict):
        match = _LEAF.fullmatch(given) if isinstance(given, str) else None
        if not match:
            raise _fault(place, f'a leaf is written as "float32" or "uint8[84, 84]", not {given!r}')
        sizes = match[2].strip().removesuffix(",").split(",") if (match[2] or "").strip() else []
        return _spec(sizes, match[1], place)
    if isinstance(given.get("dtype"), str) and isinstance(given.get("shape", []), list):
        unknown = given.keys() - {"shape", "dtype"}
        if unknown:
            key = min(unknown)
            raise _fault(place, f"unknown key {key!r}; {_advice(key, ('shape', 'dtype'))}")
        return _spec(given.get("shape", []), given["dtype"], place)
    return {key: _nest(child, (*place, key)) for key, child in given.items()}


def _spec(sizes: list[Any], dtype: str, place: Place) -> Spec:
    words = [str(_whole(size)).strip().lower() for size in sizes]
    with _blaming(place):
        try:
            shape = [None if word in _VARYING else _whole(float(word)) for word in words]
        except ValueError:
            raise ValueError(f"a size is a number, or None if it varies; got {sizes}") from None
        return Spec(shape, dtype.strip().lower())


def _whole(value: Any) -> Any:
    """Turns a whole float into an integer, since TOML reads 1e6 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _advice(word: str, known: Iterable[str], place: Place = ()) -> str:
    """Says what may have been meant by a word that is not among the known ones."""
    known = list(known)
    if place and word in inspect.signature(Server).parameters and word not in (*known, "replace"):
        return "it belongs to the server, so put it above the first [section]"
    nearest = difflib.get_close_matches(word.lower(), known, 1)
    nearest = nearest or [name for name in known if word.lower() in name.split("_")]
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(known)}" if known else "it takes none"


def _example(argument: str, make: Callable[..., Any], place: Place) -> str:
    if argument == "tables":
        return "; add a section such as [tables.replay]"
    names = [name for kinds in _CHOICES.values() for name, kind in kinds.items() if kind is make]
    return f'; write {place[-1]} = {{ type = "{names[0]}", {argument} = ... }}' if names else ""


def _fault(place: Place, message: str) -> ConfigError:
    return ConfigError(f"{'.'.join(place)}: {message}" if place else message)


@contextlib.contextmanager
def _blaming(place: Place) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, ImportError) as error:
        raise _fault(place, str(error)) from None
