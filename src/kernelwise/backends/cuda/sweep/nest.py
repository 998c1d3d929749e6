"""Describes a sweep as the loop nest that a kernel runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kernelwise.backends.cuda.common import launches
from kernelwise.backends.cuda.common.launches import Buffer
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import example
from kernelwise.core.arrays.sweep import Axis, Sweep, merge_axes


class SweepNest(NamedTuple):
    expr: Expr
    buffers: list[Buffer]  # each input, then the output
    axes: list[Axis]  # outermost first; at least one

    @property
    def varying(self) -> list[int]:
        """The indices of the inputs that have more than one element, then that of the output."""
        inputs = range(len(self.buffers) - 1)
        return [*(i for i in inputs if any(axis.strides[i] for axis in self.axes)), len(inputs)]

    def at_example(self) -> SweepNest:
        return self._replace(axes=[*map(example, self.axes)])

    def itemsize(self, index: int) -> int:
        return self.buffers[index].dtype.itemsize

    def distinct_bytes(self, index: int) -> int:
        return launches.distinct_elements(self.axes, index) * self.itemsize(index)


def sweep_nest(sweep: Sweep, given: Sequence[Buffer]) -> SweepNest:
    read = {node.value: node.dtype for node in sweep.expr.inputs()}
    read[len(given) - 1] = sweep.expr.dtype
    # Inputs that the expression does not read get no offset and no strides.
    buffers = [
        b._replace(dtype=read.get(i, dtypes.uint8)).advanced(sweep.offsets[i] * (i in read))
        for i, b in enumerate(given)
    ]
    axes = [
        Axis(extent, tuple(s * (i in read) for i, s in enumerate(strides)))
        for extent, strides in sweep.axes
    ]
    if sweep.expr.op == "input":
        return _copy_nest(buffers[sweep.expr.value], buffers[-1], axes, sweep.expr.value)
    launches.require_real(sweep.expr)
    single = Axis(1, (*[0] * (len(buffers) - 1), buffers[-1].dtype.itemsize))
    return SweepNest(sweep.expr, buffers, axes or [single])


def _copy_nest(source: Buffer, target: Buffer, axes: list[Axis], index: int) -> SweepNest:
    """A copy moves bytes, in the widest words that its contiguous runs and addresses allow."""
    axes = [Axis(extent, (strides[index], strides[-1])) for extent, strides in axes]
    *outer, (run, _) = merge_axes([*axes, Axis(source.dtype.itemsize, (1, 1))])
    addresses = [n for b in (source, target) for n in (b.alignment, b.offset)]
    word = launches.common_factor(8, run, *addresses, *(s for axis in outer for s in axis.strides))
    several = not launches.is_always(run, word)
    if several or not outer:
        outer.append(Axis(run // word, (word * several, word)))
    dtype = dtypes.UNSIGNED[word]
    buffers = [buffer._replace(dtype=dtype) for buffer in (source, target)]
    return SweepNest(Expr.input(0, dtype), buffers, outer)
