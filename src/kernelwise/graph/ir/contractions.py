"""Einstein sums, as `np.einsum` means them, in terms of `matmul`, `multiply` and `sum`.

Operands are contracted two at a time. `matmul` reads any strides, so an operand is copied only if
it is summed over several axes that do not lie together in memory.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.sizes import typical
from kernelwise.core.errors import ArgumentError, ShapeError
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.builder import Value, cast, reshape
from kernelwise.graph.ir.composites import apply, call
from kernelwise.graph.ir.nodes import Constant
from kernelwise.ops import promotion

_SUBSCRIPTS = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_MAX_SEARCHED = 5  # operands, which have 180 orders; with more, the next pair is chosen greedily
_TYPICAL_EXTENT = 64

Label: TypeAlias = str | int
"""A letter, or the position of an ellipsis's axis, counted back from its end."""


class Equation(NamedTuple):
    inputs: tuple[str, ...]
    output: str


class _Factor(NamedTuple):
    value: Value
    labels: list[Label]

    def extent(self, label: Label) -> int:
        return self.value.shape[self.labels.index(label)]

    def arranged(self, *axes: Sequence[Label]) -> Value:
        """Each axis joins some labels, and is 1 long if the factor has none of them."""
        own = [[label for label in axis if label in self.labels] for axis in axes]
        moved = builder.transpose(self.value, [self.labels.index(n) for axis in own for n in axis])
        return reshape(moved, [prod(map(self.extent, axis)) for axis in own])


def parse(text: str, operands: int) -> Equation:
    """Check an equation, and give it an output if it has none."""
    given, arrow, output = text.replace(" ", "").partition("->")
    inputs = tuple(given.split(","))
    if not all(map(_SUBSCRIPTS.fullmatch, (*inputs, output))):
        raise ArgumentError(f"einsum: each term of {text!r} must be letters and at most one '...'")
    if len(inputs) != operands:
        raise ArgumentError(f"einsum: {text!r} is for {len(inputs)} operands, not {operands}")
    if not arrow:
        output = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    for letter in output.replace(".", ""):
        if output.count(letter) > 1 or letter not in given:
            raise ArgumentError(
                f"einsum: the output of {text!r} has {letter!r} twice, or no operand has it"
            )
    return Equation(inputs, output)


def _labels(term: str, unnamed: int) -> list[Label]:
    before, _, after = term.partition("...")
    return [*before, *range(-unnamed, 0), *after]


def _factor(term: str, x: Value) -> _Factor:
    """A letter that the term repeats takes the diagonal."""
    unnamed = len(x.shape) - len(term.replace(".", ""))
    if unnamed < 0 or (unnamed and "." not in term):
        raise ShapeError(f"einsum: {term!r} does not name the axes of shape {x.shape}")
    labels = _labels(term, unnamed)
    while pair := next(
        ((i, j) for i, j in combinations(range(len(labels)), 2) if labels[i] == labels[j]), None
    ):
        x = _diagonal(x, *pair)
        del labels[pair[1]]
    return _Factor(x, labels)


def _diagonal(x: Value, first: int, second: int) -> Value:
    """The diagonal of two axes, in the place of the first."""
    shape = x.shape
    extent, between = shape[first], prod(shape[first + 1 : second])
    if extent != shape[second]:
        raise ShapeError(f"einsum: axes {first} and {second} of shape {shape} have no diagonal")
    indices = composites.arange(extent, 0, between * extent + 1)
    if second > first + 1:
        others = composites.arange(between, 0, extent)
        indices = apply("add", composites.along_axis(indices, 0, 2), others)
    flat = reshape(x, [*shape[:first], extent * between * extent, *shape[second + 1 :]])
    picked = composites.take(flat, first, reshape(indices, [extent * between]))
    return reshape(picked, composites.replace_axis(shape, second))


def _broadcast(factors: Sequence[_Factor]) -> tuple[list[_Factor], dict[Label, int]]:
    """The factors without their axes of 1 that broadcast, and each label's extent."""
    extents: dict[Label, int] = {}
    for x, labels in factors:
        for label, extent in zip(labels, x.shape, strict=True):
            known = extents.setdefault(label, extent)
            if known != extent and known == 1:
                extents[label] = extent
            elif known != extent and extent != 1:
                named = repr(label) if isinstance(label, str) else "an axis of '...'"
                raise ShapeError(f"einsum: {named} has the extents {known} and {extent}")
    kept = [[n for n in each.labels if each.extent(n) == extents[n]] for each in factors]
    return [
        _Factor(reshape(each.value, [*map(each.extent, labels)]), labels)
        for each, labels in zip(factors, kept, strict=True)
    ], extents


