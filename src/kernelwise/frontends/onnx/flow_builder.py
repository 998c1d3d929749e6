"""Turns a model's blocks into regions, and into the control flow that calls them."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.frontends.onnx.flow import Flow, PythonCall, RegionCall
from kernelwise.frontends.onnx.instructions import Block, Branch, Instruction, Loop, PythonStep
from kernelwise.frontends.onnx.loaded_graph import Region
from kernelwise.frontends.onnx.python_steps import STACK
from kernelwise.frontends.onnx.schedule import Schedule, Stage
from kernelwise.runtime.control_flow import BRANCH, CALL, LOOP, MOVE, NOTHING

Registers = ChainMap[str, int]


class _Steps:
    """The steps of one block. It frees each of its own registers after the last use."""

    def __init__(self, registers: Registers) -> None:
        self.registers = registers
        self._steps: list[tuple[Any, ...]] = []
        self._last_use: dict[int, int] = {}

    def read(self, names: Iterable[str]) -> tuple[int, ...]:
        """The registers, which the next step that is added reads."""
        numbers = tuple(self.registers[name] for name in names)
        self._last_use.update(dict.fromkeys(numbers, len(self._steps)))
        return numbers

    def add(self, *step: Any) -> None:
        self._steps.append(step)

    def finish(self, results: Container[int]) -> tuple[tuple[Any, ...], ...]:
        own, freed = set(self.registers.maps[0].values()), defaultdict(list)
        for number, position in self._last_use.items():
            if number in own and number not in results and position < len(self._steps) - 1:
                freed[position].append(number)
        block = []
        for position, step in enumerate(self._steps):
            block.append(step)
            if numbers := freed[position]:
                block.append((MOVE, (NOTHING,) * len(numbers), tuple(numbers)))
        return tuple(block)


class _FlowBuilder:
    def __init__(self, constants: Container[str], declared: Mapping[str, np.dtype]) -> None:
        self._constants, self._dtypes = constants, declared
        self._numbers = count()
        self.regions: list[Region] = []
        self.callees: list[RegionCall | PythonCall] = []

    def new_registers(self, amount: int) -> tuple[int, ...]:
        return tuple(next(self._numbers) for _ in range(amount))

    def define(self, registers: Registers, names: Sequence[str]) -> tuple[int, ...]:
        numbers = tuple(next(self._numbers) if name else NOTHING for name in names)
        registers.update(pair for pair in zip(names, numbers, strict=True) if pair[0])
        return numbers

    def _call(self, steps: _Steps, callee: RegionCall | PythonCall, *operands: Any) -> None:
        steps.add(CALL, len(self.callees), *operands)
        self.callees.append(callee)

    def _branch(self, steps: _Steps, branch: Branch, new: Container[str]) -> None:
        condition, *_ = steps.read(self._run_time_inputs(branch))
        targets, blocks = self.define(steps.registers, branch.outputs), []
        for block in branch.blocks:
            must_be_new = [name in new for name in branch.outputs]
            inner, results = self.block(block, steps.registers, must_be_new)
            blocks.append((*inner, (MOVE, results, targets)))
        steps.add(BRANCH, branch.label, condition, *blocks)

    def _loop(self, steps: _Steps, loop: Loop) -> None:
        registers, body = steps.registers.new_child(), loop.body
        counter, *carried = self.define(registers, body.inputs)
        steps.add(MOVE, steps.read(loop.inputs[1 : len(body.inputs)]), tuple(carried))
        inner, results = self.block(body, registers, [False] * len(body.outputs))
        collected = self.new_registers(len(results) - len(carried))
        inner += ((MOVE, results, (*carried, *collected)),)
        trips, *_ = steps.read(self._run_time_inputs(loop))
        *finals, target = self.define(steps.registers, loop.outputs)
        steps.add(LOOP, loop.label, trips, carried[0], counter, inner, collected, target)
        steps.add(MOVE, tuple(carried[1:]), tuple(finals))

    def _run_time_inputs(self, step: Instruction) -> list[str]:
        """A block's regions read the constants themselves."""
        own = len(step.body.inputs) if isinstance(step, Loop) else 1
        own = len(step.inputs) if isinstance(step, PythonStep) else own
        return [x for n, x in enumerate(step.inputs) if n < own or x not in self._constants]

    def _control_step(self, steps: _Steps, step: Instruction, new: Container[str]) -> None:
        if isinstance(step, Branch):
            self._branch(steps, step, new)
        elif isinstance(step, Loop):
            self._loop(steps, step)
        elif isinstance(step, PythonStep):
            inputs = steps.read(step.inputs)
            self._call(steps, step.call, inputs, (), self.define(steps.registers, step.outputs))

    def _arrays(self, stage: Stage, results: Iterable[str]) -> tuple[str, ...]:
        made = {"", *stage.sizes, *(x for step in stage.instructions for x in step.outputs)}
        read = [*(name for step in stage.instructions for name in step.inputs), *results]
        return tuple(x for x in dict.fromkeys(read) if x not in made and x not in self._constants)

    def _region(
        self,
        steps: _Steps,
        stage: Stage,
        results: Sequence[tuple[str, np.dtype | None]],
        targets: tuple[int, ...],
    ) -> None:
        arrays, sizes = self._arrays(stage, dict(results)), tuple(stage.sizes)
        labelled = tuple(zip(steps.read(sizes), stage.sizes.values(), strict=True))
        callee = RegionCall(len(self.regions), arrays, sizes)
        # A count is the only size that the model itself does not declare.
        typed = tuple((name, self._dtypes.get(name, dtypes.int64)) for name in sizes)
        self.regions.append(Region(stage.instructions, arrays, typed, tuple(results)))
        self._call(steps, callee, steps.read(arrays), labelled, targets)

    def _exports(self, schedule: Schedule, outputs: Sequence[str]) -> list[dict[str, None]]:
        """For each region, the values that it must leave in registers for later ones."""
        exports: list[dict[str, None]] = [{} for _ in schedule.stages]
        for number, stage in reversed(list(enumerate(schedule.stages))):
            given = [name for step in stage.before for name in self._run_time_inputs(step)]
            read = outputs if stage is schedule.stages[-1] else ()
            for name in (*given, *stage.sizes, *self._arrays(stage, read), *read):
                if schedule.home.get(name, number) < number:
                    exports[schedule.home[name]][name] = None
                elif name in given and name in self._constants:
                    exports[number - 1][name] = None
        return exports

    def block(
        self,
        block: Block,
        outer: Registers,
        must_be_new: Sequence[bool],
        schedule: Schedule | None = None,
    ) -> tuple[tuple[tuple[Any, ...], ...], tuple[int, ...]]:
        """Its steps, and its results' registers. `schedule` is given for the model itself.

        A result that must be new shares memory with no input, constant or other result.
        """
        is_model = schedule is not None
        schedule = schedule or Schedule(block, self._constants, self._dtypes)
        steps, exports = _Steps(outer.new_child()), self._exports(schedule, block.outputs)
        new = {name for name, flag in zip(block.outputs, must_be_new, strict=True) if flag}
        unclaimed = set[str]()  # new arrays that are in registers
        for stage, names in zip(schedule.stages, exports, strict=True):
            for step in stage.before:
                self._control_step(steps, step, new)
                stacks = isinstance(step, PythonStep) and step.function == STACK
                unclaimed.update(step.outputs if stacks or isinstance(step, Branch) else ())
            if names:
                targets = self.define(steps.registers, [*names])
                self._region(steps, stage, [(name, None) for name in names], targets)
                unclaimed.update(names)

        results, computed = [], {}
        for name, flag in zip(block.outputs, must_be_new, strict=True):
            dtype = self._dtypes[name] if is_model else None
            rounds = dtype is not None and dtypes.is_narrow_float(dtype)
            # An outer block's copy of a constant may have been freed by now.
            at_hand = name in steps.registers and name not in self._constants
            if at_hand and (not flag or (name in unclaimed and not rounds)):
                results.append(steps.registers[name])
                unclaimed -= {name} if flag else set()
            else:
                results += self.new_registers(1)
                computed[results[-1]] = name, dtype
        if computed:
            self._region(steps, schedule.stages[-1], [*computed.values()], tuple(computed))
        return steps.finish(results), tuple(results)


def build_flow(
    model: Block, constants: Container[str], declared: Mapping[str, np.dtype]
) -> tuple[Flow | None, list[Region]]:
    """There is no flow if the model is one graph. `declared` has the dtype of each value."""
    schedule = Schedule(model, constants, declared)
    (first, *others) = schedule.stages
    if not (others or first.before or first.sizes):
        return None, []
    builder, registers = _FlowBuilder(constants, declared), ChainMap({"": NOTHING})
    builder.define(registers, model.inputs)
    block, results = builder.block(model, registers, [True] * len(model.outputs), schedule)
    (used,) = builder.new_registers(1)
    return Flow(used, block, results, tuple(builder.callees)), builder.regions
