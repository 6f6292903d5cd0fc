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

from shmreplay import Jpeg, Spec, Table, TableHandle, Windows, checkpoint
from shmreplay.common.arguments import LARGEST_COUNT, flag, whole_number
from shmreplay.data.values import Array
from shmreplay.integrations.dreamer import chunk_files
from shmreplay.integrations.dreamer.saves import Saves, is_checkpoint
from shmreplay.integrations.dreamer.step_ids import make_step_ids, read_step_ids
from shmreplay.integrations.scratch import loaded_on_disk
from shmreplay.private_server import PrivateServer

_TABLE = "dreamer"
_LATENT_PREFIXES = ("enc/", "dyn/", "dec/")
_MODES = ("train", "report", "eval")
_UNIFORM = (
    "this replay samples uniformly, so it takes no selector; leave DreamerV3's "
    "replay.fracs.uniform at 1"
)


@dataclass
class _Worker:
    stream: Any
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
        save_wait: False allows `save` to return early, which it never does.
        name: Kept as an attribute.
        seed: Makes the same calls draw the same sequences.
        compress: As for `Table`: True, the keys to compress, or a dict like `{"image": Jpeg()}`.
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
        compress: bool | Collection[str] | Mapping[str, bool | Jpeg] = False,
        mutable: Collection[str] | None = None,
    ) -> None:
        if selector is not None:
            raise ValueError(_UNIFORM)
        self._table: TableHandle | None = None
        self.length = length
        self.capacity = capacity
        self.chunksize = chunksize
        self.online = online
        self.save_wait = save_wait
        self.name = name
        self._seed = None if seed is None else whole_number("seed", seed, 0, 2**128)
        self._compress, self._mutable = compress, mutable
        self._declare("infer")  # checks the arguments
        self.directory = directory

        self._pid = os.getpid()
        self._keys: frozenset[str] = frozenset()
        self._starting: dict[int, threading.Lock] = {}  # by process, as a fork can find one held
        self._started = threading.Event()
        self._workers: dict[Hashable, _Worker] = {}
        self._online_keys: collections.deque[int] = collections.deque()
        self._saves = Saves()
        self._chunks_loaded: set[chunk_files.ChunkFile] = set()
        self._copied_keys: dict[object, list[Array]] = {}
        """By a save's stamp: the new keys of its sequences, if they have joined others."""
        self._counts = {"inserts": 0, "samples": 0, "updates": 0}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("online", "save_wait"):
            value = flag(name, value)
        elif name in ("length", "chunksize"):
            value = whole_number(name, value, 1)
        elif name == "capacity" and value is not None:
            value = whole_number(name, value, 0)
        elif name == "directory":
            value = _local_folder(value) if value else None
            if value:
                os.makedirs(value, exist_ok=True)
        elif name == "sampler":
            raise AttributeError(_UNIFORM)
        if (
            name in ("length", "capacity")
            and self._table is not None
            and value != getattr(self, name)
        ):
            raise AttributeError(
                f"{name} cannot change once the replay has steps; make a new Replay"
            )
        super().__setattr__(name, value)

    def _declare(self, signature: dict[str, Spec] | str) -> Table:
        mutable = self._mutable
        if mutable is None:
            keys = signature if isinstance(signature, dict) else {}
            mutable = [key for key in keys if key.startswith(_LATENT_PREFIXES)]
        return Table(
            _TABLE,
            max_size=self.capacity or LARGEST_COUNT,
            signature=signature,
            items=Windows(self.length),
            compress=self._compress,
            mutable=mutable,
        )

    def _start(self, signature: dict[str, Spec]) -> TableHandle:
        """Returns the table, which the first caller makes with its signature."""
        with self._starting.setdefault(os.getpid(), threading.Lock()):
            if self._table is None:
                if not signature:
                    raise ValueError("a step needs a key that does not begin with 'log/'")
                # DreamerV3's default capacity is far more than most runs fill, or machines hold.
                server = PrivateServer(self, self._declare(signature), must_fit=False)
                self._pid, self._keys = os.getpid(), frozenset(signature)
                self._online_keys = collections.deque(maxlen=self.capacity or None)
                self._table = server.attach(_TABLE, seed=self._seed)
                self._started.set()
            return self._table

    def _check_process(self) -> None:
        if self._pid != os.getpid() and self._table is not None:
            raise RuntimeError(
                "a forked child may sample this replay, but the steps are its parent's to change; "
                "make a new Replay in the child, and load what the parent has saved"
            )

    def _open_stream(self, signature: dict[str, Spec]) -> Any:
        return self._start(signature).stream()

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
        self._check_process()
        if step.keys() != self._keys:
            step = {key: value for key, value in step.items() if _is_stored(key)}
        state = self._workers.get(worker)
        if state is None:
            arrays = {key: np.asarray(value) for key, value in step.items()}
            state = self._workers[worker] = _Worker(self._open_stream(_signature_of(arrays, 0)))
        keys = state.stream.append(step)
        if len(keys):
            self._counts["inserts"] += 1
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
        if not self._started.is_set():  # `wait` takes a lock, which a fork can find held
            self._started.wait()
        assert self._table is not None
        info, data = self._table.sample(batch)
        keys = info.key
        if mode == "train":
            self._counts["samples"] += batch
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
        self._check_process()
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
        self._counts["updates"] += math.prod(lead)

    def stats(self) -> dict[str, float]:
        """Returns the figures that DreamerV3 logs. The counts run from the last call."""
        counts, self._counts = self._counts, dict.fromkeys(self._counts, 0)
        inserts, samples = counts["inserts"], counts["samples"]
        items = len(self)
        allocated = 0 if self._table is None else self._table.info.allocated_bytes
        return {
            "items": items,
            "chunks": math.ceil(items / self.chunksize),
            "streams": len(self._workers),
            "ram_gb": allocated / 2**30,
            **counts,
            "replay_ratio": self.length * samples / inserts if inserts else math.nan,
        }

    def save(self) -> None:
        """Writes what is new or changed to the folder, if there is one. Other threads carry on.

        An earlier run's steps that this replay has not loaded stay there.
        """
        if self.directory and self._table is not None:
            self._saves.save(self._table, self.directory)

    def load(self, data: None = None, directory: Any = None, amount: int | None = None) -> None:
        """Adds what `save` wrote or, failing that, the files of DreamerV3's own replay.

        It passes over what this replay has saved or loaded before.

        Args:
            data: What `save` returned, which is None.
            directory: The folder, if it is not this replay's own.
            amount: Takes only the newest sequences: that many, or the files that have that many.

        Raises:
            CheckpointError: A checkpoint is damaged, or has another length or other keys.
        """
        if data is not None:
            raise TypeError(f"data must be None, as save returns, not {data!r}; pass directory=")
        self._check_process()
        folder = _local_folder(directory) if directory else self.directory
        capacity = self.capacity or LARGEST_COUNT
        most = min(capacity, whole_number("amount", amount or capacity, 1))
        saves = self._saves.lacking(folder) if folder else {}
        present: Any = self._table.keys() if self._table and most < capacity else []
        is_whole = True
        for path, stamp in saves.items():
            if is_checkpoint(path):
                self._load_checkpoint(path, self._copied_keys.setdefault(stamp, []))
                if most < capacity:
                    is_whole &= not self._drop_older(present, most)
            else:
                found = chunk_files.find_chunk_files(path)
                files = [file for file in found if file not in self._chunks_loaded]
                newest = chunk_files.newest_files(files, most, self.length)
                self._load_chunk_files(newest)
                is_whole &= most == capacity or newest == files
        if is_whole:
            self._saves.note(saves)

    def _load_checkpoint(self, folder: str, copied_keys: list[Array]) -> None:
        schema = checkpoint.read_checkpoint(folder, lambda saved: saved.table(_TABLE).schema)
        if schema is None or not isinstance(schema.signature, dict):
            raise ValueError(f"{folder!r} holds a checkpoint of another table; pass another folder")
        table = self._start(schema.signature)
        if not len(table):
            table.load(folder)
            return
        with loaded_on_disk(self._declare(table.signature), folder) as saved:
            # Sequences keep their keys through a save and a load, and both runs may have some.
            table.delete(np.intersect1d(table.keys(), saved.keys()))
            while copied_keys:
                table.delete(copied_keys.pop())
            with self._open_stream(schema.signature) as stream:
                for run in saved.episodes():
                    copied_keys.append(stream.extend(run))
                    stream.end_episode()

    def _drop_older(self, present: Any, most: int) -> int:
        """Keeps the newest `most` sequences beside the `present` ones. Returns how many go."""
        assert self._table is not None
        keys = self._table.keys()
        return self._table.delete(keys[~np.isin(keys, present)][:-most])

    def _load_chunk_files(self, files: list[chunk_files.ChunkFile]) -> None:
        streams: dict[str, Any] = {}  # by the id of the file that each goes on with
        for file, steps in chunk_files.read_chunk_files(files):
            stream = streams.pop(file.identity, None) or self._open_stream(_signature_of(steps, 1))
            stream.extend(steps)
            self._chunks_loaded.add(file)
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
