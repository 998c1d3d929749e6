"""Joins the steps' plans into one native program."""

from collections.abc import Sequence
from typing import Any

from kernelwise import _kwnative
from kernelwise.core.dtypes import uint8
from kernelwise.core.plan import Launch, Place, Plan, array_spec
from kernelwise.graph import arena
from kernelwise.graph.fusion import Step
from kernelwise.graph.views import Buffer, View


def link(
    steps: Sequence[Step],
    plans: Sequence[Plan],
    input_count: int,
    results: Sequence[Buffer],
    has_out: bool,
    several: bool,
) -> _kwnative.Program:
    """The program takes the inputs, then `out` if there is one. It gives a tuple if `several`."""
    buffers = dict.fromkeys(view.buffer for step in steps for view in step.inputs)
    constants = [buffer for buffer in buffers if buffer.role == "constant"]
    offsets, arena_bytes = arena.place(steps)

    in_slots = [*results, *constants] if has_out else [*constants, *results]
    slots = {buffer: input_count + index for index, buffer in enumerate(in_slots)}
    allocations = [] if has_out else [array_spec(buffer.operand) for buffer in results]
    arena_slot = input_count + len(in_slots)
    if offsets:
        allocations.append((uint8, (arena_bytes,), (1,)))
    status_slot = arena_slot + bool(offsets)

    def place(view: View, offset: int, as_array: bool) -> Place:
        buffer = view.buffer
        slot = buffer.index if buffer.role == "input" else slots.get(buffer, arena_slot)
        start = offsets.get(buffer, 0) + view.offset + offset
        return (slot, start, (view.dtype, view.shape, view.strides)) if as_array else (slot, start)

    def relocated(launch: Launch, step: Step) -> Launch:
        views, as_arrays = (*step.inputs, step.output), callable(launch.function)
        places = [
            place(views[slot], offset, as_arrays) if slot < len(views) else (status_slot, 0)
            for slot, offset, *_ in launch.places
        ]
        return launch._replace(places=tuple(places))

    launches = [
        relocated(launch, step)
        for step, plan in zip(steps, plans, strict=True)
        for launch in plan.launches
    ]
    returned: Any = tuple(slots[buffer] for buffer in results)
    return _kwnative.Program(
        input_count + has_out,
        tuple(buffer.array for buffer in constants if buffer.array is not None),
        tuple(allocations),
        tuple(launches),
        returned if several else returned[0],
        True,
    )
