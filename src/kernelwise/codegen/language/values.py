"""Values and pointers of the kernel language.

A value is a number of lanes of one dtype, and its operators mean what NumPy's do on arrays, with
two differences: dtypes never mix silently, and `//`, `%`, `<<` and `>>` are the bare machine
operations (see `maths` for NumPy's). A one-lane value or a Python number spreads to all lanes.
Floating-point operations round as written: nothing is contracted or reordered.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from kernelwise.core.arrays.dtypes import UNSIGNED, boolean, float16, float32, float64, int64, uint8

if TYPE_CHECKING:
    from kernelwise.codegen.language.builder import KernelBuilder

Number: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"

_Method: TypeAlias = "Callable[[Value, Any], Value]"

_FLOAT_TYPES: dict[np.dtype, str] = {float16: "half", float32: "float", float64: "double"}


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


def _operator(
    signed: str, unsigned: str | None = None, floating: str | None = None
) -> tuple[_Method, _Method]:
    """The method for a binary operator, and the one for when the value stands on its right."""

    def forward(self: Value, other: Number) -> Value:
        a, b = self.k.match(self, other)
        name = {"f": floating, "i": signed}.get(a.dtype.kind, unsigned or signed)
        if not name:
            raise TypeError(f"no {signed} for {a.dtype}")
        result = boolean if "cmp" in name else a.dtype
        return self.k.emit(result, a.lanes, f"{name} {a.typed}, {b.text}")

    def reflected(self: Value, other: Number) -> Value:
        return forward(*reversed(self.k.match(self, other)))

    return forward, reflected


class Value:
    __slots__ = ("dtype", "k", "known", "lanes", "text")
    __array_ufunc__ = None  # a NumPy scalar on the left defers to the operators below

    def __init__(
        self, k: KernelBuilder, dtype: np.dtype, lanes: int, text: str, known: Any = None
    ) -> None:
        self.k = k
        self.dtype = dtype
        self.lanes = lanes
        self.text = text
        self.known = known  # the number in every lane, if it is a constant

    @property
    def type(self) -> str:
        return type_text(self.dtype, self.lanes)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.text}"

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

    def convert(self, dtype: np.dtype) -> Value:
        """The machine's conversion: a float must be in an integer's range. See `casts.cast`."""
        source = self.dtype
        if dtype == source:
            return self
        if dtype == boolean:
            return self != 0
        widening = source == boolean or dtype.itemsize > source.itemsize
        if source.kind == "f" and dtype.kind == "f":
            name = "fpext" if widening else "fptrunc"
        elif source.kind == "f":
            name = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        elif widening:
            name = "sext" if source.kind == "i" else "zext"
        else:
            name = "trunc" if dtype.itemsize < source.itemsize else "bitcast"
        return self.k.emit(
            dtype, self.lanes, f"{name} {self.typed} to {type_text(dtype, self.lanes)}"
        )

    def view(self, dtype: np.dtype) -> Value:
        """The same bits as another dtype; the number of lanes follows from the sizes."""
        if dtype == self.dtype:
            return self
        if boolean in (dtype, self.dtype):
            return (
                self.convert(uint8).view(dtype)
                if dtype != boolean
                else self.view(uint8).convert(dtype)
            )
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.k.emit(dtype, lanes, f"bitcast {self.typed} to {type_text(dtype, lanes)}")

    @property
    def bits(self) -> Value:
        return self.view(UNSIGNED[self.dtype.itemsize])

    def spread(self, lanes: int) -> Value:
        """A one-lane value in every one of `lanes`."""
        if lanes == self.lanes:
            return self
        if self.known is not None:
            return self.k.constant(self.known, self.dtype, lanes)
        if self.lanes != 1:
            raise TypeError(f"cannot mix {self.lanes} lanes with {lanes}")
        pair = f"insertelement {type_text(self.dtype, 2)} poison, {self.typed}, i32 0"
        return self.k.emit(self.dtype, 2, pair).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int | None], other: Value | None = None) -> Value:
        """Lanes by number; those of `other` follow this value's. None leaves a lane undefined."""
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
        """The same value, held in a register as it is: LLVM may not rearrange how it was made."""
        # Only wide x86 registers have segments to mix up, and a bool vector is in none.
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


class Pointer:
    """The address of elements of one dtype. Indices count elements; no alignment is assumed."""

    __slots__ = ("dtype", "k", "text")

    def __init__(self, k: KernelBuilder, dtype: np.dtype, text: str) -> None:
        self.k = k
        self.dtype = dtype
        self.text = text

    @staticmethod
    def at(address: Value) -> Pointer:
        """Of bytes."""
        return Pointer(address.k, uint8, address.k.instruction(f"inttoptr {address.typed} to ptr"))

    @property
    def _stored(self) -> np.dtype:
        return uint8 if self.dtype == boolean else self.dtype

    def _advanced(self, unit: str, count: Index) -> Pointer:
        if isinstance(count, int) and count == 0:
            return self
        offset = self.k.index(count).typed
        return Pointer(
            self.k,
            self.dtype,
            self.k.instruction(f"getelementptr {unit}, ptr {self.text}, {offset}"),
        )

    def __add__(self, elements: Index) -> Pointer:
        return self._advanced(type_text(self._stored), elements)

    def plus_bytes(self, count: Index) -> Pointer:
        return self._advanced("i8", count)

    def view(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.k, dtype, self.text)

    @property
    def address(self) -> Value:
        return self.k.emit(int64, 1, f"ptrtoint ptr {self.text} to i64")

    def load(self, index: Index = 0, lanes: int | None = None, mask: Value | None = None) -> Value:
        """By default a full vector. Lanes outside `mask` are zero, and their memory is not read."""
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
        """Store past the caches, at an address that is a multiple of the vector's size."""
        place, value = (self + index).text, self._storable(value)
        alignment = min(value.lanes * value.dtype.itemsize, self.k.isa.vector_bytes)
        self.k.statement(f"store {value.typed}, ptr {place}, align {alignment}, !nontemporal !0")
        self.k.streamed = True

    def prefetch(self, index: Index = 0, write: bool = False) -> None:
        """A hint, which may point outside the array."""
        arguments = [f"ptr {(self + index).text}", f"i32 {int(write)}", "i32 3", "i32 1"]
        self.k.statement(self.k.call("void", "llvm.prefetch.p0", arguments))

    def _storable(self, value: Value) -> Value:
        if value.dtype != self.dtype:
            raise TypeError(f"cannot store {value.dtype} through a pointer to {self.dtype}")
        return value.convert(self._stored)


def overload(dtype: np.dtype, lanes: int) -> str:
    """The suffix that names an intrinsic's type."""
    element = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else type_text(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"
