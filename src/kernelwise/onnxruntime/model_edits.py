"""Obeys the options and inputs that change a model, by editing it before it is read."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

from kernelwise.core.errors import ModelError
from kernelwise.onnxruntime.options import SessionOptions
from kernelwise.onnxruntime.ort_value import array_of

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def edited(source: str | bytes, options: SessionOptions, loosened: Collection[str] = ()) -> Any:
    """The source itself, if nothing changes it.

    Of the `loosened` inputs, an initializer loses its value, and a scalar may have any shape.
    """
    given = options._given
    by_name = dict[str, int](given("add_free_dimension_override_by_name"))
    by_denotation = {k.lower(): n for k, n in given("add_free_dimension_override_by_denotation")}
    weights = dict[str, Any](given("add_initializer"))
    for names, values in given("add_external_initializers"):
        weights.update(zip(names, values, strict=True))
    folder = dict[str, str](given("add_session_config_entry")).get(_DATA_FOLDER)
    if not (by_name or by_denotation or weights or folder or loosened):
        return source

    import onnx

    from kernelwise.frontends.onnx import files

    if isinstance(source, str):
        folder = folder or os.path.dirname(source)
        with open(source, "rb") as file:
            source = file.read()
    model, _, detached = files.parse(source)
    for index, raw in detached.items():
        model.graph.initializer[index].raw_data = raw.tobytes()
    for index, tensor in reversed([*enumerate(model.graph.initializer)]):
        if tensor.name in loosened:
            del model.graph.initializer[index]
        elif tensor.name in weights:
            new = onnx.numpy_helper.from_array(array_of(weights[tensor.name]), tensor.name)
            if (new.data_type, new.dims) != (tensor.data_type, tensor.dims):
                raise ModelError(f"the value for {tensor.name!r} must have the same type and shape")
            tensor.CopyFrom(new)
    for value in model.graph.input:
        tensor_type = value.type.tensor_type
        for dim in tensor_type.shape.dim:
            size = by_name.get(dim.dim_param, by_denotation.get(dim.denotation.lower()))
            if size is not None and not dim.HasField("dim_value"):
                dim.dim_value = size
        if value.name in loosened and not tensor_type.shape.dim:
            tensor_type.ClearField("shape")
    if folder is not None:
        onnx.load_external_data_for_model(model, folder)
    return model
