"""Frames that compress as a game's do: little alone, and much with earlier frames at hand."""

import functools

import numpy as np

SHAPE = (40, 40)


@functools.cache
def _background(scene, shape):
    return np.random.default_rng(scene).integers(0, 256, shape, np.uint8)


def frame(number, frames_in_a_scene=1000, shape=SHAPE):
    """Noise that stays for a scene, with a spot that moves and the number in a corner."""
    pixels = _background(number // frames_in_a_scene, shape).copy()
    pixels[1 + number % (shape[0] - 1), number * 7 % shape[1]] = 255
    pixels.reshape(-1)[:8] = np.array([number], np.int64).view(np.uint8)
    return pixels


def frames(numbers, **options):
    numbers = np.asarray(numbers)
    stacked = np.stack([frame(int(number), **options) for number in numbers.flat])
    return stacked.reshape(*numbers.shape, *stacked.shape[1:])
