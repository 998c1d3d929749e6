"""Reductions, and pooling over a whole image."""

from collections.abc import Callable
from functools import partial
from operator import add, mul
from typing import Any

import numpy as np

from kernelwise.core.arrays import sizes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.arguments import axes_of, integers
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator, register
from kernelwise.graph.ir import builder, size_arrays
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.composites import apply, as_float, call
from kernelwise.graph.ir.nodes import Node
from kernelwise.ops.pooling import highest, lowest

Reducer = Callable[[Value, tuple[int, ...]], Value]  # which keeps the axes, with an extent of 1


_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "max": sizes.maximum,
    "min": sizes.minimum,
    "prod": mul,
    "sum": add,
}


def _reduce(op: str, x: Value, axes: tuple[int, ...]) -> Value:
    """A reduction of sizes, such as the product of a shape, stays a formula."""

    def of_formulas(elements: np.ndarray) -> np.ndarray:
        for axis in axes:
            elements = np.frompyfunc(_ON_SIZES[op], 2, 1).reduce(elements, axis, keepdims=True)
        return elements

    result = call(op, x, axis=axes, keepdims=True)
    return size_arrays.fold(of_formulas, [x], result) if isinstance(result, Node) else result


def total(x: Value, axes: tuple[int, ...]) -> Value:
    return _reduce("sum", x, axes)


def mean(x: Value, axes: tuple[int, ...]) -> Value:
    return call("mean", x, axis=axes, keepdims=True)


def _extreme(is_max: bool, x: Value, axes: tuple[int, ...]) -> Value:
    if all(x.shape[axis] for axis in axes):
        return _reduce("max" if is_max else "min", x, axes)
    start = np.array((lowest if is_max else highest)(x.dtype), x.dtype)
    return builder.broadcast(start, [1 if axis in axes else n for axis, n in enumerate(x.shape)])


def largest(x: Value, axes: tuple[int, ...]) -> Value:
    return _extreme(True, x, axes)


def smallest(x: Value, axes: tuple[int, ...]) -> Value:
    return _extreme(False, x, axes)


def absolute_power(x: Value, p: int) -> Value:
    if p == 2:
        return apply("multiply", x, x)
    return apply("abs", x) if p == 1 else apply("power_by_scalar", apply("abs", x), p)


def root(x: Value, p: int) -> Value:
    return x if p == 1 else apply("sqrt", x) if p == 2 else apply("power_by_scalar", x, 1 / p)


def lp_norm(p: int, x: Value, axes: tuple[int, ...]) -> Value:
    return root(total(absolute_power(x if p == 1 else as_float(x), p), axes), p)


def _log_sum_exp(x: Value, axes: tuple[int, ...]) -> Value:
    peak = largest(x := as_float(x), axes)
    # Subtracting an infinite peak would give NaN, and without it the sum is 0 or inf as it should.
    shift = apply("where", apply("isinf", peak), 0, peak)
    exponentials = apply("exp", apply("subtract", x, shift))
    return apply("add", apply("log", total(exponentials, axes)), shift)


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
    "ReduceL1": partial(lp_norm, 1),
    "ReduceL2": partial(lp_norm, 2),
    "ReduceLogSum": lambda x, axes: apply("log", total(as_float(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": largest,
    "ReduceMean": mean,
    "ReduceMin": smallest,
    "ReduceProd": partial(_reduce, "prod"),
    "ReduceSum": total,
    "ReduceSumSquare": lambda x, axes: total(absolute_power(x, 2), axes),
}
for _name, _reducer in _REDUCERS.items():
    operator(_name, static_inputs=(1,), old_attributes=("axes",))(partial(_reduction, _reducer))
register("GlobalAveragePool", partial(_global_pool, mean))
register("GlobalMaxPool", partial(_global_pool, largest))


@operator("GlobalLpPool")
def global_lp_pool(node: NodeInfo) -> Converter:
    return partial(_global_pool, partial(lp_norm, node.at_least("p", 1)))
