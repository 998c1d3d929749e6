"""The edge cases of products, windows and views, with each candidate forced in turn."""

import numpy as np
import pytest

import kernelwise as kw

from support import THREADED, assert_same, every_kernel

pytestmark = pytest.mark.usefixtures("four_cores")
nan, inf = np.nan, np.inf


def check(expected, function, *args, **kwargs):
    for _, result in every_kernel(function, *args, **kwargs):
        assert_same(result, expected, signed_zeros=False)


@pytest.mark.parametrize("copies", [1, 50_000])
def test_products(copies):
    def batch(values):
        return np.tile(np.array(values, "f8"), (copies, 1, 1))

    buffer = np.full((copies, 1, 64), nan)
    row = buffer[..., 20:31]
    row[...] = 1
    check(batch([[11]]), kw.matmul, row, row.swapaxes(1, 2))
    check(batch([[nan, 0]] * 2), kw.matmul, batch([[0, 0]] * 2), np.array([[inf, 1], [1, 1]]))

    x, out = batch([[1, 2], [3, 4]]), batch([[nan] * 2] * 2)
    for _, result in every_kernel(kw.matmul, x, x, out=x):
        assert_same(result, batch([[7, 10], [15, 22]]))
        x[...] = [[1, 2], [3, 4]]
    for _, result in every_kernel(kw.matmul, np.ones((copies, 2, 0)), np.ones((0, 2)), out=out):
        assert not result.any()
        out[...] = nan


@pytest.mark.parametrize("copies", [1, 3000])
@pytest.mark.parametrize("layout", ["NCW", "NWC"])
def test_windows(layout, copies):
    def batch(values):
        x = np.tile(np.array(values, "f4"), (copies, 1, 1))
        return x.transpose(kw.Layout("NCW").permutation_to(layout)).copy()

    def channels(values):  # enough for the kernels whose vectors run across them
        return batch([values] * 16)

    weight, x = np.ones((16, 2, 1), "f4"), batch([[1], [2], [3], [4]])
    check(batch([[3]] * 8 + [[7]] * 8), kw.conv, x, weight, groups=2, layout=layout)
    options = {"stride": 2, "padding": 1, "ceil_mode": True, "layout": layout}
    check(channels([1, 3, 5]), kw.max_pool, channels([1, 2, 3, 4, 5]), 2, **options)
    x = channels([nan, 1, 1, nan, -inf, -inf])
    check(channels([nan, nan, -inf]), kw.max_pool, x, 2, layout=layout)
    for groups in (1, 16):
        weight, x = np.ones((16, 16 // groups, 3), "f4"), channels([1, inf, 1, 1])
        check(channels([inf, inf]), kw.conv, x, weight, groups=groups, layout=layout)


@pytest.mark.parametrize("copies", [1, THREADED // 6])
def test_a_reversed_view(copies):
    x = np.tile(np.arange(12.0).reshape(3, 2, 2), (copies, 1, 1, 1))[:, ::-1, :, 0]
    check(np.tile([[7.0, 9], [3, 5], [-1, 1]], (copies, 1, 1)), kw.subtract, x, 1)


@pytest.mark.parametrize("shape", [(3, 3), (1000, 300)])
def test_special_values_through_transposes_and_short_axes(shape):
    def spread(values, dtype):
        return np.resize(np.array(values, dtype), shape).T

    def check_transposed(expected, function, *args):
        out = np.empty(expected.shape, expected.dtype)
        for _, result in every_kernel(function, *args, out=out):
            assert_same(result, expected)
            out[...] = 77

    holed = spread([nan, 1, 1], "f4")
    check_transposed(holed, kw.maximum, holed, spread([1], "f4"))
    check_transposed(spread([0, inf, 2], "f4"), kw.power, spread([-0.0, -inf, 4], "f4"), 0.5)
    check_transposed(spread([1], "f8"), kw.divide, spread([49], "f8"), 49)
    check_transposed(
        spread([1.0009765625], "f2"), kw.astype, spread([1 + 2**-11 + 2**-30], "f8"), "f2"
    )
