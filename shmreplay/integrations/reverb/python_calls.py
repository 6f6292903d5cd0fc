"""Calling Python from a `tf.data` pipeline, with a state for each iterator, up to a clean exit."""

from __future__ import annotations

import atexit
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmreplay.data.nests import Nest
from shmreplay.data.values import Array
from shmreplay.integrations.reverb.feeds import SLICE
from shmreplay.integrations.reverb.specs import tf

_TENSOR_ALIGNMENT = 64
_TOKEN_BYTES = 8

_states: dict[int, Any] = {}
_numbers = itertools.count()
_exiting = threading.Event()


def with_state(
    make_state: Callable[..., Any], arguments: Sequence[Any], make_dataset: Callable[[Any], Any]
) -> Any:
    """Returns a dataset each of whose iterators has a Python object of its own.

    Args:
        make_state: Makes that object from the values of `arguments`, when the iteration begins.
        arguments: Tensors.
        make_dataset: Makes the dataset from a token, which is the first argument of `call`.
    """

    def begin(*values: Any) -> Array:
        _end_if_exiting()
        # Registered last, it runs first: before servers stop under the iterators' feet.
        atexit.unregister(_end_all_iterators)
        atexit.register(_end_all_iterators)
        return _make_token(make_state(*values))

    def traced_begin(*tensors: Any) -> list[Any]:
        return [tf.numpy_function(begin, tensors[1:], tf.int64)]

    once = tf.data.Dataset.from_tensors((0, *arguments))
    return map_in_place(once, traced_begin, tf.TensorSpec((), tf.int64)).flat_map(make_dataset)


def _make_token(state: Any) -> Array:
    """Keeps the state for as long as the token lives, which is as long as its iterator.

    TensorFlow holds on to an aligned array, where it would copy another (`NdarrayToTensor`).
    `from_generator` has a state too, but complains of each iterator that is alive at the exit.
    """
    memory = np.empty(_TENSOR_ALIGNMENT + _TOKEN_BYTES, np.uint8)
    start = -memory.ctypes.data % _TENSOR_ALIGNMENT
    token = memory[start : start + _TOKEN_BYTES].view(np.int64).reshape(())
    number = next(_numbers)
    token[()] = number
    _states[number] = state
    weakref.finalize(memory, _states.pop, number).atexit = False
    return token


def call(token: Any, function: Callable[..., Any], tensors: Sequence[Any], dtypes: Any) -> Any:
    """Adds `function(state, *arrays)` to the graph. StopIteration from it ends a `map_in_place`."""

    def with_its_state(number: Array, *arrays: Any) -> Any:
        _end_if_exiting()
        return function(_states[int(number)], *arrays)

    return tf.numpy_function(with_its_state, [token, *tensors], dtypes)


def map_in_place(dataset: Any, function: Callable[..., list[Any]], spec: Nest) -> Any:
    """Maps from flat tensors to flat tensors, in the thread that asks for the element.

    `Dataset.map` uses a thread of a small pool, which a few calls that wait would fill.
    """
    traced = tf.function(function, autograph=False).get_concrete_function(
        *tf.nest.flatten(dataset.element_spec)
    )
    return _apply(
        tf.raw_ops.MapDataset,
        dataset,
        spec,
        f=traced,
        other_arguments=traced.captured_inputs,
        use_inter_op_parallelism=False,
        preserve_cardinality=False,
    )


def repeat_until_dropped(token: Any) -> Any:
    """Repeats the token, and fails once the iterator is being destroyed, which waits for that."""
    tokens = tf.data.Dataset.from_tensors(token).repeat()
    # Of the operations that read nothing ahead, this is the one that heeds a cancellation.
    return _apply(tf.raw_ops.SleepDataset, tokens, tokens.element_spec, sleep_microseconds=0)


def _apply(operation: Callable[..., Any], dataset: Any, spec: Nest, **arguments: Any) -> Any:
    flat = tf.nest.flatten(spec)
    variant = operation(
        input_dataset=tf.data.experimental.to_variant(dataset),
        output_types=[leaf.dtype for leaf in flat],
        output_shapes=[leaf.shape for leaf in flat],
        **arguments,
    )
    return _keeping(tf.data.experimental.from_variant(variant, spec), dataset, arguments)


def with_spec(dataset: Any, spec: Nest, **methods: Callable[..., Any]) -> Any:
    """Returns a dataset of the same flat tensors in that structure, with other methods.

    A subclass of `tf.data.Dataset` would have to implement a private method.
    """
    other = tf.data.experimental.from_variant(tf.data.experimental.to_variant(dataset), spec)
    vars(other).update(methods)
    return _keeping(other, dataset)


def _keeping(dataset: Any, *parts: Any) -> Any:
    """Keeps alive what a dataset's variant tensor was made of."""
    vars(dataset)["_shmreplay_parts"] = parts
    return dataset


def _end_if_exiting() -> None:
    if _exiting.is_set():
        raise StopIteration


def _end_all_iterators() -> None:
    """Lets TensorFlow's threads leave Python. One that enters it during the exit aborts it."""
    _exiting.set()
    if _states:
        time.sleep(3 * SLICE)
