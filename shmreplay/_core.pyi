"""The compiled core. Every `timeout` is in seconds, or None."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from shmreplay.replay_sample import ReplaySample, SampleInfo

_Array = NDArray[Any]
_Timeout = float | None
# Called now and then while a call waits. What it raises ends the wait.
_WhileWaiting = Callable[[], None] | None
_JpegFormat = tuple[int, int, int, bool, int]
_Lead = tuple[int | None, ...]
# For each row, the bytes and C-contiguous arrays that make up its blob.
_Blobs = Sequence[Sequence[Any]] | None

LAYOUT_VERSION: int
SEMAPHORES: int
MAX_BATCH: int
KEY_REGION_BITS: int
MOST_MUTABLE_BYTES: int
PACKED: int
"""The offset of the first packed leaf, which lies in no row. Each further one adds 1."""

class SelectorKind(enum.IntEnum):
    uniform = ...
    prioritized = ...
    fifo = ...
    lifo = ...
    min_heap = ...
    max_heap = ...
    without_replacement = ...
    recent = ...

class ItemKind(enum.IntEnum):
    plain = ...
    windows = ...
    episodes = ...
    transitions = ...

FOREIGN: int
"""The form of an item that does not fit its table's signature."""

class Origin(enum.Enum):
    """The step from which a selection of rows counts: see `steps/plan.hpp`."""

    item = ...
    horizon = ...
    goal = ...

class Pick(enum.Enum):
    """Which row an offset stands for: see `steps/plan.hpp`."""

    own = ...
    departure = ...
    arrival = ...

class Reading(enum.Enum):
    """What becomes of a selection's rows: see `steps/plan.hpp`."""

    leaf = ...
    rows = ...
    mask = ...
    terminated = ...
    truncated = ...
    discounted_sum = ...
    bootstrap_discount = ...
    goal_offset = ...

def checked_keys(keys: _Array) -> _Array:
    """A flat int64 copy. Raises TypeError or ValueError for what cannot be keys."""

def checked_priorities(priorities: _Array, exponents: Sequence[float] = []) -> _Array:
    """A flat float64 copy, checked as a table whose Prioritized selectors have these would."""

def ranges_of(numbers: _Array, most: int) -> _Array:
    """This and `translate` are those of `common/ranges.hpp`."""

def translate(ranges: _Array, known: _Array, targets: _Array) -> _Array: ...
def list_runs(engine: Engine, most_steps: int, timeout: _Timeout) -> tuple[Any, ...]:
    """The members of `Runs`, in `engine/runs.hpp`."""

def try_lock_byte(fd: int, byte: int) -> bool: ...
def byte_is_locked(fd: int, byte: int) -> bool: ...
def importance_weights(
    sizes: Any, probabilities: Any, beta: float, normalize: bool
) -> _Array | None:
    """None unless they are arrays as a batch's info has them."""

def sample_ready(
    tables: tuple[tuple[Engine, Random, RowPacker] | None, ...],
    counts: list[int],
    out: Any,
    timeout: _Timeout,
    while_waiting: _WhileWaiting,
) -> ReplaySample | None:
    """Draws so many rows of each table into one batch. It waits only for the first one's lock.

    None, having drawn nothing, if a limiter does not admit its rows now, a table is None or holds a
    foreign item, or `out` cannot be used as it is. If that is found only
    after other tables have drawn, the batch has just their rows, in new arrays.
    """

class KeyRanges:
    """The keys of a mix: see `handle/mix_keys.py`."""

    def __init__(self, tables: int, first: int, span: int, period: int) -> None: ...
    def fold(self, keys: _Array, counts: list[int]) -> None:
        """Overwrites the tables' keys, so many of each in turn, with the mix's."""
    def split(self, keys: _Array) -> list[tuple[int, _Array, _Array]]:
        """For each table that has some: its place, their flat indexes, and its guesses for them."""

def empty_batch(shape: Sequence[int], dtype: Any) -> _Array:
    """As `numpy.empty`, but a large array reuses the memory of a batch that was dropped."""

def convert(value: Any, dtype: Any, shape: tuple[int | None, ...]) -> _Array | None:
    """Numbers as a C-contiguous array. None if the value is unusual, or does not fit."""

