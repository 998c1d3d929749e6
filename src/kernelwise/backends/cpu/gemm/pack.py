"""Packs weights into the panels that a register tile reads, on each call or once ahead."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np

from kernelwise import _kwnative
from kernelwise.backends.cpu.sweep.plan import sweep_launch
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.shapes import dense_strides
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.kernels.derived import derived
from kernelwise.core.kernels.plan import Launch, workspace_spec

Extent = tuple[int, int]  # with the stride, in bytes


@lru_cache(maxsize=1024)
def packing(
    read: Expr,
    start: int,
    groups: Extent,
    columns: Extent,
    depth: tuple[Extent, ...],
    width: int,
    at: int,
    threads: int,
) -> tuple[Sequence[Launch], int]:
    """Launches from slot 0 to `at` bytes into slot 1, and the bytes that they fill.

    The order is group, panel, depth, column. The last panel overlaps the one before, if need be.
    If there are fewer columns than `width`, the one panel has two overlapping halves.
    """
    count, stride = columns
    shape = (groups[0], ceil_div(count, width), *(extent for extent, _ in depth), width)
    strides = (groups[1], stride * width, *(step for _, step in depth), stride)
    runs = [(count // width, 0, 0), (int(bool(count % width)), count - width, count // width)]
    if count < width:
        shape, runs = (*shape[:-1], 2, width // 2), [(1, 0, 0)]
        strides = (*strides[:-1], (count - width // 2) * stride, stride)
    packed, launches = dense_strides(shape, read.dtype.itemsize), []
    for panels, first_column, first_panel in runs:
        if panels and prod(shape):
            sweep = Sweep(read, (shape[0], panels, *shape[2:]), (strides, packed))
            launches.append(
                sweep_launch(
                    sweep,
                    [(0, start + first_column * stride), (1, at + first_panel * packed[1])],
                    threads,
                )
            )
    return launches, prod(shape) * read.dtype.itemsize


def supply(
    launches: Sequence[Launch], size: int, weight: np.ndarray | None, slot: int
) -> tuple[tuple[Launch, ...], np.ndarray | int]:
    """The launches to put first in a plan, and its extra for `slot`, given those of `packing`."""
    if weight is not None:
        # The code's owner is part of the recipe, so that its address cannot become another's.
        recipe = (
            size,
            *(
                (step.function, step.places, step.parameters, step.units, step.owner)
                for step in launches
            ),
        )
        program = 1, (), (workspace_spec(size),), tuple(launches), 1, False
        return (), derived([weight], recipe, lambda: _kwnative.Program(*program)(weight))
    moved = [
        step._replace(places=((1, step.places[0][1]), (slot, step.places[1][1])))
        for step in launches
    ]
    return tuple(moved), size
