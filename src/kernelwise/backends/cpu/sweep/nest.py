"""A sweep as the CPU's loops see it: its axes, and what they need to know of its expression."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sweep import Axis, Sweep, merged
from kernelwise.ops.elementwise_table import ELEMENTWISE


@dataclass(frozen=True, eq=False)
class Arithmetic:
    expr: Expr
    used: tuple[int, ...]  # the inputs that it reads
    dtypes: tuple[np.dtype, ...]  # of each input and then the output
    itemsizes: tuple[int, ...]
    widest: int  # the largest element computed with, in bytes
    instructions: float
    generated: bool  # whether the kernel language has all its dtypes


class Nest(NamedTuple):
    arithmetic: Arithmetic
    axes: list[Axis]  # outermost first; at least one
    offsets: tuple[int, ...]  # of each array's first element, in bytes
    size: int


@lru_cache(maxsize=4096)
def arithmetic_of(expr: Expr, scalars: tuple[bool, ...]) -> Arithmetic:
    """Work on `scalars`, the inputs that have one value throughout, is done once and is free."""
    read = {node.value: node.dtype for node in expr.inputs()}
    varying: dict[Expr, None] = {}
    for node in expr.nodes():
        if any(arg in varying for arg in node.args) or (
            node.op == "input" and not scalars[node.value]
        ):
            varying[node] = None

    def instructions(node: Expr) -> float:
        rounding = 3 * dtypes.is_narrow_float(node.dtype)
        if node.op in ELEMENTWISE:
            return ELEMENTWISE[node.op].instructions + rounding
        return 2 + rounding if node.op == "cast" else 0

    array_dtypes = (*(read.get(index, dtypes.uint8) for index in range(len(scalars))), expr.dtype)
    computed = [node for node in (*varying, expr) if node.op not in ("input", "view")]
    widths = [
        dtypes.working_dtype(n.dtype).itemsize for node in computed for n in (node, *node.args)
    ]
    return Arithmetic(
        expr,
        tuple(read),
        array_dtypes,
        tuple(dtype.itemsize for dtype in array_dtypes),
        max([expr.dtype.itemsize, *widths]),
        sum(map(instructions, varying)),
        all(dtypes.native(node.dtype) not in dtypes.COMPLEX for node in expr.nodes()),
    )


@lru_cache(maxsize=64)
def _copy_of(itemsize: int) -> Arithmetic:
    return arithmetic_of(Expr.input(0, dtypes.UNSIGNED[itemsize]), (False,))


def nest_of(sweep: Sweep) -> Nest:
    expr, axes, offsets = sweep.expr, sweep.axes, sweep.offsets
    if expr.op == "input" and len(offsets) == 2:
        return _nest_of_copy(axes, offsets, sweep.size, expr.dtype.itemsize)
    arithmetic = arithmetic_of(expr, tuple([not any(s) for s in sweep.strides[:-1]]))
    if not axes:  # one element, in the code that a longer array would use
        along = [
            size if any(s) else 0
            for size, s in zip(arithmetic.itemsizes, sweep.strides, strict=True)
        ]
        axes = [Axis(1, (*along[:-1], expr.dtype.itemsize))]
    return Nest(arithmetic, axes, offsets, sweep.size)


def _nest_of_copy(axes: list[Axis], offsets: tuple[int, ...], size: int, itemsize: int) -> Nest:
    """A copy moves bytes, in the widest words that its contiguous runs are made of."""
    *outer, (run, _) = merged([*axes, Axis(itemsize, (1, 1))])
    word = min(8, run & -run) if outer and run else 1
    if run > 64:
        word = 1  # a long run is moved by the vector anyway, and bytes suit every length
    if run != word or not outer:
        outer.append(Axis(run // word, (word, word)))
    return Nest(_copy_of(word), outer, offsets, size * itemsize // word)
