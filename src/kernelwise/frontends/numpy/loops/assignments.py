"""Writes to a routine's arrays. As in NumPy, the whole source is read before any is written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from kernelwise.backends.cpu.nest.emit import GATHER
from kernelwise.codegen.language.values import Value
from kernelwise.core.arrays.expressions import Expr
from kernelwise.frontends.numpy.loops import elementwise, fusion, integers, memory
from kernelwise.frontends.numpy.loops.builder import RoutineBuilder
from kernelwise.frontends.numpy.loops.integers import Integer, emit, typical
from kernelwise.frontends.numpy.loops.joins import by_cases
from kernelwise.frontends.numpy.loops.nest_plans import Job, Leaf, Shares
from kernelwise.frontends.numpy.loops.values import (
    Affine,
    Array,
    Either,
    Map,
    Memory,
    Selection,
    Use,
    View,
    reachable,
)
from kernelwise.frontends.numpy.python.outside import Unsupported
from kernelwise.runtime import routine

_WORTH_SKIPPING = 16  # instructions; a branch that goes either way costs about as many


def writable(k: RoutineBuilder, array: Array, sources: Sequence[Array] = ()) -> Memory:
    """The array's memory, which nothing but the sources still needs the old contents of."""
    if not (found := fusion.give_memory(k, array)).writeable:
        raise Unsupported("it writes to an array that is read-only, or may be a copy")
    fusion.before_writing(k, found.roots, sources)
    return found


def replace_formula(k: RoutineBuilder, array: Array, source: Array) -> bool:
    """Make an array that has no memory stand for other values, unless it has a view."""
    if array.has_memory or type(array.node) is View:
        return False
    readers = [x for x in memory.alive(k) if array in x.sources()]
    if any(type(x.node) is not Map for x in readers):
        return False
    old = array.become(source)
    k.arrays[next(k.serials)] = old
    for reader in {*readers, array}:
        args = reader.node.args if type(reader.node) is Map else []
        args[:] = [
            x._replace(array=old) if type(x) is Use and x.array is array else x for x in args
        ]
    return True


def _conflicts(k: RoutineBuilder, target: Array, leaf: Leaf) -> Value:
    def words(dtype: np.dtype, place: Affine) -> list[Any]:
        return [emit(k, n) for n in (dtype.itemsize, place.origin, *target.shape, *place.strides)]

    own = words(target.dtype, target.node.place)
    both = k.words([*own, *words(leaf.dtype, leaf.place)])
    return k.service(routine.CONFLICT, target.ndim, both, both + len(own)) != 0


def _gathers_from(source: Array, roots: frozenset[int]) -> bool:
    gathers = (
        x.node for x in reachable([source]) if type(x.node) is Map and x.node.expr.op == GATHER
    )
    return any(cast(Use, node.args[0]).array.node.roots & roots for node in gathers)


def _size(array: Array) -> int:
    return typical(integers.product(array.shape))


def _overlapping(formula: fusion.Formula, target: Array) -> list[Leaf]:
    """What the formula reads that may be overwritten before it has been read."""
    place, roots, _ = target.node
    shared = (x for x in formula.leaves if x.kind == "memory" and x.array.node.roots & roots)
    return [x for x in shared if (x.place, x.dtype) != (place, target.dtype) or formula.stretches]


