"""Padded copies of a call's arrays, and synthetic data. Tuning never runs on the caller's own."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.devices import byte_span
from kernelwise.core.kernels.problem import UNKNOWN, Operand
from kernelwise.tuning.task import Task

_MARGIN = 512  # bytes on each side, where a kernel that overruns a little does no harm
CANARY = 0xFF  # NaN as any float, so that reading it shows too
MAX_SYNTHETIC_INT = 7
_PATTERN_LENGTH = 4099  # a prime, so that no misplaced tile matches by chance


class PaddedArray:
    """An array with the operand's strides and alignment, between margins of canary bytes."""

    def __init__(self, operand: Operand, slack: int = 0) -> None:
        """`slack` more bytes follow the last margin. They cost nothing until they are touched."""
        low, high = byte_span(operand)
        memory = np.empty(high - low + 2 * _MARGIN + 128 + slack, np.uint8)
        start = _MARGIN - low
        start += (operand.alignment - memory.ctypes.data - start) % 128
        self._margins = memory[: start + low], memory[start + high :][: _MARGIN + 128]
        for margin in self._margins:
            margin[...] = CANARY
        self.array: np.ndarray = np.ndarray(
            operand.shape, operand.dtype, memory, start, operand.strides
        )

    @property
    def margins_intact(self) -> bool:
        return all((margin == CANARY).all() for margin in self._margins)


def unbroadcast(array: np.ndarray) -> np.ndarray:
    """A view in which each broadcast axis has length one."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A view in which each element compares by its bits."""
    size = array.dtype.itemsize
    return array.view(dtypes.UNSIGNED.get(size, np.dtype(f"V{size}")))


@lru_cache(maxsize=64)
def _pattern(dtype: np.dtype, seed: int, signed: bool) -> np.ndarray:
    draw = np.random.default_rng(seed)
    if dtypes.is_inexact(dtype):
        real, imaginary = draw.uniform(0.25, 2, (2, _PATTERN_LENGTH))
        real *= draw.choice([-1, 1], _PATTERN_LENGTH) if signed else 1
        pattern = real + 1j * imaginary if dtype.kind == "c" else real
    elif dtype.kind in "biu":
        largest = 1 if dtype.kind == "b" else MAX_SYNTHETIC_INT
        pattern = draw.integers(0, largest + 1, _PATTERN_LENGTH)
    else:
        pattern = draw.integers(0, 256, _PATTERN_LENGTH * dtype.itemsize, np.uint8).view(dtype)
    return np.asarray(pattern, dtype)


def synthetic_array(dtype: np.dtype, shape: tuple[int, ...], seed: int, signed: bool) -> np.ndarray:
    """Synthetic data: floats around 1 in magnitude, and small integers that are never negative."""
    return np.resize(_pattern(dtype, seed, signed), shape)


def synthetic_inputs(task: Task, seed: int = 0, signed: bool = False) -> list[Any]:
    """Synthetic inputs, as for a step of a graph, whose real ones do not exist until it runs."""

    def value(index: int, operand: Operand) -> Any:
        if operand.scalar is not None:
            return operand.scalar
        axes = zip(operand.shape, operand.strides, strict=True)
        shape = tuple(n if stride else min(n, 1) for n, stride in axes)
        return np.broadcast_to(
            synthetic_array(operand.dtype, shape, seed + index, signed), operand.shape
        )

    return [value(index, operand) for index, operand in enumerate(task.problem.inputs)]


def restricted(value: Any, bound: int) -> Any:
    """Adapts synthetic data for ops that need small indices or positive definite matrices."""
    if not isinstance(value, np.ndarray) or 0 in value.strides:
        return value
    if value.dtype.kind in "iu":
        return np.asarray(value % bound)
    if dtypes.is_inexact(value.dtype) and value.ndim > 1 and value.shape[-1] == value.shape[-2]:
        diagonal = 8 * value.shape[-1] * np.eye(value.shape[-1])
        return (value + value.swapaxes(-1, -2).conj() + diagonal).astype(value.dtype)
    return value


def varied_inputs(task: Task, values: Sequence[Any]) -> Sequence[Any]:
    """Synthetic inputs, or `values` if none may be replaced. Zeros or ones hide many faults.

    A user's op may expect something of its data, so only floats that are all alike are replaced.
    """
    op, problem, _ = task
    if problem.data_hints:
        return values
    fresh = synthetic_inputs(task, signed=True) if op.builtin else None
    result = list(values)
    for index, value in enumerate(values):
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            continue
        if fresh is not None:
            result[index] = fresh[index]
        elif dtypes.is_inexact(value.dtype) and value.size > 1 and (value == value.flat[0]).all():
            drawn = synthetic_array(value.dtype, unbroadcast(value).shape, index, False)
            result[index] = np.broadcast_to(drawn, value.shape)
    return values if all(a is b for a, b in zip(result, values, strict=True)) else result


def copied_inputs(task: Task, values: Sequence[Any]) -> Sequence[Any]:
    """Copies with the problem's strides and aliasing, so elements that share memory are equal."""
    return OperandCopies(task, values, with_output=not task.allocates).inputs


class OperandCopies:
    """Padded copies of the inputs, with the problem's strides, and optionally the outputs."""

    def __init__(
        self,
        task: Task,
        values: Sequence[Any],
        with_output: bool,
        allocate: Callable[[Operand], PaddedArray] = PaddedArray,
    ) -> None:
        problem = task.problem
        self.originals = values
        self._padded = {
            index: allocate(operand)
            for index, operand in enumerate(problem.inputs)
            if isinstance(values[index], np.ndarray) and not operand.dtype.hasobject
        }
        self.output: np.ndarray | None = None
        self._in_place = problem.in_place
        if with_output and problem.output is not UNKNOWN:
            if problem.in_place:
                self._padded |= dict.fromkeys(problem.in_place, self._padded[problem.in_place[0]])
                self.output = self._padded[problem.in_place[0]].array.view(problem.output.dtype)
            elif problem.output.dtype.hasobject:
                self.output = np.empty(problem.output.shape, problem.output.dtype)
            else:
                self._padded[-1] = allocate(problem.output)
                self.output = self._padded[-1].array
        self._later = [allocate(operand) for operand in problem.later_outputs if with_output]
        self.inputs = list(values)
        for index, value in enumerate(values):
            if index in self._padded:
                self.inputs[index] = self._padded[index].array.view(value.dtype)
            elif isinstance(value, np.ndarray):
                self.inputs[index] = value.copy()
        self._restore(range(len(values)))

    @property
    def operands(self) -> list[Any]:
        later = (padded.array for padded in self._later)
        return self.inputs if self.output is None else [*self.inputs, self.output, *later]

    def _restore(self, indices: Sequence[int]) -> None:
        for index in indices:
            if index in self._padded:
                copy = as_bytes(unbroadcast(self.inputs[index]))
                corner: Any = (*map(slice, copy.shape), ...)
                copy[...] = as_bytes(self.originals[index])[corner]

    def refresh(self) -> None:
        """Restores the input that an in-place op has overwritten."""
        self._restore(self._in_place[:1])

    def changed_input(self) -> int | None:
        for index in sorted(self._padded.keys() - {-1, *self._in_place}):
            if (as_bytes(self.inputs[index]) != as_bytes(self.originals[index])).any():
                return index
        return None

    @property
    def margins_intact(self) -> bool:
        return all(padded.margins_intact for padded in (*self._padded.values(), *self._later))
