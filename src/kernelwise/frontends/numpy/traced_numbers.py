"""Stand-ins for the numbers that vary from call to call in a general trace, such as `x.shape[0]`.

They are no subclasses of int and float, because C code would then read their values and leave no
guard. Arithmetic stays symbolic, and a comparison of ints records a guard. Any other use pins the
sizes, and from then on a stand-in passes everything to its plain number.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays.sizes import example, is_symbolic
from kernelwise.dispatch.interchange import arrays
from kernelwise.graph.ir import builder

_EXACT_IN_FLOAT = 2**53


def _mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert each stand-in within the value. A container that has none stays the same object."""
    kind = type(value)
    if is_stand_in(value):
        return convert(value)
    if kind is slice:
        return slice(*_mapped(convert, (value.start, value.stop, value.step)))
    if kind in (tuple, list, dict, set, frozenset) or (
        isinstance(value, tuple) and hasattr(value, "_fields")
    ):
        old = list(value.items() if kind is dict else value)
        new = [_mapped(convert, item) for item in old]
        if not all(map(operator.is_, old, new)):
            return getattr(kind, "_make", kind)(new)
    return value


def is_stand_in(value: Any) -> bool:
    return type(value) in (TracedInt, TracedFloat)


def plain(value: Any) -> Any:
    """The value with plain numbers for its stand-ins, whose sizes are pinned."""
    return _mapped(TracedNumber.pinned, value)


class TracedNumbers:
    """The stand-ins of one trace."""

    def __init__(self) -> None:
        self.given: set[int] = set()  # the sizes that the function has had stand-ins for
        self.pinned: set[int] = set()  # those whose values it has used
        self._finished = False

    def stand_in(self, size: int) -> Any:
        if self._finished or not is_symbolic(size):
            return example(size)
        self.given.add(size)
        return TracedInt(self, size, example(size), {size})

    def argument(self, value: Any) -> Any:
        """A stand-in as the builder's elementwise ops take it. Anything else is itself."""
        if not is_stand_in(value):
            return value
        fits = value.stands_in is self and abs(value.at_example) < 2**63
        return value.stands_for if fits else value.pinned()

    def sizes_in(self, value: Any) -> Any:
        """The value with sizes for this trace's ints, and plain numbers for other stand-ins."""
        return _mapped(lambda n: self.argument(n) if type(n) is TracedInt else n.pinned(), value)

    def pin(self, size: int) -> int:
        if self._finished or not is_symbolic(size):
            return example(size)
        self.pinned.add(size)
        return int(size)

    def float_result(self, row: str, function: Callable[..., Any], a: Any, b: Any) -> Any:
        """Python's float arithmetic is IEEE's, so the program can do it and get the same bits."""
        given = [self.argument(int(x) if type(x) is bool else x) for x in (a, b)]
        ints = [x for x in given if type(x) is int or is_symbolic(x)]
        sizes = {size for x in (a, b) if is_stand_in(x) for size in x.made_from}
        # Python raises where a divisor is zero, and no guard can say that of a float.
        unknown_divisor = row == "divide" and isinstance(given[1], builder.PythonNumber)
        exact = all(-_EXACT_IN_FLOAT <= n <= _EXACT_IN_FLOAT for n in ints)
        if not sizes or unknown_divisor or not exact:
            return function(*plain((a, b)))
        value = function(*(x.at_example if is_stand_in(x) else x for x in (a, b)))
        if row == "divide" and is_symbolic(given[1]):
            given[1].symbols.require(given[1], "!=")
        node = builder.as_node(builder.elementwise(row, *given))
        return TracedFloat(self, builder.PythonNumber(node), value, sizes)

    def finish(self) -> None:
        self._finished = True


def _is_traced_array(value: Any) -> bool:
    return not is_stand_in(value) and isinstance(value, arrays.Traced)


