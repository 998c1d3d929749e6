"""Edge cases of Python's and NumPy's meaning that the random programs do not reach."""

import numpy as np
import pytest
from plain_calls import check, define, whole

from support import against_unreadable_page


def arguments(n, m):
    return whole((n, m)), whole(n, seed=1), whole((n, m), "i4"), whole(n, "i8"), whole((n, m), "?")


def check_body(body, **options):
    """The first statement keeps the function from being a graph, and makes it worth compiling."""
    lines = ["def f(a, u, k, i, w):", "k[-1] += 1", "n = len(u)", *body.splitlines()]
    check(define("\n    ".join(lines)), arguments(5, 7), arguments(11, 6), **options)


@pytest.mark.parametrize(
    "body",
    [
        "r = a[:, 0].ravel(); a[0, 0] = 99; return r",
        "r = u[::-1].ravel(); r[0] = 99",
        "r = a[::2, :1].reshape(-1); s = a[:, 1:].reshape(-1); a[0] = 99; return r, s",
        "r = a.conj(); r[0] = 99",
        "r = a[np.asarray(i[0])]; r[0] = 99",
        "r = np.take(a, 0, axis=0); r[0] = 99",
        "np.einsum('ij->ji', a)[0] = 99; np.diff(u, 0)[0] = 98",
        "np.pad(u, 0)[0] = np.roll(u, 0)[1] = np.tile(u, 1)[2] = np.concatenate([u])[3] = 99",
        "r = a.T * 2; r.reshape(-1)[1] = 99; return r",
        "r = np.roll(a.T, 1, 0); r.reshape(-1)[1] = 99; return r",
        "r = a.T.cumsum(0); r.reshape(-1)[1] = 99; return r",
        "r = np.concatenate([a.T, a.T]); r.reshape(-1)[1] = 99; return r",
    ],
)
def test_what_is_a_view_and_what_is_a_copy(body):
    check_body(body, strict=False)


@pytest.mark.parametrize(
    "body",
    [
        "r = a * 2; s = a[0, 0]; a[0] = 99; return r, s",
        "r = a[w]; s = u[i]; w[:] = False; i[:] = 0; a[:] = 0; return r, s",
        "r = a.sum(); s = r; s += 1; t = a * 2; v = t; v += 1; return r, s, t",
        "a[0], a[1] = a[1], a[0]; a[[2, 3]] = a[[3, 2]]",
        "u[1:] = u[:-1]; a[0, :-1] = a[0, 1:]; i[:] = i[::-1]",
        "u[i] += 1; np.add.at(u, i, u); i[i] = np.arange(n)",
        "u -= u[0]; a -= a.max(0); a.sum(0, out=a[0])",
        "r = a if u[0] > 0 else a[::-1]; s = a * 2; r += 1; return s, r",
        "for e in u:\n    u[-1] += e\n    u[2] = 7\nreturn e",
        "r = u * 1\nfor c in range(n):\n    s = r[1:]\n    r = r + 1\nreturn r, s",
        "r = u[:0]\nfor c in range(n):\n    r = np.concatenate([r, u[:c]])\nreturn r",
        "r = [u, a[0]]\nfor c in range(n):\n    r[c % 2][0] += 1\nreturn r",
    ],
)
def test_a_value_is_computed_before_later_writes(body):
    check_body(body)


@pytest.mark.parametrize(
    "body",
    [
        "s = 0\nfor c in range(n - 5):\n    s += u[c]\nreturn s",
        "r = k\nfor c in range(n - 5):\n    r = r / 2\nreturn r",
        "r = None\nfor e in u:\n    if r is None or e > r:\n        r = e\nreturn r",
        "r = 0.5\nfor c in range(n):\n    a[c] *= r\n    r = u[c]",
        "return -n // 2, n % -3, n / 2, n**-1, -n >> 70, (n > 2) + (n > 3), w[0, 0] + w[0, 1]",
        "return min(u[0] * np.nan, 1.0), max(1.0, u[0] * np.nan), max(n, 2.5), u[0] and n",
        "return complex(u[0], 1).conjugate(), complex(u[0], 1).imag",
        "r = 1\nfor c in range(n):\n    k[c] *= r\n    r = i[c]",
        "k[0] = 2.7; k[1, 1] = -2.7; k[2] = a[0] / 3",
        "return np.take(u, w[0])",
        "return np.diag(a)",
    ],
)
def test_numbers_keep_their_types(body):
    check_body(body)


def test_a_large_int_is_compared_exactly_with_a_float():
    def f(x, n):
        x[0] = 1
        return n + 2**53 == float(n + 2**53)

    check(f, (whole(2), 5), (whole(2), 6), strict=False)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("a += 1; k += 0.5", TypeError),
        ("a += 1; k[0, 0] = n * 2**40", OverflowError),
        ("a += 1; k[0, 0] = u[0] * np.nan", ValueError),
        ("a += 1; unused = u[i + 99]; a += 1", IndexError),
        ("u[np.arange(n) + 2] = 50", IndexError),
        ("a += 1; a[w] = u[:2]", ValueError),
        ("a += 1; r = k**k; a += 1", ValueError),
        ("a += 1; return math.sqrt(-n)", ValueError),
        ("a += 1; return a[a > 9].min()", ValueError),
        ("a += 1; return np.zeros(n * 2**50)", MemoryError),
        ("a += 1; return u[:: n - len(a)]", ValueError),
        ("a += 1; assert u[0] > 99", AssertionError),
        ("for c in range(n - len(a)):\n    r = u[c]\nreturn r", UnboundLocalError),
        ("a += 1; del a; return a", UnboundLocalError),
    ],
)
def test_an_error_comes_after_the_same_effects(body, error):
    check_body(body, strict=False, raises=error)


def misaligned(shape):
    array = np.zeros(8 * np.prod(shape) + 1, np.uint8)[1:].view(float).reshape(shape)
    array[...] = whole(shape)
    return array


@pytest.mark.parametrize(
    "make",
    [
        misaligned,
        lambda shape: whole(shape, ">f8"),
        lambda shape: whole(shape, "f2"),
        lambda shape: whole(shape, np.longdouble),
        lambda shape: np.ones(shape, [("flag", "u1"), ("value", "f8")])["value"],
        lambda shape: whole(shape).view(np.recarray),
    ],
    ids=["misaligned", "big-endian", "float16", "long double", "a field", "a subclass"],
)
def test_unusual_arrays_after_an_ordinary_one(make):
    def f(a):
        for i in range(1, len(a)):
            a[i] = a[i - 1] - a[i, 0]
        return a[1:] * 2, a @ np.ones(a.shape[1], a.dtype)

    check(f, (whole((6, 37)),), lambda: (make((6, 37)),), strict=False)


@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_beside_an_array_is_touched(at_end):
    def f(u):
        u[1:-1] = u[:-2] + u[2:]
        u[::-2] += np.roll(u, 1)[::2]
        return u.sum(), u.argmax(), u.cumsum(), u[u > 0], u @ u[::-1], np.pad(u, 1)

    def guarded(size):
        """The memoryview hides the unreadable pages from the comparison of bases."""
        return lambda: (np.asarray(memoryview(against_unreadable_page(whole(size), at_end))),)

    check(f, *map(guarded, (37, 5, 64, 259)))
