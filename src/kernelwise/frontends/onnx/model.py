"""`Model`: a jit function whose graph is that of an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelwise.core import settings
from kernelwise.core.arrays.devices import DeviceArray
from kernelwise.core.errors import ArgumentTypeError, ModelError, TraceError, warn
from kernelwise.core.system.locks import cached_property
from kernelwise.frontends.onnx.model_cache import load_contents
from kernelwise.frontends.onnx.model_contents import ModelContents
from kernelwise.frontends.onnx.model_function import ModelFunction
from kernelwise.frontends.onnx.ports import Port
from kernelwise.graph.part_calls import PartCalls

if TYPE_CHECKING:
    from kernelwise.dispatch.calls.call_steps import CallSteps
    from kernelwise.dispatch.interchange.foreign_arrays import NumpyViews
    from kernelwise.frontends.onnx.flow_runner import FlowRunner
    from kernelwise.frontends.onnx.loaded_graph import LoadedGraph
    from kernelwise.frontends.onnx.metadata import Metadata
    from kernelwise.frontends.onnx.padding_runner import PaddingRunner
    from kernelwise.tuning.select.tuner import Progress


def _bind_inputs(names: list[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments in the order of the model's inputs."""
    rest = names[len(args) :]
    if len(args) + len(kwargs) == len(names) and all(map(kwargs.__contains__, rest)):
        return [*args, *map(kwargs.__getitem__, rest)]
    if len(args) > len(names):
        raise ModelError(f"{len(args)} inputs were given, but the model's are {names}")
    for name in kwargs:
        if name not in names:
            raise ModelError(f"the model has no input {name!r}; its inputs are {names}")
        if name in names[: len(args)]:
            raise ModelError(f"input {name!r} is given twice")
    missing = next(name for name in rest if name not in kwargs)
    raise ModelError(f"input {missing!r} is missing; the model's inputs are {names}")


def _trace(contents: ModelContents, /, *args: Any, **kwargs: Any) -> Any:
    """The model as a function, for a jit function that calls it."""
    from kernelwise.core.arrays.sizes import NeedsExactSizes
    from kernelwise.frontends.numpy.tracer import Trace, Tracer
    from kernelwise.graph.ir.nodes import Node

    given = _bind_inputs([port.name for port in contents.inputs], args, kwargs)
    nodes = [x.traced_by.node(x) if isinstance(x, Tracer) else x for x in given]
    try:
        results: list[Any] = contents.loaded.build_checked(nodes)
    except NeedsExactSizes:
        if not contents.flow:
            raise
        raise TraceError(
            f"{contents.name} cannot be part of a jit function, because it loops, has a step in "
            "Python, or takes a shape or a branch from traced values; call it outside"
        ) from None
    if trace := Trace.of(given):
        results = [trace.new_array(x) if isinstance(x, Node) else x for x in results]
    return tuple(results) if results[1:] else results[0]


def _as_contiguous_array(result: Any) -> Any:
    if type(result) is np.ndarray and result.flags.c_contiguous:
        return result
    return np.asarray(result) if isinstance(result, np.generic) else _copy_if_strided(result)


def _copy_if_strided(result: Any) -> Any:
    from kernelwise.core.kernels.problem import Operand
    from kernelwise.dispatch.calls.op_function import functions
    from kernelwise.dispatch.interchange import foreign_arrays

    array = foreign_arrays.as_device_array("run", result) or result
    strided = isinstance(array, np.ndarray | DeviceArray) and not Operand.of(array).contiguous
    return functions()["copy"](result) if strided else result


