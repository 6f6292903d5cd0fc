"""Real Atari frames in compressed tables: their memory, and their speed beside a peer's."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.harness.results import OURS, SB3_EXTRA, Check, Row, factor
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure, Turn, interleave, repeated
from benchmarks.workloads import ours
from benchmarks.workloads.atari_recordings import FRAME, GAMES, PART_STEPS, STACK, Step, steps_of
from benchmarks.workloads.items import Call
from shmreplay import Server, Spec, Table, TableHandle, Transitions, rate_limiters, selectors

BATCH_SIZE = 32
PEER_STEPS = 1_000  # it adds too slowly for more, and a small buffer favours it
TRIAL_STEPS = 64
MEMORY, ADD, SAMPLE = "pixel memory", "adding pixels", "sampling pixels"


def make_table(capacity: int, n_step: int = 1, compress: bool = True) -> Table:
    return Table(
        "replay",
        sampler=selectors.Uniform(),
        remover=selectors.Fifo(),
        max_size=capacity,
        rate_limiter=rate_limiters.MinSize(1),
        signature={"observation": Spec((STACK, *FRAME), "uint8"), "action": Spec((), "int64")},
        items=Transitions(n_step, frame_stack=STACK, stack_axis=0),
        compress=compress,
    )


@contextlib.contextmanager
def adding(replay: TableHandle) -> Iterator[Callable[[Step], None]]:
    """Opens a stream, and gives a function that writes a step to it."""

    def add(step: Step) -> None:
        is_first, observation, action, reward, next_observation, terminated, truncated = step
        if is_first:
            stream.start(observation)
        stream.step(action, reward, next_observation, terminated, truncated)

    with replay.stream() as stream:
        yield add


def rows(settings: Settings) -> Iterator[Row]:
    games = [game for game in GAMES if settings.wants(game)]
    found = [_measure(settings, game) for game in games[: 1 if settings.quick else None]]
    if not found:
        return
    memory, adds, samples = map(list, zip(*found, strict=True))
    sizes = [row.figures[OURS].median for row in memory]
    memory[-1].checks += [
        Check("the median game", statistics.median(sizes), at_most=500),
        Check("the worst game", max(sizes), at_most=1_200),
    ]
    if SB3_EXTRA in settings.peers:
        lead = statistics.median(row.ratio(SB3_EXTRA) for row in samples)
        samples[-1].checks.append(Check(f"{SB3_EXTRA} / ours, in the median game", lead, 1.5))
    yield from memory + adds + samples


def _measure(settings: Settings, game: str) -> tuple[Row, Row, Row]:
    steps = list(steps_of(game, PART_STEPS))
    with Server([make_table(len(steps))]) as server:
        replay = server.attach("replay")
        with adding(replay) as add:
            for step in steps:
                add(step)
            ours.settle(replay)
            info = replay.info
            size = Figure.of([info.allocated_bytes / info.current_size])
            notes = {"Frames shrink": factor(info.compression_ratio)}
            memory = Row(MEMORY, game, "bytes a step", {OURS: size}, notes)

            sample_turns = {OURS: _our_sample(replay, as_tensors=SB3_EXTRA in settings.peers)}
            next_step = itertools.cycle(steps).__next__
            add_turns = {OURS: repeated(lambda: add(next_step()), 0.02)}
            codecs = {}
            if SB3_EXTRA in settings.peers:
                codecs = _fastest_codecs(settings, steps)
                add_turns[SB3_EXTRA] = repeated(_peer_calls(codecs[ADD], steps)[ADD], 0.02)
                sample_turns[SB3_EXTRA] = repeated(_peer_calls(codecs[SAMPLE], steps)[SAMPLE], 0.02)
            samples = settings.times(SAMPLE, game, sample_turns, 9).against_fastest_peer()
            adds = settings.times(ADD, game, add_turns, 9).against_fastest_peer(at_least=5)
    for row in (adds, samples) if codecs else ():
        del row.notes["Fastest peer"]
        row.notes["Its fastest codec"] = codecs[row.table]
    return memory, adds, samples


def _our_sample(replay: TableHandle, as_tensors: bool) -> Turn:
    if not as_tensors:
        return repeated(ours.sample(replay, BATCH_SIZE), 0.02)
    from shmreplay.integrations.torch import to_tensors

    return repeated(lambda: to_tensors(replay.sample(BATCH_SIZE).data), 0.02)  # as the peer does


def _fastest_codecs(settings: Settings, steps: list[Step]) -> dict[str, str]:
    """Tries the peer's codecs, and names the fastest for adding and for sampling."""
    from benchmarks.peers.sb3_pixels import CODECS

    calls = {codec: _peer_calls(codec, steps, TRIAL_STEPS) for codec in CODECS}
    fastest = {}
    for work in (ADD, SAMPLE):
        turns = {codec: repeated(calls[codec][work], 0.003) for codec in CODECS}
        times = interleave(turns, settings.rounds(3), warm_up=1)
        fastest[work] = min(CODECS, key=lambda codec: times[codec].median)
    return fastest


def _peer_calls(codec: str, steps: list[Step], count: int = PEER_STEPS) -> dict[str, Call]:
    """Fills a buffer with steps from all over the recording, and gives its two calls."""
    from benchmarks.peers.sb3_pixels import arguments_of, make_buffer

    buffer: Any = make_buffer(count, codec)
    arguments = [arguments_of(step) for step in steps[:: len(steps) // count]]
    for step_arguments in arguments:
        buffer.add(*step_arguments)
    next_arguments = itertools.cycle(arguments).__next__
    return {ADD: lambda: buffer.add(*next_arguments()), SAMPLE: lambda: buffer.sample(BATCH_SIZE)}
