"""Elementwise functions that are no ufunc of ours."""

from typing import Any

import numpy as np

from kernelwise.frontends.numpy.loops.definitions.common import (
    defines,
    dtype_of,
    into,
    known,
    unsupported,
)


@defines(np.divmod)
def _array_divmod(a: Any, b: Any) -> Any:
    return np.floor_divide(a, b), np.remainder(a, b)


@defines(np.clip)
def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    result = np.positive(a) if low is None else np.maximum(a, low)
    return into(result if high is None else np.minimum(result, high), out)


@defines(np.round, np.around)
def _array_round(a: Any, decimals: int = 0) -> Any:
    decimals = known(decimals)
    if dtype_of(a).kind != "f":
        return (
            +a if decimals >= 0 and dtype_of(a).kind in "iu" else unsupported("it rounds no floats")
        )
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return np.rint(a)
    return np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


@defines(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08) -> Any:
    b = b * 1.0
    return (np.abs(np.subtract(a, b)) <= atol + rtol * abs(b)) & np.isfinite(b) | np.equal(a, b)


@defines(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08) -> Any:
    return bool(np.all(np.isclose(a, b, rtol, atol)))


@defines(np.array_equal)
def _array_equal(a1: Any, a2: Any) -> Any:
    return np.shape(a1) == np.shape(a2) and bool(np.all(np.equal(a1, a2)))


@defines(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return unsupported("it calls np.nan_to_num on no floats")
    limits, kind = np.finfo(x.dtype), x.dtype.type
    high = kind(limits.max if posinf is None else posinf)
    low = kind(limits.min if neginf is None else neginf)
    finite = np.where(np.isinf(x), np.where(x > 0, high, low), x)
    return np.where(np.isnan(x), kind(nan), finite)[()]


@defines(np.angle)
def _angle(z: Any) -> Any:
    return np.arctan2(np.imag(z), np.real(z))


@defines(np.sinc)
def _sinc(x: Any) -> Any:
    y = np.pi * np.where(x == 0, 1e-20, x)
    return np.sin(y) / y


@defines(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    total = np.zeros_like(x, np.result_type(np.asarray(p), np.asarray(x)))
    for coefficient in p:
        total = total * x + coefficient
    return total


@defines(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    result = default
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = np.where(condition, choice, result)
    return result
