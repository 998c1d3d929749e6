"""Products of a large matrix and a vector. In `A.T @ f(A @ x)`, one pass over `A` serves both."""

from __future__ import annotations

from typing import Any

from kernelwise.frontends.numpy.loops import (
    elementwise,
    fusion,
    integers,
    memory,
    nests,
    reductions,
)
from kernelwise.frontends.numpy.loops.builder import RoutineBuilder
from kernelwise.frontends.numpy.loops.integers import typical
from kernelwise.frontends.numpy.loops.nest_plans import Job, Leaf
from kernelwise.frontends.numpy.loops.values import (
    Affine,
    Array,
    Memory,
    RowProducts,
    Selection,
    along,
    reachable,
    view,
)

_LARGE_BYTES = 1 << 19  # A smaller matrix stays in the cache from one product to the next.


def _terms(k: RoutineBuilder, matrix: Array, vector: Array) -> Any:
    return elementwise.apply(k, "multiply", matrix, view(k, vector, matrix.shape, [along(1, 2)]))


def _row_job(k: RoutineBuilder, matrix: Array, vector: Array) -> tuple[Job, Array]:
    """The job for the product, and the array that it will fill."""
    out, formula = (
        memory.empty(k, matrix.dtype, matrix.shape[:1]),
        fusion.Formula(matrix.shape, False, {}),
    )
    place = Affine(out.node.place.origin, (out.dtype.itemsize, 0))
    return reductions.job_for("add", _terms(k, matrix, vector), [1], place, None, formula), out


def _waiting(k: RoutineBuilder, matrix: Array, vector: Array) -> Array:
    def compute() -> Memory:
        job, out = _row_job(k, matrix, vector)
        nests.run(k, job)
        return out.node  # type: ignore[no-any-return]

    fusion.give_memory(k, vector)
    # These are arrays of its own, so nothing that happens to the operands later can change them.
    matrix, vector = (Array(k, x.dtype, x.shape, x.node) for x in (matrix, vector))
    return Array(k, matrix.dtype, matrix.shape[:1], RowProducts(matrix, vector, compute))


def _in_one_pass(k: RoutineBuilder, matrix: Array, vector: Array) -> Any:
    """None unless each element of the vector needs only its own row's product."""
    inside = reachable([vector])
    waiting = [x for x in inside if type(x.node) is RowProducts]
    if len(waiting) != 1 or any(type(x.node) is Selection for x in inside):
        return None
    rows, factor, _ = waiting[0].node
    if (rows.node.place.origin, rows.shape[0]) != (matrix.node.place.origin, vector.shape[0]):
        return None
    first, products = _row_job(k, rows, factor)
    waiting[0].node = products.node
    formula = fusion.Formula(vector.shape, False, {})
    value, (place, roots, _) = formula.add(vector), products.node
    own = (x for x in formula.leaves if x.kind == "memory" and x.array.node.roots == roots)
    if formula.stretches or any(x.place != place for x in own):
        nests.run(k, first)
        return None
    weights = memory.empty(k, vector.dtype, vector.shape)
    second = Job(
        vector.shape, value, [*formula.leaves, Leaf("memory", vector.dtype, weights.node.place)]
    )
    return reductions.by_rows(k, "add", _terms(k, matrix, weights), 1, [first, second])


def product(k: RoutineBuilder, matrix: Array, vector: Array) -> Any:
    """`matrix @ vector`, or None where an ordinary reduction serves as well."""
    size = typical(integers.product(matrix.shape)) * matrix.dtype.itemsize
    if not matrix.has_memory or matrix.dtype != vector.dtype or size < _LARGE_BYTES:
        return None
    is_tall = [typical(n) >= reductions.TALL_FROM for n in matrix.shape]
    down, across = (stride == matrix.dtype.itemsize for stride in matrix.node.place.strides)
    if across and is_tall[0]:
        return _waiting(k, matrix, vector)
    return _in_one_pass(k, matrix, vector) if down and is_tall[1] else None
