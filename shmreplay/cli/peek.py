"""`shmreplay peek`."""

from __future__ import annotations

import base64
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from shmreplay.cli import display, text
from shmreplay.cli.display import label
from shmreplay.cli.item_sources import LiveItems, SavedItems, read_items
from shmreplay.cli.status import Facts
from shmreplay.common.arguments import LARGEST_COUNT
from shmreplay.data.fields import dotted
from shmreplay.data.ragged import Ragged
from shmreplay.data.spec import Spec, dtype_name

_COUNT = 5
_SHOWN_VALUES = 6
_SHOWN_CHARACTERS = 200


class Leaf(NamedTuple):
    name: str
    spec: Spec
    value: Any


def run(
    target: str,
    saved_table: str | None,
    count: int | None,
    highest: bool,
    keys: list[int],
    png: Path | None,
    as_json: bool,
) -> None:
    if keys and (highest or count):
        other = "--highest" if highest else "--count"
        raise ValueError(f"--key and {other} each choose the items; give one of them")
    if png and png.suffix.lower() not in (".png", ""):
        raise ValueError(f"--png writes only PNG, and {png.name!r} names another format")

    def show(source: LiveItems | SavedItems) -> None:
        wanted = list(dict.fromkeys(keys)) or _choose(source, count or _COUNT, highest)
        found = _read(source, wanted)
        items = [found[key] for key in wanted if key in found]
        if as_json:
            text.print_json({"items": [_as_json(item) for item in items]})
        elif items:
            display.show(*[part for item in items for part in _describe(item)])
        elif not keys:
            text.say("The items left before they could be read." if wanted else "It is empty.")
        if png and items:
            from shmreplay.cli import pictures  # which loads Pillow

            drawn = pictures.write_png(items, source.config.items, png)
            if not as_json:
                text.say(f"Drew {text.counted(drawn, 'frame')} in {png}")
        missing = [str(key) for key in keys if key not in found]
        if missing:
            raise ValueError(f"no item of {target!r} has the key {', '.join(missing)}")
        if png and not items:
            raise ValueError(f"there is no item to draw, so {png} was not written")

    read_items(target, saved_table, show)


def _choose(source: LiveItems | SavedItems, count: int, highest: bool) -> list[int]:
    """Returns the keys to show, in the order in which to show them."""
    if highest:
        keys, priorities = source.priorities()
        if count < len(keys):  # spares sorting those that are not shown
            best = np.argpartition(priorities, -count)[-count:]
            keys, priorities = keys[best], priorities[best]
        keys = keys[np.argsort(priorities)]
    else:
        keys = source.keys(newest=min(count, LARGEST_COUNT))
    return list(keys[::-1].tolist())


def _read(source: LiveItems | SavedItems, keys: list[int]) -> dict[int, Facts]:
    found = {}
    for batch in source.batches(np.array(keys, np.int64)):
        names = [dotted(path) for path in batch.schema.paths]
        columns = list(zip(names, batch.schema.specs, batch.leaves, strict=True))
        for row, key in enumerate(batch.info["key"].tolist()):
            info = {name: values[row].item() for name, values in batch.info.items()}
            data = [Leaf(name, spec, leaf[row]) for name, spec, leaf in columns]
            found[key] = info | {"data": data}
    return found


def _describe(item: Facts) -> list[RenderableType]:
    heading = Text.assemble(
        (f"key {item['key']}", "bold"),
        f"  priority {item['priority']:.6g}  sampled {text.counted(item['times_sampled'], 'time')}",
    )
    rows = display.fields()
    rows.add_column(overflow="fold")
    for name, spec, value in item["data"]:
        kind = f"{dtype_name(spec.dtype)}{_shape(value) or ''}"
        rows.add_row(label(name), Text(kind, "dim"), label(_summary(value, spec)))
    return [heading, Padding.indent(rows, 2)]


def _shape(value: Any) -> list[int | None]:
    if isinstance(value, Ragged):
        return [len(value), *value.spec.shape]
    return list(getattr(value, "shape", ()))


def _summary(value: Any, spec: Spec) -> str:
    if value is None:  # an object in the padding of a window
        return "None"
    if isinstance(value, bytes) and spec.dtype.kind == "O":
        return f"<pickle of {text.counted(len(value), 'byte')}>"
    if isinstance(value, str | bytes):
        rest = f"... ({len(value):,} long)" * (len(value) > _SHOWN_CHARACTERS)
        return repr(value[:_SHOWN_CHARACTERS]) + rest
    if not _shape(value):
        number = value.item()
        return f"{number:.4g}" if isinstance(number, float | complex) else str(number)
    parts = value if isinstance(value, Ragged) else value.reshape(-1)
    first = ", ".join(_summary(part, spec) for part in parts[:_SHOWN_VALUES])
    if len(parts) <= _SHOWN_VALUES:
        return f"[{first}]"
    if isinstance(parts, Ragged) or spec.dtype.kind not in "iuf":
        return f"[{first}, ...]"
    return f"[{first}, ...] from {_summary(parts.min(), spec)} to {_summary(parts.max(), spec)}"


def _as_json(item: Facts) -> Facts:
    data = [
        {"name": name, "dtype": dtype_name(spec.dtype), "shape": _shape(value)}
        | {"value": _json_value(value)}
        for name, spec, value in item["data"]
    ]
    # Many readers of JSON round an integer above 2**53.
    return item | {"key": str(item["key"]), "data": data}


def _json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biu":
            return value.tolist()
        if value.dtype.kind != "O":  # tolist() keeps a long double as it is
            value = value.astype(complex if value.dtype.kind == "c" else float)
        value = value.tolist()
    if isinstance(value, list | Ragged):
        return [_json_value(part) for part in value]
    if isinstance(value, complex):
        return [_json_value(value.real), _json_value(value.imag)]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
