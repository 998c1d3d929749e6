"""Split-K: cuts the depth of a product with a small result, so threads share no reads or packing.

The parts are a batch of products into a workspace, and a reduction adds them up. The split never
depends on the number of threads, so neither do the result's bits.
"""

from typing import NamedTuple

from kernelwise.backends.cpu.gemm.shapes import Product
from kernelwise.backends.cpu.reduce.fold import Fold
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import floor_power_of_two
from kernelwise.core.arrays.shapes import dense_strides
from kernelwise.core.arrays.sizes import example, is_symbolic
from kernelwise.core.arrays.sweep import Axis
from kernelwise.ops.epilogue import Epilogue

_MIN_DEPTH = 1024  # At this depth, adding a part to the others costs under 1% of computing it.
_MIN_PARTS, _MAX_PARTS = 4, 64
_MAX_ROWS = 512  # More rows divide well among threads, and parts would only shorten the reads.
_WORKSPACE_BYTES = 1 << 20, 1 << 24  # Between these, it is a small share of the factors' bytes.
_WORKSPACE_SHARE = 16


class SplitK(NamedTuple):
    """`product` has the equal parts as its first batch axis. `remainder` is the depth left over."""

    product: Product
    remainder: int
    total: Fold
    workspace_bytes: int


def split_depth(product: Product, workspace: int) -> SplitK | None:
    """None if the depth is too short or the result too large. `workspace` is a slot's number."""
    depth, accumulator = product.depth, product.epilogue.accumulator
    axes = [*product.batch, product.rows, product.columns]
    size, *strides = dense_strides((_MAX_PARTS, *(x.extent for x in axes)), accumulator.itemsize)
    read = example(product.matrices * (product.rows.extent + product.columns.extent) * depth.extent)
    least, largest = _WORKSPACE_BYTES
    room = min(largest, max(least, read * accumulator.itemsize // _WORKSPACE_SHARE))
    most = min(_MAX_PARTS, example(depth.extent) // _MIN_DEPTH, room // example(size))
    count = floor_power_of_two(most)
    if count < _MIN_PARTS or example(product.rows.extent) > _MAX_ROWS:
        return None
    # A symbolic depth always leaves a remainder, so that one list of launches serves all depths.
    length = (depth.extent - is_symbolic(depth.extent)) // count
    remainder = depth.extent - count * length
    if length < 1 or count * size > 2 * largest:  # only other sizes come here
        return None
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
    count += is_symbolic(remainder) or bool(remainder)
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
    return SplitK(partial, remainder, total, count * size)
