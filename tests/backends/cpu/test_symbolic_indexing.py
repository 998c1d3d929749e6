"""One program of each indexing and ordering kernel serves every size, on guard pages."""

from itertools import pairwise

import numpy as np
import pytest
from sampling import sweep
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw
from kernelwise.functions import internal

from support import DTYPES, assert_same, ordinary, quietly, sample

EXAMPLES = [(2, 2, 2), (5, 300, 70)]


def shapes(example):
    return enumerate([example, *random_sizes(15, 3), (2, 3, 5003), (2, 5003, 3), (1201, 2, 2)])


def ranks(x):
    """Integers in the order of the elements, found by Python. NaN is the largest."""
    numbers = x.astype("f8" if x.dtype.kind not in "biu" else object).ravel().tolist()
    order = {value: n for n, value in enumerate(sorted({v for v in numbers if v == v}))}
    return np.reshape([order.get(value, len(order)) for value in numbers], x.shape)


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(("reduction", "dtype"), [("none", "u1"), ("add", "f4"), ("minimum", "i8")])
@sweep(1 / 3)
def test_scatter_applies_updates_in_order(example, axis, reduction, dtype):
    combine = getattr(np, reduction, lambda old, new: new)
    with general_programs():
        for n, shape in shapes(example):
            x, indices = ordinary(shape, dtype), np.arange(n + 7) ** 2 % shape[axis]
            updates = ordinary(np.take(x, indices, axis).shape, dtype, 1)
            expected = np.moveaxis(x.copy(), axis, 0)
            for index, update in zip(indices, np.moveaxis(updates, axis, 0), strict=True):
                expected[index] = combine(expected[index], update)
            given, out = [guarded(a, n) for a in (x, indices, updates)], guarded(x * 0, n)
            assert_same(
                internal.scatter(*given, axis, reduction, out), np.moveaxis(expected, 0, axis)
            )


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("reverse", [False, True])
@sweep(1 / 2)
def test_running_sums_have_numpys_bits(example, axis, reverse):
    flip = (lambda x: np.flip(x, axis)) if reverse else (lambda x: x)
    with general_programs():
        for n, shape in shapes(example):
            x = guarded(ordinary(shape), n)
            result = internal.accumulate(x, axis, reverse=reverse, out=guarded(x * 0, n))
            assert_same(result, flip(np.cumsum(flip(x), axis)))


@pytest.mark.parametrize(("dtype", "index_dtype"), [("f4", "i4"), ("u1", "u1"), ("i8", "i8")])
def test_indices_that_count_up_in_runs(dtype, index_dtype):
    """Runs start anywhere, overlap, wrap around their dtype and go beyond the last element."""
    with general_programs(at_most=2):
        for n, (extent, length) in enumerate([(300, 40), *random_sizes(12, 2)]):
            starts = [0, 3, max(0, extent - 9), 250, 1]
            indices = np.add.outer(starts, np.arange(length)).ravel().astype(index_dtype)
            x, updates = ordinary(extent, dtype), ordinary(len(indices), dtype, 1)
            expected, within = x.copy(), np.minimum(indices.astype(int), extent - 1)
            np.add.at(expected, within, updates)
            x, indices, updates, out = (guarded(a, n) for a in (x, indices, updates, x * 0))
            assert_same(internal.gather(x, indices), x[within])
            assert_same(internal.scatter(x, indices, updates, 0, "add", out), expected)


@pytest.mark.parametrize("example", EXAMPLES)
def test_nonzero_at_any_size_and_density(example):
    with general_programs():
        for n, shape in shapes(example):
            mask = np.random.default_rng(n).random(shape) < (0.01, 0.5, 1)[n % 3]
            mask.flat[np.random.default_rng(n).permutation(mask.size)[:6]] = True
            assert_same(internal.nonzero(guarded(mask, n), 6), np.argwhere(mask)[:6].T)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize(("largest", "last"), [(True, False), (False, True), (True, True)])
