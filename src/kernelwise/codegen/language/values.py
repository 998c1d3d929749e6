"""The kernel language's values and pointers, and the builder `k` that each of them carries.

A value is a vector of one dtype, and its operators mean what NumPy's do on arrays, with two
differences: dtypes never mix silently, and `//`, `%`, `<<` and `>>` are the bare machine
operations (see `maths` for NumPy's). A scalar or a Python number is broadcast to all lanes.
Floating-point operations round as written: nothing is contracted or reordered.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from kernelwise.codegen.language.ir import IrWriter, conversion, literal_text, overload, type_text
from kernelwise.core.arrays.dtypes import UNSIGNED, boolean, int32, int64, uint8

Number: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"
Body: TypeAlias = "Callable[[], Value]"
_Method: TypeAlias = "Callable[[Value, Any], Value]"


def _operator(
    signed: str, unsigned: str | None = None, floating: str | None = None
) -> tuple[_Method, _Method]:
    """A binary operator's method and its reflected method, from each dtype kind's LLVM opcode."""
    opcodes = {"f": floating, "i": signed}

    def forward(self: Value, other: Number) -> Value:
        a, b = self.k.match(self, other)
        name = opcodes.get(a.dtype.kind, unsigned or signed)
        if not name:
            raise TypeError(f"no {signed} for {a.dtype}")
        result = boolean if "cmp" in name else a.dtype
        return self.k.emit(result, a.lanes, f"{name} {a.typed}, {b.text}")

    def reflected(self: Value, other: Number) -> Value:
        return forward(*reversed(self.k.match(self, other)))

    return forward, reflected


class Value:
    __slots__ = ("dtype", "k", "known", "lanes", "text", "type", "typed")
    __array_ufunc__ = None  # a NumPy scalar on the left defers to the operators below

    def __init__(
        self, k: Builder, dtype: np.dtype, lanes: int, text: str, known: Any = None
    ) -> None:
        self.k = k
        self.dtype = dtype
        self.lanes = lanes
        self.text = text
        self.known = known  # the number in every lane, if it is a constant
        self.type = type_text(dtype, lanes)
        self.typed = f"{self.type} {text}"

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    __add__, __radd__ = _operator("add", floating="fadd")
    __sub__, __rsub__ = _operator("sub", floating="fsub")
    __mul__, __rmul__ = _operator("mul", floating="fmul")
    __truediv__, __rtruediv__ = _operator("", floating="fdiv")
    __floordiv__, __rfloordiv__ = _operator("sdiv", "udiv")
    __mod__, __rmod__ = _operator("srem", "urem")
    __and__, __rand__ = _operator("and")
    __or__, __ror__ = _operator("or")
    __xor__, __rxor__ = _operator("xor")
    __lshift__, __rlshift__ = _operator("shl")
    __rshift__, __rrshift__ = _operator("ashr", "lshr")
    __lt__ = _operator("icmp slt", "icmp ult", "fcmp olt")[0]
    __le__ = _operator("icmp sle", "icmp ule", "fcmp ole")[0]
    __gt__ = _operator("icmp sgt", "icmp ugt", "fcmp ogt")[0]
    __ge__ = _operator("icmp sge", "icmp uge", "fcmp oge")[0]
    __eq__ = _operator("icmp eq", floating="fcmp oeq")[0]  # type: ignore[assignment]
    __ne__ = _operator("icmp ne", floating="fcmp une")[0]  # type: ignore[assignment]

    def __neg__(self) -> Value:
        if self.is_float:
            return self.k.emit(self.dtype, self.lanes, f"fneg {self.typed}")
        return self.k.constant(0, self.dtype) - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.is_float:
            return self.k.intrinsic("fabs", self)
        return self.k.where(self < 0, -self, self) if self.dtype.kind == "i" else self

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is known only at run time: use k.when or k.where")

    def trailing_zeros(self) -> Value:
        name = f"llvm.cttz.{overload(self.dtype, self.lanes)}"
        text = self.k.call(self.type, name, [self.typed, "i1 false"])
        return self.k.emit(self.dtype, self.lanes, text)

    def convert(self, dtype: np.dtype) -> Value:
        """The bare conversion: a float must fit the integer dtype. `casts.cast` saturates."""
        if dtype == self.dtype:
            return self
        if dtype == boolean:
            return self != 0
        text = f"{conversion(self.dtype, dtype)} {self.typed} to {type_text(dtype, self.lanes)}"
        return self.k.emit(dtype, self.lanes, text)

    def view(self, dtype: np.dtype) -> Value:
        """The same bits as another dtype; the number of lanes follows from the sizes."""
        if dtype == self.dtype:
            return self
        if self.dtype == boolean:
            return self.convert(uint8).view(dtype)
        if dtype == boolean:
            return self.view(uint8).convert(dtype)
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.k.emit(dtype, lanes, f"bitcast {self.typed} to {type_text(dtype, lanes)}")

    @property
    def bits(self) -> Value:
        return self.view(UNSIGNED[self.dtype.itemsize])

    def spread(self, lanes: int) -> Value:
        """Broadcast a one-lane value to `lanes` lanes."""
        if lanes == self.lanes:
            return self
        if self.known is not None:
            return self.k.constant(self.known, self.dtype, lanes)
        if self.lanes != 1:
            raise TypeError(f"cannot mix {self.lanes} lanes with {lanes}")
        pair = f"insertelement {type_text(self.dtype, 2)} poison, {self.typed}, i32 0"
        two = self.k.emit(self.dtype, 2, pair)
        text = f"shufflevector {two.typed}, {two.type} poison, <{lanes} x i32> zeroinitializer"
        return self.k.emit(self.dtype, lanes, text)

    def shuffle(self, picks: Sequence[int | None], other: Value | None = None) -> Value:
        """Pick lanes by index, from this value and then `other`. None leaves a lane undefined."""
        if other is None and list(picks) == list(range(self.lanes)):
            return self
        if len(picks) == 1:
            source = other if other is not None and picks[0] >= self.lanes else self  # type: ignore[operator]
            return source.lane((picks[0] or 0) % self.lanes)
        if self.lanes == 1:
            sources = [self] if other is None else [self, other]
            return self.k.join([sources[pick or 0] for pick in picks])
        second = f"{self.type} poison" if other is None else other.typed
        mask = ", ".join("i32 poison" if pick is None else f"i32 {pick}" for pick in picks)
        text = f"shufflevector {self.typed}, {second}, <{len(picks)} x i32> <{mask}>"
        return self.k.emit(self.dtype, len(picks), text)

    def pinned(self) -> Value:
        """An optimisation barrier: LLVM may not merge later shuffles into this value's loads."""
        # Only x86 registers of several 16-byte segments need it, and bool vectors use none.
        wide = self.dtype != boolean and self.lanes * self.dtype.itemsize >= 32
        if self.k.isa.architecture != "x86_64" or not wide:
            return self
        return self.k.emit(self.dtype, self.lanes, f'call {self.type} asm "", "=v,0"({self.typed})')

    def lane(self, index: int) -> Value:
        if self.lanes == 1:
            return self
        return self.k.emit(self.dtype, 1, f"extractelement {self.typed}, i32 {index}")

    def split(self, lanes: int) -> list[Value]:
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def any(self) -> Value:
        """Whether any lane of a bool value is set."""
        if self.lanes == 1:
            return self
        packed = self.k.instruction(f"bitcast {self.typed} to i{self.lanes}")
        return self.k.emit(boolean, 1, f"icmp ne i{self.lanes} {packed}, 0")


