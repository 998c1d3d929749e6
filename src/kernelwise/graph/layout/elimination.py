"""Minimises a sum of cost tables over discrete variables, by eliminating one variable at a time.

It knows nothing of layouts. The variable that makes the smallest table goes first, so a chain
with short forks and joins takes linear time.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

MAX_TABLE = 1 << 18
"""The most entries of one table for which the answer is exact."""


class Factor(NamedTuple):
    """A cost for each combination of values, with an axis for each variable in rising order."""

    variables: tuple[int, ...]
    costs: np.ndarray


class Solution(NamedTuple):
    values: list[int]
    exact: bool


def total(factors: Sequence[Factor], values: Sequence[int]) -> float:
    return sum(float(costs[tuple([values[v] for v in variables])]) for variables, costs in factors)


class _Network:
    def __init__(self, sizes: Sequence[int], factors: Sequence[Factor]) -> None:
        self._sizes = sizes
        self._touching: list[dict[int, Factor]] = [{} for _ in sizes]
        self._added = 0
        for factor in factors:
            self._add(factor)

    def _add(self, factor: Factor) -> None:
        self._added += 1
        for variable in factor.variables:
            self._touching[variable][self._added] = factor

    def _take(self, variable: int) -> list[Factor]:
        taken = dict(self._touching[variable])
        for number, factor in taken.items():
            for other in factor.variables:
                del self._touching[other][number]
        return list(taken.values())

    def scope(self, variable: int) -> list[int]:
        """The variable, and those that share a table with it."""
        shared = (v for factor in self._touching[variable].values() for v in factor.variables)
        return sorted({variable, *shared})

    def table_size(self, variable: int) -> int:
        return prod([self._sizes[v] for v in self.scope(variable)])

    def fix(self, variable: int, value: int) -> None:
        for variables, costs in self._take(variable):
            rest = tuple(v for v in variables if v != variable)
            self._add(Factor(rest, costs.take(value, variables.index(variable))))

    def eliminate(self, variable: int) -> Factor:
        """Gives its best value for each combination of its neighbours' values."""
        scope = self.scope(variable)
        table = np.zeros([self._sizes[v] for v in scope])
        for variables, costs in self._take(variable):
            table += costs.reshape([self._sizes[v] if v in variables else 1 for v in scope])
        axis, rest = scope.index(variable), tuple(v for v in scope if v != variable)
        self._add(Factor(rest, table.min(axis)))
        return Factor(rest, table.argmin(axis))


def minimise(
    sizes: Sequence[int],
    factors: Sequence[Factor],
    fallback: Sequence[int],
    max_table: int = MAX_TABLE,
) -> Solution:
    """Each variable's value, and whether that is the exact minimum.

    Where every table would be too large, the best connected variable takes its `fallback`. So even
    an answer that is not exact costs no more than the fallback does.
    """
    network, values, exact = _Network(sizes, factors), list(fallback), True
    waiting = set(range(len(sizes)))
    for variable, size in enumerate(sizes):
        if size == 1:
            network.fix(variable, 0)
            waiting.remove(variable)
    queue = sorted((network.table_size(variable), variable) for variable in waiting)
    choices = []
    while waiting:
        size, variable = heapq.heappop(queue)
        if variable not in waiting or size != network.table_size(variable):
            continue
        if size > max_table:
            variable, exact = max(network.scope(variable), key=network.table_size), False
        neighbours = network.scope(variable)
        if size > max_table:
            network.fix(variable, fallback[variable])
        else:
            choices.append((variable, network.eliminate(variable)))
        waiting.remove(variable)
        for other in waiting.intersection(neighbours):
            heapq.heappush(queue, (network.table_size(other), other))
    for variable, (others, best) in reversed(choices):
        values[variable] = int(best[tuple([values[other] for other in others])])
    return Solution(values, exact)
