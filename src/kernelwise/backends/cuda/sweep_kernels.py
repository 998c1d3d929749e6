"""The kernels for elementwise ops, casts, copies, permutations and fused chains."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import gcd
from typing import NamedTuple

from kernelwise.backends.cuda import launches, speeds
from kernelwise.backends.cuda.addressing import Access
from kernelwise.backends.cuda.folding import fold_draft
from kernelwise.backends.cuda.folds import Fold
from kernelwise.backends.cuda.launches import Buffer, Draft, count, packed
from kernelwise.backends.cuda.sweep_code import Rows, Side, Tiles, pitch, rows_kernel, tiles_kernel
from kernelwise.codegen.language.gpu import MAX_SHARED_BYTES, WIDEST_ACCESS, Late
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div, power_of_two_from
from kernelwise.core.arrays.sweep import Axis, Sweep, merged
from kernelwise.core.errors import ArgumentError, NoKernelError
from kernelwise.core.kernels.plan import STATUS
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops import terms
from kernelwise.ops.blocked_layouts import Reblocking
from kernelwise.ops.definition import SHORT_AXIS
from kernelwise.ops.interpreter import interpret
from kernelwise.ops.sweeps import instruction_count

_MAX_UNROLLED_INSTRUCTIONS = 800
_MAX_LOADED_WORDS = 64  # of four bytes, that a thread holds in registers at once
_MAX_TILE_LANES = 8  # more would crowd the banks of shared memory
_TILE_OVERHEAD = 1.1


class _Nest(NamedTuple):
    expr: Expr
    buffers: list[Buffer]  # each input, then the output
    axes: list[Axis]  # outermost first; at least one

    @property
    def varying(self) -> list[int]:
        """The output, and the inputs that have more than one element."""
        inputs = range(len(self.buffers) - 1)
        return [*(i for i in inputs if any(axis.strides[i] for axis in self.axes)), len(inputs)]

    def itemsize(self, index: int) -> int:
        return self.buffers[index].dtype.itemsize

    def distinct_bytes(self, index: int) -> int:
        return count(axis for axis in self.axes if axis.strides[index]) * self.itemsize(index)


def _nest(sweep: Sweep, given: Sequence[Buffer]) -> _Nest:
    read = {node.value: node.dtype for node in sweep.expr.inputs()}
    read[len(given) - 1] = sweep.expr.dtype
    # Inputs that the expression does not read stay where they are.
    buffers = [
        b._replace(dtype=read.get(i, dtypes.uint8)).moved(sweep.offsets[i] * (i in read))
        for i, b in enumerate(given)
    ]
    axes = [
        Axis(extent, tuple(s * (i in read) for i, s in enumerate(strides)))
        for extent, strides in sweep.axes
    ]
    if sweep.expr.op == "input":
        return _nest_of_copy(buffers[sweep.expr.value], buffers[-1], axes, sweep.expr.value)
    launches.require_real(sweep.expr)
    alone = Axis(1, (*[0] * (len(buffers) - 1), buffers[-1].dtype.itemsize))
    return _Nest(sweep.expr, buffers, axes or [alone])


def _nest_of_copy(source: Buffer, target: Buffer, axes: list[Axis], index: int) -> _Nest:
    """A copy moves bytes, in the widest words that its runs and their addresses allow."""
    axes = [Axis(extent, (strides[index], strides[-1])) for extent, strides in axes]
    *outer, (run, _) = merged([*axes, Axis(source.dtype.itemsize, (1, 1))])
    places = [n for b in (source, target) for n in (b.alignment, b.offset)]
    word = gcd(8, run, *places, *(stride for axis in outer for stride in axis.strides))
    if run != word or not outer:
        outer.append(Axis(run // word, (word * (run != word), word)))
    dtype = dtypes.UNSIGNED[word]
    return _Nest(Expr.input(0, dtype), [b._replace(dtype=dtype) for b in (source, target)], outer)


def _is_linear(axes: Sequence[Axis], index: int, itemsize: int) -> bool:
    alone = merged([Axis(extent, (strides[index],)) for extent, strides in axes])
    return len(alone) == 1 and alone[0].strides == (itemsize,)


def _by_rows(nest: _Nest, block: int, pack_bytes: int, unroll: int) -> Draft:
    expr, buffers, axes = nest
    *outer, inner = axes
    linear = tuple(_is_linear(axes, i, nest.itemsize(i)) for i in range(len(buffers)))
    lanes = max(1, pack_bytes // max(map(nest.itemsize, nest.varying)))
    if outer and not linear[-1]:
        lanes = gcd(lanes, inner.extent)
    words = sum(ceil_div(nest.itemsize(index), 4) for index in nest.varying)
    most = min(_MAX_UNROLLED_INSTRUCTIONS / instruction_count(expr), _MAX_LOADED_WORDS / words)
    while lanes * unroll > max(1, most):
        lanes, unroll = (lanes, unroll // 2) if unroll > 1 else (lanes // 2, 1)

    def access(index: int, buffer: Buffer) -> Access:
        if linear[index]:
            return launches.access(buffer, [lanes * nest.itemsize(index)], nest.itemsize(index))
        if outer and inner.extent % lanes:  # a pack runs on into the next row
            return launches.access(buffer, [axis.strides[index] for axis in axes], None)
        walked = [axis.strides[index] for axis in (*outer, packed(inner, lanes))]
        return launches.access(buffer, walked, inner.strides[index])

    size, accesses = count(axes), tuple(map(access, range(len(buffers)), buffers))
    full, rest = divmod(size, block * lanes * unroll)
    loops = launches.loops(axes, buffers)
    rows = Rows(expr, accesses, loops, linear, lanes, unroll, Late(full), Late(size))
    blocks, wide = full + ceil_div(rest, block), launches.needs_wide_indices(axes)
    moved = sum(
        nest.distinct_bytes(i)
        * max(1, min(abs(inner.strides[i]), speeds.SECTOR_BYTES) / nest.itemsize(i))
        for i in nest.varying
    )
    seconds = speeds.roofline(moved, size * instruction_count(expr))
    return Draft((launches.launch(rows_kernel, rows, buffers, blocks, block, wide),), seconds)


def _transposed(nest: _Nest) -> tuple[int, tuple[int, ...]] | None:
    """The axis along which the most bytes lie together, of the inputs that the rows cut across."""
    *outer, inner = nest.axes
    found = {
        place: tuple(
            index
            for index in nest.varying[:-1]
            if 0 < abs(axis.strides[index]) <= 2 * nest.itemsize(index)
            and abs(inner.strides[index]) > abs(axis.strides[index])
        )
        for place, axis in enumerate(outer)
    }
    best = max(found, key=lambda place: sum(map(nest.distinct_bytes, found[place])), default=None)
    return (best, found[best]) if best is not None and found[best] else None


def _tile_lengths(rows: int, columns: int, side: int) -> tuple[int, int]:
    """A short side is taken whole, and the other grows to keep the area."""

    def fitted(extent: int, most: int) -> int:
        return extent if extent <= SHORT_AXIS else min(power_of_two_from(extent), most)

    def rest(length: int) -> int:
        return side * side // power_of_two_from(length)

    down = fitted(rows, rest(fitted(columns, side)))
    return down, fitted(columns, rest(down))


def _tile_accesses(
    nest: _Nest, chosen: Sequence[int], outer: Sequence[Axis], slow: Axis, fast: Axis, length: int
) -> tuple[int, dict[int, Access]]:
    """The lanes of one pass over a tile, and how it reaches the chosen arrays."""

    def access(index: int, lanes: int) -> Access:
        buffer, step = nest.buffers[index], fast.strides[index]
        walked = [axis.strides[index] for axis in outer] + [lanes * step]
        if length % lanes == 0 and fast.extent % lanes == 0:
            return launches.access(buffer, [*walked, slow.strides[index]], step)
        if slow.strides[index] == fast.extent * step:  # its short lines follow each other
            return launches.access(buffer, walked, step)
        return launches.access(buffer, [*walked, slow.strides[index], step], None)

    lead = chosen[-1]
    lanes = min(_MAX_TILE_LANES, WIDEST_ACCESS // max(map(nest.itemsize, chosen)))
    while lanes > 1:
        within_lines = length % lanes == 0 and fast.extent % lanes == 0
        across_lines = length == fast.extent and slow.extent % lanes == 0
        first = access(lead, lanes)
        whole = first.step == nest.itemsize(lead) and first.alignment >= lanes * first.step
        if whole and (within_lines or across_lines):
            break
        lanes //= 2
    return lanes, {index: access(index, lanes) for index in chosen}


def _by_tiles(nest: _Nest, block: int, side: int) -> Draft:
    expr, buffers, axes = nest
    if (found := _transposed(nest)) is None:
        raise NoKernelError("no input is contiguous across the output's rows")
    (place, staged), columns = found, axes[-1]
    rows, outer = axes[place], axes[:place] + axes[place + 1 : -1]
    down, across = _tile_lengths(rows.extent, columns.extent, side)
    if sum(across * pitch(down, nest.itemsize(index)) for index in staged) > MAX_SHARED_BYTES:
        raise NoKernelError("the tiles do not fit in shared memory")
    unrolled = ceil_div(down * across, block) * instruction_count(expr)
    if unrolled > 2 * _MAX_UNROLLED_INSTRUCTIONS and side > 32:
        raise NoKernelError("the expression is too long to unroll over so large a tile")

    others = [index for index in range(len(buffers)) if index not in staged]
    read_lanes, read = _tile_accesses(nest, staged, outer, columns, rows, down)
    write_lanes, written = _tile_accesses(nest, others, outer, rows, columns, across)
    grid = [Axis(extent, (*strides, 0, 0)) for extent, strides in outer]
    for axis, length, steps in ((rows, down, (down, 0)), (columns, across, (0, across))):
        if axis.extent > length:
            strides = (*packed(axis, length).strides, *steps)
            grid.append(Axis(ceil_div(axis.extent, length), strides))
    sides = [
        Side(length, Late(axis.extent), launches.late_strides(axis.strides, buffers))
        for axis, length in ((rows, down), (columns, across))
    ]
    accesses = tuple((read | written)[index] for index in range(len(buffers)))
    loops, blocks = launches.loops(grid, buffers), count(grid)
    tiles = Tiles(expr, accesses, loops, staged, sides[0], sides[1], read_lanes, write_lanes)
    launch = launches.launch(
        tiles_kernel, tiles, buffers, blocks, block, launches.needs_wide_indices(axes)
    )
    moved = sum(map(nest.distinct_bytes, nest.varying)) * _TILE_OVERHEAD
    slots = blocks * max(block, down * across)
    return Draft((launch,), speeds.roofline(moved, slots * (instruction_count(expr) + 12)))


def best_sweep(sweep: Sweep, buffers: Sequence[Buffer]) -> Draft:
    """For other kernels' passes over memory: the one that the cost model expects most of."""
    if not sweep.size:
        return Draft()
    nest = _nest(sweep, buffers)
    drafts = [_by_rows(nest, 128, WIDEST_ACCESS, 2)]
    with suppress(NoKernelError):
        drafts.append(_by_tiles(nest, 128, 32))
    return min(drafts, key=lambda draft: draft.seconds)


