"""Reads a model file, and the tensors that are in it or beside it."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from io import BytesIO
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError, EncodeError
from xxhash import xxh3_128_hexdigest

from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.errors import ArgumentTypeError, ModelError
from kernelwise.frontends.onnx import detached_weights, external_data
from kernelwise.frontends.onnx.element_types import CODE_BITS, dtype_of
from kernelwise.frontends.onnx.limits import MAX_FILE_BYTES
from kernelwise.frontends.onnx.protos import ModelProto, TensorProto
from kernelwise.graph.ir import limits
from kernelwise.graph.ir.constants import freeze

# These fields hold plain values of the dtype. Reading any other needs all of `onnx`.
_TYPED_FIELDS = {
    "float32": "float_data",
    "float64": "double_data",
    "int32": "int32_data",
    "int64": "int64_data",
}


class Parsed(NamedTuple):
    model: ModelProto
    digest: str  # of the bytes that it was parsed from; empty if that is unknown or unwanted
    detached: dict[int, np.ndarray]  # large initializers' raw data, which `model` lacks, by index


def _content(source: Path | bytes) -> tuple[bytes, str, dict[int, np.ndarray]]:
    """As `Parsed`, with the model still as bytes."""
    with source.open("rb") if isinstance(source, Path) else BytesIO(source) as file:
        if isinstance(source, Path):
            status = os.fstat(file.fileno())
            if stat.S_ISCHR(status.st_mode) or status.st_size > MAX_FILE_BYTES:
                raise ModelError("it is not an ONNX model, which is a file of at most 2 GiB")
        if file.seekable():
            with suppress(detached_weights.Unreadable):
                return detached_weights.detach(file)
            file.seek(0)
        content = file.read()
    return content, xxh3_128_hexdigest(content), {}


def parse(source: Any, with_digest: bool = False) -> Parsed:
    """`source` is a `Path`, the bytes of a file, or a model already."""
    if getattr(type(source), "DESCRIPTOR", None) is ModelProto.DESCRIPTOR:
        model, digest, detached = source, "", dict[int, np.ndarray]()
        with suppress(ValueError, EncodeError):  # it is beyond 2 GiB
            digest = xxh3_128_hexdigest(model.SerializeToString()) if with_digest else ""
    elif isinstance(source, Path | bytes | bytearray | memoryview):
        content, digest, detached = _content(source if isinstance(source, Path) else bytes(source))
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
    return Parsed(model, digest if with_digest else "", detached)


def unpack_bits(packed: np.ndarray, bits: int) -> np.ndarray:
    """A byte for each code in the bytes along the last axis, the lowest bits first."""
    per_byte = 8 // bits
    codes = np.empty((*packed.shape[:-1], packed.shape[-1] * per_byte), np.uint8)
    for n in range(per_byte):
        codes[..., n::per_byte] = packed >> n * bits & (1 << bits) - 1
    return codes


def _codes(tensor: TensorProto, bits: int, model: Path | None, raw: Any) -> np.ndarray:
    count = prod(tensor.dims)
    size = ceil_div(count * bits, 8)
    if tensor.data_location == TensorProto.EXTERNAL:
        packed = external_data.read(tensor, np.dtype(np.uint8), (size,), model)
    elif tensor.HasField("raw_data"):
        packed = np.frombuffer(raw, np.uint8)
    else:
        packed = np.array(tensor.int32_data, np.int32).astype(np.uint8)
    return unpack_bits(packed.reshape(size), bits)[:count].reshape(tensor.dims)


def weight(
    tensor: TensorProto, model: Path | None, detached: np.ndarray | None = None
) -> np.ndarray:
    """The tensor's values, which keep no part of the parsed file alive."""
    dtype = dtype_of(tensor.data_type, allow_codes=True)
    limits.require_size(tensor.dims, dtype)
    try:
        raw = tensor.raw_data if detached is None else detached.data
        if bits := CODE_BITS.get(dtype.name):
            array = _codes(tensor, bits, model, raw).view(dtype)
        elif tensor.data_location == TensorProto.EXTERNAL:
            array = external_data.read(tensor, dtype, tensor.dims, model)
        elif tensor.HasField("raw_data") and not tensor.HasField("segment"):
            array = np.frombuffer(raw, dtype).reshape(tensor.dims)
        elif dtype.name in _TYPED_FIELDS and not tensor.HasField("segment"):
            array = np.array(getattr(tensor, _TYPED_FIELDS[dtype.name]), dtype).reshape(tensor.dims)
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
