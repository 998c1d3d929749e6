"""Plans `cuda_attention`."""

from math import prod

from kernelwise.backends.cuda.attention import cost
from kernelwise.backends.cuda.attention.emit import (
    THREADS,
    WARPS,
    AttentionParameters,
    attention_kernel,
    shared_elements,
)
from kernelwise.backends.cuda.common import launches
from kernelwise.backends.cuda.common.launches import Buffer, CostedPlan
from kernelwise.backends.cuda.sweep.plan import best_sweep
from kernelwise.codegen.attention_scores import cache_copies, describe_call
from kernelwise.codegen.language.gpu import MAX_SHARED_BYTES, WARP
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import example, pin
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.attention import AttentionDetail
from kernelwise.runtime.parameters import Static

_MOST_SUM_BYTES = 128  # of one thread's results, which take twice that in registers


def cuda_attention(problem: Problem[AttentionDetail], rows: int) -> CostedPlan:
    """Each warp takes `rows` queries. The code is specialised on the widths."""
    detail, operands, plan = problem.detail, (*problem.inputs, *problem.outputs), CostedPlan()
    launches.require_real(detail.epilogue.expr)
    buffers = [Buffer(slot, x.dtype, x.alignment) for slot, x in enumerate(operands)]
    for sweep, places in cache_copies(problem):
        plan += best_sweep(sweep, [buffers[slot].advanced(offset) for slot, offset in places])
    if not problem.output.size:
        return plan
    width, value_width = pin((detail.width, detail.value_width))
    call = describe_call(problem)._replace(width=Static(width), value_width=Static(value_width))
    size = call.dtype.itemsize
    if (
        sum(shared_elements(rows, width)) * size > MAX_SHARED_BYTES
        or rows * ceil_div(value_width, WARP) * size > _MOST_SUM_BYTES
    ):
        raise NoKernelError(f"the heads are too wide for {rows} of them to share a warp")

    parts, slot, stride = ceil_div(detail.group * detail.queries, WARPS * rows), None, None
    if "offsets" in problem.names:
        slot = problem.names.index("offsets")
        parts, stride = operands[slot].size + 1, operands[slot].strides[0]
    accesses = tuple(
        launches.access(buffer, x.strides, None)._replace(uniform=not x.ndim)
        for buffer, x in zip(buffers, operands, strict=True)
    )
    parameters = AttentionParameters(accesses, call, rows, parts, slot, stride)
    blocks = prod(call.outer) * parts
    # Indices are always wide, because the scale travels in a 64-bit word.
    launch = launches.launch(attention_kernel, parameters, buffers, blocks, THREADS, wide=True)
    return plan + CostedPlan((launch,), cost.seconds(problem, rows, example(blocks)))
