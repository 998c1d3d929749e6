"""Keeps a caller's floating-point mode from affecting anything that outlives the call.

A caller may flush subnormals or change the rounding for a while, and kernels follow that mode. But
traces, constants, packed weights and generated code are reused by later calls in other modes.
"""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import numpy as np

from kernelwise import _kwnative

P = ParamSpec("P")
R = TypeVar("R")


def in_standard_float_mode(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function round to nearest and keep subnormals, whatever its caller's mode is."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        before = _kwnative.swap_float_mode(_kwnative.STANDARD_FLOAT_MODE)
        try:
            return function(*args, **kwargs)
        finally:
            _kwnative.swap_float_mode(before)

    return call


def flush_in_place(array: np.ndarray) -> None:
    """Turn an array's subnormals into zeros, at the speed of one multiplication."""
    before = _kwnative.swap_float_mode(_kwnative.STANDARD_FLOAT_MODE | _kwnative.FLUSH_SUBNORMALS)
    try:
        with np.errstate(all="ignore"):
            np.multiply(array, 1, out=array)
    finally:
        _kwnative.swap_float_mode(before)
