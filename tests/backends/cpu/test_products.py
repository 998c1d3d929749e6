import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sampling import examples

import kernelwise as kw
from kernelwise.backends.cpu import kernels
from kernelwise.backends.cpu.gemm import blocking
from kernelwise.backends.cpu.gemm.microkernel import multiply_tile
from kernelwise.backends.cpu.gemm.tiles import RegisterTile
from kernelwise.codegen.language.builder import generate
from kernelwise.codegen.targets import NEON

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
    """Checks every kernel, and returns the variants that ran."""
    dtype, variants = np.dtype(dtype or a.dtype), set()
    for key, result in every_kernel(kw.matmul, a, b):
        if dtype.kind in "biu":
            assert_same(result, a @ b)
        else:
            wide_a, wide_b = a.astype("f8"), b.astype("f8")
            assert_sums(result, wide_a @ wide_b, abs(wide_a) @ abs(wide_b), a.shape[-1] + 1, dtype)
        variants.add(key.variant)
    return variants


@examples(70)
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


def whole(shape, dtype="f4", seed=0):
    """Odd integers sum exactly, so a missing term cannot hide within a long sum's error bound."""
    return np.random.default_rng(seed).choice([-3, -1, 1, 3], shape).astype(dtype)


@pytest.mark.parametrize("n", [67, 100, 200])
def test_a_narrower_last_panel_after_whole_blocks_and_slices(four_cores, n):
    a, b = whole((16, 500)), against_unreadable_page(whole((500, n), seed=1), True)
    for _, result in every_kernel(kw.matmul, a, b):
        assert_same(result, (a.astype("i8") @ b.astype("i8")).astype("f4"))


@pytest.mark.parametrize(
    ("tile", "message"),
    [((8, 4, 4), "the registers"), ((4, 2, 8), "one register"), ((4, 2, 4, True), "two halves")],
)
def test_the_microkernel_refuses_a_tile_that_it_cannot_hold(tile, message):
    with pytest.raises(AssertionError, match=message):
        generate(multiply_tile, NEON, RegisterTile(*tile), np.dtype("f4"), [])


@pytest.fixture
def split_k(monkeypatch):
    """Fails a test that never uses split-K."""
    found, cut = [], blocking.split_depth
    monkeypatch.setattr(blocking, "split_depth", lambda *a: found.append(cut(*a)) or found[-1])
    yield
    assert any(found)


@pytest.mark.parametrize(
    ("batch", "m", "k", "n"),
    [((), 3, 4096, 3), ((), 1, 4099, 40), ((), 17, 9001, 70), ((3,), 7, 33_023, 9)],
)
@pytest.mark.parametrize("transposed", ["", "a", "b"])
def test_a_long_sum_in_parts(four_cores, split_k, batch, m, k, n, transposed):
    a, b = (
        against_unreadable_page(whole((*batch, *shape[::-1]), seed=seed), True).mT
        if name == transposed
        else against_unreadable_page(whole((*batch, *shape), seed=seed), True)
        for seed, (name, shape) in enumerate({"a": (m, k), "b": (k, n)}.items())
    )
    for _, result in every_kernel(kw.matmul, a, b):
        assert_same(result, (a.astype("i8") @ b.astype("i8")).astype("f4"))


@pytest.mark.parametrize("dtype", [*FLOATS, "i1", "u2", "i8", "?"], ids=str)
def test_parts_are_rounded_only_in_their_total(split_k, dtype):
    x = whole((4101, 5), dtype)
    exact = x.T.astype("i8") @ x.astype("i8")
    with kw.config(kernel="simd_product"):
        assert_same(kw.matmul(x.T, x), exact.astype(dtype))


def test_an_epilogue_follows_the_total_of_the_parts(split_k):
    x, weight, bias = whole((5, 5003)), whole((11, 5003), seed=1), whole(11, seed=2)
    layer = kw.jit(lambda x, weight, bias: kw.relu(kw.linear(x, weight, bias)) + bias)
    out = np.zeros((11, 10), "f8").T[::2]
    with kw.config(kernel="simd_product"):
        assert_same(kw.linear(x, weight, bias, out=out), (x @ weight.T + bias).astype("f8"))
        assert_same(layer(x, weight, bias), np.maximum(x @ weight.T + bias, 0) + bias)


