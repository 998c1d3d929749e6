"""Converts a model's inputs that are not yet NumPy arrays of the declared dtypes."""

from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.dispatch.interchange import arrays
from kernelwise.frontends.onnx.ports import InputDTypeError, InputShapeError, Port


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


def prepare_input(port: Port, value: Any) -> Any:
    """Convert an input to what the call cache takes. Only new shapes are checked, later."""
    if isinstance(value, np.ma.MaskedArray):
        raise InputDTypeError(f"input {port.name!r} is a masked array, which no model takes")
    if isinstance(value, np.ndarray | np.generic):
        port.require_dtype(dtypes.native(value.dtype))
        value = np.asarray(value, port.dtype)
    elif isinstance(value, list | tuple | int | float):
        value = _from_python(port, value)
    elif not hasattr(value, "shape") and not arrays.is_array_like(value):
        raise InputDTypeError(f"input {port.name!r} must be an array, not {type(value).__name__}")
    return value
