"""Reads a model file, and the tensors that are in it or beside it."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, EncodeError

from kernelwise.core.errors import ArgumentTypeError, ModelError
from kernelwise.frontends.onnx import external_data
from kernelwise.frontends.onnx.element_types import dtype_of
from kernelwise.frontends.onnx.limits import MAX_FILE_BYTES
from kernelwise.frontends.onnx.protos import ModelProto, TensorProto
from kernelwise.graph.ir import limits
from kernelwise.graph.ir.constants import freeze


def _content(path: Path) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if stat.S_ISCHR(status.st_mode) or status.st_size > MAX_FILE_BYTES:
            raise ModelError("it is not an ONNX model, which is a file of at most 2 GiB")
        return file.read()


def parse(source: Any, with_content: bool = False) -> tuple[ModelProto, bytes]:
    """The model and its bytes. `source` is a `Path`, the bytes of a file, or a model already."""
    if getattr(type(source), "DESCRIPTOR", None) is ModelProto.DESCRIPTOR:
        model: ModelProto = source
        content = b""
        with suppress(ValueError, EncodeError):  # it is beyond 2 GiB
            content = model.SerializeToString() if with_content else content
    elif isinstance(source, Path | bytes | bytearray | memoryview):
        content = _content(source) if isinstance(source, Path) else bytes(source)
        if not content:
            raise ModelError("the file is empty")
        if kind := external_data.pointer_kind(content):
            raise ModelError(f"it is {kind}, and the model itself has not been fetched")
        try:
            model = ModelProto.FromString(content)
        except (DecodeError, UnicodeDecodeError):
            raise ModelError("the file is truncated or damaged, or is not an ONNX model") from None
    else:
        raise ArgumentTypeError(
            f"load_onnx takes a path, bytes or a ModelProto, not {type(source).__name__}"
        )
    if not model.HasField("graph") or not model.opset_import:
        missing = "opset" if model.HasField("graph") else "graph"
        raise ModelError(f"it has no {missing}: the file is truncated, or is not an ONNX model")
    return model, content


def weight(tensor: TensorProto, model: Path | None) -> np.ndarray:
    """The tensor's values, which keep no part of the parsed file alive."""
    dtype = dtype_of(tensor.data_type)
    limits.require_size(tensor.dims, dtype)
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            array = external_data.read(tensor, dtype, model)
        elif tensor.HasField("raw_data") and not tensor.HasField("segment"):
            array = np.frombuffer(tensor.raw_data, dtype).reshape(tensor.dims)
        else:
            from onnx.numpy_helper import to_array

            array = to_array(tensor)
    except ModelError:
        raise
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise ModelError(
            f"its data cannot be read as {dtype}{list(tensor.dims)}: {error}"
        ) from None
    return freeze(array, copy=False)
