"""The manual's programs run, its links lead somewhere, and it has every public name."""

import importlib
import importlib.util
import re
import subprocess
import sys

import pytest
from public_names import PUBLIC_MODULES, RETURNED, skip_without_extra
from support import ROOT

import shmreplay

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
RECIPES = sorted((ROOT / "examples" / "recipes").glob("*.py"))
EXTRAS = ("gymnasium", "torch", "torchrl", "ray", "stable_baselines3")
REFERENCE = "".join(page.read_text() for page in (DOCS / "reference").glob("*.md"))


def name_of(path):
    return str(path.relative_to(ROOT))


def programs(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def links(page):
    """Each link within the repository, as its file and its anchor."""
    text = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    found = re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def assert_leads_somewhere(path, anchor):
    assert path.exists(), path
    if anchor:
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def case(program, name):
    imports_torch = re.search(r"^\s*(import|from) .*(torch|sb3|stable_baselines3)", program, re.M)
    return pytest.param(program, id=name, marks=[pytest.mark.slow] if imports_torch else [])


@pytest.mark.parametrize(
    "program",
    [
        *(
            case(program, f"{name_of(page)}-{number}")
            for page in PAGES
            for number, program in enumerate(programs(page), 1)
        ),
        *(case(path.read_text(), name_of(path)) for path in RECIPES),
        case((ROOT / "examples" / "quick_start.py").read_text(), "examples/quick_start.py"),
    ],
)
@pytest.mark.sampled(2)
def test_each_program_in_the_manual_runs(program, tmp_path):
    for extra in EXTRAS:
        imports_it = re.search(rf"import.*\b{extra}\b|\b{extra}\b.*import", program)
        if imports_it and importlib.util.find_spec(extra) is None:
            pytest.skip(f"needs {extra}")
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "program.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in result.stderr  # of a child process


def test_the_three_lines_that_open_the_readme_run():
    names = {"shmreplay": shmreplay, "observation": 0.0, "action": 1, "reward": 0.5}
    names |= {"next_observation": 1.0, "terminated": False, "truncated": False}
    exec(programs(README, "py")[0], names)
    names["replay"].close()
    assert names["batch"]["reward"].tolist() == [0.5] * 256


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert_leads_somewhere(path, anchor)


def test_pages_that_the_source_names_exist():
    for folder in ("shmreplay", "examples", "scripts", "benchmarks"):
        for source in (ROOT / folder).rglob("*.py"):
            for path, anchor in re.findall(r"(docs/[\w/-]+\.md)#?([\w-]*)", source.read_text()):
                assert_leads_somewhere(ROOT / path, anchor)


@pytest.mark.parametrize("page", [DOCS / "architecture.md", ROOT / "CONTRIBUTING.md"], ids=name_of)
def test_source_files_that_a_page_names_exist(page):
    folders = ("shmreplay", "tests", "scripts", "docs")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:pyi?|[ch]pp))`", page.read_text())
    assert named and [name for name in named if not any(f.match(name) for f in files)] == []


def test_the_readme_leads_to_every_page_and_the_manual_to_every_recipe():
    listed = {path for page in (README, DOCS / "reference" / "index.md") for path, _ in links(page)}
    assert set(DOCS.rglob("*.md")) - listed == {DOCS / "index.md"}
    linked = {path for page in PAGES for path, _ in links(page)}
    assert set((ROOT / "examples").glob("*/*.py")) <= linked


def documented():
    """What the reference's directives show: classes and functions, and those of whole modules."""
    found = []
    for kind, name in re.findall(r"^\.\. auto(\w+):: shmreplay\.([\w.]+)", REFERENCE, re.M):
        if kind == "module":
            found.append(f"shmreplay.{name}")
        elif kind in ("class", "exception", "function"):
            module, _, last = f"shmreplay.{name}".rpartition(".")
            found.append(getattr(importlib.import_module(module), last))
    return found


@pytest.mark.parametrize("module_name", [*PUBLIC_MODULES, *RETURNED])
def test_the_reference_has_every_public_name(module_name):
    shown = documented()
    if module_name in shown:
        return
    skip_without_extra(module_name)
    module = importlib.import_module(module_name)
    for name in RETURNED.get(module_name) or module.__all__:
        thing = getattr(module, name)
        if isinstance(thing, type(module)):
            assert re.search(rf"[`.]{name}\b", REFERENCE), name
        else:
            assert thing in shown, name


def test_the_reference_has_every_call_of_a_handle():
    names = [name for name in vars(shmreplay.TableHandle) if not name.startswith("_")]
    assert [name for name in names if f":: shmreplay.TableHandle.{name}\n" not in REFERENCE] == []
