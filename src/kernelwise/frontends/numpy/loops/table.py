"""The functions, methods and attributes that a routine can have in it.

A primitive gets the builder and emits code. A definition is plain NumPy code, in `definitions`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from kernelwise.codegen.maths.complex_numbers import from_parts
from kernelwise.core.arrays.dtypes import boolean
from kernelwise.frontends.numpy.loops import (
    assignments,
    definitions,
    elementwise,
    fusion,
    indexing,
    integers,
    products,
    python_numbers,
    reductions,
    sequences,
    shapes,
)
from kernelwise.frontends.numpy.loops.builder import RoutineBuilder
from kernelwise.frontends.numpy.loops.definitions import common, creation, views
from kernelwise.frontends.numpy.loops.elementwise import apply, as_int, as_number, cast
from kernelwise.frontends.numpy.loops.joins import branches
from kernelwise.frontends.numpy.loops.python_numbers import ROWS, as_float, math_function, to_int
from kernelwise.frontends.numpy.loops.shapes import as_array
from kernelwise.frontends.numpy.loops.values import (
    Array,
    Number,
    dtype_of,
    is_number,
    is_python_number,
)
from kernelwise.frontends.numpy.python.outside import Unsupported
from kernelwise.ops.ufuncs import row_of, shortcut_for_power

Primitive = Callable[..., Any]


def _operand(k: RoutineBuilder, value: Any) -> Any:
    return as_array(k, value) if isinstance(value, list | tuple | range) else value


def operate(k: RoutineBuilder, name: str, *operands: Any) -> Any:
    """An operator with an array among its operands."""
    given = [_operand(k, x) for x in operands]
    if name == "matmul":
        return products.matmul(k, *given)
    if (
        name == "pow"
        and type(given[1]) in (int, float)
        and (row := shortcut_for_power(given[0].dtype, given[1]))
    ):
        return apply(k, row, given[0])
    return apply(k, ROWS[name], *given)


def _ufunc(
    row: str,
    ufunc: np.ufunc,
    k: RoutineBuilder,
    *args: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
) -> Any:
    given = [_operand(k, x) for x in args[: ufunc.nin]]
    (out,) = args[ufunc.nin :] or (out if isinstance(out, tuple) else (out,))
    if dtype is not None:
        if not all(np.can_cast(dtype_of(x), dtype, "same_kind") for x in given):
            raise Unsupported(f"a ufunc's operand cannot be cast to {np.dtype(dtype)}")
        given = [cast(k, x, shapes.known_dtype(dtype)) for x in given]
    result = products.matmul(k, *given) if row == "matmul" else apply(k, row, *given)
    if out is None and where is not True:
        raise Unsupported("a ufunc has where= but no out=")
    return result if out is None else assignments.assign_result(k, out, result, where)


def _reduction(row: str, default_axis: Any, *names: str) -> Primitive:
    """`names` are its parameters after the axis."""

    def reduce_array(
        k: RoutineBuilder, a: Any, axis: Any = default_axis, *args: Any, **kwargs: Any
    ) -> Any:
        options = dict(zip(names[: len(args)], args, strict=True), **kwargs)
        out = options.pop("out", None)
        if out is not None and out.dtype != a.dtype:
            raise Unsupported("a reduction has an out of another dtype")
        result = reductions.reduction(row, k, as_array(k, a), axis, **options)
        return result if out is None else assignments.assign_result(k, out, result)

    return reduce_array


def _at(row: str, k: RoutineBuilder, a: Array, indices: Any, b: Any) -> None:
    b = _operand(k, b)
    if row not in ("add", "subtract", "multiply", "minimum", "maximum"):
        raise Unsupported(f"it calls np.{row}.at")
    if apply(k, row, a.dtype.type(0), b).dtype != a.dtype:
        raise Unsupported(f"it calls np.{row}.at with a wider operand")
    indexing.put(k, a, indices, b, row)


def _on_array(primitive: Primitive) -> Primitive:
    return lambda k, a, *args, **kwargs: primitive(k, as_array(k, a), *args, **kwargs)


def _array(
    k: RoutineBuilder, value: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K"
) -> Array:
    result: Array = as_array(k, value, dtype)
    if order not in ("K", "C", None) or copy is False:
        raise Unsupported("it asks for another order than C's, or forbids a copy")
    if copy and (result is value or order == "C"):
        return fusion.copy_of(k, result, order or "K")
    if order != "C":
        return result
    return shapes.contiguous(k, result) if result is value else fusion.copy_of(k, result, "C")


def _astype(k: RoutineBuilder, x: Any, dtype: Any, *, copy: bool = True) -> Any:
    return (
        _array(k, x, dtype, copy=copy or None)
        if isinstance(x, Array)
        else cast(k, x, shapes.known_dtype(dtype))
    )


def _where(k: RoutineBuilder, condition: Any, *choices: Any) -> Any:
    if not choices:
        return indexing.nonzero(k, cast(k, as_array(k, condition), boolean))
    return as_array(k, apply(k, "where", *(_operand(k, x) for x in (condition, *choices))))


def _scalar_type(kind: Any, k: RoutineBuilder, value: Any) -> Any:
    dtype = shapes.known_dtype(kind)
    if isinstance(value, Array) and value.ndim:
        return cast(k, value, dtype)
    return (
        elementwise.as_element(k, value, dtype)
        if is_python_number(value)
        else cast(k, as_number(k, value), dtype)
    )


def _item(k: RoutineBuilder, a: Any) -> Any:
    number = as_number(k, a)
    if number.dtype.kind in "iu":
        return as_int(k, number)
    wide = {"f": np.float64, "c": np.complex128, "b": bool}[number.dtype.kind]
    return Number(np.dtype(wide), cast(k, number, np.dtype(wide)).value, True)


def _complex(k: RoutineBuilder, real: Any, imag: Any = 0.0) -> Number:
    if dtype_of(real).kind == "c" and imag == 0.0:
        return _item(k, real)  # type: ignore[no-any-return]
    return Number(
        np.dtype(complex), from_parts(as_float(k, real).value, as_float(k, imag).value), True
    )


def _abs(k: RoutineBuilder, x: Any) -> Any:
    return python_numbers.operate(k, "abs", x) if is_python_number(x) else apply(k, "abs", x)


def _len(k: RoutineBuilder, x: Any) -> Any:
    if isinstance(x, sequences.Range):
        return x.length(k)
    if not isinstance(x, Array):
        return len(x)
    if integers.fits(n := x.shape[0]):
        return n
    # A flattened array's length is a product, whose bounds are far above any array's size.
    value, most = integers.value_of(k, n), integers.HIGHEST
    return integers.atom(value, 0, most, integers.typical(n), [(n,)], [(n,)], [n])


def _extreme(name: str, k: RoutineBuilder, a: Any, b: Any) -> Any:
    """Python's `min` or `max` of two numbers: the first, unless the second is strictly beyond."""
    if all(type(x) in (int, integers.Int) for x in (a, b)):
        return (integers.minimum if name == "lt" else integers.maximum)(k, a, b)
    beyond = apply(k, ROWS[name], b, a).value
    return branches(k, [(beyond, lambda: b), (None, lambda: a)])


