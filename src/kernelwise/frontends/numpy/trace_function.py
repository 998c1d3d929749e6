"""Runs a function on tracers, and returns the graph of what it did."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelwise.core.arrays.sizes import is_symbolic
from kernelwise.core.errors import TraceError
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.calls.base import split_call
from kernelwise.frontends.numpy.traced_numbers import plain
from kernelwise.frontends.numpy.tracer import Trace, Tracer
from kernelwise.graph.graph_function import is_input
from kernelwise.graph.ir import builder
from kernelwise.graph.ir.graph import RESULT, Graph, map_leaves


def _stand_ins(run: Trace, values: tuple[Any, ...]) -> tuple[Any, ...]:
    stand_ins, count = [], 0
    for value in values:
        if is_input(value):
            operand = Operand.of(value)
            node = builder.parameter(count, operand.shape, operand.dtype)
            value = Tracer(
                run, node, operand.scalar is not None, isinstance(value, np.generic | float)
            )
            count += 1
        elif is_symbolic(value):
            value = run.numbers.stand_in(value)
        stand_ins.append(value)
    return tuple(stand_ins)


def trace(
    function: Callable[..., Any],
    values: tuple[Any, ...],
    names: tuple[str, ...],
    run: Trace | None = None,
) -> Graph:
    """In a general trace, `values` has `Operand`s for the arrays, and sizes for some ints."""
    results, run = [], run or Trace()

    def recorded(leaf: Any) -> Any:
        if isinstance(leaf, Tracer | np.ndarray):
            results.append(run.node(leaf))
            return RESULT
        if leaf is None or isinstance(
            leaf, str | bytes | int | float | complex | np.generic | np.dtype
        ):
            return leaf
        raise TraceError(
            "a jit function may return arrays and numbers, in tuples, lists and dicts; "
            f"not {type(leaf).__name__}"
        )

    args, kwargs = split_call(_stand_ins(run, values), names)
    try:
        structure = plain(map_leaves(recorded, function(*args, **kwargs)))
    finally:
        run.finished = True
        run.numbers.finish()
    # A function that turns out to be no graph never needs the passes, which are slow to import.
    from kernelwise.graph.passes.simplify import simplify

    return Graph(simplify(results), structure, checks=tuple(run.checks))
