"""Measures the error of vector maths in ulps, and draws the arguments to measure it on."""

import math

import ml_dtypes
import mpmath
import numpy as np

mpmath.mp.prec = 100


def assert_within(result, exact, ulps, floor=0, exact_low=0.0):
    limits = ml_dtypes.finfo(result.dtype)
    with np.errstate(all="ignore"):
        rounded, actual = exact.astype(result.dtype).astype("f8"), result.astype("f8")
        ulp = np.maximum(
            np.ldexp(float(limits.eps), np.frexp(exact)[1] - 1) * (exact != 0),
            float(limits.smallest_subnormal),
        )
        error = np.abs(actual - exact - exact_low)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    excess = np.where(error <= floor * float(limits.eps), 0, error / ulp)[finite]
    assert excess.max() <= ulps, (excess.max(), exact[finite][excess.argmax()])


def in_mpmath(function, *arrays):
    """The exact values, each as a float64 and its rounding error."""
    values = [
        function(*map(mpmath.mpf, point))
        for point in zip(*(a.tolist() for a in arrays), strict=True)
    ]
    high = np.array([float(value) for value in values])
    return high, np.array(
        [
            float(v - h) if math.isfinite(h) else 0
            for v, h in zip(values, high.tolist(), strict=True)
        ]
    )


def over_the_whole_range(dtype, count):
    """Any bits, the ranges in which formulas change, and the neighbours of 1 and of overflow."""
    draw, limits = np.random.default_rng(0), np.finfo(dtype)
    steps = draw.uniform(-1, 1, count) * 2.0 ** -draw.uniform(0, limits.nmant, count)
    bits = draw.integers(0, 256, 3 * count * limits.dtype.itemsize, np.uint8).view(dtype)
    scales = [draw.uniform(-scale, scale, count) for scale in (0.6, 2, 40, 2**21, 2**41)]
    ends = [1 + steps, steps - 1, math.log(limits.max) + steps, -math.log(limits.max) + steps]
    return np.concatenate([bits[np.isfinite(bits)], *scales, *ends], dtype=dtype)
