"""Limits on the tensors of a model. Each is checked before any memory is taken."""

from collections.abc import Sequence
from math import prod

import numpy as np

from kernelwise.core.errors import ModelError

GIB = 1 << 30
MAX_TENSOR_BYTES = 8 * GIB
MAX_COMPUTED_BYTES = 2 * GIB  # of all the constants that are folded at load, or for one input shape
MAX_ELEMENTS = 1 << 40  # of a tensor that is fused into others, and so is never stored
MAX_RANK = 32


def require_shape(shape: Sequence[int]) -> None:
    """Check any tensor, even one that is never stored."""
    if len(shape) > MAX_RANK:
        raise ModelError(f"a tensor of {len(shape)} axes is beyond the limit of {MAX_RANK}")
    if any(extent < 0 for extent in shape):
        raise ModelError(f"the shape {list(shape)} has a negative extent")
    # An empty tensor counts by its other axes, whose strides could overflow.
    if prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ModelError(f"the shape {list(shape)} is beyond the limit of 2**40 elements")


def require_size(shape: Sequence[int], dtype: np.dtype, limit: int | None = None) -> None:
    """Check a tensor that is stored."""
    limit = limit or MAX_TENSOR_BYTES
    if len(shape) <= MAX_RANK and prod(filter(None, shape)) * dtype.itemsize > limit:
        what = "one tensor" if limit == MAX_TENSOR_BYTES else "computed constants"
        raise ModelError(
            f"{dtype}{list(shape)} is beyond the limit of {limit // GIB} GiB for {what}"
        )
    require_shape(shape)


def require_foldable(shape: Sequence[int], dtype: np.dtype) -> None:
    require_size(shape, dtype, MAX_COMPUTED_BYTES)


class FoldingBudget:
    """Adds up the constants that are folded, so that many large ones are refused too."""

    def __init__(self) -> None:
        self._spent = 0

    def spend(self, array: np.ndarray) -> None:
        if array.base is None or not array.flags.forc:  # else it is a view, and stays one
            self._spent += array.nbytes
        if self._spent > MAX_COMPUTED_BYTES:
            raise ModelError(
                f"the constants that the model computes are beyond the limit of "
                f"{MAX_COMPUTED_BYTES // GIB} GiB"
            )