class Variable:
    """A value that loops and branches may change. It lives in registers."""

    def __init__(self, k: Builder, initial: Value) -> None:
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


class Builder(IrWriter):
    """What kernels on every device share: constants, operations on values, and control flow."""

    def emit(self, dtype: np.dtype, lanes: int, text: str) -> Value:
        return Value(self, dtype, lanes, self.instruction(text))

    def intrinsic(self, name: str, *numbers: Number) -> Value:
        """Call an LLVM intrinsic whose arguments and result have one type."""
        values = self.match(*numbers)
        first = values[0]
        function = f"llvm.{name}.{overload(first.dtype, first.lanes)}"
        return self.emit(
            first.dtype, first.lanes, self.call(first.type, function, [v.typed for v in values])
        )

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

    def lookup(self, numbers: Sequence[Any], dtype: np.dtype, index: Value) -> Value:
        """`numbers[index]`, for a one-lane index that is within the sequence."""
        table = self.constant_array([literal_text(n, dtype) for n in numbers], type_text(dtype))
        return Pointer(self, dtype, table).scalar(index)

    def first_lanes(self, active: Index, lanes: int) -> Value:
        """The mask of the first `active` lanes. `active` may be negative or exceed `lanes`."""
        bounded = self.min(self.max(self.index(active), 0), lanes).convert(int32)
        return self.vector(range(lanes), int32) < bounded

    def match(self, *numbers: Number) -> list[Value]:
        """Bring the operands to one lane count, and Python numbers to the values' dtype."""
        values = [number for number in numbers if isinstance(number, Value)]
        dtype, lanes = values[0].dtype if values else int64, 1
        for value in values:
            if value.dtype is not dtype and value.dtype != dtype:
                raise TypeError(f"cannot mix {' and '.join(str(each.dtype) for each in values)}")
            if value.lanes > lanes:
                lanes = value.lanes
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
        """Concatenate values that have equally many lanes."""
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

    def variable(self, initial: Index) -> Variable:
        return Variable(self, self.index(initial))

    def loop_while(self, condition: Body) -> Iterator[None]:
        """`for _ in k.loop_while(lambda: ...)`. The Python body runs once, and must not break."""
        test, body, done = self._labels(3)
        self._jump(test, then=test)
        self._branch(condition().typed, body, done)
        yield
        self._jump(test, then=done)

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
        """`for i in k.range(...)`, as Python's `range` with a positive step."""
        first, limit = (0, start) if stop is None else (start, stop)
        known = isinstance(first, int) and isinstance(limit, int) and isinstance(step, int)
        if known and limit - first <= step:  # at most one iteration needs no loop
            yield from map(self.index, [first] if first < limit else [])
            return
        counter = self.variable(first)
        body, done = self._labels(2)
        self._branch((counter.value < limit).typed, body, done)
        index = counter.value
        yield index
        counter.value = following = index + step
        self._branch((following < limit).typed, body, done, then=done)

    @contextmanager
    def when(self, condition: Value, rarely: bool = False) -> Iterator[None]:
        """A body that runs `rarely` is placed out of line, and takes no registers from the rest."""
        body, done = self._labels(2)
        self._branch(condition.typed, body, done, rarely=rarely)
        yield
        self._jump(done, then=done)

    def choose(self, condition: Value, if_true: Body, if_false: Body) -> Value:
        """Like `where`, but a branch: only one side is computed."""
        yes, no, done = self._labels(3)
        self._branch(condition.typed, yes, no)
        result = Variable(self, if_true())
        self._jump(done, then=no)
        result.value = if_false()
        self._jump(done, then=done)
        return result.value


