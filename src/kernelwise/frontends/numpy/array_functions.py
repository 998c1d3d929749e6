"""The functions of NumPy that a graph can have, apart from ufuncs. Each takes a tracer first."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelwise.core.errors import TraceError
from kernelwise.dispatch.calls.op_function import function_named
from kernelwise.graph.ir import builder


def _like_shape_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """For NumPy's functions that only add or drop axes of one: ask it for the shape."""

    def traced(_: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
        # Every other axis is shown to NumPy as 2 long, so that a symbolic size stays one.
        shown = np.broadcast_to(0, [1 if n == 1 else 2 for n in a.node.shape])
        others = (n for n in a.node.shape if n != 1)
        shape = function(shown, *args, **kwargs).shape
        return a.reshape([1 if n == 1 else next(others) for n in shape])

    return traced


def _concatenate(tracer: Any, values: Sequence[Any], axis: int | None = 0) -> Any:
    trace = tracer.traced_by
    return trace.new_array(builder.concatenate([*map(trace.node, values)], axis))


def _stack(tracer: Any, values: Sequence[Any], axis: int = 0) -> Any:
    return _concatenate(tracer, [np.expand_dims(value, axis) for value in values], axis)


def _clip(
    _: Any,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    return function_named("clamp")(
        a, min if a_min is None else a_min, max if a_max is None else a_max, out
    )


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.where: lambda _, condition, a, b: function_named("where")(condition, a, b),
    np.clip: _clip,
    np.transpose: lambda _, a, axes=None: a.transpose(axes),
    np.reshape: lambda _, a, shape: a.reshape(shape),
    np.expand_dims: _like_shape_function(np.expand_dims),
    np.squeeze: _like_shape_function(np.squeeze),
    **{
        getattr(np, op): lambda _, a, *args, op=op, **kwargs: getattr(a, op)(*args, **kwargs)
        for op in ("sum", "mean", "max", "min")
    },
    np.shape: lambda _, a: a.shape,
    np.ndim: lambda _, a: a.ndim,
}


def call(tracer: Any, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if function not in _FUNCTIONS:
        raise TraceError(f"np.{function.__name__} cannot be traced; kernelwise's own ops can")
    try:
        inspect.signature(_FUNCTIONS[function]).bind(tracer, *args, **kwargs)
    except TypeError as error:
        raise TraceError(f"np.{function.__name__} cannot be traced like this: {error}") from None
    return _FUNCTIONS[function](tracer, *args, **kwargs)
