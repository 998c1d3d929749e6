"""Reads the lists of extents and axes that ONNX passes to an op as tensors or attributes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.sizes import NeedsExactSizes, is_symbolic, pin
from kernelwise.core.errors import ModelError
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.nodes import Node, SizeArray
from kernelwise.runtime.control_flow import MAX_SIZES


def known(value: Value) -> np.ndarray:
    """The array for one of the operator's `static_inputs`. Symbolic sizes in it are pinned."""
    if isinstance(value, SizeArray):
        return np.array(pin(value.sizes), value.dtype).reshape(value.shape)
    if isinstance(value, Node):  # it follows from symbolic sizes, but not as a formula
        raise NeedsExactSizes
    return value


def numbers(value: Value) -> list[Any]:
    """The elements of one of the operator's `static_inputs`. Symbolic sizes stay as they are."""
    if isinstance(value, SizeArray):
        return list(value.sizes)
    array = known(value)
    if array.size > MAX_SIZES:
        raise ModelError(f"a list of {array.size} extents or axes is too long")
    return list(array.ravel().tolist())


def integers(value: Value) -> list[int]:
    return [n if is_symbolic(n) else int(n) for n in numbers(value)]


def axis_of(axis: int, x: Value) -> int:
    return shapes.normalise_axes("it", "axis", axis, len(x.shape))[0]


def axes_of(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    return shapes.normalise_axes("it", "axes", pin(tuple(axes)), rank)
