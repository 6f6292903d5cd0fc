"""Rollouts and updates under `jax.jit`.

A rollout from `lax.scan` has the shape `[time, envs, ...]`, which a vector stream's `extend` takes.
Record each step's true successor, from before any reset. Episodes go on from one rollout to the
next.

- Take the keys from the batch, and not from a jitted function. JAX narrows them to 32 bits, and
  such keys are refused.
- Inside `jit`, `importance_weights` computes in JAX's precision, and does not check a traced
  `beta`.
- Steps may be dataclasses, such as Flax's and chex's.
- For `Windows` or `Episodes`, pass the rollout's flags as `stream.extend(steps, ends=done)`.
"""

import jax
import jax.numpy as jnp

from shmreplay import Server, Spec, Table, Transitions, selectors

ENVS = 16
table = Table(
    "rollouts",
    sampler=selectors.Prioritized(0.6),
    max_size=100_000,
    signature={"observation": Spec((2,), "float32"), "action": Spec((2,), "float32")},
    items=Transitions(n_step=3),
)
server = Server([table])
replay = server.attach("rollouts")


def walk(position, action):
    successor = position + action
    terminated = jnp.abs(successor).max(axis=-1) > 1
    truncated = jnp.zeros_like(terminated)
    row = (position, action, -jnp.ones(ENVS), successor, terminated, truncated)
    return jnp.where(terminated[:, None], 0, successor), row


@jax.jit
def roll_out(position, seed):
    actions = jax.random.uniform(jax.random.key(seed), (32, ENVS, 2), minval=-0.5, maxval=0.5)
    return jax.lax.scan(walk, position, actions)


@jax.jit
def update(weights, batch, beta):
    def value(weights, observation):
        return weights[0] + observation**2 @ weights[1:]

    def loss(weights):
        data = batch.data
        later = jax.lax.stop_gradient(value(weights, data["next_observation"]))
        target = data["reward"] + data["bootstrap_discount"] * later
        errors = target - value(weights, data["observation"])
        return jnp.mean(batch.info.importance_weights(beta) * errors**2), errors

    gradient, errors = jax.grad(loss, has_aux=True)(weights)
    return weights - 0.1 * gradient, jnp.abs(errors) + 1e-6


position, weights = jnp.zeros((ENVS, 2)), jnp.zeros(3)
with replay.stream(ENVS, autoreset="disabled") as stream:
    for iteration in range(10):
        position, rollout = roll_out(position, iteration)
        stream.extend(*jax.device_get(rollout))
        batch = replay.sample(256)
        weights, priorities = update(weights, batch, 0.4 + 0.06 * iteration)
        replay.update_priorities(batch.info.key, priorities)
