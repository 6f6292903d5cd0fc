"""A collector works in whatever program makes it: a notebook, or a script in any folder."""

import os
import subprocess
import sys
import textwrap

import pytest
from support import wait_until

pytest.importorskip("gymnasium")


def address(handle):
    return f"{handle._server}/{handle._table}"


def test_workers_import_what_the_script_does_and_pass_no_path_on(open_table, tmp_path):
    folder = tmp_path / "run:1"
    folder.mkdir()
    for place, number in ((tmp_path, 0), (folder, 1)):
        (place / "envs.py").write_text(f"def policy(observation):\n    return {number}\n")
    script = """
        import os, sys
        import envs, gymnasium, shmreplay
        from shmreplay.integrations.gymnasium import Collector

        vars(os).pop("memfd_create", None)  # conda-forge's Python has none
        inherited = os.environ.get("PYTHONPATH")

        def make_policy():
            assert os.environ.get("PYTHONPATH") == inherited
            os.write(1, b"ready")
            return envs.policy

        def make_env():
            return gymnasium.make("CartPole-v1")

        os.close(2)
        with Collector(shmreplay.attach(sys.argv[1]), make_env, make_policy, lockstep=True) as c:
            assert not os.path.exists("/dev/fd/2") or os.readlink("/dev/fd/2") == os.devnull
            c.collect(3)
    """
    (folder / "train.py").write_text(textwrap.dedent(script))
    handle = open_table(signature="infer")
    command = [sys.executable, "run:1/train.py", address(handle)]
    assert subprocess.check_output(command, cwd=tmp_path, timeout=100) == b"ready"
    assert handle.get(handle.keys()).data["action"].tolist() == [1] * 3


def test_a_frozen_program_is_refused(open_table, monkeypatch):
    from counting import Counting

    from shmreplay.integrations.gymnasium import Collector

    handle = open_table(signature="infer")
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(RuntimeError, match="frozen program"):
        Collector(handle, Counting)


START = """
    import logging, os, time
    import gymnasium, shmreplay
    from shmreplay.integrations.gymnasium import Collector

    def policy(observation):
        while not os.path.exists("fail"):
            time.sleep(0.01)
        raise KeyError("the reactor")

    logging.getLogger("shmreplay").addHandler(logging.FileHandler("log"))
    replay = shmreplay.attach({!r})
    collector = Collector(replay, lambda: gymnasium.make("CartPole-v1"), lambda: policy)
"""


@pytest.mark.slow
def test_a_failure_leaves_an_idle_kernel_alive_and_the_next_call_raises(open_table, tmp_path):
    pytest.importorskip("ipykernel")
    from jupyter_client import KernelManager

    start = textwrap.dedent(START).format(address(open_table(signature="infer")))
    connection = {"transport": "ipc", "ip": str(tmp_path / "k")}
    connection["connection_file"] = str(tmp_path / "kernel.json")
    manager = KernelManager(**connection)
    manager.start_kernel(cwd=tmp_path, env=os.environ | {"IPYTHONDIR": str(tmp_path)})
    client = manager.client()

    def error_of(cell):
        # By default, the kernel would drop a cell that comes right after one that failed.
        reply = client.execute(cell, stop_on_error=False, reply=True, timeout=60)
        return reply["content"].get("ename")

    try:
        client.start_channels(hb=False)
        for failures, call in enumerate(["replay.sample(1)", "collector.take_episodes()"], 1):
            (tmp_path / "fail").unlink(missing_ok=True)
            assert error_of(start) is None
            (tmp_path / "fail").touch()
            wait_until(lambda: (tmp_path / "log").read_text().count("next call") >= failures)  # noqa: B023
            assert error_of(call) == "WorkerError"
            assert (
                error_of("collector.close(); logging.getLogger('shmreplay').handlers.clear()")
                is None
            )
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