def to_levels(arg: _Array, /) -> _Array | None:
    """Rounds float32 from 0 to 1 to uint8. None if one is NaN, or over 1e-5 out of that range."""

def map_arrays(
    nest: Any, of_array: Callable[[Any], Any], of_other: Callable[[Any], Any], whole_type: Any
) -> Any:
    """Maps a nest of plain dicts, lists, tuples and namedtuples other than `whole_type`.

    `of_array` gets the writable arrays of NumPy's own numbers that have no negative stride.
    """

def batch_size(value: Any) -> int:
    """The value, checked."""

def join_stacks(stacks: _Array, frames: int, strips: int) -> None:
    """Interleaves, in place, the whole frames in each row of an array of bytes."""

def thread_count() -> int: ...
def force_thread_count(count: int) -> None: ...
def load_zstd(address_of: Callable[[str], int]) -> None: ...
def decode_stored(
    bytes: _Array,
    lengths: _Array,
    ids: _Array,
    dictionaries: dict[int, bytes],
    leaf_bytes: list[int],
    kept_formats: dict[int, _JpegFormat],
) -> tuple[list[_Array], list[_Array | None]]:
    """The packed leaves in `kept_formats` keep their files, as from `decode_jpeg`."""

def load_libjpeg(
    address_of: Callable[[str], int], version: int, compressor_bytes: int, decompressor_bytes: int
) -> None: ...
def set_jpeg_formats(shape: RowShape, formats: list[_JpegFormat | None]) -> None: ...
def decode_jpeg(frames: list[Any], format: _JpegFormat) -> _Array:
    """A row for each file or array. While it exists, writes of its frames store their files."""

def encode_jpeg(frames: _Array, format: _JpegFormat) -> list[bytes]: ...
def read_jpeg_header(file: bytes) -> tuple[int, int, int]:
    """The height, the width and the channels."""

def find_begins(
    leaves: list[tuple[_Array, _Array, _Array]],
    ends: _Array,
    where: _Array | None,
    under_way: _Array,
    begins: _Array,
) -> int:
    """Marks in `begins` the recorded rows that start an episode, in a grid of [time, environments].

    Each leaf is (observations, next observations, each environment's latest observation). The last
    of these, and `under_way`, are brought up to date. Returns the first row that breaks off an
    episode, or -1.
    """

class LifeLine:
    """A descriptor to hold file locks through, which a forked child does not share."""

    def __init__(self, fd: int) -> None: ...
    def fd(self) -> int: ...

class Structure:
    def __init__(self, numbers: Any) -> None:
        """From a nest whose leaves are the numbers from 0, each once."""
    def flatten(self, nest: Any, same_types: bool = False) -> list[Any] | None:
        """None unless the nest is plainly of this structure."""
    def unflatten(self, leaves: list[Any]) -> Any: ...

class RowPacker:
    def __init__(
        self,
        numbers: Any,
        leaves: list[Any],
        flatten: Callable[[Any], list[Any]],
        coerce: Callable[[int, Any, _Lead], _Array],
        plan: Any = None,
        varying: Any = None,
    ) -> None:
        """Each leaf is (dtype, shape, offset in a row). The functions take rare cases.

        With a `Plan` of `data/plans.py`, it reads the items of a sequence table. With the
        `VaryingLeaves` of `data/blobs.py`, the nest has those too, numbered after the others.
        """
    def split(self, nest: Any, lead: _Lead) -> tuple[list[Any], _Lead, list[list[Any]] | None]:
        """The fixed leaves as they were given, the settled lead, and the sections of the others."""
    def with_horizon(self, n_step: int, discount: float) -> RowPacker:
        """A copy, of one whose plan has the table's own."""
    def check(self, engine: Engine) -> None:
        """Raises ValueError if a read of that table would."""

_Joined = tuple[_Array, _Array, _Array | None]
_Describe = Callable[[bytes], tuple[Structure, BlobPacker]]
_Unpickle = Callable[[bytes], Any]

