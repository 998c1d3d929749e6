"""Reductions, running totals and the best elements."""

from functools import partial
from math import inf, prod
from typing import Any

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.sizes import maximum
from kernelwise.frontends.torch.operators.declare import (
    Types,
    as_dtype,
    axes_of,
    axis_of,
    operator,
    require,
    row,
    with_axis,
)
from kernelwise.graph.ir import ordering
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import call, widen


def _reduce(op: str, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return call(op, x, axis=axes_of(dim, x), keepdims=keepdim) if x.shape else x


def _total(op: str, types: Types, x: Value, *given: Any, dtype: Any = None, **named: Any) -> Value:
    """The elements take the result's dtype first, as in PyTorch."""
    x = as_dtype(x, types.result)
    return _reduce(op, widen(x), *given, **named)


def _logical(op: str, types: Types, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    flags = as_dtype(x, dtypes.boolean)
    return flags if dim == [] else _reduce(op, flags, dim, keepdim)


def _position(
    is_max: bool, types: Types, x: Value, dim: Any = None, keepdim: bool = False
) -> Value:
    axes = axes_of(dim, x)
    shape = [
        1 if n in axes else extent for n, extent in enumerate(x.shape) if keepdim or n not in axes
    ]
    lines = reshape(x, [prod(x.shape)]) if dim is None else with_axis(x)
    found = call("arg_extreme", widen(lines), axis=axis_of(dim or 0, lines), largest=is_max)
    return reshape(found, shape)


def _extreme(op: str, types: Types, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [_reduce(op, x, dim, keepdim), _position(op == "max", types, x, dim, keepdim)]


def _running(operation: str, types: Types, x: Value, dim: int, *, dtype: Any = None) -> Value:
    terms = widen(with_axis(as_dtype(x, types.result)))
    return reshape(call("accumulate", terms, axis=axis_of(dim, x), operation=operation), x.shape)


operator("sum sum.dim_IntList")(partial(_total, "sum"))
operator("mean mean.dim")(partial(_total, "mean"))
operator("prod prod.dim_int")(partial(_total, "prod"))
operator("any any.dim any.dims")(partial(_logical, "max"))
operator("all all.dim all.dims")(partial(_logical, "min"))
operator("cumsum")(partial(_running, "add"))
operator("cumprod")(partial(_running, "multiply"))
for _op in "max", "min":
    operator(f"{_op} a{_op}")(partial(_total, _op))
    operator(f"{_op}.dim")(partial(_extreme, _op))
    operator(f"arg{_op}")(partial(_position, _op == "max"))


@operator("var_mean.correction")
def var_mean(
    types: Types, x: Value, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> list[Value]:
    x, lost = widen(x), 1 if correction is None else correction
    require(lost == int(lost), "its correction is no whole number")
    centred = row("subtract", x, _reduce("mean", x, dim, True))
    squares, count = row("multiply", centred, centred), prod(x.shape[n] for n in axes_of(dim, x))
    variance = _reduce("sum" if lost else "mean", squares, dim, keepdim)
    variance = row("divide", variance, maximum(0, count - int(lost))) if lost else variance
    return [variance, _reduce("mean", x, dim, keepdim)]


@operator("var.correction")
def var(types: Types, *given: Any, **named: Any) -> Value:
    return var_mean(types, *given, **named)[0]


@operator("linalg_vector_norm")
def norm(
    types: Types,
    x: Value,
    ord: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Value:
    x = as_dtype(x, types.working)
    if ord == 2:
        return row("sqrt", _reduce("sum", row("multiply", x, x), dim, keepdim))
    require(ord in (1, inf, -inf), f"it is of order {ord}")
    return _reduce({1: "sum", inf: "max", -inf: "min"}[ord], row("abs", x), dim, keepdim)


@operator("topk")
def top_k(
    types: Types, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    require(x.shape, "its tensor has no axes")
    return ordering.top_k(widen(x), k, axis_of(dim, x), largest)
