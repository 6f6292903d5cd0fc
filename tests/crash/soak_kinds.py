"""The kinds of item that the soak writes. Each is a function of its id, so any reader can check it.

`write(handle, ids, random)` takes consecutive ids and yields, after each call, how many more of
them, from the first on, are now the ids of acknowledged items.
"""

import contextlib
import functools
import io

import numpy as np
from PIL import Image

from shmreplay import At, Episodes, Jpeg, Spec, Transitions, Windows


class Fault(Exception):
    """A broken promise."""


def values(number, length):
    """No two places of any two ids hold the same value."""
    return np.asarray(number)[..., None] + (np.arange(length) << 48)


def require_equal(found, expected):
    if not np.array_equal(found, expected):
        raise Fault(f"a torn item: read {found}, where {expected} was written")


class Kind:
    items = None
    ring_size, queue_size = 48, 32
    most_ids = 12  # in one turn of a writer
    compress, mutable, version = False, (), None
    reads = None  # of the view through which all read it

    def may_expire(self, ids):
        """Which of these items have version 0. All others have 1, or none."""
        return np.zeros(len(ids), bool)

    def update(self, handle, keys, random):
        """Changes what is mutable."""


class Rows(Kind):
    def __init__(self, length):
        self.length = length
        self.signature = Spec((length,), "int64")

    def write(self, handle, ids, random):
        yield len(handle.extend(values(ids[:-2], self.length), random.random()))
        handle.insert(values(ids[-2], self.length))
        yield 1
        with contextlib.suppress(InterruptedError), handle.reserve() as row:
            row[:1] = ids[-1]
            raise InterruptedError  # abandons half a row, which nobody may ever see
        with handle.reserve(random.random()) as row:
            row[:] = values(ids[-1], self.length)
        yield 1

    def id_of(self, item):
        require_equal(item, values(item[0], self.length))
        return item[0]


class BulkRows(Rows):
    """An extend goes in pieces, each of which is copied outside the lock."""

    ring_size, queue_size = 600, 512
    most_ids = 400


class Blobs(Kind):
    signature = Spec((None,), "int64")

    @staticmethod
    def blob(number):
        return values(number, 1 + (number * 7919 % 59) ** 2)

    def write(self, handle, ids, random):
        yield len(handle.extend([self.blob(number) for number in ids[:-1]]))
        handle.insert(self.blob(ids[-1]), random.random())
        yield 1

    def id_of(self, item):
        require_equal(item, self.blob(item[0]))
        return item[0]


class LargeBlobs(Blobs):
    @staticmethod
    def blob(number):
        return values(number, 1 + (number * 7919 % 251) ** 2)


class WindowsOfBlobs(Kind):
    """A window's id is that of its first step."""

    items = Windows(3)
    signature = Blobs.signature

    def write(self, handle, ids, random):
        with handle.stream() as stream:
            yield len(stream.extend([Blobs.blob(number) for number in ids[:-2]]))
            for number in ids[-2:]:
                yield len(stream.append(Blobs.blob(number), random.random()))

    def id_of(self, item):
        require_equal(len(item), 3)
        for place, step in enumerate(item):
            require_equal(step, Blobs.blob(item[0][0] + place))
        return item[0][0]