def _view_as(k: RoutineBuilder, a: Array, dtype: Any = None) -> Array:
    dtype = a.dtype if dtype is None else shapes.known_dtype(dtype)
    if dtype.itemsize != a.dtype.itemsize or dtype == boolean != a.dtype:
        raise Unsupported("it views an array as bools, or as items of another size")
    return shapes.reinterpret(k, a, dtype)


def _unsupported(k: RoutineBuilder, reason: str) -> None:
    raise Unsupported(reason)


def _like(value: Any) -> Primitive:
    def like(
        k: RoutineBuilder, a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
    ) -> Array:
        if order == "C":
            a = fusion.copy_of(k, as_array(k, a))  # A formula has no order yet.
        elif order != "K":
            raise Unsupported(f"it asks for the order {order!r}")
        return shapes.like(k, as_array(k, a), dtype, shape, value)

    return like


def _filled(value: int) -> Primitive:
    return lambda k, shape, dtype=None, order="C": shapes.full(
        k, shape, value, np.dtype(dtype), order
    )


def _dtype_like(k: RoutineBuilder, value: Any) -> Any:
    if is_python_number(value):
        return dtype_of(value).type(0).item()
    return value.dtype if isinstance(value, Array | Number) else value


_ROUNDINGS = {
    int: "",
    math.trunc: "",
    math.floor: "floor",
    math.ceil: "ceil",
    common.nearest_int: "rint",
}
_MATH = {"acos": "arccos", "asin": "arcsin", "atan": "arctan", "atan2": "arctan2", "pow": "power"}
_MATH |= {"acosh": "arccosh", "asinh": "arcsinh", "atanh": "arctanh"}
_MATH |= {"radians": "deg2rad", "degrees": "rad2deg"}
_SAME = """sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan sinh cosh tanh erf erfc fabs fmod
copysign hypot isnan isinf isfinite"""
_MATH |= {name: name for name in _SAME.split()}

