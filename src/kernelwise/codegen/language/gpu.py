"""The kernel language for one thread of a CUDA block.

Values have one lane: only loads and stores are vectors. A kernel's arguments are nested tuples,
fixed when it is generated except for the `Late` numbers in them, which it gets as values. It has
one parameter, a row of 64-bit words: the address of each array, a bit for each whose word holds
its one element instead, and then the late numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from kernelwise.codegen.language.builder import SYMBOL, KernelBuilder
from kernelwise.codegen.language.values import Index, Value, type_text
from kernelwise.codegen.targets import PTX
from kernelwise.core.arrays.dtypes import UNSIGNED, boolean, int32, int64, uint8, uint32, uint64

WARP = 32
WIDEST_ACCESS = 16  # bytes
MAX_SHARED_BYTES = 48 << 10
MAX_WORDS = 512

_ALWAYS_FITS = 256  # threads in a block, however many registers each takes
_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"


class Late(int):
    """A number that may change from launch to launch of one kernel."""


class LateDivisor(Late):
    """One that the kernel only gives to `divmod`."""


class Divisor(NamedTuple):
    """n // value is (the high half of n * multiplier, plus n) >> shift, for any n below 2**31."""

    value: Value
    multiplier: Value
    shift: Value


class _Gap(Enum):
    NUMBER = 1
    DIVISOR = 2


class Source(NamedTuple):
    """All that a kernel's code depends on."""

    kernel: Callable[..., None]
    threads: int  # in a block
    arrays: int
    wide: bool  # indices and offsets need 64 bits
    arguments: Hashable


def _mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(tree, tuple):
        return change(tree)
    items = [_mapped(item, change) for item in tree]
    return tree._make(items) if hasattr(tree, "_make") else tuple(items)


def separated(arguments: Any) -> tuple[Hashable, tuple[int, ...]]:
    """The arguments with gaps for their late numbers, and the words that fill those."""
    words: list[int] = []

    def taken_out(item: Any) -> Any:
        if not isinstance(item, Late):
            return item
        words.append(int(item))
        if not isinstance(item, LateDivisor):
            return _Gap.NUMBER
        shift = (item - 1).bit_length()
        multiplier = (((1 << shift) - item) << 32) // item + 1
        words.extend((multiplier - (multiplier >> 31 << 32), shift))  # its bits, as an int32
        return _Gap.DIVISOR

    return _mapped(arguments, taken_out), tuple(words)


class Memory:
    """Global or shared memory. Offsets are in bytes, and an alignment is the caller's promise."""

    def __init__(self, k: GpuBuilder, space: str, text: str) -> None:
        self._k, self._space, self._text = k, space, text

    def at(self, offset: Index) -> Memory:
        if isinstance(offset, int) and offset == 0:
            return self
        step = f"getelementptr i8, {self._space} {self._text}, {self._k.index(offset).typed}"
        return Memory(self._k, self._space, self._k.instruction(step))

    def load(self, dtype: np.dtype, count: int, alignment: int) -> list[Value]:
        """Neighbouring elements, in as few accesses as the alignment allows."""
        k, stored, values = self._k, uint8 if dtype == boolean else dtype, []
        word, lanes, per_word = _access(stored, count, alignment)
        for start in range(0, count, lanes * per_word):
            place = self.at(start * stored.itemsize)._place(min(alignment, lanes * word.itemsize))
            loaded = k.emit(word, lanes, f"load {type_text(word, lanes)}, {place}")
            for each in map(loaded.lane, range(lanes)):
                shifts = range(0, 8 * word.itemsize, 8 * stored.itemsize)
                values += [(each >> bits if bits else each).convert(stored) for bits in shifts]
        return [value.convert(dtype) for value in values]

    def store(self, values: Sequence[Value], alignment: int) -> None:
        k, values = self._k, [v.convert(uint8) if v.dtype == boolean else v for v in values]
        size = values[0].dtype.itemsize
        word, lanes, per_word = _access(values[0].dtype, len(values), alignment)
        if per_word > 1:
            shifted = [
                v.bits.convert(word) << 8 * size * (i % per_word) for i, v in enumerate(values)
            ]
            values = [
                reduce(or_, shifted[i : i + per_word]) for i in range(0, len(values), per_word)
            ]
        for start in range(0, len(values), lanes):
            place = self.at(start * word.itemsize)._place(min(alignment, lanes * word.itemsize))
            k.statement(f"store {k.join(values[start : start + lanes]).typed}, {place}")

    def _place(self, alignment: int) -> str:
        return f"{self._space} {self._text}, align {alignment}"


def _access(dtype: np.dtype, count: int, alignment: int) -> tuple[np.dtype, int, int]:
    """The word that is moved, how many at once, and the elements in each. PTX has few vectors."""
    size = max(dtype.itemsize, min(count * dtype.itemsize, alignment, WIDEST_ACCESS))
    word = dtype if dtype.itemsize >= min(size, 4) else UNSIGNED[min(size, 4)]
    return word, size // word.itemsize, word.itemsize // dtype.itemsize


