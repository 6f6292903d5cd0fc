"""LeRobot's replay buffer, on a table."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from shmreplay import Jpeg, TableHandle
from shmreplay.common.arguments import flag, whole_number
from shmreplay.common.sealed import Sealed
from shmreplay.data.nests import Nest
from shmreplay.integrations.lerobot.datasets import transitions_of, write_dataset
from shmreplay.integrations.lerobot.images import is_image, random_shift, to_floats
from shmreplay.integrations.lerobot.steps import INFO, make_observation, make_step
from shmreplay.integrations.lerobot.store import Store, as_handle
from shmreplay.integrations.torch import ReplayDataset, to_tensors

Augmentation = Callable[[torch.Tensor], torch.Tensor]
Batch = dict[str, Any]
Device = torch.device | str

_ARRAYS = {"states", "next_states", "actions", "rewards", "dones", "truncateds", INFO, "position"}


class ReplayBuffer(Sealed):
    """Stands in for `lerobot.rl.buffer.ReplayBuffer`, and stores each image once, in 8 bits.

    The images are the parts of a state whose keys begin with "observation.image". All else is kept
    as float32. Only `to_lerobot_dataset` needs LeRobot to be installed.

    Args:
        capacity: The most transitions that it holds. The oldest make way.
        device: Where the batches go.
        state_keys: Kept as an attribute. As in LeRobot, the first `add` decides what a state has.
        image_augmentation_function: Takes all the images of a batch, as one tensor of floats on
            `device`. The default shifts each by up to 4 pixels.
        use_drq: Whether to apply that function.
        storage_device: Must be the CPU, since the data lies in shared memory.
        optimize_memory: Lets `add` take None for `next_state`. States are stored once either way.
        images: "uint8" rounds images to 8 bits, and a `Jpeg` then compresses them, with loss. Both
            take floats from 0 to 1, and give floats back. None keeps any floats as they are.
        table: A live table to share with other processes, by name or as a handle. Declare it with
            `items=Transitions()`, `signature="infer"`, `capacity` as its `max_size`, and any `Jpeg`
            in its `compress`. Without it, the buffer has a server of its own.

    Raises:
        ValueError: An argument is out of range, or `table` is declared otherwise.

    Example:
        >>> import torch
        >>> from shmreplay.integrations.lerobot import ReplayBuffer
        >>> buffer = ReplayBuffer(1000, device="cpu")
        >>> state = {"observation.images.front": torch.rand(1, 3, 64, 64)}
        >>> buffer.add(state, torch.zeros(1, 6), 1.0, state, done=True, truncated=False)
        >>> buffer.sample(1)["state"]["observation.images.front"].shape
        torch.Size([1, 3, 64, 64])
        >>> next(buffer.get_iterator(1, async_prefetch=False))["reward"]
        tensor([1.])
        >>> dataset = buffer.to_lerobot_dataset("me/steps", root="steps")  # doctest: +SKIP
        >>> keys = list(state)
        >>> copy = ReplayBuffer.from_lerobot_dataset(dataset, "cpu", keys)  # doctest: +SKIP
    """

    # These can be assigned, and count from the next call.
    device: Device = "cuda:0"
    state_keys: Collection[str] = ()
    image_augmentation_function: Augmentation | None = None
    use_drq = True
    optimize_memory = False

    def __init__(
        self,
        capacity: int,
        device: Device = "cuda:0",
        state_keys: Collection[str] | None = None,
        image_augmentation_function: Augmentation | None = None,
        use_drq: bool = True,
        storage_device: Device = "cpu",
        optimize_memory: bool = False,
        *,
        images: str | Jpeg | None = "uint8",
        table: TableHandle | str | None = None,
    ) -> None:
        if isinstance(capacity, int) and capacity <= 0:
            raise ValueError("Capacity must be greater than 0.")
        capacity = whole_number("capacity", capacity, 1)
        if torch.device(storage_device).type != "cpu":
            raise ValueError(
                f"storage_device is {storage_device!r}, and this buffer lies in shared memory; "
                "pass 'cpu'. Batches still go to device"
            )
        if not (images in ("uint8", None) or isinstance(images, Jpeg)):
            raise ValueError(f"images must be 'uint8', a Jpeg or None, not {images!r}")
        self.device, self._storage_device = device, storage_device
        self.state_keys = [] if state_keys is None else state_keys
        self.image_augmentation_function = (
            random_shift if image_augmentation_function is None else image_augmentation_function
        )
        self.use_drq, self.optimize_memory = use_drq, optimize_memory
        self._store = Store(capacity, images, None if table is None else as_handle(table))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("use_drq", "optimize_memory"):
            value = flag(name, value)
        elif name == "device":
            torch.device(value)  # which checks it; a process that only adds need not have it
        elif name == "image_augmentation_function" and not (value is None or callable(value)):
            raise TypeError(f"{name} must be a function, or None")
        super().__setattr__(name, value)

    @property
    def capacity(self) -> int:
        """The most transitions that it holds."""
        return self._store.capacity

    @property
    def storage_device(self) -> Device:
        """The CPU, as it was given."""
        return self._storage_device

    @property
    def size(self) -> int:
        """How many transitions it holds."""
        return len(self._store)

    @property
    def table(self) -> TableHandle | None:
        """A handle of its table of `Transitions`. A buffer's own starts with the first `add`."""
        return self._store.table

    def __len__(self) -> int:
        return len(self._store)

    if not TYPE_CHECKING:  # or a type checker would allow every name

        def __getattr__(self, name: str) -> Any:
            hint = ", since it has no arrays; read buffer.table.episodes()" * (name in _ARRAYS)
            raise AttributeError(f"shmreplay's ReplayBuffer has no attribute {name!r}{hint}")

    def add(
        self,
        state: Mapping[str, torch.Tensor],
        action: torch.Tensor,
        reward: float,
        next_state: Mapping[str, torch.Tensor] | None,
        done: bool,
        truncated: bool,
        complementary_info: Mapping[str, torch.Tensor | float] | None = None,
    ) -> None:
        """Stores a copy of one transition. A first axis of size 1 is dropped from each tensor.

        Args:
            state, action, reward, done, truncated: Of the transition.
            next_state: Where it led. With `optimize_memory`, None stands for the state of the next
                `add`, and the transition can be sampled from then on.
            complementary_info: Further values. As in LeRobot, only the keys that the first
                transition had are kept. Each later one must have them all.

        Raises:
            SignatureError: The keys or the shapes are not those of the first transition.
            ValueError: An image has a value outside 0 to 1, or NaN. Nothing is stored then.
            OutOfSpaceError: /dev/shm has no room for a full buffer.
        """
        store, as_bytes = self._store, self._store.images is not None
        if next_state is None and (store.is_shared or not self.optimize_memory):
            raise ValueError(
                "next_state may be None only with optimize_memory=True, and without table=, where "
                "a kill would lose the step that waits; pass it, which takes no more memory"
            )
        observation = make_observation("state", state, as_bytes)
        step = make_step(observation, action, reward, done, truncated, complementary_info)
        after = None if next_state is None else make_observation("next_state", next_state, as_bytes)
        store.add(step, after)

    def sample(self, batch_size: int) -> Batch:
        """Draws transitions, with replacement.

        Args:
            batch_size: How many. As in LeRobot, it is cut to the size of the buffer.

        Returns:
            A dict of "state", "action", "reward", "next_state", "done", "truncated" and
            "complementary_info", which is None if there is none. All tensors are float32.

        Raises:
            RuntimeError: The buffer is empty.
        """
        batch_size, table = whole_number("batch_size", batch_size, 0), self.table
        if table is None or len(table) == 0:
            raise RuntimeError("Cannot sample from an empty buffer. Add transitions first.")
        self._store.signature()  # another process may have fixed it
        drawn = table.sample(min(batch_size, len(self))) if batch_size else table.get([])
        return self._as_batch(drawn.data)

    def get_iterator(
        self, batch_size: int, async_prefetch: bool = True, queue_size: int = 2
    ) -> Iterator[Batch]:
        """Yields batches without end, as `sample` gives them.

        Args:
            batch_size: As for `sample`.
            async_prefetch: Whether a thread draws ahead, and uploads to a CUDA device.
            queue_size: How many batches that thread keeps ready.
        """
        async_prefetch = flag("async_prefetch", async_prefetch)
        queue_size = whole_number("queue_size", queue_size, 0)
        while True:
            yield self.sample(batch_size)
            if async_prefetch and 0 < batch_size <= len(self):  # no more batches are cut short
                ahead = ReplayDataset(
                    self.table, batch_size, device=self.device, prefetch=queue_size
                )
                yield from (self._as_batch(drawn.data) for drawn in ahead)

    def _as_batch(self, data: Nest) -> Batch:
        data = to_tensors(data, self.device)
        states = (data["observation"], data["next_observation"])
        places = [(state, key) for key in states[0] if is_image(key) for state in states]
        images = self._augmented_floats([state[key] for state, key in places]) if places else []
        for (state, key), image in zip(places, images, strict=True):
            state[key] = image
        return {
            "state": states[0],
            "action": data["action"],
            "reward": data["reward"],
            "next_state": states[1],
            "done": 1 - data["bootstrap_discount"],
            "truncated": data["extras"]["truncated"].float(),
            INFO: data["extras"].get(INFO),
        }

    def _augmented_floats(self, images: list[torch.Tensor]) -> list[torch.Tensor]:
        augment = self.image_augmentation_function
        if not self.use_drq:
            return [to_floats(part) for part in images]
        if augment is None or augment is random_shift:  # it only moves pixels, so bytes will do
            return [to_floats(random_shift(part)) for part in images]
        augmented = augment(to_floats(torch.cat(images)))
        return list(torch.unflatten(augmented, 0, (len(images), len(images[0]))))

    @classmethod
    def from_lerobot_dataset(
        cls,
        lerobot_dataset: Any,
        device: Device = "cuda:0",
        state_keys: Collection[str] | None = None,
        capacity: int | None = None,
        image_augmentation_function: Augmentation | None = None,
        use_drq: bool = True,
        storage_device: Device = "cpu",
        optimize_memory: bool = False,
        *,
        images: str | Jpeg | None = "uint8",
        table: TableHandle | str | None = None,
    ) -> ReplayBuffer:
        """Makes a buffer with a transition for each frame of a `LeRobotDataset`.

        As in LeRobot, an episode's last frame is its own next state, and none is truncated. Without
        "next.done" in the data set, each episode's last frame is done. Images that it gives as
        bytes become floats from 0 to 1.

        Args:
            lerobot_dataset: It is read a frame at a time.
            state_keys: The features that make a state.
            capacity: The default is the data set's length, or the size of `table`.
            table: As for the class. It must be empty.
            device, image_augmentation_function, use_drq: As for the class.
            storage_device, optimize_memory, images: Likewise.

        Raises:
            ValueError: The data set lacks a feature or does not fit, or `table` is not empty.
        """
        if state_keys is None or isinstance(state_keys, str):
            raise ValueError("state_keys must list the features of the data set that make a state")
        frames = len(lerobot_dataset)
        if capacity is None:
            capacity = frames if table is None else as_handle(table).table.max_size
        if capacity < frames:
            raise ValueError(f"capacity is {capacity:,}, and the data set has {frames:,} frames")
        options = (image_augmentation_function, use_drq, storage_device, optimize_memory)
        buffer = cls(capacity, device, state_keys, *options, images=images, table=table)
        if len(buffer):
            raise ValueError(
                f"the table has {len(buffer):,} transitions already, which may be these; to go on "
                "with them, use ReplayBuffer(table=...), or else reset the table first"
            )
        for transition in transitions_of(lerobot_dataset, state_keys):
            buffer.add(**transition)
        return buffer

    def to_lerobot_dataset(
        self, repo_id: str, fps: int = 1, root: Any = None, task_name: str = "from_replay_buffer"
    ) -> Any:
        """Writes the transitions to a new `LeRobotDataset`, and returns it.

        An episode ends at each transition that is done or truncated. With `table`, one also ends
        wherever a writer's steps do not follow each other, so that no two writers' are joined.

        Args:
            repo_id, fps, root: As for `LeRobotDataset.create`.
            task_name: The task of every frame.

        Raises:
            ValueError: The buffer is empty.
        """
        if len(self) == 0:
            raise ValueError("The replay buffer is empty. Cannot convert to a dataset.")
        return write_dataset(self._store.steps(), task_name, repo_id=repo_id, fps=fps, root=root)