class BlobPacker:
    def __init__(
        self,
        leaves: list[Any],
        prefix: bytes,
        most_bytes: int,
        check_size: Callable[[int, str], None],
    ) -> None:
        """Each leaf is (dtype, shape). For text, bytes and objects, dtype is "U", "S" or "O"."""
    def pack(self, values: list[Any], convert: Callable[[int, Any], Any] | None) -> Any:
        """The sections of a blob. Without `convert`, None unless each value fits as it is."""
    def pack_rows(
        self, columns: list[list[Any]], convert: Callable[[int, Any], Any]
    ) -> list[list[Any]]: ...
    def unpack(self, blob: _Array, unpickle: _Unpickle | None) -> list[Any]:
        """The leaves, as views of the blob or new objects."""
    def join(self, blobs: list[_Array | None], leaves: Sequence[int]) -> list[_Joined]:
        """Copies these leaves of the blobs, each as the fields of a `data.blobs.Joined`."""

class Padder:
    """Pads the elements of a `Ragged`, at every level, into one array."""

    def __init__(
        self, ragged: Any, ragged_type: type, dtype: Any, least_shape: Sequence[int]
    ) -> None: ...
    def largest_shape(self) -> list[int]: ...
    def pad(
        self, shape: Sequence[int], mask_rank: int, fill: _Array, at_end: bool
    ) -> tuple[_Array, _Array]: ...

def split_array(values: _Array, shapes: _Array, starts: _Array | None = None) -> list[Any]:
    """Views, of the shapes `(*shapes[i], *values.shape[1:])`. By default they follow in turn."""

def split_elements(data: _Array, lengths: _Array, kind: str, unpickle: _Unpickle | None) -> _Array:
    """An object array of the text, bytes or objects that follow each other in the bytes."""

def offsets_along(arrays: list[Any], axis: int) -> _Array:
    """0, and the running sums of their sizes, as int32."""

def freeze(arrays: list[_Array]) -> None:
    """Makes them read-only."""

def read_described(blobs: list[_Array], describe: _Describe) -> list[Any]:
    """The items in blobs that describe themselves. Their arrays are views."""

def gather_described(engine: Engine, rows: _Array, describe: _Describe) -> list[Any]:
    """The same for pinned rows, whose blobs it copies."""

class Random:
    def __init__(self, seed: int) -> None: ...

class EpisodeToken:
    """A writer's name for one episode in one table."""

    def __init__(self) -> None: ...

class RowShape:
    def __init__(
        self,
        bytes: int,
        chunk_bits: int,
        version: tuple[int, int, bool] | None,
        packed_leaves: int,
        listed_pieces: int,
        mutable_bytes: int,
        side_by_side: bool,
    ) -> None:
        """`version` is the offset of that leaf, its size, and whether it is signed."""

class EngineConfig:
    def __init__(
        self,
        max_size: int,
        max_times_sampled: int,
        sampler: tuple[int, float, bool, float],
        remover: tuple[int, float, bool, float],
        limiter: tuple[float, int, float, float, bool],
        item_kind: ItemKind,
        items: Any,
        row_limit: int,
        full_rows: int,
        max_bytes: int,
        preallocate: bool,
        key_floor: int,
        key_span: int,
        compress: bool | list[str] | dict[str, Any],
        has_mutable_leaves: bool,
        versioned: bool,
        version_is_observed: bool,
    ) -> None: ...
    def control_bytes(self) -> int: ...
    def full_index_bytes(self) -> int: ...
    def format(self, control_fd: int) -> None: ...

