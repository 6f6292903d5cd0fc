"""Checks of the plain arguments that users pass."""

import math
import numbers
import operator
import time
from typing import Any

import numpy as np

LARGEST_COUNT = 2**31 - 1
_LONGEST_TIMEOUT = 1e9


def whole_number(name: str, value: Any, least: int, most: int = LARGEST_COUNT) -> int:
    """Returns the argument called `name` as an int from `least` to `most`, or raises.

    A framework's scalar counts too, such as a learner's step in a tensor. So does a float
    that is a whole number, such as 1e6, unless it is so large that it may have been rounded.
    """
    if isinstance(value, float) and abs(value) <= 2**53 and value == int(value):
        value = int(value)
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least:,} to {most:,}, not {number:,}")
    return number


def real_number(name: str, value: Any, *, finite: bool = True) -> float:
    """Returns the argument called `name` as a float, or raises. NaN is always refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None
    if math.isnan(number) or (finite and math.isinf(number)):
        wanted = "a finite number" if finite else "a number"
        raise ValueError(f"{name} must be {wanted}, not {value}")
    return number


def flag(name: str, value: Any) -> bool:
    """Returns the argument called `name` as a bool, or raises: "no" and "edge" would be true."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def seconds(timeout: Any) -> float | None:
    """Checks a timeout, and returns None for one that never ends."""
    if timeout is None:
        return None
    if real_number("timeout", timeout, finite=False) < 0:
        raise ValueError(f"timeout must be at least 0 seconds, or None to wait; got {timeout}")
    return None if timeout > _LONGEST_TIMEOUT else float(timeout)


class Deadline:
    """One timeout, shared among several waits."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = seconds(timeout)
        self._began = time.monotonic()

    def left(self) -> float | None:
        if self.timeout is None:
            return None
        return max(0.0, self.timeout - (time.monotonic() - self._began))

    def passed(self) -> bool:
        return self.left() == 0
