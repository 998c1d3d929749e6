"""Planning that all CUDA kernels share: buffers, loops, accesses and the launch itself.

A symbolic extent is planned as an int that is long and odd: it is never compiled in, and packs and
alignments rely only on the factors that its formula has. Costs and preferences read its example.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import gcd, inf, prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cuda.common.addressing import Access, Loop
from kernelwise.codegen.language import gpu
from kernelwise.codegen.language.gpu import WIDEST_ACCESS, Divisor, Source
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.arrays.sizes import Size, example, is_symbolic, known_factor, maximum
from kernelwise.core.arrays.sweep import Axis, merge_axes
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernels.plan import DeviceFunction, Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.definition import SHORT_AXIS
from kernelwise.runtime.parameters import Static, split

# Threads count up to a block's worth past the last element, and that must fit 32 bits too.
_NARROW_BELOW = 2**31 - 2**20
_MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class KernelCall(DeviceFunction):
    """A generated kernel. A unit is a block. The arrays in `by_value` may be host numbers."""

    source: Source
    by_value: frozenset[int]


@dataclass(frozen=True)
class Computed:
    """A launch's word that no formula expresses. The launcher calls `function` on the size."""

    function: Callable[[int], int]
    size: int


class Matrices(NamedTuple):
    """A batch of column-major matrices, as cuBLAS takes it. The strides are in elements."""

    dtype: np.dtype
    transposed: bool
    leading: int
    batch_stride: int


@dataclass(frozen=True)
class BlasCall(DeviceFunction):
    """A cuBLAS call that computes c = a @ b. The `sizes` are (m, n, k)."""

    a: Matrices
    b: Matrices
    c: Matrices
    sizes: tuple[int, int, int]
    batch: int

    @property
    def numbers(self) -> tuple[int, ...]:
        """All of its numbers that may be symbolic."""
        return *self.sizes, self.batch, *self.a[2:], *self.b[2:], *self.c[2:]

    def with_numbers(self, numbers: Sequence[int]) -> BlasCall:
        m, n, k, batch, *strides = numbers
        each = zip((self.a, self.b, self.c), strides[::2], strides[1::2], strict=True)
        a, b, c = (Matrices(old.dtype, old.transposed, *new) for old, *new in each)
        return BlasCall(a, b, c, (m, n, k), batch)


@dataclass(frozen=True)
class CostedPlan:
    """A plan that is not compiled yet, with its predicted time. `a + b` runs a and then b.

    A constant among the extras is a function that makes it, since most of these never run.
    """

    launches: tuple[Launch, ...] = ()
    seconds: float = 0
    extras: tuple[Callable[[], np.ndarray] | int, ...] = ()

    def __add__(self, later: CostedPlan) -> CostedPlan:
        launches, extras = self.launches + later.launches, self.extras + later.extras
        return CostedPlan(launches, self.seconds + later.seconds, extras)

    def only_if(self, flag: int) -> CostedPlan:
        """Returns a plan that launches and reserves next to nothing where the flag is 0, not 1."""
        launches = tuple(each._replace(units=flag * each.units) for each in self.launches)
        extras = tuple(e if callable(e) else maximum(WIDEST_ACCESS, flag * e) for e in self.extras)
        return CostedPlan(launches, self.seconds * example(flag), extras)

    def spare_slot(self, problem: Problem) -> int:
        """Returns the slot that the next extra would take."""
        return len(problem.inputs) + 1 + len(self.extras)

    @property
    def plan(self) -> Plan:
        timed = [each._replace(seconds=self.seconds / len(self.launches)) for each in self.launches]
        return Plan(tuple(timed), tuple(e() if callable(e) else e for e in self.extras))


class Buffer(NamedTuple):
    """An array of a launch. It starts `offset` bytes after an address that has the `alignment`."""

    slot: int
    dtype: np.dtype
    alignment: int = WIDEST_ACCESS
    offset: int = 0

    def advanced(self, distance: int) -> Buffer:
        return self._replace(offset=self.offset + distance)


def buffers_of(problem: Problem) -> list[Buffer]:
    """Returns a buffer for each input, then one for the output."""
    operands = (*problem.inputs, problem.output)
    return [Buffer(slot, each.dtype, each.alignment) for slot, each in enumerate(operands)]


def require_real(*exprs: Expr) -> None:
    if any(node.dtype.kind == "c" for expr in exprs for node in expr.nodes()):
        raise NoKernelError("no CUDA kernel computes with complex numbers")


def require_plain_layout(problem: Problem) -> None:
    if (problem.layout and Layout(problem.layout).block) or problem.options.get("result_block"):
        raise NoKernelError("the channels are in blocks")


def is_always(number: int | None, *values: int) -> bool:
    """Whether the number is one of the values, and is not symbolic."""
    return not isinstance(number, Size) and number in values


def common_factor(*numbers: int) -> int:
    """The greatest common divisor. For symbolic sizes, it is one that they have in every call."""
    return gcd(*map(known_factor, numbers))


def divides(factor: int, number: int) -> bool:
    return common_factor(factor, number) == factor


def any_reaches(numbers: Sequence[int], limit: int) -> bool:
    """Only the answer False is guarded, since code for large numbers is right for small ones."""
    return max(map(example, numbers), default=0) >= limit or any(n >= limit for n in numbers)


def moving(axes: Iterable[Axis]) -> list[Axis]:
    return [axis for axis in axes if not is_always(axis.extent, 1)]


def count(axes: Iterable[Axis]) -> int:
    return prod(axis.extent for axis in axes)


