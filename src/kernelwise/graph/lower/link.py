"""Joins the steps' plans into one program."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from kernelwise.core.arrays.devices import HOST, Device
from kernelwise.core.arrays.dtypes import uint8
from kernelwise.core.errors import ArgumentError
from kernelwise.core.kernels.plan import (
    STATUS,
    Launch,
    Place,
    Plan,
    array_spec,
    with_code,
    workspace_spec,
)
from kernelwise.graph.lower import arena
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer, View, constant_buffer, new_buffer
from kernelwise.runtime import counters, program_cache


def _extra(extra: np.ndarray | int) -> View:
    if not isinstance(extra, np.ndarray):
        return new_buffer("temporary", uint8, (extra,)).whole
    return constant_buffer(extra).whole


def _labelled(launch: Launch, step: Step) -> Launch:
    """The label joins only here, so that it has no part in a step's code or its tuning."""
    if step.expr or (label := step.call.label) is None:
        return launch
    if launch.failure:
        return launch._replace(failure=partial(cast(Any, launch.failure), label))
    if not callable(function := launch.function):
        return launch

    def run(*arrays: Any) -> None:
        try:
            function(*arrays)
        except ArgumentError as error:
            raise counters.labelled_error(step.op.name, str(error), label) from None

    return launch._replace(function=run)


def link(
    steps: Sequence[Step],
    plans: Sequence[Plan],
    input_count: int,
    results: Sequence[Buffer],
    has_out: bool,
    returns_tuple: bool,
    site: Device,
    finish: Callable[[], tuple[Any, ...]] = tuple,
) -> Callable[..., Any]:
    """The program takes the inputs, then `out` if there is one.

    For symbolic sizes, `finish` gives its formulas and tallies once all guards have been recorded.
    """
    # A plan's extras become buffers like any other, which its step alone uses.
    extras = [map(_extra, plan.extras) for plan in plans]
    operands = [(*step.views, *own) for step, own in zip(steps, extras, strict=True)]
    buffers = [[view.buffer for view in views] for views in operands]
    constants = list(
        dict.fromkeys(b for own in buffers for b in own if b.role in ("constant", "sizes"))
    )
    offsets, arena_bytes = arena.place(buffers)

    in_slots = [*results, *constants] if has_out else [*constants, *results]
    slots = {buffer: input_count + index for index, buffer in enumerate(in_slots)}
    allocations = [] if has_out else [array_spec(buffer.operand) for buffer in results]
    arena_slot = input_count + len(in_slots)
    if offsets:
        allocations.append(workspace_spec(arena_bytes))

    def place(view: View, offset: int, as_array: bool) -> Place:
        buffer = view.buffer
        slot = buffer.index if buffer.role == "input" else slots.get(buffer, arena_slot)
        start = offsets.get(buffer, 0) + view.offset + offset
        return (slot, start, (view.dtype, view.shape, view.strides)) if as_array else (slot, start)

    launches = []
    for step, views, plan in zip(steps, operands, plans, strict=True):
        for launch in plan.launches:
            as_arrays, old = callable(launch.function), launch.places
            places = [p if p == STATUS else place(views[p[0]], p[1], as_arrays) for p in old]
            launches.append(_labelled(with_code(launch), step)._replace(places=tuple(places)))
    # A program that is planned after a warm start then keeps no second copy of the weights.
    shared = program_cache.shared if site is HOST else np.asarray
    returned: Any = tuple(slots[buffer] for buffer in results)
    return site.program(
        input_count + has_out,
        tuple(
            buffer.sizes if buffer.array is None else shared(buffer.array) for buffer in constants
        ),
        tuple(allocations),
        tuple(launches),
        returned if returns_tuple else returned[0],
        True,
        *finish(),
    )
