"""Reductions of a routine's arrays. The formula that is reduced is computed within the nest."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np

from kernelwise.backends.cpu.nest import elements
from kernelwise.codegen.language.values import Value
from kernelwise.core.arrays.dtypes import boolean, float32, float64, int64, uint64
from kernelwise.core.arrays.expressions import Expr
from kernelwise.frontends.numpy.loops import elementwise, fusion, integers, memory, nests
from kernelwise.frontends.numpy.loops.builder import Failure, RoutineBuilder
from kernelwise.frontends.numpy.loops.elementwise import apply, cast
from kernelwise.frontends.numpy.loops.integers import Integer, typical
from kernelwise.frontends.numpy.loops.nest_plans import PIECES, Job, Leaf, Shares
from kernelwise.frontends.numpy.loops.values import (
    Affine,
    Array,
    Number,
    Selection,
    along,
    reachable,
    view,
)
from kernelwise.frontends.numpy.python.outside import Unsupported

_UNROLLED = 4  # A reduction of so few elements stays a formula.
# A reduction is cut by its size alone, so its bits do not depend on the threads.
_SHARED_FROM, _SHARE, _FEWEST_SHARES = 16384, 8192, 16
_SHARE_DEPTH = 64  # terms in each total of a share, so that adding up the shares costs little
_SHORT_SUM = 256  # terms
_FEW_TOTALS = 64
TALL_FROM = 16 * _FEWEST_SHARES
_IDENTITIES = {"add": 0, "multiply": 1, "bitwise_or": 0, "bitwise_xor": 0, "bitwise_and": -1}
REDUCIBLE = (*_IDENTITIES, "minimum", "maximum", "fmin", "fmax", "logical_and", "logical_or")


def _identity(row: str, dtype: np.dtype) -> Any:
    if row in _IDENTITIES:
        return np.array(_IDENTITIES[row]).astype(dtype)[()]
    if dtype.kind == "f":
        return dtype.type({"minimum": np.inf, "maximum": -np.inf}.get(row, np.nan))
    ends = (False, True) if dtype == boolean else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(ends[row in ("minimum", "fmin")])


def sum_dtype(dtype: np.dtype) -> np.dtype:
    return {"b": int64, "i": int64, "u": uint64}.get(dtype.kind, dtype)


def axes_of(axis: Any, rank: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(rank))
    return tuple(sorted(np.lib.array_utils.normalize_axis_tuple(axis, rank)))


def job_for(
    row: str,
    source: Array,
    axes: Sequence[int],
    place: Affine,
    shares: Shares | None,
    formula: fusion.Formula,
) -> Job:
    dtype, value = source.dtype, formula.add(source)
    combine = Expr(row, dtype, (Expr.input(0, dtype), Expr.input(1, dtype)))
    more = {"combine": combine, "start": Expr.constant(_identity(row, dtype), dtype)}
    return Job(
        source.shape, value, [*formula.leaves, Leaf("memory", dtype, place)], axes, shares, more
    )


def count_shares(k: RoutineBuilder, size: Integer, totals: Integer, fewest: int = 1) -> Integer:
    """Into how many parts to cut so many terms, if each part needs that many totals.

    It is a power of two, because a short sum would notice a division.
    """
    terms = integers.maximum(k, totals * _SHARE_DEPTH, _SHARE)
    count = integers.minimum(k, integers.floor_divide(k, size, terms), PIECES)
    bits = integers.bit_length(k, integers.maximum(k, count, fewest)) - 1
    if isinstance(bits, int):
        return 1 << bits
    return integers.atom(1 << integers.value_of(k, bits), fewest, PIECES, 1 << typical(bits))


def _whole(k: RoutineBuilder, row: str, source: Array) -> Number:
    dtype, size = source.dtype, integers.product(source.shape)
    fusion.prepare(k, source.shape, [source])
    is_small = integers.is_less(k, size, _SHARED_FROM)
    shares = integers.select(k, is_small, 1, count_shares(k, size, 1, _FEWEST_SHARES))
    totals, axes = k.on_stack(dtype, integers.bounds(shares)[1]), range(source.ndim)
    place = Affine(integers.address(totals.address), (0,) * source.ndim)
    job = partial(job_for, row, source, axes, place, Shares(shares, dtype.itemsize))
    fusion.run(k, source.shape, job)
    total = k.variable(elements.load(totals, dtype))
    for at in k.range(dtype.itemsize, integers.emit(k, shares * dtype.itemsize), dtype.itemsize):
        total.value = elements.combine(
            row, dtype, total.value, elements.load(totals.plus_bytes(at), dtype)
        )
    return Number(dtype, total.value)


def _place_of_totals(source: Array, axes: Sequence[int], origin: Integer, strides: Any) -> Affine:
    own = iter(strides)
    return Affine(origin, tuple(0 if axis in axes else next(own) for axis in range(source.ndim)))


def reduce_into(
    k: RoutineBuilder, row: str, source: Array, axes: Sequence[int], out: Array
) -> None:
    """`out` has memory, and the source's dtype and other axes."""
    place = _place_of_totals(source, axes, *out.node.place)
    fusion.run(k, source.shape, partial(job_for, row, source, axes, place, None))


