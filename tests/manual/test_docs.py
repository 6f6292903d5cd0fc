import importlib.util
import re
import subprocess
import sys

import pytest
from support import ROOT

import shmreplay

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTRAS = ("gymnasium", "torch", "torchrl", "ray", "stable_baselines3")


def programs(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def marks_of(program):
    imports_torch = re.search(r"^\s*(import|from) .*(torch|sb3|stable_baselines3)", program, re.M)
    return [pytest.mark.slow] if imports_torch else []


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(program, id=f"{page.name}-{number}", marks=marks_of(program))
        for page in PAGES
        if page.name != "offline.md"  # needs files, which data/test_offline_recipes.py writes
        for number, program in enumerate(programs(page), 1)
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


def test_the_quick_start_is_the_example_that_wheels_are_tested_with():
    assert programs(ROOT / "README.md")[0] in (ROOT / "examples" / "quick_start.py").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    kinds = (shmreplay.TableHandle, shmreplay.Table, shmreplay.Server)
    members = [name for kind in kinds for name in vars(kind) if not name.startswith("_")]
    assert [n for n in [*shmreplay.__all__, *members] if not re.search(rf"\b{n}\b", page)] == []
