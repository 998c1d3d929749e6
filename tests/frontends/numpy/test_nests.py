"""Nests that are large enough to be tiled and cut into pieces, and then run on other sizes."""

import ctypes
import operator

import numpy as np
import pytest
import scipy.special
from plain_calls import check, compare_calls, define, whole

import kernelwise as kw
from kernelwise.frontends.numpy.loops.compiled import Compiled

from support import against_unreadable_page

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


@pytest.fixture
def units(monkeypatch):
    """Launches run in small pieces, the last first. The result has each nest's most units."""
    found, wrappers, keep = {}, [], Compiled._keep

    def keep_wrapped(compiled, number, code):
        keep(compiled, number, code)
        kernel, nest = _Kernel(int(compiled._kernels[number])), compiled._nests[number]

        def in_pieces(arrays, words, begin, end):
            found[nest] = max(end, found.get(nest, 0))
            step = 1 + (end - begin) // 257
            for first in reversed(range(begin, end, step)):
                kernel(arrays, words, first, min(first + step, end))

        wrappers.append(_Kernel(in_pieces))
        compiled._kernels[number] = ctypes.cast(wrappers[-1], ctypes.c_void_p).value

    monkeypatch.setattr(Compiled, "_keep", keep_wrapped)
    with kw.config(threads=1):
        yield found


def routine(body, **names):
    return define(f"def f(a, b):\n    b[:0] = 0\n    {body}", **names)


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("return a[:, :, 1:] * b[:, :, :-1]", (5, 6, 50001)),
        ("a[:, 1:, ::2] += b[:, :-1, ::2]", (5, 6, 100001)),
        ("return a.sum((1, 2))", (5, 600, 301)),
        ("return a.max((0, 2))", (5, 6, 30011)),
        ("return (a[:, 1:] * b[:, 1:]).sum(1)", (5, 6, 30011)),
        ("return a[:, :, 1:].sum()", (5, 6, 30011)),
        ("return a.sum((0, 1))", (1500, 6, 101)),
        ("return np.bincount(abs(a).astype(int).ravel(), b.ravel())", (5, 6, 30011)),
        ("return np.histogram(a, 7, (-3, 4))", (5, 6, 30011)),
    ],
)
def test_a_large_nest_has_a_piece_for_each_of_64_threads(units, body, shape):
    def call(*own):
        return whole(own), whole(own, seed=1)

    check(routine(body), call(*shape))
    assert max(units.values()) >= 64
    rows, columns, _ = shape
    check(routine(body), *(call(rows, columns, n) for n in (shape[2], 7, 130, 2)), call(7, 5, 9))


def test_a_nest_that_was_cut_for_large_arrays_serves_empty_ones(units):
    def f(a, n, m):
        part = a[:n, :, 1:m]
        return part * 2, part.sum((1, 2)), part.sum((0, 2)), np.bincount((part > 0).ravel() * 1)

    a = whole((5, 6, 50001))
    check(f, (a, 5, 50001), (a, 0, 50001), (a, 5, 0), (a, 1, 2), (a, 3, 9000))
    assert any(nest.spans > 1 for nest in units)


def test_the_totals_of_no_weights_have_the_dtype_that_numpy_gives():
    def f(at, weights):
        return np.bincount(at, weights, minlength=7)

    jitted = kw.jit(f, strict=True)
    for length in (40, 9, 0, 9):
        compare_calls(jitted, f, lambda n=length: (whole(n, "u1"), whole(n)))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "c8"])
@pytest.mark.parametrize("at_end", [False, True])
def test_rows_are_reduced_side_by_side(units, dtype, at_end):
    def call(rows, columns, depth=(5, 7)):
        def guarded(shape, seed):
            own = against_unreadable_page(whole(np.prod(shape), dtype, seed), at_end)
            return np.asarray(memoryview(own)).reshape(shape)

        return lambda: (guarded((rows, *depth), 0), guarded((*depth, columns), 1))

    function = routine("return (a[:, :, 1:, None] * b[:, 1:]).sum((1, 2))")
    check(function, call(8, 12), call(9, 13), call(17, 5), call(6, 37), call(5, 12, (6, 9)))
    assert any(nest.rows > 1 for nest in units)


def test_the_bits_of_a_sum_do_not_depend_on_the_threads(four_cores):
    def f(a, at):
        return a.sum(), a.sum(1), a.reshape(-1, 50).sum(0), np.bincount(at, a[0])

    draw = np.random.default_rng(0)
    given, function = (
        (draw.random((5, 200_000)), draw.integers(0, 9, 200_000)),
        kw.jit(f, strict=True),
    )
    results = []
    for threads in 1, 3, 4:
        with kw.config(threads=threads):
            results.append(np.hstack(function(*given)).tobytes())
    assert len({*results}) == 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("compare", [operator.lt, operator.le, operator.gt, operator.ge])
def test_a_length_that_is_only_compared_gives_the_same_answer(compare, dtype):
    limits, draw = np.finfo(dtype), np.random.default_rng(0)
    ends = [0, 3, 4, -5, np.nan, np.inf, limits.max, limits.tiny, limits.smallest_subnormal]
    ends += [np.sqrt(limits.max) * 2, np.sqrt(limits.tiny) / 2]
    x, y, r = (own.ravel() for own in np.meshgrid(*[np.array(ends, dtype)] * 3))
    near = draw.standard_normal((2, 999)).astype(dtype)
    radii = np.hypot(*near) * (1 + limits.eps * draw.integers(-90, 90, 999)).astype(dtype)
    x, y, r = map(np.concatenate, ((x, near[0]), (y, near[1]), (r, radii)))
    z = np.stack([x, y], 1).view(np.result_type(dtype, 1j))[:, 0]

    @kw.jit(strict=True)
    def compared(z, r):
        return compare(abs(z), r), compare(np.hypot(z.real, z.imag), r), compare(abs(z), 5)

    lengths = kw.jit(lambda z: abs(z), strict=True)(z)
    expected = compare(lengths, r), compare(lengths, r), compare(lengths, 5)
    np.testing.assert_array_equal(compared(z, r), expected)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", ["logsumexp", "softmax", "log_softmax"])
def test_scipys_sums_of_exponentials(name, dtype):
    plain = getattr(scipy.special, name)
    a = np.random.default_rng(0).normal(0, 3, (9, 7)).astype(dtype)
    a[0], a[1], a[2, 1:], a[2, 0] = -np.inf, 1000, -40, 0
    a[3, 0], a[4, 1], a[5, 2] = np.inf, np.nan, -np.inf

    def f(a):
        return plain(a, 1), plain(a, axis=0), plain(a[6:]), plain(a[None, 5:], axis=(0, 2))

    with np.errstate(all="ignore"):
        pairs = [*zip(kw.jit(f, strict=True)(a), f(a), strict=True)]
    for result, expected in pairs:
        assert type(result) is type(expected)
        error = 64 * np.finfo(dtype).eps
        np.testing.assert_allclose(
            result, expected, error, error * (name == "log_softmax"), strict=True
        )


def test_logsumexp_of_nothing_or_of_integers_is_scipys():
    function = routine("return logsumexp(a, 1, keepdims=True)", logsumexp=scipy.special.logsumexp)
    calls = [(a, whole(1)) for a in (whole((5, 6)) * 0, whole((5, 0)), whole((5, 6), "i8"))]
    check(function, *calls, strict=False, ulps=8)