_PRIMITIVES: dict[Any, Primitive] = {
    **{getattr(math, name): partial(math_function, row) for name, row in _MATH.items()},
    **{function: lambda k, x, row=row: to_int(k, x, row) for function, row in _ROUNDINGS.items()},
    common.natural_log: partial(math_function, "log"),
    common.smaller: partial(_extreme, "lt"),
    common.larger: partial(_extreme, "gt"),
    common.positions: shapes.positions,
    common.totals_at: indexing.totals_at,
    common.order_of: lambda k, a: shapes.order_of(k, [a]),
    common.short_roll: shapes.short_roll,
    common.diagonal_view: partial(shapes.diagonal, writeable=True),
    common.unsupported: _unsupported,
    common.dtype_of: lambda k, x: dtype_of(x),
    common.shape_of: lambda k, x: x.shape if isinstance(x, Array) else (),
    common.known: lambda k, n: operator.index(n),
    float: as_float,
    complex: _complex,
    abs: _abs,
    len: _len,
    range: sequences.Range,
    operator.index: as_int,
    int.bit_length: lambda k, n: integers.bit_length(k, as_int(k, n)),
    np.ndarray.item: _item,
    np.ndarray.view: _view_as,
    np.ndarray.astype: _astype,
    np.sum: _reduction("add", None, "dtype", "out", "keepdims"),
    np.prod: _reduction("multiply", None, "dtype", "out", "keepdims"),
    **dict.fromkeys((np.max, np.amax), _reduction("maximum", None, "out", "keepdims")),
    **dict.fromkeys((np.min, np.amin), _reduction("minimum", None, "out", "keepdims")),
    np.nanmax: _reduction("fmax", None, "out", "keepdims"),
    np.nanmin: _reduction("fmin", None, "out", "keepdims"),
    np.any: _reduction("logical_or", None, "out", "keepdims"),
    np.all: _reduction("logical_and", None, "out", "keepdims"),
    np.where: _where,
    np.nonzero: _where,
    np.flatnonzero: _on_array(lambda k, a: indexing.flat_nonzero(k, cast(k, a, boolean))),
    np.array: _array,
    **dict.fromkeys(
        (np.asarray, np.asanyarray),
        lambda k, a, dtype=None, order=None: _array(k, a, dtype, copy=None, order=order),
    ),
    np.empty: shapes.empty,
    np.ndarray: lambda k, shape, dtype=None: shapes.empty(k, shape, dtype),
    np.full: shapes.full,
    np.zeros: _filled(0),
    np.ones: _filled(1),
    np.empty_like: _like(None),
    np.zeros_like: _like(0),
    np.ones_like: _like(1),
    np.full_like: lambda k, a, fill_value, *args, **kwargs: _like(fill_value)(
        k, a, *args, **kwargs
    ),
    np.reshape: _on_array(shapes.reshape),
    np.transpose: _on_array(shapes.transpose),
    np.broadcast_to: shapes.broadcast_view,
    np.diagonal: _on_array(shapes.diagonal),
    np.lib.stride_tricks.sliding_window_view: _on_array(shapes.windows),
    np.concatenate: shapes.concatenate,
    np.real: partial(shapes.complex_part, 0),
    np.imag: partial(shapes.complex_part, 1),
    np.tensordot: lambda k, a, b, axes=2: products.tensordot(
        k, as_array(k, a), as_array(k, b), axes
    ),
    np.einsum: products.einsum,
    np.result_type: lambda k, *values: np.result_type(*(_dtype_like(k, x) for x in values)),
    np.shape: _on_array(lambda k, a: a.shape),
    np.ndim: lambda k, a: 0 if is_number(a) else as_array(k, a).ndim,
}

