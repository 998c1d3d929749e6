"""Kernel code for the softmaxes and the norms. A line stays in registers if it fits them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cuda.common.addressing import Access, store_epilogue
from kernelwise.backends.cuda.reduce.emit_lines import COMBINE, LinePack, Lines, Results, TeamMember
from kernelwise.codegen.language.gpu import GpuBuilder
from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths import casts, vector_maths
from kernelwise.core.arrays.dtypes import float64
from kernelwise.core.arrays.expressions import Expr
from kernelwise.runtime.parameters import Number


class NormParameters(NamedTuple):
    op: str
    names: tuple[str, ...]  # of the inputs
    dtype: np.dtype  # of the arithmetic
    epilogue: Expr
    accesses: tuple[Access, ...]
    lines: Lines
    line_elements: Number
    eps: float


class _Elements:
    """The thread's elements of x. A formula takes one, and which of the thread's lines it is in."""

    def __init__(self, k: GpuBuilder, p: NormParameters) -> None:
        self._p, self._member = p, TeamMember(k, p.lines, p.accesses)
        items = [] if p.lines.team.unroll is None else self._member.unrolled_packs()
        self._in_registers = [self._read(item, "x") for item in items]

    def _read(self, item: LinePack, name: str) -> list[Value]:
        index, p = self._p.names.index(name), self._p
        values = self._member.arrays[index].load(item.pack)
        return [casts.cast(value, p.accesses[index].dtype, p.dtype) for value in values]

    def _apply(self, item: LinePack, formula: Callable[[Value, int], Any]) -> list[Any]:
        values = self._read(item, "x") if item.number is None else self._in_registers[item.number]
        return [formula(value, lane % self._member.line_count) for lane, value in enumerate(values)]

    def reduce(self, op: str, terms: Callable[[Value, int], Any], count: int = 1) -> Results:
        def accumulate(item: LinePack, results: Results) -> Results:
            new = zip(*self._apply(item, terms), strict=True)
            return [[*map(COMBINE[op], *pair)] for pair in zip(results, new, strict=True)]

        return self._member.reduce(op, self._p.dtype, accumulate, count)

    def write(self, formula: Callable[[Value, int], Value]) -> None:
        member, names = self._member, self._p.names

        def store(item: LinePack) -> None:
            values = self._apply(item, formula)
            if "weight" in names:
                values = [*map(vector_maths.multiply, values, self._read(item, "weight"))]
            if "bias" in names:
                values = [*map(vector_maths.add, values, self._read(item, "bias"))]
            store_epilogue(member.k, self._p.epilogue, values, member.arrays[-1:], item.pack)

        member.for_each_pack(store)


def _softmax(k: GpuBuilder, elements: _Elements, p: NormParameters) -> None:
    (peaks,) = elements.reduce("max", lambda x, line: [x])

    def exponential(x: Value, line: int) -> Value:
        return vector_maths.exp_of_nonpositive(x - peaks[line])

    (totals,) = elements.reduce("sum", lambda x, line: [exponential(x, line)])
    scales = [1 / total.convert(p.dtype) for total in totals]
    elements.write(lambda x, line: exponential(x, line) * scales[line])


def _log_softmax(k: GpuBuilder, elements: _Elements, p: NormParameters) -> None:
    """The largest terms are counted apart, so that a logarithm near 0 keeps its digits."""
    (peaks,) = elements.reduce("max", lambda x, line: [x])

    def terms(x: Value, line: int) -> list[Value]:
        shifted = x - peaks[line]
        largest = shifted == 0
        smaller = k.where(largest, 0, vector_maths.exp_of_nonpositive(shifted))
        return [smaller, largest.convert(p.dtype)]

    totals = zip(*elements.reduce("sum", terms, count=2), strict=True)
    logarithms = [vector_maths.log1p((rest + (ties - 1)).convert(p.dtype)) for rest, ties in totals]
    elements.write(lambda x, line: x - peaks[line] - logarithms[line])


def _safe_factors(k: GpuBuilder, elements: _Elements, p: NormParameters) -> list[Value]:
    """For each line, a power of two that scales x so that no square overflows or underflows."""
    limits = np.finfo(p.dtype)
    step = 2.0 ** (limits.maxexp * 5 // 8)

    def factor_for(peak: Value) -> Value:
        factor = k.where(peak > 2.0 ** (limits.maxexp * 3 // 8), k.constant(1 / step, p.dtype), 1)
        if p.eps >= limits.tiny / limits.eps:  # Then eps outweighs any squares that underflow.
            return factor
        return k.where(peak < 2.0 ** -(limits.maxexp // 4), step, factor)

    (peaks,) = elements.reduce("max", lambda x, line: [abs(x)])
    return [*map(factor_for, peaks)]


def _scale(k: GpuBuilder, p: NormParameters, variance: Value, factor: Value) -> Value:
    """1 / sqrt(variance + eps), for the variance of a line times `factor`."""
    wide = factor.convert(float64)
    variance += p.eps * wide * wide
    if p.eps:
        variance = k.max(float(np.finfo(p.dtype).tiny), variance)
    return (1 / vector_maths.sqrt(variance)).convert(p.dtype)


def _rms_norm(k: GpuBuilder, elements: _Elements, p: NormParameters) -> None:
    factors, inverse_count = _safe_factors(k, elements, p), 1 / p.line_elements.convert(float64)
    (totals,) = elements.reduce("sum", lambda x, line: [(scaled := x * factors[line]) * scaled])
    scales = [
        _scale(k, p, total.convert(float64) * inverse_count, factor)
        for total, factor in zip(totals, factors, strict=True)
    ]
    elements.write(lambda x, line: x * factors[line] * scales[line])


def _layer_norm(k: GpuBuilder, elements: _Elements, p: NormParameters) -> None:
    factors, inverse_count = _safe_factors(k, elements, p), 1 / p.line_elements.convert(float64)
    (totals,) = elements.reduce("sum", lambda x, line: [x * factors[line]])
    means = [(total.convert(float64) * inverse_count).convert(p.dtype) for total in totals]

    def powers(x: Value, line: int) -> list[Value]:
        centred = x * factors[line] - means[line]
        return [centred, centred * centred]

    shifts, scales = [], []
    for factor, *sums in zip(factors, *elements.reduce("sum", powers, count=2), strict=True):
        # The residue is the rounding error of the mean.
        residue, squares = (each.convert(float64) * inverse_count for each in sums)
        shifts.append(residue.convert(p.dtype))
        scales.append(_scale(k, p, k.max(0, squares - residue * residue), factor))
    elements.write(lambda x, line: (powers(x, line)[0] - shifts[line]) * scales[line])


_NORMALISERS = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
}


def norm_kernel(k: GpuBuilder, p: NormParameters) -> None:
    _NORMALISERS[p.op](k, _Elements(k, p), p)
