"""One test case: a sample call with dtypes, strides, data, memory placement and a thread count."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.shapes import Shape, Strides, dense_strides
from kernelwise.core.kernels.problem import UNKNOWN, Operand, Problem
from kernelwise.ops.definition import Op
from kernelwise.ops.products import SumOfProducts
from kernelwise.testing.guard_pages import Placement, placed
from kernelwise.testing.sample_calls import SampleCall
from kernelwise.tuning.measure.tuning_arrays import PaddedArray, synthetic_array

_SPECIAL_EVERY = 7  # the spacing in the first input; others differ, so that all pairs occur


class Arrangement(Enum):
    """How a case's arrays are strided or aliased. The values are the words used in reports."""

    PLAIN = "contiguous"
    TRANSPOSED = "the first input transposed"
    OTHERS_TRANSPOSED = "all inputs but the first transposed"
    STEPPED = "inputs with a step of 2"
    REVERSED = "inputs reversed"
    GAPPED_OUT = "an output with a step of 2"
    ALIASED = "one array as several inputs"
    IN_PLACE = "the first input as the output"

    def transposes(self, index: int) -> bool:
        return self is (Arrangement.OTHERS_TRANSPOSED if index else Arrangement.TRANSPOSED)

    def strides(self, shape: Shape, itemsize: int, index: int) -> Strides:
        """The strides of the input at this index, or of the output if the index is -1."""
        if index >= 0 and self.transposes(index):
            return dense_strides(shape, itemsize, range(len(shape))[::-1])
        if self is (Arrangement.GAPPED_OUT if index < 0 else Arrangement.STEPPED):
            return dense_strides(shape, 2 * itemsize)
        backwards = self is Arrangement.REVERSED and index >= 0
        return dense_strides(shape, -itemsize if backwards else itemsize)


TRANSPOSES = (Arrangement.TRANSPOSED, Arrangement.OTHERS_TRANSPOSED)


class Case(NamedTuple):
    call: SampleCall
    dtype: np.dtype | None  # of every input; None keeps the example's
    arrangement: Arrangement
    placement: Placement
    threads: int = 1
    special: bool = False  # its data includes NaN and other special values
    constant: bool = False  # its weight is a constant, as in a graph

    def describe(self, problem: Problem) -> str:
        details = [self.arrangement.value, self.placement.value]
        details += ["with NaN or other special values"] * self.special
        details += ["with a constant weight"] * self.constant
        details += [f"on {self.threads} threads"] * (self.threads > 1)
        return f"{problem}, {', '.join(details)}"

    def _input(self, index: int, name: str) -> Operand:
        given, shape = self.call.example.get(name), self.call.shapes[name]
        if given is not None and not isinstance(given, np.ndarray):
            return Operand.of(given)
        dtype = np.asarray(given).dtype if self.dtype is None else self.dtype
        dtype = self.call.dtypes.get(name, dtype)
        strides = self.arrangement.strides(shape, dtype.itemsize, index)
        return placed(dtype, shape, strides, self.placement)

    def aliases(self, problem: Problem) -> list[int]:
        """The inputs that are the very same array as the first."""
        if self.arrangement is not Arrangement.ALIASED:
            return []
        first, *others = ((a.kind, a.shape) for a in problem.inputs)
        return [index for index, other in enumerate(others, start=1) if other == first]

    def problem(self, op: Op) -> Problem | None:
        """The problem, or None if the arrangement does not apply. The op's own errors propagate."""
        names, options = tuple(self.call.shapes), self.call.options
        inputs = tuple(self._input(index, name) for index, name in enumerate(names))
        problem = op.problem(names, inputs, options, None)
        if self.arrangement in TRANSPOSES and all(operand.contiguous for operand in inputs):
            return None
        if self.arrangement is Arrangement.ALIASED and not self.aliases(problem):
            return None
        if problem.output is UNKNOWN:  # a user's op only gets a dense output that aliases no input
            moves_output = self.arrangement in (Arrangement.GAPPED_OUT, Arrangement.IN_PLACE)
            return None if moves_output else problem
        problem = op.problem(names, inputs, options, self.output(problem.output))
        problem.later_outputs = tuple(
            placed(x.dtype, x.shape, x.strides, self.placement) for x in problem.later_outputs
        )
        if self.constant:
            if not isinstance(op, SumOfProducts) or not problem.detail or not inputs[1].size:
                return None
            weight = PaddedArray(inputs[1]).array
            weight[...] = self.values(op, problem)[1]
            problem = op.with_constants(problem, {1: weight}.get)
        if self.arrangement is Arrangement.IN_PLACE:
            if inputs[0].scalar is not None or inputs[0].shape != problem.output.shape:
                return None
            problem.in_place = (0,)
            return problem if op.same_elements(problem, 0) else None
        return problem

    def output(self, like: Operand | np.ndarray) -> Operand:
        strides = self.arrangement.strides(like.shape, like.dtype.itemsize, -1)
        return placed(like.dtype, like.shape, strides, self.placement)

    def values(self, op: Op, problem: Problem) -> list[Any]:
        values = [self._value(op, problem, index) for index in range(len(problem.inputs))]
        for index in self.aliases(problem):
            values[index] = values[0]
        return values

    def _value(self, op: Op, problem: Problem, index: int) -> Any:
        operand, given = problem.inputs[index], self.call.example.get(problem.names[index])
        if given is not None and not isinstance(given, np.ndarray):
            return given
        # An example's data may mean something to the op, so it is kept unless it is one repeated
        # float.
        if given is not None and given.size and not _is_filler(given):
            value = np.resize(given, operand.shape)
        else:
            signed = op.same_bits or (index == 0 and given is None)  # the others may be variances
            value = synthetic_array(operand.dtype, operand.shape, index, signed)
        if self.special and value.size:
            _add_special_values(op, value.reshape(-1), index)
        return value


def _is_filler(array: np.ndarray) -> bool:
    return dtypes.is_inexact(array.dtype) and bool((array == array.flat[0]).all())


def _add_special_values(op: Op, flat: np.ndarray, index: int) -> None:
    """An op that sums elements gets one special value: more would leave only NaN to compare."""
    if not dtypes.is_inexact(flat.dtype):
        return
    if op.same_bits:
        tiny = dtypes.finfo(flat.dtype).smallest_subnormal
        special = np.array([np.nan, np.inf, -np.inf, 0, -0.0, tiny], flat.dtype)
        chosen = flat[:: -(_SPECIAL_EVERY + 4 * index)]
        chosen[...] = np.resize(np.roll(special, flat.size * (index + 1)), chosen.shape)
    elif index == 0:
        infinite = not op.builtin and flat.size % 3 == 0
        flat[-1 if flat.size % 2 else flat.size // 3] = np.inf if infinite else np.nan
