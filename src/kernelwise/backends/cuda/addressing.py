"""Kernel code that finds elements, and moves them in packs of neighbours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelwise.codegen.language.gpu import GpuBuilder, Memory
from kernelwise.codegen.language.values import Index, Value
from kernelwise.codegen.lower_expression import evaluate
from kernelwise.codegen.maths import casts
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.system.locks import cached_property


class Loop(NamedTuple):
    extent: Any  # an int or a divisor
    strides: tuple[Any, ...]  # in bytes for each array, and then the steps of any coordinates


class Access(NamedTuple):
    dtype: np.dtype
    alignment: int  # of each pack if its elements are neighbours, else of each element
    step: Any  # bytes from one element of a pack to the next; None if each is found apart
    uniform: bool  # it has one element for the whole launch

    @property
    def singly(self) -> Access:
        """For an element that need not be the first of a pack."""
        return self._replace(alignment=min(self.alignment, self.dtype.itemsize))


def is_zero(number: Any) -> bool:
    return isinstance(number, int) and number == 0


def moved(offsets: Sequence[Index], distance: Index, strides: Sequence[Any]) -> list[Index]:
    return [
        offset if is_zero(stride) or is_zero(distance) else offset + distance * stride
        for offset, stride in zip(offsets, strides, strict=True)
    ]


def walk(
    k: GpuBuilder, loops: Sequence[Loop], index: Index, starts: Sequence[Index]
) -> list[Index]:
    """The offsets at a turn of the nested loops."""
    offsets = list(starts)
    for loop in reversed(loops[1:]):
        index, turn = k.divmod(index, loop.extent)
        offsets = moved(offsets, turn, loop.strides)
    return moved(offsets, index, loops[0].strides) if loops else offsets


class Pack:
    """Where a thread's neighbouring elements are. `find(lane)` gives every array's offset."""

    def __init__(self, lanes: int, find: Callable[[int], Sequence[Index]]) -> None:
        self.lanes, self._find = lanes, find
        self._found = {0: find(0)}

    def offset(self, array: int, lane: int = 0) -> Index:
        if lane not in self._found:
            self._found[lane] = self._find(lane)
        return self._found[lane][array]


class Array:
    """Loads and stores carried values, as `casts` has them."""

    def __init__(self, k: GpuBuilder, number: int, access: Access) -> None:
        self._number, self._access = number, access
        self._carrier = casts.carrier(access.dtype)
        self._memory = k.memory(number)
        self._element = None
        if access.uniform:
            self._element = k.only_element(number, self._carrier, access.alignment)

    @cached_property
    def _neighbours(self) -> bool:
        step = self._access.step
        return isinstance(step, int) and step == self._carrier.itemsize

    def _place(self, pack: Pack, lane: int) -> Memory:
        step = self._access.step
        if step is None or not lane:
            return self._memory.at(pack.offset(self._number, lane))
        return self._memory.at(pack.offset(self._number)).at(lane * step)

    def load(self, pack: Pack) -> list[Value]:
        carrier, alignment = self._carrier, self._access.alignment
        if self._element is not None:
            return [self._element] * pack.lanes
        if self._neighbours:
            return self._place(pack, 0).load(carrier, pack.lanes, alignment)
        if is_zero(self._access.step):
            return self._place(pack, 0).load(carrier, 1, alignment) * pack.lanes
        places = (self._place(pack, lane) for lane in range(pack.lanes))
        return [place.load(carrier, 1, alignment)[0] for place in places]

    def store(self, pack: Pack, values: Sequence[Value]) -> None:
        if self._neighbours:
            self._place(pack, 0).store(values, self._access.alignment)
            return
        for lane, value in enumerate(values):
            self._place(pack, lane).store([value], self._access.alignment)


def arrays_of(k: GpuBuilder, accesses: Sequence[Access]) -> list[Array]:
    """The last is the output, which is in memory even if it has one element."""
    *inputs, output = accesses
    return [Array(k, *each) for each in enumerate((*inputs, output._replace(uniform=False)))]


def loads(expr: Expr, arrays: Sequence[Array], pack: Pack) -> dict[int, list[Value]]:
    return {node.value: arrays[node.value].load(pack) for node in expr.inputs()}


def computed(k: GpuBuilder, expr: Expr, inputs: dict[int, list[Value]], lanes: int) -> list[Value]:
    return [
        evaluate(k, expr, {i: each[lane] for i, each in inputs.items()}.__getitem__)
        for lane in range(lanes)
    ]


def finish(
    k: GpuBuilder, ending: Expr, totals: list[Value], arrays: Sequence[Array], pack: Pack
) -> None:
    """Store an epilogue of the totals. `arrays` are its other inputs, and then the output."""
    others = {n.value: arrays[n.value - 1].load(pack) for n in ending.inputs() if n.value}
    arrays[-1].store(pack, computed(k, ending, {0: totals} | others, pack.lanes))
