"""Every elementwise op, one row each. A new one needs only a row, and a public function if any.

A formula is given `m`, the kernel language's maths, and values of the row's loop dtypes, with
float16 and bfloat16 widened to float32. Loops, casts, broadcasting and fusion come from elsewhere.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernelwise.ops import numpy_forms as forms
from kernelwise.ops import promotion
from kernelwise.ops.promotion import LoopRule
from kernelwise.ops.scipy_ufuncs import SciPyUfunc


@dataclass(frozen=True)
class Row:
    name: str
    formula: Callable[..., Any]
    numpy: Callable[..., Any]  # also serves the arrays that no kernel covers
    loop: LoopRule
    instructions: float = 1  # roughly, per vector, for the cost model
    ulps: float = 0  # the bound on the error; 0 promises NumPy's bits
    floor: float = 0  # errors up to this many eps are within the bound however small the result
    reference: Callable[..., Any] | None = None  # where `numpy` does not keep our promises
    real_only: bool = False
    ties: bool = False  # it picks one of two equal values, so a zero may have either sign
    operands: tuple[str, ...] = ()  # its public function's parameters; naming them makes it an op
    kind: str = "elementwise"  # the op's kind, which layout hints may name
    same_as: str | None = None  # the row that expressions use instead, so that patterns match it
    widens: bool = True  # if not, the formula is given narrow floats as bits, and then the dtype


def _ufunc(ufunc: np.ufunc, formula: Callable[..., Any], **facts: Any) -> Row:
    return Row(facts.pop("name", ufunc.__name__), formula, ufunc, promotion.like(ufunc), **facts)


def _operator(ufunc: np.ufunc, python: Callable[..., Any], **facts: Any) -> Row:
    return _ufunc(ufunc, lambda m, *values: python(*values), **facts)


def _real(name: str, formula: Callable[..., Any], instructions: float, **facts: Any) -> Row:
    numpy = getattr(forms, name)
    return Row(name, formula, numpy, promotion.like(np.exp), instructions, real_only=True, **facts)


def _from_maths(name: str) -> Callable[..., Any]:
    return lambda m, *values: getattr(m, name)(*values)


def _in_maths(ufunc: np.ufunc, instructions: float = 1, **facts: Any) -> Row:
    """A ufunc that the maths has under the same name. Without `ulps`, it gives NumPy's bits."""
    return _ufunc(ufunc, _from_maths(ufunc.__name__), instructions=instructions, **facts)


def _transcendental(ufunc: np.ufunc, instructions: float, **facts: Any) -> Row:
    return _in_maths(ufunc, instructions, ulps=4, **facts)


def _logical(ufunc: np.ufunc, python: Callable[..., Any], same_as: str) -> Row:
    return replace(_operator(ufunc, python), loop=promotion.truth_values, same_as=same_as)


def _scipy(name: str, maths: str, instructions: float, ulps: float = 4, **facts: Any) -> Row:
    """A ufunc of `scipy.special`, and its name in the maths."""
    ufunc, row = SciPyUfunc(name), facts.pop("row", name)
    return Row(row, _from_maths(maths), ufunc, ufunc.loop, instructions, ulps, **facts)


def _gelu_tanh(m: Any, x: Any) -> Any:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel.
    return x * m.sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


_BINARY: dict[str, Any] = {"operands": ("a", "b")}
_UNARY: dict[str, Any] = {"operands": ("x",)}
_ACTIVATION: dict[str, Any] = _UNARY | {"kind": "activation"}

