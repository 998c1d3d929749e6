"""Kernel code for a nest of loops that stores an expression, reduces it, or scatters it.

One of the loops takes vectors. Threads share out the trips of the first loops, which are its units.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import count, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from kernelwise.backends.cpu.nest import elements, lengths
from kernelwise.codegen import lower_expression
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value, Variable
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.expressions import Expr

GATHER = "gather"
"""An op that reads its first argument, an input, so many bytes further on as its second says."""

Places = list[Any]  # of each access: a `Pointer` for memory, and else a `Value`

_STREAMS = 8  # the rows that are read side by side, where the vectors run across a reduction


class Access(NamedTuple):
    """An input or the output. The strides of memory are in bytes, and None is a run-time one."""

    kind: Literal["memory", "ramp", "number"]  # A ramp's value is what its address would be.
    dtype: np.dtype
    strides: tuple[int | None, ...]


class Nest(NamedTuple):
    extents: tuple[int | None, ...]  # the outermost first
    kept: int  # the loops after so many are reduced
    vector: int  # the loop that takes vectors
    widths: tuple[int, ...]  # it takes each of these while it can, and the last is 1
    value: Expr
    accesses: tuple[Access, ...]  # the inputs, and then the output
    combine: Expr | None = None  # of a total and a value, in a reduction or a scatter
    start: Expr | None = None  # a reduction's total of nothing
    offset: Expr | None = None  # a scatter's, in bytes
    needed: Expr | None = None  # where this is false, the output holds the value already
    in_blocks: bool = False  # the first reduced loop is cut, and the output holds partial totals
    rows: int = 1  # of the first loop, that are one unit and are reduced side by side
    spans: int = 1  # so many loops count the units together, as if they were one
    cut: int = 0  # If set, the first loop counts this one's shares. They are a power of two.


class ByRows(NamedTuple):
    """Nests that take turns on each block of rows, which is then read from the cache.

    The rows are the first loop of each nest but the last, which reduces them. It adds to one total
    for each share of the rows, so its bits do not depend on the threads. A unit is one share.
    """

    nests: tuple[Nest, ...]
    rows: int  # of a block


class Operand(NamedTuple):
    origin: Value  # an address, or the number itself
    strides: Sequence[Index]


def _identical(a: Index, b: int) -> bool:
    return isinstance(a, int) and a == b


class _Emitter:
    def __init__(
        self, k: KernelBuilder, nest: Nest, extents: Sequence[Index], operands: Sequence[Operand]
    ) -> None:
        self._k, self._nest, self._operands = k, nest, operands
        self._ranges: list[tuple[Index, Index]] = [(0, extent) for extent in extents]
        self._dtype, self._lanes = nest.accesses[-1].dtype, 1
        self._hoisted: dict[Expr, Value] = {}
        self._other_rows: Sequence[Value] = ()  # that are reduced with this one, counted from it
        self._resumes: Value | bool = False  # whether the output holds a total so far

    def _moved(self, places: Places, axis: int, at: Value) -> Places:
        def moved(place: Pointer | Value, stride: Index) -> Pointer | Value:
            if _identical(stride, 0):
                return place
            return (
                place.plus_bytes(at * stride) if isinstance(place, Pointer) else place + at * stride
            )

        return [moved(x, own.strides[axis]) for x, own in zip(places, self._operands, strict=True)]

    def _read(self, place: Pointer | Value, number: int) -> Value:
        access, stride = self._nest.accesses[number], self._stride(number)
        if isinstance(place, Pointer):
            return elements.load(place, access.dtype, stride, self._lanes)
        if _identical(stride, 0) or self._lanes == 1:
            return place
        return place + self._k.vector(range(self._lanes), int64) * stride

    def _stride(self, number: int) -> Index:
        strides = self._operands[number].strides
        return strides[self._nest.vector] if strides else 0

    def _each_lane(self, place: Pointer, number: int, offset: Value) -> Iterator[Pointer]:
        for lane in range(self._lanes):
            yield place.plus_bytes(offset.lane(lane) + self._stride(number) * lane)

    def _gather(self, place: Pointer, number: int, offset: Value) -> Value:
        if offset.lanes == 1:
            return self._read(place.plus_bytes(offset), number)
        dtype = self._nest.accesses[number].dtype
        lanes = [elements.load(each, dtype) for each in self._each_lane(place, number, offset)]
        return elements.each_part(lambda *each: self._k.join(each), dtype, *lanes)

    def _evaluate(
        self, expr: Expr, places: Places, values: dict[Expr, Value], fixed: int = -1
    ) -> None:
        """Add the nodes to `values`. With `fixed`, only those that loops from there leave alone."""

        def is_ready(node: Expr) -> bool:
            if node.op != "input":
                return all(arg in values for arg in node.args)
            strides = self._operands[node.value].strides
            return fixed < 0 or all(_identical(stride, 0) for stride in strides[fixed:])

        # These nodes are computed as a whole, so their first arguments get no values of their own.
        compared = lengths.comparisons(expr)
        inner = {node.args[0] for node in expr.nodes() if node.op == GATHER or node in compared}
        for node in expr.nodes():
            if node in values or node in inner:
                continue
            if node in compared:
                length, limit = node.args
                if all(x in values for x in (*length.args, limit)):
                    sides = [values[x] for x in length.args]
                    values[node] = lengths.compare(node.op, sides, values[limit])
            elif node.op == GATHER and fixed < 0:
                number = node.args[0].value
                values[node] = self._gather(places[number], number, values[node.args[1]])
            elif is_ready(node):
                known = {arg: values[arg] for arg in node.args}
                read: Callable[[int], Value] = lambda n: self._read(places[n], n)  # noqa: E731
                values[node] = lower_expression.evaluate(self._k, node, read, known)

    def _value(self, expr: Expr, places: Places, values: dict[Expr, Value]) -> Value:
        self._evaluate(expr, places, values)
        return values[expr]

    def _loops(self, places: Places, first: int, stop: int) -> Iterator[Places]:
        """Emit these loops. Their body is emitted once for each width of vector."""
        k, nest = self._k, self._nest
        if first == stop:
            yield places
        elif first != nest.vector:
            for at in k.range(*self._ranges[first]):
                yield from self._loops(self._moved(places, first, at), first + 1, stop)
        else:
            (low, high), self._hoisted = self._ranges[first], {}
            self._evaluate(nest.value, places, self._hoisted, first)
            for self._lanes in nest.widths:
                end = low + (high - low & -self._lanes)
                for at in k.range(low, end, self._lanes):
                    yield from self._loops(self._moved(places, first, at), first + 1, stop)
                low = end

    def _store(self, place: Pointer, value: Value) -> None:
        elements.store(place, self._dtype, value, self._stride(-1), self._lanes)

    def _combined(self, total: Value, value: Value) -> Value:
        assert self._nest.combine
        return elements.evaluate(self._k, self._nest.combine, total, value)

    def _write(self, places: Places) -> None:
        nest, values, dtype = self._nest, dict(self._hoisted), self._dtype
        if nest.needed:
            with self._k.when(self._value(nest.needed, places, values).any()):
                self._store(places[-1], self._value(nest.value, places, values))
        elif nest.offset:
            value, offset = (self._value(x, places, values) for x in (nest.value, nest.offset))
            for number, place in enumerate(self._each_lane(places[-1], -1, offset)):
                own = elements.lane(value, dtype, number)
                own = self._combined(elements.load(place, dtype), own) if nest.combine else own
                elements.store(place, dtype, own)
        else:
            self._store(places[-1], self._value(nest.value, places, values))

    def _nothing(self, lanes: int) -> Value:
        assert self._nest.start
        return elements.spread(elements.evaluate(self._k, self._nest.start), self._dtype, lanes)

    def _accumulate(self, total: Variable, places: Places) -> None:
        nest, values = self._nest, dict(self._hoisted) if self._nest.rows == 1 else {}
        is_sum = nest.combine and nest.combine.op == "add" and self._dtype.kind == "f"
        if is_sum and nest.value.op == "multiply" and self._dtype.itemsize > 2:
            a, b = (self._value(factor, places, values) for factor in nest.value.args)
            total.value = self._k.fma(a, b, total.value)
        else:
            total.value = self._combined(total.value, self._value(nest.value, places, values))

    def _narrowed(self, total: Value, lanes: int, wanted: int) -> Value:
        while lanes > wanted:
            lanes //= 2
            halves = (range(start, start + lanes) for start in (0, lanes))
            low, high = (
                elements.each_part(lambda x, own=own: x.shuffle(own), self._dtype, total)
                for own in halves
            )
            total = self._combined(low, high)
        return total

    def _at_rows(self, places: Places, first: Value, end: Index) -> Places:
        """Where fewer rows are left than the nest takes at once, the last is reduced again."""
        self._other_rows = [self._k.min(end - 1 - first, row) for row in range(1, self._nest.rows)]
        return self._moved(places, 0, first)

    def _each_row(self, places: Places) -> list[Places]:
        return [places, *(self._moved(places, 0, row) for row in self._other_rows)]

    def _reduce_along_vectors(self, places: Places) -> None:
        nest, count = self._nest, 1 + len(self._other_rows)
        rows = [{n: self._k.variable(self._nothing(n)) for n in nest.widths} for _ in range(count)]
        for inner in self._loops(places, nest.kept, len(nest.extents)):
            for totals, own in zip(rows, self._each_row(inner), strict=True):
                self._accumulate(totals[self._lanes], own)
        for totals, own in zip(rows, self._each_row(places), strict=True):
            total = totals[nest.widths[0]].value
            for lanes, width in pairwise(nest.widths):
                total = self._combined(self._narrowed(total, lanes, width), totals[width].value)
            if self._resumes is True:
                total = self._combined(elements.load(own[-1], self._dtype), total)
            elements.store(own[-1], self._dtype, total)

    def _reduce_across_vectors(self, places: Places) -> None:
        k, rows = self._k, self._each_row(places)
        totals = [k.variable(self._nothing(self._lanes)) for _ in rows]
        if self._resumes is not False:
            with nullcontext() if self._resumes is True else k.when(self._resumes):
                for total, own in zip(totals, rows, strict=True):
                    total.value = self._read(own[-1], -1)
        for inner in self._loops(places, self._nest.kept, len(self._nest.extents)):
            for total, own in zip(totals, self._each_row(inner), strict=True):
                self._accumulate(total, own)
        for total, own in zip(totals, rows, strict=True):
            self._store(own[-1], total.value)

    def _reduce_in_blocks(self, places: Places, outermost: int) -> None:
        k, nest = self._k, self._nest
        extent = self._ranges[nest.kept][1]
        for outer in self._loops(places, outermost, nest.vector):
            for first in k.range(0, k.max(k.index(extent), 1), _STREAMS):
                self._ranges[nest.kept] = first, k.min(first + _STREAMS, extent)
                self._resumes = first != 0
                for inner in self._loops(outer, nest.vector, nest.kept):
                    self._reduce_across_vectors(inner)

    def _emit_from(self, places: Places, outermost: int) -> None:
        nest = self._nest
        if nest.in_blocks:
            self._reduce_in_blocks(places, outermost)
            return
        for inner in self._loops(places, outermost, nest.kept):
            if not nest.start:
                self._write(inner)
            elif nest.vector < nest.kept:
                self._reduce_across_vectors(inner)
            else:
                self._reduce_along_vectors(inner)

    def _origins(self) -> Places:
        each = zip(self._nest.accesses, self._operands, strict=True)
        return [Pointer.at(x.origin) if own.kind == "memory" else x.origin for own, x in each]

    def add_rows(self, begin: Index, end: Index) -> None:
        """Add these trips of the first reduced loop to the totals in the output."""
        self._ranges[self._nest.kept], self._resumes = (begin, end), True
        self.emit(*self._ranges[0])

    def emit(self, begin: Index, end: Index) -> None:
        """Emit these trips of the first loop."""
        k, nest, places = self._k, self._nest, self._origins()
        if nest.cut:
            shift, extent = k.index(self._ranges[0][1]).trailing_zeros(), self._ranges[nest.cut][1]
            for share in k.range(begin, end):
                self._ranges[nest.cut] = share * extent >> shift, (share + 1) * extent >> shift
                self._emit_from(self._moved(places, 0, share), 1)
        elif nest.rows > 1:
            for first in k.range(begin, end, nest.rows):
                self._emit_from(self._at_rows(places, first, end), 1)
        else:
            self._ranges[0] = begin, end
            self._emit_from(places, 0)

    def emit_units(self, begin: Value, end: Value) -> None:
        k, rows, last = self._k, self._nest.rows, self._nest.spans - 1
        extents = [extent for _, extent in self._ranges]
        if not last:
            self.emit(*(begin * rows, k.min(end * rows, extents[0])) if rows > 1 else (begin, end))
            return
        places, length = self._origins(), k.max(k.index(extents[last]), 1)
        for line in k.range(begin // length, (end + length - 1) // length):
            self._ranges[last] = k.max(begin - line * length, 0), k.min(end - line * length, length)
            own, rest = places, line
            for axis in range(last - 1, 0, -1):
                own, rest = self._moved(own, axis, rest % extents[axis]), rest // extents[axis]
            self._emit_from(self._at_rows(own, rest * rows, extents[0]), last)


def emit_inline(
    k: KernelBuilder, nest: Nest, extents: Sequence[Index], operands: Sequence[Operand]
) -> None:
    _Emitter(k, nest, extents, operands).emit(0, extents[0])


def _parameters(
    k: KernelBuilder, nest: Nest, numbers: Iterator[int]
) -> tuple[list[Index], list[Operand]]:
    """The words are the run-time extents, and then each access's origin and run-time strides.

    An origin takes two words.
    """

    def sizes(known: Sequence[int | None]) -> list[Index]:
        return [k.parameters.scalar(next(numbers)) if n is None else n for n in known]

    extents, operands = sizes(nest.extents), []
    for access in nest.accesses:
        dtype = access.dtype if access.kind == "number" else int64
        origin, _ = elements.load(k.parameters + next(numbers), dtype), next(numbers)
        operands.append(Operand(origin, sizes(access.strides)))
    return extents, operands


def _emit_by_rows(k: KernelBuilder, work: ByRows) -> None:
    """After the nests' words come the count of shares, and the distance between their totals."""
    numbers, last = count(), work.nests[-1]
    *others, (extents, operands) = [_parameters(k, nest, numbers) for nest in work.nests]
    shares, pitch = (k.parameters.scalar(next(numbers)) for _ in range(2))
    rows = extents[last.kept]
    for share in k.range(k.begin, k.end):
        totals = operands[-1]._replace(origin=operands[-1].origin + share * pitch)
        stop = (share + 1) * rows // shares
        for first in k.range(share * rows // shares, stop, work.rows):
            end = k.min(first + work.rows, stop)
            for nest, given in zip(work.nests, others, strict=False):
                _Emitter(k, nest, *given).emit(first, end)
            _Emitter(k, last, extents, [*operands[:-1], totals]).add_rows(first, end)


def nest_kernel(k: KernelBuilder, work: Nest | ByRows) -> None:
    if isinstance(work, ByRows):
        _emit_by_rows(k, work)
    else:
        _Emitter(k, work, *_parameters(k, work, count())).emit_units(k.begin, k.end)