def _in_shares(k: RoutineBuilder, row: str, source: Array, axes: Sequence[int], out: Array) -> None:
    """As `reduce_into`, for an output that has too few elements to keep the threads busy."""
    shares = count_shares(k, integers.product(source.shape), integers.product(out.shape))
    totals = memory.empty(k, out.dtype, (shares, *out.shape))
    origin, (pitch, *strides) = totals.node.place
    place = _place_of_totals(source, axes, origin, strides)
    fusion.run(k, source.shape, partial(job_for, row, source, axes, place, Shares(shares, pitch)))
    reduce_into(k, row, totals, [0], out)


def by_rows(
    k: RoutineBuilder, row: str, source: Array, axis: int, before: Sequence[Job] = ()
) -> Any:
    """Reduce the axis that is outermost in memory. The jobs `before` run in the same pass."""
    dtype, shape = source.dtype, (*source.shape[:axis], *source.shape[axis + 1 :])
    shares = count_shares(
        k, integers.product(source.shape), integers.product(shape), _FEWEST_SHARES
    )
    totals = elementwise.broadcast_to(k, _identity(row, dtype), (shares, *shape))
    origin, (pitch, *strides) = fusion.give_memory(k, totals).place
    place = _place_of_totals(source, [axis], origin, strides)
    job = job_for(row, source, [axis], place, None, fusion.Formula(source.shape, False, {}))
    nests.run_by_rows(k, [*before, job], Shares(shares, pitch))
    reduce_into(k, row, totals, [0], out := memory.empty(k, dtype, shape))
    return out


def _is_tall(source: Array, axes: Sequence[int], order: Sequence[int]) -> bool:
    """Whether to share out the rows. Each thread then reads one run of memory."""
    order = order or range(source.ndim)
    size, rows = (typical(n) for n in (integers.product(source.shape), source.shape[axes[0]]))
    is_outermost = [*order] == [*axes[:1], *(n for n in range(source.ndim) if n not in axes)]
    fits = rows >= TALL_FROM and size >= 2 * _SHARED_FROM
    return is_outermost and fits


def _unrolled(k: RoutineBuilder, row: str, source: Array, axes: Sequence[int]) -> Array:
    kept = [axis for axis in range(source.ndim) if axis not in axes]
    shape, parts = [source.shape[axis] for axis in kept], []
    for position in product(*(range(source.shape[axis]) for axis in axes)):
        at = dict(zip(axes, position, strict=True))
        index = (
            along(None, len(kept), at[n]) if n in at else along(kept.index(n), len(kept))
            for n in range(source.ndim)
        )
        parts.append(view(k, source, shape, [*index]))
    first = (
        apply(k, "add", parts[0], source.dtype.type(0))
        if len(parts) == 1 and row == "add"
        else fusion.copy_of(k, parts[0])
    )
    return reduce(partial(apply, k, row), parts[1:], first)


