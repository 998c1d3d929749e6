"""Products of a routine's arrays. A large matrix product is a call of the tuned `matmul`."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_letters
from typing import Any

import numpy as np

from kernelwise.frontends.numpy.loops import (
    elementwise,
    fusion,
    integers,
    matrix_vector,
    memory,
    shapes,
)
from kernelwise.frontends.numpy.loops.builder import Failure, RoutineBuilder
from kernelwise.frontends.numpy.loops.hand_overs import call_python
from kernelwise.frontends.numpy.loops.integers import Integer, product, typical
from kernelwise.frontends.numpy.loops.reductions import reduce_into, reduction
from kernelwise.frontends.numpy.loops.values import Array, along, view
from kernelwise.frontends.numpy.python.outside import Unsupported

_CALL_FROM = 8192  # multiplications; the call takes as long as a nest does for so many
_MISMATCH = Failure(ValueError, "the product's operands have the extents {} and {} along its sum")
Labelled = tuple[Array, str]


def _multiply_matrices(arrays: list[Any]) -> None:
    from kernelwise.dispatch.calls.op_function import function_named

    a, b, out = arrays
    (np.matmul if out.dtype.kind == "c" else function_named("matmul"))(a, b, out=out)


def _aligned(
    k: RoutineBuilder, array: Array, own: str, labels: str, extents: dict[str, Integer]
) -> Array:
    """A view with an axis for each label. One that the array has twice is a diagonal."""
    index = [
        along(None if n == 1 else labels.index(x), len(labels))
        for x, n in zip(own, array.shape, strict=True)
    ]
    return view(k, array, [extents[x] if x in own else 1 for x in labels], index)


def _terms(k: RoutineBuilder, operands: Sequence[Labelled], labels: str, extents: Any) -> Array:
    first, *others = (_aligned(k, *x, labels, extents) for x in operands)
    return elementwise.apply(k, "multiply", first, *others) if others else first


def _matrix_product(
    k: RoutineBuilder, a: Labelled, b: Labelled, groups: list[str], extents: Any
) -> Array:
    """The groups are the batch, the rows, the columns and the depth."""
    batch, rows, columns, depth = groups
    dtype, sizes = np.result_type(a[0].dtype, b[0].dtype), [extents[x] for x in batch]

    def matrices(operand: Labelled, down: str, across: str) -> Array:
        own = _aligned(
            k, elementwise.cast(k, operand[0], dtype), operand[1], batch + down + across, extents
        )
        sides = (product([extents[x] for x in group]) for group in (down, across))
        fusion.give_memory(k, result := shapes.reshape(k, own, [*own.shape[: len(batch)], *sides]))
        return result

    left, right = matrices(a, rows, depth), matrices(b, depth, columns)
    out = memory.empty(k, dtype, (*sizes, left.shape[-2], right.shape[-1]))
    work = product([*out.shape, left.shape[-1]])
    is_small = k.as_condition(integers.is_less(k, work, _CALL_FROM))
    with k.only_if(is_small, rarely=typical(work) >= _CALL_FROM):
        own = dict(zip(batch + "()+", (*out.shape, left.shape[-1]), strict=True))
        terms = _terms(k, [(left, batch + "(+"), (right, batch + "+)")], batch + "()+", own)
        reduce_into(k, "add", elementwise.broadcast_to(k, terms, (*own.values(),)), [out.ndim], out)
    with k.only_if(~is_small):
        call_python(k, _multiply_matrices, [left, right, out])
        k.spend(integers.value_of(k, work) // 8)
    return shapes.reshape(k, out, [extents[x] for x in batch + rows + columns])


def _matrix_groups(
    operands: Sequence[Labelled], result: str, summed: str, extents: Any
) -> list[str] | None:
    """The labels of the batch, the rows, the columns and the depth, if it is a matrix product."""
    a, b = ({x for x, n in zip(own, y.shape, strict=True) if n != 1} for y, own in operands)
    batch = "".join(x for x in result if (x in a) == (x in b))
    rows, columns = ("".join(x for x in result if x in own) for own in (a - b, b - a))
    depth = product([extents[x] for x in summed])
    is_short = isinstance(depth, int) and depth <= 4
    fits = all({*own} <= y | {*batch} for (_, own), y in zip(operands, (a, b), strict=True))
    is_product = rows and columns and fits and {*summed} <= a & b
    return [batch, rows, columns, summed] if is_product and not is_short else None


def _matrix_vector(
    k: RoutineBuilder, operands: Sequence[Labelled], result: str, extents: Any
) -> Any:
    if sorted(x.ndim for x, _ in operands) != [1, 2] or any(1 in x.shape for x, _ in operands):
        return None
    vector, matrix = sorted(operands, key=lambda x: x[0].ndim)
    if len(labels := result + vector[1]) != 2 or {*labels} != {*matrix[1]} or result == vector[1]:
        return None
    aligned = _aligned(k, *matrix, labels, extents), _aligned(k, *vector, vector[1], extents)
    return matrix_vector.product(k, *aligned)


def _contract(k: RoutineBuilder, operands: Sequence[Labelled], result: str, extents: Any) -> Any:
    labels = "".join(dict.fromkeys(result + "".join(own for _, own in operands)))
    summed, dtype = labels[len(result) :], np.result_type(*(x.dtype for x, _ in operands))
    has_kernel = len(operands) == 2 and dtype.char in "fdFD"
    if has_kernel and (groups := _matrix_groups(operands, result, summed, extents)):
        found = _matrix_product(k, operands[0], operands[1], groups, extents)
        return shapes.transpose(k, found, ["".join(groups).index(x) for x in result])
    if dtype.char in "fd" and (found := _matrix_vector(k, operands, result, extents)) is not None:
        return found
    terms = _terms(k, operands, labels, extents)
    if not summed:
        return terms if result or not isinstance(terms, Array) else elementwise.as_number(k, terms)
    k.spend(-(integers.value_of(k, product(terms.shape)) * dtype.itemsize // 9))  # BLAS is faster.
    return reduction(
        "add", k, terms, tuple(range(len(result), len(labels))), dtype, widens=dtype.char == "e"
    )


def _still_needed(operands: Sequence[Labelled], pair: tuple[int, int], result: str) -> str:
    """The labels that the product of this pair must keep."""
    others = result + "".join(own for n, (_, own) in enumerate(operands) if n not in pair)
    return "".join(x for x in dict.fromkeys("".join(operands[n][1] for n in pair)) if x in others)


def contraction(
    k: RoutineBuilder, operands: Sequence[Labelled], result: str, broadcasts: str = ""
) -> Any:
    """The Einstein sum. Only the labels in `broadcasts` may have an extent of 1 in one operand."""
    extents = dict[str, Integer]()
    for array, own in operands:
        for label, extent in zip(own, array.shape, strict=True):
            known = extents.setdefault(label, extent)
            if label in broadcasts and 1 in (known, extent):
                extents[label] = extent if known == 1 else known
            elif label in broadcasts:
                k.retry_if(integers.differs(k, known, extent))
            else:
                elementwise.require_equal(k, known, extent, _MISMATCH)
    rest = [*operands]
    while len(rest) > 2:
        pairs = [(a, b) for b in range(len(rest)) for a in range(b)]
        kept = {pair: _still_needed(rest, pair, result) for pair in pairs}
        sizes = {pair: typical(product([extents[x] for x in kept[pair]])) for pair in pairs}
        pair = min(pairs, key=sizes.__getitem__)
        found = shapes.as_array(k, _contract(k, [rest[n] for n in pair], kept[pair], extents))
        rest = [(found, kept[pair]), *(x for n, x in enumerate(rest) if n not in pair)]
    return _contract(k, rest, result, extents)


def matmul(k: RoutineBuilder, a: Any, b: Any) -> Any:
    a, b = shapes.as_array(k, a), shapes.as_array(k, b)
    if not (a.ndim and b.ndim):
        raise Unsupported("matmul takes no scalar")
    batch = ascii_letters[3 : 1 + max(a.ndim, b.ndim)]
    first, second = (batch[len(batch) - max(0, x.ndim - 2) :] for x in (a, b))
    rows, columns = "a" * (a.ndim > 1), "b" * (b.ndim > 1)
    operands = (a, f"{first}{rows}c"), (b, f"{second}c{columns}")
    return contraction(k, operands, batch + rows + columns, batch)


def tensordot(k: RoutineBuilder, a: Array, b: Array, axes: Any = 2) -> Any:
    if isinstance(axes, int):
        axes = range(-axes, 0), range(axes)
    first, second = [*ascii_letters[: a.ndim]], [*ascii_letters[a.ndim : a.ndim + b.ndim]]
    for own, other in zip(*([x] if isinstance(x, int) else x for x in axes), strict=True):
        second[other] = first[own]
    result = "".join(x for x in first + second if (x in first) != (x in second))
    return contraction(k, [(a, "".join(first)), (b, "".join(second))], result)


def einsum(k: RoutineBuilder, subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    arrays = [shapes.as_array(k, x) for x in operands]
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")
    pairs = [*zip(arrays, inputs.split(","), strict=True)]
    spare = "".join(x for x in ascii_letters if x not in subscripts)
    counts = [x.ndim + 3 - len(own) if "..." in own else 0 for x, own in pairs]
    batch = spare[: max(counts)]
    labelled = [
        (x, own.replace("...", batch[len(batch) - n :]))
        for (x, own), n in zip(pairs, counts, strict=True)
    ]
    if not arrow:
        result = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    if batch and "..." not in result:
        raise Unsupported("einsum sums over an ellipsis")
    return contraction(k, labelled, result.replace("...", batch), ascii_letters)
