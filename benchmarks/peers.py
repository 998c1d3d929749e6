"""The other libraries, each held to the same threads and given its best honest form."""

import os
from collections.abc import Callable
from typing import Any

import cv2
import jax
import numexpr
import numpy as np
import torch
from harness import Call

THREADS = len(os.sched_getaffinity(0))

jax.config.update("jax_enable_x64", True)
torch.set_num_threads(THREADS)
torch.set_grad_enabled(False)
numexpr.set_num_threads(THREADS)
cv2.setNumThreads(THREADS)


def tensor(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def in_torch(function: Callable[..., Any], *arrays: Any) -> Call:
    tensors = [tensor(array) for array in arrays]
    return lambda: function(*tensors)


def in_jax(function: Callable[..., Any], *arrays: Any) -> Call:
    """Compiled, on arrays that are already on its device. Views belong inside `function`."""
    compiled, placed = jax.jit(function), [jax.numpy.array(array) for array in arrays]
    return lambda: compiled(*placed).block_until_ready()


def in_numexpr(formula: str, *arrays: np.ndarray) -> Call:
    """The formula's variables are a, b and c. Compiled ahead, so parsing is not timed."""
    kinds = [numexpr.necompiler.getType(array) for array in arrays]
    compiled = numexpr.NumExpr(formula, signature=list(zip("abc", kinds, strict=False)))
    return lambda: compiled(*arrays, ex_uses_vml=False)
