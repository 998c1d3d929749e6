"""Batch norm with constant statistics: folded into the layer before it, or spelt out."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.kernels.derived import derived
from kernelwise.graph.ir import builder, constants
from kernelwise.graph.ir.nodes import Node
from kernelwise.ops import windows

_WIDE = (dtypes.float32, dtypes.float64)


def _constants(node: Node) -> dict[str, np.ndarray] | None:
    """A call's arguments after the first, by name, if they are all constant floats."""
    named = dict(zip(node.detail.names[1:], node.args[1:], strict=True))
    if not all(arg.kind == "constant" and dtypes.is_float(arg.dtype) for arg in named.values()):
        return None
    return {name: arg.detail for name, arg in named.items()}


def _channel_axis(node: Node) -> int | None:
    """None for a blocked layout, which has two."""
    if node.name == "linear":
        return len(node.shape) - 1
    op, options = node.name or "", node.detail.options
    rank = windows.window_rank(op, [arg.shape for arg in node.args], options)
    roles = windows.roles_of(op, options["layout"], node.shape, rank, least=0)
    return None if roles.block else roles.channel


def _scale(stated: Mapping[str, np.ndarray], eps: float) -> np.ndarray:
    return stated.get("weight", 1) / np.sqrt(stated["var"].astype(np.float64) + eps)


class _NotFinite(Exception):
    pass


def _made(
    sources: Sequence[np.ndarray], recipe: Hashable, dtype: np.dtype, make: Callable[[], np.ndarray]
) -> Node:
    """A constant that every trace with the same sources shares."""

    def checked() -> np.ndarray:
        with np.errstate(all="ignore"):
            array = make().astype(dtype)
        if not np.isfinite(array).all():
            raise _NotFinite
        return constants.frozen(array, copy=False)

    return builder.constant(derived(sources, (recipe, dtype), checked))


def folded(norm: Node) -> Node | None:
    """The layer before a batch norm, with the norm worked into its weight and bias."""
    layer = norm.args[0]
    if layer.name not in ("conv", "conv_transpose", "linear"):
        return None
    # Narrow weights would lose more by being rounded again than the pass is worth.
    if not layer.dtype == norm.dtype == layer.args[1].dtype or layer.dtype not in _WIDE:
        return None
    own, stated, eps = _constants(layer), _constants(norm), norm.detail.options["eps"]
    axis = _channel_axis(norm)
    if own is None or stated is None or axis is None or axis != _channel_axis(layer):
        return None
    groups = layer.detail.options["groups"] if layer.name == "conv_transpose" else None

    def weight() -> np.ndarray:
        scale, old = _scale(stated, eps), own["weight"]
        if groups:  # a group's outputs lie along the second axis
            scale = np.repeat(scale.reshape(groups, old.shape[1]), len(old) // groups, axis=0)
        return old * scale.reshape(scale.shape + (1,) * (old.ndim - scale.ndim))  # type: ignore[no-any-return]

    def bias() -> np.ndarray:
        centred = own.get("bias", 0) - stated["mean"].astype(np.float64)
        return centred * _scale(stated, eps) + stated.get("bias", 0)  # type: ignore[no-any-return]

    sources, recipe = [*own.values(), *stated.values()], (*own, *stated, eps, groups)
    try:
        made = [
            _made(sources, (make.__name__, recipe), layer.dtype, make) for make in (weight, bias)
        ]
    except _NotFinite:
        return None
    call = layer.detail._replace(names=("x", "weight", "bias"))
    return replace(layer, args=(layer.args[0], *made), detail=call)


def spelt_out(norm: Node) -> Node | None:
    """A batch norm with constant statistics as `(x - mean) * scale + bias`."""
    stated, axis, dtype = _constants(norm), _channel_axis(norm), norm.dtype
    if stated is None or axis is None or dtype not in _WIDE or norm.args[0].dtype != dtype:
        return None
    eps, shape = norm.detail.options["eps"], (-1, *[1] * (len(norm.shape) - axis - 1))
    operands = {
        "subtract": lambda: stated["mean"].reshape(shape),
        "multiply": lambda: _scale(stated, eps).reshape(shape),
    }
    if "bias" in stated:
        operands["add"] = lambda: stated["bias"].reshape(shape)
    expr, args = Expr.input(0, dtype), [norm.args[0]]
    for op, make in operands.items():
        expr = Expr(op, dtype, (expr, Expr.input(len(args), dtype)))
        try:
            args.append(_made([*stated.values()], (op, *stated, eps, shape), dtype, make))
        except _NotFinite:
            return None
    return Node("map", norm.shape, dtype, tuple(args), expr, norm.name)
