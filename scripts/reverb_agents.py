"""Trains an agent of Acme or TF-Agents on a tiny task, and fails unless it learns.

Run it with a Python that has the agent's library, and shmreplay with its `reverb` extra.
"""

import argparse
import pkgutil
import time

from reverb_learners.cues import EPISODE_STEPS

from shmreplay.integrations.reverb import install

LEARNED = 0.9 * EPISODE_STEPS  # random play earns a quarter of the most
# By name, since their libraries must be imported after `install`, and only if they are wanted.
AGENTS = {
    "acme-dqn": "reverb_learners.with_acme:train_dqn",
    "acme-r2d2": "reverb_learners.with_acme:train_r2d2",
    "tf-agents-dqn": "reverb_learners.with_tf_agents:train_dqn",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("agents", nargs="+", choices=AGENTS)
    parser.add_argument("--real", action="store_true", help="run on Reverb itself")
    options = parser.parse_args()
    if not options.real:
        install(compress=True)
    for name in options.agents:
        began = time.monotonic()
        before, after = pkgutil.resolve_name(AGENTS[name])()
        seconds = time.monotonic() - began
        print(f"{name}: a return of {before:.1f}, then {after:.1f}; {seconds:.0f} s", flush=True)
        if after < LEARNED:
            raise SystemExit(f"{name} has not learned: it should earn {LEARNED:g} or more")


if __name__ == "__main__":
    main()
