"""Chooses the layouts of all steps together, by minimising a sum of cost tables.

Each step is a variable over its layout options. Each buffer is a variable too: the memory order
that it is written in, and the set of orders that it is converted to. A reader may take any of them,
so a conversion is charged once however many steps share it, and no table has more than two
variables. The order None is the one that the buffer had before planning.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import combinations, product
from math import inf
from typing import NamedTuple

import numpy as np

from kernelwise.graph.layout import elimination
from kernelwise.graph.layout.apply_layouts import primary_order
from kernelwise.graph.layout.elimination import Factor
from kernelwise.graph.layout.layout_costs import FAMILIES, CostCache, LayoutOption
from kernelwise.graph.layout.memory_order import MemoryOrder
from kernelwise.graph.layout.step_layouts import LayoutPair
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer


class LayoutPlan(NamedTuple):
    layouts: tuple[LayoutPair, ...]
    seconds: float  # leaves out the steps that have only one option
    exact: bool  # False if the graph was too wide for the solver to find the true minimum


class _BufferState(NamedTuple):
    primary: MemoryOrder | None  # the order that the buffer is written in
    copies: frozenset[MemoryOrder | None]


class _Uses(NamedTuple):
    """The steps that use a buffer, and the positions of their views of it."""

    writers: list[tuple[int, int]]
    readers: dict[int, list[int]]


class LayoutProblem:
    def __init__(
        self, steps: Sequence[Step], options: list[list[LayoutOption]], cache: CostCache
    ) -> None:
        self._steps, self._options, self._cache = steps, options, cache
        self._sizes = [len(each) for each in options]
        self._factors = [
            Factor((number,), np.array([option.seconds for option in each]))
            for number, each in enumerate(options)
        ]
        uses: dict[Buffer, _Uses] = defaultdict(lambda: _Uses([], defaultdict(list)))
        for number, step in enumerate(steps):
            for position, view in enumerate(step.outputs, start=len(step.inputs)):
                uses[view.buffer].writers.append((number, position))
            for position, view in enumerate(step.inputs):
                if view.buffer.role != "constant":  # which is converted once, ahead
                    uses[view.buffer].readers[number].append(position)
        self._buffers = [
            (buffer, own, self._add_buffer(buffer, own)) for buffer, own in uses.items()
        ]

    def _add_buffer(self, buffer: Buffer, uses: _Uses) -> dict[_BufferState, int]:
        """Adds a buffer's variable and its cost tables. Returns the index of each state."""
        written = [[option.orders[at] for option in self._options[n]] for n, at in uses.writers]
        read = [
            [frozenset([option.orders[at] for at in positions]) for option in self._options[n]]
            for n, positions in uses.readers.items()
        ]
        required = {None} if buffer.role == "result" else set()
        wanted = dict.fromkeys([*required, *(s for each in read for own in each for s in own)])
        most = len(required) + sum(map(len, uses.readers.values()))
        primaries = {own: self._primary(uses, own) for own in (written[0] if written else [None])}
        states = [
            _BufferState(primary, frozenset(copies))
            for primary in dict.fromkeys(primaries.values())
            for count in range(min(most, len(wanted)) + 1)
            for copies in combinations([s for s in wanted if s != primary], count)
            if required <= {primary, *copies}
        ]
        variable, convert = len(self._sizes), self._cache.conversion
        self._sizes.append(len(states))
        needed = {(primary, copy) for primary, copies in states for copy in copies}
        seconds = {ends: convert(buffer.whole, *ends) for ends in needed}
        unary = [sum(seconds[primary, copy] for copy in copies) for primary, copies in states]
        self._factors.append(Factor((variable,), np.array(unary, float)))
        for (number, at), each in zip(uses.writers, written, strict=True):
            part, first = self._steps[number].views[at], (number, at) == uses.writers[0]
            # The first writer decides the primary order. The others copy their parts into it.
            copying = {
                (own, to): inf if first and primaries[own] != to else convert(part, own, to)
                for own, to in product(set(each), set(primaries.values()))
                if own != to
            }
            table = [[copying.get((own, primary), 0) for primary, _ in states] for own in each]
            self._factors.append(Factor((number, variable), np.array(table, float)))
        held = [copies | {primary} for primary, copies in states]
        for number, sets in zip(uses.readers, read, strict=True):
            table = [[0 if own <= there else inf for there in held] for own in sets]
            self._factors.append(Factor((number, variable), np.array(table, float)))
        return {state: index for index, state in enumerate(states)}

    def _primary(self, uses: _Uses, first: MemoryOrder | None) -> MemoryOrder | None:
        return first and primary_order(first, [self._steps[n].views[at] for n, at in uses.writers])

    def _values(self, picks: Sequence[int]) -> list[int]:
        """Every variable's value, given the steps'."""
        taken = [each[pick].orders for each, pick in zip(self._options, picks, strict=True)]
        values = list(picks)
        for buffer, uses, states in self._buffers:
            primary = self._primary(uses, next((taken[n][at] for n, at in uses.writers), None))
            copies = {taken[n][at] for n, positions in uses.readers.items() for at in positions}
            copies |= {None} if buffer.role == "result" else set()
            values.append(states[_BufferState(primary, frozenset(copies - {primary}))])
        return values

    def plan_for(self, picks: Sequence[int], exact: bool = True) -> LayoutPlan:
        """The plan in which each step takes the option with this index."""
        chosen = tuple(each[pick].pair for each, pick in zip(self._options, picks, strict=True))
        return LayoutPlan(chosen, elimination.total(self._factors, self._values(picks)), exact)

    def _allowed(self, keep: Callable[[LayoutOption], object]) -> list[list[int]]:
        """The indices of each step's options that pass `keep`, or of all if none does."""
        return [
            [n for n, option in enumerate(each) if keep(option)] or list(range(len(each)))
            for each in self._options
        ]

    def _within(self, family: str) -> list[list[int]]:
        return self._allowed(lambda option: family in option.families)

    def _cheapest(self, allowed: Sequence[Sequence[int]]) -> list[int]:
        each_step = zip(self._options, allowed, strict=True)
        return [min(own, key=lambda n: each[n].seconds) for each, own in each_step]

    def _minimise(self, penalties: Sequence[Factor], fallback: Sequence[int]) -> LayoutPlan:
        factors = [*self._factors, *penalties]
        values, exact = elimination.minimise(self._sizes, factors, self._values(fallback))
        return self.plan_for(values[: len(self._options)], exact)

    def greedy(self) -> LayoutPlan:
        """Each step in the layout that is fastest for it alone, whatever converting costs."""
        return self.plan_for(self._cheapest(self._allowed(lambda option: option.pure)))

    def single(self, family: str) -> LayoutPlan:
        """One layout throughout. The first and last steps may do the converting themselves."""
        allowed = self._within(family)
        sized = zip(allowed, self._sizes, strict=False)
        costs = ([0 if n in own else inf for n in range(size)] for own, size in sized)
        penalties = [Factor((number,), np.array(each, float)) for number, each in enumerate(costs)]
        return self._minimise(penalties, self._cheapest(allowed))

    def best(self) -> LayoutPlan:
        singles = [self._cheapest(self._within(family)) for family in FAMILIES]
        return self._minimise((), min(singles, key=lambda picks: self.plan_for(picks).seconds))
