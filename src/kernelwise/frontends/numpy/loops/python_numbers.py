"""Python's own arithmetic, and the `math` module: ints do not wrap, and floats raise errors."""

from __future__ import annotations

import operator
from typing import Any

from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths import arithmetic
from kernelwise.core.arrays.dtypes import boolean, float64, int64
from kernelwise.frontends.numpy.loops import integers
from kernelwise.frontends.numpy.loops.builder import Failure, RoutineBuilder
from kernelwise.frontends.numpy.loops.elementwise import apply, as_int, as_number, cast, is_true
from kernelwise.frontends.numpy.loops.integers import (
    Int,
    Integer,
    atom,
    bounds,
    differs,
    is_at_least,
    is_less,
    negation,
    value_of,
)
from kernelwise.frontends.numpy.loops.values import Number, dtype_of
from kernelwise.frontends.numpy.python.outside import Unsupported
from kernelwise.ops.elementwise_table import COMPARISONS

ROWS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "pow": "power",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
    "abs": "abs",
    "neg": "negative",
    "pos": "positive",
    "invert": "invert",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_BY_ZERO = Failure(ZeroDivisionError, "division by zero")
_DOMAIN, _RANGE = (
    Failure(ValueError, "math domain error"),
    Failure(OverflowError, "math range error"),
)
_POLES = ("log", "log2", "log10", "log1p", "arctanh")


def as_bool(condition: Value | bool) -> Number | bool:
    return condition if isinstance(condition, bool) else Number(boolean, condition, True)


def _as_python(number: Number) -> Number:
    return Number(number.dtype, number.value, True)


def _checked(k: RoutineBuilder, operation: Any, a: Integer, b: Integer) -> Integer:
    return integers.checked(k, operation, a, b, k.retry_if)


def _bitwise(k: RoutineBuilder, name: str, a: Integer, b: Integer) -> Integer:
    value = getattr(operator, f"__{name}__")(value_of(k, a), value_of(k, b))
    positive = [bounds(x)[1] for x in (a, b) if bounds(x)[0] >= 0]
    if name == "and" and positive:
        return atom(value, 0, min(positive), highs=[(x,) for x in (a, b) if bounds(x)[0] >= 0])
    size = 1 << max(max(~low, high) for low, high in map(bounds, (a, b))).bit_length()
    return atom(value, 0 if len(positive) == 2 else -size, size - 1)


def _shift(k: RoutineBuilder, name: str, a: Integer, count: Integer) -> Integer:
    k.fail_if(is_less(k, count, 0), Failure(ValueError, "negative shift count"))
    if name == "lshift":
        k.retry_if(is_less(k, 62, count))
        most = min(62, max(0, bounds(count)[1]))
        factor = (
            atom(1 << value_of(k, count), 1, 1 << most) if isinstance(count, Int) else 1 << most
        )
        return _checked(k, operator.mul, a, factor)
    (low, high), least = bounds(a), min(63, max(0, bounds(count)[0]))
    value = value_of(k, a) >> value_of(k, integers.minimum(k, count, 63))
    return atom(value, min(0, low >> least), max(0, high >> least), integers.typical(a) >> least)


def _int_power(k: RoutineBuilder, a: Integer, b: Integer) -> Any:
    if isinstance(b, int) and b < 0:
        return _float_operation(k, "pow", as_float(k, a), b)
    if isinstance(b, int) and b <= 8:
        result: Integer = 1
        for _ in range(b):
            result = _checked(k, operator.mul, result, a)
        return result
    k.retry_if(is_less(k, b, 0))
    if a == 2:
        return _shift(k, "lshift", 1, b)
    if a == -1:
        return atom(1 - (value_of(k, b) & 1) * 2, -1, 1)
    k.retry_if(abs(apply(k, "power", as_float(k, a), as_float(k, b)).value) > 2.0**62)
    return atom(arithmetic.integer_power(value_of(k, a), value_of(k, b)))


