"""The solver alone, against trying every assignment."""

from itertools import product

import numpy as np
import pytest

from kernelwise.graph.layout import elimination
from kernelwise.graph.layout.elimination import Factor, minimise, total


def random_problem(seed):
    """A chain with forks and joins. Some pairs are forbidden, but never all zeros."""
    draw = np.random.default_rng(seed)
    sizes = draw.integers(1, 4, draw.integers(2, 9)).tolist()
    factors = [Factor((v,), draw.random(n)) for v, n in enumerate(sizes)]
    for later in range(1, len(sizes)):
        for earlier in {later - 1, *draw.integers(0, later, 2).tolist()}:
            costs = draw.random((sizes[earlier], sizes[later]))
            costs[
                (draw.random(costs.shape) < 0.15) & (np.arange(costs.size).reshape(costs.shape) > 0)
            ] = np.inf
            factors.append(Factor((earlier, later), costs))
    return sizes, factors


@pytest.mark.parametrize("seed", range(40))
def test_it_finds_the_least_total(seed):
    sizes, factors = random_problem(seed)
    least = min(total(factors, values) for values in product(*map(range, sizes)))
    values, exact = minimise(sizes, factors, [0] * len(sizes))
    assert exact
    assert total(factors, values) == pytest.approx(least)

    values, exact = minimise(sizes, factors, [0] * len(sizes), max_table=4)
    assert least <= total(factors, values) + 1e-9 <= total(factors, [0] * len(sizes)) + 2e-9
    assert not exact or total(factors, values) == pytest.approx(least)


def test_a_wide_problem_gets_an_answer_that_is_labelled():
    draw = np.random.default_rng(0)
    factors = [Factor((a, b), draw.random((3, 3))) for b in range(20) for a in range(b)]
    values, exact = minimise([3] * 20, factors, [0] * 20)
    assert not exact
    assert total(factors, values) < total(factors, [0] * 20)


def test_the_work_grows_in_proportion_to_a_residual_chain(monkeypatch):
    looks, scope = [], elimination._Network.scope
    monkeypatch.setattr(elimination._Network, "scope", lambda *a: looks.append(0) or scope(*a))

    def work(length):
        looks.clear()
        pairs = [(a, a + step) for a in range(length - 3) for step in (1, 3)[: 2 - bool(a % 3)]]
        assert minimise([9] * length, [Factor(p, np.eye(9)) for p in pairs], [0] * length).exact
        return len(looks)

    assert work(2000) < 11 * work(200)