class Engine:
    def __init__(
        self, name: str, control: int, rows: int, arena: int, semaphores: list[str]
    ) -> None: ...

    # These take no lock.
    def enter(self) -> None: ...
    def server_runs(self) -> bool: ...
    def check_server(self) -> None: ...
    def refuse_if_finished(self) -> None: ...
    def check_priorities(self, priorities: Any, count: int) -> None: ...
    def signature(self) -> str:
        """Empty until it is published."""
    def size(self) -> int: ...
    def counters(self) -> dict[str, int]: ...
    def finished(self) -> bool: ...
    def can_insert(self, count: int) -> bool: ...
    def can_sample(self, count: int) -> bool: ...
    def missing_for_sample(self, count: int) -> str: ...
    def warn_if_alone(self, seconds_waited: float) -> None:
        """For a wait for the first item: logs it once, if it is long and no one else is there."""
    def largest_batch(self) -> int: ...
    def waiters(self) -> list[tuple[int, str, int, str]]:
        """Each is (pid, "insert" or "sample", how many, what is missing)."""
    def clients(self) -> list[tuple[int, bool, dict[str, int]]]:
        """Each is (pid, whether it lives, its pins by purpose)."""
    def usage(self) -> dict[str, int]: ...
    def survey(self, most: int) -> tuple[_Array, _Array, _Array]:
        """The keys, priorities and ages in seconds of about `most` items."""
    def lock_holder(self) -> int:
        """A pid, or 0. Here and above, that of another PID namespace's process is negated."""
    def time_lock(self, on: bool) -> tuple[int, int, int]:
        """This process's holds since the last call: their count, total and longest nanoseconds."""
    def wake_waiters(self) -> None: ...
    def gather(self, packer: RowPacker, rows: _Array, out: Any, seed: int = 0) -> Any:
        """Copies pinned rows; row 0 is zeros. None if `out` cannot be used as it is."""
    def copy_blobs(self, rows: _Array) -> list[Any]:
        """Copies of the blobs of pinned rows, with None for a row that has none."""
    def blobs(self, rows: _Array, owner: object) -> list[_Array | None]:
        """Read-only views of the blobs of pinned rows, which keep `owner` alive.

        In a table that compresses they are decoded copies.
        """
    def stored_blobs(self, rows: _Array) -> tuple[_Array, _Array, _Array]:
        """The stored blobs of pinned rows, end to end; their lengths; their dictionaries' ids."""
    def dictionary_of(self, row: int) -> bytes:
        """The dictionary of a pinned row. Its id, which is 0 for none, is a hash of it."""
    def stored_parts(
        self, rows: _Array, parts: Sequence[int], sizes: Sequence[int], known: _Array
    ) -> tuple[_Array, bytes, _Array, _Array, dict[int, bytes]]:
        """Gives the distinct ones of pinned rows, with only some parts: see `transport.cpp`.

        That is each row's place among them, and then the first arguments of `decode_stored`, but
        for the dictionaries whose ids are known. An id stands for just these parts of a dictionary.
        """

    # Writing.
    def publish_signature(self, text: str, rows: RowShape, timeout: _Timeout) -> None: ...
    def bind_insert(
        self, random: Random, packer: RowPacker, while_waiting: Callable[[], None]
    ) -> Callable[[Any, Any, _Timeout], int]:
        """Makes `insert(item, priority, timeout)`."""
    def insert_any(
        self,
        random: Random,
        packer: RowPacker,
        item: Any,
        blobs: _Blobs,
        priority: Any,
        timeout: _Timeout,
        form: int = 0,
        episodes: Sequence[EpisodeToken] = (),
        while_waiting: _WhileWaiting = None,
    ) -> int: ...
    def extend(
        self,
        random: Random,
        packer: RowPacker,
        items: Any,
        lead: _Lead,
        blobs: _Blobs,
        priorities: Any,
        timeout: _Timeout,
        while_waiting: _WhileWaiting = None,
    ) -> _Array: ...
    def update(
        self,
        keys: _Array,
        starts: _Array,
        packer: RowPacker,
        values: Any,
        lead: _Lead,
        lengths: _Array | None,
        timeout: _Timeout,
    ) -> int: ...
    def mutate(
        self,
        deletes: _Array | None,
        keys: _Array | None,
        priorities: _Array | None,
        timeout: _Timeout,
        any_keys: bool = False,
    ) -> int: ...
    def expire(self, below: int, timeout: _Timeout) -> int: ...
    def finish(self, timeout: _Timeout) -> None: ...
    def reset(self, timeout: _Timeout) -> None: ...

    # Reading.
    def sample(
        self,
        random: Random,
        packer: RowPacker,
        count: int,
        out: Any,
        timeout: _Timeout,
        while_waiting: _WhileWaiting,
    ) -> ReplaySample | None:
        """None, having drawn nothing, if `out` cannot be used as it is."""
    def draw(
        self,
        random: Random,
        count: int,
        timeout: _Timeout,
        piecewise: bool = False,
        fitting_only: bool = True,
        borrowing: bool = False,
        while_waiting: _WhileWaiting = None,
    ) -> Pinned: ...
    def claim(
        self,
        random: Random,
        packer: RowPacker | None,
        count: int,
        timeout: _Timeout,
        while_waiting: _WhileWaiting,
    ) -> tuple[Claim, SampleInfo, Any, _Array]:
        """The claim, its info, its data and its deliveries. With no packer, the data is None."""
    def look_up(
        self,
        keys: _Array,
        timeout: _Timeout,
        fitting_only: bool = True,
        random: Random | None = None,
    ) -> Pinned: ...
    def note_keys(self, first: int, count: int) -> None:
        """From now on, `check_keys` lets these pass."""
    def check_keys(self, keys: _Array) -> None:
        """Raises ValueError for one that this table cannot have given out."""
    def keys(self, timeout: _Timeout, limit: int | None = None, newest: bool = False) -> _Array:
        """Oldest first: all, or the oldest or the newest `limit`."""
    def replacements(self) -> int:
        """How many resets and loads there have been."""
    def total_weight(self, timeout: _Timeout) -> float: ...
    def audit(self, timeout: _Timeout) -> list[str]:
        """Checks every invariant, and returns the faults."""

    # The coordinator's part.
    def serve(self, timeout: _Timeout) -> None: ...
    def preallocate(self) -> None: ...
    def give_head_start(self, in_arena: bool) -> None: ...
    def reap(self) -> None: ...
    def manage_memory(self) -> bool:
        """True while there is more to do."""
    def stop(self) -> None:
        """Shuts out every attachment but this one."""
    def dismantle(self) -> None:
        """Frees every page that nobody pins."""

