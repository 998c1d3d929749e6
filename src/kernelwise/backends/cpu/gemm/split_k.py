"""Cuts a long sum with a small result into parts, so that threads share no reading or packing.

The parts are a batch of products into a workspace, and a fold adds them up. The cut never depends
on the threads, so neither do the bits.
"""

from __future__ import annotations

from typing import NamedTuple

from kernelwise.backends.cpu.gemm.shapes import Product
from kernelwise.backends.cpu.reduce.plan import Fold
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import power_of_two_within
from kernelwise.core.arrays.shapes import dense_strides
from kernelwise.core.arrays.sweep import Axis
from kernelwise.ops.epilogue import Epilogue

_SHORTEST = 1024  # steps, beside which adding a part to the others is under 1%
_FEWEST, _MOST = 4, 32
_MOST_ROWS = 256  # more are shared out well, and parts would only read them in shorter runs
_WORKSPACE_BYTES = 1 << 20


class Parts(NamedTuple):
    """`product` has the equal parts as its first batch axis. `rest` steps follow them."""

    product: Product
    rest: int
    total: Fold
    workspace_bytes: int


def in_parts(product: Product, workspace: int) -> Parts | None:
    """None if the sum is too short or the result too large. `workspace` is a slot."""
    depth, accumulator = product.depth, product.epilogue.accumulator
    axes = [*product.batch, product.rows, product.columns]
    size, *strides = dense_strides((_MOST, *(axis.extent for axis in axes)), accumulator.itemsize)
    count = power_of_two_within(min(_MOST, depth.extent // _SHORTEST, _WORKSPACE_BYTES // size))
    if count < _FEWEST or product.rows.extent > _MOST_ROWS:
        return None
    length, rest = divmod(depth.extent, count)
    pairs = list(zip(axes, strides, strict=True))
    *batch, rows, columns = (Axis(axis.extent, (*axis.strides[:2], own)) for axis, own in pairs)
    partial = Product(
        [Axis(count, (*(length * step for step in depth.strides[:2]), size)), *batch],
        rows,
        columns,
        Axis(length, (*depth.strides[:2], 0)),
        (*product.slots[:2], workspace),
        (*product.dtypes[:2], accumulator),
        product.dtype,
        Epilogue.rounding(accumulator, accumulator),
    )
    count += bool(rest)
    total = Fold(
        "sum",
        Expr.input(0, accumulator),
        1,
        [Axis(axis.extent, (own, *axis.strides[2:])) for axis, own in pairs],
        [Axis(count, (size, *depth.strides[2:]))],
        (workspace, *product.slots[2:]),
        (accumulator, *product.dtypes[2:]),
        product.epilogue,
        along=False,
    )
    return Parts(partial, rest, total, count * size)
