"""The order in which a client sees its rows. Both trainers take their batches from here."""

from fedcvr_ray.arrays import Integers
from fedcvr_ray.compiled import jit
from fedcvr_ray.splitmix import mix
from fedcvr_ray.streams import derive_key
from fedcvr_ray.training.noise import Moment


def seed_key(seed: int, purpose: str) -> int:
    """A key for `mix`. It is public: nothing that a guarantee rests on may come from it."""
    return int.from_bytes(derive_key(seed, purpose)[:8], "little", signed=True)


@jit(_nrt=False)
def shuffled_batch(
    order: Integers, size: int, batch_size: int, steps: int, key: int, moment: Moment
) -> tuple[int, int]:
    """The start and length of this step's batch in `order`, which is kept between steps.

    A client takes `steps` steps a round, and its epochs run on across rounds.
    """
    if size <= batch_size:  # the order within a batch does not matter
        for position in range(size):
            order[position] = position
        return 0, size
    taken = (moment.round_number - 1) * steps + moment.step
    epoch, batch = divmod(taken, (size + batch_size - 1) // batch_size)
    if batch == 0 or moment.step == 0:
        epoch_key = mix(mix(key, moment.client), epoch)
        for position in range(size):  # Fisher-Yates, inside out
            other = (mix(epoch_key, position) & 0xFFFFFFFF) * (position + 1) >> 32
            order[position] = order[other]
            order[other] = position
    return batch * batch_size, min(batch_size, size - batch * batch_size)
