"""Dot products within each 32-bit lane of a vector. Those of integers are exact on every target."""

import numpy as np

from kernelwise.codegen.language.values import Value
from kernelwise.codegen.targets import InstructionSet
from kernelwise.core.arrays.dtypes import float32, int8, int16, int32, uint8, uint16

_X86_INTRINSICS = {
    "words": {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"},
    "bytes": {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"},
}


def first_byte_dtype(isa: InstructionSet) -> np.dtype:
    """The dtype of `dot`'s first factor, if that holds bytes. The second is always int8."""
    return int8 if isa.dot_product and isa.architecture == "aarch64" else uint8


def has_pair_sums(isa: InstructionSet) -> bool:
    """Whether `pair_sums` is the fastest way to multiply bytes."""
    return isa.architecture == "x86_64" and not isa.dot_product


def _call(name: str, dtype: np.dtype, *args: Value) -> Value:
    """An intrinsic whose result has as many bytes as each argument."""
    like = args[0].view(dtype)
    text = like.k.call(like.type, f"llvm.{name}", [each.typed for each in args])
    return like.k.emit(dtype, like.lanes, text)


def _size(x: Value) -> int:
    return x.lanes * x.dtype.itemsize


def _is_register(x: Value) -> bool:
    return 16 <= _size(x) <= x.k.isa.native_bytes


def _by_halves(x: Value) -> list[Value]:
    """The even elements and the odd ones, each in lanes that are twice as wide."""
    bits = 8 * x.dtype.itemsize
    wide = x.view(np.dtype(f"{x.dtype.kind}{2 * x.dtype.itemsize}"))
    even = wide & (1 << bits) - 1 if x.dtype.kind == "u" else wide << bits >> bits
    return [even, wide >> bits]


def _word_products(a: Value, b: Value) -> Value:
    if a.k.isa.architecture == "x86_64" and _is_register(a):
        return _call(f"x86.{_X86_INTRINSICS['words'][_size(a)]}", int32, a, b)
    (a0, a1), (b0, b1) = _by_halves(a), _by_halves(b)
    return a0 * b0 + a1 * b1


def _byte_products(a: Value, b: Value) -> Value:
    halves = [(x.view(int16), y) for x, y in zip(_by_halves(a), _by_halves(b), strict=True)]
    if a.k.isa.architecture == "aarch64" and _is_register(a):
        # A product of two bytes fits 16 bits.
        even, odd = (_call("aarch64.neon.saddlp.v4i32.v8i16", int32, x * y) for x, y in halves)
    else:
        even, odd = (_word_products(x, y) for x, y in halves)
    return even + odd


def dot(total: Value, a: Value, b: Value) -> Value:
    """Add to each int32 lane the products of the elements of `a` and `b` that share its place.

    Both are int16, or `a` has the `first_byte_dtype` and `b` is int8. The total wraps on overflow.
    """
    isa = total.k.isa
    assert (a.dtype, b.dtype) in ((int16, int16), (first_byte_dtype(isa), int8))
    assert total.dtype == int32 and _size(total) == _size(a) == _size(b)
    if a.dtype == int16:
        return total + _word_products(a, b)
    if not (isa.dot_product and _is_register(a)):
        return total + _byte_products(a, b)
    if isa.architecture == "aarch64":
        return _call("aarch64.neon.sdot.v4i32.v16i8", int32, total, a, b)
    return _call(f"x86.avx512.vpdpbusd.{8 * _size(a)}", int32, total, a.view(int32), b.view(int32))


def pair_sums(a: Value, b: Value) -> Value:
    """The int16 sums of neighbouring products of uint8 and int8. It takes one instruction on x86.

    That instruction saturates, so the caller must have proved that every sum fits.
    """
    assert (a.dtype, b.dtype) == (uint8, int8)
    if a.k.isa.architecture == "x86_64" and _is_register(a):
        return _call(f"x86.{_X86_INTRINSICS['bytes'][_size(a)]}", int16, a, b)
    (a0, a1), (b0, b1) = _by_halves(a), _by_halves(b)
    return (a0 * b0.view(uint16) + a1 * b1.view(uint16)).view(int16)


def widened_sums(pairs: Value) -> Value:
    """The int32 sums of neighbouring int16 lanes."""
    return _word_products(pairs, pairs.k.constant(1, int16, pairs.lanes))


def add_bfloat16_pairs(a: Value, b: Value, total: Value) -> Value:
    """Add to each float32 lane the products of the two bfloat16 in that lane of `a` and of `b`."""
    k, mask = total.k, 0xFFFF0000
    total = k.fma((a.bits & mask).view(float32), (b.bits & mask).view(float32), total)
    return k.fma((a.bits << 16).view(float32), (b.bits << 16).view(float32), total)


def add_normal_bfloat16_pairs(a: Value, b: Value, total: Value) -> Value:
    """The same in one instruction, which takes every subnormal, given or computed, for zero."""
    if not (total.k.isa.bfloat16_dot and _is_register(total)):
        return add_bfloat16_pairs(a, b, total)
    name = f"x86.avx512bf16.dpbf16ps.{8 * _size(total)}"
    return _call(name, float32, total, a.view(int32), b.view(int32))
