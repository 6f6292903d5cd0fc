"""Runs seeded random programs against dm-reverb 0.14 and against shmreplay, and compares them.

Data, sample info, counters, blocking and exception types must all agree. Real Reverb runs in an
environment of its own, which is set up on first use unless --reverb-python or $REVERB_PYTHON names
one. While it runs, its server listens on every network interface.
"""

import argparse
import collections
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from benchmarks.peers.reverb_environment import reverb_python

PROGRAMS = Path(__file__).with_name("reverb_programs.py")
PATIENCE_MS = 20


def traces(python, library, seeds, patience_ms):
    command = [python, PROGRAMS, library, *map(str, [patience_ms, *seeds])]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"the programs failed under {library}:\n{result.stderr[-4000:]}")
    return {line["seed"]: line["trace"] for line in map(json.loads, result.stdout.splitlines())}


def raised(result):
    return result.get("raises") if isinstance(result, dict) else None


def agree(theirs, ours):
    """An exception agrees if a handler for Reverb's would catch it."""
    if theirs and ours and raised(theirs[1]) and raised(ours[1]):
        return theirs[0] == ours[0] and raised(theirs[1])[0] in raised(ours[1])
    return theirs == ours


def first_disagreement(theirs, ours):
    pairs = enumerate(itertools.zip_longest(theirs, ours))
    return next((place for place, pair in pairs if not agree(*pair)), None)


def run_both(python, seeds, patience_ms):
    with ThreadPoolExecutor() as pool:
        theirs = pool.submit(traces, python, "reverb", seeds, patience_ms)
        ours = traces(sys.executable, "shmreplay", seeds, patience_ms)
        return {seed: (theirs.result()[seed], ours[seed]) for seed in seeds}


def disagreements(results):
    places = {seed: first_disagreement(*pair) for seed, pair in results.items()}
    return {seed: place for seed, place in places.items() if place is not None}


def report(seed, place, theirs, ours):
    print(f"\nseed {seed} disagrees at observation {place}, after:")
    for entry in [entry for entry in theirs[:place] if not entry[0].startswith("info")][-8:]:
        print("   ", entry)
    print("  reverb:   ", *theirs[place : place + 1])
    print("  shmreplay:", *ours[place : place + 1])


def summarize(results):
    counts = collections.Counter()
    for theirs, _ in results.values():
        for what, result in theirs:
            kind = "exception" if raised(result) else what.split()[0]
            counts[kind] += result is not False
    print(", ".join(f"{kind} {count:,}" for kind, count in counts.most_common()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=200, help="how many (default: 200)")
    parser.add_argument("--seed", type=int, default=0, help="the first program's seed")
    parser.add_argument("--reverb-python", help="a Python that has dm-reverb 0.14")
    arguments = parser.parse_args()
    if arguments.programs < 1:
        parser.error("--programs must be at least 1")
    python = arguments.reverb_python or reverb_python()
    seeds = range(arguments.seed, arguments.seed + arguments.programs)
    results = run_both(python, seeds, PATIENCE_MS)
    # On a busy machine, a slow call can pass for a blocked one.
    if doubtful := list(disagreements(results)):
        print(f"Running {len(doubtful)} programs again, with longer timeouts: {doubtful}")
        results |= run_both(python, doubtful, 10 * PATIENCE_MS)
    failed = disagreements(results)
    for seed, place in failed.items():
        report(seed, place, *results[seed])
    summarize(results)
    print(f"{len(results) - len(failed)} of {len(results)} programs agree")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
