"""What every device's attention kernels share: their parameters, and the steps of a softmax."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelwise.codegen.language.values import Builder, Index, Pointer, Value
from kernelwise.codegen.maths import casts
from kernelwise.codegen.maths.arithmetic import sqrt
from kernelwise.codegen.maths.transcendental import lifted_exp, tanh
from kernelwise.core.arrays.dtypes import boolean, float64, int64
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import at_least, is_symbolic, same
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.attention import PRESENT, AttentionDetail
from kernelwise.runtime.parameters import Dynamic, Number, Static

INF = math.inf


class HeadArray(NamedTuple):
    """An array of matrices, with its strides in bytes."""

    slot: int
    dtype: np.dtype
    outer: Dynamic[tuple[Any, ...]]  # along the batch axes and the key heads
    group: Number  # between the heads of a group
    down: Number
    across: Number

    def matrix(self, k: Any, outer: Sequence[Index]) -> Pointer:
        """The first matrix of a key head's group."""
        start: Pointer = k.array(self.slot, casts.carrier(self.dtype))
        for at, stride in zip(outer, self.outer, strict=True):
            start = start.plus_bytes(at * stride)
        return start

    def row(self, matrix: Pointer, member: Index, position: Index) -> Pointer:
        return matrix.plus_bytes(member * self.group + position * self.down)


class AttentionCall(NamedTuple):
    """A call as a kernel sees it. Floats travel as the bits of a float64."""

    dtype: np.dtype  # of the arithmetic
    outer: Dynamic[tuple[Any, ...]]  # the batch axes and the key heads
    group: Number
    queries: Number
    keys: Number
    width: Number
    value_width: Number
    query: HeadArray
    key: HeadArray
    value: HeadArray
    out: HeadArray
    mask: HeadArray | None
    bias: HeadArray | None
    scale: Number
    softcap: Number
    fill: float
    bias_after_mask: bool
    first_key: Number
    last_key: Number
    nan_rows: Number
    guarded: bool

    @property
    def masks(self) -> dict[str, HeadArray]:
        return {name: x for name, x in (("mask", self.mask), ("bias", self.bias)) if x}

    @property
    def has_band(self) -> bool:
        return self.first_key is not None or self.last_key is not None

    def query_scale(self, k: Builder) -> Value:
        if self.scale is None:
            return (1 / sqrt(k.index(self.width).convert(float64))).convert(self.dtype)
        return k.index(self.scale).view(float64).convert(self.dtype)

    def is_empty(self, total: Value) -> Value:
        """Whether a query has no weights, given their sum. A guard leaves none if they are NaN."""
        return ~(total > 0) if self.guarded else total == 0

    def empty_result(self, k: Builder) -> Value:
        """What a query gives if it has no weights."""
        return k.where(self.nan_rows != 0, k.constant(math.nan, self.dtype), 0)

    def key_range(
        self, first: Value, last: Value, start: Index, stop: Index
    ) -> tuple[Value, Value]:
        """The part of `start:stop` that the queries at positions `first` to `last` may see."""
        k = first.k
        return (
            k.index(start) if self.first_key is None else k.max(start, first + self.first_key),
            k.index(stop) if self.last_key is None else k.min(stop, last + self.last_key + 1),
        )

    def mask_terms(
        self, mask: Value | None = None, bias: Value | None = None
    ) -> tuple[Value | None, Value | None]:
        """What is added to a score, and whether the product is kept. Flags come as 0.0 and 1.0."""
        if mask is None or self.mask is None:
            return bias, None
        if self.mask.dtype != boolean:
            return mask if bias is None else mask + bias, None
        k, keeps = mask.k, mask != 0
        with np.errstate(over="ignore"):
            fill = k.constant(self.dtype.type(self.fill), self.dtype)
        filled = fill + bias if bias is not None and self.bias_after_mask else fill
        addend = k.where(keeps, 0 if bias is None else bias, filled)
        return addend, None if self.fill == -INF else keeps

    def score(self, product: Value, addend: Value | None, keeps: Value | None) -> Value:
        """The score for a scaled product and its `mask_terms`. A hidden key's is always -inf."""
        k = product.k
        if self.softcap is not None:
            cap = self.softcap.view(float64)
            product = tanh(product * (1 / cap).convert(self.dtype)) * cap.convert(self.dtype)
        if addend is None:
            return product
        total = addend + (product if keeps is None else k.where(keeps, product, 0))
        return k.where(addend == -INF, addend, total)


