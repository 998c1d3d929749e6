"""Python's builtins and `math`."""

import builtins
import math
from typing import Any

import numpy as np

from kernelwise.frontends.numpy.loops.definitions.common import (
    defines,
    larger,
    natural_log,
    nearest_int,
    smaller,
    unsupported,
)


@defines(builtins.sum)
def _sum(items: Any, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def _extreme(pick: Any, values: Any) -> Any:
    items = values if len(values) > 1 else values[0]
    if not isinstance(items, np.ndarray | list | tuple):
        return unsupported("it takes the extreme of an iterator")
    if len(items) == 0:
        raise ValueError("the iterable argument is empty")
    best = items[0]
    for value in items[1:]:
        best = pick(best, value)
    return best


@defines(builtins.min)
def _min(*values: Any) -> Any:
    return _extreme(smaller, values)


@defines(builtins.max)
def _max(*values: Any) -> Any:
    return _extreme(larger, values)


@defines(builtins.any)
def _any(items: Any) -> Any:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


@defines(builtins.all)
def _all(items: Any) -> Any:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


@defines(builtins.round)
def _round(number: Any) -> Any:
    return nearest_int(number)


@defines(builtins.divmod)
def _divmod(a: Any, b: Any) -> Any:
    return a // b, a % b


@defines(builtins.pow)
def _pow(a: Any, b: Any) -> Any:
    return a**b


@defines(math.log)
def _log(x: Any, base: Any = None) -> Any:
    return natural_log(x) if base is None else natural_log(x) / natural_log(base)


@defines(math.prod)
def _product(items: Any) -> Any:
    total = 1
    for item in items:
        total = total * item
    return total


@defines(math.gcd)
def _gcd(a: Any, b: Any) -> Any:
    return int(np.gcd(a, b))
