"""Predicts the time of a kernel that normalises lines."""

from kernelwise.backends.cuda.common import speeds
from kernelwise.backends.cuda.reduce.emit_lines import Team
from kernelwise.core.kernels.problem import Problem

INSTRUCTIONS_PER_ELEMENT = 30


def seconds(problem: Problem, team: Team, threads: int) -> float:
    reads, output = 2 if team.unroll is None else 1, problem.output
    moved = output.nbytes + problem.inputs[0].nbytes * reads
    return speeds.roofline(moved, output.size * INSTRUCTIONS_PER_ELEMENT, threads * team.lanes)
