"""The key from which a random op's kernel computes its numbers."""

import os
from itertools import count

import numpy as np
from xxhash import xxh3_64_digest

_default_seed: int | None = None
_unseeded_nodes = count()


def set_default_seed(seed: int) -> None:
    """For the nodes without a seed that are loaded from now on. Each gets its own sequence."""
    global _default_seed, _unseeded_nodes
    _default_seed, _unseeded_nodes = seed, count()


class Keys:
    """A seed fixes the sequence of keys. Without one, not even forked workers share a sequence."""

    def __init__(self, seed: float | None) -> None:
        takes_default = seed is None and _default_seed is not None
        self._seed = (_default_seed, next(_unseeded_nodes)) if takes_default else seed
        self._draws = count()

    def __call__(self) -> tuple[np.ndarray]:
        if self._seed is None:
            bits = os.urandom(8)
        else:
            bits = xxh3_64_digest(f"{self._seed!r} {next(self._draws)}".encode())
        return (np.array(int.from_bytes(bits), np.uint64),)
