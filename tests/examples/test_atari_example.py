"""The Atari DQN trains, saves, and goes on from where it stopped."""

import re
import runpy
import sys

import pytest
from support import ROOT

for needed in ("ale_py", "cv2"):
    pytest.importorskip(needed)
torch = pytest.importorskip("torch")

EXAMPLE = str(ROOT / "examples" / "atari_frames.py")


def numbers(pattern, output):
    return [float(found.replace(",", "")) for found in re.search(pattern, output).groups()]


@pytest.mark.slow
def test_it_trains_and_resumes(tmp_path, monkeypatch, capsys):
    options = ["--updates", "2", "--warm-up", "200", "--actors", "1", "--game", "ms_pacman"]
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *options, "--checkpoints", str(tmp_path)])
    # It runs in this process, which has imported torch already, and whose threads must stay.
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    outputs = []
    for _ in range(2):
        runpy.run_path(EXAMPLE, run_name="__main__")
        outputs.append(capsys.readouterr().out)
    first, second = outputs

    assert "Starting with 0 steps and 0 updates." in first
    assert re.search(r"\d bytes a step .*\d steps/s .*\d updates/s", first)
    assert numbers(r"compressed (\S+) to 1", first)[0] > 2
    steps, updates = numbers(r"Saved (\S+) steps and (\S+) updates", first)
    assert steps >= 200 and updates == 2
    assert numbers(r"Resuming with (\S+) steps and (\S+) updates", second) == [steps, 2]
    assert "and 4 updates" in second
