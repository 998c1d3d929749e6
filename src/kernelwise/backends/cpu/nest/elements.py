"""Kernel code for vectors of any dtype. Complex ones are as in `complex_numbers`."""

from collections.abc import Callable

import numpy as np

from kernelwise.backends.cpu.common.strided import VectorAccess
from kernelwise.codegen import lower_expression
from kernelwise.codegen.language.values import Builder, Index, Pointer, Value
from kernelwise.codegen.maths import casts
from kernelwise.codegen.maths.complex_numbers import from_parts, part_dtype, parts
from kernelwise.core.arrays.expressions import Expr


def carrier(dtype: np.dtype) -> np.dtype:
    return part_dtype(dtype) if dtype.kind == "c" else casts.carrier(dtype)


def each_part(function: Callable[..., Value], dtype: np.dtype, *values: Value) -> Value:
    """Apply a function that only moves lanes, to both parts if the dtype is complex."""
    if dtype.kind != "c":
        return function(*values)
    re, im = zip(*map(parts, values), strict=True)
    return from_parts(function(*re), function(*im))


def constant(k: Builder, number: object, dtype: np.dtype, lanes: int = 1) -> Value:
    return spread(evaluate(k, Expr.constant(number, dtype)), dtype, lanes)


def evaluate(k: Builder, expr: Expr, *inputs: Value) -> Value:
    return lower_expression.evaluate(k, expr, inputs.__getitem__)


def combine(row: str, dtype: np.dtype, a: Value, b: Value) -> Value:
    return evaluate(a.k, Expr(row, dtype, (Expr.input(0, dtype), Expr.input(1, dtype))), a, b)


def spread(value: Value, dtype: np.dtype, lanes: int) -> Value:
    return each_part(lambda x: x.spread(lanes), dtype, value)


def lane(value: Value, dtype: np.dtype, number: int) -> Value:
    return each_part(lambda x: x.lane(number), dtype, value)


def _access(dtype: np.dtype, stride: Index) -> VectorAccess:
    own = carrier(dtype)
    return VectorAccess.of(own, stride) if isinstance(stride, int) else VectorAccess(own, None)


def load(start: Pointer, dtype: np.dtype, stride: Index = 0, lanes: int = 1) -> Value:
    """The stride is in bytes. If it is known to be 0, the result has one lane."""
    start, access = start.view(carrier(dtype)), _access(dtype, stride if lanes > 1 else 0)
    if dtype.kind != "c":
        return access.load(start, stride, lanes)
    if access.step not in (0, 2):
        return from_parts(*(access.load(start + part, stride, lanes) for part in (0, 1)))
    both = start.load(0, 2 * lanes if access.step else 2)
    return from_parts(*(both.shuffle(range(part, both.lanes, 2)) for part in (0, 1)))


def store(start: Pointer, dtype: np.dtype, value: Value, stride: Index = 0, lanes: int = 1) -> None:
    start, value = start.view(carrier(dtype)), spread(value, dtype, lanes)
    if lanes > 1 and not (isinstance(stride, int) and stride == dtype.itemsize):
        for number in range(lanes):
            store(start.plus_bytes(stride * number), dtype, lane(value, dtype, number))
    elif dtype.kind == "c":
        re, im = parts(value)
        start.store(0, re.shuffle([n + part for n in range(lanes) for part in (0, lanes)], im))
    else:
        start.store(0, value)