# fmt: off
_ROWS = [
    _in_maths(np.add, **_BINARY),
    _operator(np.subtract, operator.sub, **_BINARY),
    _in_maths(np.multiply, **_BINARY),
    _operator(np.divide, operator.truediv, instructions=8, **_BINARY),
    _transcendental(np.power, 80, reference=forms.power, **_BINARY),
    _in_maths(np.minimum, 3, reference=forms.minimum, ties=True, **_BINARY),
    _in_maths(np.maximum, 3, reference=forms.maximum, ties=True, **_BINARY),
    _operator(np.negative, operator.neg, **_UNARY),
    _operator(np.absolute, operator.abs, name="abs", **_UNARY),
    _in_maths(np.sqrt, 10, **_UNARY),
    _transcendental(np.exp, 22, **_UNARY),
    _transcendental(np.log, 32, **_UNARY),
    _real("erf", lambda m, x: m.erf(x), 48, ulps=4, **_UNARY),
    _in_maths(np.floor, **_UNARY),
    _in_maths(np.rint, **_UNARY),
    _transcendental(np.tanh, 28, **_ACTIVATION),
    Row("relu", lambda m, x: m.relu(x), forms.relu, promotion.common, real_only=True, ties=True,
        **_ACTIVATION),
    _real("sigmoid", lambda m, x: m.sigmoid(x), 32, ulps=4, **_ACTIVATION),
    _real("silu", lambda m, x: x * m.sigmoid(x), 33, ulps=8, floor=2**-10, **_ACTIVATION),
    _real("hardswish", lambda m, x: x * (m.clamp(x + 3, 0, 6) * (1 / 6)), 5, ulps=4, **_ACTIVATION),
    # The ops of these have classes of their own in `elementwise`.
    _real("gelu", lambda m, x: x * m.normal_cdf(x), 30, ulps=16, floor=2**-10),
    _real("gelu_tanh", _gelu_tanh, 38, ulps=16, floor=1),
    Row("where", lambda m, c, a, b: m.where(c, a, b), np.where, promotion.selection),
    # `power` becomes this for floats when its exponent is a scalar.
    _ufunc(np.power, lambda m, a, b: m.power_by_scalar(a, b), name="power_by_scalar",
           instructions=20, ulps=4, reference=forms.power),
    # These have no function of their own: they are Python's operators inside `jit`.
    _ufunc(np.floor_divide, lambda m, a, b: m.floor_divmod(a, b)[0], instructions=100),
    _ufunc(np.remainder, lambda m, a, b: m.floor_divmod(a, b)[1], instructions=100),
    _in_maths(np.left_shift, 3),
    _in_maths(np.right_shift, 3),
    _operator(np.positive, lambda x: x),
    _operator(np.invert, operator.invert),
    _operator(np.bitwise_and, operator.and_),
    _operator(np.bitwise_or, operator.or_),
    _operator(np.bitwise_xor, operator.xor),
    _operator(np.less, operator.lt),
    _operator(np.less_equal, operator.le),
    _operator(np.greater, operator.gt),
    _operator(np.greater_equal, operator.ge),
    _operator(np.equal, operator.eq),
    _operator(np.not_equal, operator.ne),
    # These have no function of their own either. They serve models, and NumPy's ufuncs in `jit`.
    _transcendental(np.sin, 24),
    _transcendental(np.cos, 24),
    _transcendental(np.tan, 32),
    _transcendental(np.arcsin, 26),
    _transcendental(np.arccos, 28),
    _transcendental(np.arctan, 26),
    _transcendental(np.sinh, 38),
    _transcendental(np.cosh, 32),
    _transcendental(np.arcsinh, 72),
    _transcendental(np.arccosh, 64),
    _transcendental(np.arctanh, 62),
    _transcendental(np.expm1, 26),
    _transcendental(np.log1p, 46),
    _transcendental(np.logaddexp, 70, floor=2),
    _in_maths(np.sign, 5),
    _in_maths(np.isinf, 2),
    _in_maths(np.fmod, 80),
    _real("softplus", lambda m, x: m.softplus(x), 66, ulps=4),
    _real("mish", lambda m, x: m.mish(x), 36, ulps=8, floor=2**-10),
    Row("quantise", lambda m, x, origin: m.quantise(x, origin), forms.quantise,
        promotion.float32_to_uint8, instructions=4),
    # These serve only NumPy code in `jit`.
    _in_maths(np.ceil),
    _in_maths(np.trunc),
    _in_maths(np.reciprocal, 8, reference=forms.reciprocal),
    _in_maths(np.copysign, 3),
    _in_maths(np.signbit),
    _in_maths(np.isnan),
    _in_maths(np.isfinite, 2),
    _in_maths(np.fmin, 3, ties=True),
    _in_maths(np.fmax, 3, ties=True),
    _in_maths(np.heaviside, 6),
    _in_maths(np.deg2rad),
    _in_maths(np.rad2deg),
    _in_maths(np.gcd, 400),
    _in_maths(np.lcm, 440),
    _in_maths(np.bitwise_count, 10),
    _in_maths(np.ldexp, 9),
    _in_maths(np.nextafter, 16, widens=False),
    _transcendental(np.hypot, 20),
    _transcendental(np.arctan2, 38),
    _transcendental(np.cbrt, 40),
    _transcendental(np.exp2, 20),
    _transcendental(np.log2, 32),
    _transcendental(np.log10, 33),
    _transcendental(np.logaddexp2, 72, floor=2),
    _operator(np.fabs, operator.abs, same_as="abs"),
    _operator(np.square, lambda x: x * x),
    _operator(np.conjugate, lambda x: x),
    Row("real", lambda m, x: x, forms.real, promotion.part),
    Row("imag", lambda m, x: x.k.constant(0, x.dtype, x.lanes), forms.imag, promotion.part),
    _ufunc(np.float_power, lambda m, a, b: m.power(a, b), instructions=80, ulps=4, same_as="power"),
    _logical(np.logical_and, operator.and_, "bitwise_and"),
    _logical(np.logical_or, operator.or_, "bitwise_or"),
    _logical(np.logical_xor, operator.xor, "bitwise_xor"),
    _logical(np.logical_not, operator.invert, "invert"),
    # SciPy's erf has a row of its own, because it gives other dtypes than ours.
    _scipy("erf", "erf", 48, row="scipy_erf", same_as="erf"),
    _scipy("expit", "sigmoid", 32, same_as="sigmoid"),
    _scipy("erfc", "erfc", 56, ulps=5),
    _scipy("erfcx", "erfcx", 40, ulps=5),
    _scipy("ndtr", "ndtr", 58, ulps=6),
    _scipy("logit", "logit", 56),
    _scipy("log_expit", "log_expit", 68),
    _scipy("xlogy", "xlogy", 37),
    _scipy("xlog1py", "xlog1py", 51),
    _scipy("entr", "entr", 38),
    _scipy("gammaln", "gammaln", 100, ulps=6, floor=64),
]
# fmt: on

ELEMENTWISE = {row.name: row for row in _ROWS}
CONTINUOUS = (
    *(row.name for row in _ROWS if row.kind == "activation"),
    *("add", "subtract", "multiply", "divide", "minimum", "maximum", "negative", "abs"),
    *("exp", "erf", "gelu", "gelu_tanh", "softplus", "mish"),
)
"""Rows whose result cannot jump, or become NaN, when an operand's last bit changes."""
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
PREDICATES = (
    *COMPARISONS,
    *("isinf", "isnan", "isfinite", "signbit"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
)
"""The rows that give bools, whatever they are given."""
