"""`Model`: a jit function whose tracing builds the graph of a loaded ONNX model."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.devices import DeviceArray
from kernelwise.core.errors import ArgumentTypeError, ModelError
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.system.locks import cached_property
from kernelwise.dispatch.calls.call_symbols import SizeName
from kernelwise.dispatch.calls.op_function import FUNCTIONS
from kernelwise.dispatch.interchange import arrays, foreign_arrays
from kernelwise.frontends.numpy.jit_function import JitFunction
from kernelwise.frontends.numpy.tracer import Trace, Tracer
from kernelwise.frontends.onnx import declarations, files, reader, stripped_model
from kernelwise.frontends.onnx.declarations import InputDTypeError, InputShapeError, Metadata, Port
from kernelwise.frontends.onnx.limits import MAX_STATIC_VALUES
from kernelwise.frontends.onnx.loaded_graph import LoadedGraph
from kernelwise.graph.graph_function import is_input
from kernelwise.graph.ir import builder
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.graph import RESULT, Graph
from kernelwise.graph.ir.nodes import Node
from kernelwise.graph.passes.simplify import simplify


class _StaticInput(NamedTuple):
    """An input whose values decide a shape. It is hashable, and so part of the signature."""

    shape: tuple[int, ...]
    content: bytes


def _bind_inputs(loaded: LoadedGraph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments in the order of the model's inputs."""
    names = [port.name for port in loaded.inputs]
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


