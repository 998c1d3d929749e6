"""Kernel code that finds set lanes, and walks lines a vector at a time."""

from collections.abc import Iterator

from kernelwise.backends.cpu.common.partial_vectors import by_length
from kernelwise.codegen.language.values import Builder, Index, Value
from kernelwise.core.arrays.dtypes import int64


def lane_bits(mask: Value) -> Value:
    """An int64 with a bit for each lane of a bool vector, the first lane lowest."""
    k, packed = mask.k, f"i{mask.lanes}"
    bits = k.instruction(f"bitcast {mask.typed} to {packed}")
    return k.emit(int64, 1, f"{'zext' if mask.lanes < 64 else 'bitcast'} {packed} {bits} to i64")


def each_once(k: Builder, start: Index, stop: Value, lanes: int) -> Iterator[tuple[Value, int]]:
    """Loop over whole vectors and then single elements. It yields a position and its lanes."""
    whole = stop - ((stop - start) & (lanes - 1))
    yield from ((at, lanes) for at in k.range(start, whole, lanes))
    yield from ((at, 1) for at in k.range(whole, stop))


def with_overlap(k: Builder, start: Index, stop: Value, lanes: int) -> Iterator[tuple[Value, int]]:
    """As `each_once`, but the last vector moves back to fit, unless the range is too short."""
    for short in by_length(k, stop - start, lanes, may_be_short=True):
        step = lanes if short is None else 1
        yield from ((k.min(at, stop - step), step) for at in k.range(start, stop, step))
