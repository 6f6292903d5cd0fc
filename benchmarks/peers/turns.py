"""The peers' turns at one kind of work.

A peer's module has a function for each kind that it can do: `insert`, `extend`, `step`, `sample`,
`learn` and `windows`. Each fills a buffer of its own, and returns the call to time.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterable, Iterator

from benchmarks.harness.results import SB3_EXTRA
from benchmarks.harness.timing import Turn, repeated
from benchmarks.peers import reverb_server
from benchmarks.workloads.items import ALPHA, Workload

_MODULES = {
    "NumPy": "numpy_ring",
    "Numba": "numba_ring",
    "rlox": "rlox_buffers",
    "SB3": "sb3_buffers",
    "cpprb": "cpprb_buffers",
    "TorchRL": "torchrl_buffers",
}


@contextlib.contextmanager
def peer_turns(
    peers: Iterable[str], work: str, workload: Workload, *sizes: int
) -> Iterator[dict[str, Turn]]:
    found: dict[str, Turn] = {}
    with contextlib.ExitStack() as stack:
        for peer in peers:
            if peer == SB3_EXTRA:  # it is for pixels, which have their own section
                continue
            if peer == "Reverb":
                if work in ("insert", "sample", "learn"):
                    alpha = ALPHA if work == "learn" else None
                    turn = stack.enter_context(reverb_server.turns(workload, alpha))
                    found[peer] = turn("insert" if work == "insert" else "sample")
                continue
            module = importlib.import_module(f"benchmarks.peers.{_MODULES[peer]}")
            if not hasattr(module, work):
                continue
            call = getattr(module, work)(workload, *sizes)
            found |= module.set_ups(peer, call) if peer == "TorchRL" else {peer: repeated(call)}
        yield found
