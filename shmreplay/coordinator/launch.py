"""Starting a coordinator, and what passes through its pipes.

Its owner writes one line of JSON to its stdin, and keeps the pipe open for as long as it lives. The
coordinator answers with one line on its stdout when it is ready, or has failed, and with a second
if its last checkpoint fails.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from typing import Any

from shmreplay import errors
from shmreplay.coordinator import registry
from shmreplay.coordinator.finding import COORDINATOR_MODULE

_PLAIN_ERRORS = (PermissionError, OSError, ValueError, TypeError, ImportError, RuntimeError)


def describe_error(error: Exception) -> dict[str, str]:
    kinds = [type(error)] if isinstance(error, errors.ReplayError) else _PLAIN_ERRORS
    kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
    return {"error": kind.__name__, "message": str(error)}


def raise_if_error(answer: dict[str, Any]) -> None:
    if "error" in answer:
        kinds = vars(errors) | {kind.__name__: kind for kind in _PLAIN_ERRORS}
        raise kinds[answer["error"]](answer["message"])


class CoordinatorProcess:
    """The owner's end. `answer` is what the coordinator said when it was ready."""

    def __init__(self, request: dict[str, Any]) -> None:
        import subprocess  # which a process that only attaches is spared

        self._identity = registry.server_id(request["name"])
        environment = os.environ | {
            # The same shmreplay, wherever this process found it.
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
            "OPENBLAS_NUM_THREADS": "1",
        }
        # In a process group of its own, so that Ctrl-C reaches the user's program alone.
        self._process = subprocess.Popen(
            [sys.executable, "-m", COORDINATOR_MODULE, request["name"]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
            env=environment,
            start_new_session=True,
        )
        self.pid = self._process.pid
        try:
            self.answer = self._exchange(request | {"owner_pid": os.getpid()})
        except BaseException:
            self.stop()
            raise

    def _exchange(self, request: dict[str, Any]) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        self._process.stdin.flush()
        if not (line := self._process.stdout.readline()):
            raise errors.ServerStoppedError(
                f"the coordinator ended with status {self._process.wait()} before it was ready"
            )
        answer: dict[str, Any] = json.loads(line)
        raise_if_error(answer)
        return answer

    def runs(self) -> bool:
        return self._process.poll() is None

    def wait(self) -> None:
        # Popen.wait holds a lock, on which a signal handler that calls stop() would wait for ever.
        if self._process.returncode is None:
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        self._process.wait()

    def kill(self) -> None:
        self._process.kill()

    def stop(self) -> dict[str, Any]:
        """Returns when everything is freed, with the coordinator's last answer. Can be repeated."""
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)
        self.wait()
        assert self._process.stdin and self._process.stdout
        answers = []
        if not self._process.stdout.closed:
            os.set_blocking(self._process.stdout.fileno(), False)  # a fork may hold the other end
            answers = (self._process.stdout.read() or b"").split(b"\n")[:-1]
        for pipe in (self._process.stdin, self._process.stdout):
            pipe.raw.close()  # type: ignore[attr-defined]  # a flush could find the pipe broken
        if self._process.returncode != 0:
            registry.remove_if_dead(self._identity, resumable_too=False)
        return json.loads(answers[-1]) if answers else {}
