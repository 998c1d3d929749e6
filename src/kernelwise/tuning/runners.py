"""Makes a contender runnable: as a plan to put in a graph, or as a callable of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelwise.core.plan import Launch, Plan, allocator
from kernelwise.core.problem import Operand, Problem
from kernelwise.ops.definition import Op
from kernelwise.tuning.candidates import Contender


def plan_for(op: Op, problem: Problem, contender: Contender) -> Plan:
    if contender.kernel is not None:
        return contender.kernel.function(problem, contender.threads, **contender.key.params)  # type: ignore[no-any-return]

    def by_reference(*operands: Any) -> None:
        np.copyto(operands[-1], op.reference(problem, operands[:-1]), casting="no")

    places = tuple((slot, 0) for slot in range(len(problem.inputs) + 1))
    return Plan((Launch(by_reference, places),), vectorised=False)


def through_temporary(run: Callable[..., Any], temporary: Operand) -> Callable[..., Any]:
    """For an `out` that overlaps an input: `run` fills a temporary, which is then copied."""
    allocate = allocator(temporary)

    def run_and_copy(*operands: Any) -> Any:
        np.copyto(operands[-1], run(*operands[:-1], allocate()))
        return operands[-1]

    return run_and_copy
