"""The functions of `scipy.special` that are no ufuncs. They go by name, as SciPy may be absent."""

from typing import Any

import numpy as np

from kernelwise.frontends.numpy.loops.definitions.common import defines, unsupported


def _checked(a: Any) -> Any:
    a = np.asarray(a)
    if a.dtype.char not in "fd" or not a.ndim:
        unsupported("it gives SciPy a number, or an array of neither float32 nor float64")
    if a.size == 0:
        raise
    return a


@defines("scipy.special.logsumexp")
def _logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """One largest term is left out of the sum, so that a result near 0 keeps its precision."""
    a = _checked(a)
    largest = np.max(a, axis, keepdims=True)
    ties = np.sum(np.where(a == largest, a.dtype.type(1), 0), axis, keepdims=True) - 1
    rest = np.sum(np.where(a == largest, 0, np.exp(a - largest)), axis, keepdims=True)
    result = np.log1p(rest + ties) + largest
    return result if keepdims else np.squeeze(result, axis)[()]


@defines("scipy.special.softmax")
def _softmax(x: Any, axis: Any = None) -> Any:
    x = _checked(x)
    powers = np.exp(x - np.max(x, axis, keepdims=True))
    return powers / np.sum(powers, axis, keepdims=True)


@defines("scipy.special.log_softmax")
def _log_softmax(x: Any, axis: Any = None) -> Any:
    x = _checked(x)
    largest = np.max(x, axis, keepdims=True)
    shifted = x - np.where(np.isfinite(largest), largest, 0)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))
