"""Kernel code for lines that are shorter than a vector, which a symbolic extent may give."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from kernelwise.backends.cpu.common.strided import EpilogueStore, VectorAccess
from kernelwise.codegen.language.values import Builder, Index, Pointer, Value
from kernelwise.codegen.targets import InstructionSet
from kernelwise.core.arrays.sizes import at_least, is_symbolic


def has_masks(isa: InstructionSet, dtype: np.dtype) -> bool:
    """Whether the CPU has masked loads and stores. AVX2 has none for 8 or 16 bits."""
    return isa.vector_bytes >= (32 if dtype.itemsize >= 4 else 64)


def may_be_below(extent: int, least: int) -> bool:
    """Whether it is, or is symbolic and not known to be long enough. It records no guard."""
    enough = at_least(extent, least)
    return is_symbolic(enough) or not enough


class _PartialAccess(VectorAccess):
    """Touches only the first `active` lanes, and at least one. The others load arbitrary values."""

    active: Value

    def _is_masked(self, start: Pointer, lanes: int) -> bool:
        return self.step == 1 and lanes > 1 and has_masks(start.k.isa, start.dtype)

    def _lanes(self, start: Pointer, stride: Index, lanes: int) -> list[Pointer]:
        """The unused lanes point at the last element."""
        step = self.block.stride if self.block else stride
        last = self.active - 1
        return [start.plus_bytes(start.k.min(lane, last) * step) for lane in range(lanes)]

    def load(self, start: Pointer, stride: Index, lanes: int) -> Value:
        if self.step == 0:
            return super().load(start, stride, lanes)
        if self._is_masked(start, lanes):
            return start.load(0, mask=start.k.first_lanes(self.active, lanes))
        return start.k.join([place.scalar() for place in self._lanes(start, stride, lanes)])

    def store(self, start: Pointer, stride: Index, value: Value) -> None:
        if self._is_masked(start, value.lanes):
            start.store(0, value, start.k.first_lanes(self.active, value.lanes))
            return
        # In reverse, so that the last element's own lane overwrites the unused ones.
        for lane, place in reversed([*enumerate(self._lanes(start, stride, value.lanes))]):
            place.store(0, value.lane(lane))


def partial_accesses(accesses: Sequence[VectorAccess], count: Value) -> tuple[VectorAccess, ...]:
    """The same accesses, for vectors of which only the first `count` lanes lie in the arrays."""
    limited = tuple(_PartialAccess(*access) for access in accesses)
    for access in limited:
        access.active = count
    return limited


def partial_epilogue(epilogue: EpilogueStore, count: Value) -> EpilogueStore:
    return epilogue._replace(arrays=partial_accesses(epilogue.arrays, count))


def by_length(k: Builder, extent: Value, lanes: int, may_be_short: bool) -> Iterator[Value | None]:
    """Emit a branch for a line that fills a vector (None), and for a shorter one (its extent)."""
    if not may_be_short:
        yield None
        return
    with k.when(extent >= lanes):
        yield None
    with k.when(extent < lanes):
        yield extent
