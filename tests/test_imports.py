import ast

import pytest
from support import ROOT, run_python

PACKAGE = ROOT / "shmreplay"
PUBLIC = "the public modules"
LAYERS = [
    {"cli", "__main__"},
    {"integrations"},
    {PUBLIC},
    {"coordinator"},
    {"checkpoint"},
    {"index"},
    {"storage"},
    {"sync"},
    {"_core", "arguments", "errors", "log", "replay_sample"},
]
CPP_LAYERS = ["binding", "index", "storage", "sync"]
OPTIONAL = {"gymnasium", "torch", "torchrl", "tensordict", "ray", "ml_dtypes", "typer", "rich"}


def depth(part):
    named = [level for level, parts in enumerate(LAYERS) if part in parts]
    return named[0] if named else depth(PUBLIC)


def imported_parts(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            modules = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for module in modules:
            package, _, rest = module.partition(".")
            if package == "shmreplay":
                yield rest.partition(".")[0]


def upward_imports(part, source):
    return [found for found in imported_parts(source) if depth(found) < depth(part)]


def test_python_imports_point_down():
    faults = {
        str(path.relative_to(ROOT)): upward
        for path in PACKAGE.rglob("*.py")
        for part in [path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        if (upward := upward_imports(part, path.read_text()))
    }
    assert faults == {}


@pytest.mark.parametrize(
    "source",
    ["import shmreplay", "from shmreplay import Table", "def f():\n from shmreplay.index import x"],
)
def test_an_upward_import_would_be_found(source):
    assert upward_imports("storage", source)


def test_cpp_includes_point_down():
    includes = [
        (path.parent.name, line.split('"')[1].partition("/")[0], path.name)
        for path in PACKAGE.glob("*/*.[ch]pp")
        for line in path.read_text().splitlines()
        if line.startswith('#include "')
    ]
    assert includes
    assert [i for i in includes if CPP_LAYERS.index(i[1]) < CPP_LAYERS.index(i[0])] == []


def test_importing_the_package_imports_no_extra_and_nothing_slow():
    modules = run_python("import sys, shmreplay; print(*sys.modules)").stdout.split()
    assert "shmreplay._core" in modules
    assert set(modules) & (OPTIONAL | {"optree", "psutil", "cloudpickle"}) == set()
    of_numpy = run_python("import sys, numpy; print(*sys.modules)").stdout.split()
    assert (set(modules) - set(of_numpy)) & {"logging", "subprocess", "hashlib"} == set()
