"""Keeps the process-wide state that a torch module can reach as the caller left it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def reseed(seed: int) -> None:
    """Seed every global generator, since a user's module may draw from any of them."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def generator_states() -> tuple[object, ...]:
    """They change whenever one of the global generators draws."""
    numpy_state: Any = np.random.get_state()
    words = torch.get_rng_state().numpy().tobytes(), numpy_state[1].tobytes()
    return words, numpy_state[2:], random.getstate()


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """One thread, so that sums have one order, with gradients on and the generators seeded."""
    threads = torch.get_num_threads()
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    torch.set_num_threads(1)
    reseed(seed)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
