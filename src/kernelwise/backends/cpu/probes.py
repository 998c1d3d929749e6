"""Microbenchmarks for peak arithmetic, bandwidth and the cost of a launch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kernelwise import _kwnative
from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.codegen.language import dot_products
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.core.arrays.dtypes import float32, int8, int16, int32, uint8
from kernelwise.core.kernels.plan import Launch, allocator, with_code
from kernelwise.core.kernels.problem import Operand
from kernelwise.runtime.parameters import Number

_CHAINS = 12  # enough independent sums to hide the latency of an FMA on two or three ports
_ITERATIONS = 2500
_COPY_UNIT = 4096  # bytes
_LEAST_COPY = 1 << 20  # bytes for each thread, beside which the launch's own time is small


class Probe(NamedTuple):
    run: Callable[[], object]
    amount: float


class _CopySizes(NamedTuple):
    streams: Number
    repeats: Number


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


def _copy(k: KernelBuilder, _: object, sizes: _CopySizes) -> None:
    source, destination, lanes = k.array(0, uint8), k.array(1, uint8), k.lanes(uint8)
    for streams, store in (
        (sizes.streams, destination.stream),
        (1 - sizes.streams, destination.store),
    ):
        for _repeat in k.range(streams * sizes.repeats):
            for at in k.range(k.begin * _COPY_UNIT, k.end * _COPY_UNIT, 4 * lanes):
                for start in range(0, 4 * lanes, lanes):
                    store(at + start, source.load(at + start))


def _program(launches: Sequence[Launch], *arrays: np.ndarray) -> Callable[[], object]:
    return _kwnative.Program(0, arrays, (), tuple(map(with_code, launches)), (), False)


def _chains(kernel: Callable[..., None], itemsize: int, threads: int, seconds: float) -> Probe:
    # Each unit takes about five microseconds.
    units = threads * max(1, round(seconds / 5e-6))
    launch = make_launch(kernel, None, (), [(0, 0)], units, seconds * threads, threads)
    operations = 2.0 * units * _ITERATIONS * _CHAINS * target().isa.vector_bytes / itemsize
    return Probe(_program([launch], np.zeros(64, float32)), operations)


def fma_probe(threads: int, seconds: float = 0.01) -> Probe:
    """Its amount is the number of float32 operations, which take roughly so many seconds."""
    return _chains(_fma_chains, float32.itemsize, threads, seconds)


def integer_probe(threads: int) -> Probe:
    """Its amount is the number of multiplications and additions of bytes that it stands for."""
    return _chains(_byte_chains, 1, threads, 0.01)


def copy_probe(footprint: int, threads: int, streams: bool) -> Probe:
    """It copies half of `footprint` bytes to the other half and back. It counts reads and writes.

    A streaming store evicts its line, so that probe measures memory without outgrowing the caches.
    """
    share = max(1, footprint // (2 * threads * _COPY_UNIT))
    units, size = share * threads, share * threads * _COPY_UNIT
    # Only a share that fits its own core's caches can be repeated without the launch's overhead.
    repeats = 1 if streams else max(1, _LEAST_COPY // (share * _COPY_UNIT))
    # The gap keeps a load from looking like the store just before it, by its address's low bits.
    halves, sizes = [(0, 0), (0, size + _COPY_UNIT // 2)], _CopySizes(int(streams), repeats)
    there = make_launch(_copy, None, sizes, halves, units, 1, threads)._replace(chunk=share)
    memory = allocator(Operand(uint8, (2 * size + _COPY_UNIT,)))()
    memory.fill(1)
    back = there._replace(places=there.places[::-1])
    return Probe(_program([there, back], memory), 4.0 * size * repeats)


def launch_probe(threads: int) -> Callable[[], object]:
    """A launch with nothing to do."""
    launch = make_launch(_copy, None, _CopySizes(0, 0), [(0, 0)] * 2, threads, 1, threads)
    return _program([launch], np.zeros(1, uint8))
