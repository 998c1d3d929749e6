"""Compares a kernel's result with the expected one, within the op's error bound."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.system.locks import cached_property
from kernelwise.ops import terms
from kernelwise.ops.interpreter import interpret
from kernelwise.tuning.measure.tuning_arrays import as_bytes
from kernelwise.tuning.task import Task

_CHUNK = 8192  # elements; widening whole arrays would take far longer than the kernel


class ExpectedResult:
    """The expected result for some inputs. Its error bound is computed once for all kernels."""

    def __init__(
        self, task: Task, values: Sequence[Any], result: Any, nan_for_infinity: bool = False
    ) -> None:
        self._task, self._values = task, values
        self.array, *later = result if isinstance(result, tuple) else [result]
        self.later = [*map(self._of, later)]  # of an op with several results
        self._nan_for_infinity = nan_for_infinity

    @cached_property
    def allowed_error(self) -> Any:
        with np.errstate(all="ignore"):
            return self._task.op.allowed_error(self._task.problem, self._values, self.array)

    def mismatches(self, result: np.ndarray) -> np.ndarray:
        """A mask of wrong elements. NaN matches NaN; 0 matches -0 unless the op promises signs."""
        dtype = self.array.dtype
        if dtype.hasobject:
            return np.asarray(result != self.array)
        wrong = np.asarray(as_bytes(result) != as_bytes(self.array))
        if not wrong.any():
            return wrong
        if (info := dtypes.lookup(dtype)) and info.decode:
            return self._mismatched_codes(result)
        if dtype.names:  # the padding between fields may hold anything
            fields = (self._of(self.array[name]).mismatches(result[name]) for name in dtype.names)
            return np.asarray(np.any([f.reshape(*wrong.shape, -1).any(-1) for f in fields], axis=0))
        if dtypes.is_inexact(dtype):
            self._allow_rounding(result, wrong)
        return wrong

    def _of(self, array: np.ndarray) -> ExpectedResult:
        return ExpectedResult(self._task, self._values, array)

    def _allow_rounding(self, result: np.ndarray, wrong: np.ndarray) -> None:
        wide = np.complex128 if self.array.dtype.kind == "c" else np.float64
        signed = self._task.op.promises_zero_signs(self._task.problem)
        pieces = np.nditer(
            [result, self.array, self.allowed_error, wrong],
            flags=["external_loop", "buffered"],
            op_flags=[["readonly"], ["readonly"], ["readonly"], ["readwrite"]],
            op_dtypes=[wide, wide, np.float64, np.bool],
            casting="unsafe",
            buffersize=_CHUNK,
        )
        with np.errstate(all="ignore"), pieces:
            for got, right, allowed, marks in pieces:
                close = np.isfinite(right) & (np.abs(got - right) <= allowed)
                close |= got == right
                if signed:
                    close &= np.signbit(got) == np.signbit(right)
                if self._nan_for_infinity:
                    close |= (np.isnan(got) & np.isinf(right)) | (np.isinf(got) & np.isnan(right))
                marks &= ~(close | (np.isnan(got) & np.isnan(right)))

    def _mismatched_codes(self, result: np.ndarray) -> np.ndarray:
        """Compares a user's dtype when decoded. An inexact op may round to the adjacent code."""
        decode = terms.decoded(Expr.input(0, self.array.dtype))
        got, right = (np.asarray(interpret(decode, [array])) for array in (result, self.array))
        decoded = self._of(right)
        wrong = decoded.mismatches(got)
        if not dtypes.is_inexact(right.dtype):
            return wrong
        with np.errstate(all="ignore"):
            a, b = as_bytes(result), as_bytes(self.array)
            adjacent = (a - b == 1) | (b - a == 1)
            return np.asarray(wrong & ~((decoded.allowed_error > 0) & adjacent))
