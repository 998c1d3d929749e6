"""An array in a .npy file, read and written a tile at a time, so that it may exceed memory."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from itertools import product
from math import prod
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib import format as npy

from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.errors import ArgumentError

Tile: TypeAlias = tuple[range, ...]

# NumPy's public header functions support only versions up to 2.0 of the format. The private ones
# that np.load and np.save call support every version, and NumPy 2.3 moved them.
_headers: Any = getattr(np.lib, "_format_impl", npy)


class StoredArray(NamedTuple):
    """An array in an open file. `shape` is in storage order, so it is reversed if `fortran`."""

    file: IO[bytes]
    name: str
    start: int
    dtype: np.dtype
    shape: Shape
    fortran: bool = False

    @staticmethod
    def from_header(file: IO[bytes], name: str, size: int) -> StoredArray:
        """Read only the header, which is enough to refuse a pickle or a truncated file."""
        try:
            with warnings.catch_warnings(action="ignore"):  # NumPy warns of files from Python 2
                version = npy.read_magic(file)
                shape, fortran, dtype = _headers._read_array_header(file, version)  # noqa: SLF001 (see _headers)
        except Exception:  # a damaged header fails in NumPy's parser in many ways
            raise ArgumentError(f"{name} is damaged or does not hold plain numbers") from None
        if dtype.hasobject or dtype.subdtype or min(shape, default=0) < 0:
            raise ArgumentError(f"{name} does not hold plain numbers, and is never unpickled")
        shape_in_file = shape[::-1] if fortran else shape
        stored = StoredArray(file, name, file.tell(), dtype, shape_in_file, fortran)
        if (missing := stored.start + stored.nbytes - size) > 0:
            raise ArgumentError(f"{name} is damaged: its last {missing} bytes are missing")
        return stored

    @staticmethod
    def create(file: IO[bytes], dtype: np.dtype, shape: Shape) -> StoredArray:
        header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of a later format version
            _headers._write_array_header(file, header)  # noqa: SLF001 (see _headers)
        return StoredArray(file, "", file.tell(), dtype, shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def _runs(self, tile: Tile, array: np.ndarray) -> Iterator[memoryview]:
        """Seek to each run of the tile that is contiguous in the file, and yield its buffer."""
        if not array.nbytes:
            return
        strides = [prod(self.shape[at + 1 :]) * self.dtype.itemsize for at in range(len(tile))]
        cut = max((at for at, n in enumerate(self.shape) if len(tile[at]) < n), default=0)
        first = self.start + sum(r.start * stride for r, stride in zip(tile, strides, strict=True))
        steps = [range(0, len(tile[at]) * strides[at], strides[at]) for at in range(cut)]
        rows = array.reshape(-1).view(np.uint8).reshape(prod(map(len, steps)), -1)
        for row, offsets in zip(rows, product(*steps), strict=True):
            self.file.seek(first + sum(offsets))
            yield row.data

    def read(self, tile: Tile) -> np.ndarray:
        array = np.empty([*map(len, tile)], self.dtype)
        for run in self._runs(tile, array):
            if self.file.readinto(run) != len(run):  # type: ignore[attr-defined]
                raise ArgumentError(f"{self.name} is damaged: it ends early")
        return array

    def write(self, tile: Tile, array: np.ndarray) -> None:
        for run in self._runs(tile, array):
            self.file.write(run)
