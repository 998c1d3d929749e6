import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelwise as kw

from support import (
    FLOATS,
    INTEGERS,
    against_unreadable_page,
    assert_same,
    assert_sums,
    every_kernel,
    ordinary,
    views,
)

SIDES = st.sampled_from([1, 2, 3, 5, 8, 13, 16, 17, 31, 50, 67])
PACKED = kw.KernelKey("matmul", "simd_product", params={"packed": True, "vectors": 2})


def check(a, b, dtype=None):
    """Gives the variants that ran."""
    dtype, variants = np.dtype(dtype or a.dtype), set()
    for key, result in every_kernel(kw.matmul, a, b):
        if dtype.kind in "biu":
            assert_same(result, a @ b)
        else:
            wide_a, wide_b = a.astype("f8"), b.astype("f8")
            assert_sums(result, wide_a @ wide_b, abs(wide_a) @ abs(wide_b), a.shape[-1] + 1, dtype)
        variants.add(key.variant)
    return variants


@settings(max_examples=70)
@given(st.data(), SIDES, SIDES, SIDES, st.sampled_from([*FLOATS, "f4", "f4", "i4", "i1", "?"]))
def test_every_kernel_on_any_shapes_batches_and_strides(data, m, k, n, dtype):
    batches = data.draw(
        st.sampled_from([((), ()), ((), ()), ((3,), ()), ((2, 1), (3,)), ((4,), (4,))])
    )
    shapes = data.draw(
        st.sampled_from([((m, k), (k, n))] * 4 + [((k,), (k, n)), ((m, k), (k,)), ((k,), (k,))])
    )
    a, b = (
        data.draw(views(np.dtype(dtype), batch * (len(s) - 1) + s, ordinary))
        for batch, s in zip(batches, shapes, strict=True)
    )
    check(a, b)


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1100, 40, 70), (70, 900, 410), (7, 700, 2100), (1, 300, 2500), (3, 70_000, 2), (5000, 3, 3)],
)
@pytest.mark.parametrize("transposed", ["", "a", "b"])
def test_beyond_the_cache_blocks(four_cores, m, k, n, transposed):
    a, b = ordinary((m, k)), ordinary((k, n), seed=1)
    variants = check(
        *(
            np.asfortranarray(x) if name == transposed else x
            for name, x in zip("ab", (a, b), strict=True)
        )
    )
    assert "simd_product" in variants


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS], ids=str)
def test_every_dtype_with_a_long_sum(dtype):
    check(ordinary((19, 420), dtype), ordinary((420, 37), dtype, 1))


def test_mixed_and_foreign_dtypes():
    check(ordinary((9, 20), "u1"), ordinary((20, 18), "f4"), "f4")
    check(ordinary((9, 20), ">f4"), ordinary((20, 18), "f8"), "f8")
    z = ordinary((4, 4)) * 1j
    np.testing.assert_allclose(kw.matmul(z, z), z @ z, rtol=1e-5)
    assert kw.matmul(np.array([[2]], object), np.array([3], object)).tolist() == [6]


@pytest.mark.parametrize("shape", [(70,), (3, 70), (2, 40, 70)])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_linear(shape, dtype):
    x, weight, bias = ordinary(shape, dtype), ordinary((45, 70), dtype, 1), ordinary(45, dtype, 2)
    wide_x, wide_weight = x.astype("f8"), weight.astype("f8").T
    for _, result in every_kernel(kw.linear, x, weight, bias):
        assert_sums(
            result,
            wide_x @ wide_weight + bias,
            abs(wide_x) @ abs(wide_weight) + abs(bias),
            72,
            dtype,
        )


@pytest.mark.parametrize(
    "order",
    [
        lambda out: out.T.copy().T,
        lambda out: np.repeat(out, 2, 1)[::-1, ::2],
        lambda out: out.astype("f8"),
    ],
)
def test_any_out(order):
    a, b = (ordinary(shape, "i1").astype("f4") for shape in ((21, 9), (9, 35)))
    out = order(np.zeros((21, 35), "f4"))
    for _ in every_kernel(kw.matmul, a, b, out=out):
        np.testing.assert_array_equal(out, a @ b)
        out[...] = np.nan


@pytest.mark.parametrize("at_end", [True, False])
def test_nothing_beyond_an_array_is_touched(at_end):
    a, b = (against_unreadable_page(ordinary(shape), at_end) for shape in ((19, 35), (35, 19)))
    for pair in ((a, b), (b.T, a.T), (a, a.T), (a[-1], b), (a, a[-1])):
        check(*pair)


@pytest.mark.parametrize("kernel", [PACKED, "simd*", "blas", "reference"])
def test_edge_cases(kernel):
    with kw.config(kernel=kernel):
        buffer = np.full(64, np.nan)
        buffer[20:31] = 1
        assert kw.matmul(buffer[20:31], buffer[20:31]) == 11
        x = np.array([[1.0, 2], [3, 4]])
        assert kw.matmul(x, x, out=x).tolist() == [[7, 10], [15, 22]]
        assert not kw.matmul(np.ones((2, 0)), np.ones((0, 2)), out=np.full((2, 2), np.nan)).any()
        assert_same(
            kw.matmul(np.zeros((2, 2)), [[np.inf, 1], [1, 1]]), np.array([[np.nan, 0], [np.nan, 0]])
        )
        assert kw.matmul(np.ones((0, 3)), np.ones((3, 2))).shape == (0, 2)
