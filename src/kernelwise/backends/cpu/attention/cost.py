"""Predicts how long the attention kernels take, on one thread."""

from math import prod

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import target
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.attention import AttentionDetail, keys_in_sight

_SOFTMAX_INSTRUCTIONS = 16  # for a vector of scores
_MASK_INSTRUCTIONS = 6
_LANE_SUM_INSTRUCTIONS = 4  # to add up one dot product's lanes
_FEW_UNITS = 8
_QUERY_CYCLES = 100  # to start a query's chunk, and to merge it


def _seconds(problem: Problem[AttentionDetail], cycles_per_key_head: float) -> float:
    detail = problem.detail
    moved = sum(x.nbytes for x in problem.outputs) + sum(x.distinct_bytes for x in problem.inputs)
    return speeds.roofline(prod(detail.batch) * detail.key_heads * cycles_per_key_head, moved)


def tiles_seconds(problem: Problem[AttentionDetail]) -> float:
    detail = problem.detail
    lanes = target().isa.vector_bytes // detail.epilogue.accumulator.itemsize
    vectors, widths = (
        ceil_div(detail.group * detail.queries, lanes),
        detail.width + detail.value_width,
    )
    masks = sum(name in problem.names for name in ("mask", "bias"))
    per_key = (widths + _SOFTMAX_INSTRUCTIONS + _MASK_INSTRUCTIONS * masks) / 2
    # With one query, a few key heads cannot keep the threads busy, but their caches' chunks can.
    idle = 2 if detail.queries == 1 and prod(detail.batch) * detail.key_heads < _FEW_UNITS else 1
    return _seconds(
        problem, idle * vectors * (keys_in_sight(problem) * per_key + widths * lanes / 4)
    )


def decode_seconds(problem: Problem[AttentionDetail], lanes: int) -> float:
    detail = problem.detail
    per_key = ((detail.width + detail.value_width) / lanes + _LANE_SUM_INSTRUCTIONS) * 0.6
    rows = detail.group * detail.queries
    return _seconds(problem, rows * (keys_in_sight(problem) * per_key + _QUERY_CYCLES))
