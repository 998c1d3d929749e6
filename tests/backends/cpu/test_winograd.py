"""Winograd's convolution, against the definition and within the bound that the manual states."""

import float64_references as exact
import numpy as np
import pytest

import kernelwise as kw
from kernelwise.backends.cpu.winograd.transforms import transforms

from support import against_unreadable_page, ordinary

GROWTH = {2: 16, 4: 160}


def forced(side):
    return kw.config(
        kernel=kw.KernelKey("conv", "simd_winograd", params={"side": side}), auto_layout=False
    )


@pytest.mark.parametrize("side", GROWTH)
def test_the_stated_growth_follows_from_the_transforms(side):
    inputs, weights, outputs = map(abs, transforms(side))
    along_one_axis = outputs @ (weights * inputs.sum(1, keepdims=True))
    assert 0.95 * GROWTH[side] < along_one_axis.max() ** 2 <= GROWTH[side]


@pytest.mark.parametrize("side", GROWTH)
@pytest.mark.parametrize(
    ("shape", "outputs", "padding", "layout", "dtype"),
    [
        ((2, 40, 29, 33), 35, [(1, 1), (1, 1)], "NHWC", "f4"),
        ((1, 40, 3, 3), 35, [(0, 0), (0, 0)], "NHWC", "f4"),
        ((1, 40, 5, 6), 35, [(4, 0), (2, 3)], "NHWC", "f4"),
        ((1, 11, 14, 9), 8, [(1, 1), (0, 1)], "NCHW", "f8"),
    ],
)
def test_within_its_bound(four_cores, side, shape, outputs, padding, layout, dtype):
    x, weight = ordinary(shape, dtype), ordinary((outputs, shape[1], 3, 3), dtype, 1)
    given = against_unreadable_page(x.transpose(kw.Layout("NCHW").permutation_to(layout)))
    with forced(side):
        result = kw.jit(lambda x: kw.conv(x, weight, padding=padding, layout=layout))(given)
    result = result.transpose(kw.Layout(layout).permutation_to("NCHW"))
    error = abs(result - exact.conv(x, weight, [1, 1], padding, [1, 1], 1))
    sizes = abs(weight).sum((2, 3)) @ abs(x).max((0, 2, 3))
    eps = np.finfo(dtype).eps
    assert (error <= (shape[1] + 16) * GROWTH[side] * eps * sizes[:, None, None]).all()
    assert error.max() < 100 * eps * abs(result).max()  # what ordinary data meets


@pytest.mark.parametrize(("side", "typical"), [(2, 3e-7), (4, 7e-7)])
def test_the_stated_typical_error(side, typical):
    normal = np.random.default_rng(0).standard_normal
    x, weight = normal((1, 64, 24, 24), "f4"), normal((16, 64, 3, 3), "f4")
    with forced(side):
        result = kw.jit(lambda x: kw.conv(x, weight))(x)
    expected = exact.conv(x, weight, [1, 1], [(0, 0)] * 2, [1, 1], 1)
    assert np.std(result - expected) / np.std(expected) == pytest.approx(typical, rel=0.25)


def test_with_an_epilogue_and_the_same_bits_on_any_threads(four_cores):
    x, weight, bias = ordinary((1, 18, 18, 16)), ordinary((16, 16, 3, 3)), ordinary(16)

    def block(x):
        return kw.relu(kw.conv(x, weight, bias, padding=1, layout="NHWC") + x)

    results = []
    for threads in (1, 3):
        with forced(4), kw.config(threads=threads):
            results.append(kw.jit(block)(x))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], block(x), atol=2e-4)


def test_it_is_only_for_constant_weights_in_a_graph():
    x, weight = ordinary((1, 16, 8, 8)), ordinary((16, 16, 3, 3))
    for function in (kw.conv, kw.jit(lambda x, weight: kw.conv(x, weight))):
        with forced(2), pytest.raises(kw.NoKernelError, match="not a constant of a graph"):
            function(x, weight)
