"""What an audit plants in place of data, and how it reads the protected messages.

Each canary has a coordinate of its own in whatever is observed, so none blurs another.
"""

from functools import cached_property

import numpy as np

from fedcvr_ray.arrays import ClientRows, Doubles, Floats, Integers
from fedcvr_ray.streams import stream

CANARIES = 3000
STEADY, FLIPPING = slice(0, CANARIES // 2), slice(CANARIES // 2, CANARIES)
NORM_IN_CLIPS = 100


class Canaries:
    """Clients that hold `each` canaries apiece, in a model of `width` inputs.

    A canary is present by a fair coin; an absent one contributes zero. `STEADY` canaries always
    push the same way, and `FLIPPING` ones turn round every other round.
    """

    def __init__(self, seed: int, clip: float, each: int, width: int) -> None:
        self.each, self.width, self.norm, self.round = each, width, NORM_IN_CLIPS * clip, 1
        self.present = stream(seed, "canaries").random(CANARIES) < 0.5
        self.signs = np.ones((2, CANARIES), np.float32)
        self.signs[1, FLIPPING] = -1
        self.pushes = self.signs * self.present
        self._seen, self._signs_seen, self._sum, self._signed_sum = np.zeros((4, CANARIES))

    def next_round(self) -> None:
        self.round += 1

    def updates(self, clients: Integers) -> Floats:
        """Each client's one canary as its update, before any clipping."""
        updates = np.zeros((len(clients), self.width + 1), np.float32)
        pushes = self.pushes[self.round % 2, clients]
        updates[np.arange(len(clients)), clients % self.width] = self.norm * pushes
        return updates

    def rows(self, clients: Integers) -> ClientRows:
        """At zero weights a row's gradient is half its features, or nothing at a label of ½."""
        labels, sizes = (1 + self.pushes[self.round % 2]) / 2, np.full(len(clients), self.each)
        return ClientRows(self._features, labels, np.arange(CANARIES), clients * self.each, sizes)

    @cached_property
    def _features(self) -> Floats:
        # Under a small clip they stay large, or the bias would take most of the clipped norm.
        own = np.eye(self.width, dtype=np.float32) * np.float32(2 * max(self.norm, NORM_IN_CLIPS))
        return np.tile(own, (CANARIES // self.width, 1))

    def observe(self, canaries: Integers, values: Floats | Doubles) -> None:
        signs = self.signs[self.round % 2, canaries]
        self._seen[canaries] += 1
        self._signs_seen[canaries] += signs
        self._sum[canaries] += values
        self._signed_sum[canaries] += signs * values

    def scores(self) -> Doubles:
        """The sum over rounds for steady canaries, and the differences for flipping ones."""
        seen = np.maximum(self._seen, 1)
        # Centred signs cancel whatever is the same in every round, such as reused noise.
        differences = self._signed_sum - self._signs_seen / seen * self._sum
        return np.concatenate([self._sum[STEADY], differences[FLIPPING]]) / np.sqrt(seen)
