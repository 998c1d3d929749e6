"""The key from which a random op's kernel computes its numbers."""

import os
from itertools import count

import numpy as np
from xxhash import xxh3_64_digest


class Keys:
    """A seed fixes the sequence of keys. Without one, not even forked workers share a sequence."""

    def __init__(self, seed: float | None) -> None:
        self._seed, self._draws = seed, count()

    def __call__(self) -> tuple[np.ndarray]:
        if self._seed is None:
            bits = os.urandom(8)
        else:
            bits = xxh3_64_digest(f"{self._seed!r} {next(self._draws)}".encode())
        return (np.array(int.from_bytes(bits), np.uint64),)
