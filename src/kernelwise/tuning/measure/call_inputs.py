"""A call's inputs on the host. They are downloaded or generated at full size only on demand."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from kernelwise.core.arrays.devices import DeviceArray, on_host
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.system.locks import cached_property
from kernelwise.ops.definition import NoReference
from kernelwise.tuning.measure import runners, tuning_arrays, validation
from kernelwise.tuning.task import Task


class CallInputs:
    def __init__(self, task: Task, given: Sequence[Any] | None) -> None:
        """Without `given`, as for a step of a graph, the inputs are synthetic."""
        self._task, self._given = task, given

    @cached_property
    def full(self) -> Sequence[Any]:
        if self._given is not None:
            return [*map(on_host, self._given)]
        values, refusal = self._synthetic(self._task)
        if refusal is not None:
            refusal.add_note(f"Within jit, {self._task.op.name} is first run on synthetic data.")
            raise refusal
        return values

    def sample(self, small: Task) -> Sequence[Any]:
        """Inputs for a smaller version of the task."""
        shapes = [operand.shape for operand in small.problem.inputs]
        if self._given is None:
            resized = shapes != [operand.shape for operand in self._task.problem.inputs]
            return self._synthetic(small)[0] if resized else self.full
        if not small.op.builtin:
            return [*map(_even_sample, self.full, shapes)]
        # A built-in op takes any data, so its arrays need not be downloaded.
        pairs = zip(self._given, tuning_arrays.synthetic_inputs(small), strict=True)
        values = [new if isinstance(old, DeviceArray) else old for old, new in pairs]
        return [*map(_even_sample, values, shapes)]

    def largest_index(self) -> int:
        """The largest magnitude in any array of 32- or 64-bit integers, which may be indices."""
        if self._given is None:
            return tuning_arrays.MAX_SYNTHETIC_INT * any(
                map(_may_be_indices, self._task.problem.arrays)
            )
        arrays = (x for x in self.full if isinstance(x, np.ndarray) and _may_be_indices(x))
        return max((max(int(x.max()), -int(x.min())) for x in arrays), default=0)

    def _synthetic(self, task: Task) -> tuple[Sequence[Any], Exception | None]:
        """Restricts the data until a user's op takes it. The error is the op's if it never does."""
        ordinary = tuning_arrays.synthetic_inputs(task)
        if task.op.builtin or not task.op.has_reference(self._task.problem):
            return ordinary, None
        for bound in (None, 2, 1):
            values = (
                [tuning_arrays.restricted(value, bound) for value in ordinary]
                if bound
                else ordinary
            )
            try:
                with runners.tuning_runs(task.op.name), suppress(NoReference):
                    validation.run_reference(task, values)
                return values, None
            except Exception as error:
                refusal = error
        return values, refusal


def _may_be_indices(array: Any) -> bool:
    return bool(array.size and array.dtype.kind in "iu" and array.dtype.itemsize >= 4)


def _even_sample(value: Any, shape: Shape) -> Any:
    """An even sample stays sorted or positive definite, as a user's op may need it to."""
    if not isinstance(value, np.ndarray) or value.shape == shape:
        return value
    axes = zip(value.shape, shape, strict=True)
    return value[np.ix_(*(np.arange(m) * (n - 1) // max(1, m - 1) for n, m in axes))]
