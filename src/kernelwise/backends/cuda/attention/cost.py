"""Predicts the time of the attention kernel."""

from kernelwise.backends.cuda.attention.emit import THREADS, WARPS
from kernelwise.backends.cuda.common import speeds
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.attention import AttentionDetail, keys_in_sight

_SOFTMAX_INSTRUCTIONS = 60  # for one score, with its shuffles
_STAGING_INSTRUCTIONS = 12  # to copy one element to shared memory


def seconds(problem: Problem[AttentionDetail], rows: int, blocks: int) -> float:
    """`rows` are those of each warp, and `blocks` is at the example of any symbolic size."""
    problem = problem.at_example
    widths = problem.detail.width + problem.detail.value_width
    per_key = (
        WARPS * (rows * (widths + _SOFTMAX_INSTRUCTIONS) + widths) + widths * _STAGING_INSTRUCTIONS
    )
    moved = problem.output.nbytes + sum(x.distinct_bytes for x in problem.inputs)
    return speeds.roofline(moved, blocks * keys_in_sight(problem) * per_key, blocks * THREADS)
