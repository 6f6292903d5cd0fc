"""The definition of a table."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from shmreplay import rate_limiters, selectors
from shmreplay.common.arguments import LARGEST_COUNT, whole_number
from shmreplay.common.forks import delaying_forks
from shmreplay.common.log import logger
from shmreplay.common.sealed import Sealed
from shmreplay.data.attachment import Attachment
from shmreplay.data.fields import field_names
from shmreplay.data.formats import make_format
from shmreplay.data.jpeg import Jpeg
from shmreplay.data.schema import Schema
from shmreplay.engine.config import Compress, LeafOptions, TableConfig
from shmreplay.errors import ServerStoppedError
from shmreplay.items import Items
from shmreplay.rate_limiters import RateLimiter
from shmreplay.selectors import Selector
from shmreplay.storage import Memmap, SharedMemory

if TYPE_CHECKING:
    from shmreplay.handle.info import TableInfo

LONGEST_NAME = 1024

Kind = TypeVar("Kind")
Fields = Collection[str | int] | str
Codecs = Mapping[str, bool | Jpeg]


class Table(Sealed):
    """Declares a table, for a `Server` to hold.

    Args:
        name: What `attach` finds it by.
        sampler: Which item a sample takes: one of `selectors`. The default is `Uniform()`.
        remover: Which item makes way when the table is full: one of `selectors`. The default
            is `Fifo()`.
        max_size: The most items that it holds. It is required; `1e6` will do.
        rate_limiter: When inserts and samples wait: one of `rate_limiters`. The default is
            `MinSize(1)`.
        max_times_sampled: An item is removed once it has been sampled this often. 0 is never,
            and so is a negative number, as in Reverb.
        extensions: Must be empty. It keeps Reverb's order of arguments.
        signature: A nest of `Spec`s that every item fits, "infer" to let the first insert fix it,
            or None to let every item differ. With `items`, it describes one step.
        storage: Where the data lies: `storage.SharedMemory()`, the default, or `storage.Memmap`.
        items: `Windows`, `Episodes` or `Transitions`, for a table whose items are cut from the
            steps that `handle.stream()` writes.
        compress: The fields to compress, without loss. True takes every leaf of numbers that has
            1 KiB or more and is not mutable. A field is a dotted path into the signature, such as
            "observation.pixels", and selects everything below it. A dict gives each field a codec:
            True, False, or the lossy `Jpeg`. Where one field lies in another, the inner decides.
        mutable: The fields that `handle.update` may change: numbers of fixed size.
        version: The field, one integer, by which `handle.expire` tells an item's age.

    Raises:
        TypeError, ValueError: An argument is of the wrong kind or out of range.

    Example:
        >>> from shmreplay import Spec, Table, rate_limiters, selectors
        >>> table = Table(
        ...     "replay",
        ...     sampler=selectors.Prioritized(0.6),
        ...     max_size=100_000,
        ...     rate_limiter=rate_limiters.MinSize(1000),
        ...     signature={"obs": Spec((3,), "float32"), "reward": Spec((), "float32")},
        ... )
        >>> table.info.max_size
        100000
    """

    _instead = "declare another table with replace()"

    def __init__(
        self,
        name: str,
        sampler: Selector | None = None,
        remover: Selector | None = None,
        max_size: int | float | None = None,
        rate_limiter: RateLimiter | None = None,
        max_times_sampled: int = 0,
        extensions: Sequence[Any] = (),
        signature: Any = None,
        *,
        storage: SharedMemory | Memmap | None = None,
        items: Items | None = None,
        compress: bool | Fields | Codecs = False,
        mutable: Fields = (),
        version: str | None = None,
    ) -> None:
        if max_size is None:
            raise TypeError(f"a table needs its size, as in Table({name!r}, max_size=1_000_000)")
        if isinstance(max_size, int | float) and max_size > LARGEST_COUNT:
            raise _TooLargeError(f"max_size must be at most {LARGEST_COUNT:,}, not {max_size:,}")
        max_size = whole_number("max_size", max_size, 1)
        sampler = selectors.Uniform() if sampler is None else sampler
        remover = selectors.Fifo() if remover is None else remover
        rate_limiter = rate_limiters.MinSize(1) if rate_limiter is None else rate_limiter
        options = _leaf_options(compress, mutable, version)
        self._arguments: dict[str, Any] = {
            "name": name,
            "sampler": sampler,
            "remover": remover,
            "max_size": max_size,
            "rate_limiter": rate_limiter,
            "max_times_sampled": max_times_sampled,
            "signature": signature,
            "storage": storage,
            "items": items,
            "compress": _as_declared(options.compress) or None,
            "mutable": options.mutable,
            "version": options.version,
        }
        if extensions:
            raise ValueError("extensions must be empty: they are plug-ins of Reverb's own server")
        storage = SharedMemory() if storage is None else storage
        if not isinstance(storage, SharedMemory | Memmap):
            raise TypeError(f"storage must be storage.SharedMemory or Memmap, not {storage!r}")
        if items is not None:
            _require("items", items, Items, "Windows(8)")  # type: ignore[type-abstract]
        limiter = _require("rate_limiter", rate_limiter, RateLimiter, "rate_limiters.MinSize(1)")
        times = whole_number("max_times_sampled", max_times_sampled, -LARGEST_COUNT)
        self._config = TableConfig(
            name=checked_name("a table", name),
            sampler=_require("sampler", sampler, Selector, "selectors.Uniform()")._config(),
            remover=_require("remover", remover, Selector, "selectors.Fifo()")._config(),
            max_size=max_size,
            max_times_sampled=max(0, times),
            limiter=limiter._config,
            signature=_describe(signature, items, options),
            items=items._config() if items else None,
            directory=storage.directory if isinstance(storage, Memmap) else None,
            max_bytes=storage.max_bytes,
            preallocate=isinstance(storage, SharedMemory) and storage.preallocate,
            compress=options.compress,
            mutable=options.mutable,
            version=options.version,
        )
        _check_selectors(self._config)
        self._signature = signature if isinstance(self._config.signature, dict) else None
        self._attachment: Attachment | None = None
        self._last_info: TableInfo | None = None
        if limiter._config.min_size_to_sample > max_size:
            logger().warning(
                "table %r can never be sampled: min_size_to_sample is above max_size", name
            )

    @classmethod
    def queue(
        cls,
        name: str,
        max_size: int | float,
        extensions: Sequence[Any] = (),
        signature: Any = None,
        *,
        storage: SharedMemory | Memmap | None = None,
        items: Items | None = None,
        compress: bool | Fields | Codecs = False,
        mutable: Fields = (),
        version: str | None = None,
    ) -> Table:
        """Declares a table that gives each item once, oldest first.

        Args:
            max_size: The most items that wait to be sampled. Inserts wait while it is full.
            name, extensions, signature, storage, items, compress, mutable, version: As for `Table`.

        Example:
            >>> table = shmreplay.Table.queue("unrolls", 16, signature="infer")
            >>> table.info.sampler_options.fifo, table.info.max_times_sampled
            (True, 1)
        """
        fifo = selectors.Fifo()
        limiter = rate_limiters.Queue(whole_number("max_size", max_size, 1))
        return cls(
            name,
            fifo,
            fifo,
            max_size,
            limiter,
            1,
            extensions,
            signature,
            storage=storage,
            items=items,
            compress=compress,
            mutable=mutable,
            version=version,
        )

    @classmethod
    def stack(
        cls,
        name: str,
        max_size: int | float,
        extensions: Sequence[Any] = (),
        signature: Any = None,
        *,
        storage: SharedMemory | Memmap | None = None,
        items: Items | None = None,
        compress: bool | Fields | Codecs = False,
        mutable: Fields = (),
        version: str | None = None,
    ) -> Table:
        """Declares a table that gives each item once, newest first.

        Args:
            max_size: The most items that wait to be sampled. Inserts wait while it is full.
            name, extensions, signature, storage, items, compress, mutable, version: As for `Table`.

        Example:
            >>> shmreplay.Table.stack("freshest", 16).info.sampler_options.lifo
            True
        """
        queue = cls.queue(
            name,
            max_size,
            extensions,
            signature,
            storage=storage,
            items=items,
            compress=compress,
            mutable=mutable,
            version=version,
        )
        lifo = selectors.Lifo()
        limiter = rate_limiters.Stack(queue.max_size)
        return queue.replace(sampler=lifo, remover=lifo, rate_limiter=limiter)

    def replace(
        self,
        name: str | None = None,
        sampler: Selector | None = None,
        remover: Selector | None = None,
        max_size: int | float | None = None,
        rate_limiter: RateLimiter | None = None,
        max_times_sampled: int | None = None,
        extensions: Sequence[Any] | None = None,
        signature: Any = None,
        *,
        storage: SharedMemory | Memmap | None = None,
        items: Items | None = None,
        compress: bool | Fields | Codecs | None = None,
        mutable: Fields | None = None,
        version: str | None = None,
    ) -> Table:
        """Declares a new, empty table that differs from this one in the arguments given.

        The limiter of a queue or a stack follows its `max_size`.

        Args:
            name, sampler, remover, max_size, rate_limiter, max_times_sampled: As for `Table`.
            extensions, signature, storage, items, compress, mutable, version: Likewise. None keeps
                this table's value.

        Example:
            >>> shmreplay.Table.queue("train", 16).replace(name="test").name
            'test'
        """
        given = {key: value for key, value in locals().items() if value is not None}
        del given["self"]
        limiter = self._arguments["rate_limiter"]
        is_buffer = type(limiter) in (rate_limiters.Queue, rate_limiters.Stack)
        # With the old limit, a smaller queue would evict items that nobody has had.
        if is_buffer and max_size is not None and limiter._config.max_diff == self._config.max_size:
            given.setdefault("rate_limiter", type(limiter)(whole_number("max_size", max_size, 1)))
        return type(self)(**(self._arguments | given))

    @property
    def name(self) -> str:
        """The name that `attach` finds the table by."""
        return self._config.name

    @property
    def sampler(self) -> Selector:
        """Which item a sample takes."""
        return Selector._from_config(self._config.sampler)

    @property
    def remover(self) -> Selector:
        """Which item makes way when the table is full."""
        return Selector._from_config(self._config.remover)

    @property
    def max_size(self) -> int:
        """The most items that it holds."""
        return self._config.max_size

    @property
    def rate_limiter(self) -> RateLimiter:
        """When inserts and samples wait."""
        return cast(RateLimiter, self._arguments["rate_limiter"])

    @property
    def max_times_sampled(self) -> int:
        """How often an item is sampled before it is removed. 0 is no limit."""
        return self._config.max_times_sampled

    @property
    def signature(self) -> Any:
        """As it was declared, so it may be "infer". A handle's has what was inferred."""
        return self._arguments["signature"]

    @property
    def storage(self) -> SharedMemory | Memmap:
        """Where the data lies."""
        return self._arguments["storage"] or SharedMemory()

    @property
    def items(self) -> Items | None:
        """What its items are cut as, or None if it takes whole items."""
        return cast("Items | None", self._arguments["items"])

    @property
    def compress(self) -> bool | list[str] | dict[str, bool | Jpeg]:
        """True, False, the fields that are compressed, or the codec of each."""
        return _as_declared(self._config.compress)

    @property
    def mutable(self) -> list[str]:
        """The fields that `handle.update` may change."""
        return list(self._config.mutable or ())

    @property
    def version(self) -> str | None:
        """The field by which `handle.expire` tells an item's age."""
        return self._config.version

    @property
    def info(self) -> TableInfo:
        """The table's state: empty before its server starts, and the last one after it stops."""
        with delaying_forks():
            from shmreplay.handle.info import info_of, make_info

        if attachment := self._attachment:
            return info_of(attachment)
        return self._last_info or make_info(self._config, self._signature, {})

    def can_sample(self, num_samples: int) -> bool:
        """Says whether the rate limiter would let samples go ahead now.

        Args:
            num_samples: How many.

        Raises:
            ServerStoppedError: The table's server has stopped.

        Example:
            >>> shmreplay.Table.queue("unrolls", 16).can_sample(1)
            False
        """
        count = whole_number("num_samples", num_samples, 1)
        attachment = self._running()
        return attachment is not None and attachment.core.can_sample(count)

    def can_insert(self, num_inserts: int) -> bool:
        """Says whether the rate limiter would let inserts go ahead now.

        Args:
            num_inserts: How many.

        Raises:
            ServerStoppedError: The table's server has stopped.

        Example:
            >>> table = shmreplay.Table.queue("unrolls", 16)
            >>> table.can_insert(16), table.can_insert(17)
            (True, False)
        """
        count = whole_number("num_inserts", num_inserts, 1)
        if attachment := self._running():
            return attachment.core.can_insert(count)
        limiter = self._config.limiter
        free = count <= limiter.min_size_to_sample
        return free or count * limiter.samples_per_insert <= limiter.max_diff

    @classmethod
    def _from_config(cls, config: TableConfig, signature: Any) -> Table:
        """Declares a table again. `signature` is the nest that the config describes, if any."""
        sampler = Selector._from_config(config.sampler)
        storage: SharedMemory | Memmap
        if config.directory:
            storage = Memmap(config.directory, config.max_bytes)
        else:
            storage = SharedMemory(config.max_bytes, preallocate=config.preallocate)
        return cls(
            config.name,
            sampler,
            Selector._from_config(config.remover),
            config.max_size,
            RateLimiter._from_config(config.limiter, sampler == selectors.Lifo()),
            config.max_times_sampled,
            signature="infer" if config.signature == "infer" else signature,
            storage=storage,
            items=Items._from_config(config.items) if config.items else None,
            compress=_as_declared(config.compress),
            mutable=config.mutable or (),
            version=config.version,
        )

    def _running(self) -> Attachment | None:
        attachment = self._attachment
        if attachment:
            attachment.core.check_server()
        elif self._last_info:
            raise ServerStoppedError(f"the server of table {self.name!r} has stopped")
        return attachment

    def _bind(self, attachment: Attachment) -> None:
        with delaying_forks():
            import shmreplay.handle.info  # noqa: F401 (now, since _unbind may run in a signal handler)

        attachment.declared_signature = self._signature
        self._attachment = attachment

    def _unbind(self, attachment: Attachment) -> None:
        if self._attachment is attachment:
            self._last_info = self.info
            self._attachment = None

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the server, so that a copy is the declaration alone."""
        return vars(self) | {"_attachment": None, "_last_info": None}

    def __repr__(self) -> str:
        arguments = (
            f"{key}={value!r}" for key, value in self._arguments.items() if value is not None
        )
        return f"Table({', '.join(arguments)})"


class _TooLargeError(ValueError, TypeError):
    """A bad value, for which Reverb raises TypeError."""


def checked_name(of_what: str, name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"the name of {of_what} must be a string, not {name!r}")
    if not 0 < len(name) <= LONGEST_NAME:
        raise ValueError(f"the name of {of_what} must have from 1 to {LONGEST_NAME} characters")
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in name):
        raise ValueError(f"the name of {of_what} must be text without NUL, not {name!r}")
    return name


def _require(name: str, value: Any, kind: type[Kind], example: str) -> Kind:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be an object such as {example}, not {value!r}")
    return value


def _check_selectors(config: TableConfig) -> None:
    if config.remover.half_life:
        raise ValueError(
            "Recent is a sampler, and as the remover would evict the newest items; use Fifo()"
        )
    if config.remover.stratified:
        raise ValueError(
            "a remover chooses one item at a time, so it has no batch to stratify; leave out "
            "stratified=True"
        )
    if config.sampler.stratified and config.max_times_sampled:
        raise ValueError(
            "a stratified batch takes a heavy item from every stratum that it fills, which "
            "max_times_sampled forbids; leave out one of the two"
        )


def _codec(field: str, codec: Any) -> Any:
    """Checks a value of the dict `compress`, and returns it as the table's config holds it."""
    if isinstance(codec, Jpeg):
        return dataclasses.asdict(codec)
    if not isinstance(codec, bool | np.bool_):
        raise TypeError(f"compress must give {field!r} True, False or a Jpeg(90), not {codec!r}")
    return bool(codec)


