"""Control flow as data: the steps that native/control_flow.c runs, on numbered registers.

A block is a tuple of steps, and a step is a tuple that starts with its kind. Register -1 is None.

- `(CALL, function, arrays, sizes, results)` calls the function, which gives a tuple. Each size
  is a register and a label. Its elements follow the arrays as ints, so that they can be symbols,
  and then comes one argument of bytes, which `size_arguments` reads.
- `(MOVE, sources, targets)` reads all the sources before it writes a target.
- `(BRANCH, label, condition, block if true, block if false)`.
- `(LOOP, label, trip count, condition, counter, block, collected, target)`. The condition is read
  before each trip. The target gets a list, with a tuple of the `collected` registers for each trip.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from kernelwise import _kwnative
from kernelwise.core.errors import DeviceError, ModelError

CALL, MOVE, BRANCH, LOOP = range(4)
NOTHING = -1
MAX_SIZES = 1024  # in an array whose values decide a shape; the native core has the same limit

Block = tuple[tuple[Any, ...], ...]


def _failure(label: str, cause: int, value: Any) -> Exception:
    """The causes are those of the enum in native/control_flow.c."""
    if not cause:
        return DeviceError(
            f"{label}: a value that decides a shape, a branch or a loop must be on the host"
        )
    if cause == 1:
        return ModelError(f"{label}: it needs one number, not an array of shape {value.shape}")
    return ModelError(
        f"{label}: a value that decides a shape may have {MAX_SIZES} elements at most, not "
        f"{value.size}"
    )


def _with_functions(block: Block, function: Callable[[Any], Callable[..., Any]]) -> Block:
    def bound(step: tuple[Any, ...]) -> tuple[Any, ...]:
        if step[0] == CALL:
            return CALL, function(step[1]), *step[2:]
        inner = {BRANCH: (3, 4), LOOP: (5,)}.get(step[0], ())
        return tuple(_with_functions(x, function) if n in inner else x for n, x in enumerate(step))

    return tuple(map(bound, block))


def runner(
    inputs: int,
    registers: int,
    block: Block,
    results: tuple[int, ...],
    function: Callable[[Any], Callable[..., Any]],
) -> _kwnative.ControlFlow:
    """The inputs fill the first registers. `function` gives the callable that a call names."""
    steps = _with_functions(block, function)
    return _kwnative.ControlFlow(inputs, registers, steps, results, _failure)


def size_arguments(arguments: Sequence[Any]) -> Iterator[tuple[int, tuple[int, ...], Any]]:
    """Each size's item size, shape and elements, from the arguments that follow a call's arrays.

    The elements are a list of ints, or bytes if they are many or are not whole.
    """
    *numbers, forms = arguments
    while forms:
        are_ints, itemsize, rank = np.frombuffer(forms, np.int64, 3).tolist()
        shape = tuple(np.frombuffer(forms, np.int64, 3 + rank)[3:].tolist())
        forms, count = forms[8 * (3 + rank) :], prod(shape)
        if are_ints:
            elements, numbers = numbers[:count], numbers[count:]
        else:
            elements, forms = forms[: count * itemsize], forms[count * itemsize :]
        yield itemsize, shape, elements