class Pinned:
    """Items whose rows stay as they are for as long as this, or a view that it gave, exists."""

    def __len__(self) -> int: ...
    def info(self) -> SampleInfo: ...
    def forms(self) -> _Array: ...
    def rows(self) -> _Array: ...
    def read(self, packer: RowPacker) -> Any:
        """The data of their batch."""
    def episode_rows(self) -> tuple[_Array, _Array]: ...
    def release(self) -> None: ...
    def seed(self) -> int:
        """For the draw of future observations."""
    def borrow(
        self,
        structure: Structure,
        sources: list[int],
        packer: RowPacker,
        blob_packer: BlobPacker,
        copies: list[list[_Array]],
        unpickle: _Unpickle,
    ) -> list[ReplaySample]:
        """Each leaf's source counts through the packer's leaves, the blob's and the copies."""
    def borrow_described(self, describe: _Describe) -> list[ReplaySample]: ...

class Claim(Pinned):
    """Claimed items, which are pinned until the claim ends. Dropping it abandons them."""

    def commit(self, timeout: _Timeout) -> int: ...
    def abandon(self) -> None: ...

class Reservation:
    def __init__(
        self, engine: Engine, priority: Any, timeout: _Timeout, while_waiting: Callable[[], None]
    ) -> None: ...
    def views(self, packer: RowPacker) -> Any: ...
    def commit(
        self, random: Random, packer: RowPacker, item: Any, priority: Any, timeout: _Timeout
    ) -> int:
        """Of the item's leaves, it writes those that were not filled in place."""
    def abandon(self, timeout: _Timeout) -> None: ...