def _int_operation(k: RoutineBuilder, name: str, a: Integer, b: Integer = 0) -> Any:
    if not (integers.fits(a) and integers.fits(b)):
        raise Unsupported("it computes with an int of over 64 bits")
    if name in ("truediv", "floordiv", "mod"):
        k.fail_if(negation(differs(k, b, 0)), _BY_ZERO)
    match name:
        case "add" | "sub" | "mul":
            return _checked(k, getattr(operator, name), a, b)
        case "neg" | "invert":
            return _checked(k, operator.sub, -(name == "invert"), a)
        case "pos":
            return a
        case "abs":
            return integers.maximum(k, integers.maximum(k, a, _int_operation(k, "neg", a)), 0)
        case "truediv":
            return _as_python(apply(k, "divide", as_float(k, a), as_float(k, b)))
        case "floordiv":
            if not is_at_least(b, 0) and bounds(a)[0] == integers.LOWEST:
                k.retry_if(value_of(k, a) == integers.LOWEST)
            return integers.floor_divide(k, a, b)
        case "mod":
            return integers.remainder(k, a, b)
        case "and" | "or" | "xor":
            return _bitwise(k, name, a, b)
        case "lshift" | "rshift":
            return _shift(k, name, a, b)
        case "pow":
            return _int_power(k, a, b)
        case "eq" | "ne":
            return as_bool(differs(k, a, b) if name == "ne" else negation(differs(k, a, b)))
    less = is_less(k, a, b) if name in ("lt", "ge") else is_less(k, b, a)
    return as_bool(less if name in ("lt", "gt") else negation(less))


def _all(k: RoutineBuilder, row: str, numbers: Any) -> Value | bool:
    return integers.both(*(apply(k, row, x).value for x in numbers if isinstance(x, Number)))


def _float_operation(k: RoutineBuilder, name: str, *values: Any) -> Number:
    b = values[-1]
    if name in ("truediv", "floordiv", "mod"):
        k.fail_if(negation(is_true(k, b)) if isinstance(b, Int | Number) else b == 0, _BY_ZERO)
    for x in values if ROWS[name] in COMPARISONS else ():
        if isinstance(x, Int) and max(map(abs, bounds(x))) > 2**53:  # Python compares exactly.
            other = as_float(k, values[x is values[0]]).value
            k.retry_if((as_float(k, x).value == other) & (abs(other) >= 2.0**53))
    result = _as_python(apply(k, ROWS[name], *values))
    if name == "pow":
        # Python raises, or goes on with a complex number, wherever the result is not finite.
        is_odd = integers.both(~apply(k, "isfinite", result).value, _all(k, "isfinite", values))
        if type(b) is int and b > 0:
            k.fail_if(is_odd, Failure(OverflowError, "Numerical result out of range"))
        else:
            k.retry_if(is_odd)
    return result


def operate(k: RoutineBuilder, name: str, *values: Any) -> Any:
    """An operator on Python's numbers."""
    kinds = {dtype_of(x).kind for x in values}
    if kinds == {"b"} and name in ("and", "or", "xor"):
        return _as_python(apply(k, ROWS[name], *values))
    values = tuple(as_int(k, x) if dtype_of(x) == boolean else x for x in values)
    return (_int_operation if kinds <= {"b", "i"} else _float_operation)(k, name, *values)


def as_float(k: RoutineBuilder, value: Any) -> Number:
    return _as_python(cast(k, as_number(k, value), float64))


def to_int(k: RoutineBuilder, value: Any, rounding: str = "") -> Integer:
    """As `int`, after a row that rounds."""
    if isinstance(value, Int) or (number := as_number(k, value)).dtype.kind in "iu":
        return as_int(k, value)
    if number.dtype == boolean:
        return as_int(k, _as_python(number))
    x = (apply(k, rounding, as_float(k, number)) if rounding else as_float(k, number)).value
    k.retry_if(~(abs(x) < 2.0**53))
    return atom(x.convert(int64), -(2**53), 2**53)


def math_function(row: str, k: RoutineBuilder, *values: Any) -> Number:
    given = [as_float(k, value) for value in values]
    result = _as_python(apply(k, row, *given))
    if row == "sqrt":
        k.fail_if(given[0].value < 0, _DOMAIN)
    elif result.dtype != boolean and row not in ("fabs", "copysign", "arctan", "arctan2", "tanh"):
        with k.only_if(~(abs(result.value) < float("inf")), rarely=True):
            are_numbers = integers.both(*(x.value == x.value for x in given))
            k.fail_if(integers.both(result.value != result.value, are_numbers), _DOMAIN)
            if row != "hypot":
                k.fail_if(_all(k, "isfinite", given), _DOMAIN if row in _POLES else _RANGE)
    return result