def assign(
    k: RoutineBuilder,
    target: Array,
    value: Any,
    mask: Array | None = None,
    spent: Sequence[Array] = (),
    is_new: bool = False,
) -> None:
    """`target[...] = value`, where a mask of its shape is set. `spent` are not needed later.

    If the target `is_new`, it has memory that no formula reads yet.
    """
    if isinstance(value, Array):
        if (
            value.has_memory
            and target.has_memory
            and (value.dtype, value.shape, value.node) == (target.dtype, target.shape, target.node)
        ):
            return  # as after `a[i] += x`
        spent, value = [*spent, value], elementwise.cast(k, value, target.dtype)
    else:
        value = elementwise.as_element(k, value, target.dtype)
    source = new = elementwise.broadcast_to(k, value, target.shape)
    if mask is not None:
        source = elementwise.apply(k, "where", mask, new, target)
    if replace_formula(k, target, source):
        return
    place, roots, _ = target.node if is_new else writable(k, target, [source, *spent])
    if _gathers_from(source, roots):
        fusion.give_memory(k, source)
    formula, copies = fusion.prepare(k, target.shape, [source]), dict[Array, Array]()
    for leaf in _overlapping(formula, target):
        is_small = 2 * _size(leaf.array) <= _size(target)  # It is broadcast, and cheap to copy.
        if is_small and leaf.array not in copies:
            fusion.give_memory(k, copies.setdefault(leaf.array, fusion.copy_of(k, leaf.array)))
    if copies:
        (formula := fusion.Formula(target.shape, False, copies)).add(source)
    doubtful = _overlapping(formula, target)
    is_costly = mask is not None and not source.has_memory and fusion.cost(new) > _WORTH_SKIPPING
    needed = mask if is_costly else None
    elementwise.spend(k, target.shape, target.dtype)
    k.operations -= 1
    if not doubtful:
        fusion.write(k, source, place, copies, needed)
        return
    found = (_conflicts(k, target, leaf) for leaf in doubtful)
    conflict = k.as_condition(integers.either(formula.is_irregular(k), *found))
    with k.only_if(~conflict):
        fusion.write(k, source, place, copies, needed)
    with k.only_if(conflict, rarely=True):
        between = memory.empty(
            k, target.dtype, target.shape, fusion.memory_order(target.shape, [place])
        )
        fusion.write(k, source, between.node.place, copies)
        fusion.write(k, between, place)


def assign_result(k: RoutineBuilder, out: Array, result: Any, mask: Any = True) -> Array:
    """As a ufunc's `out=` and `where=`."""
    if isinstance(result, Either) or isinstance(out, Either):
        by_cases(k, lambda own, x: assign_result(k, own, x, mask) is None, out, result)
        return out
    if not isinstance(out, Array) or not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise Unsupported(f"it writes {result.dtype} to an out that cannot take it")
    spent = [result] if isinstance(result, Array) else []
    value = elementwise.cast(k, result, out.dtype)
    masks = [x.node.mask for x in (out, value) if type(getattr(x, "node", None)) is Selection]
    is_same_selection = mask is True and len(masks) == 2 and masks[0] is masks[1]
    if not (is_same_selection and replace_formula(k, out, value)):
        where = None if mask is True else elementwise.broadcast_to(k, mask, out.shape)
        assign(k, out, value, where, spent)
    return out


def assign_element(k: RoutineBuilder, array: Array, address: Integer, value: Any) -> None:
    number = elementwise.as_number(k, elementwise.as_element(k, value, array.dtype))
    writable(k, array)
    memory.store(k, address, number)


def scatter(
    k: RoutineBuilder,
    start: Array,
    offsets: Array,
    value: Any,
    row: str = "",
    shares: Shares | None = None,
) -> None:
    """Write each element so many bytes past that of `start`, in order. A `row` combines them."""
    dtype = start.dtype
    value = (
        elementwise.cast(k, value, dtype)
        if isinstance(value, Array)
        else elementwise.as_element(k, value, dtype)
    )
    source = elementwise.broadcast_to(k, value, start.shape)
    for each in source, offsets:
        if any(x.has_memory and x.node.roots & start.node.roots for x in reachable([each])):
            fusion.give_memory(k, each)
    place = writable(k, start, [source, offsets]).place
    fusion.prepare(k, start.shape, [source, offsets])

    def job(formula: fusion.Formula) -> Job:
        value, more = formula.add(source), {"offset": formula.add(offsets)}
        if row:
            more["combine"] = Expr(row, dtype, (Expr.input(0, dtype), Expr.input(1, dtype)))
        leaves = [*formula.leaves, Leaf("memory", dtype, place)]
        return Job(start.shape, value, leaves, (), shares, more)

    elementwise.spend(k, start.shape, dtype, 24)
    fusion.run(k, start.shape, job)
