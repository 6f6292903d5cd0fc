"""The rules of a `StructuredWriter`, applied to a `tf.data` dataset of steps."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmreplay.common.arguments import flag
from shmreplay.data import nests
from shmreplay.data.nests import Nest
from shmreplay.integrations.reverb import python_calls
from shmreplay.integrations.reverb.specs import (
    ReplaySample,
    SampleInfo,
    as_written,
    tensor_specs,
    tf,
)
from shmreplay.reverb.cutter import Cutter
from shmreplay.reverb.dataset import list_to_tuple
from shmreplay.reverb.pattern_dataset import patterns_due
from shmreplay.reverb.patterns import Config, checked_configs, infer_signature


class _Cutting:
    """One iterator's recent steps, and the flat items that it has yet to hand out."""

    def __init__(self, configs: list[Config], clear_buffers: bool) -> None:
        self._cutter = Cutter(configs)
        self._clear_buffers = clear_buffers
        self._items: collections.deque[Nest] = collections.deque()

    def append(self, episode_ends: Any, *step: Any) -> np.int64:
        """Returns how many items the step completes."""
        self._cutter.append(step, False)
        self._items.extend(patterns_due(self._cutter, bool(episode_ends), self._clear_buffers))
        return np.int64(len(self._items))

    def pop(self) -> Nest:
        return self._items.popleft()


class PatternDataset:
    """Makes a `tf.data` dataset with the arguments and elements of `shmreplay.PatternDataset`.

    Its input is a `tf.data` dataset, and `is_end_of_episode` is traced.
    """

    def __new__(
        cls,
        input_dataset: Any,
        configs: Sequence[Config],
        respect_episode_boundaries: bool,
        is_end_of_episode: Callable[[Any], Any],
    ) -> Any:
        configs = checked_configs(configs)
        clear_buffers = flag("respect_episode_boundaries", respect_episode_boundaries)
        signature = tensor_specs(infer_signature(configs, input_dataset.element_spec), named=False)
        spec = nests.transform(signature, lambda _, leaf: leaf, list_to_tuple)
        dtypes = [leaf.dtype for leaf in tf.nest.flatten(spec)]
        flat = list(range(len(dtypes)))
        flat_configs = [dataclasses.replace(one, pattern_structure=flat) for one in configs]

        def with_end_flag(*parts: Any) -> tuple[Any, ...]:
            step = parts if type(input_dataset.element_spec) is tuple else parts[0]
            return is_end_of_episode(step), *tf.nest.flatten(step)

        steps = input_dataset.map(with_end_flag)

        @as_written
        def make_dataset(token: Any) -> Any:
            counts = python_calls.map_in_place(
                steps,
                lambda *step: [python_calls.call(token, _Cutting.append, step, tf.int64)],
                tf.TensorSpec((), tf.int64),
            )
            return python_calls.map_in_place(
                counts.flat_map(tf.data.Dataset.range),
                lambda place: python_calls.call(token, _Cutting.pop, [], dtypes),
                spec,
            )

        items = python_calls.with_state(
            lambda: _Cutting(flat_configs, clear_buffers), [], make_dataset
        )
        return python_calls.with_spec(items, spec)


@as_written
def pattern_dataset_with_info(
    input_dataset: Any,
    configs: Sequence[Config],
    respect_episode_boundaries: bool,
    is_end_of_episode: Callable[[Any], Any],
) -> Any:
    """Makes a `PatternDataset` whose items come as `ReplaySample`s, with an info of zeros."""
    items = PatternDataset(input_dataset, configs, respect_episode_boundaries, is_end_of_episode)
    zeros = SampleInfo(*(tf.zeros((), dtype) for dtype in SampleInfo.tf_dtypes()))
    return tf.data.Dataset.zip(ReplaySample(tf.data.Dataset.from_tensors(zeros).repeat(), items))
