"""What every CUDA kernel's planning shares: buffers, loops, accesses and the launch itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import gcd, inf, prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cuda.addressing import Access, Loop
from kernelwise.codegen.language import gpu
from kernelwise.codegen.language.gpu import WIDEST_ACCESS, Late, LateDivisor, Source
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.arrays.sweep import Axis
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernels.plan import DeviceFunction, Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.definition import SHORT_AXIS

# Threads count past the last element by up to a block's worth, which must fit too.
_NARROW_BELOW = 2**31 - 2**20
_MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class KernelCall(DeviceFunction):
    """Its launch's `units` are blocks. The arrays in `by_value` may be numbers from the host."""

    source: Source
    by_value: frozenset[int]


class Matrices(NamedTuple):
    """A batch of them, in column-major order. The distances are in elements."""

    dtype: np.dtype
    transposed: bool
    leading: int
    apart: int


@dataclass(frozen=True)
class BlasCall(DeviceFunction):
    """c = a @ b, whose `sizes` are (m, n, k)."""

    a: Matrices
    b: Matrices
    c: Matrices
    sizes: tuple[int, int, int]
    batch: int


@dataclass(frozen=True)
class Draft:
    """A plan of which nothing is compiled yet, and the time that it should take.

    A constant among the extras is a function that makes it, since most drafts are only priced.
    """

    launches: tuple[Launch, ...] = ()
    seconds: float = 0
    extras: tuple[Callable[[], np.ndarray] | int, ...] = ()

    def __add__(self, later: Draft) -> Draft:
        launches, extras = self.launches + later.launches, self.extras + later.extras
        return Draft(launches, self.seconds + later.seconds, extras)

    def spare_slot(self, problem: Problem) -> int:
        """That of the next extra."""
        return len(problem.inputs) + 1 + len(self.extras)

    @property
    def plan(self) -> Plan:
        return Plan(self.launches, tuple(e if isinstance(e, int) else e() for e in self.extras))


class Buffer(NamedTuple):
    """An array of a launch. It starts `offset` bytes after an address that has the `alignment`."""

    slot: int
    dtype: np.dtype
    alignment: int = WIDEST_ACCESS
    offset: int = 0

    def moved(self, distance: int) -> Buffer:
        return self._replace(offset=self.offset + distance)


def buffers_of(problem: Problem) -> list[Buffer]:
    """Each input, then the output."""
    operands = (*problem.inputs, problem.output)
    return [Buffer(slot, each.dtype, each.alignment) for slot, each in enumerate(operands)]


def require_real(*exprs: Expr) -> None:
    if any(node.dtype.kind == "c" for expr in exprs for node in expr.nodes()):
        raise NoKernelError("no CUDA kernel computes with complex numbers")


def require_plain_layout(problem: Problem) -> None:
    if (problem.layout and Layout(problem.layout).block) or problem.options.get("result_block"):
        raise NoKernelError("the channels are in blocks")


def count(axes: Iterable[Axis]) -> int:
    return prod(axis.extent for axis in axes)


def innermost_step(axes: Sequence[Axis], array: int) -> float:
    """The bytes between the array's neighbours along the last axis; infinite if it has none."""
    return (abs(axes[-1].strides[array]) if axes else 0) or inf


def late_strides(strides: Sequence[int], buffers: Sequence[Buffer]) -> tuple[int, ...]:
    """Code is specialised on repeats and neighbours, and on the steps of coordinates.

    Those follow the buffers' strides.
    """
    pairs = zip(strides, buffers, strict=False)
    late = [s if s in (0, buffer.dtype.itemsize) else Late(s) for s, buffer in pairs]
    return (*late, *strides[len(buffers) :])


def loops(axes: Sequence[Axis], buffers: Sequence[Buffer], fixed: bool = False) -> tuple[Loop, ...]:
    """Short extents are compiled in, or all if they are `fixed`. The outermost is not needed."""

    def extent(axis: Axis) -> int:
        return axis.extent if fixed or axis.extent <= SHORT_AXIS else LateDivisor(axis.extent)

    return tuple(
        Loop(extent(axis) if depth else 0, late_strides(axis.strides, buffers))
        for depth, axis in enumerate(axes)
    )


def packed(axis: Axis, lanes: int) -> Axis:
    """The axis as it is walked in packs of neighbouring elements."""
    return Axis(axis.extent // lanes, tuple(lanes * stride for stride in axis.strides))


def access(buffer: Buffer, walked: Iterable[int], step: int | None) -> Access:
    """`walked` are the strides by which a pack's start moves, and `step` parts its elements."""
    walked, size = [*walked], buffer.dtype.itemsize
    alignment = gcd(WIDEST_ACCESS, buffer.alignment, buffer.offset, *walked)
    uniform = not step and not any(walked)
    if step == size or uniform:
        return Access(buffer.dtype, alignment if step else min(alignment, size), step, uniform)
    return Access(buffer.dtype, gcd(alignment, size, step or 0), step and Late(step), False)


def accesses(
    buffers: Sequence[Buffer], axes: Sequence[Axis], steps: Sequence[int | None]
) -> tuple[Access, ...]:
    return tuple(
        access(buffer, [axis.strides[index] for axis in axes if axis.extent > 1], steps[index])
        for index, buffer in enumerate(buffers)
    )


def needs_wide_indices(*nests: Sequence[Axis]) -> bool:
    """Each nest is counted through by one index, and an array's offset sums over them all."""
    axes = [axis for nest in nests for axis in nest]
    reaches = zip(*([axis.extent * abs(s) for s in axis.strides] for axis in axes), strict=True)
    return max([*map(count, nests), *map(sum, reaches)]) >= _NARROW_BELOW


def launch(
    kernel: Callable[..., None],
    arguments: Any,
    buffers: Sequence[Buffer],
    blocks: int,
    threads: int,
    wide: bool,
) -> Launch:
    """`arguments` has the `accesses` of the buffers."""
    fixed, words = gpu.separated(arguments)
    if len(buffers) + len(words) >= gpu.MAX_WORDS or blocks > _MAX_BLOCKS:
        raise NoKernelError("the arrays have too many axes or elements for one CUDA launch")
    # A window's border may lie far beyond all that the loops reach.
    wide = wide or not -(2**31) <= min(words) <= max(words) < 2**31
    by_value = frozenset(i for i, each in enumerate(arguments.accesses[:-1]) if each.uniform)
    call = KernelCall(Source(kernel, threads, len(buffers), wide, fixed), by_value)
    return Launch(call, tuple((b.slot, b.offset) for b in buffers), words, blocks)
