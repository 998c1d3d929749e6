"""A candidate for host arrays: upload them, run the best predicted CUDA kernel, and download."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelwise.backends.cuda.common import speeds
from kernelwise.core.arrays.devices import byte_span
from kernelwise.core.errors import DeviceError
from kernelwise.core.kernels.kernel import Kernel, Unsupported
from kernelwise.core.kernels.plan import Plan, python_plan
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.core.system import digests

if TYPE_CHECKING:
    from kernelwise.backends.cuda.device import Gpu

_TRANSFER_SECONDS = 2e-5  # for each array, however small
_MAX_SPREAD = 4  # An array is copied with its gaps, so its span may be at most this multiple.


def _gpu() -> Gpu:
    from kernelwise.backends.cuda.device import current_gpu

    return current_gpu()


def _span_bytes(operand: Operand) -> int:
    low, high = byte_span(operand)
    return high - low


def _aligned(operand: Operand) -> Operand:
    """Returns the operand with the alignment that its copy on the GPU will have."""
    moved = copy.copy(operand)
    moved.alignment = 64
    return moved


def _choose_kernel(problem: Problem, kernels: Sequence[Kernel]) -> tuple[Problem, Kernel | None]:
    on_gpu = copy.copy(problem)
    on_gpu.site, on_gpu.derived = _gpu(), None
    on_gpu.inputs, on_gpu.output = tuple(map(_aligned, problem.inputs)), _aligned(problem.output)
    fitting = [k for k in kernels if k.key.op == problem.op and k.supports and k.supports(on_gpu)]
    return on_gpu, min(fitting, key=lambda k: k.cost(on_gpu) if k.cost else 0, default=None)


def supports(problem: Problem, kernels: Sequence[Kernel]) -> object:
    if not problem.output.size:
        return Unsupported("there is nothing to compute")
    arrays = (*problem.arrays, problem.output)
    if any(_span_bytes(array) > _MAX_SPREAD * array.distinct_bytes for array in arrays):
        return Unsupported("an array's elements lie too far apart to be moved")
    try:
        return bool(_choose_kernel(problem, kernels)[1]) or Unsupported("no CUDA kernel takes it")
    except DeviceError as error:
        return Unsupported(str(error))


def seconds(problem: Problem, kernels: Sequence[Kernel]) -> float:
    on_gpu, kernel = _choose_kernel(problem, kernels)
    assert kernel is not None and kernel.cost is not None
    moved = map(_span_bytes, (*problem.arrays, problem.output))
    return kernel.cost(on_gpu) + sum(
        _TRANSFER_SECONDS + size / speeds.TRANSFER_BYTES_PER_SECOND for size in moved
    )


def code(kernels: Sequence[Kernel]) -> str:
    """Its tuning records are stored under the host, so this digest must identify the GPU too."""
    try:
        return digests.digest((_gpu().fingerprint, sorted({kernel.code for kernel in kernels})))
    except DeviceError:
        return "no GPU"


def plan(problem: Problem, kernels: Sequence[Kernel]) -> Plan:
    on_gpu, kernel = _choose_kernel(problem, kernels)
    assert kernel is not None
    gpu, output = _gpu(), problem.output
    inner = kernel.function.plan(on_gpu, 1, **kernel.key.params)
    read = {place[0] for launch in inner.launches for place in launch.places}
    program = inner.program(on_gpu, allocate=False, scalar_result=False)

    def run(*operands: Any) -> None:
        *inputs, out = operands
        moved = [
            gpu.upload(value) if slot in read and isinstance(value, np.ndarray) else value
            for slot, value in enumerate(inputs)
        ]
        result = gpu.empty_like(out)
        program(*moved, result)
        if _span_bytes(output) == output.nbytes:
            gpu.download(result, out)
        else:
            np.copyto(out, gpu.download(result))

    return python_plan(problem, run)
