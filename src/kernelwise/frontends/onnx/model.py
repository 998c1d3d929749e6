"""`Model`: a jit function whose graph is that of an ONNX model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelwise.core.arrays.devices import DeviceArray
from kernelwise.core.errors import ArgumentTypeError, ModelError
from kernelwise.dispatch.calls.size_history import SizeName
from kernelwise.dispatch.calls.stored_calls import Identity, is_literal
from kernelwise.frontends.numpy.jit_function import JitFunction
from kernelwise.frontends.onnx.model_cache import load_contents
from kernelwise.frontends.onnx.model_contents import ModelContents
from kernelwise.frontends.onnx.ports import Port
from kernelwise.graph.graph_function import is_input

if TYPE_CHECKING:
    from kernelwise.dispatch.interchange.foreign_arrays import NumpyViews
    from kernelwise.frontends.onnx.loaded_graph import LoadedGraph
    from kernelwise.frontends.onnx.metadata import Metadata
    from kernelwise.graph.ir.builder import Value
    from kernelwise.graph.ir.graph import Graph


def _bind_inputs(
    ports: Sequence[Port], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The arguments in the order of the model's inputs."""
    names = [port.name for port in ports]
    if len(args) > len(names):
        raise ModelError(f"{len(args)} inputs were given, but the model's are {names}")
    for name in kwargs:
        if name not in names:
            raise ModelError(f"the model has no input {name!r}; its inputs are {names}")
        if name in names[: len(args)]:
            raise ModelError(f"input {name!r} is given twice")
    if missing := [name for name in names[len(args) :] if name not in kwargs]:
        raise ModelError(f"input {missing[0]!r} is missing; the model's inputs are {names}")
    return [*args, *(kwargs[name] for name in names[len(args) :])]


def _build(loaded: LoadedGraph, given: Sequence[Any]) -> list[Value]:
    """The outputs, for inputs that are nodes, arrays or static."""
    from kernelwise.frontends.onnx.inputs import StaticInput
    from kernelwise.graph.ir.nodes import Node

    inputs: list[Value] = []
    for port, value in zip(loaded.inputs, given, strict=True):
        if isinstance(value, StaticInput):
            value = np.frombuffer(value.content, port.dtype).reshape(value.shape)
        inputs.append(value if isinstance(value, Node) else np.asarray(value))
        port.require_dtype(inputs[-1].dtype)
        port.require_shape(inputs[-1].shape)
    return loaded.build(inputs)


def _trace(contents: ModelContents, /, *args: Any, **kwargs: Any) -> Any:
    """The model as a function, for a jit function that calls it."""
    from kernelwise.frontends.numpy.tracer import Trace, Tracer
    from kernelwise.graph.ir.nodes import Node

    given = _bind_inputs(contents.inputs, args, kwargs)
    nodes = [x.traced_by.node(x) if isinstance(x, Tracer) else x for x in given]
    results: list[Any] = _build(contents.loaded, nodes)
    if trace := Trace.of(given):
        results = [trace.new_array(x) if isinstance(x, Node) else x for x in results]
    return tuple(results) if results[1:] else results[0]


def _as_contiguous_array(result: Any) -> Any:
    if isinstance(result, np.generic) or (type(result) is np.ndarray and result.flags.c_contiguous):
        return np.asarray(result)
    return _copy_if_strided(result)


def _copy_if_strided(result: Any) -> Any:
    from kernelwise.core.kernels.problem import Operand
    from kernelwise.dispatch.calls.op_function import functions
    from kernelwise.dispatch.interchange import foreign_arrays

    array = foreign_arrays.as_device_array("run", result) or result
    strided = isinstance(array, np.ndarray | DeviceArray) and not Operand.of(array).contiguous
    return functions()["copy"](result) if strided else result


