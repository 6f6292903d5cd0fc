"""Finds the examples in the package's docstrings, and runs them."""

import ast
import doctest

import numpy as np
import pytest
from support import ROOT

import shmreplay
from shmreplay import Spec, Table, rate_limiters, selectors

REPLAY = Table(
    "replay",
    sampler=selectors.Prioritized(0.6),
    remover=selectors.Fifo(),
    max_size=100,
    rate_limiter=rate_limiters.MinSize(1),
    signature={"obs": Spec((3,), "float32"), "reward": Spec((), "float32")},
)
"""The table behind the `replay` that examples assume, as `TableHandle`'s docstring declares it."""

_OPTIONS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def examples_in(*, ray):
    """A pytest parameter for each docstring with an example, in Ray's integration or outside it.

    It reads the source, so that collecting imports no framework.
    """
    found = []
    for path in sorted((ROOT / "shmreplay").rglob("*.py")):
        parts = path.relative_to(ROOT / "shmreplay").with_suffix("").parts
        if (parts[:2] == ("integrations", "ray")) == ray:
            found += _examples_under(ast.parse(path.read_text()), ".".join(parts), path)
    return [pytest.param(example, id=example.name) for example in found]


def _examples_under(node, name, path):
    text = ast.get_docstring(node, clean=False) or ""
    if ">>>" in text:
        yield parse(text, name, str(path), node.body[0].lineno - 1)
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield from _examples_under(child, f"{name}.{child.name}", path)


def parse(text, name="example", filename=None, line=0):
    return doctest.DocTestParser().get_doctest(text, {}, name, filename, line)


def run_example(example, **names):
    """Fails unless it prints what it shows. It sees `np`, `shmreplay` and the names given."""
    example.globs = {"__name__": "__main__", "np": np, "shmreplay": shmreplay, **names}
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=_OPTIONS)
    result = runner.run(example, out=report.append)
    assert not result.failed, "".join(report)
