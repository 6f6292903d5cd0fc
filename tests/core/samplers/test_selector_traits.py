"""Each selector does what its traits say, and nothing else in the package knows it by name."""

import ast
import dataclasses

import numpy as np
import pytest
from support import ROOT

from shmreplay import Server, Spec, Table, _core, rate_limiters, selectors
from shmreplay.engine.selector_config import TRAITS

PRIORITIES = np.array([3.0, 1.0, 4.0, 2.0])
KINDS = [vars(selectors)[name] for name in selectors.__all__ if name != "Selector"]
SELECTORS = [kind(1.0) if dataclasses.fields(kind) else kind() for kind in KINDS]


def test_the_core_the_traits_and_the_public_classes_have_the_same_selectors():
    public = {selector._config().kind for selector in SELECTORS}
    assert public == set(TRAITS) == set(_core.SelectorKind.__members__)


@pytest.mark.parametrize("selector", SELECTORS, ids=repr)
def test_a_selector_draws_as_its_traits_say(selector):
    draws, follows, first = selector._config().traits
    limiter, signature = rate_limiters.MinSize(1), Spec((), "int64")
    table = Table("t", selector, selectors.Fifo(), 4, limiter, signature=signature)
    with Server([table]) as server, server.attach("t", seed=0) as handle:
        handle.extend(np.arange(4), PRIORITIES)
        info, drawn = handle.sample(4000)
        assert handle.info.sampler_options.is_deterministic == (draws == "in_order")
    followed = {"nothing": np.ones(4), "priority": PRIORITIES, "age": np.arange(4, 0, -1)}[follows]
    if draws == "in_order":
        assert set(drawn) == {{"lowest": np.argmin, "highest": np.argmax}[first](followed)}
        return
    weights = 0.5**followed if follows == "age" else followed
    chances = weights / weights.sum()
    np.testing.assert_allclose(info.probability, chances[drawn])
    np.testing.assert_allclose(np.bincount(drawn) / len(drawn), chances, atol=0.03)
    in_epochs = (np.sort(drawn.reshape(-1, 4)) == np.arange(4)).all()
    assert in_epochs == (draws == "in_epochs")


def test_only_the_selectors_definitions_name_their_kinds():
    naming = {
        path.name
        for path in (ROOT / "shmreplay").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and node.value in TRAITS
    }
    assert naming == {"selectors.py", "selector_config.py"}
