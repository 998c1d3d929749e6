"""Packs a constant int8 weight into panels. A step is four inputs, and takes a word per column."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.integer import saturation
from kernelwise.core.arrays.dtypes import int8, int32, int64, uint8
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.kernels import huge_pages
from kernelwise.core.kernels.memoise import cached_from_constants
from kernelwise.ops.integer_products import STEP


class Header(NamedTuple):
    """It opens the packed array. All fields but `run` are where a part starts, in bytes."""

    run: int  # see `saturation`
    panels: int  # each is its columns' sums, and then its steps unless all of them are listed
    list_starts: int  # for each tap of each panel, its first listed step; then their count
    listed_places: int  # which of its tap's steps each one is
    listed_steps: int

    @staticmethod
    def of(packed: np.ndarray) -> Header:
        return Header(*packed[:CACHE_LINE].view(int64)[: len(Header._fields)].tolist())


def _panels(weight: np.ndarray, groups: int, width: int) -> np.ndarray:
    """An int32 array of (panels, 1 + steps, width). Each group starts a new panel."""
    outputs = len(weight) // groups
    rows = np.moveaxis(weight, 1, -1).reshape(groups, outputs, -1)
    if outputs % width:
        rows = np.pad(rows, ((0, 0), (0, -outputs % width), (0, 0)))
    steps = rows.reshape(-1, width, rows.shape[-1] // STEP, STEP)
    panels = np.empty((len(steps), 1 + steps.shape[2], width), int32)
    panels[:, 0] = rows.sum(-1, dtype=int32).reshape(-1, width)
    if steps.flags.c_contiguous:
        panels[:, 1:] = steps.view(int32)[..., 0].mT
    else:
        for byte in range(STEP):  # NumPy is slow to copy along an axis as short as a step.
            panels.view(int8)[:, 1:, byte::STEP] = steps[..., byte].mT
    return panels


def _with_unsafe_steps_listed(panels: np.ndarray, tap_steps: int) -> tuple[int, list[np.ndarray]]:
    steps = panels[:, 1:]
    taps = np.ascontiguousarray(steps).view(int8).reshape(-1, tap_steps, steps.shape[-1] * STEP)
    run = saturation.choose_run(taps)
    if run == saturation.EXACT:
        return run, [panels]
    leaves = saturation.unsafe_steps(taps, run) if run else np.ones(taps.shape[:2], bool)
    listed, sources = saturation.safe_steps(taps[leaves])
    tap, place = divmod(np.flatnonzero(leaves)[sources], tap_steps)
    starts = np.searchsorted(tap, np.arange(len(taps) + 1))
    if run:
        steps[leaves.reshape(steps.shape[:2])] = 0
    kept = panels if run else panels[:, :1]
    return run, [kept, starts.astype(int64), place.astype(int32), listed]


def _joined(run: int, parts: list[np.ndarray]) -> np.ndarray:
    sizes = [ceil_div(part.nbytes, CACHE_LINE) * CACHE_LINE for part in parts]
    *starts, size = accumulate(sizes, initial=CACHE_LINE)
    packed = huge_pages.allocate(size)
    header = np.zeros(CACHE_LINE // int64.itemsize, int64)
    header[: 1 + len(starts)] = run, *starts
    for start, part in zip([0, *starts], [header, *parts], strict=True):
        packed[start : start + part.nbytes] = np.ravel(part).view(uint8)
    return packed


def packed_weight(
    weight: np.ndarray, groups: int, width: int, tap_steps: int, in_runs: bool
) -> np.ndarray:
    """`tap_steps` steps read adjacent activations. Every plan that asks alike gets one array."""

    def make() -> np.ndarray:
        panels = _panels(weight, groups, width)
        exact = saturation.EXACT, [panels]
        return _joined(*_with_unsafe_steps_listed(panels, tap_steps) if in_runs else exact)

    return cached_from_constants([weight], (__name__, groups, width, tap_steps, in_runs), make)
