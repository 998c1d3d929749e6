"""Complex arithmetic and functions, for complex64 and complex128.

A complex value of n lanes is one `Value` of 2n float lanes: the n real parts, and then the n
imaginary parts. For finite arguments, each result is within a few eps of its own magnitude.
"""

import math
from collections.abc import Callable

import numpy as np

from kernelwise.codegen.language.values import Number, Value
from kernelwise.codegen.maths import arithmetic, magnitudes, transcendental, trigonometric
from kernelwise.codegen.maths.arithmetic import copysign, isfinite, isinf, repeated_product

INF, NAN = math.inf, math.nan
_MOST_FACTORS = 99  # NumPy multiplies for whole exponents up to this


class _Joined(Value):
    """A value that remembers its parts, so that a chain of ops needs no shuffles."""

    __slots__ = ("parts",)

    def __init__(self, re: Value, im: Value) -> None:
        super().__init__(re.k, re.dtype, 2 * re.lanes, re.k.join([re, im]).text)
        self.parts = re, im


def part_dtype(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype


def parts(z: Value) -> tuple[Value, Value]:
    if isinstance(z, _Joined):
        return z.parts
    re, im = z.split(z.lanes // 2)
    return re, im


def from_parts(re: Value, im: Number) -> Value:
    """A part with one lane is broadcast to the lanes of the other."""
    return _Joined(*re.k.match(re, im))


def spread(z: Value, lanes: int) -> Value:
    """Broadcast one complex number to `lanes` of them."""
    re, im = parts(z)
    return from_parts(re.spread(lanes), im)


def _each_part(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *zs: from_parts(*map(function, *map(parts, zs)))


def _either_part(test: Callable[..., Value]) -> Callable[..., Value]:
    def either(*zs: Value) -> Value:
        in_real, in_imaginary = map(test, *map(parts, zs))
        return in_real | in_imaginary

    return either


is_nonzero = _either_part(lambda x: x != 0)
_not_equal = _either_part(lambda x, y: x != y)
_is_not_finite = _either_part(lambda x: ~isfinite(x))


def where(condition: Value, z: Value, w: Value) -> Value:
    return _each_part(lambda x, y: arithmetic.where(condition, x, y))(z, w)


def conjugate(z: Value) -> Value:
    re, im = parts(z)
    return from_parts(re, -im)


def multiply(z: Value, w: Value) -> Value:
    """It fuses the same products as NumPy's vector loop does."""
    (a, b), (c, d) = parts(z), parts(w)
    return from_parts(z.k.fma(a, c, -(b * d)), z.k.fma(a, d, b * c))


def _smith_terms(z: Value) -> tuple[Value, Value, Value]:
    """Where the real part is the larger, the smaller part over the larger, and |z|**2 over it."""
    k, (re, im) = z.k, parts(z)
    wide = abs(re) >= abs(im)
    larger, smaller = k.where(wide, re, im), k.where(wide, im, re)
    ratio = smaller / larger
    return wide, ratio, larger + smaller * ratio


def divide(z: Value, w: Value) -> Value:
    """Smith's method, with NumPy's roundings. It never squares a part, which could overflow."""
    k, (a, b) = z.k, parts(z)
    wide, ratio, divisor = _smith_terms(w)
    re, im = (
        k.where(wide, a + b * ratio, a * ratio + b),
        k.where(wide, b - a * ratio, b * ratio - a),
    )
    scale, nonzero = 1 / divisor, is_nonzero(w)
    return where(nonzero, from_parts(re * scale, im * scale), from_parts(a * INF, b * INF))


def reciprocal(z: Value) -> Value:
    wide, ratio, divisor = _smith_terms(z)
    return from_parts(z.k.where(wide, 1, ratio) / divisor, -z.k.where(wide, ratio, 1) / divisor)


def _scaled_product(size: Value, factor: Value, rest_of_size: Value) -> Value:
    """A zero wins over an infinity or a NaN. The size is split, since it may overflow alone."""
    zero = copysign(0, size) * copysign(0, factor)
    return size.k.where((size == 0) | (factor == 0), zero, size * factor * rest_of_size)


def exp(z: Value) -> Value:
    k, (x, y) = z.k, parts(z)
    far = x > 64
    size = transcendental.exp(k.where(far, x * 0.5, x))
    rest_of_size = k.where(far, size, 1)
    sine, cosine = trigonometric.sin_and_cos(y)
    re, im = size * cosine * rest_of_size, k.where(y == 0, y, size * sine * rest_of_size)
    # An infinite x decides the magnitude even if the angle is undefined.
    no_angle = isinf(x) & ~isfinite(y)
    return where(no_angle, from_parts(size, size * copysign(0, y)), from_parts(re, im))


def _hyperbolic(z: Value, is_sinh: bool) -> Value:
    k, (x, y) = z.k, parts(z)
    far = abs(x) > 64
    growth = transcendental.expm1(k.where(far, abs(x) * 0.5, abs(x)))
    e = growth + 1
    sinh = copysign(k.where(far, e, growth + growth / e) * 0.5, x)
    cosh = k.where(far, e, e + 1 / e) * 0.5
    first, second = (sinh, cosh) if is_sinh else (cosh, sinh)
    (sine, cosine), rest_of_size = trigonometric.sin_and_cos(y), k.where(far, e, 1)
    re = k.where(isinf(x) & ~isfinite(y), INF, _scaled_product(first, cosine, rest_of_size))
    return from_parts(re, _scaled_product(second, sine, rest_of_size))


def sinh(z: Value) -> Value:
    return _hyperbolic(z, is_sinh=True)


def cosh(z: Value) -> Value:
    return _hyperbolic(z, is_sinh=False)


def _times_i(z: Value) -> Value:
    re, im = parts(z)
    return from_parts(-im, re)


def sin(z: Value) -> Value:
    re, im = parts(sinh(_times_i(z)))
    return from_parts(im, -re)


def cos(z: Value) -> Value:
    return cosh(_times_i(z))


def log(z: Value) -> Value:
    k, (x, y) = z.k, parts(z)
    scaling = magnitudes.Scaling.of(x, y)
    a, b = abs(scaling.apply(x)), abs(scaling.apply(y))
    total = magnitudes.sum_of_squares(a, b)
    # Near the unit circle the logarithm is small, and needs what rounding the total has lost.
    larger, smaller = k.max(a, b), k.min(a, b)
    lost = k.fma(larger - 1, larger + 1, smaller * smaller) - (total - 1)
    twice = transcendental.log(total) + k.where((total > 0.5) & (total < 2), lost / total, 0)
    shift = scaling.bits * math.log(2)
    re = k.fma(twice, 0.5, scaling.pick(x.dtype, shift, -shift, 0))
    return from_parts(k.where(isinf(x) | isinf(y), INF, re), trigonometric.arctan2(y, x))


def sqrt(z: Value) -> Value:
    """The root's larger part comes from a sum that cannot cancel, and the other part from it."""
    k, (x, y) = z.k, parts(z)
    scaling = magnitudes.Scaling.of(x, y)
    a, b = scaling.apply(x), scaling.apply(y)
    mean = (abs(a) + arithmetic.sqrt(magnitudes.sum_of_squares(a, b))) * 0.5
    larger = k.where(isinf(x) | isinf(y), INF, scaling.undo(arithmetic.sqrt(mean), degree=0.5))
    smaller = k.where(isinf(y) | (larger == 0), larger, abs(y) / (larger + larger))
    return from_parts(k.where(x < 0, smaller, larger), copysign(k.where(x < 0, larger, smaller), y))


def power(z: Value, w: Value) -> Value:
    """Unless the exponent is a constant with a shortcut, the error grows with |w log(z)|."""
    re, im = parts(w)
    zero = z.k.constant(0, z.dtype, z.lanes // 2)
    one = from_parts(zero + 1, 0)
    if re.known is not None and im.known == 0:
        exponent = float(re.known)
        if exponent == 0.5:
            return sqrt(z)
        if exponent.is_integer() and abs(exponent) <= _MOST_FACTORS:
            product = repeated_product(z, abs(int(exponent)), multiply) if exponent else one
            return reciprocal(product) if exponent < 0 else product
    of_zero = z.k.where(re > 0, zero, NAN)
    general = where(is_nonzero(z), exp(multiply(w, log(z))), from_parts(of_zero, of_zero))
    return where(is_nonzero(w), general, one)


FORMULAS: dict[str, Callable[..., Value]] = {
    "add": _each_part(lambda x, y: x + y),
    "subtract": _each_part(lambda x, y: x - y),
    "multiply": multiply,
    "divide": divide,
    "negative": _each_part(lambda x: -x),
    "positive": lambda z: z,
    "conjugate": conjugate,
    "square": lambda z: multiply(z, z),
    "reciprocal": reciprocal,
    "rint": _each_part(arithmetic.rint),
    "real": lambda z: parts(z)[0],
    "imag": lambda z: parts(z)[1],
    "abs": lambda z: magnitudes.hypot(*parts(z)),
    "equal": lambda z, w: ~_not_equal(z, w),
    "not_equal": _not_equal,
    "isnan": _either_part(arithmetic.isnan),
    "isinf": _either_part(isinf),
    "isfinite": lambda z: ~_is_not_finite(z),
    "where": where,
    "exp": exp,
    "log": log,
    "sqrt": sqrt,
    "sin": sin,
    "cos": cos,
    "sinh": sinh,
    "cosh": cosh,
    "power": power,
}
"""The code of each row of the elementwise table that has any for complex arguments."""
