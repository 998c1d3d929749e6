"""One program of each normalisation serves every size."""

import float64_references as exact
import numpy as np
import pytest
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw
from kernelwise.functions.network import log_softmax, rms_norm

from support import assert_same, assert_sums, ordinary

EXAMPLES = [(2, 2, 2), (5, 300, 70)]
SIZES = [*random_sizes(20, 3), *((2, n, 19 - n) for n in range(2, 18)), (2, 4099, 3), (2, 2, 70001)]


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize(
    ("axis", "dtype"), [(2, "f4"), (1, "f4"), ((0, 2), "f4"), (2, "f2"), (1, "f8")]
)
def test_softmax(example, axis, dtype):
    with general_programs():
        for n, sizes in enumerate([example, *SIZES]):
            x, out = (guarded(ordinary(sizes, dtype) - 50, n) for _ in "xo")
            powers = np.exp(x.astype(np.longdouble))
            expected = (powers / powers.sum(axis, keepdims=True)).astype("f8")
            assert_sums(kw.softmax(x, axis, out=out), expected, expected, 72, dtype)


def test_softmax_of_a_masked_short_line():
    with general_programs():
        kw.softmax(ordinary((40, 40)))
        x = np.float32([[0, -np.inf], [np.nan, 1], [-np.inf, -np.inf], [-200, -200]])
        assert_same(kw.softmax(x), np.float32([[1, 0], [np.nan] * 2, [np.nan] * 2, [0.5] * 2]))


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize(("axis", "step"), [(2, 1), (1, 1), (2, -1)])
def test_layer_norm(example, axis, step):
    with general_programs():
        for n, sizes in enumerate([example, *SIZES]):
            x, out = guarded(ordinary(sizes), n)[..., ::step], guarded(np.empty(sizes, "f4"), n)
            weight, bias = (guarded(ordinary(sizes[axis], seed=seed), n) for seed in (1, 2))
            scale, shift = (p.reshape(-1, *[1] * (2 - axis)) for p in (weight, bias))
            normal = exact.layer_norm(x, axis)
            result = kw.layer_norm(x, weight, bias, axis=axis, out=out)
            assert_sums(result, normal * scale + shift, (abs(normal) + 1) * abs(scale), 72, "f4")


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize(("layout", "axis"), [("NCW", 1), ("NWC", 2)])
def test_batch_norm(example, layout, axis):
    with general_programs():
        for n, sizes in enumerate([example, *SIZES]):
            x = guarded(ordinary(sizes), n)
            mean, var = (guarded(abs(ordinary(sizes[axis], seed=seed)), n) for seed in (1, 2))
            normal = (np.moveaxis(x.astype("f8"), axis, 2) - mean) / np.sqrt(var + np.float64(0.01))
            result = kw.batch_norm(x, mean, var, layout=layout, eps=0.01)
            assert_sums(np.moveaxis(result, axis, 2), normal, abs(normal), 4, "f4")


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize(("axis", "dtype"), [(2, "f4"), (1, "f4"), (2, "f2"), (1, "f8")])
def test_rms_norm_and_log_softmax(example, axis, dtype):
    with general_programs(2):
        for n, sizes in enumerate([example, *SIZES]):
            x, weight = (guarded(ordinary(shape, dtype), n) for shape in (sizes, sizes[axis]))
            expected = exact.rms_norm(x, axis) * weight.reshape(-1, *[1] * (2 - axis))
            assert_sums(rms_norm(x, weight, axis=axis), expected, abs(expected), 72, dtype)
            expected = exact.log_softmax(x, axis)
            assert_sums(log_softmax(x, axis), expected, abs(expected), 72, dtype)
