"""A function whose calls run as one native program, made from a graph. Front ends subclass it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from kernelwise import _kwnative
from kernelwise.core import settings
from kernelwise.core.arrays import devices
from kernelwise.core.errors import warn
from kernelwise.dispatch.calls.base import Function
from kernelwise.dispatch.calls.size_history import is_size_argument

if TYPE_CHECKING:
    from kernelwise.dispatch.calls.call_steps import CallStep, CallSteps
    from kernelwise.dispatch.calls.general_program import GeneralProgram
    from kernelwise.graph.ir.graph import Graph
    from kernelwise.graph.planned_graph import PlannedGraph
    from kernelwise.tuning.measure.runners import Runner
    from kernelwise.tuning.select.tuner import Progress

Method = TypeVar("Method", bound=Callable[..., Any])


def is_input(value: Any) -> bool:
    """Whether an argument is an input of the graph. Any other is compiled into it."""
    from kernelwise.core.kernels.problem import Operand

    return isinstance(value, np.ndarray | devices.DeviceArray | np.generic | float | Operand)


def without_out(
    values: tuple[Any, ...], names: tuple[str, ...]
) -> tuple[tuple[Any, ...], tuple[str, ...], int | None]:
    """The values and keywords of a call apart from `out`, and the position that `out` had."""
    if "out" not in names:
        return values, names, None
    at = len(values) - len(names) + names.index("out")
    return values[:at] + values[at + 1 :], tuple(name for name in names if name != "out"), at


def _plans(method: Method) -> Method:
    """Marks a method that plans a call, and sets the options that say where and for what."""

    @wraps(method)
    def on_device(self: Any, values: tuple[Any, ...], *others: Any) -> Any:
        from kernelwise.runtime import cache_writer

        wanted = {"site": devices.device_of(values), "in_model": self._is_model}
        changed = {
            name: x for name, x in wanted.items() if x is not getattr(settings.current(), name)
        }
        with settings.scoped(changed) if changed else nullcontext(), cache_writer.postponed():
            return method(self, values, *others)

    return on_device  # type: ignore[return-value]


class _Unflattened:
    """Runs a program, and puts its results in the tuples, lists and dicts of the function's."""

    def __init__(self, graph: Graph, program: Runner) -> None:
        self._structure = graph._replace(results=())  # the nodes need not outlive the planning
        self.program = program

    def __call__(self, *operands: Any) -> Any:
        for check in self._structure.checks:
            check(operands)
        results = self.program(*operands)
        is_done = results is NotImplemented or self._structure.returns_one_array
        return results if is_done else self._structure.unflatten(results)


def structured(graph: Graph, program: Runner) -> Runner:
    plain = graph.returns_one_array or graph.returns_flat_tuple
    return program if plain and not graph.checks else _Unflattened(graph, program)


class _PlannedCall(NamedTuple):
    planned: PlannedGraph
    picks: tuple[int, ...]  # the positions of the inputs, and then of out, among the call's values
    through_temporary: bool = False


