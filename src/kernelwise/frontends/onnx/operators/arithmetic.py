"""Elementwise arithmetic, logic and casts."""

from functools import partial, reduce

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.element_types import dtype_of
from kernelwise.frontends.onnx.operators import codes
from kernelwise.frontends.onnx.operators.arguments import known
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator, register
from kernelwise.graph.ir import builder, composites, size_arrays
from kernelwise.graph.ir.builder import Value, cast
from kernelwise.graph.ir.composites import apply
from kernelwise.graph.ir.nodes import Map

_ROWS = {
    "Abs": "abs",
    "Acos": "arccos",
    "Acosh": "arccosh",
    "Add": "add",
    "And": "bitwise_and",
    "Asin": "arcsin",
    "Asinh": "arcsinh",
    "Atan": "arctan",
    "Atanh": "arctanh",
    "BitwiseAnd": "bitwise_and",
    "BitwiseNot": "invert",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Cos": "cos",
    "Cosh": "cosh",
    "Equal": "equal",
    "Erf": "erf",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "HardSwish": "hardswish",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Log": "log",
    "Log1p": "log1p",
    "Mish": "mish",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "invert",
    "Or": "bitwise_or",
    "Relu": "relu",
    "Round": "rint",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Softplus": "softplus",
    "Sqrt": "sqrt",
    "Sub": "subtract",
    "Tan": "tan",
    "Tanh": "tanh",
    "Where": "where",
    "Xor": "bitwise_xor",
}


def _chain(row: str, *inputs: Value) -> Value:
    return reduce(partial(apply, row), inputs)


for _name, _row in _ROWS.items():
    register(_name, partial(apply, _row), folds_sizes=size_arrays.folds(_row))
for _name, _row in {"Max": "maximum", "Min": "minimum", "Sum": "add"}.items():
    register(_name, partial(_chain, _row), folds_sizes=True)


def _rounds_down(a: Value, b: Value) -> Value:
    """Where a division of integers that floors gives 1 less than one that truncates."""
    inexact = apply("not_equal", apply("remainder", a, b), 0)
    return apply("bitwise_and", inexact, apply("less", apply("bitwise_xor", a, b), 0))


def _divide(a: Value, b: Value) -> Value:
    if dtypes.is_float(a.dtype):
        return apply("divide", a, b)
    floored = apply("floor_divide", a, b)
    sizes = size_arrays.formulas(floored)  # a quotient that is not negative was rounded towards 0
    if a.dtype.kind == "u" or (sizes is not None and all(n >= 0 for n in sizes.flat)):
        return floored
    return apply("add", floored, _rounds_down(a, b))


def _power(x: Value, y: Value) -> Value:
    exponent = composites.fixed_number(y)
    if dtypes.is_float(x.dtype) and exponent in (2, 3) and len(y.shape) <= len(x.shape):
        return _chain("multiply", *[x] * int(exponent))
    if x.dtype != y.dtype:
        whole = x.dtype.kind in "iu" and y.dtype.kind in "iu"
        x, y = (cast(each, dtypes.int64 if whole else dtypes.float64) for each in (x, y))
    return apply(
        "power_by_scalar" if exponent is not None and dtypes.is_float(x.dtype) else "power", x, y
    )


def _clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """A bound is one number, which some exporters give an axis."""
    if low is not None and high is not None:
        clipped = apply("clamp", x, low, high)
    elif low is not None:
        clipped = apply("maximum", x, low)
    else:
        clipped = x if high is None else apply("minimum", x, high)
    return clipped if clipped.shape == x.shape else builder.reshape(clipped, x.shape)


register("Ceil", lambda x: apply("negative", apply("floor", apply("negative", x))))
register("Clip", _clip, old_attributes=("min", "max"), folds_sizes=True)
register("Div", _divide, folds_sizes=True)
register("Identity", lambda x: x, moves_data=True, takes_codes=True, folds_sizes=True)
register("IsNaN", lambda x: apply("not_equal", x, x))
register("Mean", lambda *inputs: apply("divide", _chain("add", *inputs), len(inputs)))
register("Pow", _power)
register("Reciprocal", lambda x: apply("divide", 1, x))


@operator("Mod")
def modulo(node: NodeInfo) -> Converter:
    return partial(apply, "fmod" if node.flag("fmod") else "remainder")


@operator("BitShift")
def bit_shift(node: NodeInfo) -> Converter:
    leftwards = node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return partial(apply, "left_shift" if leftwards else "right_shift")


@operator("IsInf")
def is_inf(node: NodeInfo) -> Converter:
    positive, negative = node.flag("detect_positive"), node.flag("detect_negative")
    if positive != negative:
        return lambda x: apply("equal", x, np.inf if positive else -np.inf)
    if positive:
        return partial(apply, "isinf")
    return lambda x: builder.broadcast(np.array(False), x.shape)


def _cast_converter(node: NodeInfo, dtype: np.dtype | None) -> Converter:
    """It goes by the declared dtypes, because a narrow float may be held as float32."""
    node.ignore("saturate", "round_mode")
    source = node.dtypes[0]  # a dtype is unknown only after a fault
    if dtype is None or source is None or dtype == source:
        return lambda x, *_: x

    def convert(x: Value, *_: Value) -> Value:
        result = cast(x, dtype)
        if isinstance(result, Map) and dtype.kind in "iu" and dtypes.is_float(x.dtype):
            return size_arrays.fold_rounding(x, result, truncates=True)
        return result

    return convert


@operator("Cast", moves_data=True, folds_sizes=True)
def cast_to(node: NodeInfo) -> Converter:
    node.output_dtypes[0] = dtype = dtype_of(node.get("to"))
    return _cast_converter(node, dtype)


@operator("CastLike", unread_inputs=(1,), moves_data=True)
def cast_like(node: NodeInfo) -> Converter:
    return _cast_converter(node, node.dtypes[1])


@operator("BitCast", moves_data=True)
def bit_cast(node: NodeInfo) -> Converter:
    node.output_dtypes[0] = dtype = dtype_of(node.get("to"))
    source = node.dtypes[0] or dtype
    if source.itemsize != dtype.itemsize:
        raise ModelError(f"it cannot read {source} as {dtype}, which has another size")

    def convert(x: Value) -> Value:
        x = cast(x, source)  # a narrow float may be held as float32
        if dtype == dtypes.boolean:  # kernels rely on a bool being 0 or 1
            return cast(x, dtype)
        return codes.view(x, dtype)

    return convert


@operator("Dropout", static_inputs=(1, 2), moves_data=True)
def dropout(node: NodeInfo) -> Converter:
    node.ignore("ratio", "seed")
    with_mask = any(node.used[1:])

    def convert(x: Value, ratio: Value | None = None, training: Value | None = None) -> list[Value]:
        if _drops(ratio, training):
            raise ModelError("dropping values in training_mode is not supported")
        return [x, builder.broadcast(np.array(True), x.shape)] if with_mask else [x]

    if _drops(node.constant(1), node.constant(2)):
        node.refuse("training_mode")
    return convert


def _drops(ratio: Value | None, training: Value | None) -> bool:
    trains = training is not None and known(training).any()
    return bool(trains and (ratio is None or known(ratio).any()))