class Model(ModelFunction):
    """`model(...)` takes the inputs in order or by name, and gives the output or a tuple of them.

    The methods are those of `onnxruntime.InferenceSession`.
    """

    def __init__(self, source: Any) -> None:
        self._load(load_contents(source))

    def _load(self, contents: ModelContents) -> None:
        self._set_up(contents, traced=partial(_trace, contents))
        self.__doc__ = Model.__doc__
        self._input_names = [port.name for port in contents.inputs]
        self._input_dtypes = [port.dtype for port in contents.inputs]
        self._output_positions = {port.name: at for at, port in enumerate(contents.outputs)}
        self._flow: FlowRunner | None = None  # runs the model, if it is more than one graph
        if contents.flow:
            from kernelwise.frontends.onnx import flow_runner

            self._flow = flow_runner.FlowRunner(contents, contents.flow)

    @property
    def loaded(self) -> LoadedGraph:
        return self._contents.loaded

    @property
    def reference_nodes(self) -> tuple[str, ...]:
        """The labels of the nodes that run in `onnx.reference`."""
        return self._flow.reference_nodes if self._flow else ()

    @property
    def overridable_initializers(self) -> tuple[Port, ...]:
        """The weights that the file also lists as inputs. They are constants all the same."""
        return self._contents.overridable

    def warn_of_reference_nodes(self) -> None:
        if nodes := self.reference_nodes:
            more = f" and {len(nodes) - 1} more" * (len(nodes) > 1)
            warn(f"{self.__name__}: {nodes[0]}{more} will run in onnx.reference, which is slow")

    def _parts(self) -> tuple[Any, ...]:
        contents, loaded = self._contents, self.loaded
        described = contents.name, contents.digest, contents.metadata, contents.overridable
        return *described, loaded.stripped, loaded.constants, loaded.widened

    def _assemble(self, *parts: Any) -> None:
        from kernelwise.frontends.onnx.model_loading import assemble_contents

        self._load(assemble_contents(*parts))

    def _version(self, parts: tuple[Any, ...]) -> str:
        return ""  # a model never changes

    def __get__(self, instance: Any, owner: type | None = None) -> Model:
        return self  # unlike a jit function, it is never a method

    def __repr__(self) -> str:
        return f"<kernelwise model {self.__name__}>"

    def _prepare(self, port: Port, value: Any) -> Any:
        from kernelwise.frontends.onnx.inputs import prepare_input

        return prepare_input(port, value)

    def _are_ready(self, inputs: Sequence[Any]) -> bool:
        """Whether the call cache takes them as they are."""
        plain = {*map(type, inputs)} <= {np.ndarray}
        return plain and [value.dtype for value in inputs] == self._input_dtypes

    def _run(self, inputs: Sequence[Any], **options: Any) -> Any:
        if not self._are_ready(inputs):
            inputs = [*map(self._prepare, self._contents.inputs, inputs)]
            if self._flow or settings.current().skip_padding:
                return self._run_foreign(inputs, **options)
        return self._run_plain(inputs, **options)

    def _run_plain(self, inputs: Sequence[Any], **options: Any) -> Any:
        if self._flow:
            return self._flow(inputs, **options)
        if settings.current().skip_padding and (packed := self._padding.arguments(inputs)):
            return self._padding.packed(*packed, **options)
        return super().__call__(*inputs, **options)

    @cached_property
    def _padding(self) -> PaddingRunner:
        from kernelwise.frontends.onnx import padding_runner

        return padding_runner.PaddingRunner(self._contents)

    def _run_foreign(self, inputs: Sequence[Any], **options: Any) -> Any:
        """Other libraries' arrays are converted once, around all of the model's programs."""
        from kernelwise.frontends.numpy.tracer import Trace
        from kernelwise.graph.ir.graph import map_leaves

        if Trace.of((*inputs, *options.values())):
            if settings.current().skip_padding:
                warn(f"{self.__name__}: inside a jit function, padding is not skipped")
            return super().__call__(*inputs, **options)
        loan = self._views(inputs)
        results = self._run_plain(self._on_host(loan.views if loan else inputs), **options)
        return map_leaves(loan.returned, results) if loan and not options else results

    def _on_host(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs as NumPy arrays, apart from those that are on a GPU."""
        from kernelwise.dispatch.interchange.arrays import to_host_array
        from kernelwise.dispatch.interchange.foreign_arrays import as_device_array

        name = self.__name__
        return [x if as_device_array(name, x) else to_host_array(name, x) for x in inputs]

    def _views(self, inputs: Sequence[Any]) -> NumpyViews | None:
        from kernelwise.dispatch.interchange import foreign_arrays

        return foreign_arrays.as_numpy_views(self.__name__, inputs, range(len(inputs)), None)

    def _outputs(self, inputs: Sequence[Any]) -> list[Any]:
        """Run, and return C-contiguous arrays of the inputs' library."""
        loan = None if (ready := self._are_ready(inputs)) else self._views(inputs)
        results = self._run_plain(inputs) if ready else self._run(loan.views if loan else inputs)
        outputs = [*map(_as_contiguous_array, results if self._contents.outputs[1:] else [results])]
        return [*map(loan.returned, outputs)] if loan else outputs

    def normalise_call(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """The inputs go in order, so that one that is named `out` is not taken for the option."""
        names_an_input = "out" in self._input_names[len(args) :]
        out = None if names_an_input else kwargs.pop("out", None)
        return _bind_inputs(self._input_names, args, kwargs), {} if out is None else {"out": out}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs, options = self.normalise_call(args, kwargs)
        return self._run(inputs, **options)

    def to_plain_arrays(
        self, values: tuple[Any, ...], names: tuple[str, ...]
    ) -> tuple[Any, ...] | None:
        prepared = [*map(self._prepare, self._contents.inputs, values)]
        if self._flow:
            return (*self._on_host(prepared), *values[len(prepared) :])
        return super().to_plain_arrays((*prepared, *values[len(prepared) :]), names)

    def _calls(self, values: tuple[Any, ...]) -> PartCalls | None:
        """The calls of parts that serve these inputs. None if the model is one plain graph."""
        inputs, skips = values[: len(self._contents.inputs)], settings.current().skip_padding
        if not self._flow and not skips:
            return None
        calls, notes = self._flow.region_calls(inputs) if self._flow else ({}, [])
        if skips and (packed := self._padding.arguments(inputs)):
            calls = {self._padding.packed: packed}
        return PartCalls(calls, [*notes, self._padding.note(inputs)] if skips else notes)

    def outline(self, values: tuple[Any, ...], names: tuple[str, ...]) -> CallSteps:
        if (parts := self._calls(values)) and (parts.calls or self._flow):
            return parts.outline()
        own = super().outline(values, names)
        return own._replace(notes=(*own.notes, *parts.notes)) if parts else own

    def tune_call(
        self, values: tuple[Any, ...], names: tuple[str, ...], deadline: float, progress: Progress
    ) -> CallSteps:
        if (parts := self._calls(values)) and (parts.calls or self._flow):
            return parts.tune(deadline, progress)
        return super().tune_call(values, names, deadline, progress)

    def keep_exact(self, values: tuple[Any, ...], names: tuple[str, ...]) -> None:
        parts = self._calls(values)
        for part, given in parts.calls.items() if parts else ():
            part.keep_exact(given, ())
        super().keep_exact(values, names)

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
        positions = self._output_positions
        for name in output_names or ():
            if not isinstance(name, str) or name not in positions:
                raise ModelError(
                    f"the model has no output {name!r}; its outputs are {[*positions]}"
                )
        outputs = self._outputs(_bind_inputs(self._input_names, (), input_feed))
        return [outputs[positions[name]] for name in output_names] if output_names else outputs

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
