"""Reductions, and pooling over a whole image."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.arguments import axes_of, integers
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator, register
from kernelwise.graph.ir import builder
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.composites import apply, call
from kernelwise.ops.pooling import lowest

Reducer = Callable[[Value, tuple[int, ...]], Value]  # which keeps the axes, with an extent of 1


def total(x: Value, axes: tuple[int, ...]) -> Value:
    return call("sum", x, axis=axes, keepdims=True)


def mean(x: Value, axes: tuple[int, ...]) -> Value:
    return call("mean", x, axis=axes, keepdims=True)


def _highest(dtype: np.dtype) -> float:
    return np.iinfo(dtype).max if dtype.kind in "iu" else True if dtype.kind == "b" else np.inf


def _extreme(largest: bool, x: Value, axes: tuple[int, ...]) -> Value:
    if all(x.shape[axis] for axis in axes):
        return call("max" if largest else "min", x, axis=axes, keepdims=True)
    start = np.array((lowest if largest else _highest)(x.dtype), x.dtype)
    return builder.broadcast(start, [1 if axis in axes else n for axis, n in enumerate(x.shape)])


def _l2_norm(x: Value, axes: tuple[int, ...]) -> Value:
    x = x if dtypes.is_float(x.dtype) else builder.cast(x, dtypes.float64)
    return apply("sqrt", total(apply("multiply", x, x), axes))


def _reduction(reducer: Reducer, node: NodeInfo) -> Converter:
    keeps, none_is_all = node.flag("keepdims"), not node.flag("noop_with_empty_axes")

    def convert(x: Value, axes: Value | None = None) -> Value:
        rank, listed = len(x.shape), [] if axes is None else integers(axes)
        chosen = axes_of(listed or range(rank * none_is_all), rank)
        shape = [1 if a in chosen else n for a, n in enumerate(x.shape) if keeps or a not in chosen]
        return builder.reshape(reducer(x, chosen), shape)

    return convert


def _global_pool(reducer: Reducer, x: Value) -> Value:
    if len(x.shape) < 2:
        raise ModelError("its input needs a batch and channels")
    return reducer(x, tuple(range(2, len(x.shape))))


_REDUCERS: dict[str, Reducer] = {
    "ReduceL2": _l2_norm,
    "ReduceMax": partial(_extreme, True),
    "ReduceMean": mean,
    "ReduceMin": partial(_extreme, False),
    "ReduceSum": total,
}
for _name, _reducer in _REDUCERS.items():
    operator(_name, static_inputs=(1,), old_attributes=("axes",))(partial(_reduction, _reducer))
register("GlobalAveragePool", partial(_global_pool, mean))
register("GlobalMaxPool", partial(_global_pool, _REDUCERS["ReduceMax"]))
