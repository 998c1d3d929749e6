"""Arrays placed next to a guard page, so that an access out of bounds crashes at once."""

import ctypes
import mmap
from enum import Enum

import numpy as np

from kernelwise.core.arrays.devices import byte_span
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.kernels.problem import Operand
from kernelwise.tuning.measure.tuning_arrays import CANARY, PaddedArray, as_bytes

_LIBC = ctypes.CDLL(None, use_errno=True)


class Placement(Enum):
    END = "ending at a guard page"
    START = "starting at a guard page"
    UNALIGNED = "starting at an odd address"


def _offset(operand: Operand, placement: Placement) -> int:
    """The offset of the array's first element from the page boundary that it is placed against."""
    low, high = byte_span(operand)
    return -high if placement is Placement.END else (placement is Placement.UNALIGNED) - low


def placed(dtype: np.dtype, shape: Shape, strides: Strides, placement: Placement) -> Operand:
    """An operand with the alignment that `Guarded` will give its array."""
    operand = Operand(dtype, shape, strides)
    address = _offset(operand, placement) | 64
    operand.alignment = address & -address
    return operand


class Guarded(PaddedArray):
    def __init__(self, placement: Placement, operand: Operand) -> None:
        (low, high), page = byte_span(operand), mmap.PAGESIZE
        length = ((high - low) // page + 1) * page
        whole = np.frombuffer(mmap.mmap(-1, length + 2 * page, mmap.MAP_PRIVATE), np.uint8)
        for guard in (0, page + length):
            if _LIBC.mprotect(ctypes.c_void_p(whole.ctypes.data + guard), ctypes.c_size_t(page), 0):
                raise OSError(ctypes.get_errno(), "a guard page could not be made")
        self._memory = whole[page:-page]
        self._memory[...] = CANARY
        start = _offset(operand, placement) + length * (placement is Placement.END)
        self.array = np.ndarray(operand.shape, operand.dtype, self._memory, start, operand.strides)

    @property
    def margins_intact(self) -> bool:
        """Whether all bytes outside the elements are unchanged, the gaps between them included."""
        elements = as_bytes(self.array)
        kept = elements.copy()
        elements[...] = np.full(elements.itemsize, CANARY, np.uint8).view(elements.dtype)[0]
        untouched = bool(self._memory.min() == CANARY)
        elements[...] = kept
        return untouched
