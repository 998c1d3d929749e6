"""Reads the lists of extents and axes that ONNX passes to an op as tensors or attributes."""

from collections.abc import Sequence

import numpy as np

from kernelwise.core.arrays import shapes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.limits import MAX_STATIC_VALUES
from kernelwise.graph.ir.builder import Value


def known(value: Value) -> np.ndarray:
    """The array for one of the operator's `static_inputs`, whose values are always known."""
    assert isinstance(value, np.ndarray)
    return value


def integers(value: Value) -> list[int]:
    array = known(value)
    if array.size > MAX_STATIC_VALUES:
        raise ModelError(f"a list of {array.size} extents or axes is too long")
    return [int(n) for n in array.flat]


def axis_of(axis: int, x: Value) -> int:
    return shapes.normalise_axes("it", "axis", axis, len(x.shape))[0]


def axes_of(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    return shapes.normalise_axes("it", "axes", axes, rank)