class Stream:
    """Each write returns the keys of the items that it completed. `where` is a mask, or None."""

    def __init__(self, engine: Engine, random: Random, lead: _Lead) -> None: ...
    def set_autoreset(
        self, next_step: bool, same_step: bool, final_packer: RowPacker | None
    ) -> None: ...
    def set_only_stores(self, only_stores: bool) -> None:
        """While it is set, the items of writes wait in the stream for a later one to publish."""
    def writes_stored(self) -> int: ...
    def break_off(self) -> None:
        """Ends the open episodes as truncated, without waiting."""
    def expect_stacks(self, row_packer: RowPacker, strips: list[int]) -> None:
        """For each fixed leaf of a write: the strips of a frame, or 0 if it is not a stack."""
    def append(
        self,
        packer: RowPacker,
        values: Any,
        where: _Array | None,
        priority: Any,
        timeout: _Timeout,
    ) -> _Array: ...
    def extend_steps(
        self, steps: Any, ends: _Array | None, priority: Any, timeout: _Timeout
    ) -> _Array: ...
    def end(self, where: _Array | None, priority: Any, timeout: _Timeout) -> _Array: ...
    def start(
        self, packer: RowPacker, values: Any, blobs: _Blobs, where: _Array | None, timeout: _Timeout
    ) -> _Array: ...
    def step(
        self,
        packer: RowPacker,
        values: Any,
        terminated: Any,
        truncated: Any,
        final_observation: Any,
        final_rows: Any,
        where: _Array | None,
        priority: Any,
        timeout: _Timeout,
        observation: Any,
        observed_blobs: tuple[_Blobs, _Blobs] | None,
    ) -> _Array | None:
        """None, having stored nothing, unless the flags and final observations are plain.

        `final_rows`, a payload with a row for each ended environment, stands for the latter.
        `observation`, unless it is None, is the one that the step starts from. If some of its
        leaves vary in size, `observed_blobs` has the blobs of it and of the next one.
        """
    def step_from(
        self, observation: Any, packer: RowPacker, values: Any, terminated: Any, truncated: Any
    ) -> _Array | None:
        """`step` with None for all other arguments. It gives None if `observation` is None."""
    def expect_observations(self, packer: RowPacker) -> None:
        """Takes the packer of a step's `observation`. Call it after `set_autoreset`."""
    def count_waiting(self) -> _Array:
        """How many of each environment's transitions are not items yet."""
    def extend_transitions(
        self,
        steps: Any,
        firsts: Any,
        begins: _Array,
        terminated: _Array,
        truncated: _Array,
        where: _Array | None,
        priority: Any,
        timeout: _Timeout,
    ) -> _Array:
        """Takes payloads of the next observations, and of those that the rows start from."""
    def latest_rows(self) -> _Array:
        """The row of each environment's latest observation; 0 unless its episode has a step."""
    def keys_by_environment(self) -> _Array:
        """How many of the latest write's keys each environment has."""
    def limiter_can_wait(self) -> bool: ...
    def stack_breaks(self) -> int: ...
    def close(self) -> None: ...

class Snapshot:
    """The table at one instant. Its rows stay pinned until they are released."""

    def __init__(self, engine: Engine, timeout: _Timeout) -> None: ...
    def counters(self) -> dict[str, int]: ...
    def finished(self) -> bool: ...
    def fields(self) -> dict[str, _Array]:
        """The `ItemFields` of `engine/snapshot.hpp`, but for those that the table does not have."""
    def steps(self) -> dict[str, _Array]:
        """Likewise its `StepFields`."""
    def identity(self) -> tuple[int, int, int, int]:
        """The lineage of the steps' ids, and then the `LoadedSteps` of `storage/layout.hpp`."""
    def rows(self) -> _Array: ...
    def release_before(self, row_index: int) -> None: ...
    def close(self) -> None:
        """Releases the rest, and gives back what the table has grown by meanwhile."""

class Loader:
    """Builds new contents beside the old, and swaps them in at `commit`."""

    def __init__(
        self, engine: Engine, rows: RowShape, signature: str, row_count: int, data_bytes: int
    ) -> None:
        """`signature` is the text of one that the table is to get with the items, or empty."""
    def close(self) -> None:
        """Lets go of all that it holds, and gives back the memory that is then free."""
    def add_rows(
        self, packer: RowPacker, values: Any, count: int, blobs: _Blobs, timeout: _Timeout
    ) -> None: ...
    def add_stored_rows(
        self,
        packer: RowPacker,
        values: Any,
        count: int,
        bytes: _Array,
        lengths: _Array,
        ids: _Array,
        dictionaries: dict[int, bytes],
        leaf_bytes: list[int],
        describes_itself: _Array | None,
        timeout: _Timeout,
    ) -> None:
        """Takes the leaves of `RowFormat.in_row`, and what `Engine.stored_blobs` gave.

        `leaf_bytes` is `RowFormat.packed_sizes`. `describes_itself` is a mask of the rows that have
        no packed leaves. Raises ValueError unless every blob decodes.
        """
    def commit(
        self,
        random: Random,
        fields: dict[str, _Array],
        steps: dict[str, _Array],
        counters: dict[str, int],
        origin: int,
        timeout: _Timeout,
    ) -> None: ...