class GpuBuilder(KernelBuilder):
    def __init__(self, source: Source) -> None:
        super().__init__(PTX)
        self.threads = source.threads
        self._index_dtype = int64 if source.wide else int32
        self._arrays, self._words = source.arrays, source.arrays + 1
        self._shared: list[str] = []
        self.thread, self.block = self._register("tid", self.threads), self._register("ctaid")

    def _register(self, name: str, below: int = 2**31 - 1) -> Value:
        read = self.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}.x", [])
        bounded = read.replace("call", f"call range(i32 0, {below})", 1)
        return self.emit(uint32, 1, bounded).convert(self._index_dtype)

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(number, self._index_dtype)

    # Arguments

    def _word(self, number: int) -> Value:
        return self.emit(int64, 1, f"extractvalue %Words %words, {number}")

    def filled(self, arguments: Hashable) -> Any:
        def number() -> Value:
            self._words += 1
            return self._word(self._words - 1).convert(self._index_dtype)

        def fill(item: Any) -> Any:
            if item is _Gap.DIVISOR:
                return Divisor(number(), number(), number())
            return number() if item is _Gap.NUMBER else item

        return _mapped(arguments, fill)

    def memory(self, array: int) -> Memory:
        pointer = self.instruction(f"inttoptr {self._word(array).typed} to {_GLOBAL}")
        return Memory(self, _GLOBAL, pointer)

    def only_element(self, array: int, dtype: np.dtype, alignment: int) -> Value:
        """Of an array that may have been passed by value, as a number from the host is."""
        return self.choose(
            (self._word(self._arrays) >> array & 1) != 0,
            lambda: self._word(array).convert(UNSIGNED[dtype.itemsize]).view(dtype),
            lambda: self.memory(array).load(dtype, 1, alignment)[0],
        )

    def divmod(self, number: Index, divisor: int | Divisor) -> tuple[Index, Index]:
        """Of an index that is not negative."""
        if isinstance(divisor, int):
            if isinstance(number, int):
                return divmod(number, divisor)
            quotient = (number.bits // divisor).view(number.dtype)
            return quotient, (number.bits % divisor).view(number.dtype)
        number = self.index(number)
        if number.dtype == int64:
            quotient = (number.bits // divisor.value.bits).view(int64)
        else:
            product = number.bits.convert(uint64) * divisor.multiplier.bits.convert(uint64)
            high = (product >> 32).convert(uint32)
            quotient = ((high + number.bits) >> divisor.shift.bits).view(int32)
        return quotient, number - quotient * divisor.value

    # Working together. Every thread of the block must reach each of these.

    def shared(self, size: int) -> Memory:
        name = f"@shared{len(self._shared)}"
        self._shared.append(f"{name} = internal addrspace(3) global [{size} x i8] undef, align 16")
        return Memory(self, _SHARED, name)

    def barrier(self) -> None:
        self.statement(self.call("void", "llvm.nvvm.barrier0", []))

    def exchanged(self, value: Value, flip: int) -> Value:
        """The value of the warp's thread whose number differs from this one's by these bits."""
        bits = value.view(UNSIGNED[value.dtype.itemsize])
        if bits.dtype == uint64:
            low, high = (self.exchanged(b.convert(uint32), flip) for b in (bits, bits >> 32))
            return (low.convert(uint64) | high.convert(uint64) << 32).view(value.dtype)
        arguments = ["i32 -1", bits.convert(uint32).typed, f"i32 {flip}", f"i32 {WARP - 1}"]
        theirs = self.emit(uint32, 1, self.call("i32", "llvm.nvvm.shfl.sync.bfly.i32", arguments))
        return theirs.convert(bits.dtype).view(value.dtype)

    def module(self) -> str:
        # Told only a block's size, ptxas spills registers so that more blocks run at once.
        limits = [
            "!nvvm.annotations = !{!0}",
            f'!0 = !{{ptr @{SYMBOL}, !"maxntidx", i32 {self.threads}, !"minctasm", i32 1}}',
        ]
        return "\n".join(
            [
                f"%Words = type {{{', '.join(['i64'] * self._words)}}}",
                *self._shared,
                f"define ptx_kernel void @{SYMBOL}(%Words %words) convergent nounwind {{",
                *self._variables,
                *self._lines,
                "ret void\n}",
                *self._declarations.values(),
                *(limits if self.threads > _ALWAYS_FITS else ()),
            ]
        )


def generate(source: Source) -> str:
    """The IR of `kernel(k, arguments)`."""
    k = GpuBuilder(source)
    source.kernel(k, k.filled(source.arguments))
    return k.module()