class Pointer:
    """The address of elements of one dtype. Indices count elements; no alignment is assumed."""

    __slots__ = ("dtype", "k", "text")

    def __init__(self, k: Builder, dtype: np.dtype, text: str) -> None:
        self.k = k
        self.dtype = dtype
        self.text = text

    @staticmethod
    def at(address: Value) -> Pointer:
        """A pointer to bytes, from an integer address."""
        return Pointer(address.k, uint8, address.k.instruction(f"inttoptr {address.typed} to ptr"))

    @property
    def _stored(self) -> np.dtype:
        return uint8 if self.dtype == boolean else self.dtype

    def _plus(self, unit: str, count: Index) -> Pointer:
        if isinstance(count, int) and count == 0:
            return self
        text = f"getelementptr {unit}, ptr {self.text}, {self.k.index(count).typed}"
        return Pointer(self.k, self.dtype, self.k.instruction(text))

    def __add__(self, elements: Index) -> Pointer:
        return self._plus(type_text(self._stored), elements)

    def plus_bytes(self, count: Index) -> Pointer:
        return self._plus("i8", count)

    def view(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.k, dtype, self.text)

    def pinned(self) -> Pointer:
        """An optimisation barrier: the address keeps a register, and LLVM forgets how it was made.

        Given rows that are a run-time stride apart, LLVM would add that for each row within a loop.
        """
        text = f'call ptr asm "", "=r,0"(ptr {self.text})'
        return Pointer(self.k, self.dtype, self.k.instruction(text))

    def strided(self, stride: Value, count: int) -> list[Pointer]:
        """`count` pointers that lie `stride` bytes apart, from this one on.

        Every fourth is hidden from LLVM, which would otherwise keep each multiple of the stride in
        a register of its own, and spill them.
        """
        pointers, base = list[Pointer](), self
        for number in range(count):
            if number and number % 4 == 0:
                base = base.plus_bytes(stride * 4).pinned()
            pointers.append(base.plus_bytes(stride * (number % 4)))
        return pointers

    @property
    def address(self) -> Value:
        return self.k.emit(int64, 1, f"ptrtoint ptr {self.text} to i64")

    def load(self, index: Index = 0, lanes: int | None = None, mask: Value | None = None) -> Value:
        """Load a full vector by default. Lanes outside `mask` are zero, and are not read."""
        k, stored = self.k, self._stored
        lanes = lanes or (k.lanes(stored) if mask is None else mask.lanes)
        place, kind = (self + index).text, type_text(stored, lanes)
        if mask is None:
            return k.emit(stored, lanes, f"load {kind}, ptr {place}, align 1").convert(self.dtype)
        arguments = [f"ptr {place}", "i32 1", mask.typed, f"{kind} zeroinitializer"]
        text = k.call(kind, f"llvm.masked.load.{overload(stored, lanes)}.p0", arguments)
        return k.emit(stored, lanes, text).convert(self.dtype)

    def scalar(self, index: Index = 0) -> Value:
        return self.load(index, 1)

    def invariant(self) -> Value:
        """Load a number that never changes during the launch. LLVM may load it anywhere."""
        text = f"load {type_text(self.dtype)}, ptr {self.text}, !invariant.load !{{}}"
        return self.k.emit(self.dtype, 1, text)

    def broadcast(self, index: Index = 0, lanes: int | None = None) -> Value:
        return self.scalar(index).spread(lanes or self.k.lanes(self._stored))

    def store(self, index: Index, value: Value, mask: Value | None = None) -> None:
        place, value = (self + index).text, self._storable(value)
        if mask is None:
            self.k.statement(f"store {value.typed}, ptr {place}, align 1")
            return
        name = f"llvm.masked.store.{overload(value.dtype, value.lanes)}.p0"
        self.k.statement(
            self.k.call("void", name, [value.typed, f"ptr {place}", "i32 1", mask.typed])
        )

    def stream(self, index: Index, value: Value) -> None:
        """A non-temporal store. The address must be a multiple of the vector's size."""
        place, value = (self + index).text, self._storable(value)
        alignment = min(value.lanes * value.dtype.itemsize, self.k.isa.vector_bytes)
        self.k.statement(f"store {value.typed}, ptr {place}, align {alignment}, !nontemporal !0")
        self.k.streamed = True

    def prefetch(self, index: Index = 0, write: bool = False, level: int = 1) -> None:
        """Into the cache of that `level`. The address may lie outside the array."""
        arguments = [f"ptr {(self + index).text}", f"i32 {int(write)}", f"i32 {4 - level}", "i32 1"]
        self.k.statement(self.k.call("void", "llvm.prefetch.p0", arguments))

    def _storable(self, value: Value) -> Value:
        if value.dtype != self.dtype:
            raise TypeError(f"cannot store {value.dtype} through a pointer to {self.dtype}")
        return value.convert(self._stored)
