"""What the soak's victims do, and the book in which they record it.

Each kind of item has three tables:
  ring   evicts; learners sample, borrow, update and delete, and it is saved, loaded and reset.
  kept   never evicts, and an item is deleted only after it was recorded as read. So every
         acknowledged item must turn up, with no allowance for kills.
  queue  is consumed. No item comes twice, and only a killed consumer may lose one.

No call has a timeout, so a lost wake-up or a lock that is not recovered shows as a hang.
"""

import mmap
import time

import numpy as np
from soak_kinds import Fault, ids_of

IDS_PER_SEAT = 1 << 24
LARGEST_BATCH = 4


def shared_zeros(shape, dtype):
    count = int(np.prod(shape))
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize), dtype).reshape(shape)


class Book:
    """One round's record, in memory that forked workers share. A seat has one worker at a time."""

    def __init__(self, round_number, seats):
        self._first_id = (round_number + 1) * seats * IDS_PER_SEAT
        self.calls, self.ids_used, self.failed = shared_zeros((3, seats), np.int64)
        self._acknowledged, self._reads = shared_zeros((2, seats * IDS_PER_SEAT), np.uint8)

    def new_ids(self, seat, count):
        first = int(self.ids_used[seat])
        if first + count > IDS_PER_SEAT:
            raise RuntimeError("a round has run out of ids")
        self.ids_used[seat] = first + count
        return self._first_id + seat * IDS_PER_SEAT + np.arange(first, first + count)

    def acknowledge(self, ids):
        self._acknowledged[ids - self._first_id] = 1

    def note_read(self, ids, *, only_once):
        for place in ids - self._first_id:
            if only_once and self._reads[place]:
                raise Fault(f"a queue delivered item {place + self._first_id} twice")
            self._reads[place] = 1

    def tally(self, seat):
        """How many items this seat had acknowledged, and how many of those nobody has read."""
        written = slice(seat * IDS_PER_SEAT, seat * IDS_PER_SEAT + int(self.ids_used[seat]))
        acknowledged = self._acknowledged[written]
        return int(acknowledged.sum()), int((acknowledged > self._reads[written]).sum())


class Worker:
    """Each public method is one turn of a role, and is repeated until the worker is killed."""

    def __init__(self, kind, handle, book, seat, random, path):
        self._kind, self._handle, self._book = kind, handle, book
        self._seat, self._random, self._path = seat, random, path

    def write(self):
        ids = self._book.new_ids(self._seat, self._random.randint(3, self._kind.most_ids))
        for count in self._kind.write(self._handle, ids, self._random):
            self._book.acknowledge(ids[:count])
            ids = ids[count:]

    def learn(self):
        borrowed = self._handle.borrow(2)
        batch = self._handle.sample(self._random.randint(1, 8))
        ids_of(self._kind, batch.data)
        self._handle.update_priorities(batch.info.key, batch.info.priority[::-1] % 1 + 0.01)
        self._handle.delete([borrowed[0].info.key])
        ids_of(self._kind, [sample.data for sample in borrowed])

    def archive(self):
        if len(keys := self._handle.keys()) == 0:
            time.sleep(0.001)
            return
        batch = self._handle.get(keys)
        self._book.note_read(ids_of(self._kind, batch.data), only_once=False)
        self._handle.delete(batch.info.key)

    def consume(self):
        batch = self._handle.sample(self._random.randint(1, LARGEST_BATCH))
        self._book.note_read(ids_of(self._kind, batch.data), only_once=True)

    def save_or_load(self):
        """Whatever became of earlier savers, the path must hold a checkpoint that loads."""
        choice = self._random.random()
        if choice < 0.1:
            self._handle.reset()
        elif choice < 0.6:
            self._handle.load(self._path)
        else:
            self._handle.save(self._path)


SEATS = [
    ("ring", Worker.write),
    ("ring", Worker.learn),
    ("ring", Worker.learn),
    ("ring", Worker.save_or_load),
    ("kept", Worker.write),
    ("kept", Worker.write),
    ("kept", Worker.archive),
    ("queue", Worker.write),
    ("queue", Worker.consume),
    ("queue", Worker.consume),
]