def _reduced(k: RoutineBuilder, row: str, source: Array, axes: Sequence[int], widens: bool) -> Any:
    dtype, extents = source.dtype, [source.shape[axis] for axis in axes]
    count = integers.product(extents)
    if len(axes) < source.ndim and isinstance(count, int) and 0 < count <= _UNROLLED:
        return _unrolled(k, row, source, axes)
    is_narrow = row == "add" and widens and dtype.kind in "fc"
    wide = np.promote_types(dtype, float64) if is_narrow else dtype
    elementwise.spend(k, source.shape, dtype)
    if len(axes) == source.ndim:
        return cast(k, _whole(k, row, cast(k, source, wide)), dtype)
    kept = [axis for axis in range(source.ndim) if axis not in axes]
    formula = fusion.prepare(k, source.shape, [source])
    whole_order = fusion.memory_order(source.shape, formula.places())
    innermost = [n for n in whole_order or range(source.ndim) if source.shape[n] != 1][-1:]
    # Unless it reduces the innermost axis, NumPy too adds one term at a time in float32.
    if not (dtype == float32 and {*innermost} <= {*kept} and typical(count) <= _SHORT_SUM):
        source = cast(k, source, wide)
    if axes and _is_tall(source, axes, whole_order) and not formula.stretches:
        return cast(k, by_rows(k, row, source, axes[0]), dtype)
    order = [kept.index(n) for n in whole_order if n in kept]
    out = memory.empty(k, source.dtype, tuple(source.shape[axis] for axis in kept), order)
    is_few = typical(integers.product(out.shape)) < _FEW_TOTALS and typical(count) >= 4 * _SHARE
    (_in_shares if is_few else reduce_into)(k, row, source, axes, out)
    return cast(k, out, dtype)


def _compares_float64(flags: Array) -> bool:
    return flags.ndim > 0 and any(x.dtype == float64 for x in reachable([flags]))


def reduction(
    row: str,
    k: RoutineBuilder,
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
    widens: bool = True,
) -> Any:
    """As a ufunc's `reduce`. With `widens`, long sums of narrow floats are kept in float64."""
    if row.startswith("logical"):
        row, dtype = row.replace("logical", "bitwise"), boolean
    if dtype is None:
        dtype = sum_dtype(a.dtype) if row in ("add", "multiply") else a.dtype
    dtype, axes = np.dtype(dtype), axes_of(axis, a.ndim)
    if dtype.kind == "c" and row not in ("add", "multiply"):
        raise Unsupported("it orders complex numbers")
    if row not in _IDENTITIES and initial is None:
        if where is not True:
            raise Unsupported(f"{row} with where= has no initial value")
        message = f"zero-size array to reduction operation {row} which has no identity"
        count = integers.product([a.shape[axis] for axis in axes])
        k.fail_if(integers.is_less(k, count, 1), Failure(ValueError, message))
    if (
        row == "add"
        and (a.dtype, dtype) == (boolean, int64)
        and initial is None
        and _compares_float64(a)
    ):
        # The comparison's mask then picks ones, with no change of width.
        ones = apply(k, "where", a, 1.0, 0.0)
        return cast(k, reduction(row, k, ones, axis, None, keepdims, initial, where), dtype)
    source, rank = cast(k, a, dtype), a.ndim
    if type(selected := source.node) is Selection and len(axes) == rank and where is True:
        source, axes = selected.full, axes_of(None, selected.full.ndim)
        where = selected.mask_for(source)
    if where is not True:
        kept = apply(k, "where", where, source, _identity(row, dtype))
        source = elementwise.broadcast_to(k, kept, source.shape)
    result = (
        _reduced(k, row, source, axes, widens) if source.ndim else elementwise.as_number(k, source)
    )
    if initial is not None:
        result = apply(k, row, elementwise.as_element(k, initial, dtype), result)
    if not keepdims:
        return result
    if not isinstance(result, Array):
        return elementwise.broadcast_to(k, result, (1,) * rank)
    index = [along(axis, rank) for axis in range(rank) if axis not in axes]
    return view(k, result, [1 if axis in axes else n for axis, n in enumerate(a.shape)], index)


def any_of(k: RoutineBuilder, flags: Array | Number) -> Value:
    whole = reduction("logical_or", k, flags) if isinstance(flags, Array) else flags
    return whole.value
