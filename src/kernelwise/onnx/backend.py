"""ONNX's backend interface."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, defs, helper
from onnx.backend import base

from kernelwise.core.errors import ArgumentTypeError, DeviceError, ModelError
from kernelwise.frontends.onnx.model import Model

# ONNX's test runner passes these on with the backend's options, though they are for itself.
_RUNNERS_OWN = {"rtol", "atol"}


def _require_no_options(options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - _RUNNERS_OWN:
        raise ArgumentTypeError(f"Backend has no option {min(unknown)!r}; settings go in kw.config")


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(listed) != len(names):
        raise ModelError(f"{len(listed)} inputs were given, but the model's are {list(names)}")
    return dict(zip(names, listed, strict=True))


class Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs = base.namedtupledict("Outputs", [port.name for port in model.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is one array, a list or a dict. The result is indexed by position or name."""
        _require_no_options(kwargs)
        feed = _by_name([port.name for port in self._model.get_inputs()], inputs)
        return self._outputs(*self._model.run(None, feed))


class Backend(base.Backend):
    """Runs models and single nodes for tools that are written against `onnx.backend.base`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device in ("CPU", "CPU:0")

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except (ModelError, DeviceError):
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        _require_no_options(kwargs)
        if not cls.supports_device(device):
            raise DeviceError(f"Backend runs on 'CPU', not on {device!r}")
        (loaded := Model(model)).warn_of_reference_nodes()
        return Prepared(loaded)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` is by default the newest. `outputs_info` is checked, if given."""
        opset = helper.make_opsetid("", kwargs.pop("opset_version", defs.onnx_opset_version()))
        given = _by_name([*filter(None, node.input)], inputs)
        feed = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        graph = helper.make_graph([node], "node", declared, outputs)
        model = helper.make_model(graph, opset_imports=[opset])
        results = cls.prepare(model, device, **kwargs).run(feed)
        found = [(x.dtype, x.shape) for x in results]
        if outputs_info and found != [(dtype, tuple(shape)) for dtype, shape in outputs_info]:
            raise ModelError(f"outputs_info is {outputs_info}, but the outputs are {found}")
        return results
