"""Packs weights into the panels that the microkernel reads: on each call, or once if constant."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple, cast

import numpy as np

from kernelwise import _kwnative
from kernelwise.backends.cpu.gemm.shapes import Product
from kernelwise.backends.cpu.sweep.plan import sweep_launch
from kernelwise.core import settings
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.shapes import dense_strides
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.kernels import huge_pages
from kernelwise.core.kernels.memoise import cached_from_constants
from kernelwise.core.kernels.plan import Launch, with_code
from kernelwise.core.kernels.problem import Problem
from kernelwise.core.system.float_mode import flush_in_place


class WeightAxis(NamedTuple):
    extent: int = 1
    stride: int = 0  # bytes


class Weights(NamedTuple):
    """An array of weights, seen as one B matrix for each group."""

    columns: WeightAxis
    depth: tuple[WeightAxis, ...]
    groups: WeightAxis = WeightAxis()
    start: int = 0  # bytes into the array


class Packing(NamedTuple):
    """Launches that read weights from slot 0, and fill `size` bytes of slot 1."""

    launches: Sequence[Launch] = ()
    size: int = 0


@lru_cache(maxsize=1024)
def pack_panels(read: Expr, weights: Weights, width: int, at: int, threads: int) -> Packing:
    """Packs from byte `at` on, in the order group, panel, depth, column.

    The last panel overlaps the one before, if need be. If there are fewer columns than `width`,
    the one panel has two overlapping halves.
    """
    (count, stride), depth, groups, start = weights
    shape = (groups.extent, ceil_div(count, width), *(axis.extent for axis in depth), width)
    strides = (groups.stride, stride * width, *(axis.stride for axis in depth), stride)
    runs = [(count // width, 0, 0), (int(bool(count % width)), count - width, count // width)]
    if count < width:
        shape, runs = (*shape[:-1], 2, width // 2), [(1, 0, 0)]
        strides = (*strides[:-1], (count - width // 2) * stride, stride)
    packed, launches = dense_strides(shape, read.dtype.itemsize), []
    for panels, first_column, first_panel in runs:
        if panels and prod(shape):
            sweep = Sweep(read, (shape[0], panels, *shape[2:]), (strides, packed))
            places = [(0, start + first_column * stride), (1, at + first_panel * packed[1])]
            launches.append(sweep_launch(sweep, places, threads))
    return Packing(launches, prod(shape) * read.dtype.itemsize)


def packed_once(
    problem: Problem, dtype: np.dtype, recipe: Hashable, make: Callable[[], np.ndarray]
) -> np.ndarray:
    """The problem's constant weight, as `make` packs it in `dtype`. Plans share the array."""
    flushes = problem.flushes and dtype.kind == "f"

    def packed() -> np.ndarray:
        array = make()
        if flushes:
            flush_in_place(array.view(dtype))
        return array

    return cached_from_constants([problem.detail.weight], (recipe, flushes), packed)


def supply(
    problem: Problem, packing: Packing, dtype: np.dtype, slot: int
) -> tuple[tuple[Launch, ...], np.ndarray | int]:
    """Turns a `Packing` into the launches that open a plan, and the plan's extra for `slot`.

    A constant weight is packed at once. Any other is packed into a workspace on each call.
    """
    (launches, size), weight = packing, problem.detail.weight
    if weight is None:
        moved = [s._replace(places=((1, s.places[0][1]), (slot, s.places[1][1]))) for s in launches]
        return tuple(moved), size
    launches = tuple(map(with_code, launches))

    def make() -> np.ndarray:
        program = _kwnative.Program(2, (), (), launches, 1, False)
        return cast(np.ndarray, program(weight, huge_pages.allocate(size)))

    # The code's owner is part of the key, so that no other code can reuse its address.
    key = size, *((s.function, s.places, s.parameters, s.units, s.owner) for s in launches)
    return (), packed_once(problem, dtype, key, make)


def supply_panels(
    problem: Problem, product: Product, width: int, slot: int
) -> tuple[tuple[Launch, ...], np.ndarray | int]:
    """`supply` for a product's B. Every plan that asks for this width gets the same array."""
    across, along = (WeightAxis(x.extent, x.strides[1]) for x in (product.columns, product.depth))
    # The thread count shapes the launches, which name the array, so it is not the candidate's.
    threads, read = settings.current().threads, product.read(1, 0)
    packing = pack_panels(read, Weights(across, (along,)), width, 0, threads)
    return supply(problem, packing, read.dtype, slot)
