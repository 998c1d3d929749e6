"""Runs a function both in NumPy and as a graph, for the tests of patterns.

The helpers tell tracers from arrays, which `kw.jit` would hide from them. So it is traced directly.
"""

import numpy as np

import kernelwise as kw
from kernelwise.frontends.numpy.traced_function import TracedFunction


def _reduction(name):
    def reduce(x, axis, keepdims=False):
        library = np if isinstance(x, np.ndarray) else kw
        return getattr(library, name)(x, axis=axis, keepdims=keepdims)

    return reduce


average, largest, total = map(_reduction, ("mean", "max", "sum"))


def softmax(x, axis=-1):
    if not isinstance(x, np.ndarray):
        return kw.softmax(x, axis=axis)
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def swap(x):
    return x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


def _listed(results):
    return results if isinstance(results, tuple | list) else [results]


def assert_close(results, expected):
    for result, wanted in zip(_listed(results), _listed(expected), strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        bound = 64 * np.finfo(wanted.dtype).eps * np.nan_to_num(abs(wanted)).max(initial=0)
        np.testing.assert_allclose(result, wanted, rtol=0, atol=bound)


def ops(function, *args):
    """The first op of each step."""
    return [step.op for step in kw.explain(function, *args).steps]


def check(function, *args):
    """Compares the results and their memory orders with NumPy's, and gives the steps' ops."""
    fast = TracedFunction(function)
    with np.errstate(all="ignore"):
        expected = function(*args)
    with kw.config(kernel="simd*"):
        assert_close(results := fast(*args), expected)
    for result, wanted in zip(_listed(results), _listed(expected), strict=True):
        assert result.flags.c_contiguous == wanted.flags.c_contiguous
    return ops(fast, *args)
