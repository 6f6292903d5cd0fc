"""examples/robot.py, whose learner is killed while its actor carries on."""

import collections
import re
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT

from shmreplay import checkpointers

EXAMPLES = ROOT / "examples"


def run(folder):
    """Returns the numbers in each line of the output, by the line's title."""
    command = [sys.executable, EXAMPLES / "robot.py", "--checkpoints", folder, "--rate", "500"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
    found = collections.defaultdict(list)
    for title, text in (line.split(":") for line in result.stdout.splitlines()):
        found[title] += map(int, re.findall(r"\d+", text))
    return found


@pytest.mark.slow
def test_a_killed_learner_costs_the_actor_no_step(tmp_path, monkeypatch, serve):
    first, second = run(tmp_path), run(tmp_path)
    starts, kills = (first[name] + second[name] for name in ("learner starts", "learner killed"))
    assert len(kills) == 6 and starts == [0, *kills[:-1]]
    assert first["reached before"][0] <= 2 and first["reached after"][0] >= 15
    assert second["restored"] == first["acted"][:1]
    assert second["reached before"] == first["reached after"]

    monkeypatch.syspath_prepend(EXAMPLES)
    from robot import features_of, make_tables

    server = serve(*make_tables(), checkpointer=checkpointers.DefaultCheckpointer(tmp_path))
    tables = map(server.attach, ("online", "demonstrations"))
    online, demonstrations = (table.get(table.keys()).data for table in tables)
    steps, interventions = np.add(first["acted"], second["acted"])
    assert online["extras"]["number"].tolist() == list(range(steps))

    by_person = online["extras"]["by_person"]
    are_copies = demonstrations["extras"]["number"] >= 0
    assert by_person.sum() == are_copies.sum() == interventions > 0
    for side in ("observation", "next_observation"):
        copies = demonstrations[side]["camera"][are_copies]
        assert np.array_equal(copies, online[side]["camera"][by_person])

    # Each frame is the one of its own step: it shows the progress that the step was rewarded for.
    seen = [features_of(online[side]) for side in ("observation", "next_observation")]
    before, after = (np.linalg.norm(side[:, :2] - side[:, 2:], axis=1) for side in seen)
    np.testing.assert_allclose((before - after) / 0.06, online["reward"], atol=0.3)
