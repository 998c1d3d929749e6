"""One program of a reduction serves every size, with the bits of that size's own program."""

import math

import numpy as np
import pytest
from onnx_graphs import model_of, node
from sampling import sweep
from size_streams import SizeHistory, general_programs, guarded, random_sizes

import kernelwise as kw
from kernelwise import _kwnative

from support import assert_same, assert_sums, ordinary

EXAMPLES = [(2, 2, 2), (5, 300, 70)]
# The long ones are split into parts.
LONG = [(2, 2, 70001), (3, 40009, 5), (4099, 3, 17), (2, 130, 2500), (70, 3, 1001)]
SIZES = [*random_sizes(20, 3), *((2, n, 19 - n) for n in range(2, 18)), (3, 3, 3), *LONG]


def terms(sizes, dtype="f4", n=0):
    """Their magnitudes differ so widely that even a float64 total depends on the order."""
    scales = 2.0 ** np.random.default_rng(n).integers(-40, 10, sizes)
    return guarded((ordinary(sizes, "f8", n) * scales).astype(dtype), n)


def assert_exact_bits(function, arguments, at_most=1):
    """Returns the general program's results."""
    with general_programs(at_most):
        results = [function(*each) for each in arguments]
    with pytest.MonkeyPatch.context() as patch, kw.config(kernel="simd*"):
        patch.setattr(SizeHistory, "varying", lambda *_: set())
        for each, result in zip(arguments, results, strict=True):
            assert_same(result, function(*each))
    _kwnative.invalidate()
    return results


@sweep(1 / 2, per=lambda axis, **_: str(axis))
@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2), None])
@pytest.mark.parametrize(("name", "dtype"), [("sum", "f4"), ("mean", "f8")])
def test_sums_have_the_bits_of_the_exact_program(example, axis, name, dtype):
    arrays = [terms(sizes, dtype, n) for n, sizes in enumerate([example, *SIZES])]
    results = assert_exact_bits(getattr(kw, name), [(x, axis) for x in arrays])
    for x, result in zip(arrays, results, strict=True):
        expected, magnitude = (getattr(np, name)(y, axis, np.longdouble) for y in (x, abs(x)))
        assert_sums(result, expected, magnitude, 66, dtype)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_rows_with_a_pitch_that_later_closes_up(axis):
    shapes = [(9, 21, 30), (40, 21, 50), (40, 50, 50), (300, 7, 19), (300, 19, 19)]
    arrays = [terms((rows, pitch))[:, :width] for rows, width, pitch in shapes]
    assert_exact_bits(kw.sum, [(x, axis) for x in arrays], at_most=2)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize(("name", "dtype"), [("max", "f4"), ("min", "u1"), ("sum", "i2")])
def test_exact_reductions(axis, name, dtype):
    with general_programs():
        for n, sizes in enumerate(SIZES):
            x = guarded(ordinary(sizes, dtype), n)
            expected = getattr(np, name)(x, axis)
            out = guarded(np.zeros_like(expected), n)
            assert_same(getattr(kw, name)(x, axis, out=out), expected)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_long_prologue_and_an_epilogue(axis):
    chain = ["Mul", "Tanh", "Sigmoid", "Log", "Erf", "Exp"]
    nodes = [node(op, [f"t{n}"] if n else ["x", "z"], [f"t{n + 1}"]) for n, op in enumerate(chain)]
    nodes += [
        node("ReduceMean", ["t6", "axes"], ["mean"], keepdims=0),
        node("Sqrt", ["mean"], ["y"]),
    ]
    fused = kw.load_onnx(model_of(nodes, {"x": [*"abc"], "z": ["c"]}, {"axes": [axis]}))
    arguments = [(guarded(ordinary(s), n), guarded(ordinary(s[2]), n)) for n, s in enumerate(SIZES)]
    for (x, y), result in zip(arguments, assert_exact_bits(fused, arguments), strict=True):
        logs = -np.log1p(np.exp(-np.tanh(x.astype("f8") * y)))
        expected = np.sqrt(np.exp(np.vectorize(math.erf)(logs)).mean(axis))
        assert_sums(result, expected, expected, 66, "f4")


@pytest.mark.parametrize("example", [2, 300])
def test_dot_products(example):
    with general_programs(kernel="simd_dots", varying={0: [0, 1], 1: [0]}):
        for n, (rows, depth) in enumerate([(example, example), *random_sizes(20, 2), (3, 70001)]):
            a, b = guarded(ordinary((rows, depth)), n), guarded(ordinary(depth, seed=1), n)
            assert_sums(kw.matmul(a, b), a.astype("f8") @ b, abs(a) @ abs(b), 66, "f4")
