"""Symbolic sizes, with which one run of the planning code yields a program for many sizes.

A `Size` stands where an int would. It is a formula of a call's symbols, and carries the value that
it has in the call at hand, its example. Planning code treats it in one of four ways:

- Arithmetic, `minimum`, `maximum` and `where` make another formula.
- A comparison answers for the example, and records that answer as a guard. The program serves only
  calls for which all its guards hold.
- Anything that needs an int or a float, such as `range` or `/`, pins the size: it records the guard
  that the size equals its example.
- `example` and `typical` read a value with no guard. They are for choices that affect only speed.

So code that knows nothing of symbols stays right, and only makes a program less general. The one
exception is hashing: a size hashes by its formula, so a set or a dict may hold two sizes that are
equal in the example. That suits a cache. Code that must find equal sizes compares them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from math import gcd
from numbers import Number
from typing import Any, Literal, NamedTuple, TypeVar

from kernelwise.core.arrays import polynomials
from kernelwise.core.arrays.polynomials import Polynomial

T = TypeVar("T")
Rule = Callable[["Symbols", Any, Any], Any]
Relation = Literal["==", "!=", ">="]

_MAX_TERMS = 16  # a longer product is not multiplied out
_MAX_TEXT = 200  # characters of one variable


class NeedsExactSizes(Exception):
    """The call's program cannot have symbolic sizes."""


class Variable(NamedTuple):
    """A variable of the polynomials: a symbol, or an operation that they cannot express."""

    kind: Literal["extent", "stride", "integer", "//", "min", "max", "*"]
    a: Any  # a symbol has an operand's number and an axis; an operation has two sizes or ints
    b: Any


class Guard(NamedTuple):
    """The size stands in this relation to zero."""

    size: Size
    relation: Relation


