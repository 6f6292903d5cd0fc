"""A load into an "infer" table shapes its rows. One that never ends must leave no trace of that."""

import numpy as np
import pytest
from support import run_python, with_own_mounts

from shmreplay import Spec, Windows
from shmreplay.checkpoint import loading


def give_up(done, total):
    raise InterruptedError


def test_a_stream_that_has_no_step_yet_takes_no_chunk_of_the_abandoned_shape(local_table, tmp_path):
    saved = local_table(signature=Spec((9,), "int64"), max_size=1000, items=Windows(2))
    with saved.stream() as stream:
        stream.extend(np.zeros((3, 9), np.int64))
    saved.save(tmp_path / "saved")
    replay = local_table(signature="infer", max_size=1000, items=Windows(2))
    with pytest.raises(InterruptedError):
        loading.load(replay._attached(), tmp_path / "saved", progress=give_up)
    with replay.stream() as stream:
        stream.end_episode()
        keys = stream.extend(np.arange(2), timeout=0)
    assert replay.get(keys).data.tolist() == [[0, 1]]


def test_smaller_rows_allocate_the_memory_that_it_gave_back(tmp_path):
    code = """
        import contextlib, os, signal, sys
        import numpy as np
        from shmreplay import *
        from shmreplay.checkpoint import loading

        def table(name):
            return Table(name, selectors.Uniform(), selectors.Fifo(), 8, rate_limiters.MinSize(1),
                         signature="infer")

        def give_up(done, total):
            raise InterruptedError

        with Server([table("replay")]) as server:
            server.attach("replay").extend(np.ones((2, 6 << 20), np.uint8))
            server.attach("replay").save(sys.argv[1])
        with Server([table("replay")]) as server:
            os.kill(server.pid, signal.SIGSTOP)  # or it might allocate ahead of the filler
            replay = server.attach("replay")
            with contextlib.suppress(InterruptedError):
                loading.load(replay._attached(), sys.argv[1], progress=give_up)
            replay.insert(np.ones(2 << 20, np.uint8))
            with open("/dev/shm/filler", "wb", 0) as filler, contextlib.suppress(OSError):
                while True:
                    filler.write(bytes(1 << 20))
            try:
                for _ in range(7):
                    replay.insert(np.ones(2 << 20, np.uint8))
            except OutOfSpaceError:
                print("refused")
    """
    prefix = with_own_mounts(**{"/dev/shm": "80m"})
    assert run_python(code, tmp_path / "saved", prefix=prefix).stdout == "refused\n"