_SAME_METHODS = """sum prod max min any all mean var std argmax argmin cumsum cumprod dot trace
diagonal nonzero clip round ravel squeeze swapaxes repeat take"""
METHODS: dict[str, Any] = {name: getattr(np, name) for name in _SAME_METHODS.split()}
METHODS |= {
    name: getattr(np.ndarray, name)
    for name in ["astype", "copy", "fill", "flatten", "item", "reshape", "transpose", "view"]
}
METHODS |= {"bit_length": int.bit_length, "conj": views.conjugate, "conjugate": views.conjugate}
ATTRIBUTES: dict[str, Any] = {
    "shape": common.shape_of,
    "dtype": common.dtype_of,
    "ndim": np.ndim,
    "size": np.size,
    "T": np.transpose,
    "mT": np.matrix_transpose,
    "real": np.real,
    "imag": np.imag,
    "itemsize": views.itemsize,
    "nbytes": views.nbytes,
}
UFUNC_METHODS = {"outer": definitions.products.outer, "accumulate": definitions.scans.accumulate}


def find(function: Any) -> Any:
    """The function's primitive or definition, if it has one."""
    if isinstance(function, np.ufunc):
        row = "matmul" if function is np.matmul else row_of(function)
        return partial(_ufunc, row, function) if row else common.DEFINITIONS.get(function)
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc) and (
        row := row_of(ufunc)
    ):
        if function.__name__ == "reduce" and row in reductions.REDUCIBLE:
            return _reduction(row, 0, "dtype", "out", "keepdims")
        return partial(_at, row) if function.__name__ == "at" else None
    if isinstance(function, type) and issubclass(function, np.number | np.bool_):
        return partial(_scalar_type, function)
    if function in _PRIMITIVES:
        return _PRIMITIVES[function]
    if isinstance(function, FunctionType) and str(function.__module__).startswith("scipy.special."):
        return common.DEFINITIONS.get(f"scipy.special.{function.__name__}")
    return function if is_definition(function) else common.DEFINITIONS.get(function)


def is_definition(function: Any) -> bool:
    package = isinstance(function, FunctionType) and function.__globals__.get("__package__")
    return package == definitions.__name__


def definition_of_item(container: Any) -> Any:
    if container is np.mgrid:
        return creation.dense_grid
    return creation.open_grid if container is np.ogrid else None


def suits_plain_values(function: Any, args: list[Any]) -> bool:
    """Whether the function itself is the way to compute it, if no value is a run-time one."""
    if isinstance(function, np.ufunc) or (
        isinstance(function, type) and issubclass(function, np.generic)
    ):
        return all(map(is_number, args))
    return (
        getattr(function, "__module__", None) in ("builtins", "math") or function is int.bit_length
    )
