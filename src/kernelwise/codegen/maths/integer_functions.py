"""NumPy's functions of integers alone. A magnitude is unsigned, so the least integer has one."""

from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths.arithmetic import where
from kernelwise.core.arrays.dtypes import uint8


def bitwise_count(x: Value) -> Value:
    return x.k.intrinsic("ctpop", abs(x).bits).convert(uint8)


def gcd(a: Value, b: Value) -> Value:
    """Euclid's algorithm. A finished lane divides by 1, and so keeps its remainder of 0."""
    k = a.k
    found, rest = (k.variable(abs(x).bits) for x in k.match(a, b))
    for _ in k.loop_while(lambda: (rest.value != 0).any()):
        dividend, divisor = found.value, rest.value
        found.value = where(divisor == 0, dividend, divisor)
        rest.value = dividend % k.max(divisor, 1)
    return found.value.view(a.dtype)


def lcm(a: Value, b: Value) -> Value:
    """It wraps on overflow, as NumPy's does."""
    return (abs(a).bits // a.k.max(gcd(a, b).bits, 1) * abs(b).bits).view(a.dtype)
