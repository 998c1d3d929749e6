"""Resize picks the element that exact arithmetic picks."""

from fractions import Fraction
from itertools import product
from math import ceil, floor

import numpy as np
import pytest
from onnx_graphs import one_node

import kernelwise as kw

HALF = Fraction(1, 2)
SOURCES = {
    "half_pixel": lambda at, n, out: (at + HALF) * n / out - HALF,
    "half_pixel_symmetric": lambda at, n, out: (at + HALF) * n / out - HALF,
    "pytorch_half_pixel": lambda at, n, out: (at + HALF) * n / out - HALF if out > 1 else 0,
    "asymmetric": lambda at, n, out: Fraction(at * n, out),
    "align_corners": lambda at, n, out: Fraction(at * (n - 1), max(1, out - 1)),
}
ROUNDINGS = {
    "round_prefer_floor": lambda at: ceil(at - HALF),
    "round_prefer_ceil": lambda at: floor(at + HALF),
    "floor": floor,
    "ceil": ceil,
}


def resized(n, *inputs, dtype="f4", **attributes):
    x = np.arange(n, dtype=dtype)
    with kw.config(kernel="simd*"):
        return kw.load_onnx(one_node("Resize", x, *inputs, opset=19, **attributes))(x).tolist()


def test_a_position_that_is_exactly_halfway():
    assert resized(14, None, None, [19])[9] == 6
    assert resized(20, None, None, [6], nearest_mode="round_prefer_ceil") == [1, 5, 8, 11, 15, 18]


@pytest.mark.parametrize(("transformation", "rounding"), list(product(SOURCES, ROUNDINGS)))
def test_nearest_agrees_with_fractions(transformation, rounding):
    attributes = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    drawn = np.random.default_rng(0).integers(1, 100, (12, 2)).tolist()
    for n, out in [(14, 19), (56, 38), (20, 6), (5, 1), (1, 5), *drawn]:
        picks = (ROUNDINGS[rounding](SOURCES[transformation](at, n, out)) for at in range(out))
        expected = [min(max(pick, 0), n - 1) for pick in picks]
        assert resized(n, None, None, [out], **attributes) == expected


def test_positions_beyond_the_precision_of_float32():
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    n, out = 100_003, 99_991
    assert resized(n, None, None, [out], **attributes) == [at * n // out for at in range(out)]
    linear = resized(n, None, None, [out], dtype="f8", mode="linear", **attributes)
    np.testing.assert_allclose(linear, np.arange(out) * n / out, rtol=1e-14)


@pytest.mark.parametrize("scale", ["3/5", "3/10", "17/10", "1/3", "3/7"])
def test_a_scale_is_the_simple_fraction_that_its_float32_stands_for(scale):
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    picked = resized(210, None, np.float32([float(Fraction(scale))]), **attributes)
    assert picked == [floor(at / Fraction(scale)) for at in range(int(210 * Fraction(scale)))]


def test_a_crop_that_ends_at_the_last_element_includes_it():
    attributes = {
        "coordinate_transformation_mode": "tf_crop_and_resize",
        "extrapolation_value": -1.0,
    }
    for n, start in product(range(2, 30), (0.1, 0.3, 1e-30)):
        assert resized(n, np.float32([start, 1]), None, [7], **attributes)[-1] == n - 1
