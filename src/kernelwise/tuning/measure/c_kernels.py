"""Launches a user's C function on the thread pool. docs/kernels.md documents what it is given."""

from typing import Any

import numpy as np

from kernelwise import _kwnative
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.kernels.kernel import Kernel
from kernelwise.core.kernels.plan import Launch, Plan, choose_chunk
from kernelwise.core.kernels.problem import UNKNOWN, Problem
from kernelwise.core.system import c_functions

_PROTOTYPE = "void f(void **arrays, const int64_t *geometry, int64_t begin, int64_t end)"
_ASSUMED_SECONDS_PER_BYTE = 2e-10


def mismatch(kernel: Kernel) -> str | None:
    """Why the function could never be called as a C kernel."""
    if not kernel.address:
        return "it is a null pointer"
    if kernel.key.device != "cpu":
        return "a C kernel runs on the host; launch a GPU's from a Python function"
    if c_functions.argument_count(kernel.function) not in (None, 4):
        return f"a C kernel is `{_PROTOTYPE}`"
    return None


def _numbers(kernel: Kernel, problem: Problem) -> dict[str, Any]:
    return {**problem.options, **kernel.key.params}


def rejection(kernel: Kernel, problem: Problem) -> str | None:
    """Why it may not run this problem. C code crashes on arrays that it does not expect."""
    output = [] if problem.output is UNKNOWN else [problem.output]
    for array in (*problem.inputs, *output):
        if array.scalar is not None:
            return "a C kernel takes no Python scalars that vary from call to call"
        aligned = array.alignment >= array.dtype.alignment
        if not (array.contiguous and array.dtype.isnative and aligned):
            return "a C kernel takes only C-contiguous, aligned arrays in native byte order"
        if array.dtype.hasobject:
            return "a C kernel cannot take Python objects"
    elementwise = isinstance(problem.detail, Sweep)
    if elementwise and any(array.size != problem.output.size for array in problem.inputs):
        return "a C kernel of an elementwise op does not broadcast"
    mixed = any(array.dtype != problem.output.dtype for array in problem.inputs[-2:])
    if mixed and problem.detail is not None and "dtype" not in problem.options:
        return "a C kernel of a built-in op takes one dtype in and out"
    if len(problem.inputs) + len(_numbers(kernel, problem)) + 1 >= _kwnative.MAX_ARRAYS:
        return "it has too many arguments for a C kernel"
    if problem.detail is None:
        for name, value in _numbers(kernel, problem).items():
            if _scalar_array(value) is None:
                return f"a C kernel takes arrays and numbers, and `{name}` is {value!r}"
    return None


def _scalar_array(value: Any) -> np.ndarray | None:
    if isinstance(value, int | np.integer | np.bool_) and -(2**63) <= int(value) < 2**63:
        return np.array(value, np.int64)
    return np.array(value, np.float64) if isinstance(value, float | np.floating) else None


def plan(kernel: Kernel, problem: Problem, threads: int) -> Plan:
    assert kernel.address is not None
    if reason := rejection(kernel, problem):  # a user op's output was unknown when it was listed
        raise TypeError(reason)
    arrays = (*problem.inputs, problem.output)
    geometry = tuple(n for array in arrays for n in (array.ndim, *array.shape))
    numbers = map(_scalar_array, _numbers(kernel, problem).values())
    scalars = tuple(array for array in numbers if array is not None)
    grain = problem.output.shape[-1] if problem.output.ndim > 1 else 1
    units = problem.output.size // (grain or 1)
    seconds = sum(array.nbytes for array in arrays) * _ASSUMED_SECONDS_PER_BYTE
    chunk, brief = choose_chunk(units, seconds, threads)
    places = tuple((slot, 0) for slot in range(len(arrays) + len(scalars)))
    # A threaded launch always releases the GIL, as the function may be a callback that needs it.
    launch = Launch(
        kernel.address,
        places,
        geometry,
        units,
        chunk,
        threads,
        brief=brief and threads == 1,
        owner=kernel,
        grain=grain,
    )
    return Plan((launch,) if units else (), scalars)
