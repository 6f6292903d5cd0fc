import numpy as np


def step(number):
    return {"obs": np.full(2, number, "float32"), "reward": float(number)}


def info(client, table):
    return client.server_info()[table]


def drain(client, table):
    """The leaves of each item in a queue, as lists."""
    size = info(client, table).current_size
    samples = client.sample(table, size, emit_timesteps=False) if size else []
    return [[leaf.tolist() for leaf in sample.data] for sample in samples]


def write_numbers(writer, table, numbers):
    for number in numbers:
        writer.append(number)
        writer.create_item(table, 1.0, writer.history[-1])
