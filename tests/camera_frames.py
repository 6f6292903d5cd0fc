"""Frames that tell which they are even through JPEG, and Pillow as the judge of the codec."""

import io

import numpy as np
from PIL import Image

from shmreplay import Spec

SHAPE = (40, 56, 3)
FRAME = Spec(SHAPE, "uint8")


def frame(number, shape=SHAPE):
    """Waves of its own, with sensor noise. The channels, if any, come last."""
    random = np.random.default_rng(number)
    places = np.tensordot(random.uniform(0.05, 0.3, len(shape)), np.indices(shape), 1)
    return (128 + 90 * np.sin(places + number) + random.normal(0, 2, shape)).astype(np.uint8)


def frames(numbers, shape=SHAPE):
    return each(lambda number: frame(int(number), shape), np.asarray(numbers), 0)


def each(function, array, axes=3):
    """Applies a function to what lies in an array's last so many axes."""
    lead = array.shape[: array.ndim - axes]
    results = np.array([function(array[place]) for place in np.ndindex(lead)])
    return results.reshape(lead + results.shape[1:])


def file_of(pixels, quality=90, mode=None, **options):
    file = io.BytesIO()
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    picture.convert(mode).save(file, "JPEG", quality=quality, **options)
    return file.getvalue()


def pixels_of(file, mode=None):
    return np.asarray(Image.open(io.BytesIO(file)).convert(mode))


def lossy(pixels, quality=90, axes=3):
    """What frames are after they were encoded once."""
    return each(lambda one: pixels_of(file_of(one, quality)).reshape(one.shape), pixels, axes)


def camera_file(number, shape=SHAPE):
    """A file that a table would not make, so that encoding it again would show."""
    return file_of(frame(number, shape), 55, subsampling="4:2:2")


def camera_pixels(numbers, shape=SHAPE):
    return each(lambda number: pixels_of(camera_file(int(number), shape)), np.asarray(numbers), 0)
