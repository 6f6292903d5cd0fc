"""The rules of a `StructuredWriter`, applied to an iterable of steps with no server."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from shmreplay.data.nests import Nest
from shmreplay.replay_sample import ReplaySample, SampleInfo
from shmreplay.reverb.cutter import Cutter
from shmreplay.reverb.dataset import Chained, Dataset
from shmreplay.reverb.patterns import Config, checked_configs, require_alike


class PatternDataset(Dataset):
    """Yields the items that a `StructuredWriter` would make of some steps, with no server.

    Args:
        input_dataset: Any iterable of steps.
        configs: The rules, from `structured.create_config`, all for one table and of one structure.
        respect_episode_boundaries: Whether to keep a pattern from spanning two episodes.
        is_end_of_episode: Says of a step whether it is its episode's last.

    Example:
        >>> from shmreplay import structured
        >>> config = structured.create_config(structured.create_reference_step(0)[-2:], "unused")
        >>> list(shmreplay.PatternDataset(range(4), [config], True, lambda step: step == 1))
        [array([0, 1]), array([2, 3])]
    """

    def __init__(
        self,
        input_dataset: Iterable[Nest],
        configs: Sequence[Config],
        respect_episode_boundaries: bool,
        is_end_of_episode: Callable[[Any], Any],
    ) -> None:
        self._steps = input_dataset
        self._configs = checked_configs(configs)
        require_alike(self._configs)
        self._clear_buffers = respect_episode_boundaries
        self._is_end_of_episode = is_end_of_episode

    def __iter__(self) -> Iterator[Nest]:
        cutter = Cutter(self._configs)
        steps = iter(self._steps)

        def patterns_of_next_step() -> list[Nest]:
            step = next(steps)
            cutter.append(step, False)
            patterns = _patterns(cutter, False)
            if self._is_end_of_episode(step):
                patterns += _patterns(cutter, True)
                cutter.end_episode(self._clear_buffers)
            return patterns

        return Chained(patterns_of_next_step)


def _patterns(cutter: Cutter, episode_ends: bool) -> list[Nest]:
    return [
        rule.structure.unflatten([column.numpy()[()] for column in columns])
        for rule, columns in cutter.due(episode_ends)
    ]


def pattern_dataset_with_info(
    input_dataset: Iterable[Nest],
    configs: Sequence[Config],
    respect_episode_boundaries: bool,
    is_end_of_episode: Callable[[Any], Any],
) -> Dataset:
    """Makes a `PatternDataset` whose items come as `ReplaySample`s, with an info of zeros.

    Args:
        input_dataset, configs, respect_episode_boundaries, is_end_of_episode: As for that class.

    Example:
        >>> from shmreplay import structured
        >>> config = structured.create_config(structured.create_reference_step(0)[-2:], "unused")
        >>> from shmreplay.pattern_dataset import pattern_dataset_with_info
        >>> (sample,) = pattern_dataset_with_info([5, 6], [config], True, lambda step: False)
        >>> sample.data
        array([5, 6])
    """
    patterns = PatternDataset(input_dataset, configs, respect_episode_boundaries, is_end_of_episode)
    zeros = SampleInfo(*(dtype.type(0) for dtype in SampleInfo.tf_dtypes()))
    return patterns.map(lambda data: ReplaySample(zeros, data))