def test_the_parts_do_not_depend_on_the_threads(four_cores, split_k):
    x, results = ordinary((50_001, 20)), set()
    for threads in (1, 3, 4):
        with kw.config(kernel=PACKED, threads=threads):
            results.add(kw.matmul(x.T, x).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(("m", "k", "n"), [(3, 100_000, 3), (16, 100_000, 16), (700, 1300, 5)])
def test_a_small_or_narrow_result_is_not_left_to_blas_untuned(m, k, n):
    (step,) = kw.explain(kw.matmul, np.zeros((m, k), "f4"), np.zeros((k, n), "f4")).steps
    assert step.kernel.variant in ("simd_product", "simd_dots")


@pytest.mark.parametrize("m", [1, 2, 3, 5, 37])
@pytest.mark.parametrize("k", [9, 402, 1031])
def test_a_matrix_and_a_vector(m, k):
    a, x = (against_unreadable_page(whole(shape, seed=m)) for shape in ((m, k), k))
    exact = (a.astype("i8") @ x.astype("i8")).astype("f4")
    for pair in ((a, x), (x, against_unreadable_page(a.T.copy()))):
        for _, result in every_kernel(kw.matmul, *pair):
            assert_same(result, exact)


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 2, 9), (1, 7, 45), (1, 19, 4), (1, 73, 1003), (2, 16, 5), (7, 37, 21), (23, 100, 7)],
)
@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", "i1"])
def test_tiles_of_dot_products(four_cores, m, k, n, dtype):
    x, weight, bias = (
        against_unreadable_page(whole(shape, dtype, seed), at_end=seed == m % 2)
        for seed, shape in enumerate([(m, k), (n, k), n])
    )
    exact = x.astype("i8") @ weight.T.astype("i8") + bias.astype("i8")
    with kw.config(kernel="simd_dots"):
        assert_same(kw.linear(x, weight, bias), exact.astype(dtype))
        if m < n:
            strided = against_unreadable_page(np.repeat(x.T, 2, 0))[1::2].T
            assert_same(kw.linear(strided, weight, bias), exact.astype(dtype))


@pytest.mark.parametrize("batches", [((3,), ()), ((), (3,)), ((2, 1), (3,)), ((3,), (3,))])
def test_a_batch_of_matrices_times_a_few_columns(batches):
    a, b = whole((*batches[0], 21, 37)), whole((*batches[1], 37, 3), seed=1)
    assert "simd_dots" in check(a, b)


@pytest.mark.parametrize("n", [2, 5, 6, 19])
@pytest.mark.parametrize("dtype", ["f4", "f8", "f2"])
def test_tiles_that_are_stored_transposed(n, dtype):
    a, b, bias = whole((90, 83), dtype).T, whole((90, n), dtype, 1), whole(n, dtype, 2)
    exact = a.astype("i8") @ b.astype("i8") + bias.astype("i8")
    out = against_unreadable_page(np.zeros((83, n), dtype))
    with kw.config(kernel="simd_product"):
        assert_same(kw.linear(a, b.T, bias, out=out), exact.astype(dtype))


@pytest.mark.parametrize("k", [5, 21])
def test_an_infinity_counts_once_where_the_vectors_of_a_dot_product_overlap(k):
    a = np.ones((k, k), "f4")
    np.fill_diagonal(a, np.inf)
    with kw.config(kernel="simd_dots"):
        assert np.isposinf(kw.matmul(a, np.ones(k, "f4"))).all()


def units_of(function, arrays, variant, threads, **params):
    (step,) = function.steps(arrays, ())
    key = kw.KernelKey(step.task.op.name, variant, params=params)
    (kernel,) = (each for each in kernels() if each.key == key)
    return kernel.function.plan(step.task.problem, threads, **params).launches[0].units


@pytest.mark.parametrize("threads", [8, 24, 64])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(512, 512, 512), (2048, 64, 2048), (8, 4096, 4096), (100_000, 64, 64), (300, 100_000, 300)],
)
def test_many_threads_get_nearly_equal_numbers_of_blocks(m, k, n, threads):
    arrays = np.empty((m, k), "f4"), np.empty((k, n), "f4")
    units = units_of(kw.matmul, arrays, "simd_product", threads, packed=True, vectors=2)
    assert 0.85 * -(-units // threads) * threads <= units <= 8 * max(threads, 32)


@pytest.mark.parametrize("shape", [(4096, 4096), (128, 20_000), (65, 200_000), (100_000, 300)])
@pytest.mark.parametrize("axis", [0, 1])
def test_large_sums_and_dot_products_have_a_unit_for_each_of_64_threads(shape, axis):
    x = np.empty(shape, "f4")
    assert units_of(kw.sum, (x, axis), "simd_reduce", 64) >= 64
    assert units_of(kw.matmul, (x, x[0]), "simd_dots", 64) >= 64


def test_threads_split_the_rows_of_a_shallow_product_and_so_share_few_cache_lines():
    (step,) = kw.matmul.steps((np.empty((67, 8), "f4"), np.empty((8, 356), "f4")), ())
    tiling = blocking.choose_tiling(step.task.problem, 2, True, 2)
    assert tiling.block_rows < 67 and tiling.block_columns == 356


@pytest.mark.parametrize("k", [1, 4])
def test_an_outer_product_is_also_a_sweep(k):
    assert "simd_terms" in check(ordinary((70, k)), ordinary((k, 90), seed=1))


@pytest.mark.parametrize("n", [3, 5, 7, 11])
@pytest.mark.parametrize("dtype", ["f4", "f8", "f2"])
def test_columns_that_fill_most_of_a_vector(n, dtype):
    a, b, bias = (
        against_unreadable_page(whole(shape, dtype, seed))
        for seed, shape in enumerate([(27, 401), (401, n), n])
    )
    exact = a.astype("i8") @ b.astype("i8")
    for _, result in every_kernel(kw.matmul, a, b):
        assert_same(result, exact.astype(dtype))
    with kw.config(kernel="simd_product"):
        result = kw.jit(lambda a: kw.linear(a, b.T, bias))(a)
    assert_same(result, (exact + bias.astype("i8")).astype(dtype))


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
