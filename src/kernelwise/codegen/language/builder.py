"""Generates a CPU kernel from a Python function that is given a builder, `k`.

Python runs once, when the kernel is generated: its `for` and `if` unroll and select code, while
`k.range` and `k.when` become the loops and branches of the kernel. The result is LLVM IR for

    void kernel(void **arrays, const int64_t *parameters, int64_t begin, int64_t end)
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np

from kernelwise.codegen.language.values import Builder, Index, Number, Pointer, Value, Variable
from kernelwise.codegen.targets import InstructionSet
from kernelwise.core.arrays.dtypes import int64

SYMBOL = "kernel"


class Accumulators:
    """A grid of variables, read and assigned by Python indices."""

    def __init__(self, variables: dict[tuple[int, int], Variable]) -> None:
        self._variables = variables

    def __getitem__(self, place: tuple[int, int]) -> Value:
        return self._variables[place].value

    def __setitem__(self, place: tuple[int, int], value: Number) -> None:
        self._variables[place].value = value

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self._variables)


class KernelBuilder(Builder):
    """Adds what only a CPU kernel has: its four arguments, register tiles and its module."""

    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(isa)
        self.begin = Value(self, int64, 1, "%begin")
        self.end = Value(self, int64, 1, "%end")
        self.parameters = Pointer(self, int64, "%parameters")

    def array(self, index: Index, dtype: np.dtype) -> Pointer:
        """The launch's array number `index`. One past the last is the thread's scratch."""
        entry = self.instruction(f"getelementptr ptr, ptr %arrays, {self.index(index).typed}")
        return Pointer(self, dtype, self.instruction(f"load ptr, ptr {entry}"))

    def on_stack(self, dtype: np.dtype, count: int) -> Pointer:
        """A small uninitialised array that lasts until the kernel returns."""
        return Pointer(self, dtype, self.allocate(f"[{count * dtype.itemsize} x i8], align 64"))

    def accumulators(
        self, rows: int, vectors: int, dtype: np.dtype, lanes: int | None = None
    ) -> Accumulators:
        """A grid of vectors that start at zero."""
        zero = self.constant(0, dtype, lanes or self.lanes(dtype))
        return Accumulators(
            {place: Variable(self, zero) for place in product(range(rows), range(vectors))}
        )

    def module(self) -> str:
        """The IR of the finished kernel."""
        if self.streamed and self.isa.architecture == "x86_64":
            # Streaming stores are not ordered with the signal that the work is done.
            self.statement(self.call("void", "llvm.x86.sse.sfence", []))
        signature = (
            "ptr noalias readonly %arrays, ptr noalias readonly %parameters, i64 %begin, i64 %end"
        )
        # Without these, LLVM splits 512-bit vectors on some CPUs and turns loops into libc calls.
        width = 8 * self.isa.vector_bytes
        attributes = 'nounwind "no-builtins"'
        attributes += f' "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        return "\n".join(
            [
                f"define void @{SYMBOL}({signature}) {attributes} {{",
                *self._variables,
                *self._lines,
                "ret void\n}",
                *self._declarations.values(),
                "!0 = !{i32 1}",
            ]
        )


def generate(kernel: Callable[..., None], isa: InstructionSet, *arguments: Any) -> str:
    """The IR of `kernel(k, *arguments)`."""
    k = KernelBuilder(isa)
    kernel(k, *arguments)
    return k.module()
