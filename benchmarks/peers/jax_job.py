"""The job as one hand-tuned, fully jitted JAX round. Arguments: CLIENTS ROUNDS map|vmap

`map` trains the clients ten at a time, and `vmap` all clients of a size at once.
The tuning: one noise draw for the sum, flat weights, hashed dropout masks, a hand-written backward
pass, a short last batch in place of padding, no shuffle for clients of one batch, and fast math.
"""

import math
import sys
import time
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.peers import workload as job
from benchmarks.peers.workload import BATCH, CLIP, DROPOUT, EPOCHS

SHAPES = [shape for a, b in pairwise(job.LAYERS) for shape in ((a, b), (b,))]
ENDS = np.cumsum([np.prod(shape) for shape in SHAPES])
CUT, SCALE = np.uint32(DROPOUT * 2**32), 1 / (1 - DROPOUT)
CLIENTS_AT_A_TIME = 10


def bits(seed, shape):
    x = jnp.arange(np.prod(shape), dtype=jnp.uint32).reshape(shape) + seed
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def activate(z, seed):
    return jnp.where((z > 0) & (bits(seed, z.shape) >= CUT), z * SCALE, 0)


def gradient(p, x, y, row_weights, seeds):
    w1, b1, w2, b2, w3, b3 = map(jnp.reshape, jnp.split(p, ENDS[:-1]), SHAPES)
    h1 = activate(x @ w1 + b1, seeds[0])
    h2 = activate(h1 @ w2 + b2, seeds[1])
    dz = (jax.nn.sigmoid(h2 @ w3[:, 0] + b3) - y) * row_weights
    d2 = jnp.where(h2 > 0, dz[:, None] * w3[:, 0] * SCALE, 0)
    d1 = jnp.where(h1 > 0, d2 @ w2.T * SCALE, 0)
    parts = x.T @ d1, d1.sum(0), h1.T @ d2, d2.sum(0), dz @ h2, dz.sum()
    return jnp.concatenate([part.ravel() for part in parts])


def adam_step(gradient, state, batch):
    (p, m, v), (x, y, mask, seeds, (rate, eps)) = state, batch
    g = gradient(p, x, y, mask / mask.sum(), seeds)
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return (p - rate * m / (jnp.sqrt(v) + eps), m, v), None


def train(gradient, start, x, y, mask, seed):
    """One client's clipped update, weighted by its rows. `mask` is 0 for padding."""
    (full, tail), steps = divmod(len(y), BATCH), math.ceil(len(y) / BATCH)
    t = np.arange(1, EPOCHS * steps + 1).reshape(EPOCHS, steps)
    root = np.sqrt(1 - 0.999**t)
    schedule = np.stack([job.CLIENT_LR * root / (1 - 0.9**t), 1e-8 * root], -1).astype(np.float32)

    step = partial(adam_step, gradient)

    def epoch(state, draws):
        ranks, seeds, rates = draws
        rows = x, y, mask
        if steps > 1:
            order = jnp.argsort(jnp.where(mask > 0, ranks >> 1, np.uint32(2**31)))
            rows = [a[order] for a in rows]
        if full:
            batches = [a[: full * BATCH].reshape(full, BATCH, *a.shape[1:]) for a in rows]
            state, _ = jax.lax.scan(step, state, (*batches, seeds[:full], rates[:full]))
        if tail:
            state, _ = step(state, (*(a[-tail:] for a in rows), seeds[-1], rates[-1]))
        return state, None

    draws = bits(seed[0], (EPOCHS, len(y))), bits(seed[1], (EPOCHS, steps, 2)), schedule
    (p, _, _), _ = jax.lax.scan(epoch, (start, jnp.zeros_like(start), jnp.zeros_like(start)), draws)
    return (p - start) * (mask.sum() * jnp.minimum(1, CLIP / (jnp.linalg.norm(p - start) + 1e-12)))


def size_groups(clients):
    """Clients of about one size, padded and stacked: features, labels and mask."""
    buckets = {}
    for x, y in job.client_rows(clients):
        buckets.setdefault(math.ceil(2 * len(y) / BATCH), []).append((x, y, np.ones_like(y)))
    return [list(map(stacked, zip(*members, strict=True))) for members in buckets.values()]


def stacked(arrays):
    rows = max(map(len, arrays))
    padded = [np.pad(a, [(0, rows - len(a))] + [(0, 0)] * (a.ndim - 1)) for a in arrays]
    return jnp.asarray(np.stack(padded))


def main(clients, rounds, mode, gradient=gradient, size=ENDS[-1]):
    groups, server = size_groups(clients), optax.adam(job.SERVER_LR)
    sizes = np.array([len(y) for _, y in job.client_rows(clients)], float)

    @jax.jit
    def one_round(p, state, key):
        noise_key, seeds_key = jax.random.split(key)
        deviation = job.SIGMA * CLIP * float(np.linalg.norm(sizes))
        total = deviation * jax.random.normal(noise_key, p.shape)
        bounds = np.cumsum([len(group[0]) for group in groups])[:-1]
        all_seeds = jnp.split(jax.random.bits(seeds_key, (clients, 2)), bounds)
        for group, seeds in zip(groups, all_seeds, strict=True):
            chunk = CLIENTS_AT_A_TIME if len(seeds) >= CLIENTS_AT_A_TIME else None
            chunk = len(seeds) if mode == "vmap" else chunk
            total += jax.lax.map(
                lambda a: train(gradient, p, *a), (*group, seeds), batch_size=chunk
            ).sum(0)
        update, state = server.update(-total / sizes.sum(), state)
        return p + update, state

    p = 0.1 * jax.random.normal(jax.random.key(0), (size,))
    state, round_ends = server.init(p), []
    for key in list(jax.random.split(jax.random.key(1), rounds + 1)):
        p, state = jax.block_until_ready(one_round(p, state, key))
        round_ends.append(time.perf_counter())
    # Every client is in the one sum, so one that fails leaves weights that are not finite.
    job.report_job(round_ends, np.asarray(p), missed=0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
