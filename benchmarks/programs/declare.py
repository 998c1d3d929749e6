"""What a benchmark program is, and the decorator that registers one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Inputs = Callable[[np.random.Generator], tuple]


class Program(NamedTuple):
    """A plain NumPy function, and a maker of fresh arguments, which it may change in place."""

    function: Callable
    inputs: Inputs


DECLARED: list[Program] = []


def program(inputs: Inputs) -> Callable[[Callable], Callable]:
    """Register the decorated function with its inputs, and leave it unchanged."""

    def register(function: Callable) -> Callable:
        DECLARED.append(Program(function, inputs))
        return function

    return register
