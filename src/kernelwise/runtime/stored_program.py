"""A native program as data that another process can load, and back.

A launch names its code by a number, and a formula is the number of its register, as a float.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelwise import _kwnative
from kernelwise.runtime import counters
from kernelwise.runtime.program_cache import array_at, dtype_from

if TYPE_CHECKING:
    from kernelwise.runtime.cache_writer import Arrays


class _CompiledFormulas:
    """What a native program asks of `Formulas`."""

    register = int

    def __init__(self, code: bytes) -> None:
        self.code = lambda: tuple(memoryview(code).cast("q"))


def encode_tallies(tallies: Sequence[Any], amount: Callable[[Any], Any]) -> list[Any]:
    sources = {id(totals): source for source, totals in list(counters.tallies.items())}
    return [(sources[id(totals)], amount(added)) for totals, added in tallies]


def decode_tallies(tallies: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([(counters.tally(*source), added) for source, added in tallies])


def encode(program: _kwnative.Program, arrays: Arrays) -> tuple[Any, ...]:
    from kernelwise.runtime.cache_writer import Unstorable, dtype_text

    operands, constants, allocations, launches, results, scalar, *general = program.description
    formulas: Any
    formulas, tallies = general or (None, ())
    images: dict[_kwnative.Code, int] = {}

    def numbers(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(numbers, value))
        return (
            int(value) if isinstance(value, int | np.integer) else float(formulas.register(value))
        )

    def launch(old: Any) -> tuple[Any, ...]:
        if not isinstance(old.owner, _kwnative.Code) or old.function != old.owner.address:
            raise Unstorable  # it calls Python, or another library
        if old.failure and getattr(old.failure, "func", None) is not counters.launch_failure:
            raise Unstorable
        words = (
            old.places,
            old.parameters,
            old.units,
            old.chunk,
            old.threads,
            old.scratch,
            old.brief,
        )
        code = images.setdefault(old.owner, len(images))
        failure = old.failure and old.failure.args
        return code, numbers(words), failure, numbers(old.grain), old.flushes

    return (
        [*map(launch, launches)],
        [code.image for code in images],
        operands,
        [[*numbers(c)] if isinstance(c, tuple) else arrays.add(c) for c in constants],
        [
            (dtype_text(dtype), numbers(shape), numbers(strides))
            for dtype, shape, strides in allocations
        ],
        results,
        scalar,
        encode_tallies(tallies, numbers),
    )


def decode(stored: Sequence[Any], formulas: bytes, files: list[np.ndarray]) -> _kwnative.Program:
    launches, images, operands, constants, allocations, results, scalar, tallies = stored
    codes = [*map(_kwnative.Code, images)]

    def launch(number: int, words: Any, failure: Any, *rest: Any) -> tuple[Any, ...]:
        failure = failure and partial(counters.launch_failure, *failure)
        return codes[number].address, *words, failure, codes[number], *rest

    return _kwnative.Program(
        operands,
        tuple([tuple(c) if type(c) is list else array_at(c, files) for c in constants]),
        tuple([(dtype_from(dtype), shape, strides) for dtype, shape, strides in allocations]),
        tuple([launch(*each) for each in launches]),
        results,
        scalar,
        *((_CompiledFormulas(formulas), decode_tallies(tallies)) if formulas else ()),
    )
