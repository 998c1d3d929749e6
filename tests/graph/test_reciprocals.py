"""In a model, a division by a constant becomes a multiplication only where that is harmless."""

import numpy as np
import pytest
from onnx_graphs import model_of, node

import kernelwise as kw

X = np.arange(41 * 16, dtype="f4").reshape(-1, 16) * 41
ONE, DIVISOR = np.eye(16, dtype="f4"), np.float32(41)


def divided(divisor, *after, product=True):
    nodes = [
        node("MatMul", ["x", "one"], ["sums"]),
        node("Div", ["sums" if product else "x", "divisor"], ["step0"]),
        *(node(op, [f"step{n}"], [f"step{n + 1}"]) for n, op in enumerate(after)),
    ]
    weights = {"one": ONE, "divisor": divisor}
    with kw.config(kernel="simd*"):
        return kw.load_onnx(model_of(nodes, {"x": X}, weights, (f"step{len(after)}",)))(X)


@pytest.mark.parametrize("divisor", [DIVISOR, np.full(16, DIVISOR), np.full((1, 1, 1), DIVISOR)])
def test_a_product_is_multiplied_by_the_reciprocal(divisor):
    assert not np.array_equal(X * (1 / DIVISOR), X / DIVISOR)
    expected = X * (1 / divisor)
    np.testing.assert_array_equal(divided(divisor, "Relu"), expected, strict=True)


def test_a_quotient_that_is_rounded_later_stays_exact():
    np.testing.assert_array_equal(divided(DIVISOR, "Relu", "Transpose", "Floor"), (X / 41).T)


def test_an_exact_dividend_keeps_numpys_bits():
    np.testing.assert_array_equal(divided(DIVISOR, product=False), X / DIVISOR)


@pytest.mark.parametrize("divisor", np.float32([3e38, 1e-38, np.inf]))
def test_a_divisor_without_a_normal_reciprocal_still_divides(divisor):
    with np.errstate(all="ignore"), kw.config(flush_subnormals=False):
        np.testing.assert_array_equal(divided(divisor), X / divisor)


def test_jit_keeps_the_division(simd):
    np.testing.assert_array_equal(kw.jit(lambda x: (x @ ONE) / DIVISOR)(X), X / DIVISOR)
