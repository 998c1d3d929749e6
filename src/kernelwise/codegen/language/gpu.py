"""The kernel language for one thread of a CUDA block.

Values are scalars: only loads and stores are vectorised. A kernel's parameters follow
`runtime.parameters`. Its one PTX argument is a row of 64-bit words: the address of each array, a
mask of the arrays whose word holds their single element instead, and then the parameters' words.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from kernelwise.codegen.language.builder import SYMBOL, KernelBuilder
from kernelwise.codegen.language.ir import type_text
from kernelwise.codegen.language.values import Index, Value
from kernelwise.codegen.targets import PTX
from kernelwise.core.arrays.dtypes import UNSIGNED, boolean, int32, int64, uint8, uint32, uint64
from kernelwise.runtime.parameters import Number, bind

WARP = 32
WIDEST_ACCESS = 16  # bytes
MAX_SHARED_BYTES = 48 << 10
MAX_WORDS = 512

_ALWAYS_FITS = 256  # A block of this many threads can launch, however many registers each uses.
_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"


class Divisor(NamedTuple):
    """n // value is (the high half of n * multiplier, plus n) >> shift, for any n below 2**31."""

    value: Number
    multiplier: Number
    shift: Number


class Source(NamedTuple):
    """Everything that a kernel's code depends on."""

    kernel: Callable[..., None]
    threads: int  # in a block
    arrays: int
    wide: bool  # indices and offsets need 64 bits
    signature: Hashable  # of its parameters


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
        """Loads consecutive elements, in as few accesses as the alignment allows."""
        k, stored, values = self._k, uint8 if dtype == boolean else dtype, []
        word, lanes, per_word = _access(stored, count, alignment)
        for start in range(0, count, lanes * per_word):
            pointer = self.at(start * stored.itemsize)._pointer(
                min(alignment, lanes * word.itemsize)
            )
            loaded = k.emit(word, lanes, f"load {type_text(word, lanes)}, {pointer}")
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
            pointer = self.at(start * word.itemsize)._pointer(min(alignment, lanes * word.itemsize))
            k.statement(f"store {k.join(values[start : start + lanes]).typed}, {pointer}")

    def _pointer(self, alignment: int) -> str:
        return f"{self._space} {self._text}, align {alignment}"


def _access(dtype: np.dtype, count: int, alignment: int) -> tuple[np.dtype, int, int]:
    """Returns a word dtype, words per access and elements per word. PTX has few vector types."""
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

    def lookup(self, numbers: Sequence[Any], dtype: np.dtype, index: Value) -> Value:
        """A chain of selections, so that a kernel reads no memory but its arguments'."""
        found = self.constant(numbers[0], dtype)
        for position, number in enumerate(numbers[1:], start=1):
            found = self.where(index == position, number, found)
        return found

    # Arguments

    def _word(self, number: int) -> Value:
        return self.emit(int64, 1, f"extractvalue %Words %words, {number}")

    def parameter(self, position: int) -> Value:
        number = self._arrays + 1 + position
        self._words = max(self._words, number + 1)
        return self._word(number).convert(self._index_dtype)

    def memory(self, array: int) -> Memory:
        pointer = self.instruction(f"inttoptr {self._word(array).typed} to {_GLOBAL}")
        return Memory(self, _GLOBAL, pointer)

    def load_scalar(self, array: int, dtype: np.dtype, alignment: int) -> Value:
        """Reads a one-element array, which is passed by value if it is a number from the host."""
        return self.choose(
            (self._word(self._arrays) >> array & 1) != 0,
            lambda: self._word(array).convert(UNSIGNED[dtype.itemsize]).view(dtype),
            lambda: self.memory(array).load(dtype, 1, alignment)[0],
        )

    def divmod(self, number: Index, divisor: int | Divisor) -> tuple[Index, Index]:
        """The number must not be negative."""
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

    # Cooperation between threads. Every thread of the block must reach each of these calls.

    def shared(self, size: int) -> Memory:
        name = f"@shared{len(self._shared)}"
        self._shared.append(f"{name} = internal addrspace(3) global [{size} x i8] undef, align 16")
        return Memory(self, _SHARED, name)

    def barrier(self) -> None:
        self.statement(self.call("void", "llvm.nvvm.barrier0", []))

    def shuffle_xor(self, value: Value, mask: int) -> Value:
        """Returns `value` as the warp's thread number `thread ^ mask` holds it."""
        bits = value.view(UNSIGNED[value.dtype.itemsize])
        if bits.dtype == uint64:
            low, high = (self.shuffle_xor(b.convert(uint32), mask) for b in (bits, bits >> 32))
            return (low.convert(uint64) | high.convert(uint64) << 32).view(value.dtype)
        arguments = ["i32 -1", bits.convert(uint32).typed, f"i32 {mask}", f"i32 {WARP - 1}"]
        theirs = self.emit(uint32, 1, self.call("i32", "llvm.nvvm.shfl.sync.bfly.i32", arguments))
        return theirs.convert(bits.dtype).view(value.dtype)

    def module(self) -> str:
        # Given only a block's size, ptxas spills registers so that more blocks run at once.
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
    """Returns the LLVM IR of `kernel(k, parameters)`."""
    k = GpuBuilder(source)
    source.kernel(k, bind(source.signature, k.parameter))
    return k.module()
