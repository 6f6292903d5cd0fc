"""Reverb's client for TensorFlow graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmreplay.data.nests import Nest
from shmreplay.data.values import Array
from shmreplay.integrations.reverb.specs import ReplaySample, SampleInfo, as_written, tf
from shmreplay.reverb.client import Client


class TFClient:
    """Makes a `Client`'s calls as operations, which also work inside `tf.function`.

    Args:
        server_address: "localhost:PORT", or the server's name.
        shared_name: Unused.
        name: The start of the operations' names.
    """

    def __init__(
        self, server_address: str, shared_name: str | None = None, name: str = "reverb"
    ) -> None:
        self._client = Client(server_address)
        self._name = name

    @property
    def server_address(self) -> str:
        """The address that the client was made with."""
        return self._client.server_address

    @as_written
    def sample(self, table: Any, data_dtypes: Nest, name: str | None = None) -> ReplaySample:
        """Samples one item, and returns its first step as a nest like `data_dtypes`."""
        info_dtypes = SampleInfo.tf_dtypes()
        dtypes = [*info_dtypes, *tf.nest.flatten(data_dtypes)]
        flat = _operation(self._sample, [table], dtypes, name or f"{self._name}_sample")
        info, data = flat[: len(info_dtypes)], flat[len(info_dtypes) :]
        return ReplaySample(
            SampleInfo(*(tf.ensure_shape(field, ()) for field in info)),
            tf.nest.pack_sequence_as(data_dtypes, data),
        )

    def _sample(self, table: Any) -> list[Array]:
        (steps,) = self._client.sample(_text(table))
        info, data = steps[0]
        dtypes = (dtype.as_numpy_dtype for dtype in SampleInfo.tf_dtypes())
        return [*map(np.array, info, dtypes), *data]

    @as_written
    def insert(
        self, data: Sequence[Any], tables: Any, priorities: Any, name: str | None = None
    ) -> Any:
        """Inserts one step, a flat list of tensors, into each table with its priority.

        Raises:
            ValueError: `tables` and `priorities` are not string and float64 vectors of one size.
        """
        for argument, tensor, dtype in (
            ("tables", tables, tf.string),
            ("priorities", priorities, tf.float64),
        ):
            if tensor.dtype != dtype or tensor.shape.rank != 1:
                raise ValueError(f"{argument} must be a {dtype.name} tensor of rank 1")
        if not tables.shape.is_compatible_with(priorities.shape):
            raise ValueError("priorities and tables must have the same shape")
        inputs = [tables, priorities, *data]
        return _operation(self._insert, inputs, [], name or f"{self._name}_insert")

    def _insert(self, tables: Array, priorities: Array, *data: Any) -> None:
        self._client.insert(data, dict(zip(map(_text, tables), priorities, strict=True)))

    @as_written
    def update_priorities(
        self, table: Any, keys: Any, priorities: Any, name: str | None = None
    ) -> Any:
        """Sets the priorities of a vector of keys. Keys that are not in the table are ignored."""
        inputs = [
            table,
            tf.convert_to_tensor(keys, tf.uint64),
            tf.convert_to_tensor(priorities, tf.float64),
        ]
        name = name or f"{self._name}_update_priorities"
        return _operation(self._update_priorities, inputs, [], name)

    def _update_priorities(self, table: Any, keys: Array, priorities: Array) -> None:
        if keys.ndim != 1 or keys.shape != priorities.shape:
            raise ValueError(
                f"keys and priorities must be vectors of one size, not of the shapes {keys.shape} "
                f"and {priorities.shape}"
            )
        updates = dict(zip(keys.tolist(), priorities.tolist(), strict=True))
        self._client.mutate_priorities(_text(table), updates)


def _operation(function: Callable[..., Any], inputs: list[Any], dtypes: Any, name: str) -> Any:
    """Runs the function, or adds it to the graph. Either way it refuses input as Reverb's do."""
    try:
        return tf.numpy_function(function, inputs, dtypes, name=name)
    except (TypeError, ValueError) as error:
        if not tf.executing_eagerly():  # the graph could not be built
            raise
        raise tf.errors.InvalidArgumentError(None, None, str(error)) from error


def _text(string: Any) -> str:
    """A string reaches Python as bytes or text, perhaps in an array with no axes."""
    value = np.asarray(string).item()
    return value.decode() if isinstance(value, bytes) else str(value)
