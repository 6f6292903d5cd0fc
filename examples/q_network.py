"""A small ReLU network and its optimizer, in NumPy, for cartpole_dqn.py.

A network is the flat list [weights, biases, weights, biases, ...], and is never changed in place.
"""

import itertools

import numpy as np


def new_network(sizes, rng):
    network = []
    for inputs, outputs in itertools.pairwise(sizes):
        weights = rng.normal(0, np.sqrt(2 / inputs), (inputs, outputs))
        network += [weights.astype(np.float32), np.zeros(outputs, np.float32)]
    return network


def _layer_inputs(network, observations):
    inputs = [observations]
    for weights, biases in zip(network[:-2:2], network[1:-2:2], strict=True):
        inputs.append(np.maximum(inputs[-1] @ weights + biases, 0))
    return inputs


def q_values(network, observations):
    return _layer_inputs(network, observations)[-1] @ network[-2] + network[-1]


def gradients(network, observations, slopes):
    """Backpropagates `slopes`, the loss's derivatives by the Q-values."""
    found = []
    layers = zip(_layer_inputs(network, observations), network[::2], strict=True)
    for inputs, weights in reversed(list(layers)):
        found = [inputs.T @ slopes, slopes.sum(axis=0), *found]
        slopes = (slopes @ weights.T) * (inputs > 0)
    return found


class Adam:
    def __init__(self, network, learning_rate):
        self._learning_rate = learning_rate
        self._means = [np.zeros_like(array) for array in network]
        self._squares = [np.zeros_like(array) for array in network]
        self._steps = 0

    def step(self, network, gradients):
        """Returns the improved network."""
        self._steps += 1
        rate = self._learning_rate * (1 - 0.999**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        improved = []
        for array, gradient, mean, square in zip(
            network, gradients, self._means, self._squares, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            improved.append(array - rate * mean / (np.sqrt(square) + 1e-8))
        return improved
