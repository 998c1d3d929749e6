"""Products on the dot product of bfloat16. A CPU without it needs `--bf16`."""

import numpy as np
import pytest
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw
from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.gemm import emit
from kernelwise.codegen.llvm import compiler

from support import against_unreadable_page, assert_same, assert_sums, bfloat16, ordinary


@pytest.fixture(autouse=True)
def pairs_only():
    if not target().isa.bfloat16_dot:
        pytest.skip("the CPU lacks the instruction")
    with kw.config(kernel="simd_pairs"):
        yield


def stored(x, transposed):
    return against_unreadable_page(x.T.copy()).T if transposed else against_unreadable_page(x)


def check(a, b):
    wide_a, wide_b = a.astype("f8"), b.astype("f8")
    assert_sums(kw.matmul(a, b), wide_a @ wide_b, abs(wide_a) @ abs(wide_b), a.shape[-1], bfloat16)


@pytest.mark.parametrize(("m", "k", "n"), [(5, 6, 7), (1, 34, 40), (27, 802, 70), (3, 8198, 17)])
@pytest.mark.parametrize("transposed", ["", "ab"])
def test_small_integers_sum_exactly(four_cores, m, k, n, transposed):
    draw = np.random.default_rng(0)
    a, b = (draw.choice([-3, -1, 1, 3], shape) for shape in ((m, k), (k, n)))
    result = kw.matmul(*(stored(x.astype(bfloat16), transposed) for x in (a, b)))
    assert_same(result, (a @ b).astype("f4").astype(bfloat16))


def test_strided_factors_and_a_bias():
    x, weight, bias = (ordinary(shape, bfloat16) for shape in ((9, 60), (42, 20), 21))
    x, weight = x[::-1, ::-3], weight[::2]
    wide_x, wide_weight, wide_bias = (each.astype("f8") for each in (x, weight.T, bias))
    exact, size = wide_x @ wide_weight + wide_bias, abs(wide_x) @ abs(wide_weight) + abs(wide_bias)
    assert_sums(kw.linear(x, weight, bias), exact, size, 22, bfloat16)


def test_one_program_serves_any_rows_columns_and_even_depth():
    with general_programs(kernel="simd_pairs"):
        for n, (rows, half, columns) in enumerate(
            [(70, 35, 70), *random_sizes(25, 3), (9, 500, 9)]
        ):
            shapes = (rows, 2 * half), (2 * half, columns)
            check(*(guarded(ordinary(shape, bfloat16, n), n) for shape in shapes))


def test_an_odd_depth_and_wider_sums_are_refused():
    with pytest.raises(kw.NoKernelError, match="wider"):
        kw.linear(*np.ones((2, 32, 32), bfloat16), np.ones(32))
    with pytest.raises(kw.NoKernelError, match="pairs"):
        kw.matmul(*np.ones((2, 33, 33), bfloat16))


# Two terms of A and of B: a subnormal factor, a subnormal product, and a subnormal difference.
UNDERFLOWS = [
    ([2.0**-130, 0], [2.0**100, 0]),
    ([0, 2.0**100], [0, -(2.0**-130)]),
    ([2.0**-80, 0], [2.0**-50, 0]),
    ([2.0**-57 * 129 / 128, 2.0**-57 * 130 / 128], [2.0**-57 * 129 / 128, -(2.0**-57)]),
]


def results_of_underflows(transposed):
    """Each pair of terms is put at the edges of tiles, vectors and slices."""
    for terms_a, terms_b in UNDERFLOWS:
        for row, at, column in [(0, 0, 0), (26, 800, 69), (13, 766, 33), (7, 770, 64)]:
            a, b = np.zeros((27, 802)), np.zeros((802, 70))
            a[row, at : at + 2], b[at : at + 2, column] = terms_a, terms_b
            factors = (stored(x.astype(bfloat16), transposed) for x in (a, b))
            yield kw.matmul(*factors).astype("f8"), a @ b


@pytest.mark.parametrize("transposed", ["", "ab"])
def test_subnormals_are_kept(transposed):
    for result, exact in results_of_underflows(transposed):
        assert exact.any()
        assert_same(result, exact)


def test_the_instruction_alone_would_lose_them(monkeypatch):
    monkeypatch.setattr(emit, "add_bfloat16_pairs", emit.add_normal_bfloat16_pairs)
    compiler.compiled.cache_clear()
    with kw.config(data_hints={"flushing": True}):
        lost = [not result.any() for result, _ in results_of_underflows("")]
    compiler.compiled.cache_clear()
    assert all(lost)


def test_a_tiny_value_changes_no_other_rows_bits_and_nan_stays_in_its_row():
    a, b = ordinary((27, 802), bfloat16), ordinary((802, 70), bfloat16, 1)
    before = kw.matmul(a, b)
    a[3, 5], a[3, 790] = 2.0**-100, np.nan
    after = kw.matmul(a, b)
    assert np.isnan(after[3].astype("f4")).all()
    assert_same(np.delete(after, 3, 0), np.delete(before, 3, 0))