def refusal(problem: Problem, wrong: Sweep, inputs: Sequence[Buffer], message: str) -> Draft:
    """A pass that raises if `wrong` is true anywhere, so that nothing has been written by then."""
    status = Buffer(STATUS[0], dtypes.int64)
    nest = _nest(wrong, [*inputs, status])
    axes = [Axis(n, (*strides[:-1], 0)) for n, strides in nest.axes if any(strides[:-1])]
    ending = Expr.input(0, dtypes.boolean).cast(status.dtype)
    fold = Fold("max", (wrong.expr,), len(inputs), ending, (*nest.buffers[:-1], status), [], axes)
    draft = fold_draft(fold, len(problem.inputs) + 1)
    last = draft.launches[-1]._replace(failure=partial(ArgumentError, message))
    return Draft((*draft.launches[:-1], last), draft.seconds, draft.extras)


def _exponent_check(problem: Problem) -> Draft:
    """Left out where the answer is known, because the host must wait for it."""
    sweep: Sweep = problem.detail
    negative = terms.negative_exponents(sweep.expr)
    if negative is None:
        return Draft()
    read = [node.value for node in negative.inputs()]
    # The sign of a Python int is part of the problem, which has been checked.
    if read and all(isinstance(problem.inputs[index].scalar, int) for index in read):
        return Draft()
    if not read and not interpret(negative, ()):
        return Draft()
    wrong = Sweep(negative, sweep.shape, sweep.strides)
    return refusal(problem, wrong, launches.buffers_of(problem)[:-1], terms.NEGATIVE_POWER)


