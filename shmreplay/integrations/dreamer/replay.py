"""DreamerV3's replay, as a table of overlapping windows whose latents are mutable."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import threading
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmreplay import Spec, Table, TableHandle, Windows, checkpoint, rate_limiters, selectors
from shmreplay.checkpoint import manifest
from shmreplay.common.arguments import LARGEST_COUNT, whole_number
from shmreplay.data.values import Array
from shmreplay.handle.streams import StepStream
from shmreplay.integrations.dreamer import chunk_files
from shmreplay.integrations.dreamer.step_ids import make_step_ids, read_step_ids
from shmreplay.integrations.private_server import PrivateServer

_TABLE = "dreamer"
_LATENT_PREFIXES = ("enc/", "dyn/", "dec/")
_MODES = ("train", "report", "eval")


@dataclass
class _Worker:
    stream: StepStream
    steps: int = 0


class Replay:
    """Has the constructor and the methods of DreamerV3's `embodied.replay.Replay`.

    The first step that is added, or loaded, fixes the keys, shapes and dtypes of all. Threads may
    share it, as long as each worker's steps come from one at a time.

    Args:
        length: The steps in a sampled sequence.
        capacity: The most sequences that it holds. None is as many as there is memory for.
        directory: A local folder, for `save` and `load`.
        chunksize: Only the unit in which `stats` counts "chunks".
        online: Whether training batches first take each worker's new steps, once.
        selector: Must be None: sampling is uniform.
        save_wait: Has no effect, since `save` always waits.
        name: Kept as an attribute.
        seed: Makes the same calls draw the same sequences.
        compress: As for `Table`: True, or the keys to compress.
        mutable: The keys that `update` may change. By default, those that begin with "enc/", "dyn/"
            or "dec/".

    Raises:
        ValueError: An argument is out of range, there is a selector, or the folder is not local.

    Example:
        >>> from shmreplay.integrations.dreamer import Replay
        >>> sequences = Replay(length=3, capacity=100, directory="sequences")
        >>> sequences.load()
        >>> for number in range(3):
        ...     sequences.add({"reward": np.float32(number), "dyn/deter": np.float32(0)})
        >>> batch = sequences.sample(1)
        >>> sequences.update({"stepid": batch["stepid"][:, 1:], "dyn/deter": np.ones((1, 2))})
        >>> sequences.sample(1)["dyn/deter"].tolist()
        [[0.0, 1.0, 1.0]]
        >>> sequences.save()
        >>> sequences.stats()["items"]
        1
    """

    def __init__(
        self,
        length: int,
        capacity: int | None = None,
        directory: Any = None,
        chunksize: int = 1024,
        online: bool = False,
        selector: None = None,
        save_wait: bool = False,
        name: str = "unnamed",
        seed: int | None = 0,
        *,
        compress: bool | Collection[str] = False,
        mutable: Collection[str] | None = None,
    ) -> None:
        if selector is not None:
            raise ValueError(
                "this replay samples uniformly, so it takes no selector; leave DreamerV3's "
                "replay.fracs.uniform at 1"
            )
        if isinstance(capacity, float) and capacity.is_integer():  # as 5e6 in a configuration is
            capacity = int(capacity)
        self.length = length
        self.capacity = capacity
        self.directory = _local_folder(directory) if directory else None
        self.chunksize = whole_number("chunksize", chunksize, 1)
        self.online = online
        self.name = name
        self._seed = None if seed is None else whole_number("seed", seed, 0, 2**128)
        self._max_size = whole_number("capacity", capacity or LARGEST_COUNT, 1)
        self._mutable = mutable
        self._declaration = Table(
            _TABLE,
            selectors.Uniform(),
            selectors.Fifo(),
            self._max_size,
            rate_limiters.MinSize(1),
            signature="infer",
            items=Windows(length),
            compress=compress,
            mutable=mutable or (),
        )
        if self.directory:
            os.makedirs(self.directory, exist_ok=True)

        self._table: TableHandle | None = None
        self._keys: frozenset[str] = frozenset()
        self._starting = threading.Lock()
        self._started = threading.Event()
        self._workers: dict[Hashable, _Worker] = {}
        self._online_keys: collections.deque[int] = collections.deque(maxlen=self._max_size)
        self._folders_held: set[str] = set()
        """Those whose checkpoint has nothing that this replay has not had."""
        self._inserts = self._samples = self._updates = 0

    def _start(self, signature: dict[str, Spec]) -> TableHandle:
        """Returns the table, which the first caller makes with its signature."""
        with self._starting:
            if self._table is None:
                if not signature:
                    raise ValueError("a step needs a key that does not begin with 'log/'")
                mutable = self._mutable
                if mutable is None:
                    mutable = [key for key in signature if key.startswith(_LATENT_PREFIXES)]
                table = self._declaration.replace(signature=signature, mutable=mutable)
                # DreamerV3's default capacity is far more than most runs fill, or machines hold.
                server = PrivateServer(self, table, must_fit=False)
                self._keys = frozenset(signature)
                self._table = server.attach(_TABLE, seed=self._seed)
                self._started.set()
            return self._table

    def _open_stream(self, signature: dict[str, Spec]) -> StepStream:
        stream = self._start(signature).stream()
        assert isinstance(stream, StepStream)
        return stream

    def __len__(self) -> int:
        return 0 if self._table is None else len(self._table)

    def add(self, step: Mapping[str, Any], worker: Hashable = 0) -> None:
        """Adds a worker's next step. Its sequences run on across the ends of episodes.

        Args:
            step: Arrays or numbers. Keys that begin with "log/" are left out.
            worker: Names the environment that it came from.

        Raises:
            SignatureError: It does not have the keys or shapes of the first step.
            OutOfSpaceError: /dev/shm is full.
        """
        if step.keys() != self._keys:
            step = {key: value for key, value in step.items() if _is_stored(key)}
        state = self._workers.get(worker)
        if state is None:
            arrays = {key: np.asarray(value) for key, value in step.items()}
            state = self._workers[worker] = _Worker(self._open_stream(_signature_of(arrays, 0)))
        keys = state.stream.append(step)
        if len(keys):
            self._inserts += 1
            if self.online and state.steps % self.length == 0:
                self._online_keys.append(int(keys[0]))
        state.steps += 1

    def sample(self, batch: int, mode: str = "train") -> dict[str, Array]:
        """Draws sequences, and waits while there is none.

        Args:
            batch: How many.
            mode: "train", "report" or "eval". Only the first takes from the online queue.

        Returns:
            Each key of the steps, and "stepid", with the axes [batch, length] in front. "is_first"
            is set at each sequence's start, and "is_last" before each other "is_first".
        """
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {mode!r}")
        self._started.wait()
        assert self._table is not None
        info, data = self._table.sample(batch)
        keys = info.key
        if mode == "train":
            self._samples += batch
            self._put_online_first(self._table, keys, data)
        _mark_boundaries(data)
        return {**data, "stepid": make_step_ids(keys, self.length)}

    def _put_online_first(self, table: TableHandle, keys: Array, data: dict[str, Array]) -> None:
        """Puts the sequences of the online queue in the place of a batch's first ones."""
        filled = 0
        while self._online_keys and filled < len(keys):
            wanted: list[int] = []
            with contextlib.suppress(IndexError):  # the queue is empty
                while filled + len(wanted) < len(keys):
                    wanted.append(self._online_keys.popleft())
            info, found = table.get(wanted)  # without those that have been evicted
            end = filled + len(info.key)
            keys[filled:end] = info.key
            for name, leaf in found.items():
                data[name][filled:end] = leaf
            filled = end

    def update(self, data: Mapping[str, Any]) -> None:
        """Writes new latents back. Those of a sequence that has been evicted are dropped.

        Args:
            data: "stepid" of consecutive steps of each sampled sequence, and mutable keys with the
                same two leading axes.

        Raises:
            SignatureError: A key is not mutable, or does not fit.
            ValueError: It has a "priority", or its "stepid" does not name the steps of its values.
        """
        if data.get("priority") is not None:
            raise ValueError(
                "this replay samples uniformly, so it takes no priority; leave DreamerV3's "
                "replay.fracs.priority at 0"
            )
        if "stepid" not in data:
            raise ValueError("an update needs the 'stepid' of its steps, from the sampled batch")
        keys, starts = read_step_ids(data["stepid"])
        fields = {key: value for key, value in data.items() if key not in ("stepid", "priority")}
        lead = np.shape(data["stepid"])[:2]
        for key, value in fields.items():
            if np.shape(value)[:2] != lead:
                raise ValueError(
                    f"{key!r} has shape {np.shape(value)}, and stepid has the leading axes {lead}; "
                    "take the same steps of both"
                )
        if fields and self._table is not None:
            self._table.update(keys, fields, start=starts)
        self._updates += math.prod(lead)

    def stats(self) -> dict[str, float]:
        """Returns the figures that DreamerV3 logs. The counts run from the last call."""
        inserts, samples, updates = self._inserts, self._samples, self._updates
        self._inserts = self._samples = self._updates = 0
        items = len(self)
        allocated = 0 if self._table is None else self._table.info.allocated_bytes
        return {
            "items": items,
            "chunks": math.ceil(items / self.chunksize),
            "streams": len(self._workers),
            "ram_gb": allocated / 2**30,
            "inserts": inserts,
            "samples": samples,
            "updates": updates,
            "replay_ratio": self.length * samples / inserts if inserts else math.nan,
        }

    def save(self) -> None:
        """Writes what is new or changed to the folder, if there is one. Other threads carry on."""
        if self.directory and self._table is not None:
            self._table.save(self.directory, incremental=True)
            self._folders_held.add(self.directory)

    def load(self, data: None = None, directory: Any = None, amount: int | None = None) -> None:
        """Takes in what `save` wrote or, failing that, the files of DreamerV3's own replay.

        It does nothing if there is neither, or if this replay has saved or loaded that folder.

        Args:
            data: What `save` returned, which is None.
            directory: The folder, if it is not this replay's own.
            amount: Takes only the newest sequences: that many, or the files that have that many.

        Raises:
            CheckpointError: The checkpoint is damaged, or has another length or other keys.
            ValueError: A checkpoint would replace sequences that have been added.
        """
        folder = _local_folder(directory) if directory else self.directory
        if folder is None or folder in self._folders_held:
            return
        most = min(self._max_size, whole_number("amount", amount or self._max_size, 1))
        if os.path.exists(os.path.join(folder, manifest.NAME)):
            self._load_checkpoint(folder, most)
        elif files := chunk_files.find_chunk_files(folder):
            self._load_chunk_files(chunk_files.newest_files(files, most, self.length))
        else:
            return
        self._folders_held.add(folder)

    def _load_checkpoint(self, folder: str, most: int) -> None:
        if len(self):
            raise ValueError(
                f"loading {folder!r} would replace the {len(self)} sequences that this replay "
                "holds; load before adding steps"
            )
        schema = checkpoint.read_checkpoint(folder, lambda saved: saved.table(_TABLE).schema)
        if schema is None or not isinstance(schema.signature, dict):
            raise ValueError(f"{folder!r} holds a checkpoint of another table; pass another folder")
        table = self._start(schema.signature)
        table.load(folder)
        if len(table) > most:
            table.delete(table.keys()[:-most])

    def _load_chunk_files(self, files: list[chunk_files.ChunkFile]) -> None:
        streams: dict[str, StepStream] = {}  # by the id of the file that each goes on with
        for file, steps in chunk_files.read_chunk_files(files):
            stream = streams.pop(file.identity, None) or self._open_stream(_signature_of(steps, 1))
            stream.extend(steps)
            streams[file.successor] = stream
        for stream in streams.values():
            stream.close()


def _is_stored(key: str) -> bool:
    return key != "stepid" and not key.startswith("log/")


def _signature_of(arrays: dict[str, Array], lead_axes: int) -> dict[str, Spec]:
    return {key: Spec(array.shape[lead_axes:], array.dtype) for key, array in arrays.items()}


def _local_folder(directory: Any) -> str:
    """Reads a string, a `pathlib.Path` or DreamerV3's own kind of path."""
    if "://" in str(directory):
        raise ValueError(
            f"this replay saves to a local folder, not to {str(directory)!r}; give DreamerV3 a "
            "local logdir, or mount the bucket"
        )
    return os.path.abspath(os.path.expanduser(str(directory)))


def _mark_boundaries(data: dict[str, Array]) -> None:
    """Makes each sequence start an episode, and ends the episodes that were left unfinished."""
    if "is_first" not in data:
        return
    data["is_first"][:, 0] = True
    if "is_last" in data:
        data["is_last"][:, :-1][data["is_first"][:, 1:].astype(bool)] = True
