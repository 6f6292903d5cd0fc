"""examples/grpo.py, whose stages are killed at random."""

import re
import subprocess
import sys

from support import ROOT


def run_and_check():
    """Returns whether the run had many kills, of which some cost a claim."""
    command = [sys.executable, ROOT / "examples" / "grpo.py", "--kill"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
    lines = (line.split(":", 1) for line in result.stdout.splitlines())
    found = {name: list(map(int, re.findall(r"\d+", text))) for name, text in lines}
    before, after = found["solved"]
    assert before <= 5 and after >= 75
    assert found["trained exactly once"][:2] == [320, 320]
    assert found["largest lag"][0] <= 3
    expired, reissued = found["expired"]
    assert reissued <= expired
    return found["killed"][0] >= 10 and found["given out again"][0] > 0


def test_grpo_learns_and_trains_on_every_prompt_once_whatever_is_killed():
    # Every run must be right. Where the kills land is chance, so a tame run is followed by another.
    assert any(run_and_check() for _ in range(4))