def _drafted(problem: Problem, by: Callable[[_Nest], Draft]) -> Draft:
    sweep = problem.detail
    if not isinstance(sweep, Sweep):
        raise NoKernelError("the channels are blocked anew, which takes several sweeps")
    if not sweep.size:
        return Draft()
    draft = by(_nest(sweep, launches.buffers_of(problem)))
    return _exponent_check(problem) + draft


def cuda_rows(problem: Problem, block: int, pack_bytes: int, unroll: int) -> Draft:
    """Packs of neighbours along the output's memory. It runs any sweep."""
    return _drafted(problem, lambda nest: _by_rows(nest, block, pack_bytes, unroll))


def cuda_tiles(problem: Problem, block: int, side: int) -> Draft:
    """Transposed inputs, through padded tiles in shared memory."""
    return _drafted(problem, lambda nest: _by_tiles(nest, block, side))


def cuda_blocks(problem: Problem) -> Draft:
    """To and from layouts with blocks of channels."""
    detail = problem.detail
    if not isinstance(detail, Reblocking):
        raise NoKernelError("the blocks of channels stay as they are")
    draft, buffers = Draft(), launches.buffers_of(problem)
    for sweep, starts in detail.pieces(problem.inputs[0], problem.output):
        draft += best_sweep(sweep, [*map(Buffer.moved, buffers[-len(starts) :], starts)])
    return draft
