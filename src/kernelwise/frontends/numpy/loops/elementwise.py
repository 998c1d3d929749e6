"""NumPy's elementwise operations on a routine's numbers and arrays: promotion and broadcasting."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from kernelwise.backends.cpu.nest import elements
from kernelwise.codegen.language.values import Value
from kernelwise.codegen.lower_expression import can_lower
from kernelwise.core.arrays.dtypes import boolean, int32, int64, uint64
from kernelwise.core.arrays.expressions import Expr
from kernelwise.frontends.numpy.loops import fusion, integers, memory
from kernelwise.frontends.numpy.loops.builder import Failure, RoutineBuilder
from kernelwise.frontends.numpy.loops.integers import Int, Integer, both, differs, is_at_least
from kernelwise.frontends.numpy.loops.joins import by_cases
from kernelwise.frontends.numpy.loops.values import (
    Array,
    Either,
    Map,
    Number,
    Selection,
    Shape,
    Use,
    along,
    dtype_of,
    is_dynamic,
    is_number,
    is_python_number,
    reachable,
)
from kernelwise.frontends.numpy.python.outside import Unsupported
from kernelwise.ops import terms
from kernelwise.ops.elementwise_table import COMPARISONS
from kernelwise.ops.terms import Term

_LONGEST_FORMULA = 150  # arrays
_WEAK: dict[str, Any] = {"i": 0, "f": 0.0, "c": 0j}
_MISMATCH = Failure(
    ValueError, "operands could not be broadcast together: the extents are {} and {}"
)
# NumPy takes about so many nanoseconds for a call, and one for so many bytes of its result.
CALL_NS, BYTES_PER_NS = 400, 16


def as_number(k: RoutineBuilder, value: Any) -> Number:
    """Of a number of any sort, or of an array with no axes."""
    if isinstance(value, Array) and not value.ndim:
        return memory.load(k, value.dtype, fusion.give_memory(k, value).place.origin)
    if isinstance(value, Int):
        return Number(int64, integers.value_of(k, value), True)
    if not is_number(value):
        raise Unsupported(f"it computes with a value of type {type(value).__name__}")
    if isinstance(value, Number):
        return value
    return Number(
        dtype_of(value), elements.constant(k, value, dtype_of(value)), is_python_number(value)
    )


def as_int(k: RoutineBuilder, value: Any) -> Integer:
    """As `operator.index`."""
    if isinstance(value, Either):
        return by_cases(k, partial(as_int, k), value)  # type: ignore[no-any-return]
    if not is_dynamic(value):
        return int(value.__index__())
    if isinstance(value, Int):
        return value
    number = as_number(k, value)
    if number.dtype == boolean and number.is_python:
        return integers.of_value(k, number.value, 0, 1)
    if number.dtype.kind not in "iu":
        raise Unsupported(f"it takes a {number.dtype} as an int")
    if number.dtype == uint64:
        k.retry_if(number.value.view(int64) < 0)
    result = integers.of_value(
        k, number.value, np.iinfo(number.dtype).min, np.iinfo(number.dtype).max
    )
    for each in result.atoms():  # type: ignore[union-attr]
        each.reads = number.reads
    return result


def _is_outside(k: RoutineBuilder, x: Integer, dtype: np.dtype) -> Value | bool:
    low, high = np.iinfo(dtype).min, min(integers.HIGHEST, np.iinfo(dtype).max)
    return integers.either(integers.is_less(k, x, low), integers.is_less(k, high, x))


def require_range(k: RoutineBuilder, x: Integer, dtype: np.dtype) -> None:
    failure = Failure(OverflowError, f"Python integer {{}} out of bounds for {dtype}")
    k.fail_if(_is_outside(k, x, dtype), failure, integers.emit(k, x))


def _common_extent(k: RoutineBuilder, a: Integer, b: Integer) -> Integer:
    if a == b or 1 in (a, b):
        return b if a == 1 else a

    def make() -> Integer:
        wrong = both(differs(k, a, b), differs(k, a, 1), differs(k, b, 1))
        k.fail_if(wrong, _MISMATCH, integers.emit(k, a), integers.emit(k, b))
        sure = [n for n in (a, b) if is_at_least(n, 2)]
        return min(sure, key=is_dynamic) if sure else integers.select(k, differs(k, a, 1), a, b)

    return k.once(("common", frozenset((a, b))), make)


def common_shape(k: RoutineBuilder, shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(reduce(partial(_common_extent, k), column) for column in columns)


def _use(k: RoutineBuilder, array: Array, shape: Shape) -> Use:
    def stretch(own: Integer, extent: Integer) -> Integer:
        if own in (1, extent) or is_at_least(own, 2):
            return 1
        return k.once(
            ("stretch", own, extent), lambda: integers.select(k, differs(k, own, extent), 0, 1)
        )

    rank, first = len(shape), len(shape) - array.ndim
    index = (along(None if n == 1 else axis, rank) for axis, n in enumerate(array.shape, first))
    return Use(array, tuple(index), tuple(map(stretch, array.shape, shape[first:])))


def require_equal(k: RoutineBuilder, a: Integer, b: Integer, failure: Failure = _MISMATCH) -> None:
    def check() -> None:
        k.fail_if(differs(k, a, b), failure, integers.emit(k, a), integers.emit(k, b))

    if a != b:
        k.once(("equal", frozenset((a, b))), check)


def broadcast_to(k: RoutineBuilder, value: Any, shape: Shape) -> Array:
    """A formula of that shape, for an array or a number."""
    if not isinstance(value, Array):
        number = as_number(k, value)
        expr = (
            Expr.input(0, number.dtype) if is_dynamic(value) else Expr.constant(value, number.dtype)
        )
        return Array(k, number.dtype, shape, Map(expr, [number] if is_dynamic(value) else [], "C"))
    if value.ndim > len(shape):
        raise Unsupported("it assigns an array that has more axes than its place")
    for own, extent in zip(value.shape[::-1], shape[::-1], strict=False):
        if own not in (1, extent):
            wrong = both(differs(k, own, extent), differs(k, own, 1))
            k.fail_if(wrong, _MISMATCH, integers.emit(k, own), integers.emit(k, extent))
    return Array(k, value.dtype, shape, Map(Expr.input(0, value.dtype), [_use(k, value, shape)]))


def spend(k: RoutineBuilder, shape: Shape, dtype: np.dtype, instructions: float = 1) -> None:
    """Count the time that NumPy would take for an operation."""
    k.operations += 1
    weight = round(dtype.itemsize * (1 + instructions / 8))
    k.spend(CALL_NS + integers.value_of(k, integers.product(shape)) * weight // BYTES_PER_NS)


def mapped(k: RoutineBuilder, expr: Expr, inputs: Sequence[Array | Number]) -> Array | Number:
    """The expression over inputs that broadcast together."""
    if not can_lower(expr):
        raise Unsupported(f"there is no kernel for {expr.op} on {expr.args[0].dtype}")
    arrays = [x for x in inputs if isinstance(x, Array) and x.ndim]
    if not arrays:
        return Number(
            expr.dtype, elements.evaluate(k, expr, *(as_number(k, x).value for x in inputs))
        )
    first = arrays[0].node
    if all(
        type(x.node) is Selection and (x.node.mask, x.ndim) == (first.mask, arrays[0].ndim)
        for x in arrays
    ):
        full = mapped(k, expr, [x.node.full if x in arrays else x for x in inputs])
        return first.again(full)  # type: ignore[no-any-return]
    if len(reachable(arrays)) > _LONGEST_FORMULA:
        for array in arrays:
            fusion.give_memory(k, array)
    shape = common_shape(k, [x.shape for x in arrays])
    args = [_use(k, x, shape) if x in arrays else as_number(k, x) for x in inputs]
    spend(
        k,
        shape,
        max((x.dtype for x in arrays), key=lambda x: x.itemsize),
        fusion.instructions(expr),
    )
    return Array(k, expr.dtype, shape, Map(expr, args))


def _terms(k: RoutineBuilder, row: str, values: Sequence[Any]) -> tuple[list[Term], list[Any]]:
    found, inputs = list[Term](), list[Any]()
    for value in values:
        if isinstance(value, np.generic):
            found.append(Term(Expr.constant(value, value.dtype)))
        elif not is_dynamic(value) and is_number(value):
            found.append(Term.constant(value))
        elif is_dynamic(value):
            dtype = dtype_of(value)
            # Ints are compared exactly, which needs no promotion.
            is_exact = row in COMPARISONS and all(dtype_of(x).kind in "biu" for x in values)
            is_weak = is_python_number(value) and not is_exact
            found.append(
                Term(Expr.input(len(inputs), dtype), _WEAK.get(dtype.kind) if is_weak else None)
            )
            inputs.append(value)
        else:
            raise Unsupported(f"it computes with a value of type {type(value).__name__}")
    return found, inputs


def _expression(k: RoutineBuilder, row: str, values: Sequence[Any]) -> tuple[Expr, list[Any]]:
    found, inputs = _terms(k, row, values)
    return terms.apply(row, found, ("x", "lo", "hi")), inputs


def _without_choices(k: RoutineBuilder, row: str, values: Sequence[Any]) -> list[Any]:
    """A float that may be Python's or NumPy's needs no branch, if both give the same result."""

    def merged(at: int, value: Any) -> Any:
        if not isinstance(value, Either) or not all(map(is_number, value.choices)):
            return value
        wide = np.result_type(*map(dtype_of, value.choices))
        first = [x.choices[-1] if isinstance(x, Either) else x for x in values]
        tried = (*value.choices, wide.type(0))
        results = (_expression(k, row, [*first[:at], x, *first[at + 1 :]])[0] for x in tried)
        same = len({(x.dtype, x.args[at].dtype) for x in results}) == 1
        return (
            by_cases(k, lambda x: cast(k, x, wide), value) if same and wide.kind == "f" else value
        )

    return [merged(at, value) for at, value in enumerate(values)]


def apply(k: RoutineBuilder, row: str, *values: Any) -> Any:
    """A row of the elementwise table, or `clamp`, as NumPy's ufunc would compute it."""
    if any(isinstance(x, Either) for x in values):
        if row != "clamp" and any(isinstance(x, Array) for x in values):
            values = (*_without_choices(k, row, values),)
        return by_cases(k, partial(apply, k, row), *values)
    expr, inputs = _expression(k, row, values)
    for node in expr.nodes():
        if node.op == "cast" and node.dtype.kind in "iu" and node.args[0].op == "input":
            given = inputs[node.args[0].value]
            if isinstance(given, Int) and row in ("clamp", "where", *COMPARISONS):
                k.retry_if(_is_outside(k, given, node.dtype))
            elif isinstance(given, Int):
                require_range(k, given, node.dtype)
    if negative := terms.negative_exponents(expr):
        failure = Failure(ValueError, "Integers to negative integer powers are not allowed.")
        k.fail_if(k.any_of(mapped(k, negative, inputs)), failure)
    return mapped(k, expr, inputs)


