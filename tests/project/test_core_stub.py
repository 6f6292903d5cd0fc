"""`_core.pyi` agrees with the compiled module.

mypy's stubtest cannot see the parameters of nanobind's functions, so the stub is compared with the
one that nanobind generates. Where the module takes or gives any `object`, ours may say more.
"""

import ast
import re

import pytest
from nanobind.stubgen import StubGen
from support import ROOT

from shmreplay import _core

STUB = (ROOT / "shmreplay" / "_core.pyi").read_text()


@pytest.fixture(scope="module")
def generated():
    generator = StubGen(_core, include_docstrings=False, include_private=True)
    generator.put(_core)
    return generator.get()


def declarations(node, prefix=""):
    """Each class, function, constant and member of an enum, by its full name."""
    found = {}
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            found[prefix + child.name] = child
        elif isinstance(child, ast.AnnAssign):
            found[prefix + child.target.id] = child
        elif isinstance(child, ast.Assign):
            found[prefix + child.targets[0].id] = child
        if isinstance(child, ast.ClassDef):
            found |= declarations(child, f"{child.name}.")
    return found


def outline(node):
    """What must be the same in both stubs: all but the annotations."""
    if isinstance(node, ast.ClassDef):
        return f"a class of {[ast.unparse(base) for base in node.bases]}"
    if not isinstance(node, ast.FunctionDef):
        return "a value"
    parameters = ast.parse(f"def f({ast.unparse(node.args)}): ...").body[0].args
    for parameter in ast.walk(parameters):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    decorators = "".join(f"@{ast.unparse(decorator)} " for decorator in node.decorator_list)
    return f"{decorators}({ast.unparse(parameters)})"


def kinds(annotation, aliases):
    """The names in a union, without their subscripts."""
    if isinstance(annotation, ast.BinOp):
        return kinds(annotation.left, aliases) | kinds(annotation.right, aliases)
    name = ast.unparse(annotation).partition("[")[0]
    return kinds(aliases[name].value, aliases) if name in aliases else {name}


def type_conflicts(ours, theirs, aliases):
    """The parameters that the stub allows too much for, and a result that it gets wrong."""
    conflicts = []
    for own, other in zip(ours.args.args, theirs.args.args, strict=True):
        if other.annotation:
            offered, taken = kinds(own.annotation, aliases) - {"Any"}, kinds(other.annotation, {})
            if "object" in taken:
                taken |= offered - {"None"}
            if "Sequence" in taken:
                taken |= {"list", "tuple"}
            if not offered <= taken:
                conflicts.append(f"takes {ast.unparse(other)}")
    given = kinds(theirs.returns, {})
    if "object" not in given and kinds(ours.returns, aliases) != given:
        conflicts.append(f"returns {ast.unparse(theirs.returns)}")
    return conflicts


def differences(stub, generated):
    ours, theirs = (declarations(ast.parse(text)) for text in (stub, generated))
    aliases = {name: ours.pop(name) for name in list(ours) if re.fullmatch(r"_\w+", name)}
    found = [f"{name} is not in the module" for name in ours.keys() - theirs.keys()]
    found += [f"{name} is not in the stub" for name in theirs.keys() - ours.keys()]
    for name in ours.keys() & theirs.keys():
        if outline(ours[name]) != outline(theirs[name]):
            found.append(f"{name} is {outline(theirs[name])}, not {outline(ours[name])}")
        elif isinstance(ours[name], ast.FunctionDef):
            found += [f"{name} {it}" for it in type_conflicts(ours[name], theirs[name], aliases)]
    return sorted(found)


def test_the_stub_agrees_with_the_module(generated):
    assert differences(STUB, generated) == []


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("MAX_BATCH: int", "", "MAX_BATCH is not in the stub"),
        ("    lifo = ...\n", "", "SelectorKind.lifo is not in the stub"),
        ("def fd(", "def fileno(", "LifeLine.fileno is not in the module"),
        ("class Claim(Pinned)", "class Claim", "Claim is a class of ['Pinned']"),
        ("self, seed: int", "self, state: int", "Random.__init__ is (self, seed)"),
        ("self, seed: int", "self, seed: int = 0", "Random.__init__ is (self, seed)"),
        ("self, seed: int", "self, seed: _Timeout", "Random.__init__ takes seed: int"),
        ("checked_keys(keys: _Array", "checked_keys(keys: None", "checked_keys takes keys"),
        ("def fd(self) -> int", "def fd(self) -> str", "LifeLine.fd returns int"),
    ],
)
def test_a_wrong_stub_is_noticed(generated, right, wrong, complaint):
    assert any(complaint in line for line in differences(STUB.replace(right, wrong), generated))