def _as_declared(compress: Compress) -> bool | list[str] | dict[str, bool | Jpeg]:
    if isinstance(compress, dict):
        return {f: Jpeg(**c) if isinstance(c, dict) else c for f, c in compress.items()}
    return list(compress) if isinstance(compress, list) else compress


def _leaf_options(compress: Any, mutable: Any, version: Any) -> LeafOptions:
    if compress is None or isinstance(compress, bool | np.bool_):
        compress = bool(compress)
    elif isinstance(compress, Mapping):
        codecs = {field_names("compress", [f])[0]: _codec(f, c) for f, c in compress.items()}
        compress = any(codecs.values()) and dict(sorted(codecs.items()))
    elif isinstance(compress, Jpeg):
        raise TypeError(
            f"name the fields that may lose detail, as in compress={{'observation': {compress}}}"
        )
    else:
        compress = field_names("compress", compress) or False
    mutable = None if mutable is None else field_names("mutable", mutable) or None
    if version is not None and not isinstance(version, str):
        raise TypeError(f"version must name a field, such as 'extras.policy', not {version!r}")
    return LeafOptions(compress, mutable, version)


def _describe(signature: Any, items: Items | None, options: LeafOptions) -> Any:
    """Checks a signature, and returns it as the table's config holds it."""
    if isinstance(signature, str):
        if signature != "infer":
            raise ValueError(f"the only signature that is a string is 'infer', not {signature!r}")
        return signature
    schema = Schema(signature)
    if signature is not None and not schema.specs:
        raise ValueError(
            f"the signature {signature!r} has no leaves; give it a Spec for each, or pass None to "
            "let every item differ"
        )
    if signature is None:
        if items is not None:
            raise ValueError("with items=, a table needs the signature of one step")
        if not isinstance(options.compress, bool) or options.mutable or options.version is not None:
            raise ValueError(
                "mutable, version and a list or dict for compress name fields of the signature, so "
                "the table needs one; declare it, or pass signature='infer'"
            )
        return None
    make_format(schema, items._config() if items else None, options)  # for its checks
    return schema.to_json()