@sweep(1 / 8)
def test_argmax_and_argmin_of_awkward_values(dtype, axis, largest, last):
    with general_programs():
        for n, shape in shapes(EXAMPLES[axis - 1]):
            x = sample(dtype, shape) if n % 2 else ordinary(shape, dtype)
            keys = np.where(x != x, np.inf, ranks(x) * (1 if largest else -1))
            best = keys == keys.max(axis, keepdims=True)
            places = np.indices(shape)[axis]
            expected = np.where(best, places, -1).max(axis) if last else best.argmax(axis)
            result = internal.arg_extreme(guarded(x, n), axis, largest, last)
            assert_same(result.squeeze(axis), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("k", [2, 47, 48, 300])
@pytest.mark.parametrize("largest", [False, True])
@sweep(1 / 10)
def test_top_k_of_awkward_values_and_orders(dtype, k, largest):
    with general_programs():
        for n, extra in enumerate([1, 0, 2, 6, 14, 15, 17, 64, 65, 113, 400, 5003]):
            x = sample(dtype, (4, k + extra), n)
            rising = np.argsort(ranks(x[0]))
            x[1], x[2] = x[0, rising], x[0, rising[::-1]]
            expected = np.argsort(ranks(x) * (-1 if largest else 1), kind="stable")[:, :k]
            values, indices = internal.top_k(guarded(x, n), k, largest)
            assert_same(indices, expected)
            assert_same(values, np.take_along_axis(x, expected, 1))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@sweep(1 / 4)
def test_rows_are_sorted_stably(dtype):
    with general_programs():
        for n, (rows, columns) in enumerate([(2, 2), *random_sizes(8, 2), (3001, 2)]):
            x = sample(dtype, (rows // 2, columns), n)[np.arange(rows) ** 2 % (rows // 2)]
            x[::3, -1] = x[0, 0]
            keys = [tuple(row) for row in ranks(x).tolist()]
            expected = sorted(range(rows), key=keys.__getitem__)
            order, is_new = internal.sort_rows(guarded(x, n))
            assert order.tolist() == expected
            differs = [keys[a] != keys[b] for a, b in pairwise(expected)]
            assert is_new.tolist() == [True, *differs]


@pytest.mark.parametrize("threshold", [None, np.float32([100.5])])
def test_boxes_are_kept_from_any_rank(threshold):
    """The boxes are copies of a few that lie apart, so the best of each is kept, and no other."""
    with general_programs():
        for n, count in enumerate([300, 103, 129, 1000, 5003, 30011]):
            scores = np.random.default_rng(n).permuted(np.indices((2, 2, count), "f4")[2], axis=2)
            groups = np.log(count - scores[:, 0]).astype(int)
            boxes = np.float32([0, 0, 1, 1]) + 2 * groups[..., None].astype("f4")
            given = [guarded(boxes, n), guarded(scores, n), np.float32([0.5]), threshold]
            kept = internal.suppress_boxes(*given, most=9)
            for image, kind in np.ndindex(2, 2):
                own, best = scores[image, kind], {}
                for box in np.argsort(-own)[: count if threshold is None else count - 101]:
                    best.setdefault(groups[image, box], box)
                assert kept[image, kind].tolist() == [*best.values(), *[-1] * 9][:9]


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@sweep(1 / 3)
def test_no_grid_reads_beyond_the_image(mode, padding):
    """Whatever pixels a wild point takes, they all hold 1, and padding holds 0."""
    with general_programs():
        for n, (height, width, points) in enumerate([(2, 2, 2), *random_sizes(6, 3)]):
            x = guarded(np.ones((2, 2, height, width), "f4"), n)
            grid = guarded(sample("f4", (2, points, 9, 2), n), n)
            result = internal.grid_sample(x, grid, mode, padding)
            if padding == "zeros":
                assert not result[:, 0][~(quietly(abs, grid) < 4).all(-1)].any()
            else:
                np.testing.assert_allclose(result, 1, atol=1e-5)


def test_an_infinite_pixel_does_not_leak_into_the_padding():
    x, grid = np.full((1, 1, 2, 2), np.inf, "f4"), np.float32([[[[-3, 0], [0, 3], [0, 0]]]])
    with kw.config(kernel="simd*"):
        assert internal.grid_sample(x, grid).ravel().tolist() == [0, 0, np.inf]


def test_a_huge_region_takes_only_the_samples_on_the_image():
    x = guarded(np.ones((1, 8, 8, 3), "f4"))
    regions = np.float32([[-500, -500, 500, 500], [0, 0, 1e30, 1e30], [-1e38, 0, np.inf, np.nan]])
    with kw.config(kernel="simd*"):
        result = internal.roi_align(x, regions, np.zeros(3, int))[:, 0, 0, 0]
    assert result.tolist() == [np.float32(10 * 10 / 1000**2), 0, 0]
