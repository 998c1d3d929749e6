"""Plans a graph whose result goes to the caller's `out=`, which may overlap the inputs."""

from collections.abc import Sequence
from typing import Any

from kernelwise.core.arrays import devices
from kernelwise.core.errors import ArgumentError
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.calls.base import mark_in_place, temporary_like
from kernelwise.dispatch.interchange import arrays
from kernelwise.graph.ir import builder
from kernelwise.graph.ir.graph import Graph
from kernelwise.graph.planned_graph import PlannedGraph
from kernelwise.ops.terms import negative_exponents


def _overwrites_an_input(planned: PlannedGraph, overlaps: list[int]) -> bool:
    """`out` may be an input only if a single step computes it, element for element."""
    if not any(overlaps):
        return False
    steps = planned.steps
    if len(steps) != 1 or steps[0].outputs != (planned.results[0].whole,):
        return True
    views = steps[0].inputs
    shared = [overlaps[view.buffer.index] if view.buffer.role == "input" else 0 for view in views]
    shifted = any(how and view.offset for how, view in zip(shared, views, strict=True))
    return shifted or mark_in_place(planned.tasks[0], shared)


def plan_with_out(
    name: str, graph: Graph, inputs: Sequence[Any], out: Any
) -> tuple[PlannedGraph, bool]:
    """The planned graph, and whether it writes to a temporary that must then be copied to `out`."""
    if not graph.returns_one_array:
        raise ArgumentError(
            f"{name}: out= takes one array, but the function does not return exactly one"
        )
    operands, output = [*map(Operand.of, inputs)], arrays.describe_out(name, out)
    result = builder.write_to_out(name, graph.results[0], output.shape, output.dtype)
    graph = graph._replace(results=(result,))
    planned = PlannedGraph(graph, operands, output)
    # A step that may raise must do so before anything is written.
    raises_late = any(step.expr and negative_exponents(step.expr) for step in planned.steps[1:])
    if raises_late or _overwrites_an_input(planned, [devices.overlap(x, out) for x in inputs]):
        return PlannedGraph(graph, operands, temporary_like(output)), True
    return planned, False
