"""Completes a call's task: its aliasing, a temporary for its result, and the caller's hints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.devices import SAME_START
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.settings import Settings

if TYPE_CHECKING:
    from kernelwise.tuning.task import Task


def mark_in_place(task: Task, overlaps: list[int]) -> bool:
    """Record which inputs alias the output exactly, given `devices.overlap` for each input.

    Returns True, and records nothing, if another kind of overlap means that a temporary is needed.
    """
    op, problem, _ = task
    shared = tuple([index for index, how in enumerate(overlaps) if how])
    if all(overlaps[index] == SAME_START and op.same_elements(problem, index) for index in shared):
        problem.in_place = shared
        return False
    return True


def temporary_like(out: Operand) -> Operand:
    order = shapes.order_by_stride(out.shape, out.strides, out.dtype.itemsize)
    return Operand(out.dtype, out.shape, shapes.dense_strides(out.shape, out.dtype.itemsize, order))


def with_hints(task: Task, current: Settings) -> Task:
    if current.data_hints:
        task.problem.data_hints = dict(current.data_hints)
    return task
