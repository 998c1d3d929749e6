"""States the choice of all modes together as cost tables, and solves it.

Each step is a variable over its choices. So is each buffer, over its states: the storage that it
is written in, and the set of those that it is converted to. A reader may take any in the set, so a
conversion is charged once however many steps share it, and no table has more than two variables.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import combinations, product
from math import inf
from typing import NamedTuple

import numpy as np

from kernelwise.graph.layout import elimination
from kernelwise.graph.layout.apply_layouts import home_of
from kernelwise.graph.layout.choices import FAMILIES, Choice, Pricer
from kernelwise.graph.layout.elimination import Factor
from kernelwise.graph.layout.modes import Mode
from kernelwise.graph.layout.storage import Storage
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer


class Solved(NamedTuple):
    modes: tuple[Mode, ...]
    seconds: float  # but for steps that have no choice
    exact: bool


class _State(NamedTuple):
    home: Storage | None
    copies: frozenset[Storage | None]


class _Uses(NamedTuple):
    """The steps that use a buffer, and the positions of their views of it."""

    writers: list[tuple[int, int]]
    readers: dict[int, list[int]]


class Puzzle:
    def __init__(
        self, steps: Sequence[Step], choices: Sequence[Sequence[Choice]], pricer: Pricer
    ) -> None:
        self._steps, self._choices, self._pricer = steps, choices, pricer
        self._sizes = [len(each) for each in choices]
        self._factors = [
            Factor((number,), np.array([choice.seconds for choice in each]))
            for number, each in enumerate(choices)
        ]
        uses: dict[Buffer, _Uses] = defaultdict(lambda: _Uses([], defaultdict(list)))
        for number, step in enumerate(steps):
            for position, view in enumerate(step.outputs, start=len(step.inputs)):
                uses[view.buffer].writers.append((number, position))
            for position, view in enumerate(step.inputs):
                if view.buffer.role != "constant":  # which is converted once, ahead
                    uses[view.buffer].readers[number].append(position)
        self._buffers = [(buffer, own, self._add(buffer, own)) for buffer, own in uses.items()]

    def _add(self, buffer: Buffer, uses: _Uses) -> dict[_State, int]:
        written = [[choice.storages[at] for choice in self._choices[n]] for n, at in uses.writers]
        read = [
            [frozenset([choice.storages[at] for at in positions]) for choice in self._choices[n]]
            for n, positions in uses.readers.items()
        ]
        required = {None} if buffer.role == "result" else set()
        wanted = dict.fromkeys([*required, *(s for each in read for own in each for s in own)])
        most = len(required) + sum(map(len, uses.readers.values()))
        homes = {own: self._home(uses, own) for own in (written[0] if written else [None])}
        states = [
            _State(home, frozenset(copies))
            for home in dict.fromkeys(homes.values())
            for count in range(min(most, len(wanted)) + 1)
            for copies in combinations([s for s in wanted if s != home], count)
            if required <= {home, *copies}
        ]
        variable, convert = len(self._sizes), self._pricer.conversion
        self._sizes.append(len(states))
        costs = {
            pair: convert(buffer.whole, *pair)
            for pair in {(home, copy) for home, copies in states for copy in copies}
        }
        unary = [sum(costs[home, copy] for copy in copies) for home, copies in states]
        self._factors.append(Factor((variable,), np.array(unary, float)))
        for (number, at), each in zip(uses.writers, written, strict=True):
            part, first = self._steps[number].views[at], (number, at) == uses.writers[0]
            copying = {
                (own, home): inf if first and homes[own] != home else convert(part, own, home)
                for own, home in product(set(each), set(homes.values()))
                if own != home
            }
            table = [[copying.get((own, home), 0) for home, _ in states] for own in each]
            self._factors.append(Factor((number, variable), np.array(table, float)))
        held = [copies | {home} for home, copies in states]
        for number, sets in zip(uses.readers, read, strict=True):
            table = [[0 if own <= there else inf for there in held] for own in sets]
            self._factors.append(Factor((number, variable), np.array(table, float)))
        return {state: index for index, state in enumerate(states)}

    def _home(self, uses: _Uses, first: Storage | None) -> Storage | None:
        return first and home_of(first, [self._steps[n].views[at] for n, at in uses.writers])

    def _values(self, picks: Sequence[int]) -> list[int]:
        """Every variable's value, given the steps'."""
        taken = [each[pick].storages for each, pick in zip(self._choices, picks, strict=True)]
        values = list(picks)
        for buffer, uses, states in self._buffers:
            home = self._home(uses, next((taken[n][at] for n, at in uses.writers), None))
            copies = {taken[n][at] for n, positions in uses.readers.items() for at in positions}
            copies |= {None} if buffer.role == "result" else set()
            values.append(states[_State(home, frozenset(copies - {home}))])
        return values

    def solved(self, picks: Sequence[int], exact: bool = True) -> Solved:
        """With these choices, by number."""
        chosen = tuple(each[pick].mode for each, pick in zip(self._choices, picks, strict=True))
        return Solved(chosen, elimination.total(self._factors, self._values(picks)), exact)

    def _allowed(self, keep: Callable[[Choice], object]) -> list[list[int]]:
        """A step that has no such choice may take any."""
        return [
            [n for n, choice in enumerate(each) if keep(choice)] or list(range(len(each)))
            for each in self._choices
        ]

    def _within(self, family: str) -> list[list[int]]:
        return self._allowed(lambda choice: family in choice.families)

    def _cheapest(self, allowed: Sequence[Sequence[int]]) -> list[int]:
        return [
            min(own, key=lambda n: each[n].seconds)
            for each, own in zip(self._choices, allowed, strict=True)
        ]

    def _minimised(self, bars: Sequence[Factor], fallback: Sequence[int]) -> Solved:
        values, exact = elimination.minimise(
            self._sizes, [*self._factors, *bars], self._values(fallback)
        )
        return self.solved(values[: len(self._choices)], exact)

    def greedy(self) -> Solved:
        """Each step in the layout that is fastest for it alone, whatever converting costs."""
        return self.solved(self._cheapest(self._allowed(lambda choice: choice.pure)))

    def single(self, family: str) -> Solved:
        """One layout throughout. The first and last steps may do the converting themselves."""
        allowed = self._within(family)
        bars = [
            Factor(
                (number,),
                np.array([0 if n in own else inf for n in range(self._sizes[number])], float),
            )
            for number, own in enumerate(allowed)
        ]
        return self._minimised(bars, self._cheapest(allowed))

    def best(self) -> Solved:
        singles = [self._cheapest(self._within(family)) for family in FAMILIES]
        return self._minimised((), min(singles, key=lambda picks: self.solved(picks).seconds))
