"""The round of jax_job.py for two other networks. Arguments: NETWORK CLIENTS ROUNDS map|vmap

`wide-and-deep` is examples/own_model.py, and `residual` is residual.py. The backward pass is JAX's
own, and the rest of the tuning is that of jax_job.py.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.peers import jax_job
from benchmarks.peers.workload import LAYERS


def dropout(x, rate, seed):
    return jnp.where(jax_job.bits(seed, x.shape) >= np.uint32(rate * 2**32), x / (1 - rate), 0)


def linear(take, x, outputs):
    return x @ take(x.shape[1], outputs) + take(outputs)


def layer_norm(take, x):
    centred = x - x.mean(1, keepdims=True)
    scale = jax.lax.rsqrt((centred * centred).mean(1, keepdims=True) + 1e-5)
    return centred * scale * take(x.shape[1]) + take(x.shape[1])


def wide_and_deep(take, x, seeds):
    deep = dropout(jax.nn.relu(layer_norm(take, linear(take, x, 32))), 0.2, seeds[0])
    return linear(take, x, 1) + linear(take, deep, 1)


def residual(take, x, seeds):
    x = linear(take, x, 64)
    for seed in seeds:
        inner = jax.nn.gelu(linear(take, layer_norm(take, x), 64), approximate=False)
        x += linear(take, dropout(inner, 0.1, seed), 64)
    return linear(take, layer_norm(take, x), 1)


def main(network, *arguments):
    """A network gets each of its parameters, in turn, by calling `take` with the shape."""
    shapes = []
    network(
        lambda *shape: shapes.append(shape) or jnp.zeros(shape), jnp.zeros((1, LAYERS[0])), [0, 0]
    )
    ends = np.cumsum([np.prod(shape) for shape in shapes])

    def gradient(p, x, y, row_weights, seeds):
        def loss(p):
            parts = iter(jnp.split(p, ends[:-1]))
            logits = network(lambda *shape: next(parts).reshape(shape), x, seeds)[:, 0]
            return (jax.nn.softplus(logits) - y * logits) @ row_weights

        return jax.grad(loss)(p)

    jax_job.main(*arguments, gradient, ends[-1])


if __name__ == "__main__":
    chosen = {"wide-and-deep": wide_and_deep, "residual": residual}[sys.argv[1]]
    main(chosen, int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