class VectorWindows(Kind):
    """Three environments take their ids in turn. Each has its own chunks, of 8 rows."""

    items = Windows(3)
    signature = Spec((4,), "int64")
    ring_size = queue_size = 128
    most_ids = 90

    def write(self, handle, ids, random):
        steps = values(ids[: len(ids) // 3 * 3], 4).reshape(-1, 3, 4)
        together = random.randrange(len(steps)) + 1
        with handle.stream(3) as stream:
            yield len(stream.extend(steps[:together]))
            for step in steps[together:]:
                yield len(stream.append(step, random.random()))

    def id_of(self, item):
        require_equal(item, values(item[0, 0] + np.arange(0, 9, 3), 4))
        return item[0, 0]


class WindowsWithPast(Kind):
    """Each step holds its id, and that of its episode's first. Windows are read from -3 on."""

    items = Windows(2, before=3)
    signature = Spec((2, 4), "int64")
    reads = At("", range(-3, 2))
    ring_size = queue_size = 128
    most_ids = 40

    def write(self, handle, ids, random):
        steps = values(np.stack([ids, np.full_like(ids, ids[0])], axis=1), 4)
        together = random.randrange(len(steps)) + 1
        with handle.stream() as stream:
            yield len(stream.extend(steps[:together]))
            for step in steps[together:]:
                yield len(stream.append(step, random.random()))

    def id_of(self, item):
        number, first = item[3, :, 0]
        ids = np.maximum(number + np.arange(-3, 2), first)
        require_equal(item, values([[each, first] for each in ids], 4))
        return number


class WholeEpisodes(Kind):
    """Each step holds its id, and how many steps are left."""

    items = Episodes()
    signature = Spec((2,), "int64")

    def write(self, handle, ids, random):
        steps = np.stack([ids, ids[-1] - ids], axis=1)
        with handle.stream() as stream:
            stream.extend(steps[:-1])
            stream.append(steps[-1])
            yield len(stream.end_episode(random.random()))

    def id_of(self, item):
        places = np.arange(len(item))
        require_equal(item, np.stack([item[0, 0] + places, places[::-1]], axis=1))
        return item[0, 0]


class StackedTransitions(Kind):
    """Every reward is 1, so their sum is the number of steps to the next observation."""

    items = Transitions(n_step=2, discount=1.0, frame_stack=2, frame_padding="zero")

    def __init__(self):
        self.signature = {"observation": Spec((64,), "int64"), "action": Spec((), "int64")}

    def write(self, handle, ids, random):
        with handle.stream() as stream:
            stream.start(values(ids[0], 64))
            for number in ids[1:]:
                step = (number - 1, 1.0, values(number, 64), bool(number == ids[-1]), False)
                yield len(stream.step(*step, random.random()))

    def id_of(self, item):
        number, (older, newer) = item["action"], item["observation"]
        require_equal(newer, values(number, 64))
        require_equal(older, values(number - 1, 64) * older.any())
        later = number + int(item["reward"])
        require_equal(item["next_observation"], values([later - 1, later], 64))
        return number


class RecordedStacks(StackedTransitions):
    """The same items, from observations that come stacked and in bulk."""

    items = Transitions(2, 1.0, 2, frame_padding="zero", stack_axis=0)

    def __init__(self):
        self.signature = {"observation": Spec((2, 64), "int64"), "action": Spec((), "int64")}

    def write(self, handle, ids, random):
        stacks = values(np.stack([ids - 1, ids], axis=1), 64)
        stacks[0, 0] = 0
        ends = ids[1:] == ids[-1]
        rows = (stacks[:-1], ids[:-1], np.ones(len(ends)), stacks[1:], ends, ends)
        with handle.stream() as stream:
            yield len(stream.extend(*rows, random.random()))


class VectorTransitions(Kind):
    """Three environments take their ids in turn, and their rows lie side by side."""

    items = Transitions(n_step=2, discount=1.0)
    ring_size = queue_size = 128
    most_ids = 150

    def __init__(self):
        self.signature = {"observation": Spec((4,), "int64"), "action": Spec((), "int64")}

    def write(self, handle, ids, random):
        moments, no = ids[: len(ids) // 3 * 3].reshape(-1, 3), np.zeros(3, bool)
        with handle.stream(3, autoreset="next_step") as stream:
            stream.start(values(moments[0], 4))
            for later in moments[1:]:
                step = (later - 3, ~no, values(later, 4), no, no, random.random())
                masks = [None] if random.random() < 0.8 else [later == each for each in later]
                for where in masks:
                    yield len(stream.step(*step, where=where))

    def id_of(self, item):
        number = item["action"]
        require_equal(item["observation"], values(number, 4))
        require_equal(item["next_observation"], values(number + 3 * int(item["reward"]), 4))
        return number


class Hindsight(Kind):
    """Episodes span chunks. Each observation holds its id, and that of its episode's last."""

    items = Transitions(future="")
    ring_size = queue_size = 128
    most_ids = 80

    def __init__(self):
        self.signature = {"observation": Spec((2, 4), "int64"), "action": Spec((), "int64")}

    @staticmethod
    def observation(number, last):
        return values([number, last], 4)

    def write(self, handle, ids, random):
        with handle.stream() as stream:
            stream.start(self.observation(ids[0], ids[-1]))
            for number in ids[1:]:
                observation, is_last = self.observation(number, ids[-1]), bool(number == ids[-1])
                yield len(
                    stream.step(number - 1, 1.0, observation, is_last, False, random.random())
                )

    def id_of(self, item):
        number, last = item["action"], item["observation"][1, 0]
        require_equal(item["observation"], self.observation(number, last))
        require_equal(item["next_observation"], self.observation(number + 1, last))
        reached = number + item["future_offset"]
        if not number < reached <= last:
            raise Fault(
                f"item {number} has the future {reached}, in an episode that ends at {last}"
            )
        require_equal(item["future_observation"], self.observation(reached, last))
        return number


@functools.cache
def background(scene):
    return np.random.default_rng(scene).integers(0, 256, 1024, np.uint8)


class Records(Kind):
    """Has compressed pixels, a version, and two mutable leaves that must always be alike.

    Its pixels compress only by a dictionary of their scene, so dictionaries come and go.
    """

    compress, mutable, version = ["pixels"], ["first", "second"], "version"
    most_ids = 60
    steps = ()  # the time axis of an item

    def __init__(self):
        note, number = Spec((256,), "int64"), Spec((), "int64")
        self.signature = {"id": number, "version": number, "pixels": Spec((1024,), "uint8")}
        self.signature |= {"first": note, "second": note}

    @staticmethod
    def records(ids):
        pixels = np.stack([background(number // 300 % 5) for number in ids.tolist()])
        pixels[:, :8] = ids[:, None].view(np.uint8)
        notes = dict.fromkeys(["first", "second"], values(ids, 256))
        return {"id": ids, "version": np.sign(ids % 8), "pixels": pixels} | notes

    def may_expire(self, ids):
        return ids % 8 == 0

    def write(self, handle, ids, random):
        yield len(handle.extend(self.records(ids[:-1])))
        handle.insert({leaf: batch[0] for leaf, batch in self.records(ids[-1:]).items()})
        yield 1

    def update(self, handle, keys, random):
        notes = values(np.full((len(keys), *self.steps), random.getrandbits(40)), 256)
        handle.update(keys, dict.fromkeys(self.mutable, notes))

    def id_of(self, item):
        first_id = np.ravel(item["id"])[0]
        written = self.records(first_id + np.arange(np.size(item["id"])))
        for leaf in ("id", "version", "pixels"):
            require_equal(np.ravel(item[leaf]), np.ravel(written[leaf]))
        notes = values(item["first"][..., 0], 256)
        if not (np.array_equal(item["first"], notes) and np.array_equal(item["second"], notes)):
            raise Fault(f"a step of item {first_id} is half updated")
        return first_id


class WindowsOfRecords(Records):
    items = Windows(3)
    steps = (3,)

    def may_expire(self, ids):
        return (ids + 2) % 8 < 3

    def write(self, handle, ids, random):
        with handle.stream() as stream:
            yield len(stream.extend(self.records(ids[:-1])))
            yield len(stream.extend(self.records(ids[-1:]), random.random()))


class Cameras(Kind):
    """Windows of JPEG frames, some given as files. A frame's blocks show the bits of its id."""

    items = Windows(2)
    most_ids = 60

    def __init__(self):
        self.signature = {"id": Spec((), "int64"), "frame": Spec((64, 64), "uint8")}
        self.compress = {"frame": Jpeg()}

    @staticmethod
    def frames(ids):
        bits = np.unpackbits(ids.copy().view(np.uint8)).reshape(-1, 8, 8)
        return 128 * bits.repeat(8, 1).repeat(8, 2)  # flat blocks of these values lose nothing

    def write(self, handle, ids, random):
        file = io.BytesIO()
        Image.fromarray(self.frames(ids[-1:])[0]).save(file, "JPEG")
        with handle.stream() as stream:
            yield len(stream.extend({"id": ids[:-1], "frame": self.frames(ids[:-1])}))
            yield len(stream.append({"id": ids[-1], "frame": file.getvalue()}, random.random()))

    def id_of(self, item):
        require_equal(item["id"], item["id"][0] + np.arange(2))
        require_equal(item["frame"], self.frames(item["id"]))
        return item["id"][0]


KINDS = {
    "short": Rows(8),
    "long": Rows(4096),
    "blobs": Blobs(),
    "windows": WindowsOfBlobs(),
    "episodes": WholeEpisodes(),
    "transitions": StackedTransitions(),
    "recorded": RecordedStacks(),
    "vectors": VectorWindows(),
    "bulk": BulkRows(64),
    "records": Records(),
    "record-windows": WindowsOfRecords(),
    # A ring of either spans huge pages, which a reset or a load gives back.
    "large": Rows(16_384),
    "large-blobs": LargeBlobs(),
    "hindsight": Hindsight(),
    "scattered": BulkRows(8),  # whose ring evicts at random, so its spans need compacting
    "side-by-side": VectorTransitions(),
    "past": WindowsWithPast(),
    "cameras": Cameras(),
}


def ids_of(kind, data):
    """Checks each item of a batch."""
    if isinstance(data, dict):
        data = [dict(zip(data, item, strict=True)) for item in zip(*data.values(), strict=True)]
    return np.array([kind.id_of(item) for item in data], np.int64)