def cast(k: RoutineBuilder, value: Any, dtype: np.dtype) -> Any:
    """As `astype` with no copy. A number becomes a NumPy scalar."""
    if isinstance(value, Either):
        return by_cases(k, lambda x: cast(k, x, dtype), value)
    source = value if isinstance(value, Array) else as_number(k, value)
    if source.dtype == dtype:
        return source if isinstance(source, Array) else Number(dtype, source.value)
    if source.dtype.kind == "c" and dtype.kind not in "bc":
        raise Unsupported("it casts a complex number to a real one")
    expr = Expr.input(0, source.dtype)
    if source.dtype.kind == "f" and dtype.kind in "iu" and dtype not in (int32, uint64):
        # A float that a narrow integer cannot hold wraps around in NumPy.
        expr = expr.cast(int32 if dtype.itemsize < 4 else int64)
    result = mapped(k, terms.converted(expr, dtype), [source])
    return broadcast_to(k, result, ()) if isinstance(source, Array) and not source.ndim else result


def as_element(k: RoutineBuilder, value: Any, dtype: np.dtype) -> Any:
    """A number as an array stores it, or as `dtype.type(value)` gives it."""
    if isinstance(value, Either):
        return by_cases(k, lambda x: as_element(k, x, dtype), value)
    if not is_dynamic(value):
        if not is_number(value):
            raise Unsupported(f"it stores a value of type {type(value).__name__} in an array")
        (cell := np.empty(1, dtype))[0] = value
        return cell[0]
    if isinstance(value, Int) and dtype.kind in "iu":
        require_range(k, value, dtype)
    elif dtype.kind in "iu" and not np.can_cast(dtype_of(value), dtype):
        # What NumPy does with a number that does not fit depends on both types.
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        fits = (apply(k, "greater_equal", value, low), apply(k, "less", value, high + 1))
        k.retry_if(~(fits[0].value & fits[1].value))
    return cast(k, as_number(k, value), dtype)


def is_true(k: RoutineBuilder, value: Any) -> Value | bool:
    if isinstance(value, Int):
        return differs(k, value, 0)
    if isinstance(value, Array) and value.ndim:
        raise Unsupported("it branches on an array")
    return cast(k, as_number(k, value), boolean).value  # type: ignore[no-any-return]
