"""Runs our kernels on PyTorch's own threads.

OpenMP's threads spin for milliseconds after each of PyTorch's ops. Those of a second pool would
share cores with them.
"""

import ctypes
from functools import cache

import torch


@cache
def openmp_entry() -> int:
    """The address of `GOMP_parallel`, or 0 if PyTorch uses no OpenMP runtime that has it."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)  # noqa: SLF001
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0
