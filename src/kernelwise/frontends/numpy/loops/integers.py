"""Run-time ints as polynomials with known bounds. They let most checks be proved and left out.

In `for i in range(1, n - 1)`, the atom `i` lies between 1 and `n - 2`. So `a[i + 1]` needs no check
if `a` has the extent `n`, and `a[i:]` and `b[i:]` are seen to have the same length.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from math import prod
from operator import add, mul
from typing import Any, TypeAlias

from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths import division
from kernelwise.core.arrays.dtypes import boolean, int64
from kernelwise.frontends.numpy.loops.builder import RoutineBuilder
from kernelwise.frontends.numpy.python.outside import Unsupported

Integer: TypeAlias = "Int | int"

LOWEST, HIGHEST = -(2**63), 2**63 - 1
LARGEST_EXTENT = 2**48
_PROOF_STEPS = 60


class Pin(BaseException):
    """The value of these inputs is needed while compiling, so that must start again."""

    node, in_callee, place = None, False, None  # as for `Unsupported`


def needed(reads: Any) -> BaseException:
    return (
        Pin(*reads)
        if reads
        else Unsupported(
            "a string, a key or an option depends on a value that is known only at run time"
        )
    )


class Atom:
    """`lows` and `highs` are symbolic bounds. Each is a tuple, of which only the loosest holds."""

    def __init__(self, value: Value, low: int, high: int, typical: int) -> None:
        self.value, self.low, self.high = value, max(low, LOWEST), min(high, HIGHEST)
        self.typical = min(max(typical, self.low), self.high)  # a guess, for choosing code
        self.serial: int = next(value.k.serials)  # type: ignore[attr-defined]
        self.lows: list[tuple[Integer, ...]] = []
        self.highs: list[tuple[Integer, ...]] = []
        self.is_address = False
        self.reads: tuple[Hashable, ...] = ()  # the inputs that decide it, if nothing else does


def _terms(x: Integer) -> dict[tuple[Atom, ...], int]:
    return x.terms if isinstance(x, Int) else {(): x}


def _collected(terms: dict[tuple[Atom, ...], int]) -> Integer:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Int(terms) if any(terms) else terms.get((), 0)


class Int:
    """It stands for a Python int. `==` asks whether two are the same polynomial."""

    __slots__ = ("_hash", "high", "low", "terms")

    def __init__(self, terms: dict[tuple[Atom, ...], int]) -> None:
        self.terms, self._hash, self.low, self.high = terms, hash(frozenset(terms.items())), 0, 0
        for monomial, factor in terms.items():
            ends = [factor]
            for each in monomial:
                ends = [
                    end * own for end in (min(ends), max(ends)) for own in (each.low, each.high)
                ]
            self.low, self.high = self.low + min(ends), self.high + max(ends)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Int) and self.terms == other.terms

    def __index__(self) -> int:
        atoms = self.atoms()
        raise needed(all(x.reads for x in atoms) and (*(read for x in atoms for read in x.reads),))

    def __bool__(self) -> bool:
        return bool(self.__index__())

    def __add__(self, other: Integer) -> Integer:
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _collected(terms)

    def __mul__(self, other: Integer) -> Integer:
        terms: dict[tuple[Atom, ...], int] = {}
        for a, first in self.terms.items():
            for b, second in _terms(other).items():
                monomial = tuple(sorted(a + b, key=lambda each: each.serial)) if b else a
                terms[monomial] = terms.get(monomial, 0) + first * second
        return _collected(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Integer:
        return self * -1

    def __sub__(self, other: Integer) -> Integer:
        return self + -other

    def __rsub__(self, other: Integer) -> Integer:
        return -self + other

    def atoms(self) -> set[Atom]:
        return {each for monomial in self.terms for each in monomial}


def bounds(x: Integer) -> tuple[int, int]:
    return (x.low, x.high) if isinstance(x, Int) else (x, x)


def typical(x: Integer) -> int:
    return sum(n * prod(each.typical for each in monomial) for monomial, n in _terms(x).items())


def product(factors: Sequence[Integer]) -> Integer:
    return reduce(mul, factors, 1)


def atom(
    value: Value,
    low: int = LOWEST,
    high: int = HIGHEST,
    guess: int = 100,
    lows: Sequence[tuple[Integer, ...]] = (),
    highs: Sequence[tuple[Integer, ...]] = (),
    made_from: Sequence[Integer] = (),
) -> Int:
    """A new unknown, which is the int64 `value`."""
    own = Atom(value, low, high, guess)
    own.lows, own.highs = [*lows], [*highs]
    parts = [each for x in made_from if isinstance(x, Int) for each in x.atoms()]
    if all(each.reads for each in parts):
        own.reads = tuple({read for each in parts for read in each.reads})
    return Int({(own,): 1})


def address(value: Value) -> Int:
    (own,) = (result := atom(value, guess=0)).atoms()
    own.is_address = True
    return result


def is_at_least(a: Integer, b: Integer) -> bool:
    """Whether that is sure. It replaces atoms by their bounds, the newest first."""
    steps = iter(range(_PROOF_STEPS))

    def holds(x: Integer) -> bool:
        low, high = bounds(x)
        if low >= 0 or high < 0 or next(steps, None) is None:
            return low >= 0
        linear = [monomial[0] for monomial in _terms(x) if len(monomial) == 1]
        if not linear:
            return False
        newest = max(linear, key=lambda each: each.serial)
        factor = _terms(x)[newest,]
        rest = x - Int({(newest,): factor})
        choices = [*newest.lows, (newest.low,)] if factor > 0 else [*newest.highs, (newest.high,)]
        return any(all(holds(rest + factor * n) for n in choice) for choice in choices)

    return holds(a - b)


def emit(k: RoutineBuilder, x: Integer) -> Index:
    if not isinstance(x, Int):
        return x

    def term(monomial: tuple[Atom, ...], factor: int) -> Index:
        def make() -> Value:
            return reduce(mul, (each.value for each in monomial))

        if not monomial:
            return factor
        return k.once(monomial, make) if factor == 1 else k.once(monomial, make) * factor

    # The oldest terms come first, so that an inner loop adds to a sum that is invariant there.
    ordered = sorted(x.terms, key=lambda each: [n.serial for n in each[::-1]] or [HIGHEST])
    return k.once(x, lambda: reduce(add, (term(each, x.terms[each]) for each in ordered)))


def value_of(k: RoutineBuilder, x: Integer) -> Value:
    return k.index(emit(k, x))


def base_of(place: Integer) -> Int:
    """The address that the place is an offset from."""
    return next(Int({x: 1}) for x in _terms(place) if x and x[0].is_address)


def pointer(k: RoutineBuilder, place: Integer) -> Pointer:
    """LLVM follows an offset from a pointer better than it does a sum of ints."""
    base = base_of(place)
    start = k.once(("pointer", base), lambda: Pointer.at(value_of(k, base)))
    return start.plus_bytes(emit(k, place - base))


def is_less(k: RoutineBuilder, a: Integer, b: Integer) -> Value | bool:
    if is_at_least(a, b):
        return False
    return is_at_least(b, a + 1) or value_of(k, a) < value_of(k, b)


def differs(k: RoutineBuilder, a: Integer, b: Integer) -> Value | bool:
    if a == b:
        return False
    return is_at_least(a, b + 1) or is_at_least(b, a + 1) or value_of(k, a) != value_of(k, b)


def either(*conditions: Value | bool) -> Value | bool:
    if any(each is True for each in conditions):
        return True
    unknown = [each for each in conditions if each is not False]
    return reduce(Value.__or__, unknown) if unknown else False  # type: ignore[arg-type]


def negation(condition: Value | bool) -> Value | bool:
    return not condition if isinstance(condition, bool) else ~condition


def both(*conditions: Value | bool) -> Value | bool:
    return negation(either(*map(negation, conditions)))


def select(k: RoutineBuilder, condition: Value | bool, a: Integer, b: Integer) -> Integer:
    if isinstance(condition, bool) or a == b:
        return b if condition is False else a
    ends, chosen = bounds(a) + bounds(b), k.where(condition, value_of(k, a), value_of(k, b))
    return atom(chosen, min(ends), max(ends), typical(b), [(a, b)], [(a, b)])


def minimum(k: RoutineBuilder, a: Integer, b: Integer) -> Integer:
    def make() -> Integer:
        if is_at_least(a, b) or is_at_least(b, a):
            return b if is_at_least(a, b) else a
        low, high = map(min, bounds(a), bounds(b))
        guess, own = min(typical(a), typical(b)), k.min(value_of(k, a), value_of(k, b))
        return atom(own, low, high, guess, [(a, b)], [(a,), (b,)], (a, b))

    return k.once(("minimum", a, b), make)


def maximum(k: RoutineBuilder, a: Integer, b: Integer) -> Integer:
    def make() -> Integer:
        if is_at_least(a, b) or is_at_least(b, a):
            return a if is_at_least(a, b) else b
        low, high = map(max, bounds(a), bounds(b))
        guess, own = max(typical(a), typical(b)), k.max(value_of(k, a), value_of(k, b))
        return atom(own, low, high, guess, [(a,), (b,)], [(a, b)], (a, b))

    return k.once(("maximum", a, b), make)


def _exact_quotient(a: Integer, b: Integer) -> Integer | None:
    if len(divisor := _terms(b)) > 1:
        return None
    ((factors, scale),), terms = divisor.items(), {}
    for monomial, factor in _terms(a).items():
        rest = [*monomial]
        for each in factors:
            if each not in rest:
                return None
            rest.remove(each)
        if factor % scale:
            return None
        terms[(*rest,)] = factor // scale
    return _collected(terms)


def _divided(k: RoutineBuilder, a: Integer, b: Integer) -> tuple[Value, Value]:
    x, y = value_of(k, a), value_of(k, b)
    if is_at_least(a, 0) and is_at_least(b, 0):
        return (x.bits // y.bits).view(int64), (x.bits % y.bits).view(int64)
    return division.floor_divmod(x, y)


def floor_divide(k: RoutineBuilder, a: Integer, b: Integer) -> Integer:
    """`b` must not be 0."""
    if not isinstance(a, Int) and not isinstance(b, Int):
        return a // b
    if (exact := _exact_quotient(a, b)) is not None:
        return exact

    def make() -> Integer:
        (low, high), guess = bounds(a), typical(a) // (typical(b) or 1)
        size, quotient = max(-low, high), _divided(k, a, b)[0]
        if not is_at_least(b, 0):
            return atom(quotient, -size, size, guess, made_from=(a, b))
        least, most = (max(1, end) for end in bounds(b))
        ends = [end // divisor for end in (low, high) for divisor in (least, most)]
        if not is_at_least(a, 0):
            return atom(quotient, min(ends), max(ends), guess, made_from=(a, b))
        highs = [(a - 1,) if least > 1 and is_at_least(a, 1) else (a,)]
        return atom(quotient, max(0, min(ends)), max(ends), guess, (), highs, (a, b))

    return k.once(("//", a, b), make)


def remainder(k: RoutineBuilder, a: Integer, b: Integer) -> Integer:
    """`b` must not be 0."""

    def make() -> Integer:
        if not is_at_least(b, 0):
            size = max(map(abs, bounds(b)))
            return atom(_divided(k, a, b)[1], -size, size, made_from=(a, b))
        x, y = value_of(k, a), value_of(k, b)
        if is_at_least(a, -b) and is_at_least(2 * b - 1, a):  # as for a neighbour on a ring
            rest = k.where(x < 0, x + y, k.where(x < y, x, x - y))
        else:
            rest = _divided(k, a, b)[1]
        return atom(rest, 0, bounds(b)[1] - 1, typical(b) // 2, (), [(b - 1,)], (a, b))

    return k.once(("%", a, b), make) if isinstance(a, Int) or isinstance(b, Int) else a % b


def bit_length(k: RoutineBuilder, x: Integer) -> Integer:
    if not isinstance(x, Int):
        return x.bit_length()
    zeros = k.call("i64", "llvm.ctlz.i64", [abs(value_of(k, x)).typed, "i1 false"])
    return atom(64 - k.emit(int64, 1, zeros), 0, 64, typical(x).bit_length(), made_from=[x])


def fits(x: Integer) -> bool:
    return bounds(x)[0] >= LOWEST and bounds(x)[1] <= HIGHEST


def checked(
    k: RoutineBuilder,
    operation: Callable[[Any, Any], Integer],
    a: Integer,
    b: Integer,
    on_overflow: Callable[[Value], None],
) -> Integer:
    """A sum, a difference or a product that is sure to fit 64 bits, and is no long polynomial."""
    result = operation(a, b)
    if fits(result) and len(terms := _terms(result)) <= 8 and max(map(len, terms)) <= 4:
        return result
    x, y, pair = value_of(k, a), value_of(k, b), "{i64, i1}"
    if not fits(result):
        function = f"llvm.s{operation.__name__}.with.overflow.i64"
        outcome = k.instruction(k.call(pair, function, [x.typed, y.typed]))
        on_overflow(k.emit(boolean, 1, f"extractvalue {pair} {outcome}, 1"))
    return atom(operation(x, y), *bounds(result), typical(result), made_from=(a, b))  # type: ignore[arg-type]


def of_value(k: RoutineBuilder, value: Value, low: int, high: int, key: Hashable = None) -> Integer:
    """The same value always gives the same atom."""
    return k.once(("atom", value.text, key), lambda: atom(value.convert(int64), low, high))