def fixed(number: int) -> Any:
    """A head's width or group is compiled in, unless it is symbolic."""
    return number if is_symbolic(number) else Static(number)


def head_array(slot: int, dtype: np.dtype, strides: Sequence[int]) -> HeadArray:
    """The code is specialised on strides that repeat an element or reach the next one."""
    *outer, group, down, across = strides
    inner = (
        next((Static(n) for n in (0, dtype.itemsize) if same(stride, n)), stride)
        for stride in (group, down, across)
    )
    return HeadArray(slot, dtype, tuple(outer), *inner)


def input_array(problem: Problem[AttentionDetail], name: str) -> HeadArray:
    slot = problem.names.index(name)
    return head_array(slot, problem.inputs[slot].dtype, problem.detail.strides[name])


def describe_call(problem: Problem[AttentionDetail]) -> AttentionCall:
    """With a cache, `key` and `value` are the concatenations, which the kernel must write first."""
    detail, scoring, out_slot = problem.detail, problem.detail.scoring, len(problem.inputs)
    query, key, value, mask, bias = (
        input_array(problem, name) if name in problem.names else None
        for name in ("query", "key", "value", "mask", "bias")
    )
    if problem.later_outputs:
        key, value = (
            head_array(slot, x.dtype, (*x.strides[:-2], 0, *x.strides[-2:]))
            for slot, x in enumerate(problem.later_outputs, out_slot + 1)
        )
    assert query and key and value
    scale, softcap = (
        None if x is None else int(np.array(x).view(int64))
        for x in (scoring.scale, scoring.softcap)
    )
    return AttentionCall(
        detail.epilogue.accumulator,
        (*detail.batch, detail.key_heads),
        fixed(detail.group),
        detail.queries,
        detail.keys,
        fixed(detail.width),
        fixed(detail.value_width),
        query,
        key,
        value,
        head_array(out_slot, problem.output.dtype, detail.strides["out"]),
        mask,
        bias,
        scale,
        softcap,
        scoring.fill,
        scoring.bias_after_mask,
        scoring.first_key,
        scoring.last_key,
        int(scoring.nan_rows) * at_least(detail.keys, 1),  # a product over no keys is zero
        scoring.guarded,
    )


def cache_copies(
    problem: Problem[AttentionDetail],
) -> Iterator[tuple[Sweep, list[tuple[int, int]]]]:
    """The sweeps that write the concatenations, each with the places that it reads and writes."""
    slots = enumerate(problem.later_outputs, len(problem.inputs) + 1)
    for (slot, whole), names in zip(slots, PRESENT.items(), strict=False):
        offset = 0
        for source in map(problem.names.index, names):
            part = problem.inputs[source]
            if part.size:
                sweep = Sweep(Expr.input(0, part.dtype), part.shape, (part.strides, whole.strides))
                yield sweep, [(source, 0), (slot, offset)]
            offset += part.shape[-2] * whole.strides[-2]


def lowest(k: Builder, dtype: np.dtype, lanes: int = 1) -> Value:
    """A running maximum starts here and not at -inf, so that subtracting it never gives NaN."""
    return k.constant(np.finfo(dtype).min, dtype, lanes)


def weight(shifted: Value) -> Value:
    """The weight of a score minus the maximum."""
    return lifted_exp(shifted)


def careful_term(share: Value, seen: Value, value: Value) -> Value:
    """`share * value`, where a value that is not finite counts in full if its key is `seen`."""
    k = share.k
    value = k.match(share, value)[1]
    return k.where(abs(value) < INF, share * value, k.where(seen, value, 0))
