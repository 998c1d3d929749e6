"""A loaded model: a jit function that follows the model's recipe when it is traced."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.devices import DeviceArray
from kernelwise.core.errors import ArgumentTypeError, ModelError
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.system.locks import cached_property
from kernelwise.dispatch.calls.op_function import FUNCTIONS
from kernelwise.dispatch.interchange import arrays, foreign_arrays
from kernelwise.frontends.numpy.jit_function import JitFunction
from kernelwise.frontends.numpy.tracer import Trace, Tracer
from kernelwise.frontends.onnx import declarations, files, reader, skeletons
from kernelwise.frontends.onnx.declarations import InputDTypeError, InputShapeError, Metadata, Port
from kernelwise.frontends.onnx.limits import MAX_DECIDING_VALUES
from kernelwise.frontends.onnx.recipe import Recipe
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.graph import Graph
from kernelwise.graph.ir.nodes import Node


class _Deciding(NamedTuple):
    """An input whose values decide a shape. It is hashable, and so part of the signature."""

    shape: tuple[int, ...]
    content: bytes


def _bound(recipe: Recipe, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments in the order of the model's inputs."""
    names = [port.name for port in recipe.inputs]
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


def _prepared(port: Port, value: Any, deciding: bool) -> Any:
    """As the call cache takes it. Shapes are checked later, and only when they are new."""
    if isinstance(value, _Deciding):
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
    if not deciding:
        return value
    array = np.asarray(arrays.plain(f"input {port.name!r}", value))
    port.require_dtype(array.dtype)
    if array.size > MAX_DECIDING_VALUES:
        raise ModelError(
            f"the values of input {port.name!r} decide a shape, so it may have "
            f"{MAX_DECIDING_VALUES} at most, not {array.size}"
        )
    return _Deciding(array.shape, array.tobytes())


def _traced(recipe: Recipe, /, *args: Any, **kwargs: Any) -> Any:
    inputs: list[Value] = []
    given = _bound(recipe, args, kwargs)
    for port, value in zip(recipe.inputs, given, strict=True):
        if isinstance(value, _Deciding):
            value = np.frombuffer(value.content, port.dtype).reshape(value.shape)
        value = value.traced_by.node(value) if isinstance(value, Tracer) else np.asarray(value)
        port.require_dtype(value.dtype)
        port.require_shape(value.shape)
        inputs.append(value)
    results: list[Any] = recipe.follow(inputs)
    if trace := Trace.of(given):
        results = [trace.new_array(x) if isinstance(x, Node) else x for x in results]
    return tuple(results) if results[1:] else results[0]


def _as_onnx_runtime_gives(result: Any) -> Any:
    if isinstance(result, np.generic):
        return np.asarray(result)
    array = foreign_arrays.adopted("run", result) or result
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
            parsed = files.parsed(path or source)
            recipe = reader.read(parsed, path)
        except ModelError as error:
            raise ModelError(f"cannot load {name}: {error}") from None
        self._set_up(
            name, declarations.metadata(parsed), skeletons.skeleton(parsed, recipe), recipe
        )

    def _set_up(self, name: str, metadata: Metadata, skeleton: bytes, recipe: Recipe) -> None:
        self._metadata, self._skeleton, self.recipe = metadata, skeleton, recipe
        super().__init__(partial(_traced, recipe))
        self.__name__ = self.__qualname__ = name
        self.__doc__ = Model.__doc__

    def _graph(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Graph:
        return super()._graph(values, names)._replace(limit_stored_sizes=True)

    def _parts(self) -> tuple[Any, ...]:
        return (
            self.__name__,
            self._metadata,
            self._skeleton,
            self.recipe.constants,
            self.recipe.widened,
        )

    def _assemble(self, *parts: Any) -> None:
        name, metadata, skeleton, constants, *widened = parts
        recipe = reader.read(skeletons.with_constants(skeleton, constants), None, *widened)
        self._set_up(name, metadata, skeleton, recipe)

    def _version(self, parts: tuple[Any, ...]) -> str:
        return ""  # a model never changes

    def __get__(self, instance: Any, owner: type | None = None) -> Model:
        return self  # unlike a jit function, it is never a method

    def __repr__(self) -> str:
        return f"<kernelwise model {self.__name__}>"

    def _prepared(self, port: Port, value: Any) -> Any:
        return _prepared(port, value, port.name in self.recipe.deciding)

    def _run(self, inputs: Sequence[Any], **options: Any) -> Any:
        return super().__call__(*map(self._prepared, self.recipe.inputs, inputs), **options)

    def _outputs(self, inputs: Sequence[Any], finish: Callable[[Any], Any]) -> list[Any]:
        """Of the inputs' kind, which those that decide a shape lose when they are prepared."""
        loan = foreign_arrays.borrowed(self.__name__, inputs, range(len(inputs)), None)
        results = self._run(loan.views if loan else inputs)
        outputs = [*map(finish, results if self.recipe.outputs[1:] else [results])]
        return [*map(loan.returned, outputs)] if loan else outputs

    def normalise_call(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """The inputs go in order, so that one that is named `out` is not taken for the option."""
        names_an_input = any(port.name == "out" for port in self.recipe.inputs[len(args) :])
        out = None if names_an_input else kwargs.pop("out", None)
        return _bound(self.recipe, args, kwargs), {} if out is None else {"out": out}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs, options = self.normalise_call(args, kwargs)
        if options:
            return self._run(inputs, **options)
        if not self.recipe.deciding:
            return self._run(inputs)
        outputs = self._outputs(inputs, lambda output: output)
        return tuple(outputs) if outputs[1:] else outputs[0]

    def to_plain_arrays(
        self, values: tuple[Any, ...], names: tuple[str, ...]
    ) -> tuple[Any, ...] | None:
        prepared = [*map(self._prepared, self.recipe.inputs, values)]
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
        names = [port.name for port in self.recipe.outputs]
        for name in output_names or ():
            if name not in names:
                raise ModelError(f"the model has no output {name!r}; its outputs are {names}")
        outputs = self._outputs(_bound(self.recipe, (), input_feed), _as_onnx_runtime_gives)
        named = dict(zip(names, outputs, strict=True))
        return [named[name] for name in output_names or names]

    def get_inputs(self) -> list[Port]:
        """Each has a `name`, a `type`, a `shape` and a `dtype`. Weights are not among them."""
        return list(self.recipe.inputs)

    def get_outputs(self) -> list[Port]:
        """As `get_inputs`. A shape is the one that the file declares, or else is inferred."""
        return list(self._inferred_outputs)

    @cached_property
    def _inferred_outputs(self) -> tuple[Port, ...]:
        return skeletons.inferred_outputs(self._skeleton, self.recipe)

    def get_modelmeta(self) -> Metadata:
        """The producer, the descriptions, the version and `custom_metadata_map`."""
        return replace(self._metadata, custom_metadata_map={**self._metadata.custom_metadata_map})

    def get_providers(self) -> list[str]:
        """For clients that check where their session runs."""
        return ["CPUExecutionProvider"]
