"""The memory that a peer takes for Atari steps, measured in a process that does nothing else.

This file also runs in Reverb's environment, which has no shmreplay.
"""

from __future__ import annotations

import ctypes
import gc
import json
import mmap
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.workloads.atari_recordings import STACK, Step, steps_of

# Reverb's server listens on every interface, so it gets a network that has only loopback.
_LOOPBACK_ONLY = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]
_ROOT = Path(__file__).resolve().parents[2]


def bytes_a_step(peer: str, options: dict[str, Any], game: str, count: int) -> float:
    """Has "sb3" or "reverb" store a game's first steps, and divides its process's growth."""
    python = [sys.executable]
    if peer == "reverb":
        from benchmarks.peers.reverb_environment import reverb_python

        python = [*_LOOPBACK_ONLY, reverb_python()]
    command = [
        *python,
        "-m",
        "benchmarks.peers.pixel_memory",
        json.dumps([peer, options, game, count]),
    ]
    result = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stderr}")
    return float(result.stdout.splitlines()[-1])


def _private_bytes() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the recordings, which are freed, would count
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * mmap.PAGESIZE


def _sb3(count: int, **options: Any) -> tuple[Callable[[Step], None], Callable[[], int]]:
    from benchmarks.peers.sb3_pixels import adder, make_buffer

    buffer = make_buffer(count, **options)
    return adder(buffer), buffer.size


def _reverb(count: int, chunk_length: int) -> tuple[Callable[[Step], None], Callable[[], int]]:
    """Writes single frames, and for each step an item that refers to the five that it needs."""
    import reverb

    selectors = reverb.selectors
    limiter = reverb.rate_limiters.MinSize(1)
    server = reverb.Server(
        [reverb.Table("replay", selectors.Uniform(), selectors.Fifo(), count, limiter)]
    )
    client = server.localhost_client()
    kept = max(chunk_length, STACK + 1)
    writer = client.trajectory_writer(num_keep_alive_refs=kept)
    is_configured = False

    def append(frame: Any, step: Step) -> None:
        nonlocal is_configured
        fields = {"frame": frame, "action": step.action, "reward": step.reward}
        writer.append(fields | {"terminated": step.terminated})
        for name in () if is_configured else writer.history:
            writer.configure((name,), num_keep_alive_refs=kept, max_chunk_length=chunk_length)
        is_configured = True

    def add(step: Step) -> None:
        if step.is_first:
            for frame in step.observation:
                append(frame, step)
        append(step.next_observation[-1], step)
        item = {name: column[-1] for name, column in writer.history.items()}
        writer.create_item("replay", 1.0, item | {"frame": writer.history["frame"][-STACK - 1 :]})
        if step.terminated or step.truncated:
            writer.end_episode()

    def size() -> int:
        assert server  # which must outlive the client
        writer.flush()
        return client.server_info()["replay"].current_size

    return add, size


def _fill(add: Callable[[Step], None], game: str, count: int) -> None:
    for step in steps_of(game, count):
        add(step)


def main(peer: str, options: dict[str, Any], game: str, count: int) -> None:
    make = {"sb3": _sb3, "reverb": _reverb}[peer]
    # A small buffer first, so that the libraries and their threads do not count.
    first_add, first_size = make(100, **options)
    _fill(first_add, game, 100)
    first_size()
    before = _private_bytes()
    add, size = make(count, **options)
    _fill(add, game, count)
    if size() != count:
        raise SystemExit(f"{peer} holds {size()} of {count} steps")
    print((_private_bytes() - before) / count)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
