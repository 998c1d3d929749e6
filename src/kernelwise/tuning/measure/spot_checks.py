"""Small relatives of a call, with odd lengths and special values, to validate a kernel on.

They cost milliseconds, so every process can run them. Their data is sampled evenly from the call's
own, which keeps what a user's op may expect of it: such a sample of a sorted or positive definite
array is one too.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.devices import HOST, span
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.errors import Error
from kernelwise.core.kernels.problem import UNKNOWN, Operand
from kernelwise.ops.definition import SHORT_AXIS
from kernelwise.ops.terms import Uncovered
from kernelwise.tuning.measure import trials
from kernelwise.tuning.task import Task

SMALL_ELEMENTS = 1 << 14
"""A call whose inputs have no more is quick to check as it is."""
_ELEMENTS = 1500  # of an input with a long row, which is to span several of any vector or tile
_ROUND_EXTENTS = (64, 256, 1024)
_NOT_FINITE = MappingProxyType({"finite": False})

Cut = Mapping[int, int]
"""The new length for each of a call's extents, so that equal extents stay equal."""


class SpotCheck(NamedTuple):
    task: Task
    values: Sequence[Any]
    special: Sequence[float] = ()  # those that were put in
    data: str = "ordinary values"  # for a message


def _least_extent(task: Task, values: Sequence[Any]) -> int:
    """No extent is cut to this or below. A short one, an int option and an index all count."""
    op, problem, _ = task
    extents = [n for array in problem.arrays for n in array.shape]
    numbers = [n for n in extents if n <= SHORT_AXIS]
    numbers += [
        abs(n) for n in problem.options.values() if type(n) is int and n <= max([0, *extents])
    ]
    if not op.builtin and len(problem.arrays) > 1:
        arrays = (value for value in values if isinstance(value, np.ndarray) and value.size)
        indices = (a for a in arrays if a.dtype.kind in "iu" and a.itemsize >= 4)
        numbers += [max(int(array.max()), -int(array.min())) for array in indices]
    return max([2, *numbers])


def _odd_cut(extents: Sequence[int], starts: Mapping[int, int]) -> Cut:
    """The extents keep their order, as an op may need one to exceed another.

    Each gets the next odd length, or that of its start if it has one.
    """
    cut, length = dict[int, int](), 0
    for extent in extents:
        length = max(length + 1, starts.get(extent, 0)) | 1
        length = cut[extent] = (
            length if length <= extent else max((extent - 1) | 1, *cut.values(), 1)
        )
    return cut


def _cuts(task: Task, values: Sequence[Any]) -> Iterator[list[Cut]]:
    """Groups of cuts, for kernels and ops that are ever more particular about their shapes."""
    arrays, least = task.problem.arrays, _least_extent(task, values)
    extents = sorted({n for a in arrays for n in a.shape if n > max(SHORT_AXIS, least + 1)})
    if extents:
        axes = (pair for a in arrays for pair in zip(a.strides, a.shape, strict=True))
        row = min(
            (axis for axis in axes if axis[1] in extents),
            key=lambda axis: (abs(axis[0]) or np.inf, -axis[1]),
        )[1]

        def with_row(length: int) -> Cut:
            return _odd_cut(extents, {extents[0]: least + 1, row: max(least + 1, length)})

        def size(length: int) -> int:
            cut = with_row(length)
            return max(prod(cut.get(n, n) for n in array.shape) for array in arrays)

        short = with_row(0)
        yield [short, with_row(bisect_right(range(_ELEMENTS), _ELEMENTS, key=size) - 1)]
        for extent in reversed(extents):
            yield [{extent: short[extent]}]
        for bound in (bound for bound in _ROUND_EXTENTS if bound > least):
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


def small_tasks(
    task: Task, values: Sequence[Any], takes: Callable[[Task], bool]
) -> Iterator[list[Task]]:
    """Groups of those that a kernel `takes`. The first group that the op takes too is enough."""
    seen = set()
    for cuts in _cuts(task, values):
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


_ALL_AT_ONCE = (("special values", [np.nan, 1, np.inf, 1, -np.inf, 0.0, -0.0], False),)


def _sampled(value: Any, shape: Shape) -> Any:
    if not isinstance(value, np.ndarray) or value.shape == shape:
        return value
    places = [
        np.arange(m) * (n - 1) // max(1, m - 1) for n, m in zip(value.shape, shape, strict=True)
    ]
    return value[np.ix_(*places)]


def checks_of(small: Task, values: Sequence[Any]) -> Iterator[SpotCheck]:
    """`values` are those of the call that the small task was cut from.

    A check with NaN or an infinity says so in its data hints, so that `supports` can decline it.
    """
    ordinary = trials.varied(small, [*map(_sampled, values, shapes_of(small))])
    yield SpotCheck(small, trials.laid_out(small, ordinary))
    hinted = small._replace(problem=copy(small.problem))
    hinted.problem.data_hints = _NOT_FINITE
    quick = sum(array.size for array in small.problem.arrays) <= SMALL_ELEMENTS
    for name, special, last in _SPECIAL_VALUES if quick else _ALL_AT_ONCE:
        changed = [_with(special, last, value, index) for index, value in enumerate(ordinary)]
        if any(new is not old for new, old in zip(changed, ordinary, strict=True)):
            task = small if np.isfinite(special).all() else hinted
            yield SpotCheck(task, trials.laid_out(small, changed), special, name)
