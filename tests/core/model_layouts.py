"""How the model's values are stored in a real table, and checked when they are read."""

import numpy as np
from pixel_scenes import SHAPE, frames
from support import NUMBER

from shmreplay import Spec

# Values are distinct, and lie a little above one of the multiples of this from -3 to 6.
VERSION_STEP = 1_000_000
FRAMES_IN_A_SCENE = 150


def value_of(number):
    """Of the item that is written after that many others."""
    return VERSION_STEP * (7 * number % 10 - 3) + number


class Numbers:
    """An item is its value, which may be the table's version too."""

    def __init__(self, versioned=False):
        self.options = {"signature": NUMBER, "version": "" if versioned else None}

    def encode(self, values):
        return values

    def fill(self, row, value):
        row[...] = value

    def decode(self, data):
        return data

    def update(self, handle, keys, live_values):
        """Changes what can change of these items, of which those with a value are live."""


class Records:
    """Beside its value, which is its version, an item has compressed pixels and mutable notes."""

    def __init__(self):
        self.options = {
            "signature": {
                "value": NUMBER,
                "pixels": Spec(SHAPE, "uint8"),
                "notes": Spec((2,), "int64"),
            },
            "version": "value",
            "compress": True,
            "mutable": "notes",
        }
        self._notes = {}  # by value, where they have been updated
        self._updates = 0

    def encode(self, values):
        values = np.asarray(values)
        notes = [self._notes.get(value, [value, 0]) for value in values.ravel().tolist()]
        pixels = frames(values % VERSION_STEP, frames_in_a_scene=FRAMES_IN_A_SCENE)
        return {"value": values, "pixels": pixels, "notes": np.reshape(notes, (*values.shape, 2))}

    def fill(self, row, value):
        row.update(self.encode(value))

    def decode(self, data):
        if data["value"].size:
            for leaf, expected in self.encode(data["value"]).items():
                assert np.array_equal(data[leaf], expected), leaf
        return data["value"]

    def update(self, handle, keys, live_values):
        self._updates += 1
        notes = [[self._updates, place] for place in range(len(keys))]
        pairs = zip(live_values, notes, strict=True)
        changed = [(value, note) for value, note in pairs if value is not None]
        assert not keys or handle.update(keys, {"notes": notes}) == len(changed)
        self._notes.update(changed)