class Model(JitFunction[..., Any]):
    """`model(...)` takes the inputs in order or by name, and gives the output or a tuple of them.

    The methods are those of `onnxruntime.InferenceSession`.
    """

    def __init__(self, source: Any) -> None:
        self._set_up(load_contents(source))

    def _set_up(self, contents: ModelContents) -> None:
        self._contents = contents
        super().__init__(partial(_trace, contents))
        self.__name__ = self.__qualname__ = contents.name
        self.__doc__, self._history_label = Model.__doc__, ""

    @property
    def loaded(self) -> LoadedGraph:
        return self._contents.loaded

    def _identity(
        self,
        values: tuple[Any, ...],
        names: tuple[str, ...],
        objects: tuple[Any, ...],
        symbols: Any,
    ) -> Identity | None:
        known = self._contents.digest and is_literal(objects)
        return Identity(self._contents.digest, objects) if known else None

    def _graph(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Graph:
        from kernelwise.graph.ir import builder
        from kernelwise.graph.ir.graph import RESULT, Graph
        from kernelwise.graph.passes.simplify import simplify

        numbers, given = count(), list(values)
        for at, value in enumerate(values):
            if is_input(value):
                given[at] = builder.parameter(next(numbers), value.shape, value.dtype)
        results = simplify([*map(builder.as_node, _build(self.loaded, given))])
        return Graph(results, (RESULT,) * len(results) if results[1:] else RESULT, True)

    def _general_graph(
        self, values: tuple[Any, ...], names: tuple[str, ...], symbolic: tuple[Any, ...]
    ) -> Graph:
        return self._graph(symbolic, names)

    def _declared_sizes(self, values: tuple[Any, ...]) -> Collection[SizeName]:
        return [
            (at, axis)
            for at, port in enumerate(self._contents.inputs)
            for axis, extent in enumerate(port.shape)
            if not isinstance(extent, int)
        ]

    def _labels(self, values: tuple[Any, ...], names: tuple[str, ...]) -> list[str]:
        return [*(port.name for port in self._contents.inputs), *names]

    def _parts(self) -> tuple[Any, ...]:
        contents, loaded = self._contents, self.loaded
        described = contents.name, contents.digest, contents.metadata, contents.stripped
        return *described, loaded.constants, loaded.widened

    def _assemble(self, *parts: Any) -> None:
        from kernelwise.frontends.onnx.model_loading import assemble_contents

        self._set_up(assemble_contents(*parts))

    def _version(self, parts: tuple[Any, ...]) -> str:
        return ""  # a model never changes

    def __get__(self, instance: Any, owner: type | None = None) -> Model:
        return self  # unlike a jit function, it is never a method

    def __repr__(self) -> str:
        return f"<kernelwise model {self.__name__}>"

    def _prepare(self, port: Port, value: Any) -> Any:
        from kernelwise.frontends.onnx.inputs import prepare_input

        return prepare_input(port, value, port.name in self._contents.static_inputs)

    def _are_ready(self, inputs: Sequence[Any]) -> bool:
        """Whether the call cache takes them as they are."""
        return not self._contents.static_inputs and all(
            type(value) is np.ndarray and value.dtype == port.dtype
            for port, value in zip(self._contents.inputs, inputs, strict=True)
        )

    def _run(self, inputs: Sequence[Any], **options: Any) -> Any:
        if not self._are_ready(inputs):
            inputs = [*map(self._prepare, self._contents.inputs, inputs)]
        return super().__call__(*inputs, **options)

    def _views(self, inputs: Sequence[Any]) -> NumpyViews | None:
        from kernelwise.dispatch.interchange import foreign_arrays

        return foreign_arrays.as_numpy_views(self.__name__, inputs, range(len(inputs)), None)

    def _outputs(self, inputs: Sequence[Any], finish: Callable[[Any], Any]) -> list[Any]:
        """Run, and return arrays of the inputs' library, which preparing a static input loses."""
        loan = None if self._are_ready(inputs) else self._views(inputs)
        results = self._run(loan.views if loan else inputs)
        outputs = [*map(finish, results if self._contents.outputs[1:] else [results])]
        return [*map(loan.returned, outputs)] if loan else outputs

    def normalise_call(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """The inputs go in order, so that one that is named `out` is not taken for the option."""
        names_an_input = any(port.name == "out" for port in self._contents.inputs[len(args) :])
        out = None if names_an_input else kwargs.pop("out", None)
        return _bind_inputs(self._contents.inputs, args, kwargs), {} if out is None else {
            "out": out
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs, options = self.normalise_call(args, kwargs)
        if options:
            return self._run(inputs, **options)
        if not self._contents.static_inputs:
            return self._run(inputs)
        outputs = self._outputs(inputs, lambda output: output)
        return tuple(outputs) if outputs[1:] else outputs[0]

    def to_plain_arrays(
        self, values: tuple[Any, ...], names: tuple[str, ...]
    ) -> tuple[Any, ...] | None:
        prepared = [*map(self._prepare, self._contents.inputs, values)]
        return super().to_plain_arrays((*prepared, *values[len(prepared) :]), names)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: None = None,
    ) -> list[Any]:
        """The named outputs, or all of them, as new C-contiguous arrays."""
        if run_options is not None:
            raise ArgumentTypeError("run: run_options must be None; settings go in kw.config")
        if isinstance(output_names, str) or not isinstance(input_feed, Mapping):
            raise ArgumentTypeError(
                "run takes a list of output names or None, then a dict of inputs"
            )
        names = [port.name for port in self._contents.outputs]
        for name in output_names or ():
            if name not in names:
                raise ModelError(f"the model has no output {name!r}; its outputs are {names}")
        outputs = self._outputs(
            _bind_inputs(self._contents.inputs, (), input_feed), _as_contiguous_array
        )
        named = dict(zip(names, outputs, strict=True))
        return [named[name] for name in output_names or names]

    def get_inputs(self) -> list[Port]:
        """Each has a `name`, a `type`, a `shape` and a `dtype`. Weights are not among them."""
        return list(self._contents.inputs)

    def get_outputs(self) -> list[Port]:
        """As `get_inputs`. A shape is the one that the file declares, or else is inferred."""
        return list(self._contents.inferred_outputs)

    def get_modelmeta(self) -> Metadata:
        """The producer, the descriptions, the version and `custom_metadata_map`."""
        from kernelwise.frontends.onnx.metadata import Metadata

        *fields, custom = self._contents.metadata
        return Metadata(*fields, dict(custom))  # type: ignore[call-arg]

    def get_providers(self) -> list[str]:
        """For clients that check where their session runs."""
        return ["CPUExecutionProvider"]
