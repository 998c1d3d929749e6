"""Microbenchmarks for peak FMA throughput and copy bandwidth. The caller times them."""

from collections.abc import Callable

import numpy as np

from kernelwise import _kwnative
from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.sweep.plan import simd_rows
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.core.arrays.dtypes import float32, uint8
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


def fma_probe(threads: int) -> tuple[Callable[[], object], float]:
    """A program, and the number of float32 operations that it does."""
    units = 16 * threads
    launch = make_launch(_fma_chains, None, (), [(0, 0)], units, 1, threads)._replace(chunk=1)
    program = _kwnative.Program(0, (np.zeros(64, float32),), (), (launch,), (), False)
    return (
        program,
        2.0 * units * _ITERATIONS * _CHAINS * target().isa.vector_bytes / float32.itemsize,
    )


def copy_probes(size: int, threads: int) -> list[Callable[[], object]]:
    """Programs that copy `size` bytes, one for each way of doing it."""
    source = np.ones(size, uint8)
    problem = OPS["copy"].problem(("x",), (Operand.of(source),), NOTHING, None)
    plans = [
        simd_rows(problem, count, stream) for count in {1, threads} for stream in (False, True)
    ]
    programs = [plan.program(problem, allocate=True, scalar_result=False) for plan in plans]
    return [lambda program=program: program(source) for program in programs]  # type: ignore[misc]
