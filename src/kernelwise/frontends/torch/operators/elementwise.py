"""Elementwise ops. As in PyTorch, narrow floats are computed in float32 and rounded by each op."""

from functools import partial
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.frontends.torch.operators.declare import Types, as_dtype, operator, require, row
from kernelwise.graph.ir import builder
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.nodes import Node

_SAME_NAME = """abs exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh erf erfc
relu sigmoid silu hardswish mish minimum maximum fmin fmax hypot logaddexp"""
_ROWS = {name: name for name in _SAME_NAME.split()} | {
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{f"bitwise_{x}.Tensor bitwise_{x}.Scalar": f"bitwise_{x}" for x in ("and", "or", "xor")},
    "neg": "negative",
    "bitwise_not": "invert",
    "mul.Tensor mul.Scalar": "multiply",
    "div.Tensor div.Scalar": "divide",
    "copysign.Tensor copysign.Scalar": "copysign",
}
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
_COMPARISONS |= {"gt": "greater", "ge": "greater_equal"}


def _working(types: Types, *operands: Any) -> list[Value]:
    return [as_dtype(x, types.working) for x in operands]


def _plain(name: str, types: Types, *operands: Any) -> Value:
    return row(name, *_working(types, *operands))


def _compare(name: str, types: Types, a: Any, b: Any) -> Value:
    common = types.common()
    working = dtypes.working_dtype(common)
    return row(name, *(as_dtype(as_dtype(x, common), working) for x in (a, b)))


def _test(name: str, types: Types, x: Value) -> Value:
    return row(name, as_dtype(x, x.dtype if dtypes.is_float(x.dtype) else dtypes.float32))


def _rounding(name: str, types: Types, x: Value) -> Value:
    return _plain(name, types, x) if dtypes.is_float(x.dtype) else x


def _sum(name: str, types: Types, a: Any, b: Any, *more: Any, alpha: Any = 1) -> Value:
    (alpha,), (a, b) = more or [alpha], _working(types, a, b)
    return row(name, a, b if type(alpha) is int and alpha == 1 else row("multiply", b, alpha))


def _divide(name: str, types: Types, a: Any, b: Any) -> Value:
    """PyTorch raises an error where an integer is divided by zero."""
    if not dtypes.is_float(types.result):
        require(not isinstance(b, Node) and np.all(b != 0), "an integer divisor may be zero")
    elif name != "floor_divide":  # PyTorch rounds a remainder's divisor to a narrow float too.
        b = as_dtype(b, types.result)
    return _plain(name, types, a, b)


for _names, _row in _ROWS.items():
    operator(_names)(partial(_plain, _row))
for _name, _row in _COMPARISONS.items():
    operator(f"{_name}.Tensor {_name}.Scalar")(partial(_compare, _row))
for _name, _row in {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}.items():
    operator(f"logical_{_name}")(partial(_plain, _row))
for _name, _row in {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}.items():
    operator(_name)(partial(_rounding, _row))
for _name in "isnan", "isinf":
    operator(_name)(partial(_test, _name))
operator("logical_not")(partial(_plain, "invert"))
operator("add.Tensor add.Scalar")(partial(_sum, "add"))
operator("sub.Tensor sub.Scalar")(partial(_sum, "subtract"))
operator("remainder.Tensor remainder.Scalar")(partial(_divide, "remainder"))
operator("fmod.Tensor fmod.Scalar")(partial(_divide, "fmod"))
operator("floor_divide")(partial(_divide, "floor_divide"))


@operator("div.Tensor_mode div.Scalar_mode")
def divide(types: Types, a: Any, b: Any, *, rounding_mode: str | None) -> Value:
    if rounding_mode == "floor":
        return _divide("floor_divide", types, a, b)
    if not dtypes.is_float(types.result):
        exact = row("subtract", as_dtype(a, types.result), _divide("fmod", types, a, b))
        return _divide("floor_divide", types, exact, b)
    quotient = _plain("divide", types, a, b)
    return _plain("trunc", types, as_dtype(quotient, types.result)) if rounding_mode else quotient


@operator("reciprocal")
def reciprocal(types: Types, x: Value) -> Value:
    return _plain("divide", types, 1, x)


@operator("rsqrt")
def rsqrt(types: Types, x: Value) -> Value:
    return reciprocal(types, _plain("sqrt", types, x))


@operator("sign")
def sign(types: Types, x: Value) -> Value:
    """That of NaN is 0."""
    (x,) = _working(types, x)
    if x.dtype == dtypes.boolean:
        return x
    return row("where", row("not_equal", x, x), 0, row("sign", x))


@operator("pow.Tensor_Scalar")
def power_of_tensor(types: Types, x: Value, exponent: Any) -> Value:
    (x,) = _working(types, x)
    if not dtypes.is_float(x.dtype):
        require(x.dtype != dtypes.boolean and exponent >= 0, "it is no power of a number")
        return row("power", x, exponent)
    if exponent in (2, 3):
        square = row("multiply", x, x)
        return square if exponent == 2 else row("multiply", square, x)
    if exponent in (0.5, -0.5):
        return row("sqrt", x) if exponent > 0 else rsqrt(types, x)
    return row("power", x, exponent)


@operator("pow.Tensor_Tensor pow.Scalar")
def power(types: Types, x: Any, exponent: Value) -> Value:
    require(dtypes.is_float(types.result), "an integer's exponent may be negative")
    return _plain("power", types, x, exponent)


@operator("clamp clamp.Tensor")
def clamp(types: Types, x: Value, min: Any = None, max: Any = None) -> Value:
    if isinstance(min, int | float) and isinstance(max, int | float) and min <= max:
        return _plain("clamp", types, x, min, max)
    x = x if min is None else _plain("maximum", types, x, min)
    return x if max is None else _plain("minimum", types, x, max)


@operator("hardtanh")
def hardtanh(types: Types, x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    require(dtypes.is_float(x.dtype), "its tensor is not of floats")
    return clamp(types, x, min_val, max_val)


@operator("leaky_relu")
def leaky_relu(types: Types, x: Value, negative_slope: float = 0.01) -> Value:
    (x,) = _working(types, x)
    return row("where", row("less", x, 0), row("multiply", x, negative_slope), x)


@operator("gelu")
def gelu(types: Types, x: Value, *, approximate: str = "none") -> Value:
    return _plain("gelu" if approximate == "none" else "gelu_tanh", types, x)


@operator("where.self")
def where(types: Types, condition: Value, a: Value, b: Value) -> Value:
    choices = (as_dtype(x, types.result) for x in (a, b))
    return row("where", as_dtype(condition, dtypes.boolean), *choices)


def converted(x: Value, dtype: np.dtype) -> Value:
    """A float that a narrow integer cannot hold wraps around."""
    wraps = dtypes.is_float(x.dtype) and dtype.kind in "iu" and dtype.itemsize < 4
    return builder.cast(builder.cast(x, dtypes.int64) if wraps else x, dtype)


@operator("_to_copy")
def to_copy(types: Types, x: Value, **placement: Any) -> Value:
    return converted(x, types.result)


@operator("copy")
def copy(types: Types, target: Value, source: Value, non_blocking: bool = False) -> Value:
    return builder.broadcast(converted(source, types.result), target.shape)
