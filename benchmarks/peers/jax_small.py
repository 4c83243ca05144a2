"""A small private run as a bare JAX script. Arguments: ROWS INPUTS.

It trains a logistic regression for 100 full-batch rounds, with each row's gradient clipped, noise,
and Adam on the server. It sorts the test rows' scores after each round. It keeps no clients apart
and stores nothing, so it is a floor.
"""

import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

ROUNDS, CLIP, NOISE, REPEATS = 100, 2.0, 100.0, 30


def main() -> None:
    count, width = int(sys.argv[1]), int(sys.argv[2]) + 1
    random = np.random.default_rng(0)
    x = jnp.asarray(random.normal(size=(count, width)), jnp.float32)
    y = jnp.asarray(random.random(count) < 0.3, jnp.float32)
    held_out = jnp.asarray(random.normal(size=(width, count // 4)), jnp.float32)
    limits, adam = CLIP / jnp.linalg.norm(x, axis=1), optax.adam(0.05)

    def advance(before, key):
        weights, moments = before
        clipped = jnp.clip(jax.nn.sigmoid(x @ weights) - y, -limits, limits)
        gradient = (clipped @ x + NOISE * jax.random.normal(key, (width,))) / count
        change, moments = adam.update(gradient, moments)
        return (weights + change, moments), weights + change

    @jax.jit
    def scores(key):
        first = jnp.zeros(width)
        _, history = jax.lax.scan(advance, (first, adam.init(first)), jax.random.split(key, ROUNDS))
        return history @ held_out

    def seconds(seed):
        start = time.perf_counter()
        np.sort(np.asarray(scores(jax.random.key(seed))))
        return time.perf_counter() - start

    seconds(REPEATS)  # Compiles.
    print(json.dumps({"seconds": float(np.median([seconds(seed) for seed in range(REPEATS)]))}))


if __name__ == "__main__":
    main()