def _operators(
    function: Callable[..., Any], of_sizes: bool = False, row: str = ""
) -> tuple[Any, Any]:
    """An operator's method, and the reflected one.

    With `of_sizes` it makes formulas of ints. `row` is the elementwise op that does it to floats.
    """

    def apply(self: TracedNumber, other: Any, *operands: Any) -> Any:
        numbers, kinds = self.stands_in, set(map(type, operands))
        if of_sizes and kinds <= {TracedInt, int, bool}:
            return numbers.stand_in(function(*numbers.sizes_in(operands)))
        if row and kinds <= {TracedInt, TracedFloat, int, bool, float}:
            return numbers.float_result(row, function, *operands)
        if other is None or isinstance(other, Sequence) or _is_traced_array(other):
            return NotImplemented
        return function(*plain(operands))

    return (lambda n, x, *more: apply(n, x, n, x, *more)), (lambda n, x: apply(n, x, x, n))


def _pinning(function: Callable[..., Any]) -> Any:
    return lambda self, *args: function(self.pinned(), *args)


class TracedNumber(arrays.Traced):
    # The names are unlike an array's, since a function may tell numbers from arrays by attributes.
    __slots__ = ("at_example", "made_from", "stands_for", "stands_in")

    def __init__(self, numbers: TracedNumbers, argument: Any, value: Any, sizes: set[int]) -> None:
        self.stands_in, self.stands_for = numbers, argument
        self.at_example, self.made_from = value, sizes

    def pinned(self) -> Any:
        for size in self.made_from:
            self.stands_in.pin(size)
        self.stands_for, self.made_from = self.at_example, set()
        return self.at_example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` believes this."""
        return type(self.at_example)

    __add__, __radd__ = _operators(operator.add, True, "add")
    __sub__, __rsub__ = _operators(operator.sub, True, "subtract")
    __mul__, __rmul__ = _operators(operator.mul, True, "multiply")
    __truediv__, __rtruediv__ = _operators(operator.truediv, False, "divide")
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv, True)
    __mod__, __rmod__ = _operators(operator.mod, True)
    __lt__, __gt__ = _operators(operator.lt, True)
    __le__, __ge__ = _operators(operator.le, True)
    __eq__, __ne__ = _operators(operator.eq, True)[0], _operators(operator.ne, True)[0]
    __pow__, __rpow__ = _operators(pow)

    __hash__, __repr__, __format__ = _pinning(hash), _pinning(repr), _pinning(format)
    __int__, __float__, __round__ = _pinning(int), _pinning(float), _pinning(round)
    __floor__, __ceil__ = _pinning(math.floor), _pinning(math.ceil)
    __trunc__, __abs__, __bool__ = _pinning(math.trunc), _pinning(abs), _pinning(bool)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __pos__(self) -> Any:
        return self * 1

    def __neg__(self) -> Any:
        return self * -1

    def __getattr__(self, name: str) -> Any:
        getattr(self.at_example, name)  # looking for an attribute that numbers lack pins nothing
        return getattr(self.pinned(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__class__, (self.pinned(),)

    # NumPy and the ops get the plain number, which unlike an array takes no part in promotion

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.pinned(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(map(_is_traced_array, (*args, *kwargs.get("out", ())))):
            return NotImplemented
        return getattr(ufunc, method)(*plain(args), **plain(kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(t, arrays.Traced) and not issubclass(t, TracedNumber) for t in types):
            return NotImplemented
        return function(*plain(args), **plain(kwargs))

    def _record(self, function: Any, arguments: Mapping[str, Any]) -> Any:
        for array in filter(_is_traced_array, arguments.values()):
            return array.record_call(function, arguments)
        call = inspect.BoundArguments(function.op.signature, plain(dict(arguments)))
        return function(*call.args, **call.kwargs)


class TracedFloat(TracedNumber):
    __slots__ = ()


class TracedInt(TracedNumber):
    __slots__ = ()

    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __index__, __invert__ = _pinning(int), _pinning(operator.invert)

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return bool(self.stands_for)
