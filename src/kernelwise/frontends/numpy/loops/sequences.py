"""What a compiled `for` can go over: ranges and arrays, and their pairings and reversals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from kernelwise.frontends.numpy.loops import indexing, integers, memory, shapes
from kernelwise.frontends.numpy.loops.builder import Failure, RoutineBuilder
from kernelwise.frontends.numpy.loops.elementwise import as_int
from kernelwise.frontends.numpy.loops.fusion import give_memory
from kernelwise.frontends.numpy.loops.integers import Int, Integer, is_at_least
from kernelwise.frontends.numpy.loops.values import Array
from kernelwise.frontends.numpy.python.outside import Unsupported


class Indexed:
    """It has an item at each position below all of its `limits`, which may be negative."""

    def __init__(self, limits: Sequence[Integer], item: Callable[[Integer], Any]) -> None:
        self.limits, self.item = limits, item

    def length(self, k: RoutineBuilder) -> Integer:
        return integers.maximum(k, reduce(partial(integers.minimum, k), self.limits), 0)


class Range(Indexed):
    def __init__(self, k: RoutineBuilder, *given: Any) -> None:
        numbers = [as_int(k, n) for n in given]
        start, stop, step = self.range_arguments = (
            (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
        )
        is_zero = integers.negation(integers.differs(k, step, 0))
        k.fail_if(is_zero, Failure(ValueError, "range() arg 3 must not be zero"))
        is_down = integers.is_less(k, step, 0)
        distance, size = (integers.select(k, is_down, -n, n) for n in (stop - start, step))

        def item(at: Integer) -> Integer:
            value = start + at * step
            if step in (1, -1) or not isinstance(at, Int):
                return value
            # The position's own bound has a division in it, which says little.
            ends, rising = integers.bounds(start) + integers.bounds(stop), is_at_least(step, 0)
            lows, highs = (
                ([(start,)], [(stop - 1,)])
                if rising
                else ([(stop + 1, start)], [(start, stop - 1)])
            )
            if is_down is True:
                lows, highs = [(stop + 1,)], [(start,)]
            return integers.atom(
                integers.value_of(k, value),
                min(ends),
                max(ends),
                integers.typical(value),
                lows,
                highs,
            )

        super().__init__([indexing.trips(k, distance, integers.maximum(k, size, 1))], item)


def _row(k: RoutineBuilder, array: Array, at: Integer) -> Any:
    if array.ndim > 1:
        return shapes.row(k, array, at)
    origin, (stride,) = give_memory(k, array).place
    return memory.load(k, array.dtype, origin + at * stride)


def indexed(k: RoutineBuilder, value: Any) -> Indexed | None:
    if isinstance(value, range):
        return Range(k, value.start, value.stop, value.step)
    if isinstance(value, Array):
        if not value.ndim:
            raise Unsupported("it iterates over an array with no axes")
        return Indexed(value.shape[:1], partial(_row, k, value))
    return value if isinstance(value, Indexed) else None


def enumerated(k: RoutineBuilder, own: Indexed, start: Any = 0) -> Indexed:
    first = as_int(k, start)
    return Indexed(own.limits, lambda at: (first + at, own.item(at)))


def zipped(k: RoutineBuilder, *parts: Indexed, strict: bool = False) -> Indexed:
    for other in parts[1:] if strict else ():
        k.retry_if(integers.differs(k, parts[0].length(k), other.length(k)))
    limits = dict.fromkeys(limit for own in parts for limit in own.limits)
    return Indexed([*limits], lambda at: tuple(own.item(at) for own in parts))


def reverse(k: RoutineBuilder, own: Indexed) -> Indexed:
    last = (own.length(k) if own.limits[1:] else own.limits[0]) - 1
    return Indexed(own.limits, lambda at: own.item(last - at))
