"""`cuda_positions` adds each element's position to it, with a thread for each element."""

from typing import NamedTuple

from kernelwise.backends.cuda.common import launches, speeds
from kernelwise.backends.cuda.common.addressing import Access, Loop, Pack, arrays_of, offsets_at
from kernelwise.backends.cuda.common.launches import CostedPlan
from kernelwise.codegen.language.gpu import GpuBuilder
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sweep import Axis
from kernelwise.core.kernels.problem import Problem
from kernelwise.runtime.parameters import Number

_BLOCK = 256


class PositionsParameters(NamedTuple):
    accesses: tuple[Access, ...]
    loops: tuple[Loop, ...]
    size: Number


def _positions_kernel(k: GpuBuilder, p: PositionsParameters) -> None:
    x, out = arrays_of(k, p.accesses)
    element = k.block * k.threads + k.thread
    with k.when(element < p.size):
        pack = Pack.at(offsets_at(k, p.loops, element, [0, 0]))
        out.store(pack, [x.load(pack)[0] + element.convert(int64)])


def cuda_positions(problem: Problem) -> CostedPlan:
    (x,), output, buffers = problem.inputs, problem.output, launches.buffers_of(problem)
    if not output.size:
        return CostedPlan()
    axes = [Axis(output.size, (*x.strides, *output.strides))]
    accesses, loops = launches.accesses(buffers, axes, [None] * 2), launches.loops(axes, buffers)
    parameters = PositionsParameters(accesses, loops, output.size)
    blocks, wide = ceil_div(output.size, _BLOCK), launches.needs_wide_indices(axes)
    launch = launches.launch(_positions_kernel, parameters, buffers, blocks, _BLOCK, wide)
    return CostedPlan((launch,), speeds.roofline(output.nbytes, 4 * output.size))
