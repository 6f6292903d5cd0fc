"""Token rollouts.

For a language model trained on groups of completions. An item is one prompt's whole group, so
advantages can be taken within it. Tokens are stored at their own length, and padded or packed only
in the batch. Here a random generator stands in for the inference server.
"""

import multiprocessing

import numpy as np

from shmreplay import Ragged, Server, Spec, Table

GROUP = 4
completion = {"tokens": Spec((None,), "int32"), "log_probs": Spec((None,), "float32")}
signature = {
    "prompt": Spec((), str),
    "completions": [completion] * GROUP,
    "rewards": Spec((GROUP,), "float32"),
}


def generate(rollouts):
    random = np.random.default_rng()
    for number in range(30):
        completions = [
            {"tokens": random.integers(1, 50_000, length), "log_probs": -random.random(length)}
            for length in random.integers(1, 2000, GROUP)
        ]
        rollouts.insert(
            {
                "prompt": f"What is {number} squared?",
                "completions": completions,
                "rewards": random.random(GROUP),
            }
        )
    rollouts.finish()


if __name__ == "__main__":
    with Server([Table.queue("rollouts", 16, signature=signature)]) as server:
        rollouts = server.attach("rollouts")
        generator = multiprocessing.Process(target=generate, args=(rollouts,))
        generator.start()
        for _, data in rollouts.batches(8):
            advantages = (data["rewards"] - data["rewards"].mean(1, keepdims=True)).T.ravel()
            rows = [row for member in data["completions"] for row in member["tokens"]]
            tokens = Ragged(rows, completion["tokens"])
            padded, mask = tokens.padded(0)
            packed, cu_seqlens = tokens.packed()  # or end to end, with no padding
            print(padded.shape, packed.shape, advantages.repeat(np.diff(cu_seqlens)).shape)
        generator.join()
