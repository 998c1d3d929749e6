"""Compiles symbolic sizes and their guards into the instructions that native/formulas.c runs.

An instruction is three integers: an opcode and two arguments. Instruction `i` writes register `i`.
"""

from array import array
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from kernelwise import _kwnative
from kernelwise.core.arrays.sizes import Guard, Size, Symbols

_READS = ("extent", "stride", "integer")
_OPERATIONS = ("+", "*", "//", "min", "max", "==", "!=", ">=")
# The order is that of the enum in native/formulas.c.
_OPCODES = {name: code for code, name in enumerate(("constant", *_READS, *_OPERATIONS))}


class Formulas:
    """The size formulas of one program. Making them closes the symbols to further guards."""

    def __init__(self, symbols: Symbols, picks: Sequence[int]) -> None:
        """A symbol names a position in a call. `picks` are the positions of the operands."""
        self._variables, self._picks = symbols.variables, picks
        self._registers: dict[tuple[str, int, int], int] = {}
        self._sizes: dict[Size, int] = {}
        symbols.close()
        for size, relation in symbols.guards:
            bound = self._emit("constant", -size.terms.get((), 0))
            self._emit(relation, self._sum(size, with_constant=False), bound)

    def _emit(self, opcode: str, a: int, b: int = 0) -> int:
        return self._registers.setdefault((opcode, a, b), len(self._registers))

    def _variable(self, number: int) -> int:
        kind, a, b = self._variables[number]
        if kind in _READS:
            return self._emit(kind, self._picks.index(a), b)
        return self._emit(kind, self.register(a), self.register(b))

    def _sum(self, size: Size, with_constant: bool = True) -> int:
        terms = []
        for monomial, coefficient in sorted(size.terms.items(), reverse=True):
            if monomial or with_constant:
                factors = [*map(self._variable, monomial)]
                if coefficient != 1 or not monomial:
                    factors.append(self._emit("constant", coefficient))
                terms.append(reduce(lambda a, b: self._emit("*", a, b), factors))
        return reduce(lambda a, b: self._emit("+", a, b), terms)

    def register(self, size: Size | int) -> int:
        """The register that will hold the size."""
        if not isinstance(size, Size):
            return self._emit("constant", size)
        if size not in self._sizes:
            assert size.symbols.variables is self._variables, "the size is another program's"
            self._sizes[size] = self._sum(size)
        return self._sizes[size]

    def code(self) -> tuple[int, ...]:
        return tuple(n for opcode, a, b in self._registers for n in (_OPCODES[opcode], a, b))

    def as_bytes(self) -> bytes:
        return array("q", self.code()).tobytes()

    def evaluator(self) -> Callable[[tuple[Any, ...]], list[int] | None]:
        """A function that gives the registers so far for the operands, or None if it refuses."""
        return partial(_kwnative.evaluate, self.as_bytes())

    def accepts(self, values: Sequence[Any]) -> bool:
        """Whether the program would serve a call of its kind: no guard fails, nothing overflows."""
        return self.evaluator()(tuple([values[at] for at in self._picks])) is not None


def guard_text(guard: Guard) -> str:
    """The guard as a Python condition with no negative term."""
    size, relation = guard
    left = {monomial: factor for monomial, factor in size.terms.items() if factor > 0}
    right = {monomial: -factor for monomial, factor in size.terms.items() if factor < 0}
    if relation == ">=" and left.keys() <= {()}:
        return f"{size.text(right)} <= {size.text(left)}"
    return f"{size.text(left)} {relation} {size.text(right)}"
