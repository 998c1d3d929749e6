"""Copies arrays to an accelerator and back, as tuning prepares and checks them on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays.devices import Accelerator, DeviceArray


def _base_array(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class DeviceCopies:
    """Whole allocations are copied, so margins, alignment and shared memory all carry over."""

    def __init__(self, device: Accelerator, operands: Sequence[Any]) -> None:
        self._device = device
        self._copies: dict[int, tuple[np.ndarray, DeviceArray]] = {}
        self.operands = [self._upload(x) if isinstance(x, np.ndarray) else x for x in operands]

    def _upload(self, array: np.ndarray) -> DeviceArray:
        memory = _base_array(array)
        if id(memory) not in self._copies:
            self._copies[id(memory)] = memory, self._device.upload(memory, memory.ctypes.data % 64)
        offset = array.ctypes.data - memory.ctypes.data
        return self._copies[id(memory)][1].view(offset, (array.dtype, array.shape, array.strides))

    def download(self) -> None:
        for memory, copy in self._copies.values():
            self._device.download(copy, memory)
