"""Plans for kernels that are written for C-contiguous arrays alone.

An input with other strides is first copied to a workspace by a sweep, which transposes faster than
any of these kernels could read across lines.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import wraps
from typing import Any

import numpy as np

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.shares import shared_block
from kernelwise.backends.cpu.sweep.plan import sweep_launch
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import always_equal
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.catalogue import OPS
from kernelwise.ops.internal import Lines

MOST_COLUMNS = 1024  # so that a unit's row is still in L1 when the next one needs it
_LEAST_COLUMNS = 64  # so that threads share few cache lines


def word_of(dtype: np.dtype) -> np.dtype:
    """The dtype in which elements are moved, so that all of one size share their code."""
    return dtypes.UNSIGNED[dtype.itemsize]


def _seconds(problem: Problem) -> float:
    """These ops count their arithmetic in steps of about one cycle."""
    return speeds.roofline(*OPS[problem.op].work(problem.at_example))


def _fits(problem: Problem) -> object:
    return problem.output.contiguous or Unsupported("the output is not C-contiguous")


class DensePlan:
    """Collects the launches and workspaces of one plan."""

    def __init__(self, problem: Problem, threads: int) -> None:
        self.problem, self.threads = problem, threads
        self.launches: list[Launch] = []
        self.workspaces: list[int] = []

    def _workspace(self, size: int) -> int:
        self.workspaces.append(size)
        return len(self.problem.inputs) + len(self.problem.outputs) + len(self.workspaces) - 1

    def column_block(self, lines: Lines) -> int:
        """How many of the innermost columns a unit takes down the axis."""
        return shared_block(lines.inner, lines.outer, self.threads, _LEAST_COLUMNS, MOST_COLUMNS)

    def copy(self, source: int, target: int) -> None:
        """Copy the input in one slot to another, in C order."""
        x = self.problem.inputs[source]
        strides = x.strides, Operand(x.dtype, x.shape).strides
        sweep = Sweep(Expr.input(0, word_of(x.dtype)), x.shape, strides)
        self.launches.append(sweep_launch(sweep, [(source, 0), (target, 0)], self.threads))

    def _slots(self, first: int) -> Iterator[int]:
        inputs = self.problem.inputs
        for slot, x in enumerate(inputs[first:], start=first):
            if x.contiguous:
                yield slot
            else:
                self.copy(slot, copied := self._workspace(x.nbytes))
                yield copied
        yield from range(len(inputs), len(inputs) + len(self.problem.outputs))

    def launch(
        self,
        kernel: Callable[..., None],
        style: Hashable,
        sizes: tuple[Any, ...],
        units: int,
        scratch: int = 0,
        first_input: int = 0,
    ) -> None:
        """The kernel's arrays are the inputs from `first_input` on, the outputs and the scratch."""
        places = [(slot, 0) for slot in self._slots(first_input)]
        if scratch and always_equal(units, 1):  # a thread would keep its scratch after the call
            places.append((self._workspace(scratch), 0))
            scratch = 0
        seconds = _seconds(self.problem) - speeds.CALL
        self.launches.append(
            make_launch(kernel, style, sizes, places, units, seconds, self.threads, scratch)
        )


def dense_kernel(op: str) -> Callable[[Callable[[Problem, DensePlan], None]], object]:
    """Declare a kernel by a function that adds its launches. An empty result needs none."""

    def declare(add_launches: Callable[[Problem, DensePlan], None]) -> object:
        @cpu_kernel((op,), supports=_fits, cost=_seconds)
        @wraps(add_launches)
        def plan(problem: Problem, threads: int) -> Plan:
            dense = DensePlan(problem, threads)
            if problem.output.size:
                add_launches(problem, dense)
            return Plan(tuple(dense.launches), tuple(dense.workspaces))

        return plan

    return declare
