"""Writes LLVM IR as text: types, literals, and the instructions of one function.

This is the kernel language's lowest layer. It deals in strings, and knows nothing of `Value`.
"""

import struct
from collections.abc import Sequence
from functools import cache
from itertools import count
from typing import Any

import numpy as np

from kernelwise.codegen.targets import InstructionSet
from kernelwise.core.arrays.dtypes import boolean, float16, float32, float64

_FLOAT_TYPES: dict[np.dtype, str] = {float16: "half", float32: "float", float64: "double"}


@cache
def type_text(dtype: np.dtype, lanes: int = 1) -> str:
    element = "i1" if dtype == boolean else _FLOAT_TYPES.get(dtype) or f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal_text(number: Any, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(number))).hex().upper()
    if dtype == boolean:
        return "true" if number else "false"
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(number) + half) % (2 * half) - half)


@cache
def overload(dtype: np.dtype, lanes: int) -> str:
    """The suffix that names an intrinsic's type."""
    element = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else type_text(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


def conversion(source: np.dtype, target: np.dtype) -> str:
    """The opcode that converts between two different dtypes. The target is not bool."""
    widening = source == boolean or target.itemsize > source.itemsize
    if source.kind == "f" and target.kind == "f":
        return "fpext" if widening else "fptrunc"
    if source.kind == "f":
        return "fptosi" if target.kind == "i" else "fptoui"
    if target.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if widening:
        return "sext" if source.kind == "i" else "zext"
    return "trunc" if target.itemsize < source.itemsize else "bitcast"


class IrWriter:
    """Collects a function's body. A subclass wraps it in its device's signature."""

    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self.streamed = False  # whether the function has a non-temporal store
        self._numbers, self._unnamed = count(), count(1)
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}

    def statement(self, text: str) -> None:
        self._lines.append(text)

    def instruction(self, text: str) -> str:
        name = f"%{next(self._unnamed)}"  # LLVM parses numbers faster than names
        self._lines.append(f"{name} = {text}")
        return name

    def allocate(self, kind: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._variables.append(f"{name} = alloca {kind}")
        return name

    def call(self, result: str, function: str, arguments: Sequence[str]) -> str:
        """Declare the function, and return the text of a call for the caller to emit."""
        if function not in self._declarations:
            kinds = (a[: a.index(">") + 1] if a[0] == "<" else a.split()[0] for a in arguments)
            self._declarations[function] = f"declare {result} @{function}({', '.join(kinds)})"
        return f"call {result} @{function}({', '.join(arguments)})"

    def constant_array(self, items: Sequence[str], kind: str) -> str:
        """Declare a read-only array, once for the same items, and return its name."""
        text = f"[{len(items)} x {kind}] [{', '.join(f'{kind} {item}' for item in items)}]"
        name = f"@table{len(self._declarations)}"
        return self._declarations.setdefault(text, f"{name} = private constant {text}").split()[0]

    def _labels(self, wanted: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(wanted)]

    def _jump(self, label: str, then: str) -> None:
        self._lines.append(f"br label %{label}\n{then}:")

    def _branch(
        self, condition: str, yes: str, no: str, then: str | None = None, rarely: bool = False
    ) -> None:
        weights = ', !prof !{!"branch_weights", i32 1, i32 1000000}' if rarely else ""
        self._lines.append(f"br {condition}, label %{yes}, label %{no}{weights}\n{then or yes}:")
