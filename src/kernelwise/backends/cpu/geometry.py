"""Run-time numbers by name: a launch flattens a tree of them, and the kernel reads it back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, repeat
from typing import Any

from kernelwise.backends.cpu.declare import target
from kernelwise.codegen.builder import KernelBuilder
from kernelwise.codegen.compiler import Code, compiled
from kernelwise.codegen.values import Index, Pointer, Value
from kernelwise.core.plan import Launch, Place, pacing
from kernelwise.core.sweep import Axis


class Fixed(int):
    """A number among the run-time ones that is part of the code."""


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    items = [
        _mapped(function, item)
        if isinstance(item, tuple)
        else item
        if type(item) is Fixed
        else function(item)
        for item in tree
    ]
    return tuple.__new__(type(tree), items)


def _reading(k: KernelBuilder, kernel: Callable[..., None], style: Any, skeleton: Any) -> None:
    numbers = count()
    kernel(k, style, _mapped(lambda _: k.geometry.scalar(next(numbers)), skeleton))


def launch(
    kernel: Callable[..., None],
    style: Any,
    sizes: Any,
    places: Sequence[Place],
    units: int,
    seconds: float,
    threads: int,
    scratch: int = 0,
) -> Launch:
    """Of `kernel(k, style, sizes)`: `style` is part of the code, `sizes` are run-time values."""
    numbers: list[int] = []
    code = compiled(_reading, target(), kernel, style, _mapped(numbers.append, sizes))
    return paced(code, places, tuple(numbers), units, seconds, threads, scratch)


def paced(
    code: Code,
    places: Iterable[Place],
    geometry: tuple[int, ...],
    units: int,
    seconds: float,
    threads: int,
    scratch: int,
) -> Launch:
    """`seconds` is a guess at how long it takes on one thread."""
    chunk, brief = pacing(units, seconds, threads)
    return Launch(
        code.address,
        tuple(places),
        geometry,
        units,
        chunk,
        threads,
        scratch,
        brief,
        None,
        code.owner,
    )


def each_unit(k: KernelBuilder, counts: Sequence[Value]) -> Iterator[list[Value]]:
    """Loop over the launch's units, as coordinates in a grid. The last varies fastest."""
    for unit in k.range(k.begin, k.end):
        yield unravelled(unit, counts[1:])


def unravelled(number: Value, extents: Sequence[Index]) -> list[Value]:
    """Its coordinates in a grid, given all the grid's extents but the first."""
    k, place, rest = number.k, [], number.bits
    for extent in reversed(extents):
        place.append((rest % k.index(extent).bits).view(number.dtype))
        rest //= k.index(extent).bits
    return [rest.view(number.dtype), *reversed(place)]


def overlapping(k: KernelBuilder, extent: Index, width: Index) -> Iterator[Value]:
    """The starts of whole tiles that cover an extent of at least one: the last may overlap."""
    for start in k.range(0, extent, width):
        exact = isinstance(extent, int) and isinstance(width, int) and extent % width == 0
        yield start if exact else k.min(start, k.index(extent) - width)


def offset(k: KernelBuilder, place: Sequence[Index], strides: Sequence[Index]) -> Value:
    pairs = zip(place, strides, strict=True)
    terms = (k.index(at) * stride for at, stride in pairs if isinstance(stride, Value) or stride)
    return sum(terms, start=k.index(0))


def moved(
    places: Sequence[Pointer], at: Sequence[Index], strides: Iterable[Sequence[Index]]
) -> list[Pointer]:
    """Each array's pointer at these coordinates, given each array's strides in bytes."""
    return [
        place.plus_bytes(offset(place.k, at, own))
        for place, own in zip(places, strides, strict=False)
    ]


def along(axes: Sequence[Axis]) -> Iterable[Sequence[Any]]:
    """Each array's strides along the axes, for `moved`."""
    return zip(*(axis.strides for axis in axes), strict=True) if axes else repeat(())


def grid(k: KernelBuilder, extents: Sequence[Index]) -> Iterator[list[Value]]:
    """Nested loops, as one."""
    if not extents:
        yield []
        return
    for index in k.range(extents[0]):
        for rest in grid(k, extents[1:]):
            yield [index, *rest]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_within(n: int) -> int:
    return 1 << max(1, n).bit_length() - 1


def even_block(extent: int, largest: int, multiple: int = 1) -> int:
    """The size of the fewest equal blocks of about `largest` at most that cover an extent."""
    block = ceil_div(extent, ceil_div(extent, max(1, largest)))
    return min(extent, ceil_div(block, multiple) * multiple)