def _from_python(port: Port, value: Any) -> np.ndarray:
    """Lists and numbers have no dtype of their own, so they take the model's if they fit it."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputShapeError(f"input {port.name!r}: {error}") from None
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(port.dtype)
        if dtypes.is_float(port.dtype) or np.array_equal(array, converted):
            return converted
    raise InputDTypeError(f"input {port.name!r} holds values that are not {port.dtype}")


def _prepare(port: Port, value: Any, is_static: bool) -> Any:
    """Convert an input to what the call cache takes. Only new shapes are checked, later."""
    if isinstance(value, _StaticInput):
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise InputDTypeError(f"input {port.name!r} is a masked array, which no model takes")
    if isinstance(value, np.ndarray | np.generic):
        port.require_dtype(dtypes.native(value.dtype))
        value = np.asarray(value, port.dtype)
    elif isinstance(value, list | tuple | int | float):
        value = _from_python(port, value)
    elif not hasattr(value, "shape") and not arrays.is_array_like(value):
        raise InputDTypeError(f"input {port.name!r} must be an array, not {type(value).__name__}")
    if not is_static:
        return value
    array = np.asarray(arrays.to_host_array(f"input {port.name!r}", value))
    port.require_dtype(array.dtype)
    if array.size > MAX_STATIC_VALUES:
        raise ModelError(
            f"the values of input {port.name!r} decide a shape, so it may have "
            f"{MAX_STATIC_VALUES} at most, not {array.size}"
        )
    return _StaticInput(array.shape, array.tobytes())


def _build(loaded: LoadedGraph, given: Sequence[Any]) -> list[Value]:
    """The outputs, for inputs that are nodes, arrays or static."""
    inputs: list[Value] = []
    for port, value in zip(loaded.inputs, given, strict=True):
        if isinstance(value, _StaticInput):
            value = np.frombuffer(value.content, port.dtype).reshape(value.shape)
        inputs.append(value if isinstance(value, Node) else np.asarray(value))
        port.require_dtype(inputs[-1].dtype)
        port.require_shape(inputs[-1].shape)
    return loaded.build(inputs)


def _trace(loaded: LoadedGraph, /, *args: Any, **kwargs: Any) -> Any:
    """The model as a function, for a jit function that calls it."""
    given = _bind_inputs(loaded, args, kwargs)
    nodes = [x.traced_by.node(x) if isinstance(x, Tracer) else x for x in given]
    results: list[Any] = _build(loaded, nodes)
    if trace := Trace.of(given):
        results = [trace.new_array(x) if isinstance(x, Node) else x for x in results]
    return tuple(results) if results[1:] else results[0]


def _as_contiguous_array(result: Any) -> Any:
    if isinstance(result, np.generic):
        return np.asarray(result)
    array = foreign_arrays.as_device_array("run", result) or result
    strided = isinstance(array, np.ndarray | DeviceArray) and not Operand.of(array).contiguous
    return FUNCTIONS["copy"](result) if strided else result


class Model(JitFunction[..., Any]):
    """`model(...)` takes the inputs in order or by name, and gives the output or a tuple of them.

    The methods are those of `onnxruntime.InferenceSession`.
    """

    def __init__(self, source: Any) -> None:
        path = Path(source) if isinstance(source, str | os.PathLike) else None
        name = repr(path.name)[1:-1] if path else "model"
        try:
            parsed = files.parse(path or source)
            loaded = reader.read(parsed, path)
        except ModelError as error:
            raise ModelError(f"cannot load {name}: {error}") from None
        stripped = stripped_model.strip_weights(parsed, loaded)
        self._set_up(name, declarations.metadata(parsed), stripped, loaded)

    def _set_up(self, name: str, metadata: Metadata, stripped: bytes, loaded: LoadedGraph) -> None:
        self._metadata, self._stripped, self.loaded = metadata, stripped, loaded
        super().__init__(partial(_trace, loaded))
        self.__name__ = self.__qualname__ = name
        self.__doc__ = Model.__doc__

    def _graph(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Graph:
        return super()._graph(values, names)._replace(limit_stored_sizes=True)

    def _general_graph(
        self, values: tuple[Any, ...], names: tuple[str, ...], symbolic: tuple[Any, ...]
    ) -> Graph:
        numbers, given = count(), list(symbolic)
        for at, value in enumerate(symbolic):
            if is_input(value):
                given[at] = builder.parameter(next(numbers), value.shape, value.dtype)
        results = simplify([*map(builder.as_node, _build(self.loaded, given))])
        return Graph(results, (RESULT,) * len(results) if results[1:] else RESULT, True)

    def _declared_sizes(self, values: tuple[Any, ...]) -> Collection[SizeName]:
        return [
            (at, axis)
            for at, port in enumerate(self.loaded.inputs)
            for axis, extent in enumerate(port.shape)
            if not isinstance(extent, int)
        ]

    def _labels(self, values: tuple[Any, ...], names: tuple[str, ...]) -> list[str]:
        return [*(port.name for port in self.loaded.inputs), *names]

    def _parts(self) -> tuple[Any, ...]:
        loaded = self.loaded
        return self.__name__, self._metadata, self._stripped, loaded.constants, loaded.widened

    def _assemble(self, *parts: Any) -> None:
        name, metadata, stripped, constants, *widened = parts
        loaded = reader.read(stripped_model.with_constants(stripped, constants), None, *widened)
        self._set_up(name, metadata, stripped, loaded)

    def _version(self, parts: tuple[Any, ...]) -> str:
        return ""  # a model never changes

    def __get__(self, instance: Any, owner: type | None = None) -> Model:
        return self  # unlike a jit function, it is never a method

    def __repr__(self) -> str:
        return f"<kernelwise model {self.__name__}>"

    def _prepare(self, port: Port, value: Any) -> Any:
        return _prepare(port, value, port.name in self.loaded.static_inputs)

    def _run(self, inputs: Sequence[Any], **options: Any) -> Any:
        return super().__call__(*map(self._prepare, self.loaded.inputs, inputs), **options)

    def _outputs(self, inputs: Sequence[Any], finish: Callable[[Any], Any]) -> list[Any]:
        """Run, and return arrays of the inputs' library, which preparing a static input loses."""
        loan = foreign_arrays.as_numpy_views(self.__name__, inputs, range(len(inputs)), None)
        results = self._run(loan.views if loan else inputs)
        outputs = [*map(finish, results if self.loaded.outputs[1:] else [results])]
        return [*map(loan.returned, outputs)] if loan else outputs

    def normalise_call(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """The inputs go in order, so that one that is named `out` is not taken for the option."""
        names_an_input = any(port.name == "out" for port in self.loaded.inputs[len(args) :])
        out = None if names_an_input else kwargs.pop("out", None)
        return _bind_inputs(self.loaded, args, kwargs), {} if out is None else {"out": out}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs, options = self.normalise_call(args, kwargs)
        if options:
            return self._run(inputs, **options)
        if not self.loaded.static_inputs:
            return self._run(inputs)
        outputs = self._outputs(inputs, lambda output: output)
        return tuple(outputs) if outputs[1:] else outputs[0]

    def to_plain_arrays(
        self, values: tuple[Any, ...], names: tuple[str, ...]
    ) -> tuple[Any, ...] | None:
        prepared = [*map(self._prepare, self.loaded.inputs, values)]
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
        names = [port.name for port in self.loaded.outputs]
        for name in output_names or ():
            if name not in names:
                raise ModelError(f"the model has no output {name!r}; its outputs are {names}")
        outputs = self._outputs(_bind_inputs(self.loaded, (), input_feed), _as_contiguous_array)
        named = dict(zip(names, outputs, strict=True))
        return [named[name] for name in output_names or names]

    def get_inputs(self) -> list[Port]:
        """Each has a `name`, a `type`, a `shape` and a `dtype`. Weights are not among them."""
        return list(self.loaded.inputs)

    def get_outputs(self) -> list[Port]:
        """As `get_inputs`. A shape is the one that the file declares, or else is inferred."""
        return list(self._inferred_outputs)

    @cached_property
    def _inferred_outputs(self) -> tuple[Port, ...]:
        return stripped_model.inferred_outputs(self._stripped, self.loaded)

    def get_modelmeta(self) -> Metadata:
        """The producer, the descriptions, the version and `custom_metadata_map`."""
        return replace(self._metadata, custom_metadata_map={**self._metadata.custom_metadata_map})

    def get_providers(self) -> list[str]:
        """For clients that check where their session runs."""
        return ["CPUExecutionProvider"]
