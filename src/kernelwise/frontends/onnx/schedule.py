"""Decides where a block is cut into regions, each of which becomes one graph.

A graph needs every shape as a formula of its inputs' shapes. So a block is cut after a value that
depends on data and decides a shape, and the next region takes that value as sizes. It is also cut
around what no graph expresses: a loop, a branch on data, or a step in Python.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import numpy as np

from kernelwise.frontends.onnx.instructions import Block, Branch, Computation, Instruction


def _static_inputs(step: Computation) -> list[str]:
    return [name for n, name in enumerate(step.inputs) if name and n in step.operator.static_inputs]


def _read_inputs(step: Computation) -> list[str]:
    unread = step.operator.unread_inputs
    return [name for n, name in enumerate(step.inputs) if name and n not in unread]


def _may_be_static(step: Computation) -> bool:
    return not (step.measures or step.operator.defers)


def _static_outputs_if_inlined(branch: Branch, is_static: Callable[[str], bool]) -> set[str] | None:
    """None if it cannot be part of a graph, because it branches on data or must itself be cut."""
    inner = set[str]()

    def known(name: str) -> bool:
        return name in inner or is_static(name)

    if not known(branch.inputs[0]):
        return None
    for step in (step for block in branch.blocks for step in block.instructions):
        if isinstance(step, Computation) and all(map(known, _static_inputs(step))):
            if _may_be_static(step) and all(map(known, _read_inputs(step))):
                inner.update(step.outputs)
        elif (
            isinstance(step, Branch)
            and (outputs := _static_outputs_if_inlined(step, known)) is not None
        ):
            inner.update(outputs)
        else:
            return None
    triples = zip(branch.outputs, *(block.outputs for block in branch.blocks), strict=True)
    return {name for name, *given in triples if all(map(known, given))}


class Stage(NamedTuple):
    """A region's contents, and the steps of control flow that run before it."""

    before: list[Instruction]
    instructions: list[Instruction]
    sizes: dict[str, str]  # each with the label of a node that needs it


class Schedule:
    """A value is static if it is known, as numbers or formulas, while a graph is being built.

    Regions are numbered from 0, and `stages` has one for each. `home` is the region that computes a
    value for later ones. A static value is also computed again wherever it decides a shape.
    """

    def __init__(
        self, block: Block, constants: Container[str], dtypes: Mapping[str, np.dtype]
    ) -> None:
        self._constants, self._dtypes, self._steps = constants, dtypes, block.instructions
        self._maker: dict[str, int] = {}  # the position of the instruction, if it is in a graph
        self._first: dict[str, int] = defaultdict(int)  # the first region that can have each value
        self._static_from: dict[str, int] = {}  # the first region in which it can be static
        self._sizes: dict[str, str] = {}  # the static values that are passed on, with a label
        self._from_sizes: set[str] = set()  # those, and the static values that follow from them
        # For each position, the inputs that must be static: always, and for a static output.
        self._needs: dict[int, list[str]] = {}
        self._needs_if_static: dict[int, list[str]] = {}
        self._before: dict[int, int] = {}  # the region that each step of control flow precedes
        for position, step in enumerate(self._steps):
            self._classify(position, step)
        last = max([0, *self._before.values(), *(self._first[name] for name in block.outputs)])
        self.stages = [Stage([], [], {}) for _ in range(last + 1)]
        self.home: dict[str, int] = {}
        self._assign(dict.fromkeys(block.outputs, last))

    def _is_static(self, name: str) -> bool:
        return name in self._constants or name in self._static_from

    def _ready(self, step: Instruction, static: list[str]) -> int:
        return max(
            [0, *(self._first[name] for name in step.inputs)]
            + [self._static_from.get(name, 0) for name in static]
        )

    def _derive(self, position: int, inputs: list[str], outputs: Container[str]) -> None:
        step = self._steps[position]
        self._needs_if_static[position] = inputs
        names = [name for name in step.outputs if name and name in outputs]
        self._static_from.update(dict.fromkeys(names, self._ready(step, inputs)))
        if not self._from_sizes.isdisjoint(inputs):
            self._from_sizes.update(names)

    def _make_static(self, name: str, label: str) -> None:
        """Integer arithmetic is followed back to its start, so that one cut serves all its uses."""
        pending, arithmetic = [name], {}
        while pending:
            if self._is_static(name := pending.pop()) or self._maker.get(name) in arithmetic:
                continue
            step = self._steps[self._maker[name]] if name in self._maker else None
            if (
                isinstance(step, Computation)
                and step.operator.folds_sizes
                and all(self._dtypes[each].kind in "biu" for each in _read_inputs(step))
            ):
                arithmetic[self._maker[name]] = _read_inputs(step)
                pending += _read_inputs(step)
            else:
                self._static_from[name] = self._first[name] + (step is not None)
                self._sizes[name] = label
                self._from_sizes.add(name)
        for position, inputs in sorted(arithmetic.items()):
            self._derive(position, inputs, self._steps[position].outputs)

    def _classify(self, position: int, step: Instruction) -> None:
        """Find the first region in which the step can run, and whether its outputs are static."""
        if isinstance(step, Computation):
            needs, read, facts = _static_inputs(step), _read_inputs(step), step.operator
            for name in needs:
                self._make_static(name, step.label)
            # Where the builder has no formula, each size would be planned apart. A cut is better.
            folds = facts.folds_sizes or facts.moves_data or self._from_sizes.isdisjoint(read)
            if folds and _may_be_static(step) and all(map(self._is_static, read)):
                self._derive(position, read, step.outputs)
        elif (
            isinstance(step, Branch)
            and (static := _static_outputs_if_inlined(step, self._is_static)) is not None
        ):
            needs = [*filter(self._is_static, step.inputs)]
            self._derive(position, needs, static)
        else:
            self._before[position] = region = max(
                [
                    0,
                    *(
                        self._first[x] + (x in self._maker or x in self._constants)
                        for x in step.inputs
                    ),
                ]
            )
            self._first.update(dict.fromkeys(filter(None, step.outputs), region))
            return
        self._needs[position] = needs
        self._first.update(dict.fromkeys(filter(None, step.outputs), self._ready(step, needs)))
        self._maker.update(dict.fromkeys(filter(None, step.outputs), position))

    def _assign(self, due: dict[str, int]) -> None:
        """Put each instruction in the last region that will do, where it can fuse with its readers.

        `due` has the first region by whose end each value is needed.
        """
        static_in: dict[int, set[int]] = defaultdict(set)

        def need(name: str, region: int) -> None:
            due[name] = min(region, due.get(name, region))

        for position, step in reversed(list(enumerate(self._steps))):
            wanted = [due[name] for name in step.outputs if name and name in due]
            if position in self._before:
                if wanted:
                    self.stages[self._before[position]].before.append(step)
                    for name in step.inputs:
                        need(name, self._before[position] - 1)
                continue
            if wanted:
                self.home.update(dict.fromkeys(filter(None, step.outputs), min(wanted)))
            for region in sorted(static_in[position].union(sorted(wanted)[:1])):
                self.stages[region].instructions.append(step)
                needs = self._needs_if_static if region in static_in[position] else self._needs
                for name in step.inputs:
                    if name not in needs[position] or name in self._constants:
                        need(name, region)
                    elif name in self._sizes:
                        self.stages[region].sizes[name] = self._sizes[name]
                        need(name, self._first[name])
                    else:
                        static_in[self._maker[name]].add(region)
        for stage in self.stages:
            stage.before.reverse()
            stage.instructions.reverse()
