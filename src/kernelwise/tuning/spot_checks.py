"""Small relatives of a call, with odd lengths and special values, to validate a kernel on.

They cost milliseconds, so every process can run them. Their data is a corner of the call's own,
which keeps what a user's op may expect of it: a corner of a sorted or positive definite array is
one too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core import dtypes
from kernelwise.core.devices import HOST, span
from kernelwise.core.errors import Error
from kernelwise.core.problem import UNKNOWN, Operand
from kernelwise.core.shapes import Shape
from kernelwise.ops.definition import SHORT_AXIS
from kernelwise.ops.terms import Uncovered
from kernelwise.tuning import trials
from kernelwise.tuning.task import Task

_ODD_EXTENTS = (7, 5, 3)
_ELEMENTS = 1500  # of an input with a long row, which is to span several of any vector or tile
_ROUND_EXTENTS = (64, 256, 1024)

Cut = Mapping[int, int]
"""The new length for each of a call's extents, so that equal extents stay equal."""


class SpotCheck(NamedTuple):
    task: Task
    values: Sequence[Any]
    data: str  # what is special about the values, for a message


def _cuttable(task: Task) -> list[int]:
    """Its extents that may be cut, the innermost first. A short one often has a meaning."""
    op, problem, _ = task
    arrays = [array for array in problem.arrays if array.shape]
    if not op.builtin and arrays[1:] and any(_may_index(array.dtype) for array in arrays):
        return []  # no cut is known to keep indices into another array valid
    named = [value for value in problem.options.values() if type(value) is int]
    axes = (pair for a in arrays for pair in zip(map(abs, a.strides), a.shape, strict=True))
    extents = dict.fromkeys(n for stride, n in sorted(axes, key=lambda axis: axis[0] or np.inf))
    return [n for n in extents if n > SHORT_AXIS and n not in named]


def _may_index(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize >= 4


def _cuts(task: Task) -> Iterator[list[Cut]]:
    """Groups of cuts, for kernels and ops that are ever more particular about their shapes."""
    extents, shapes = _cuttable(task), [array.shape for array in task.problem.arrays]
    if extents:
        short = dict(zip(extents, chain(_ODD_EXTENTS, repeat(3)), strict=False))
        inner = extents[0]
        rows = max(prod(short.get(n, n) for n in shape if n != inner) or 1 for shape in shapes)
        uses = max(shape.count(inner) for shape in shapes)
        long = min(inner, max(SHORT_AXIS + 1, int((_ELEMENTS / rows) ** (1 / uses))))
        yield [short, short | {inner: (long - 1) | 1}]
        for extent in reversed(extents):
            yield [{extent: short[extent]}]
        for bound in _ROUND_EXTENTS:
            yield [{n: min(n, bound) for n in extents}]
    yield [{}]


def _laid_out_like(operand: Operand, shape: Shape) -> Operand:
    """With the same order, direction and repeats of its axes, and with gaps where it has any."""
    if shape == operand.shape:
        return operand
    strides = [0] * len(shape)
    old_reach = reach = size = operand.dtype.itemsize
    for axis in sorted(range(len(shape)), key=lambda axis: abs(operand.strides[axis])):
        if old := operand.strides[axis]:
            stride = reach + size * (abs(old) > old_reach and shape[axis] > 1)
            strides[axis] = stride if old > 0 else -stride
            if shape[axis] > 1:
                old_reach, reach = abs(old) * operand.shape[axis], stride * shape[axis]
    return Operand(operand.dtype, shape, tuple(strides), operand.alignment)


def _cut_down(task: Task, cut: Cut) -> Task | None:
    """None if the op takes no such call. It has no data hints, as they may not hold of its data."""
    op, problem, _ = task
    inputs = tuple(
        _laid_out_like(each, tuple(cut.get(n, n) for n in each.shape)) for each in problem.inputs
    )
    try:
        small = op.problem(problem.names, inputs, problem.options, None)
        if op.builtin and not task.allocates:
            if small.output.ndim != problem.output.ndim:
                return None
            out = _laid_out_like(problem.output, small.output.shape)
            small = op.problem(problem.names, inputs, problem.options, out)
    except (Error, Uncovered):
        return None
    small.site, small.in_graph, small.in_place = problem.site, problem.in_graph, problem.in_place
    if not all(op.same_elements(small, index) for index in small.in_place):
        return None
    return task._replace(problem=small)


def small_tasks(task: Task, takes: Callable[[Task], bool]) -> Iterator[list[Task]]:
    """Groups of those that a kernel `takes`. The first group that the op takes too is enough."""
    seen = set()
    for cuts in _cuts(task):
        group = []
        for small in filter(None, (_cut_down(task, cut) for cut in cuts)):
            if (shapes := shapes_of(small)) not in seen and takes(small):
                group.append(small)
            seen.add(shapes)
        if group:
            yield group


def shapes_of(task: Task) -> tuple[Shape, ...]:
    return tuple(operand.shape for operand in task.problem.inputs)


def slack(task: Task) -> int:
    """Spare bytes after each small array, for native code that takes the call's size as given."""
    problem = task.problem
    arrays = [*problem.arrays, *[problem.output] * (problem.output is not UNKNOWN)]
    return max(high - low for low, high in map(span, arrays)) if problem.site is HOST else 0


def _with(special: Sequence[float], last: bool, value: Any, index: int) -> Any:
    """Few are put in, or a sum would have nothing but NaN to show. Each input has other places."""
    if not isinstance(value, np.ndarray) or not dtypes.is_inexact(value.dtype) or not value.size:
        return value
    changed = trials.distinct(value).copy()
    start = changed.size - len(special) - index if last else changed.size // 2 + index
    changed.flat[np.arange(start, start + len(special)) % changed.size] = special
    return np.broadcast_to(changed, value.shape)


# Each with whether it goes last, where a kernel's tail handles it, or in the middle.
_SPECIAL_VALUES = (
    ("NaN", [np.nan], False),
    ("NaN at the end", [np.nan], True),
    ("infinity", [np.inf], False),
    ("-infinity", [-np.inf], False),
    ("signed zeros", [0.0, -0.0], False),
)


def checks_of(small: Task, values: Sequence[Any]) -> Iterator[SpotCheck]:
    """`values` are those of the call that the small task was cut from."""
    corners = [
        trials.corner(value, operand.shape) if isinstance(value, np.ndarray) else value
        for value, operand in zip(values, small.problem.inputs, strict=True)
    ]
    ordinary = trials.varied(small, corners)
    yield SpotCheck(small, trials.laid_out(small, ordinary), "ordinary values")
    for name, special, last in _SPECIAL_VALUES:
        changed = [_with(special, last, value, index) for index, value in enumerate(ordinary)]
        if any(new is not old for new, old in zip(changed, ordinary, strict=True)):
            yield SpotCheck(small, trials.laid_out(small, changed), name)
