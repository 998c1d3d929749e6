"""A routine is Python statements that were compiled to one native function, loops included.

native/routine.c runs it. Its parameters are the words of its `reads`, and its arrays are the run's
handle and then the services. A service takes that handle first. But for `CONFLICT`, it gives 0 if
it has raised an exception, and the routine must then return.

A value that is handed over takes these words:

- A number: a tag, and two words of bytes.
- An array: 1 if it is writeable and else 0, its address, its extents and its strides.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernelwise import _kwnative

ALLOCATE = 1  # (bytes, addresses in the blocks that are still needed, their count) -> an address
LAUNCH = 2  # (a kernel's number, its words, its units, its estimated nanoseconds)
PAUSE = 3  # () lets other threads and signal handlers run
CONFLICT = 4  # (rank, an array, another) -> whether they share an element at different indices
HAND_OVER = 5  # (a hand-over's number, the values' words)

NUMPY_SCALAR, PYTHON_NUMBER, UNBOUND = range(3)
"""The tags. An unbound value, which may stand for an array too, comes as `reads.MISSING`."""

Form: TypeAlias = tuple[np.dtype, int] | int
"""A dtype and a rank, which is -1 for a number. An int stands for that read's value."""


class HandOver(NamedTuple):
    forms: tuple[Form, ...]
    receiver: Callable[[list[Any]], object] | None  # None if the values are the routine's result


class Routine(NamedTuple):
    address: int
    reads: _kwnative.Reads
    apart: tuple[int, ...]  # pairs of reads, whose arrays must not overlap
    kernels: np.ndarray  # their addresses, with 0 for one that is not compiled yet
    hand_overs: tuple[HandOver, ...]
    compile: Callable[[int], object]  # fills in a kernel's address