class GraphFunction(Function):
    _takes_sizes = True
    _is_model = False
    _latest_program: object = None  # keeps the packed weights alive while kernels are chosen again

    def _graph(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Graph:
        """The graph for a call without `out`. Its inputs are the values that are `is_input`."""
        raise NotImplementedError

    def _general_graph(
        self, values: tuple[Any, ...], names: tuple[str, ...], symbolic: tuple[Any, ...]
    ) -> Graph:
        """As `_graph`. `symbolic` has the values with symbolic sizes, and arrays as `Operand`s."""
        from kernelwise.core.arrays.sizes import NeedsExactSizes

        raise NeedsExactSizes

    def _plan(
        self, values: tuple[Any, ...], names: tuple[str, ...], symbolic: tuple[Any, ...] = ()
    ) -> _PlannedCall:
        from kernelwise.core.kernels.problem import Operand
        from kernelwise.graph.planned_graph import PlannedGraph, plan_with_out

        arguments, keywords, at = without_out(values, names)
        if symbolic:
            graph = self._general_graph(arguments, keywords, without_out(symbolic, names)[0])
        else:
            graph = self._graph(arguments, keywords)
        picks = tuple(n for n, value in enumerate(values) if n != at and is_input(value))
        described, general = symbolic or values, bool(symbolic)
        inputs = [described[n] for n in picks]
        if at is None or values[at] is None:
            planned = PlannedGraph(graph, [*map(Operand.of, inputs)], None, general)
            return _PlannedCall(planned, picks)
        overlaps, name = [devices.overlap(values[n], values[at]) for n in picks], self.__name__
        planned, indirect = plan_with_out(name, graph, inputs, described[at], overlaps, general)
        return _PlannedCall(planned, (*picks, at), indirect)

    @_plans
    def _general_target(
        self, values: tuple[Any, ...], names: tuple[str, ...], program: GeneralProgram
    ) -> tuple[Runner, tuple[int, ...]]:
        from kernelwise.core.arrays.sizes import NeedsExactSizes

        planned, picks, indirect = self._plan(values, names, program.symbols.values)
        if indirect or planned.planner.ignored_hints:
            raise NeedsExactSizes
        count = len(picks) - planned.has_out
        ints = (at for at, value in enumerate(values) if is_size_argument(value))
        picks = (*picks[:count], *ints, *picks[count:])
        self._latest_program = run = planned.general_program(program, picks)
        return structured(planned.graph, run), picks

    @_plans
    def _exact_entry(self, values: tuple[Any, ...], names: tuple[str, ...]) -> _kwnative.Entry:
        from kernelwise.dispatch.calls.prepared_kernel import cache_entry
        from kernelwise.ops.terms import NeedsNumPy
        from kernelwise.tuning.measure.runners import through_temporary

        current = settings.current()
        deadline = perf_counter() + current.budget
        try:
            planned, picks, indirect = self._plan(values, names)
        except NeedsNumPy:
            return self._numpy_entry(len(values), names)
        if planned.planner.wants_tuning():
            planned.tune([values[at] for at in picks], deadline, lambda done: None)
            planned, picks, indirect = self._plan(values, names)
        for message in planned.planner.ignored_hints if current.auto_layout else ():
            warn(f"{self.__name__}: {message}")
        program, prepared_steps = planned.program(planned.steps, planned.tasks, deadline)
        self._latest_program, target = program, structured(planned.graph, program)
        if indirect:
            target = structured(
                planned.graph, through_temporary(program, planned.results[0].operand, current.site)
            )
        return cache_entry(target, values, picks, prepared_steps, current, eager=False)

    @_plans
    def steps(self, values: tuple[Any, ...], names: tuple[str, ...]) -> list[CallStep]:
        from kernelwise.graph.report_steps import report_steps

        return report_steps(self._plan(values, names).planned)

    @_plans
    def outline(self, values: tuple[Any, ...], names: tuple[str, ...]) -> CallSteps:
        from kernelwise.dispatch.calls.call_steps import CallSteps
        from kernelwise.graph.report_steps import report_steps

        planned, as_written = self._plan(values, names).planned, None
        notes = [f"{message}." for message in planned.planner.ignored_hints]
        if planned.layout_method:
            notes.insert(0, f"Layouts: {planned.layout_method}.")
            with settings.scoped({"auto_layout": False}):
                as_written = self._plan(values, names).planned.tasks
        return CallSteps(report_steps(planned), as_written, tuple(notes))

    @_plans
    def tune_call(
        self, values: tuple[Any, ...], names: tuple[str, ...], deadline: float, progress: Progress
    ) -> CallSteps:
        planned, picks, _ = self._plan(values, names)
        if not planned.planner.has_choices:
            return super().tune_call(values, names, deadline, progress)
        planned.tune([values[at] for at in picks], deadline, progress)
        return self.outline(values, names)