def loop_axes(axes: Iterable[Axis], lead: int | None = None) -> list[Axis]:
    """Merges what axes it can, after sorting them into the `lead` array's memory order if given."""
    axes = moving(axes)
    if lead is not None:
        axes.sort(key=lambda axis: -abs(example(axis.strides[lead])))
    return merge_axes(axes)


def distinct_elements(axes: Iterable[Axis], array: int) -> int:
    """Counts the array's elements, at the example of any symbolic size."""
    return prod(example(axis.extent) for axis in axes if example(axis.strides[array]))


def innermost_stride(axes: Sequence[Axis], array: int) -> float:
    """Returns the size of the array's stride along the last axis, or infinity if it has none."""
    return (abs(example(axes[-1].strides[array])) if axes else 0) or inf


def _shift(value: int) -> int:
    return (value - 1).bit_length()


def _multiplier(value: int) -> int:
    multiplier = (((1 << _shift(value)) - value) << 32) // value + 1
    return multiplier - (multiplier >> 31 << 32)  # the same bits as an int32


def divisor(value: int) -> Divisor:
    """Prepares a kernel's division by `value` as a multiplication and a shift."""
    if not is_symbolic(value):
        return Divisor(value, _multiplier(value), _shift(value))
    positive = maximum(1, value)
    return Divisor(value, Computed(_multiplier, positive), Computed(_shift, positive))


def static_if_int(number: int) -> Static | int:
    return number if is_symbolic(number) else Static(number)


def specialise_strides(strides: Sequence[int], buffers: Sequence[Buffer]) -> tuple[Any, ...]:
    """Compiles in broadcast and contiguous strides, and the coordinates' steps that follow them."""
    pairs = zip(strides, buffers, strict=False)
    of_arrays = [Static(s) if is_always(s, 0, buffer.dtype.itemsize) else s for s, buffer in pairs]
    return (*of_arrays, *map(Static, strides[len(buffers) :]))


def loops(axes: Sequence[Axis], buffers: Sequence[Buffer], fixed: bool = False) -> tuple[Loop, ...]:
    """Compiles in short extents, or all if they are `fixed`. No kernel needs the outermost."""

    def extent(axis: Axis) -> Static | Divisor:
        static = not is_symbolic(axis.extent) and (fixed or axis.extent <= SHORT_AXIS)
        return Static(axis.extent) if static else divisor(axis.extent)

    return tuple(
        Loop(extent(axis) if depth else Static(0), specialise_strides(axis.strides, buffers))
        for depth, axis in enumerate(axes)
    )


def in_packs(axis: Axis, lanes: int) -> Axis:
    """Returns the axis counted in packs of `lanes` elements."""
    return Axis(axis.extent // lanes, tuple(lanes * stride for stride in axis.strides))


def access(buffer: Buffer, strides: Iterable[int], step: int | None) -> Access:
    """A pack's start moves by multiples of the `strides`, and its lanes are `step` bytes apart."""
    strides, size = [*strides], buffer.dtype.itemsize
    alignment = common_factor(WIDEST_ACCESS, buffer.alignment, buffer.offset, *strides)
    lane_step = 0 if step is None else step
    if not is_always(step, size):
        alignment = common_factor(alignment, size, lane_step)
    uniform = all(is_always(stride, 0) for stride in (lane_step, *strides))
    static = is_always(step, 0, size)
    return Access(buffer.dtype, alignment, Static(lane_step) if static else step, uniform)


def accesses(
    buffers: Sequence[Buffer], axes: Sequence[Axis], steps: Sequence[int | None]
) -> tuple[Access, ...]:
    stepped = [axis for axis in axes if not is_always(axis.extent, 0, 1)]
    return tuple(
        access(buffer, [axis.strides[index] for axis in stepped], steps[index])
        for index, buffer in enumerate(buffers)
    )


def needs_wide_indices(*nests: Sequence[Axis]) -> bool:
    """One index counts through each loop nest, and an array's offset sums over all the nests."""
    axes = [axis for nest in nests for axis in nest]
    reaches = zip(*([axis.extent * abs(s) for s in axis.strides] for axis in axes), strict=True)
    return any_reaches([*map(count, nests), *map(sum, reaches)], _NARROW_BELOW)


def launch(
    kernel: Callable[..., None],
    parameters: Any,
    buffers: Sequence[Buffer],
    blocks: int,
    threads: int,
    wide: bool,
) -> Launch:
    """The `parameters` must have a field `accesses`, with an entry for each buffer."""
    signature, words = split(parameters)
    # A grid has no more blocks than elements, so only wide indices need a guard on it.
    too_many = any_reaches([blocks if wide else example(blocks)], _MAX_BLOCKS + 1)
    if len(buffers) + len(words) >= gpu.MAX_WORDS or too_many:
        raise NoKernelError("the arrays have too many axes or elements for one CUDA launch")
    # A window's border may lie far beyond every offset that the loops reach. Those offsets bound
    # every other symbolic word that matters.
    numbers = [word for word in words if not isinstance(word, Size | Computed)]
    numbers += split(getattr(parameters, "borders", ()))[1]
    wide = wide or any_reaches([*numbers, *[-1 - number for number in numbers]], 2**31)
    by_value = frozenset(i for i, each in enumerate(parameters.accesses[:-1]) if each.uniform)
    call = KernelCall(Source(kernel, threads, len(buffers), wide, signature), by_value)
    return Launch(call, tuple((b.slot, b.offset) for b in buffers), words, blocks)
