"""The kernel that picks slices of an array by index."""

from __future__ import annotations

from typing import Any, NamedTuple

from kernelwise.backends.cuda import launches, speeds
from kernelwise.backends.cuda.addressing import Access, Loop, Pack, arrays_of, walk
from kernelwise.backends.cuda.folds import ordered
from kernelwise.backends.cuda.launches import Draft
from kernelwise.backends.cuda.sweep_kernels import refusal
from kernelwise.codegen.language.gpu import GpuBuilder, Late
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sweep import Axis, Sweep
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.gather import OUT_OF_BOUNDS

_BLOCK = 256


class Gathering(NamedTuple):
    """The loops move x, the indices and the output. Along the picked axis they leave x."""

    accesses: tuple[Access, ...]
    loops: tuple[Loop, ...]
    size: Any
    last: Any  # the highest index
    step: Any  # in x, from one index to the next


def _gather_kernel(k: GpuBuilder, whole: Gathering) -> None:
    x, indices, out = arrays_of(k, whole.accesses)
    element = k.block * k.threads + k.thread
    with k.when(element < whole.size):
        read, *others = walk(k, whole.loops, element, [0, 0, 0])
        (index,) = indices.load(Pack(1, lambda _: [read, *others]))
        bounded = k.min(index.convert(dtypes.uint64), whole.last.convert(dtypes.uint64))
        pack = Pack(1, lambda _: [read + bounded.convert(element.dtype) * whole.step, *others])
        out.store(pack, x.load(pack))


def cuda_gather(problem: Problem) -> Draft:
    (x, indices), output, picked = problem.inputs, problem.output, problem.detail
    word = dtypes.UNSIGNED.get(output.dtype.itemsize)
    if word is None:
        raise NoKernelError(f"it does not move elements of {output.dtype.itemsize} bytes")
    source, chooser, target = launches.buffers_of(problem)
    buffers, draft = [source._replace(dtype=word), chooser, target._replace(dtype=word)], Draft()
    if indices.dtype.kind == "i" and indices.size:
        operands = Expr.input(0, indices.dtype), Expr.constant(0, indices.dtype)
        signs = Sweep(
            Expr("less", dtypes.boolean, operands), indices.shape, (indices.strides, (0,))
        )
        draft = refusal(problem, signs, [chooser], OUT_OF_BOUNDS)
    if not output.size:
        return draft

    strides = [(read, 0, written) for read, written in zip(x.strides, output.strides, strict=True)]
    strides[picked] = (0, indices.strides[0], output.strides[picked])
    axes = ordered(map(Axis, output.shape, strides), -1)
    choices = Axis(x.shape[picked], (x.strides[picked], 0, 0))
    whole = Gathering(
        launches.accesses(buffers, [*axes, choices], [None] * 3),
        launches.loops(axes, buffers),
        *map(Late, (output.size, choices.extent - 1, choices.strides[0])),
    )
    blocks, wide = ceil_div(output.size, _BLOCK), launches.needs_wide_indices(axes, [choices])
    launch = launches.launch(_gather_kernel, whole, buffers, blocks, _BLOCK, wide)
    return draft + Draft((launch,), speeds.roofline(2 * output.nbytes, 10 * output.size))
