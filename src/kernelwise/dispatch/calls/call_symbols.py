"""Describes a call's arguments with symbols in place of the sizes that vary from call to call."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays.devices import DeviceArray
from kernelwise.core.arrays.sizes import Symbols, Variable, example
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.calls.size_history import SizeName, is_size_argument

_ARRAYS = (np.ndarray, DeviceArray)
_LONGEST_STEP = 8  # elements; code may be specialised on a shorter stride, as in `x[::2]`


class CallSymbols(Symbols):
    """The symbols of one call. Every other extent, stride and int is guarded to stay as it is."""

    def __init__(
        self,
        values: Sequence[Any],
        labels: Sequence[str],
        varying: Collection[SizeName],
        with_ints: bool,
    ) -> None:
        """`labels` are what reports call the arguments."""
        super().__init__()
        self.sizes: dict[SizeName, int] = {}  # the symbols
        described = list(values)
        for position, (value, label) in enumerate(zip(values, labels, strict=True)):
            if isinstance(value, _ARRAYS):
                described[position] = self._array(position, label, Operand.of(value), varying)
            elif with_ints and is_size_argument(value):
                size = self.symbol(Variable("integer", position, 0), label, value)
                if (position, None) in varying:
                    described[position] = self.sizes[position, None] = size
                self.require_equal(size, described[position])
        self.form = {guard for guard in self.guards if guard.relation == "=="}
        self.values = tuple(described)
        """The call's values, with an `Operand` for each array and a `Size` for a varying int."""

    def _array(
        self, position: int, label: str, array: Operand, varying: Collection[SizeName]
    ) -> Operand:
        shape = list(array.shape)
        for axis, extent in enumerate(array.shape):
            size = self.symbol(Variable("extent", position, axis), f"{label}.shape[{axis}]", extent)
            # An axis of 1 broadcasts and an empty one leaves no work, so each is another program.
            if (position, axis) in varying and extent > 1:
                self.require(size - 2, ">=")
                shape[axis] = self.sizes[position, axis] = size
            else:
                self.require_equal(size, extent)
        itemsize, alignment = array.dtype.itemsize, array.dtype.alignment
        strides, dense = list(array.strides), itemsize
        is_general = any(name[0] == position for name in varying)
        for axis in sorted(range(array.ndim), key=lambda axis: (abs(array.strides[axis]), -axis)):
            stride, name = strides[axis], f"{label}.strides[{axis}]"
            size = self.symbol(Variable("stride", position, axis), name, stride)
            if array.shape[axis] == 1 or not array.size:
                strides[axis] = dense if stride == example(dense) else stride
                continue  # the stride is never used, so it may be anything
            if abs(stride) == example(dense):
                strides[axis] = dense if stride > 0 else -dense
            elif is_general and abs(stride) > _LONGEST_STEP * itemsize and not stride % alignment:
                # It is the pitch of a larger array, and may vary as that array's width does.
                strides[axis] = size // alignment * alignment
            self.require_equal(size, strides[axis])
            dense = abs(strides[axis]) * shape[axis] if stride else dense
        return Operand(array.dtype, tuple(shape), tuple(strides), array.alignment)
