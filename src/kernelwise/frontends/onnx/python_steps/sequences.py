"""Sequences of tensors, which exporters use inside loops. A sequence is a tuple of arrays."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

Tensors = tuple[np.ndarray, ...]


def _position(given: np.ndarray | None, length: int, last: int) -> int:
    position = last if given is None else given.item()
    if not -length <= position <= last or last < 0:
        raise ValueError(f"position {position} is out of bounds for a sequence of {length}")
    return position + length if position < 0 else position


def same(sequence: Tensors) -> tuple[Tensors]:
    return (sequence,)


def construct(*tensors: np.ndarray) -> tuple[Tensors]:
    return (tensors,)


def length(sequence: Tensors) -> tuple[np.ndarray]:
    return (np.array(len(sequence), np.int64),)


def at(sequence: Tensors, position: np.ndarray) -> tuple[np.ndarray]:
    return (sequence[_position(position, len(sequence), len(sequence) - 1)],)


def insert(
    sequence: Tensors, tensor: np.ndarray, position: np.ndarray | None = None
) -> tuple[Tensors]:
    index = _position(position, len(sequence), len(sequence))
    return ((*sequence[:index], tensor, *sequence[index:]),)


def erase(sequence: Tensors, position: np.ndarray | None = None) -> tuple[Tensors]:
    index = _position(position, len(sequence), len(sequence) - 1)
    return (sequence[:index] + sequence[index + 1 :],)


def split(
    x: np.ndarray, lengths: np.ndarray | None = None, *, axis: int, keepdims: bool
) -> tuple[Tensors]:
    extent = x.shape[np.lib.array_utils.normalize_axis_index(axis, x.ndim)]
    if lengths is None or not lengths.ndim:
        step = 1 if lengths is None else lengths.item()
        if step < 1:
            raise ValueError(f"an axis cannot be split into parts of {step}")
        sizes = [min(step, extent - start) for start in range(0, extent, step)]
    elif lengths.ndim > 1 or sum(sizes := lengths.tolist()) != extent or min(sizes, default=0) < 0:
        raise ValueError(f"an axis of {extent} cannot be split into {lengths.tolist()}")
    parts = np.split(x, [*accumulate(sizes)], axis)[:-1]
    return (tuple(p if keepdims or lengths is not None else p.squeeze(axis) for p in parts),)


def concatenate(sequence: Tensors, *, axis: int, new_axis: bool) -> tuple[np.ndarray]:
    return (np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis),)


def stack_trips(
    trips: Sequence[Tensors],
    *,
    number: int,
    axis: int,
    backwards: bool,
    dtype: str,
    shape: tuple[int, ...],
) -> tuple[np.ndarray]:
    """One of a loop's collected values. `dtype` and `shape` stand in if there was no trip."""
    if not trips:
        from kernelwise.runtime.program_cache import dtype_from

        return (np.moveaxis(np.empty((0, *shape), dtype_from(dtype)), 0, axis),)
    values = [trip[number] for trip in trips]
    if any(not isinstance(value, np.ndarray) for value in values):
        raise ValueError("the values that a loop collects must be on the host")
    return (np.stack(values[::-1] if backwards else values, axis),)
