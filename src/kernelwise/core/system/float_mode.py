"""Keeps a caller's floating-point mode out of whatever outlives the call.

A caller may flush subnormals or round another way for a while, and kernels follow that mode. But
traces, constants, packed weights and generated code serve later calls in other modes too.
"""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from kernelwise import _kwnative

P = ParamSpec("P")
R = TypeVar("R")


def in_standard_float_mode(function: Callable[P, R]) -> Callable[P, R]:
    """The function rounds to the nearest and keeps subnormals, whatever its caller does."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        before = _kwnative.swap_float_mode(_kwnative.STANDARD_FLOAT_MODE)
        try:
            return function(*args, **kwargs)
        finally:
            _kwnative.swap_float_mode(before)

    return call
