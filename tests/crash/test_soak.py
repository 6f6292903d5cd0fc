"""A short soak, and proof that each of its checks can fail."""

import json
import subprocess
import sys
from pathlib import Path

import memory_release
import pytest
from soak_kinds import KINDS

SOAK = Path(__file__).with_name("soak.py")

# Each is put in before the soak starts, so every worker inherits it.
SABOTAGE = {
    "a torn item": """
def insert(handle, item, *arguments):
    item[-1] += 1
    return real_insert(handle, item, *arguments)
TableHandle.insert = insert
""",
    "acknowledged inserts were lost": """
def insert(handle, *arguments):
    return 0 if "kept" in repr(handle) else real_insert(handle, *arguments)
TableHandle.insert = insert
""",
    "twice": """
def insert(handle, *arguments):
    return [real_insert(handle, *arguments) for _ in range(2)][0]
TableHandle.insert = insert
""",
    "to be claimed were lost": """
Claim.abandon = Claim.commit
soak.Round._await_progress = await_more_progress
""",
    "after its commit": """
Claim.commit = lambda claim: claim.abandon() or len(claim.deliveries)
soak.Round._await_progress = await_more_progress
""",
    "below the floor": """
TableHandle.expire = lambda *_: 0
soak.Round._await_progress = await_more_progress
""",
    "half updated": """
update = TableHandle.update
TableHandle.update = lambda handle, keys, notes: update(handle, keys, {"first": notes["first"]})
soak.Round._await_progress = await_more_progress
""",
    "a hang": """
TableHandle.sample = lambda *_: time.sleep(100)
""",
    "a leak": """
real_check, pinned = soak.Round._check_at_rest, []
def check(self):
    self._handles["ring"].insert(soak_kinds.values(1, 8))
    pinned.append(self._handles["ring"].borrow(1))
    self._soak.patience = 0.2
    real_check(self)
soak.Round._check_at_rest = check
""",
}
PROGRAM = f"""
import sys, time
sys.path.insert(0, {str(SOAK.parent)!r})
import soak, soak_kinds
from shmreplay import TableHandle
from shmreplay.handle.claims import Claim
real_insert = TableHandle.insert
def await_more_progress(self, seat):
    if soak.SEATS[seat][1].__name__ in ("learn", "expire_and_claim"):
        self._await(lambda: self._book.calls[seat] > 100, str)
{{}}
soak.main()
"""


def soak(folder, rounds, *arguments):
    kills = ["--kills", str(19 * rounds), "--kills-per-round", "19"]
    command = [sys.executable, SOAK, *kills, "--json", folder / "figures", *arguments]
    subprocess.run(command, check=True)
    figures = json.loads((folder / "figures").read_text())
    assert (figures["kills"], figures["rounds"]) == (19 * rounds, rounds)
    assert figures["acknowledged items traced one by one"] > 0
    return figures


@pytest.mark.slow
def test_random_kills_and_stops_break_no_promise(tmp_path):
    figures = soak(tmp_path, len(KINDS))
    assert figures["claimed items that were put back"] and figures["expired items"]


@pytest.mark.skipif(not memory_release.is_supported(), reason="needs process_mrelease")
def test_nor_do_kills_that_release_memory_on_one_core(tmp_path):
    figures = soak(tmp_path, 3, "--one-core", "--kinds", "short", "vectors", "bulk")
    assert figures["victims that process_mrelease reached"] > 0


@pytest.mark.parametrize("complaint", SABOTAGE)
@pytest.mark.sampled(3)
def test_the_soak_notices(complaint):
    patience = "0.5" if complaint == "a hang" else "30"
    command = [sys.executable, "-c", PROGRAM.format(SABOTAGE[complaint])]
    kind = "records" if complaint in ("below the floor", "half updated") else "short"
    arguments = ["--kills", "13", "--kinds", kind, "--patience", patience]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert result.returncode == 1
    assert complaint in result.stderr
