"""One program of each product kernel serves every size, even those smaller than its tile."""

import numpy as np
import pytest
from sampling import sweep
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw
from kernelwise.backends.cpu import kernels

from support import assert_same, assert_sums, ordinary

TILED = [k.key for k in kernels() if (k.key.op, k.key.variant) == ("matmul", "simd_product")]


def check(a, b):
    result = kw.matmul(a, b)
    if a.dtype.kind in "iu":
        assert_same(result, a @ b)
    else:
        a64, b64 = a.astype("f8"), b.astype("f8")
        assert_sums(result, a64 @ b64, abs(a64) @ abs(b64), a.shape[-1], a.dtype)


def matrix(rows, columns, dtype, transposed, n):
    if transposed:
        return guarded(ordinary((columns, rows), dtype, n), n).T
    return guarded(ordinary((rows, columns), dtype, n), n)


@sweep(0.25)
@pytest.mark.parametrize("example", [(2, 2, 2), (70, 70, 70)])
@pytest.mark.parametrize("dtype", ["f4", "f2", "f8", "i1"])
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_any_three_extents(example, dtype, transposed):
    large = [(3, 900, 5), (601, 5, 3), (5, 7, 1500), (530, 400, 450)]
    with general_programs(kernel="simd_product"):
        for n, (rows, depth, columns) in enumerate([example, *random_sizes(40, 3), *large]):
            a = matrix(rows, depth, dtype, "a" in transposed, n)
            check(a, matrix(depth, columns, dtype, "b" in transposed, n + 1))


@sweep(0.5)
@pytest.mark.parametrize("key", TILED, ids=str)
def test_each_tile_with_b_packed_or_in_place(key):
    sizes = [(64, 64, 64), *random_sizes(40, 3, seed=1), (2, 800, 3), (9, 500, 2000)]
    try:
        with kw.config(kernel=key):
            kw.explain(kw.matmul, *np.ones((2, 64, 64), "f4"))
    except kw.NoKernelError:
        pytest.skip("the tile does not fit this CPU's registers")
    with general_programs(kernel=key):
        for n, (rows, depth, columns) in enumerate(sizes):
            check(matrix(rows, depth, "f4", False, n), matrix(depth, columns, "f4", False, n + 1))


def test_batches_of_attention_heads():
    with general_programs(varying={0: [0, 2], 1: [0, 3]}):
        for n, (batch, length) in enumerate(random_sizes(25, 2)):
            q, k = (guarded(ordinary((batch % 5 + 2, length, 3, 32), seed=s), n) for s in (0, 1))
            check(q.transpose(0, 2, 1, 3), k.transpose(0, 2, 3, 1))


def test_a_split_depth_serves_short_depths_too():
    with general_programs(kernel="simd_product", varying={0: [1], 1: [0]}):
        for n, depth in enumerate([8192, 8193, 9, 17, 100, 30011]):
            check(matrix(20, depth, "f4", False, n), matrix(depth, 40, "f4", False, n + 1))


def test_a_matrix_times_a_vector():
    with general_programs(kernel="simd_dots"):
        for n, (rows, depth) in enumerate(random_sizes(30, 2)):
            check(matrix(rows, depth, "f4", False, n), guarded(ordinary(depth), n))


@pytest.mark.parametrize("varying", [{0: [0]}, {0: [0, 1], 1: [0]}])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_matrix_times_a_few_vectors(varying, transposed):
    with general_programs(kernel="simd_dots", varying=varying):
        for n, (rows, depth) in enumerate([(70, 70), *random_sizes(20, 2), (9001, 40)]):
            depth = depth if 1 in varying else 70
            check(matrix(rows, depth, "f4", False, n), matrix(depth, 5, "f4", transposed, n + 1))


def test_a_short_depth():
    with general_programs(kernel="simd_terms", varying={0: [0]}):
        for n, (rows,) in enumerate(random_sizes(20, 1)):
            check(matrix(rows, 3, "f4", False, n), matrix(3, 3, "f4", False, n))
