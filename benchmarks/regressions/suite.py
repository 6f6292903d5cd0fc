"""The pytest-benchmark suite, for finding regressions: see scripts/compare-benchmarks."""

import numpy as np
import pytest

from benchmarks.workloads import ours
from benchmarks.workloads.items import ATARI, IMAGE, VECTOR, WINDOWS, WORKLOADS, nested
from shmreplay import Server, Spec, Transitions

pytestmark = pytest.mark.benchmark(min_time=0.002, max_time=0.5, warmup=True, warmup_iterations=200)


@pytest.fixture(scope="module", params=WORKLOADS)
def full(request):
    workload = WORKLOADS[request.param]
    with ours.full_table(workload) as replay:
        yield workload, replay


def test_insert(benchmark, full):
    workload, replay = full
    benchmark(replay.insert, nested(workload.item()))


def test_extend_by_400(benchmark, full):
    workload, replay = full
    benchmark(replay.extend, nested(workload.items(400)))


def test_sample(benchmark, full):
    workload, replay = full
    benchmark(replay.sample, workload.batch)


def test_borrow_32(benchmark, full):
    benchmark(full[1].borrow, 32)


def test_sample_and_update(benchmark):
    with ours.full_table(VECTOR, prioritized=True) as replay:
        benchmark(ours.learn(replay, VECTOR))


def test_step_of_1024_environments(benchmark):
    with ours.full_transitions(VECTOR) as replay, ours.stepping(replay, VECTOR, 1024) as step:
        benchmark(step)


def test_sample_transitions(benchmark):
    with ours.full_transitions(VECTOR, n_step=3) as replay:
        benchmark(replay.sample, VECTOR.batch)


def test_sample_windows(benchmark):
    with ours.full_windows(VECTOR) as replay:
        benchmark(replay.sample, WINDOWS)


@pytest.mark.parametrize("operation", ["step", "sample"])
def test_stacked_transitions(benchmark, operation):
    frame = np.zeros((84, 84), np.uint8)
    signature = {"observation": Spec.like(frame), "action": Spec((), "int64")}
    table = ATARI.table(signature=signature, items=Transitions(n_step=3, frame_stack=4))
    with Server([table]) as server, (replay := server.attach("replay")).stream() as stream:
        stream.start(frame)
        for _ in range(ATARI.capacity):
            stream.step(0, 1.0, frame, False, False)
        ours.settle(replay)
        if operation == "step":
            benchmark(stream.step, 0, 1.0, frame, False, False)
        else:
            benchmark(replay.sample, ATARI.batch)


@pytest.mark.parametrize("operation", ["insert", "sample"])
def test_without_signature(benchmark, operation):
    item = nested(IMAGE.item())
    with Server([IMAGE.table(signature=None)]) as server:
        replay = server.attach("replay")
        replay.extend([item] * IMAGE.capacity)
        ours.settle(replay)
        benchmark(getattr(replay, operation), item if operation == "insert" else IMAGE.batch)
