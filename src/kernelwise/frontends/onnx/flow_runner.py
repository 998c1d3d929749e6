"""Runs a model that is more than one graph. Each region is a function with its own programs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelwise.core.system.locks import cached_property
from kernelwise.dispatch.calls.size_history import SizeName
from kernelwise.frontends.numpy.traced_function import TracedFunction
from kernelwise.frontends.onnx import python_steps
from kernelwise.frontends.onnx.flow import Flow, PythonCall, RegionCall
from kernelwise.frontends.onnx.model_contents import ModelContents
from kernelwise.frontends.onnx.model_function import ModelFunction
from kernelwise.runtime import control_flow

if TYPE_CHECKING:
    from kernelwise.graph.ir.builder import Value
    from kernelwise.graph.ir.graph import Graph


class RegionFunction(ModelFunction):
    """It takes its arrays and then its sizes, as `control_flow` passes them, and gives a tuple."""

    _always_a_tuple = True

    def __init__(self, contents: ModelContents, call: RegionCall, varying: dict[str, set[int]]):
        """`varying` has the axes of each value that are known to vary. The regions share it."""
        self._call, self._varying = call, varying
        self._set_up(contents, f"region {call.number}")

    def _sizes(self, values: Sequence[Any]) -> list[tuple[int, tuple[int, ...], Any]]:
        # A call with a GPU's arrays comes with `out=None` at its end.
        given = [value for value in values[len(self._call.arrays) :] if value is not None]
        return [*control_flow.size_arguments(given)] if given else []

    def _build(self, given: Sequence[Any]) -> list[Value]:
        from kernelwise.graph.ir.size_arrays import from_formulas

        loaded = self._contents.loaded
        region, inputs = loaded.regions[self._call.number], list(given[: len(self._call.arrays)])
        for (_, dtype), (size, shape, data) in zip(region.sizes, self._sizes(given), strict=True):
            held = dtype if size == dtype.itemsize else np.dtype(np.float32)
            if isinstance(data, bytes):
                inputs.append(np.frombuffer(data, held).reshape(shape))
            else:
                inputs.append(from_formulas(np.array(data, object).reshape(shape), held))
        return loaded.build(inputs, region)

    def _general_graph(
        self, values: tuple[Any, ...], names: tuple[str, ...], symbolic: tuple[Any, ...]
    ) -> Graph:
        """What varies here varies for later regions too, so their first programs allow for it."""
        graph = super()._general_graph(values, names, symbolic)
        region = self._contents.loaded.regions[self._call.number]
        for (name, _), node in zip(region.results, graph.results, strict=True):
            axes = {axis for axis, extent in enumerate(node.shape) if not isinstance(extent, int)}
            self._varying[name] = self._varying.get(name, set()) | axes
        return graph

    def _declared_sizes(self, values: tuple[Any, ...]) -> Collection[SizeName]:
        """A single size that the model computes, such as a count, is expected to vary."""
        declared: list[SizeName] = [
            (at, axis)
            for at, name in enumerate(self._call.arrays)
            for axis in self._varying.get(name, ())
        ]
        at, fed = len(self._call.arrays), {port.name for port in self._contents.inputs}
        for name, (*_, elements) in zip(self._call.sizes, self._sizes(values), strict=True):
            if isinstance(elements, list):
                declared += [(at, None)] * (len(elements) == 1 and name not in fed)
                at += len(elements)
        return declared

    def _labels(self, values: tuple[Any, ...], names: tuple[str, ...]) -> list[str]:
        labels = list(self._call.arrays)
        for name, (_, shape, elements) in zip(self._call.sizes, self._sizes(values), strict=True):
            if isinstance(elements, list):
                labels += [f"{name}[{n}]" if shape else name for n in range(len(elements))]
        return labels + [""] * (len(values) - len(labels))


def _described(array: Any) -> Any:
    from kernelwise.dispatch.interchange.foreign_arrays import as_device_array

    return as_device_array("run", array) or array


class FlowRunner:
    def __init__(self, contents: ModelContents, flow: Flow) -> None:
        self._flow, self._inputs, self._name = flow, contents.inputs, contents.name
        steps = [call for call in flow.callees if isinstance(call, PythonCall)]
        self.reference_nodes = tuple(x.label for x in steps if x.function == python_steps.REFERENCE)
        varying = {port.name: port.dynamic_axes for port in contents.inputs}
        self._regions = {
            call.number: RegionFunction(contents, call, varying)
            for call in flow.callees
            if isinstance(call, RegionCall)
        }
        self._run = self._runner(lambda region: region, python_steps.prepare)
        self._checked: object = None  # the latest shapes and dtypes that were found to be right

    def _runner(
        self, region: Callable[[RegionFunction], Any], python: Callable[[PythonCall], Any]
    ) -> Callable[..., tuple[Any, ...]]:
        def function(number: int) -> Any:
            call = self._flow.callees[number]
            return python(call) if isinstance(call, PythonCall) else region(self._regions[call[0]])

        return control_flow.runner(len(self._inputs), *self._flow[:3], function)

    def _check(self, inputs: Sequence[Any]) -> None:
        """No one region need see all the inputs, so they are checked here."""
        if (forms := [(x.shape, x.dtype) for x in inputs]) != self._checked:
            for port, value in zip(self._inputs, inputs, strict=True):
                port.require_like(value if type(value) is np.ndarray else _described(value))
            self._checked = forms

    def __call__(self, inputs: Sequence[Any], out: Any = None) -> Any:
        """As a jit function does, it gives a result with no axes as a scalar."""
        self._check(inputs)
        results = [x[()] if type(x) is np.ndarray and not x.ndim else x for x in self._run(*inputs)]
        if out is not None:
            return self._write(*results, out=out)
        return tuple(results) if results[1:] else results[0]

    @cached_property
    def _write(self) -> Callable[..., Any]:
        write = TracedFunction(lambda *results: results if results[1:] else results[0])
        write.__name__ = self._name
        return write

    def region_calls(
        self, inputs: Sequence[Any]
    ) -> tuple[dict[ModelFunction, tuple[Any, ...]], list[str]]:
        """Run the model. Gives each region's first call, and notes on the Python steps."""
        calls: dict[ModelFunction, tuple[Any, ...]] = {}
        notes: dict[str, None] = {}

        def region(function: RegionFunction, *values: Any) -> Any:
            if function not in calls:
                calls[function] = function.to_plain_arrays(values, ()) or ()
            return function(*values)

        def python(call: PythonCall, step: Callable[..., Any], *values: Any) -> Any:
            notes.update(dict.fromkeys(python_steps.notes(call)))
            return step(*values)

        self._check(inputs)
        # These Python steps are new, so that a report leaves a seeded sequence where it was.
        self._runner(
            lambda function: partial(region, function),
            lambda call: partial(python, call, python_steps.prepare(call)),
        )(*inputs)
        several = [f"Regions: these inputs run {len(calls)} of {len(self._regions)}."]
        return calls, [*several * (len(self._regions) > 1), *notes]
