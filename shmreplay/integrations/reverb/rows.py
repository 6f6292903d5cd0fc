"""Datasets whose elements are the rows of batches, and whose `map` and `batch` work on those.

TensorFlow spends far longer on calling a function for one element than we do on drawing it.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from shmreplay.data.nests import Nest
from shmreplay.integrations.reverb import python_calls
from shmreplay.integrations.reverb.specs import as_written, tf

MakeBatches = Callable[[int, bool], Any]
"""Makes a dataset of batches from `batch_size` and `drop_remainder`."""

# On a batch these give each row the very bits that it would get alone, and no row's values can
# make them fail. That is not so of random numbers, variables, `tf.gather`, or even `tf.squeeze`,
# which would take the axis off a batch of one.
_COPYING = frozenset(
    {
        *("Const", "Identity", "NoOp", "Placeholder", "Shape", "ZerosLike"),
        *("BroadcastTo", "Cast", "ExpandDims", "Reshape", "Tile"),
        *("ConcatV2", "Pack", "StridedSlice", "Unpack"),
    }
)
# TensorFlow may reorder these, which is exact for integers alone.
_ARITHMETIC = frozenset({"AddV2", "Mul", "Sub"})


class Rows(python_calls.Wrapped):
    """The rows of `chunks`, which are batches of any size.

    `make_batches`, if there is one, gives the same rows in batches of a chosen size.
    """

    def __init__(self, chunks: Any, spec: Nest, make_batches: MakeBatches | None) -> None:
        self._chunks = chunks
        self._make_batches = make_batches
        rows = chunks.unbatch()
        super().__init__(tf.data.experimental.to_variant(rows), spec, [rows])

    @as_written
    def batch(
        self,
        batch_size: Any,
        drop_remainder: Any = False,
        num_parallel_calls: Any = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Any:
        """Does as `tf.data.Dataset.batch`, but draws each batch in one call."""
        is_known = isinstance(batch_size, numbers.Integral) and isinstance(drop_remainder, bool)
        if self._make_batches and is_known and batch_size > 0:
            return self._make_batches(int(batch_size), drop_remainder)
        return super().batch(batch_size, drop_remainder, num_parallel_calls, deterministic, name)

    # Unlike `as_written`, this leaves AutoGraph on for the caller's function.
    def map(self, map_func: Any, *arguments: Any, **options: Any) -> Any:
        """Does as `tf.data.Dataset.map`, but to many rows at once if the results are the same."""
        return _on_whole_batches(self, super().map(map_func, *arguments, **options))


@as_written
def _on_whole_batches(rows: Rows, mapped: Any) -> Any:
    """Returns the equal of `mapped`, a `map` of the rows, that calls its function on batches."""
    (traced,) = mapped._functions()
    spec, make_batches = mapped.element_spec, rows._make_batches
    graph, results = traced.function.graph, tf.nest.flatten(spec)
    is_dense = results and all(isinstance(result, tf.TensorSpec) for result in results)
    if not (is_dense and all(map(_is_same_on_batches, graph.get_operations()))):
        return mapped
    sources = _unchanged_arguments(graph)

    def on_batch(*columns: Any) -> list[Any]:
        def on_row(row: Any) -> dict[int, Any]:
            results = traced.function(*(tf.gather(column, row) for column in columns))
            return {place: result for place, result in enumerate(results) if sources[place] is None}

        computed = {}
        if None in sources:
            every_row = tf.range(tf.shape(columns[0])[0])
            computed = tf.vectorized_map(on_row, every_row, fallback_to_while_loop=False)
        return [
            computed[place] if source is None else columns[source]
            for place, source in enumerate(sources)
        ]

    def apply(batches: Any) -> Any:
        size = tf.nest.flatten(batches.element_spec)[0].shape[0]
        return python_calls.map_in_place(batches, on_batch, with_leading_axis(spec, size))

    try:
        chunks = apply(rows._chunks)
    except ValueError:  # such as for a slice whose place differs from row to row
        return mapped
    return Rows(chunks, spec, make_batches and (lambda *sizes: apply(make_batches(*sizes))))


def _is_same_on_batches(operation: Any) -> bool:
    if not all(result.shape.is_fully_defined() for result in operation.outputs):
        return False
    if operation.type in _ARITHMETIC:
        return bool(operation.outputs[0].dtype.is_integer)
    return operation.type in _COPYING


def _unchanged_arguments(graph: Any) -> list[int | None]:
    """Returns for each result the argument that it merely passes on, or None."""
    arguments = graph.inputs[: len(graph.inputs) - len(graph.internal_captures)]
    places = {argument.ref(): place for place, argument in enumerate(arguments)}
    sources = []
    for result in graph.outputs:
        while result.op.type == "Identity":
            result = result.op.inputs[0]
        sources.append(places.get(result.ref()))
    return sources


def with_leading_axis(spec: Nest, size: int | None) -> Nest:
    """Returns the specs of a batch of such elements."""
    return tf.nest.map_structure(lambda leaf: tf.TensorSpec([size, *leaf.shape], leaf.dtype), spec)
