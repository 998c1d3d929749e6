"""Turns arrays that are formulas into nests, and decides which of them must be stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kernelwise.backends.cpu.nest.emit import GATHER
from kernelwise.codegen.language.values import Value
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.expressions import Expr
from kernelwise.frontends.numpy.loops import integers, memory, nests
from kernelwise.frontends.numpy.loops.builder import RoutineBuilder
from kernelwise.frontends.numpy.loops.integers import Integer, typical
from kernelwise.frontends.numpy.loops.nest_plans import Job, Leaf
from kernelwise.frontends.numpy.loops.values import (
    Affine,
    Array,
    Indexing,
    Map,
    Memory,
    Ramp,
    RowProducts,
    Selection,
    Shape,
    Use,
    View,
    leaves,
    reachable,
    same_axes,
)
from kernelwise.ops.elementwise_table import ELEMENTWISE

# An array is stored rather than computed again if it takes more instructions than these.
_CHEAP_TO_REPEAT, _CHEAP_TO_BROADCAST = 14, 3
_LOAD = 2  # instructions, as a load of a whole array counts


def instructions(expr: Expr) -> float:
    def own(node: Expr) -> float:
        count = ELEMENTWISE[node.op].instructions if node.op in ELEMENTWISE else 1
        if node.op == "cast" and node.args[0].dtype.kind == "f" and node.dtype.kind in "iu":
            return 8  # It saturates.
        return 8 if node.op == GATHER else count * (1 + 2 * (node.args[0].dtype.kind == "c"))

    return sum(
        own(node)
        for node in expr.nodes()
        if (node.args and node.args[0].op != "constant") or node.args[1:]
    )


def cost(array: Array) -> float:
    """The instructions that computing a vector of it takes."""
    total = 0.0
    for own in reachable([array]):
        if type(own.node) is Map:
            total += instructions(own.node.expr)
        total += _LOAD * (own.has_memory and own.ndim >= array.ndim and 1 not in own.shape)
    return total


class Formula:
    """Expressions over one list of leaves, along the axes of a shape."""

    def __init__(self, shape: Shape, is_stretched: bool, copies: dict[Array, Array]) -> None:
        self.leaves: list[Leaf] = []
        self.stretches: dict[Integer, None] = {}  # Unless it `is_stretched`, it takes these for 1.
        self.visits: dict[tuple[Array, Indexing], Expr] = {}
        self._shape, self._is_stretched, self._copies = shape, is_stretched, copies
        self._numbers: dict[Any, int] = {}

    def _leaf(self, leaf: Leaf, key: Any) -> Expr:
        if key not in self._numbers:
            self._numbers[key] = len(self.leaves)
            self.leaves.append(leaf)
        return Expr.input(self._numbers[key], leaf.dtype)

    def _argument(self, arg: Any, index: Indexing, is_gathered: bool) -> Expr:
        rank = len(self._shape)
        if type(arg) is not Use:
            return self._leaf(
                Leaf("number", arg.dtype, Affine(arg.value, (0,) * rank)), arg.value.text
            )
        own = [each.through(index, rank) for each in arg.axes]
        for axis, stretch in enumerate(arg.stretches):
            if stretch != 1 and self._is_stretched:
                own[axis] = Affine(0, (stretch,)).through([own[axis]], rank)
            elif stretch != 1:
                self.stretches[stretch] = None
        if is_gathered:
            place = arg.array.node.place.through(own, rank)
            return self._leaf(Leaf("memory", arg.array.dtype, place, arg.array), (GATHER, place))
        return self.add(arg.array, tuple(own))

    def add(self, array: Array, index: Indexing | None = None) -> Expr:
        rank, array = len(self._shape), self._copies.get(array, array)
        index = same_axes(rank) if index is None else index
        if (array, index) in self.visits:
            return self.visits[array, index]
        match node := array.node:
            case Memory() | Ramp():
                kind, place = type(node).__name__.lower(), node.place.through(index, rank)
                expr = self._leaf(Leaf(kind, array.dtype, place, array), (kind, array.dtype, place))
            case View():
                expr = self.add(node.base, tuple(x.through(index, rank) for x in node.axes))
            case _:
                gathers = node.expr.op == GATHER
                args = [
                    self._argument(x, index, gathers and not n) for n, x in enumerate(node.args)
                ]
                expr = node.expr.substitute(args)
        self.visits[array, index] = expr
        return expr

    def places(self) -> list[Affine]:
        return [leaf.place for leaf in self.leaves if leaf.kind == "memory"]

    def is_irregular(self, k: RoutineBuilder) -> Value | bool:
        return integers.either(*(integers.differs(k, each, 1) for each in self.stretches))


def _needed_later(k: RoutineBuilder, inside: dict[Array, None], for_sure: bool) -> list[Array]:
    """The arrays that are needed apart from those `inside` the formula at hand."""
    held = [x for x in leaves([k.in_use(for_sure), k.later]) if isinstance(x, Array)]
    return [*held, *(x for x in memory.alive(k) if x not in inside)]


def _size(shape: Shape) -> int:
    return max(1, typical(integers.product(shape)))


def _repeated(formula: Formula, shape: Shape, shared: set[Array]) -> Array | None:
    """An array in the formula that is better stored first. The outermost comes first."""
    uses = Counter(array for array, _ in formula.visits)
    for array in reversed(uses):
        repeats = uses[array] * _size(shape) / _size(array.shape)
        most = _CHEAP_TO_BROADCAST if repeats > 16 else _CHEAP_TO_REPEAT
        if type(array.node) is Map and (repeats > 1.5 or array in shared) and cost(array) > most:
            return array
    return None


def prepare(
    k: RoutineBuilder, shape: Shape, roots: Sequence[Array], stored: Array | None = None
) -> Formula:
    """Store what should not be computed within the nest. `stored` is being given memory."""
    while True:
        inside = reachable(roots)
        if selected := [x for x in inside if type(x.node) is Selection]:
            selected[-1].node = selected[-1].node.compress()
            continue
        if waiting := [x for x in inside if type(x.node) is RowProducts]:
            give_memory(k, waiting[0])
            continue
        formula = Formula(shape, False, {})
        for root in roots:
            formula.add(root)
        held = [
            x
            for x in leaves([k.in_use(False), k.later])
            if isinstance(x, Array) and x is not stored
        ]
        shared, seen = set[Array](), {stored}
        while held:
            if (array := held.pop()) not in seen:
                seen.add(array)
                if array in inside and type(array.node) is not View:
                    shared.add(array)
                else:
                    held += array.sources()
        if (repeated := _repeated(formula, shape, shared)) is None:
            return formula
        give_memory(k, repeated)


def run(
    k: RoutineBuilder,
    shape: Shape,
    make_job: Callable[[Formula], Job],
    copies: dict[Array, Array] | None = None,
) -> None:
    """An extent that is not known may turn out to be 1, and so broadcast. That gets other code."""
    job = make_job(formula := Formula(shape, False, copies or {}))
    if (irregular := formula.is_irregular(k)) is False:
        nests.run(k, job)
        return
    with k.only_if(k.as_condition(integers.negation(irregular))):
        nests.run(k, job)
    with k.only_if(k.as_condition(irregular), rarely=True):
        nests.run(k, make_job(Formula(shape, True, copies or {})))


def write(
    k: RoutineBuilder,
    source: Array,
    place: Affine,
    copies: dict[Array, Array] | None = None,
    needed: Array | None = None,
) -> None:
    """Store the array there, with no care for what that overwrites."""

    def job(formula: Formula) -> Job:
        value = formula.add(source)
        more = {} if needed is None else {"needed": formula.add(needed)}
        return Job(
            source.shape, value, [*formula.leaves, Leaf("memory", source.dtype, place)], more=more
        )

    run(k, source.shape, job, copies)


def memory_order(shape: Shape, places: Iterable[Affine]) -> Sequence[int]:
    """The order of the axes, if those of these arrays that have them all agree on it."""
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    whole = (x.strides for x in places if all(x.strides[axis] != 0 for axis in axes))
    orders = {tuple(sorted(axes, key=lambda axis: -abs(typical(own[axis])))) for own in whole}
    if len(orders) != 1 or orders == {tuple(axes)}:
        return ()
    return [*(axis for axis in range(len(shape)) if axis not in axes), *orders.pop()]


def give_memory(k: RoutineBuilder, array: Array) -> Memory:
    if type(array.node) is View:
        give_memory(k, array.node.base)
    elif type(array.node) is RowProducts:
        array.node = array.node.compute()
    elif not array.has_memory:
        assert array.scope is k.scopes[-1], "an array must get its memory on every path"
        formula = prepare(k, array.shape, [array], array)
        keeps = getattr(array.node, "order", "C") == "K"
        order = memory_order(array.shape, formula.places()) if keeps else ()
        own = memory.empty(k, array.dtype, array.shape, order)
        write(k, array, own.node.place)
        array.node = own.node
    return array.node  # type: ignore[no-any-return]


def settle(k: RoutineBuilder) -> None:
    """Before a loop or a branch, every array gets memory, so that it has it on every path."""
    k.writes += 1
    while lazy := [x for x in memory.alive(k) if not x.has_memory]:
        array = lazy[-1]
        del lazy  # The arrays that only this one needed must be able to die.
        give_memory(k, array)


def _readers_of(roots: frozenset[int], arrays: Sequence[Array]) -> list[Array]:
    """Those of the arrays that are formulas of this memory."""
    formulas, reading = [x for x in arrays if not x.has_memory], set[Array]()
    for x in reachable(formulas):
        if x.node.roots & roots if x.has_memory else not reading.isdisjoint(x.sources()):
            reading.add(x)
    return [x for x in formulas if x in reading]


def before_writing(k: RoutineBuilder, roots: frozenset[int], sources: Sequence[Array] = ()) -> None:
    """Store each formula that reads what is about to change, unless only `sources` need it."""
    k.written += roots
    while True:
        stale = _readers_of(roots, _needed_later(k, reachable(sources), True))
        if not stale:
            k.writes += 1
            return
        array = max(stale, key=lambda x: len(reachable([x])))
        del stale
        give_memory(k, array)


def as_use(array: Array) -> Use:
    return Use(array, same_axes(array.ndim), ())


def copy_of(k: RoutineBuilder, array: Array, order: str = "K") -> Array:
    node = Map(Expr.input(0, array.dtype), [as_use(array)], order)
    return Array(k, array.dtype, array.shape, node)


def ramp(k: RoutineBuilder, shape: Shape, place: Affine) -> Array:
    return Array(k, int64, shape, Ramp(place))
