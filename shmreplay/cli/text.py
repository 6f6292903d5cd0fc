"""Names and numbers as text for people, and as JSON for programs."""

from __future__ import annotations

import json
import sys
from typing import Any


def plain(text: str) -> str:
    """Spells out control characters, so that a terminal shows the text and does not obey it."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(line: str) -> None:
    print(plain(line), flush=True)


def complain(line: str) -> None:
    if sys.stderr:  # if it was closed, print would write to stdout
        print(f"shmreplay: {plain(line)}", file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(number: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if number < 1000:
            return f"{number:.{int(number < 100 and unit != 'B')}f} {unit}"
        number /= 1024
    return f"{number:,.1f} TiB"


def brief(number: float) -> str:
    """Writes three significant digits: 0.25, 999, 1.23k, 45.6M."""
    scaled = float(f"{number:.3g}")
    for suffix in ("", "k", "M", "G"):
        if abs(scaled) < 1000:
            return f"{scaled:.3g}{suffix}"
        scaled /= 1000
    return f"{number:.3g}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f}s"
    whole = int(seconds)
    for large, small, length, part in (("d", "h", 86_400, 3600), ("h", "m", 3600, 60)):
        if whole >= length:
            return f"{whole // length}{large}{whole % length // part:02}{small}"
    return f"{whole // 60}m{whole % 60:02}s" if whole >= 60 else f"{whole}s"
