"""Predicts how long a normalisation takes on one thread."""

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import target
from kernelwise.core.arrays.sizes import example
from kernelwise.core.kernels.problem import Problem

_CYCLES_PER_VECTOR = {
    "softmax": 16,
    "log_softmax": 17,
    "layer_norm": 6,
    "rms_norm": 4,
    "batch_norm": 2,
}


def norm_seconds(problem: Problem) -> float:
    written = example(problem.output.nbytes)
    return speeds.roofline(
        written / target().isa.vector_bytes * _CYCLES_PER_VECTOR[problem.op], 2 * written
    )
