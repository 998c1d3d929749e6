"""The calls that test cases are made from: a built-in op's samples, or an example at many sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.errors import ArgumentError
from kernelwise.core.kernels.problem import NOTHING
from kernelwise.dispatch.calls.op_function import functions
from kernelwise.ops.definition import EDGE_EXTENTS, Op

_MAX_ELEMENTS = 1 << 20  # of a resized example
_SMALL_EXTENTS = (3, 5, 2, 7)
# Each guess is the first array's shape and the others'. They suit elementwise ops, ops on rows, and
# matrix products.
_GUESSES = [((9,), (9,)), ((6, 9), (6, 9)), ((6, 9), (9,)), ((6, 9), (9, 4))]
_GUESSED_NUMBERS = {"int": 2, "float": 0.5, "bool": True}


class SampleCall(NamedTuple):
    """A call without its strides and data. Without an `example` it has no dtypes either."""

    shapes: Mapping[str, Shape]
    options: Mapping[str, Any]
    example: Mapping[str, Any] = NOTHING  # each operand's value
    dtypes: Mapping[str, np.dtype] = NOTHING  # as in `Sample`

    @property
    def size(self) -> int:
        return sum(map(prod, self.shapes.values()))


def _defaults(op: Op) -> dict[str, Any]:
    parameters = op.signature.parameters.values() if hasattr(op, "signature") else ()
    return {p.name: p.default for p in parameters if p.default is not p.empty and p.name != "out"}


def from_samples(op: Op) -> Iterator[SampleCall]:
    defaults = {name: value for name, value in _defaults(op).items() if name not in op.operands}
    for shapes, options, dtypes in op.samples():
        given = {name: shapes[name] for name in op.operands if name in shapes}
        yield SampleCall(given, {**defaults, **options}, dtypes=dtypes)


def _resized(call: SampleCall) -> Iterator[SampleCall]:
    """Set each extent in turn to all `EDGE_EXTENTS`, with the others unchanged and then small.

    Equal extents stay equal, and 1 stays 1, so that arrays which fitted together still do.
    """
    extents = sorted({n for shape in call.shapes.values() for n in shape if n > 1})
    small = dict(zip(extents, _SMALL_EXTENTS, strict=False))
    changes = [base | {n: edge} for base in ({}, small) for n in extents for edge in EDGE_EXTENTS]
    seen = {tuple(call.shapes.values())}
    yield call
    for change in changes:
        shapes = {name: tuple(change.get(n, n) for n in s) for name, s in call.shapes.items()}
        resized = call._replace(shapes=shapes)
        if tuple(shapes.values()) not in seen and resized.size <= _MAX_ELEMENTS:
            seen.add(tuple(shapes.values()))
            yield resized


def from_example(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[SampleCall]:
    function = functions().get(op.name)
    values, keywords = (*args, *kwargs.values()), tuple(kwargs)
    if function is None or (plain := function.to_plain_arrays(values, keywords)) is None:
        raise ArgumentError(f"check_kernel: no kernel of {op.name} can be given this example")
    names, operands, options = function.split_arguments(function.bind_arguments(plain, keywords))
    example = dict(zip(names, operands, strict=True))
    shapes = {name: np.shape(value) for name, value in example.items()}
    return _resized(SampleCall(shapes, options, example))


def from_guesses(op: Op) -> Iterator[SampleCall]:
    """Guess calls of a user's op. Required arguments are arrays, unless annotated as numbers."""
    options, arrays = _defaults(op), []
    for name in op.operands:
        annotation = op.signature.parameters[name].annotation
        number = _GUESSED_NUMBERS.get(getattr(annotation, "__name__", str(annotation)))
        if name not in options and number is None:
            arrays.append(name)
        else:
            options.setdefault(name, number)
    guesses = dict.fromkeys((first, *[rest] * (len(arrays) - 1)) for first, rest in _GUESSES)
    for shapes in guesses if arrays else ():
        yield from _resized(SampleCall(dict(zip(arrays, shapes, strict=True)), options))
