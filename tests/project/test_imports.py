import ast

import pytest
from support import ROOT, run_python

import shmreplay

PACKAGE = ROOT / "shmreplay"
REVERB_PATHS = {
    "client",
    "item_selectors",
    "pattern_dataset",
    "platform",
    "reverb_types",
    "structured_writer",
    "timestep_dataset",
    "trajectory_dataset",
    "trajectory_writer",
}
DECLARATIONS = {"checkpointers", "items", "rate_limiters", "selectors", "server", "table"}
LAYERS = [
    {"cli", "__main__"},
    {"integrations"},
    {"__init__"},
    REVERB_PATHS,
    {"reverb"},
    {"replay_buffer"},
    {"private_server"},
    DECLARATIONS,
    {"handle"},
    {"coordinator"},
    {"checkpoint"},
    {"data"},
    {"engine"},
    {"storage"},
    {"sync"},
    {"replay_sample"},
    {"common"},
    {"_core", "errors"},
]
# Reverb's API has `Server.localhost_client()`, which imports the client when it is called.
# A handle's `table` declares its table again.
ALLOWED_UPWARD = {
    "shmreplay/server.py": {"reverb"},
    "shmreplay/handle/table_handle.py": {"table"},
    "shmreplay/handle/protocol.py": {"table"},
}
# What integrations may use beyond the public API. The helpers know nothing of tables.
SOURCES_OF_BATCHES = {"handle.sources", "handle.batches", "._source"}
HELPERS = {
    *("data.nests", "data.schema", "data.spec", "data.values"),
    *("_core.batch_size", "_core.checked_keys", "_core.map_arrays"),
    *("_core.empty_batch", "_core.to_levels"),
    *("coordinator.interpreter", "storage.descriptors"),
    *("private_server", "handle.autoreset"),
}
PRIVATE_ATTRIBUTES = {
    *("_attached", "_attachment", "_running", "_source", "_mix_source", "_config", "_format"),
    *("attachment", "core"),
}
# Ray's shards are a second kind of server and handle. The other is Reverb's layer for TensorFlow.
HANDLES_OF_THEIR_OWN = ("ray", "reverb/")
EXCEPTIONS = {
    # It must know a checkpoint's signature before it can declare the table to load it into.
    "dreamer/replay.py": {"checkpoint"},
    # A TensorDict's batch dimensions are fixed with an inferred signature, for every process.
    "torchrl/buffer.py": {"._attached"},
}
CPP_LAYERS = ["binding", "engine", "steps", "index", "storage", "sync", "common"]
OPTIONAL = {"gymnasium", "torch", "torchrl", "tensordict", "ray", "ml_dtypes", "typer", "rich"}


def depth(part):
    """Raises KeyError for a module or folder that is in no layer."""
    return {name: level for level, names in enumerate(LAYERS) for name in names}[part]


def top_level_part(name):
    """The module or folder that `shmreplay.<name>` is; a class is a name of `__init__`."""
    is_module = name == "_core" or (PACKAGE / name).is_dir() or (PACKAGE / f"{name}.py").exists()
    return name if name and is_module else "__init__"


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
                yield top_level_part(rest.partition(".")[0])


def upward_imports(part, source):
    own = depth(part)
    return {found for found in imported_parts(source) if depth(found) < own}


def test_python_imports_point_down():
    faults = {
        str(path.relative_to(ROOT)): upward
        for path in PACKAGE.rglob("*.py")
        for part in [path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        if (upward := upward_imports(part, path.read_text()))
    }
    assert faults == ALLOWED_UPWARD


@pytest.mark.parametrize(
    "source",
    ["import shmreplay", "from shmreplay import Table", "def f():\n from shmreplay.data import x"],
)
def test_an_upward_import_would_be_found(source):
    assert upward_imports("storage", source)


def test_a_module_in_no_layer_would_be_found():
    with pytest.raises(KeyError):
        upward_imports("newcomer", "")


def private_uses(source):
    """Yields the modules that are imported beyond the public API, and a handle's private names."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (it.name[10:] for it in node.names if it.name.startswith("shmreplay."))
        elif isinstance(node, ast.ImportFrom) and node.module == "shmreplay":
            yield from {it.name for it in node.names} - {*shmreplay.__all__, "_core"}
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("shmreplay."):
            module = node.module.removeprefix("shmreplay.")
            is_folder = (PACKAGE / module).is_dir()
            yield from (f"{module}.{it.name}" if is_folder else module for it in node.names)
        elif isinstance(node, ast.Attribute):
            owner = getattr(node.value, "id", None)
            if owner == "_core":
                yield f"_core.{node.attr}"
            elif owner != "self" and node.attr in PRIVATE_ATTRIBUTES:
                yield f".{node.attr}"


def forbidden_uses(source):
    allowed = {*SOURCES_OF_BATCHES, *HELPERS, *REVERB_PATHS, "checkpointers"}
    own = ("integrations.", "common.")
    return {use for use in private_uses(source) if use not in allowed and not use.startswith(own)}


def test_integrations_keep_to_the_public_api_and_the_sources_of_batches():
    faults = {
        name: uses
        for path in (PACKAGE / "integrations").rglob("*.py")
        for name in [str(path.relative_to(PACKAGE / "integrations"))]
        if not name.startswith(HANDLES_OF_THEIR_OWN) and (uses := forbidden_uses(path.read_text()))
    }
    assert faults == EXCEPTIONS


@pytest.mark.parametrize(
    "source",
    [
        "from shmreplay.data.formats import Format",
        "from shmreplay import engine",
        "import shmreplay.engine.config",
        "_core.Engine",
        "self._handle._attached()",
        "table._config.items",
        "source.attachment",
    ],
)
def test_an_integration_that_reaches_inside_would_be_found(source):
    assert forbidden_uses(source.replace("source.attachment", "source.attachment"))


def test_cpp_includes_point_down():
    includes = [
        (path.relative_to(PACKAGE).parts[0], line.split('"')[1].partition("/")[0], path.name)
        for path in PACKAGE.rglob("*.[ch]pp")
        for line in path.read_text().splitlines()
        if line.startswith('#include "')
    ]
    assert includes
    assert [i for i in includes if CPP_LAYERS.index(i[1]) < CPP_LAYERS.index(i[0])] == []


def test_importing_the_package_imports_no_extra_and_nothing_slow():
    code = "import sys, numpy; print(*sys.modules); import shmreplay; print(*sys.modules)"
    of_numpy, modules = map(str.split, run_python(code).stdout.splitlines())
    assert "shmreplay._core" in modules
    assert set(modules) & (OPTIONAL | {"optree", "psutil", "cloudpickle"}) == set()
    assert (set(modules) - set(of_numpy)) & {"logging", "subprocess", "hashlib"} == set()
