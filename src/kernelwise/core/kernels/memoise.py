"""Caches for arrays made from constants, such as packed weights, and for analyses of a problem."""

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
    """Identifies a view of a constant. It holds the memory, so the address cannot be reused."""

    __slots__ = ("_array", "_place")

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self._place = array.ctypes.data, array.dtype, array.shape, array.strides

    def __hash__(self) -> int:
        return hash(self._place)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ConstantKey) and self._place == other._place


def cached_from_constants(
    constants: Sequence[np.ndarray], recipe: Hashable, make: Callable[[], np.ndarray]
) -> np.ndarray:
    """The result of `make`, shared by all callers for as long as any of them holds it.

    The constants must never change, and `recipe` must identify all else that the result depends on.
    """
    key = (recipe, *map(_ConstantKey, constants))
    made = _derived_arrays.get(key)
    if made is None:
        made = _derived_arrays[key] = make()
    return made


def once_per_problem(
    function: Callable[Concatenate[Problem, P], T],
) -> Callable[Concatenate[Problem, P], T]:
    """Memoise on the problem what `supports`, `cost` and the plan all need. Arguments must hash."""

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
