"""Uses every dependency of an installed shmreplay, for scripts/check-install.

It needs the extras gymnasium and bfloat16, and writes to the working directory.
"""

import atexit
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np

from shmreplay import (
    DeadlineExceededError,
    Jpeg,
    Server,
    Spec,
    Table,
    Transitions,
    rate_limiters,
    selectors,
)
from shmreplay.integrations.gymnasium import Collector

COMMANDS = "ls info top peek metrics doctor serve stop clean save load export".split()  # noqa: SIM905


def command(*words, status=0, **environment):
    """Runs the `shmreplay` that pip installed, and returns what it prints."""
    program = Path(sys.executable).with_name("shmreplay")
    result = subprocess.run(
        [program, *words], capture_output=True, text=True, env=os.environ | environment
    )
    assert result.returncode == status, result.stdout + result.stderr
    assert status or not result.stderr, result.stderr
    return result.stdout + result.stderr


def use_the_collector(replay):
    with Collector(replay, lambda: gymnasium.make("CartPole-v1"), num_workers=1):
        assert replay.sample(32, timeout=60).data["observation"].shape == (32, 4)


def use_objects_and_narrow_floats(queue):
    try:
        queue.extend({"function": [lambda: 7] * 2, "number": [1.5] * 2}, timeout=0)
    except DeadlineExceededError as error:  # an error that the core adds to on its way out
        assert error.keys.tolist() == queue.keys().tolist()
    assert queue.get(queue.keys()).data["function"][0]() == 7


def use_compression(server):
    frames = server.attach("frames")
    written = np.repeat(np.arange(300) // 100, 64 * 64).astype(np.uint8).reshape(300, 64, 64)
    frames.extend(written)
    frames.save("frames", incremental=True)
    frames.load("frames")
    assert frames.info.compression_ratio > 10
    command("peek", f"{server.name}/frames", "--png", "frames.png")
    assert (frames.sample(300).data == written).all()


def use_jpeg(camera):
    """The core calls the libjpeg that Pillow has brought, which differs with how that was built."""
    frame = np.broadcast_to(np.arange(64, dtype=np.uint8)[:, None, None] * [1, 2, 3], (64, 64, 3))
    camera.insert({"image": frame})
    assert np.abs(camera.sample(1).data["image"][0] - frame).max() < 8


def use_the_commands(server):
    replay = f"{server.name}/replay"
    assert all(name in command("--help") for name in ("doctor", "export"))
    for name in COMMANDS:
        assert "Usage" in command(name, "--help")
    assert "--count" in command("peek", replay, "-n", "many", status=2)
    assert "TABLE" in command("info", status=2)
    words = {"COMP_WORDS": f"shmreplay info {server.name}/r", "COMP_CWORD": "2"}
    assert command(_SHMREPLAY_COMPLETE="complete_bash", **words).split() == [replay]
    for view in (["ls"], ["metrics"], ["info", replay], ["top", replay, "-i", "0.05"]):
        assert "replay" in command(*view)
    assert len(json.loads(command("peek", replay, "--json"))["items"]) == 5
    assert "shared memory" in command("doctor")
    command("clean", "--dry-run")
    command("save", replay, "saved")
    command("export", "./saved", "items.npz", "--force")
    assert np.load("items.npz")["data.observation"].shape[1:] == (4,)
    Path("server.toml").write_text('[tables.jobs]\ntype = "queue"\nmax_size = 5\n')
    assert "jobs" in command("serve", "server.toml", "--check")


def save_and_load_at_exit(queue):
    queue.save("at-exit")
    queue.reset()
    queue.load("at-exit", allow_pickle=True)
    print("works", queue.sample(1).data["number"].astype(float).item())


def main():
    env = gymnasium.make("CartPole-v1")
    replay = Table(
        "replay",
        selectors.Uniform(),
        selectors.Fifo(),
        1000,
        rate_limiters.MinSize(32),
        signature={"observation": env.observation_space, "action": env.action_space},
        items=Transitions(),
    )
    signature = {"function": Spec((), object), "number": Spec((), "bfloat16")}
    frames = Table.queue("frames", 300, signature=Spec((64, 64), "uint8"), compress=True)
    picture = {"image": Spec((64, 64, 3), "uint8")}
    camera = Table.queue("camera", 1, signature=picture, compress={"image": Jpeg(90)})
    server = Server([replay, Table.queue("queue", 1, signature=signature), frames, camera])
    use_the_collector(server.attach("replay"))
    use_objects_and_narrow_floats(server.attach("queue"))
    use_compression(server)
    use_jpeg(server.attach("camera"))
    use_the_commands(server)
    atexit.register(save_and_load_at_exit, server.attach("queue"))


if __name__ == "__main__":
    main()
