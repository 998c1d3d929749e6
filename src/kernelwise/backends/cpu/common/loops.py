"""Kernel code for loops over a launch's units of work, and for the addresses in them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Builder, Index, Pointer, Value
from kernelwise.core.arrays.sweep import Axis


def each_unit(k: KernelBuilder, counts: Sequence[Value]) -> Iterator[list[Value]]:
    """Loop over the launch's units, as coordinates in a grid. The last varies fastest."""
    for unit in k.range(k.begin, k.end):
        yield unravel_index(unit, counts[1:])


def unravel_index(number: Value, extents: Sequence[Index]) -> list[Value]:
    """A flat index as coordinates in a grid, given all the grid's extents but the first."""
    k, place, rest = number.k, [], number.bits
    for extent in reversed(extents):
        place.append((rest % k.index(extent).bits).view(number.dtype))
        rest //= k.index(extent).bits
    return [rest.view(number.dtype), *reversed(place)]


def tile_starts(k: Builder, extent: Index, width: Index) -> Iterator[Value]:
    """Loop over tile starts. The last tile is moved back to fit, so `extent` must be >= `width`."""
    for start in k.range(0, extent, width):
        exact = isinstance(extent, int) and isinstance(width, int) and extent % width == 0
        yield start if exact else k.min(start, k.index(extent) - width)


def strided_offset(k: Builder, place: Sequence[Index], strides: Sequence[Index]) -> Value:
    """The dot product of coordinates and strides."""
    pairs = zip(place, strides, strict=True)
    terms = (k.index(at) * stride for at, stride in pairs if isinstance(stride, Value) or stride)
    return sum(terms, start=k.index(0))


def pointers_at(
    places: Sequence[Pointer], at: Sequence[Index], strides: Iterable[Sequence[Index]]
) -> list[Pointer]:
    """Each array's pointer at these coordinates, given each array's strides in bytes."""
    return [
        place.plus_bytes(strided_offset(place.k, at, own))
        for place, own in zip(places, strides, strict=False)
    ]


def strides_by_array(axes: Sequence[Axis]) -> Iterable[Sequence[Any]]:
    """Regroup the axes' strides by array, as `moved` takes them."""
    return zip(*(axis.strides for axis in axes), strict=True) if axes else repeat(())


def nested_loops(k: Builder, extents: Sequence[Index]) -> Iterator[list[Value]]:
    """Emit one nested loop per extent, and yield their indices."""
    if not extents:
        yield []
        return
    for index in k.range(extents[0]):
        for rest in nested_loops(k, extents[1:]):
            yield [index, *rest]
