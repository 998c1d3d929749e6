"""Turns an expression into kernel-language values."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kernelwise.codegen.language.values import Builder, Value
from kernelwise.codegen.maths import casts, complex_numbers, vector_maths
from kernelwise.codegen.targets import PTX
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.dtypes import COMPLEX, UNSIGNED, boolean, float32, float64, int8, uint8
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.traversal import topological_order
from kernelwise.ops import numpy_forms
from kernelwise.ops.elementwise_table import ELEMENTWISE


def _constant(k: Builder, number: Any, lanes: int = 1) -> Value:
    """The value of an array with no axes. It is `known`, unless it is an infinity or a NaN."""
    if number.dtype in COMPLEX:
        re, im = (_constant(k, part, lanes) for part in (number.real, number.imag))
        return complex_numbers.from_parts(re, im)
    carried = number.view(casts.carrier(number.dtype))[()]
    if np.isfinite(carried):
        return k.constant(carried, carried.dtype, lanes)
    bits = carried.view(UNSIGNED[carried.itemsize])
    return k.constant(bits, bits.dtype, lanes).view(carried.dtype)


def _cast(x: Value, source: np.dtype, target: np.dtype) -> Value:
    """A constant is cast at once, so that formulas can choose their code by its value."""
    if source in COMPLEX:
        if target == boolean:
            return complex_numbers.is_nonzero(x)
        re, im = complex_numbers.parts(x)
        if target not in COMPLEX:
            return _cast(re, re.dtype, target)
        part = complex_numbers.part_dtype(target)
        return complex_numbers.from_parts(_cast(re, re.dtype, part), _cast(im, im.dtype, part))
    if target in COMPLEX:
        return complex_numbers.from_parts(_cast(x, source, complex_numbers.part_dtype(target)), 0)
    # ml_dtypes rounds twice on the way to bfloat16, and so would give other bits than `casts`.
    if x.known is None or dtypes.is_bfloat16(dtypes.native(target)):
        return casts.cast(x, source, target)
    with np.errstate(all="ignore"):
        number = numpy_forms.astype(np.array(x.known).astype(x.dtype).view(source), target)
    return _constant(x.k, number, x.lanes)


def _fills_pairs(k: Builder, node: Expr, args: list[Value]) -> bool:
    """Whether the node has only bfloat16 values, and enough to fill two vectors once widened."""
    only_bfloat16 = all(dtypes.is_bfloat16(each.dtype) for each in (node, *node.args))
    on_cpu = k.isa is not PTX  # a GPU's lanes are separate registers
    return only_bfloat16 and on_cpu and max(arg.lanes for arg in args) >= 2 * k.lanes(float32)


def _apply(k: Builder, node: Expr, values: Mapping[Expr, Value]) -> Value:
    args = [values[arg] for arg in node.args]
    if node.op == "constant":
        return _constant(k, np.frombuffer(node.value, node.dtype).reshape(()))
    if node.op == "view":
        return args[0].view(casts.carrier(node.dtype))
    if node.op == "cast":
        return _cast(args[0], node.args[0].dtype, node.dtype)
    if any(arg.dtype in COMPLEX for arg in node.args):
        return complex_numbers.FORMULAS[node.op](*args)
    row = ELEMENTWISE[node.op]
    if row.ties and node.args[-1].op == "cast" and (last := args[-1]).known == 0:
        # A known zero would lose a tie with -0.0, and in an eager `maximum(x, 0)` it wins.
        args = [*args[:-1], Value(k, last.dtype, last.lanes, last.text)]
    if not row.widens:
        return row.formula(vector_maths, *args, node.dtype)  # type: ignore[no-any-return]
    if node.op == "divide" and (quotient := _byte_quotient(node.args[0], *args)) is not None:
        return quotient
    in_pairs, widened = _fills_pairs(k, node, args), []
    for value, arg in zip(args, node.args, strict=True):
        if in_pairs and value.lanes > 1:
            widened.append(casts.widen_pairs(value))
        elif dtypes.is_narrow_float(arg.dtype) and arg.cast(float32) in values:
            widened.append(values[arg.cast(float32)])
        else:
            widened.append(casts.widen(value, arg.dtype))
    result = row.formula(vector_maths, *widened)
    if in_pairs:
        return casts.narrow_pairs(result.spread(max(arg.lanes for arg in args)))
    return casts.narrow(result, node.dtype)


def _byte_quotient(dividend: Expr, x: Value, divisor: Value) -> Value | None:
    """Bytes that are cast to float32 and divided by a constant, as pixels are, need no division.

    The reciprocal is split into two floats, and all 256 quotients are checked here.
    """
    source, number = dividend.args[0].dtype if dividend.op == "cast" else None, divisor.known
    if source not in (int8, uint8) or dividend.dtype != float32 or not x.k.isa.fma:
        return None
    if number is None or not 2.0**-20 < number < 2.0**20:
        return None
    high = np.float32(1 / float(number))
    low = np.float32(1 / float(number) - float(high))
    every = np.arange(256).astype(source).astype(float32)
    fused = every.astype(float64) * float(high) + every * low
    # The sum was rounded to float64, so the exact one lies between these neighbours.
    with np.errstate(under="ignore"):
        bounds = np.nextafter(fused, [[-np.inf], [np.inf]])
        exact = (bounds.astype(float32) == every / np.float32(number)).all()
    return x.k.fma(x, float(high), x * low) if exact else None


def _has_code(node: Expr) -> bool:
    involved = [each.dtype for each in (node, *node.args)]
    complex_ones = [dtype for dtype in involved if dtype.kind == "c"]
    if any(dtype not in COMPLEX for dtype in complex_ones):
        return False
    if node.op in ("input", "constant"):
        return bool(complex_ones) or (node.dtype.itemsize in UNSIGNED and not node.dtype.hasobject)
    if node.op == "view":
        return not complex_ones
    if not all(info and info.builtin for info in map(dtypes.lookup, involved)):
        return False
    return node.op == "cast" or node.op in (
        complex_numbers.FORMULAS if complex_ones else ELEMENTWISE
    )


def can_lower(expr: Expr) -> bool:
    """Whether `evaluate` has code for it. Long doubles and ordered complex numbers have none."""
    return all(map(_has_code, expr.nodes()))


def evaluate(
    k: Builder,
    expr: Expr,
    read: Callable[[int], Value],
    known: Mapping[Expr, Value] | None = None,
) -> Value:
    """Emit the expression. `read(i)` gives input `i`, and `known` nodes are not emitted again.

    The inputs and the result have their `casts.carrier` dtypes, except that complex ones have the
    form that `complex_numbers` describes.
    """
    values = dict(known or {})
    for node in topological_order([expr], values):
        values[node] = read(node.value) if node.op == "input" else _apply(k, node, values)
    return values[expr]


def hoist(k: Builder, expr: Expr, fixed: Mapping[int, Value]) -> dict[Expr, Value]:
    """Emit, ahead of a loop, the nodes that depend only on the loop-invariant `fixed` inputs."""
    values: dict[Expr, Value] = {}
    for node in expr.nodes():
        if node.op == "input":
            if node.value in fixed:
                values[node] = fixed[node.value]
        elif all(arg in values for arg in node.args):
            values[node] = _apply(k, node, values)
    for node in [node for node in values if dtypes.is_narrow_float(node.dtype)]:
        # LLVM would leave these conversions in the loop.
        values.setdefault(node.cast(float32), casts.widen(values[node], node.dtype))
    return values
