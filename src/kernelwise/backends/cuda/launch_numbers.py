"""Gives a program's launches their numbers, from the registers of each call's formulas."""

import struct
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

from kernelwise.backends.cuda.common.launches import Computed
from kernelwise.core.arrays.sizes import is_symbolic
from kernelwise.runtime.formulas import Formulas

T = TypeVar("T", int, tuple[int, ...])


class LaunchNumbers:
    """An exact program has no formulas, and its readers give constants."""

    def __init__(self, formulas: Formulas | None) -> None:
        self._formulas = formulas
        # These words follow the registers in reverse, so that their positions count from the end.
        self._computed: dict[tuple[Callable[[int], int], int], int] = {}

    def _position(self, number: Any) -> int:
        assert self._formulas is not None, "a symbolic size needs a general program"
        if not isinstance(number, Computed):
            return self._formulas.register(number)
        key = number.function, self._formulas.register(number.size)
        return self._computed.setdefault(key, -1 - len(self._computed))

    def reader(self, numbers: T) -> Callable[[Sequence[int]], T]:
        """A function that gives the number, or the tuple of them, from a call's registers."""
        if not is_symbolic(numbers):
            return lambda _: numbers
        if not isinstance(numbers, tuple):
            return itemgetter(self._position(numbers))
        read = itemgetter(*map(self._position, numbers))
        return read if len(numbers) > 1 else lambda registers: (read(registers),)

    def packer(self, words: tuple[int, ...]) -> Callable[[Sequence[int]], bytes]:
        """As `reader`, but the function gives the bytes of 64-bit words."""
        pack, read = struct.Struct(f"{len(words)}q").pack, self.reader(words)
        if is_symbolic(words):
            return lambda registers: pack(*read(registers))
        packed = pack(*words)
        return lambda _: packed

    def evaluator(self) -> Callable[[tuple[Any, ...]], list[int] | None] | None:
        """Gives the registers for a call's operands, or None. It must be made after all readers."""
        if self._formulas is None:
            return None
        evaluate, computed = self._formulas.evaluator(), [*reversed(self._computed)]

        def registers_of(operands: tuple[Any, ...]) -> list[int] | None:
            if registers := evaluate(operands):
                registers += [function(registers[at]) for function, at in computed]
            return registers

        return registers_of
