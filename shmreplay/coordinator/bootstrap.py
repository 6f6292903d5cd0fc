"""The script with which a child interpreter begins: `bootstrap.py MODULE ARGUMENT...`.

It runs before shmreplay can be found, so it imports only the standard library.
"""

import json
import os
import sys

SETUP_VARIABLE = "SHMREPLAY_CHILD_SETUP"


def main() -> None:
    """Takes on the parent's `sys.path`, and runs the module as `python -m` would."""
    import runpy
    import signal

    # A child inherits the signals that the starting thread had blocked.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    setup = json.loads(os.environ.pop(SETUP_VARIABLE))
    sys.path[:] = setup["path"]
    for descriptor in setup["descriptors"]:
        os.set_inheritable(descriptor, False)
        sys.argv.append(str(descriptor))
    module = sys.argv.pop(1)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