class Symbols:
    """The symbols, formulas and guards of one program."""

    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self.names: dict[int, str] = {}  # of the symbols, and of other variables once printed
        self.guards: dict[Guard, None] = {}  # in the order in which they were recorded
        self.closed = False  # the program has been made, so a new guard would never be checked
        self.has_pins = False
        self.stays_near_example = False  # guards keep each symbol within a band around its example
        self._least: dict[int, int] = {}
        self._known: dict[Hashable, Any] = {}

    def symbol(self, variable: Variable, name: str, value: int) -> Any:
        """A size that the program reads from its operands."""
        self.names[len(self.variables)] = name
        return self._variable(variable, value, 0 if variable.kind == "extent" else None)

    def name(self, number: int) -> str:
        """A variable as text. A long one is cut, since nested formulas grow exponentially."""
        if number not in self.names:
            kind, a, b = (str(part) for part in self.variables[number])
            if kind in ("min", "max"):
                text = f"{kind}({a}, {b})"
            else:
                a, b = (x if x.isalnum() else f"({x})" for x in (a, b))
                text = f"({a} {kind} {b})"
            # The number keeps cut names distinct, since passes compare options as text.
            cut = f"{text[:_MAX_TEXT]} ... #{number})"
            self.names[number] = text if len(text) <= _MAX_TEXT else cut
        return self.names[number]

    def _variable(self, variable: Variable, value: int, least: int | None) -> Any:
        if variable not in self._known:
            number = len(self.variables)
            self.variables.append(variable)
            if least is not None:
                self._least[number] = least
            self._known[variable] = self._size({(number,): 1}, value)
        return self._known[variable]

    def _size(self, terms: Polynomial, value: int) -> Any:
        """Equal formulas are one object, and a constant is an int."""
        if terms.keys() <= {()}:
            return int(value)
        key = frozenset(terms.items())
        if (size := self._known.get(key)) is None:
            size = self._known[key] = Size(self, terms, value)
        return size

    def apply(self, rule: Callable[[Symbols, Any, Any], T], a: Any, b: Any) -> T:
        """Networks repeat their layers, so most results are known already."""
        key = rule, a, b
        if (result := self._known.get(key)) is None:
            result = self._known[key] = rule(self, a, b)
        return result

    def least(self, a: Size | int) -> int | None:
        """A number that it is never below, given the guards so far."""
        return polynomials.lower_bound(a.terms, self._least) if type(a) is Size else a  # type: ignore[return-value]

    def _is_at_least(self, a: Size | int, bound: int) -> bool:
        return example(a) >= bound and (least := self.least(a)) is not None and least >= bound

    def require(self, size: Size | int, relation: Relation) -> None:
        """Record a guard, unless the earlier ones are seen to imply it."""
        if not isinstance(size, Size):
            return
        assert not self.closed, f"{size} was used after its program was made"
        if relation == "!=" and size.example < 0:
            size = -size
        if self._is_at_least(size, 0 if relation == ">=" else 1):
            return
        constant = size.terms.get((), 0)
        (monomial, factor), *others = ((m, c) for m, c in size.terms.items() if m)
        common = gcd(factor, *(c for _, c in others))
        if relation == "!=" and constant % common:
            return
        reduced = {m: c // common for m, c in size.terms.items() if c // common}
        size = self._size(reduced, size.example // common)
        if relation == "!=" and self._is_at_least(size, 0):
            size, relation = size - 1, ">="
        self.guards[Guard(size, relation)] = None
        if relation != "!=" and not others and len(monomial) == 1 and factor > 0:
            bound = -size.terms.get((), 0)
            self._least[monomial[0]] = max(bound, self._least.get(monomial[0], bound))

    def require_equal(self, a: Size | int, b: Size | int) -> None:
        self.require(a - b, "==")

    def close(self) -> None:
        self.closed = True
        self._known.clear()

    # The rules that `apply` takes

    def add(self, a: Any, b: Any) -> Any:
        return self._size(polynomials.add(_terms(a), _terms(b)), example(a) + example(b))

    def subtract(self, a: Any, b: Any) -> Any:
        return self._size(polynomials.add(_terms(a), _terms(b), -1), example(a) - example(b))

    def multiply(self, a: Any, b: Any) -> Any:
        first, second, value = _terms(a), _terms(b), example(a) * example(b)
        if min(len(first), len(second)) == 1 or len(first) * len(second) <= _MAX_TERMS:
            return self._size(polynomials.multiply(first, second), value)
        positive = self._is_at_least(a, 1) and self._is_at_least(b, 1)
        return self._variable(Variable("*", a, b), value, 1 if positive else None)

    def floor_divide(self, a: Any, b: Any) -> Any:
        if b <= 0:
            return -a // -b if b else int(a) // int(b)
        value = example(a) // example(b)
        if (exact := polynomials.exact_quotient(_terms(a), _terms(b))) is not None:
            return self._size(exact, value)
        # Whole multiples of a constant divisor come out, so that equal quotients look alike.
        if type(b) is not Size:
            common = gcd(b, *(c for monomial, c in a.terms.items() if monomial))
            if common > 1:
                terms = {m: c // common for m, c in a.terms.items() if c // common}
                return self._size(terms, a.example // common) // (b // common)
            if whole := a.terms.get((), 0) // b:
                return (a - whole * b) // b + whole
        least = self.least(a)
        if least is not None:
            least = least // b if type(b) is not Size else min(least, 0)
        return self._variable(Variable("//", a, b), value, least)

    def minimum(self, a: Any, b: Any) -> Any:
        low, high = sorted((a, b), key=example)
        if self._is_at_least(high - low, 0):
            return low
        bounds = self.least(a), self.least(b)
        least = None if None in bounds else min(bounds)  # type: ignore[type-var]
        return self._variable(Variable("min", low, high), example(low), least)

    def maximum(self, a: Any, b: Any) -> Any:
        low, high = sorted((a, b), key=example)
        if self._is_at_least(high - low, 0):
            return high
        least = max((n for n in map(self.least, (a, b)) if n is not None), default=None)
        return self._variable(Variable("max", low, high), example(high), least)

    def equal(self, a: Any, b: Any) -> bool:
        same: bool = example(a) == example(b)
        self.require(a - b, "==" if same else "!=")
        return same

    def less(self, a: Any, b: Any) -> bool:
        less: bool = example(a) < example(b)
        self.require(b - a - 1 if less else a - b, ">=")
        return less


def _terms(a: Size | int) -> Polynomial:
    return a.terms if isinstance(a, Size) else polynomials.constant(a)


def _operators(plain: Callable[[Any, Any], Any], rule: Rule) -> tuple[Any, Any]:
    """An operator's method, and the reflected one. With a float or an array, they pin the size."""

    def apply(size: Size, a: Any, b: Any) -> Any:
        other = b if a is size else a
        if type(other) is Size or isinstance(other, int):
            assert getattr(other, "symbols", size.symbols) is size.symbols, "two programs' sizes"
            return size.symbols.apply(rule, a, b)
        if isinstance(other, Number) or hasattr(other, "dtype"):
            return plain(pin(a), pin(b))
        return NotImplemented

    return (lambda size, x: apply(size, size, x)), (lambda size, x: apply(size, x, size))


class Size:
    """A formula that is not a constant. To type checkers it passes for an int."""

    __slots__ = ("example", "symbols", "terms")

    def __init__(self, symbols: Symbols, terms: Polynomial, value: int) -> None:
        self.symbols, self.terms, self.example = symbols, terms, value

    __add__, __radd__ = _operators(operator.add, Symbols.add)
    __sub__, __rsub__ = _operators(operator.sub, Symbols.subtract)
    __mul__, __rmul__ = _operators(operator.mul, Symbols.multiply)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv, Symbols.floor_divide)
    __mod__, __rmod__ = _operators(operator.mod, lambda _, a, b: a - a // b * b)
    __divmod__, __rdivmod__ = _operators(divmod, lambda _, a, b: (a // b, a % b))
    __truediv__, __rtruediv__ = _operators(operator.truediv, lambda _, a, b: int(a) / int(b))
    __lshift__, __rlshift__ = _operators(operator.lshift, lambda _, a, b: a * (1 << int(b)))
    __rshift__, __rrshift__ = _operators(operator.rshift, lambda _, a, b: a // (1 << int(b)))
    __lt__, __gt__ = _operators(operator.lt, Symbols.less)
    __ge__, __le__ = _operators(operator.ge, lambda symbols, a, b: not symbols.less(a, b))
    __eq__ = _operators(operator.eq, Symbols.equal)[0]
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        self.symbols.apply(Symbols.equal, self, self.example)
        self.symbols.has_pins = True
        return self.example

    def bit_length(self) -> int:
        """It guards the range of sizes that have this many bits."""
        bits = self.example.bit_length()
        self.symbols.require(abs(self) - (1 << bits) // 2, ">=")
        self.symbols.require((1 << bits) - 1 - abs(self), ">=")
        return bits

    def __repr__(self) -> str:
        return self.text(self.terms)

    def text(self, terms: Polynomial) -> str:
        """Some of its terms, as a Python expression of the symbols' names."""

        variable = self.symbols.name
        products = [
            "*".join([str(factor)] * (factor != 1 or not monomial) + [*map(variable, monomial)])
            for monomial, factor in sorted(terms.items(), key=lambda term: (not term[0], term[0]))
        ]
        return " + ".join(products).replace("+ -", "- ").replace("- 1*", "- ") or "0"


def is_symbolic(*values: Any) -> bool:
    """Whether there is a size among the values, or within tuples among them."""
    for x in values:
        if type(x) is not int and (type(x) is Size or (isinstance(x, tuple) and is_symbolic(*x))):
            return True
    return False


def _mapped(read: Callable[[Size], int], value: Any) -> Any:
    if not isinstance(value, tuple):
        return read(value) if type(value) is Size else value
    items = [item if type(item) is int else _mapped(read, item) for item in value]
    return tuple.__new__(type(value), items)


def example(value: T) -> T:
    """The value with each size in it, or within its tuples, as its example. It records no guard."""
    given: Any = value
    if type(given) is int:
        return value
    return given.example if type(given) is Size else _mapped(example, given)  # type: ignore[return-value,arg-type]


def stays_near_example(size: int) -> bool:
    """Whether it is an int, or guards keep it within a band."""
    return not isinstance(size, Size) or size.symbols.stays_near_example


def typical(size: int, least: int) -> int:
    """The extent to choose tiles for. An int is itself.

    A symbolic size counts as at least `least`, since a choice that suits a tiny example would serve
    the large sizes badly, and most time is spent in those.
    """
    if type(size) is int:
        return size
    return example(size) if stays_near_example(size) else max(example(size), least)


def known_factor(size: int) -> int:
    """A number that the size is always a multiple of. An int is itself."""
    return gcd(*size.terms.values()) if isinstance(size, Size) else size


def pin(value: T) -> T:
    """As `example`, but the program then serves only these values."""
    return _mapped(int, value)  # type: ignore[no-any-return]


def same(a: Any, b: Any) -> bool:
    """`a == b`, for code that is also right if it takes equal values to differ.

    So only the answer True needs a guard. The values may be tuples.
    """
    if type(a) is int and type(b) is int:
        return a == b
    return a is b or bool(example(a) == example(b) and a == b)


def always_equal(a: int, b: int) -> bool:
    """Whether they are equal at every size. It records no guard, unlike a chance equality."""
    difference: Any = a - b
    return type(difference) is not Size and a == b


def _combine(rule: Rule, plain: Any, values: tuple[Any, ...]) -> Any:
    if Size not in map(type, values):
        return plain(values)
    sizes = dict.fromkeys(value for value in values if type(value) is Size)
    numbers = [value for value in values if type(value) is not Size]
    result, *others = sizes
    symbols = result.symbols
    for other in [*others, plain(numbers)] if numbers else others:
        result = symbols.apply(rule, result, other)
    return result


def minimum(*values: int) -> int:
    """`min` with no guard."""
    return _combine(Symbols.minimum, min, values)  # type: ignore[no-any-return]


def maximum(*values: int) -> int:
    """`max` with no guard."""
    return _combine(Symbols.maximum, max, values)  # type: ignore[no-any-return]


def at_least(a: int, b: int) -> int:
    """1 if `a >= b` and otherwise 0, with no guard."""
    if type(a) is int and type(b) is int:
        return int(a >= b)
    return minimum(1, maximum(0, a - b + 1))


def where(flag: int, a: int, b: int) -> int:
    """`a` if the flag is 1 and `b` if it is 0, with no guard."""
    return b + flag * (a - b)
