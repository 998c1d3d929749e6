"""Describes a sweep as a loop nest, with the facts about its expression that schedules need."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import example, is_symbolic
from kernelwise.core.arrays.sweep import Axis, Sweep, merge_axes
from kernelwise.ops.elementwise_table import ELEMENTWISE


@dataclass(frozen=True, eq=False)
class ExprSummary:
    expr: Expr
    used: tuple[int, ...]  # the inputs that it reads
    dtypes: tuple[np.dtype, ...]  # of each input and then the output
    itemsizes: tuple[int, ...]
    widest: int  # the largest element computed with, in bytes
    instructions: float  # per vector
    generated: bool  # whether the kernel language has all its dtypes


class Nest(NamedTuple):
    summary: ExprSummary
    axes: list[Axis]  # outermost first; at least one
    offsets: tuple[int, ...]  # of each array's first element, in bytes
    size: int

    def at_example(self) -> Nest:
        return self._replace(axes=[*map(example, self.axes)], size=example(self.size))


@lru_cache(maxsize=4096)
def _summarise(expr: Expr, scalars: tuple[bool, ...]) -> ExprSummary:
    """`scalars` marks the inputs with one value throughout. Work on them alone is not counted."""
    read = {node.value: node.dtype for node in expr.inputs()}
    varying: dict[Expr, None] = {}
    for node in expr.nodes():
        is_array = node.op == "input" and not scalars[node.value]
        if is_array or any(arg in varying for arg in node.args):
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
    return ExprSummary(
        expr,
        tuple(read),
        array_dtypes,
        tuple(dtype.itemsize for dtype in array_dtypes),
        max([expr.dtype.itemsize, *widths]),
        sum(map(instructions, varying)),
        all(dtypes.native(node.dtype) not in dtypes.COMPLEX for node in expr.nodes()),
    )


@lru_cache(maxsize=64)
def _copy_summary(itemsize: int) -> ExprSummary:
    return _summarise(Expr.input(0, dtypes.UNSIGNED[itemsize]), (False,))


def nest_of(sweep: Sweep) -> Nest:
    expr, axes, offsets = sweep.expr, sweep.axes, sweep.offsets
    if expr.op == "input" and len(offsets) == 2:
        return _nest_of_copy(axes, offsets, sweep.size, expr.dtype.itemsize)
    summary = _summarise(expr, tuple([not any(s) for s in sweep.strides[:-1]]))
    if not axes:  # a single element shares the code of a longer array
        along = [
            size if any(s) else 0 for size, s in zip(summary.itemsizes, sweep.strides, strict=True)
        ]
        axes = [Axis(1, (*along[:-1], expr.dtype.itemsize))]
    return Nest(summary, axes, offsets, sweep.size)


def _nest_of_copy(axes: list[Axis], offsets: tuple[int, ...], size: int, itemsize: int) -> Nest:
    """A copy ignores the dtype, and moves the widest words that divide its contiguous runs."""
    *outer, (run, _) = merge_axes([*axes, Axis(itemsize, (1, 1))])
    # A long run is moved by the vector anyway, and bytes suit every length.
    word = 1 if is_symbolic(run) or not (outer and 0 < run <= 64) else min(8, run & -run)
    if is_symbolic(run) or run != word or not outer:
        outer.append(Axis(run // word, (word, word)))
    return Nest(_copy_summary(word), outer, offsets, size * itemsize // word)
