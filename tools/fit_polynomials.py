"""Print the coefficient tables of `kernelwise/codegen/maths/polynomials.py`. Needs mpmath.

Those in `FITS` are Chebyshev approximations, which are within a small factor of the best
polynomials of their degree. The degrees are the lowest at which the tested error bounds hold.
"""

import mpmath as mp
import numpy as np

mp.mp.dps = 60
HALF_LN2 = mp.log(2) / 2
MAX_S_SQUARED = ((mp.sqrt(2) - 1) / (mp.sqrt(2) + 1)) ** 2
MAX_ANGLE = 0.83  # pi / 4, and what a rounded 2 / pi adds to it in float32


def atanh_tail(z, skipped):
    """(2 atanh(s) less its first `skipped` terms) / s**(2 skipped + 1), where z = s**2."""
    return mp.fsum(2 * z**n / (2 * (n + skipped) + 1) for n in range(60))


def exp_tail(r):
    return mp.fsum(r**n / mp.factorial(n + 2) for n in range(60))


def exp2_tail(r):
    return mp.log(2) * (1 + r * mp.log(2) * exp_tail(r * mp.log(2)))


def erf_tail(z):
    return mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1


def scaled_erfc(u):
    t = u + mp.mpf(0.5)
    z = 2 / t - 2
    return mp.erfc(z) * mp.exp(z * z) / t


def odd_tail(function):
    """(function(x) - x) / x**3, as a function of z = x**2."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def cos_tail(z):
    return (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2


def erfcx_numerator(u):
    z = 6 / (1 - u) - 3 if u < 1 else mp.mpf(10) ** 20
    return (z + 0.5) * mp.erfc(z) * mp.exp(z * z)


def central_log_gamma(t):
    return mp.loggamma(2 + t) / (t * (1 + t)) if t else 1 - mp.euler


def stirling_tail(z):
    x = 1 / mp.sqrt(z)
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


# name: (function, {type: (interval, terms)})
FITS = {
    "EXP": (exp_tail, {"f4": ([-HALF_LN2, HALF_LN2], 5), "f8": ([-HALF_LN2, HALF_LN2], 11)}),
    "LOG": (
        lambda z: atanh_tail(z, 1),
        {"f4": ([0, MAX_S_SQUARED], 3), "f8": ([0, MAX_S_SQUARED], 7)},
    ),
    "ERF": (erf_tail, {"f4": ([0, 1], 7), "f8": ([0, 1], 13)}),
    "SCALED_ERFC": (scaled_erfc, {"f4": ([-0.345, 0.5], 10), "f8": ([-0.435, 0.5], 24)}),
    "EXP2": (exp2_tail, {"f4": ([-0.5, 0.5], 6), "f8": ([-0.5, 0.5], 12)}),
    "LOG2_FOR_FLOAT32": (lambda z: atanh_tail(z, 0) / mp.log(2), {"f8": ([0, MAX_S_SQUARED], 5)}),
    "EXP2_FOR_FLOAT32": (exp2_tail, {"f8": ([-0.5, 0.5], 7)}),
    "LOG_BEYOND_CUBIC": (lambda z: atanh_tail(z, 2), {"f8": ([0, MAX_S_SQUARED], 8)}),
    "SIN": (odd_tail(mp.sin), {"f4": ([0, MAX_ANGLE**2], 3), "f8": ([0, 0.617], 6)}),
    "COS": (cos_tail, {"f4": ([0, MAX_ANGLE**2], 3), "f8": ([0, 0.617], 6)}),
    "TAN": (odd_tail(mp.tan), {"f4": ([0, MAX_ANGLE**2], 8), "f8": ([0, 0.617], 15)}),
    "ARCSIN": (odd_tail(mp.asin), {"f4": ([0, 0.25], 5), "f8": ([0, 0.25], 13)}),
    "ARCTAN": (odd_tail(mp.atan), {"f4": ([0, 1], 9), "f8": ([0, 1], 21)}),
    "CUBE_ROOT": (mp.cbrt, {"f4": ([0.707, 1.415], 3), "f8": ([0.707, 1.415], 4)}),
    "ERFCX": (erfcx_numerator, {"f4": ([-1, 1], 12), "f8": ([-1, 1], 25)}),
    "LOG_GAMMA": (central_log_gamma, {"f4": ([-0.75, 0.25], 9), "f8": ([-0.75, 0.25], 19)}),
    "STIRLING": (stirling_tail, {"f4": ([0, 1 / 64], 2), "f8": ([0, 1 / 64], 5)}),
}


def normal_tail(terms=10, end=6.75):
    """By Lawson's iteration, weighted for the error that GELU allows, which grows with s."""
    s = np.linspace(0, end, 4001)[1:]
    tail = np.array([float(mp.ncdf(-each)) for each in s])
    wanted, scale = (np.log2(tail) + 1) / s, s / np.maximum(2**-23, 2**-37 / (s * tail))
    weights = np.ones_like(s)
    for _ in range(300):
        fit = np.polynomial.polynomial.polyfit(s, wanted, terms - 1, w=scale * weights**0.5)
        weights *= abs(np.polynomial.polynomial.polyval(s, fit) - wanted) * scale
        weights /= weights.sum()
    return fit


if __name__ == "__main__":
    for name, (function, fits) in FITS.items():
        print(f"{name} = {{")
        for code, (interval, terms) in fits.items():
            dtype = np.dtype(code)
            highest_first = mp.chebyfit(function, interval, terms)
            text = ", ".join(str(dtype.type(float(c))) for c in reversed(highest_first))
            print(f"    {dtype.name}: ({text}),")
        print("}")
    print(f"NORMAL_TAIL = ({', '.join(str(np.float32(c)) for c in normal_tail())})")
    with mp.workprec(1300):
        print(f"TWO_OVER_PI = {int(2 / mp.pi * 2**1200):#x}")
        print(f"HALF_PI = {int(mp.pi / 2 * 2**200):#x}")
