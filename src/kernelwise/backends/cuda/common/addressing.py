"""Kernel code that computes offsets, and loads and stores packs.

A pack is the consecutive elements that one thread handles together. Each is a lane of the pack.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelwise.codegen.language.gpu import GpuBuilder, Memory
from kernelwise.codegen.language.values import Index, Value
from kernelwise.codegen.lower_expression import evaluate
from kernelwise.codegen.maths import casts
from kernelwise.core.arrays.expressions import Expr
from kernelwise.runtime.parameters import Dynamic, Number

_Loaded = dict[int, list[Value]]  # the lanes of each input of an expression


class Loop(NamedTuple):
    extent: Number  # a `Static` or a `Divisor`
    strides: Dynamic[tuple[Any, ...]]  # in bytes for each array, then the steps of any coordinates


class Access(NamedTuple):
    """How a kernel reads or writes one array."""

    dtype: np.dtype
    alignment: int  # of each pack if it is contiguous, else of each element
    step: Number  # bytes from one lane to the next; None if each lane has its own offset
    uniform: bool  # the whole launch reads a single element

    @property
    def per_element(self) -> Access:
        """The same access for an element that need not be the first of a pack."""
        return self._replace(alignment=min(self.alignment, self.dtype.itemsize))


def is_zero(number: Any) -> bool:
    return isinstance(number, int) and number == 0


def advance(offsets: Sequence[Index], distance: Index, strides: Sequence[Any]) -> list[Index]:
    return [
        offset if is_zero(stride) or is_zero(distance) else offset + distance * stride
        for offset, stride in zip(offsets, strides, strict=True)
    ]


def offsets_at(
    k: GpuBuilder, loops: Sequence[Loop], index: Index, starts: Sequence[Index]
) -> list[Index]:
    """Returns the offsets at iteration `index` of the loop nest, whose last loop is innermost."""
    offsets = list(starts)
    for loop in reversed(loops[1:]):
        index, position = k.divmod(index, loop.extent)
        offsets = advance(offsets, position, loop.strides)
    return advance(offsets, index, loops[0].strides) if loops else offsets


class Pack:
    """The location of a pack. `find(lane)` computes that lane's offset in every array."""

    def __init__(self, lanes: int, find: Callable[[int], Sequence[Index]]) -> None:
        self.lanes, self._find = lanes, find
        self._found = {0: find(0)}

    @staticmethod
    def at(offsets: Sequence[Index], lanes: int = 1) -> Pack:
        return Pack(lanes, lambda _: offsets)

    def offset(self, array: int, lane: int = 0) -> Index:
        if lane not in self._found:
            self._found[lane] = self._find(lane)
        return self._found[lane][array]


class Array:
    """Loads and stores one array's packs, in the dtype that `casts.carrier` gives."""

    def __init__(self, k: GpuBuilder, number: int, access: Access) -> None:
        self._number, self._access = number, access
        self._carrier = casts.carrier(access.dtype)
        self._contiguous = isinstance(access.step, int) and access.step == self._carrier.itemsize
        self._memory = k.memory(number)
        self._element = None
        if access.uniform:
            self._element = k.load_scalar(number, self._carrier, access.alignment)

    def _address(self, pack: Pack, lane: int) -> Memory:
        step = self._access.step
        if step is None or not lane:
            return self._memory.at(pack.offset(self._number, lane))
        return self._memory.at(pack.offset(self._number)).at(lane * step)

    def load(self, pack: Pack) -> list[Value]:
        carrier, alignment = self._carrier, self._access.alignment
        if self._element is not None:
            return [self._element] * pack.lanes
        if self._contiguous:
            return self._address(pack, 0).load(carrier, pack.lanes, alignment)
        if is_zero(self._access.step):
            return self._address(pack, 0).load(carrier, 1, alignment) * pack.lanes
        addresses = (self._address(pack, lane) for lane in range(pack.lanes))
        return [address.load(carrier, 1, alignment)[0] for address in addresses]

    def store(self, pack: Pack, values: Sequence[Value]) -> None:
        if self._contiguous:
            self._address(pack, 0).store(values, self._access.alignment)
            return
        for lane, value in enumerate(values):
            self._address(pack, lane).store([value], self._access.alignment)


def arrays_of(k: GpuBuilder, accesses: Sequence[Access]) -> list[Array]:
    """The last access is the output, which is never passed by value."""
    *inputs, output = accesses
    return [Array(k, *each) for each in enumerate((*inputs, output._replace(uniform=False)))]


def load_inputs(expr: Expr, arrays: Sequence[Array], pack: Pack) -> _Loaded:
    return {node.value: arrays[node.value].load(pack) for node in expr.inputs()}


def eval_lanes(k: GpuBuilder, expr: Expr, inputs: _Loaded, lanes: int) -> list[Value]:
    return [
        evaluate(k, expr, {i: each[lane] for i, each in inputs.items()}.__getitem__)
        for lane in range(lanes)
    ]


def store_epilogue(
    k: GpuBuilder, epilogue: Expr, totals: list[Value], arrays: Sequence[Array], pack: Pack
) -> None:
    """The totals are the epilogue's input 0. `arrays` are its other inputs, then the output."""
    others = {n.value: arrays[n.value - 1].load(pack) for n in epilogue.inputs() if n.value}
    arrays[-1].store(pack, eval_lanes(k, epilogue, {0: totals} | others, pack.lanes))
