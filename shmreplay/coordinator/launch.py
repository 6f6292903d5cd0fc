"""Starting a coordinator, and what passes through its two pipes.

Its owner writes one line of JSON to the first, and keeps it open for as long as it lives. The
coordinator answers with one line on the second when it is ready, or has failed, and with another
if its last checkpoint fails.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
from typing import Any

from shmreplay import errors
from shmreplay.coordinator import registry
from shmreplay.coordinator.finding import COORDINATOR_MODULE
from shmreplay.coordinator.interpreter import start_interpreter
from shmreplay.storage.descriptors import open_pipe

_PLAIN_ERRORS = (PermissionError, OSError, ValueError, TypeError, ImportError, RuntimeError)


def describe_error(error: Exception) -> dict[str, str]:
    """Returns the answer that makes `raise_if_error` raise this error in another process."""
    kinds = [type(error)] if isinstance(error, errors.ReplayError) else _PLAIN_ERRORS
    kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
    return {"error": kind.__name__, "message": str(error)}


def raise_if_error(answer: dict[str, Any]) -> None:
    """Raises the error that a coordinator's answer describes, if it describes one."""
    if "error" in answer:
        kinds = vars(errors) | {kind.__name__: kind for kind in _PLAIN_ERRORS}
        raise kinds[answer["error"]](answer["message"])


class CoordinatorProcess:
    """A coordinator, as its owner sees it. `answer` is what it said when it was ready."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._identity = registry.server_id(request["name"])
        with contextlib.ExitStack() as on_failure:
            their_requests, self._requests = map(on_failure.enter_context, open_pipe())
            self._answers, their_answers = map(on_failure.enter_context, open_pipe())
            self._process = start_interpreter(
                COORDINATOR_MODULE,
                request["name"],
                descriptors=(their_requests.fileno(), their_answers.fileno()),
                environment=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                cwd="/",
                quiet=True,
            )
            self.pid = self._process.pid
            on_failure.callback(self.stop)
            their_requests.close()
            their_answers.close()
            self.answer = self._exchange(request | {"owner_pid": os.getpid()})
            on_failure.pop_all()

    def _exchange(self, request: dict[str, Any]) -> dict[str, Any]:
        unsent = memoryview(json.dumps(request).encode() + b"\n")
        with contextlib.suppress(BrokenPipeError):  # it has ended, which the missing answer shows
            while unsent:
                sent = os.write(self._requests.fileno(), unsent)
                unsent = unsent[sent:]
        line = self._answers.readline()
        if not line:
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
        """Ends it, and returns its last answer once everything is freed. Can be repeated."""
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)
        self.wait()
        answers: list[bytes] = []
        if not self._answers.closed:
            os.set_blocking(self._answers.fileno(), False)  # a fork may hold the other end
            answers = (self._answers.read() or b"").split(b"\n")[:-1]
        self._requests.close()
        self._answers.close()
        if self._process.returncode != 0:
            registry.remove_if_dead(self._identity, resumable_too=False)
        return json.loads(answers[-1]) if answers else {}
