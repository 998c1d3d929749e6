"""What is worked out from a problem, or made from constants, is kept while it is in use."""

from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from kernelwise.core.kernels.problem import Problem

P = ParamSpec("P")
T = TypeVar("T")

_derived_arrays: WeakValueDictionary[Hashable, np.ndarray] = WeakValueDictionary()


class _ConstantKey:
    """Some of a constant's elements. It holds their memory, so the address stays theirs."""

    __slots__ = ("_array", "_place")

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self._place = array.ctypes.data, array.dtype, array.shape, array.strides

    def __hash__(self) -> int:
        return hash(self._place)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ConstantKey) and self._place == other._place


def derived(
    constants: Sequence[np.ndarray], recipe: Hashable, make: Callable[[], np.ndarray]
) -> np.ndarray:
    """What `make` gives. Nothing may ever change the constants, and `recipe` says all the rest."""
    key = (recipe, *map(_ConstantKey, constants))
    made = _derived_arrays.get(key)
    if made is None:
        made = _derived_arrays[key] = make()
    return made


def once_per_problem(
    function: Callable[Concatenate[Problem, P], T],
) -> Callable[Concatenate[Problem, P], T]:
    """For what a kernel's `supports`, `cost` and plan all need. Other arguments must hash."""

    @wraps(function)
    def memoised(problem: Problem, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if problem.derived is None:
            problem.derived = {}
        known: dict[Hashable, T] = problem.derived
        key = (function, *args, *kwargs.items()) if args or kwargs else function
        if key not in known:
            known[key] = function(problem, *args, **kwargs)
        return known[key]

    return memoised
