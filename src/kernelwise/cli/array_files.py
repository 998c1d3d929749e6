"""Reads .npy files, without ever unpickling."""

from pathlib import Path

import numpy as np

from kernelwise.core.errors import ArgumentError


def read_array(path: Path) -> np.ndarray:
    """Mapped, not loaded, so it may be larger than memory."""
    with path.open("rb") as file:
        if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
            raise ArgumentError(f"{path} is not a .npy file")
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)  # type: ignore[no-any-return]
    except Exception as error:  # a damaged header fails in NumPy's parser in many ways
        raise ArgumentError(f"{path} is damaged or does not hold plain numbers: {error}") from None