def _summed(factor: _Factor, needed: set[Label]) -> _Factor:
    x, labels = factor
    if axes := tuple(axis for axis, label in enumerate(labels) if label not in needed):
        x = cast(call("sum", x, axis=axes), x.dtype)
    return _Factor(x, [label for label in labels if label in needed])


def _cheapest_order(
    terms: list[set[Label]], output: set[Label], extents: Mapping[Label, int]
) -> tuple[int, list[tuple[int, int]]]:
    """Its number of products, and the pairs to contract. Each result goes to the list's end."""

    def size(labels: set[Label]) -> int:
        return prod(extents[label] for label in labels)

    def after(i: int, j: int) -> list[set[Label]]:
        others = [term for n, term in enumerate(terms) if n not in (i, j)]
        return [*others, (terms[i] | terms[j]) & output.union(*others)]

    def growth(pair: tuple[int, int]) -> tuple[bool, int]:
        a, b = (terms[n] for n in pair)
        return a.isdisjoint(b), size(after(*pair)[-1]) - size(a) - size(b)

    pairs, orders = [*combinations(range(len(terms)), 2)], []
    for i, j in pairs if len(terms) <= _MAX_SEARCHED else [min(pairs, key=growth)]:
        products, rest = _cheapest_order(after(i, j), output, extents)
        orders.append((size(terms[i] | terms[j]) + products, [(i, j), *rest]))
    return min(orders, default=(0, []))


def _is_constant(factor: _Factor) -> bool:
    return isinstance(factor.value, np.ndarray | Constant)


def _contracted(a: _Factor, b: _Factor, needed: set[Label], output: list[Label]) -> _Factor:
    """`output` is the order for the result's axes, if it has one to prefer."""
    # Summed axes keep the larger factor's order, so that it is copied only if it must be.
    larger = max(a, b, key=lambda f: prod(typical(n, _TYPICAL_EXTENT) for n in f.value.shape))
    inner = [label for label in larger.labels if label not in needed]
    if not inner or set(a.labels) == set(b.labels):
        labels = [*dict.fromkeys([*([] if inner else output), *a.labels, *b.labels])]
        product = apply("multiply", *(f.arranged(*([n] for n in labels)) for f in (a, b)))
        return _summed(_Factor(product, labels), needed)

    # The second factor gives the columns, and is packed only once if it is a constant.
    if not _is_constant(b) and (_is_constant(a) or (output and output[-1] not in b.labels)):
        a, b = b, a
    shared = [label for label in a.labels if label in b.labels and label in needed]
    rows, columns = ([n for n in f.labels if n not in g.labels] for f, g in ((a, b), (b, a)))
    labels = output if output and output[-1] in (columns or rows) else shared + rows + columns
    # Every other axis is a batch axis, so no factor is reshaped. The kernel joins those it can.
    batch = list(labels)
    column = [batch.pop()] if columns else []
    row = [batch.pop()] if batch and batch[-1] in rows else []
    outer = [[label] for label in batch]
    product = call("matmul", a.arranged(*outer, row, inner), b.arranged(*outer, inner, column))
    shape = [(a if label in a.labels else b).extent(label) for label in labels]
    return _Factor(reshape(product, shape), labels)


def einsum(equation: Equation, *operands: Value) -> Value:
    """The result has the operands' common dtype, in which integers wrap.

    As in PyTorch, the axes of an ellipsis are summed if the output has none.
    """
    dtype = promotion.common([dtypes.native(x.dtype) for x in operands])[0]
    # With more than one step, narrow floats would be rounded in between.
    working = dtypes.working_dtype(dtype) if len(operands) > 2 else dtype
    pairs = zip(equation.inputs, operands, strict=True)
    factors, extents = _broadcast([_factor(term, cast(x, working)) for term, x in pairs])
    unnamed = sum(isinstance(label, int) for label in extents) if "." in equation.output else 0
    output = _labels(equation.output, unnamed)

    def needed_by(others: Sequence[_Factor]) -> set[Label]:
        return set(output).union(*(each.labels for each in others))

    factors = [_summed(f, needed_by(factors[:n] + factors[n + 1 :])) for n, f in enumerate(factors)]
    sizes = {label: typical(extent, _TYPICAL_EXTENT) for label, extent in extents.items()}
    for i, j in _cheapest_order([set(f.labels) for f in factors], set(output), sizes)[1]:
        b, a = factors.pop(j), factors.pop(i)
        factors.append(_contracted(a, b, needed_by(factors), [] if factors else output))
    return cast(factors[0].arranged(*([label] for label in output)), dtype)
