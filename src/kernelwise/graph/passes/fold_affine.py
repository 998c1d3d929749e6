"""Removes a call that only scales and shifts each channel by constants, as a batch norm does.

The scale goes into the weight of the layer before. Where there is no such layer, the call can be
written as elementwise arithmetic, which fuses with its neighbours.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.kernels.memoise import cached_from_constants
from kernelwise.graph.ir import builder, constants
from kernelwise.graph.ir.nodes import Call, Constant, Map, Node
from kernelwise.ops.definition import Affine

# Rounding a narrower weight a second time would lose more than the saved pass is worth.
_WIDE = (dtypes.float32, dtypes.float64)


class _NotFinite(Exception):
    pass


def _constant_arguments(call: Call) -> dict[str, np.ndarray] | None:
    """The call's arguments after the first, by name, if they are all constant floats."""
    named = {
        name: arg.array
        for name, arg in [*call.operands.items()][1:]
        if isinstance(arg, Constant) and dtypes.is_float(arg.dtype)
    }
    return named if len(named) == len(call.args) - 1 else None


def _affine_of(call: Call) -> tuple[Affine, dict[str, np.ndarray]] | None:
    if call.dtype not in _WIDE or (given := _constant_arguments(call)) is None:
        return None
    affine = call.op.as_affine(call.problem, given)
    return affine and (affine, given)


def _derived_constant(
    sources: Sequence[np.ndarray], key: Hashable, dtype: np.dtype, make: Callable[[], np.ndarray]
) -> Node:
    """Every graph that has the same sources and key shares the array."""

    def checked() -> np.ndarray:
        with np.errstate(all="ignore"):
            array = make().astype(dtype)
        if not np.isfinite(array).all():
            raise _NotFinite
        return constants.freeze(array, copy=False)

    return builder.as_node(cached_from_constants(sources, (key, dtype), checked))


def fold_into_weight(call: Call) -> Node | None:
    """The layer before the call, with the call worked into its weight and bias."""
    layer, found = call.args[0], _affine_of(call)
    if found is None or not isinstance(layer, Call) or layer.dtype != call.dtype:
        return None
    (affine, given), own = found, _constant_arguments(layer)
    scale_weight = own and layer.op.scale_weight(layer.problem, affine.axis)
    if not own or not scale_weight or own["weight"].dtype != layer.dtype:
        return None

    def new_bias() -> np.ndarray:
        centred: np.ndarray = own.get("bias", 0) - affine.mean.astype(np.float64)
        return np.asarray(centred * affine.scale + (0 if affine.bias is None else affine.bias))

    sources, key = [*own.values(), *given.values()], (layer.name, *own, *given, repr(call.options))
    makers = {"weight": lambda: scale_weight(own["weight"], affine.scale), "bias": new_bias}
    try:
        made = {n: _derived_constant(sources, (n, key), layer.dtype, f) for n, f in makers.items()}
    except _NotFinite:
        return None
    return builder.as_node(builder.call(layer.op, {"x": layer.args[0], **made}, layer.options)[0])


def as_arithmetic(call: Call) -> Map | None:
    """The call as the elementwise `(x - mean) * scale + bias`."""
    if (found := _affine_of(call)) is None or call.args[0].dtype != call.dtype:
        return None
    (affine, given), dtype = found, call.dtype
    shape = (-1, *[1] * (len(call.shape) - affine.axis - 1))
    expr, args = Expr.input(0, dtype), [call.args[0]]
    for op, values in zip(("subtract", "multiply", "add"), affine[1:], strict=True):
        if values is not None:
            expr = Expr(op, dtype, (expr, Expr.input(len(args), dtype)))
            key, make = (op, *given, repr(call.options), shape), partial(values.reshape, shape)
            try:
                args.append(_derived_constant([*given.values()], key, dtype, make))
            except _NotFinite:
                return None
    return Map(call.shape, dtype, tuple(args), call.name, expr)
