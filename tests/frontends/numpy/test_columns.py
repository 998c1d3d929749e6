"""A loop that walks down columns works on a transposed copy, and no function can tell."""

import numpy as np
import pytest
from plain_calls import check, define, whole

from kernelwise.frontends.numpy.loops import columns

PROGRAM = """\
def f(a, b, kept):
    m, n = a.shape
    q, v, last = {start}, a[:, 0] * 0, None
    {before}
    for j in range(n):
        for i in range(n):
            v = (v + q[:, i] * a[:, j] + q[::-1, j]) % 5
        q[:, j] = v
        q[0, j] += 1
        {inside}
    return q, v, last
"""


@pytest.fixture
def copies(monkeypatch):
    """Whether the loop writes to it, for each matrix that has got a copy."""
    found, transposed = [], columns.transposed
    monkeypatch.setattr(
        columns, "transposed", lambda k, own: found.extend(own.values()) or transposed(k, own)
    )
    return found


def call(rows, columns, order="C"):
    return np.asarray(whole((rows, columns)), order=order), whole((rows, columns), seed=1), []


def program(start="a + 1", before="pass", inside="pass"):
    return define(PROGRAM.format(start=start, before=before, inside=inside))


def test_matrices_that_are_read_and_written(copies):
    check(program(), call(40, 21))
    assert sorted(copies) == [False, True]
    check(program(), call(40, 21), call(33, 7), call(5, 50), call(1, 1), call(40, 21, "F"))


@pytest.mark.parametrize(
    "inside",
    [
        "if j == 9: break",
        "if j % 2: continue",
        "q[j % m] += 1",
        "q[1:, j] = q[:-1, j]",
        "q[:, j], q[:, 0] = q[:, 0], q[:, j]",
    ],
)
def test_the_copy_is_written_back(copies, inside):
    check(program(inside=inside), call(40, 21), call(7, 11))
    assert True in copies


@pytest.mark.parametrize(
    "parts",
    [
        {"start": "b"},
        {"start": "a"},
        {"before": "last = q[:, 1]"},
        {"before": "kept.append(q[1:])"},
        {"inside": "last = q[:, j]"},
        {"inside": "kept.append(q[:, j])"},
        {"inside": "q[:, j].ravel()[0] = 3"},
        {"inside": "q.reshape(-1)[j] = 3"},
        {"inside": "last = q * 2; last.reshape(-1)[1] = 3"},
        {"inside": "last = np.zeros_like(q); last.reshape(-1)[1] = 3"},
        {"inside": "last = (q if j % 2 else b) * 2; last.reshape(-1)[1] = 3"},
        {"inside": "if j == 9: return q"},
    ],
    ids=str,
)
def test_a_matrix_stays_where_a_copy_would_show(copies, parts):
    check(program(**parts), call(40, 21))
    assert True not in copies


@pytest.mark.parametrize("parts", [{}, {"start": "b"}, {"before": "kept.append(q[1:])"}], ids=str)
def test_an_error_comes_after_the_same_writes(parts):
    check(program(inside="v[j * 3] = 1", **parts), call(40, 21), raises=IndexError)


def test_an_argument_that_another_writes_to_gets_no_copy(copies):
    def twice():
        a, _, kept = call(40, 21)
        return a, a[::-1], kept

    check(program(inside="b[:, n - 1 - j] += 1"), call(40, 21), twice)
    assert copies.count(False) == 1
