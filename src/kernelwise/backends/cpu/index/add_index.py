"""The kernel that adds each element's position to it."""

from typing import NamedTuple

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.sizes import example
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.runtime.parameters import Number


class _Strides(NamedTuple):
    x: Number
    out: Number


def _add_index(k: KernelBuilder, _: None, strides: _Strides) -> None:
    x, out = k.array(0, int64), k.array(1, int64)
    for at in k.range(k.begin, k.end):
        out.plus_bytes(at * strides.out).store(0, x.plus_bytes(at * strides.x).scalar() + at)


def _seconds(problem: Problem) -> float:
    return speeds.roofline(example(problem.output.size), example(problem.output.nbytes))


@cpu_kernel(("add_index",), supports=lambda problem: True, cost=_seconds)
def simd_positions(problem: Problem, threads: int) -> Plan:
    (x,), out = problem.inputs, problem.output
    strides, places = _Strides(*x.strides, *out.strides), [(0, 0), (1, 0)]
    launch = make_launch(_add_index, None, strides, places, out.size, _seconds(problem), threads)
    return Plan((launch,) if out.size else ())
