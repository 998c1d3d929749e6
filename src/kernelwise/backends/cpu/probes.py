"""Microbenchmarks for peak arithmetic and copy bandwidth. The caller times them."""

from collections.abc import Callable

import numpy as np

from kernelwise import _kwnative
from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.sweep.plan import simd_rows
from kernelwise.codegen.language import dot_products
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.core.arrays.dtypes import float32, int8, int16, int32, uint8
from kernelwise.core.kernels.problem import NOTHING, Operand
from kernelwise.ops.catalogue import OPS

_CHAINS = 12  # enough independent sums to hide the latency of an FMA on two or three ports
_ITERATIONS = 20_000


def _fma_chains(k: KernelBuilder, *_: object) -> None:
    data = k.array(0, float32)
    factor, sums = data.load(), k.accumulators(1, _CHAINS, float32)
    for place in sums:
        sums[place] = data.load(place[1])
    for _iteration in k.range(k.begin * _ITERATIONS, k.end * _ITERATIONS):
        for place in sums:
            sums[place] = k.fma(sums[place], factor, factor)
    total = sum((sums[place] for place in sums), start=factor)
    with k.when((total != 0).any()):  # never true, but it stops LLVM from removing the loop
        data.store(0, total)


def _byte_chains(k: KernelBuilder, *_: object) -> None:
    """Without a dot product, the peak is that of pair sums that never need widening."""
    in_pairs = dot_products.has_pair_sums(k.isa)
    data = k.array(0, int16 if in_pairs else int32)
    factor, sums = data.load(), k.accumulators(1, _CHAINS, data.dtype)
    first, second = factor.view(dot_products.first_byte_dtype(k.isa)), factor.view(int8)
    for place in sums:
        sums[place] = data.load(place[1])
    for _iteration in k.range(k.begin * _ITERATIONS, k.end * _ITERATIONS):
        for place in sums:
            if in_pairs:
                sums[place] = dot_products.pair_sums(sums[place].view(uint8), second)
            else:
                sums[place] = dot_products.dot(sums[place], first, second)
    with k.when((sum((sums[place] for place in sums), start=factor) != 0).any()):
        data.store(0, factor)


def fma_probe(threads: int) -> tuple[Callable[[], object], float]:
    """A program, and the number of float32 operations that it does."""
    return _probe(_fma_chains, float32.itemsize, threads)


def integer_probe(threads: int) -> tuple[Callable[[], object], float]:
    """A program, and the number of multiplications and additions of bytes that it stands for."""
    return _probe(_byte_chains, 1, threads)


def _probe(
    kernel: Callable[..., None], itemsize: int, threads: int
) -> tuple[Callable[[], object], float]:
    units = 16 * threads
    launch = make_launch(kernel, None, (), [(0, 0)], units, 1, threads)._replace(chunk=1)
    program = _kwnative.Program(0, (np.zeros(64, float32),), (), (launch,), (), False)
    return program, 2.0 * units * _ITERATIONS * _CHAINS * target().isa.vector_bytes / itemsize


def copy_probes(size: int, threads: int) -> list[Callable[[], object]]:
    """Programs that copy `size` bytes, one for each way of doing it."""
    source = np.ones(size, uint8)
    problem = OPS["copy"].problem(("x",), (Operand.of(source),), NOTHING, None)
    plans = [
        simd_rows(problem, count, stream) for count in {1, threads} for stream in (False, True)
    ]
    programs = [plan.program(problem, allocate=True, scalar_result=False) for plan in plans]
    return [lambda program=program: program(source) for program in programs]  # type: ignore[misc]
