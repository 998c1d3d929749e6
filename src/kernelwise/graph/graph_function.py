"""A function whose calls run as one native program, made from a graph. Front ends subclass it."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kernelwise import _kwnative
from kernelwise.core import settings
from kernelwise.core.arrays import devices
from kernelwise.core.errors import warn
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.system.float_mode import in_standard_float_mode
from kernelwise.dispatch.calls.base import CallStep, CallSteps, Function, cache_entry
from kernelwise.graph.ir.graph import Graph
from kernelwise.graph.planned_graph import PlannedGraph, plan_with_out
from kernelwise.graph.report_steps import report_steps
from kernelwise.ops.terms import NeedsNumPy
from kernelwise.tuning.measure.runners import through_temporary
from kernelwise.tuning.select.tuner import Progress

Method = TypeVar("Method", bound=Callable[..., Any])


def is_input(value: Any) -> bool:
    """Whether an argument is an input of the graph. Any other is compiled into it."""
    return isinstance(value, np.ndarray | devices.DeviceArray | np.generic | float)


def without_out(
    values: tuple[Any, ...], names: tuple[str, ...]
) -> tuple[tuple[Any, ...], tuple[str, ...], int | None]:
    """The values and keywords of a call apart from `out`, and the position that `out` had."""
    if "out" not in names:
        return values, names, None
    at = len(values) - len(names) + names.index("out")
    return values[:at] + values[at + 1 :], tuple(name for name in names if name != "out"), at


def _on_their_device(method: Method) -> Method:
    """Runs a method that is given a call's values with the `site` option set by them."""

    @wraps(method)
    def on_device(self: Any, values: tuple[Any, ...], *others: Any) -> Any:
        site = devices.device_of(values)
        if site is settings.current().site:
            return method(self, values, *others)
        with settings.scoped({"site": site}):
            return method(self, values, *others)

    return on_device  # type: ignore[return-value]


class _PlannedCall(NamedTuple):
    planned: PlannedGraph
    picks: tuple[int, ...]  # the positions of the inputs, and then of out, among the call's values
    through_temporary: bool = False


class GraphFunction(Function):
    _latest_program: object = None  # keeps the packed weights alive while kernels are chosen again

    def _graph(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Graph:
        """The graph for a call without `out`. Its inputs are the values that are `is_input`."""
        raise NotImplementedError

    def _plan(self, values: tuple[Any, ...], names: tuple[str, ...]) -> _PlannedCall:
        arguments, keywords, at = without_out(values, names)
        graph = self._graph(arguments, keywords)
        picks = tuple(n for n, value in enumerate(values) if n != at and is_input(value))
        inputs = [values[n] for n in picks]
        if at is None or values[at] is None:
            return _PlannedCall(PlannedGraph(graph, [*map(Operand.of, inputs)], None), picks)
        planned, indirect = plan_with_out(self.__name__, graph, inputs, values[at])
        return _PlannedCall(planned, (*picks, at), indirect)

    @in_standard_float_mode
    @_on_their_device
    def _resolve(self, values: tuple[Any, ...], names: tuple[str, ...]) -> _kwnative.Entry:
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
        graph, self._latest_program = planned.graph, program
        target: Callable[..., Any] = program
        if indirect:
            target = through_temporary(program, planned.results[0].operand, current.site)
        elif not graph.returns_one_array and not graph.returns_flat_tuple:
            target = lambda *operands: graph.unflatten(program(*operands))  # noqa: E731
        return cache_entry(target, values, picks, prepared_steps, current, eager=False)

    @_on_their_device
    def steps(self, values: tuple[Any, ...], names: tuple[str, ...]) -> list[CallStep]:
        return report_steps(self._plan(values, names).planned)

    @_on_their_device
    def outline(self, values: tuple[Any, ...], names: tuple[str, ...]) -> CallSteps:
        planned, as_written = self._plan(values, names).planned, None
        notes = [f"{message}." for message in planned.planner.ignored_hints]
        if planned.layout_method:
            notes.insert(0, f"Layouts: {planned.layout_method}.")
            with settings.scoped({"auto_layout": False}):
                as_written = self._plan(values, names).planned.tasks
        return CallSteps(report_steps(planned), as_written, tuple(notes))

    @_on_their_device
    def tune_call(
        self, values: tuple[Any, ...], names: tuple[str, ...], deadline: float, progress: Progress
    ) -> CallSteps:
        planned, picks, _ = self._plan(values, names)
        if not planned.planner.has_choices:
            return super().tune_call(values, names, deadline, progress)
        planned.tune([values[at] for at in picks], deadline, progress)
        return self.outline(values, names)
