"""The kernel language's statements: a kernel is a Python function that is given a builder.

Python runs once, when the kernel is generated: its `for` and `if` unroll and select code, while
`k.range` and `k.when` become the loops and branches of the kernel. The result is LLVM IR for

    void kernel(void **arrays, const int64_t *parameters, int64_t begin, int64_t end)
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, product
from typing import Any, TypeAlias

import numpy as np

from kernelwise.codegen.language.values import (
    Index,
    Number,
    Pointer,
    Value,
    literal_text,
    overload,
    type_text,
)
from kernelwise.codegen.targets import InstructionSet
from kernelwise.core.arrays.dtypes import int32, int64

SYMBOL = "kernel"


class Variable:
    """A value that loops and branches may change. It lives in registers."""

    def __init__(self, k: KernelBuilder, initial: Value) -> None:
        self._like = initial
        self._place = k.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        like = self._like
        return like.k.emit(like.dtype, like.lanes, f"load {like.type}, ptr {self._place}")

    @value.setter
    def value(self, new: Number) -> None:
        like, matched = self._like.k.match(self._like, new)
        if like.lanes != self._like.lanes:
            raise TypeError(f"a variable of {self._like.lanes} lanes cannot take {like.lanes}")
        like.k.statement(f"store {matched.typed}, ptr {self._place}")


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


Body: TypeAlias = Callable[[], Value]


class KernelBuilder:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self.begin = Value(self, int64, 1, "%begin")
        self.end = Value(self, int64, 1, "%end")
        self.parameters = Pointer(self, int64, "%parameters")
        self.streamed = False
        self._numbers = count()
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}

    # Arguments and constants

    def array(self, index: Index, dtype: np.dtype) -> Pointer:
        """The launch's array number `index`. One past the last is the thread's scratch."""
        entry = self.instruction(f"getelementptr ptr, ptr %arrays, {self.index(index).typed}")
        return Pointer(self, dtype, self.instruction(f"load ptr, ptr {entry}"))

    def lanes(self, dtype: np.dtype) -> int:
        """How many of this dtype fill a vector register."""
        return self.isa.vector_bytes // dtype.itemsize

    def constant(self, number: Any, dtype: np.dtype, lanes: int = 1) -> Value:
        text = literal_text(number, dtype)
        if lanes > 1:
            text = f"splat ({type_text(dtype)} {text})"
        return Value(self, dtype, lanes, text, known=number)

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(number, int64)

    def vector(self, numbers: Sequence[Any], dtype: np.dtype) -> Value:
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        items = ", ".join(f"{type_text(dtype)} {literal_text(n, dtype)}" for n in numbers)
        return Value(self, dtype, len(numbers), f"<{items}>")

    def first_lanes(self, active: Index, lanes: int) -> Value:
        """The mask of the first `active` lanes, for any `active`."""
        bounded = self.min(self.max(self.index(active), 0), lanes).convert(int32)
        return self.vector(range(lanes), int32) < bounded

    # Operations that have no operator

    def match(self, *numbers: Number) -> list[Value]:
        """The numbers as values of one dtype and width."""
        values = [number for number in numbers if isinstance(number, Value)]
        dtype = values[0].dtype if values else int64
        lanes = max([value.lanes for value in values], default=1)
        if any(value.dtype != dtype for value in values):
            raise TypeError(f"cannot mix {' and '.join(str(value.dtype) for value in values)}")
        return [
            n.spread(lanes) if isinstance(n, Value) else self.constant(n, dtype, lanes)
            for n in numbers
        ]

    def where(self, condition: Value, a: Number, b: Number) -> Value:
        a, b = self.match(a, b)
        lanes = max(condition.lanes, a.lanes)
        text = f"select {condition.typed}, {a.spread(lanes).typed}, {b.spread(lanes).typed}"
        return self.emit(a.dtype, lanes, text)

    def min(self, a: Number, b: Number) -> Value:
        """One instruction. It gives `b` if either is NaN; see `maths.minimum`."""
        a, b = self.match(a, b)
        return self.where(a < b, a, b)

    def max(self, a: Number, b: Number) -> Value:
        """One instruction. It gives `b` if either is NaN; see `maths.maximum`."""
        a, b = self.match(a, b)
        return self.where(a > b, a, b)

    def fma(self, a: Number, b: Number, c: Number) -> Value:
        """a * b + c, rounded once where the target has the instruction."""
        a, b, c = self.match(a, b, c)
        return self.intrinsic("fma", a, b, c) if a.is_float and self.isa.fma else a * b + c

    def join(self, parts: Sequence[Value]) -> Value:
        """The lanes of equally wide values, one after the other."""
        first = parts[0]
        if len(parts) == 1:
            return first
        if first.lanes == 1:
            result = Value(self, first.dtype, len(parts), "poison")
            for lane, part in enumerate(parts):
                text = f"insertelement {result.typed}, {part.typed}, i32 {lane}"
                result = self.emit(first.dtype, len(parts), text)
            return result
        half = (len(parts) + 1) // 2
        low, high = self.join(parts[:half]), self.join(parts[half:])
        padded = high.shuffle([*range(high.lanes), *[None] * (low.lanes - high.lanes)])
        return low.shuffle(range(low.lanes + high.lanes), padded)

    # Control flow

    def variable(self, initial: Index) -> Variable:
        return Variable(self, self.index(initial))

    def accumulators(
        self, rows: int, vectors: int, dtype: np.dtype, lanes: int | None = None
    ) -> Accumulators:
        """A grid of vectors that start at zero."""
        zero = self.constant(0, dtype, lanes or self.lanes(dtype))
        return Accumulators(
            {place: Variable(self, zero) for place in product(range(rows), range(vectors))}
        )

    def loop_while(self, condition: Body) -> Iterator[None]:
        """`for _ in k.loop_while(lambda: ...)`. The Python loop's body runs once, to the end."""
        test, body, done = self._labels(3)
        self._jump(test, then=test)
        self._branch(condition(), body, done)
        yield
        self._jump(test, then=done)

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
        """`for i in k.range(...)`, as Python's `range` with a positive step."""
        first, limit = (0, start) if stop is None else (start, stop)
        known = isinstance(first, int) and isinstance(limit, int) and isinstance(step, int)
        if known and limit - first <= step:  # at most one turn needs no loop
            yield from map(self.index, [first] if first < limit else [])
            return
        counter = self.variable(first)
        body, done = self._labels(2)
        self._branch(counter.value < limit, body, done)
        index = counter.value
        yield index
        counter.value = following = index + step
        self._branch(following < limit, body, done, then=done)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, done = self._labels(2)
        self._branch(condition, body, done)
        yield
        self._jump(done, then=done)

    def choose(self, condition: Value, if_true: Body, if_false: Body) -> Value:
        """Like `where`, but a branch: only one side is computed."""
        yes, no, done = self._labels(3)
        self._branch(condition, yes, no)
        result = Variable(self, if_true())
        self._jump(done, then=no)
        result.value = if_false()
        self._jump(done, then=done)
        return result.value

    def _labels(self, wanted: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(wanted)]

    def _jump(self, label: str, then: str) -> None:
        self._lines.append(f"br label %{label}\n{then}:")

    def _branch(self, condition: Value, yes: str, no: str, then: str | None = None) -> None:
        self._lines.append(f"br {condition.typed}, label %{yes}, label %{no}\n{then or yes}:")

    # The IR itself, for the language's own use

    def statement(self, text: str) -> None:
        self._lines.append(text)

    def instruction(self, text: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {text}")
        return name

    def emit(self, dtype: np.dtype, lanes: int, text: str) -> Value:
        return Value(self, dtype, lanes, self.instruction(text))

    def allocate(self, kind: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._variables.append(f"{name} = alloca {kind}")
        return name

    def call(self, result: str, function: str, arguments: Sequence[str]) -> str:
        kinds = ", ".join(a[: a.index(">") + 1] if a[0] == "<" else a.split()[0] for a in arguments)
        self._declarations[function] = f"declare {result} @{function}({kinds})"
        return f"call {result} @{function}({', '.join(arguments)})"

    def intrinsic(self, name: str, *numbers: Number) -> Value:
        """An LLVM intrinsic whose arguments and result have one type."""
        values = self.match(*numbers)
        first = values[0]
        function = f"llvm.{name}.{overload(first.dtype, first.lanes)}"
        return self.emit(
            first.dtype, first.lanes, self.call(first.type, function, [v.typed for v in values])
        )

    def module(self) -> str:
        """The finished kernel."""
        if self.streamed and self.isa.architecture == "x86_64":
            # Streaming stores are not ordered with the signal that the work is done.
            self.statement(self.call("void", "llvm.x86.sse.sfence", []))
        signature = (
            "ptr noalias readonly %arrays, ptr noalias readonly %parameters, i64 %begin, i64 %end"
        )
        # Else LLVM splits 512-bit vectors on some CPUs, and turns loops into library calls.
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
