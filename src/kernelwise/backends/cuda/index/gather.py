"""`cuda_gather` picks slices of an array by index, with a thread for each element."""

from typing import NamedTuple

from kernelwise.backends.cuda.common import launches, speeds
from kernelwise.backends.cuda.common.addressing import Access, Loop, Pack, arrays_of, offsets_at
from kernelwise.backends.cuda.common.launches import CostedPlan
from kernelwise.backends.cuda.sweep.plan import raise_if_any
from kernelwise.codegen.language.gpu import GpuBuilder
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sweep import Axis, Sweep
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.gather import OUT_OF_BOUNDS
from kernelwise.runtime.parameters import Number

_BLOCK = 256


class GatherParameters(NamedTuple):
    """The loops advance x, the indices and the output. On the indexed axis x's stride is 0."""

    accesses: tuple[Access, ...]
    loops: tuple[Loop, ...]
    size: Number
    last: Number  # the highest index
    step: Number  # bytes in x, from one index to the next


def _gather_kernel(k: GpuBuilder, p: GatherParameters) -> None:
    x, indices, out = arrays_of(k, p.accesses)
    element = k.block * k.threads + k.thread
    with k.when(element < p.size):
        read, *others = offsets_at(k, p.loops, element, [0, 0, 0])
        (index,) = indices.load(Pack.at([read, *others]))
        bounded = k.min(index.convert(dtypes.uint64), p.last.convert(dtypes.uint64))
        pack = Pack.at([read + bounded.convert(element.dtype) * p.step, *others])
        out.store(pack, x.load(pack))


def cuda_gather(problem: Problem[int]) -> CostedPlan:
    (x, indices), output, axis = problem.inputs, problem.output, problem.detail
    word = dtypes.UNSIGNED.get(output.dtype.itemsize)
    if word is None:
        raise NoKernelError(f"it does not move elements of {output.dtype.itemsize} bytes")
    source, selector, target = launches.buffers_of(problem)
    buffers = [source._replace(dtype=word), selector, target._replace(dtype=word)]
    plan = CostedPlan()
    if indices.dtype.kind == "i" and indices.size:
        operands = Expr.input(0, indices.dtype), Expr.constant(0, indices.dtype)
        negative = Expr("less", dtypes.boolean, operands)
        signs = Sweep(negative, indices.shape, (indices.strides, (0,)))
        plan = raise_if_any(problem, signs, [selector], f"gather: {OUT_OF_BOUNDS}")
    if not output.size:
        return plan

    strides = [(read, 0, written) for read, written in zip(x.strides, output.strides, strict=True)]
    strides[axis] = (0, indices.strides[0], output.strides[axis])
    axes = launches.loop_axes(map(Axis, output.shape, strides), -1)
    indexed = Axis(x.shape[axis], (x.strides[axis], 0, 0))
    accesses = launches.accesses(buffers, [*axes, indexed], [None] * 3)
    loops = launches.loops(axes, buffers)
    parameters = GatherParameters(accesses, loops, output.size, indexed.extent - 1, x.strides[axis])
    blocks, wide = ceil_div(output.size, _BLOCK), launches.needs_wide_indices(axes, [indexed])
    launch = launches.launch(_gather_kernel, parameters, buffers, blocks, _BLOCK, wide)
    return plan + CostedPlan((launch,), speeds.roofline(2 * output.nbytes, 10 * output.size))
