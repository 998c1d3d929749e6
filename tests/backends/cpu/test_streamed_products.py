"""The kernel for any number of rows times a large constant weight."""

import numpy as np
import pytest
from sampling import sweep
from size_streams import general_programs, guarded

import kernelwise as kw

from support import assert_same, assert_sums, ordinary

# Every height of tile, uneven tiles, and more rows than a block has.
ROWS = [9, *range(2, 15), 47, 264, 265, 601]


@sweep(0.25)
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("depth", "columns"), [(64, 1024), (1153, 65), (385, 191), (768, 144)])
@pytest.mark.usefixtures("four_cores")
def test_one_program_serves_any_number_of_rows(depth, columns, dtype, threads):
    weight, bias = ordinary((columns, depth), dtype, 1), ordinary(columns, dtype, 2)
    layer = kw.jit(lambda x, residual: kw.linear(x, weight, bias) + residual)
    varying = {0: (0,), 1: (0,)}
    # One row has a program of its own.
    with kw.config(threads=threads), general_programs(2, "simd_streamed", varying):
        for n, rows in enumerate([*ROWS, 1]):
            x, residual = (guarded(ordinary((rows, w), dtype, n), n) for w in (depth, columns))
            terms = [each.astype("f8") for each in (x, weight.T)]
            exact, scale = terms[0] @ terms[1], abs(terms[0]) @ abs(terms[1])
            exact, scale = exact + bias + residual, scale + abs(bias) + abs(residual)
            assert_sums(layer(x, residual), exact, scale, depth, x.dtype)


def test_a_batch_of_strided_rows_into_a_strided_result():
    """Small integers, so that every sum is exact."""
    draw = np.random.default_rng(0)
    x, weight = (draw.integers(-4, 5, shape).astype("f4") for shape in [(3, 20, 400), (390, 170)])
    x, out = x[:, 1:14:2, 5:395], np.full((3, 7, 340), np.nan, "f4")
    with kw.config(kernel="simd_streamed"):
        kw.jit(lambda x: np.maximum(x @ weight, 0))(x, out=out[..., ::2])
    assert_same(out[..., ::2], np.maximum(x @ weight, 0))
    assert np.isnan(out[..., 1::2]).all()
