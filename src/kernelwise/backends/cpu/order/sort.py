"""Kernel code for a stable sort of keys, each of which carries its element's position."""

import numpy as np

from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.core.arrays.dtypes import boolean, int64

MAX_INSERTED = 48  # entries. Inserting more takes longer than a radix sort's tables do
_BUCKETS = 256


def entries_bytes(capacity: int, key: np.dtype, position: np.dtype) -> int:
    return 2 * capacity * (key.itemsize + position.itemsize)


class Entries:
    """A list of keys and positions in scratch. Each array has a second half for the radix sort."""

    def __init__(
        self, k: KernelBuilder, scratch: Pointer, capacity: Value, key: np.dtype, position: np.dtype
    ) -> None:
        self._k, self._capacity = k, capacity
        self.keys = scratch.view(key)
        self._positions = (self.keys + 2 * capacity).view(position)
        self.end = self._positions + 2 * capacity

    def position(self, at: Index) -> Value:
        return self._positions.scalar(at).convert(int64)

    def put(self, at: Value, key: Value, position: Value) -> None:
        self.keys.store(at, key)
        self._positions.store(at, position.convert(self._positions.dtype))

    def sort(self, count: Value, in_order: Index = 0) -> None:
        """Sort the first `count` entries, of which the first `in_order` are sorted already."""
        with self._k.when(count <= MAX_INSERTED):
            for at in self._k.range(in_order, count):
                self._insert(at)
        with self._k.when(count > MAX_INSERTED):
            self._radix_sort(count)

    def _insert(self, at: Value) -> None:
        k, keys = self._k, self.keys
        key, position, hole = keys.scalar(at), self.position(at), k.variable(at)

        def goes_before() -> Value:
            no = k.constant(False, boolean)
            return k.choose(hole.value > 0, lambda: key < keys.scalar(hole.value - 1), lambda: no)

        for _ in k.loop_while(goes_before):
            self.put(hole.value, keys.scalar(hole.value - 1), self.position(hole.value - 1))
            hole.value -= 1
        self.put(hole.value, key, position)

    def _radix_sort(self, count: Value) -> None:
        """A pass for each byte in which the keys differ, from the lowest."""
        k, keys, digits = self._k, self.keys, self.keys.dtype.itemsize
        counts = k.on_stack(self._positions.dtype, digits * _BUCKETS)

        def bucket(key: Value, digit: Index) -> Pointer:
            unsigned = (key ^ np.iinfo(key.dtype).min).bits.convert(int64)
            return counts + digit * _BUCKETS + (unsigned >> 8 * digit & _BUCKETS - 1)

        for at in k.range(0, digits * _BUCKETS, k.lanes(counts.dtype)):
            counts.store(at, k.constant(0, counts.dtype, k.lanes(counts.dtype)))
        for at in k.range(count):
            key = keys.scalar(at)
            for place in [bucket(key, digit) for digit in range(digits)]:
                place.store(0, place.scalar() + 1)
        source = k.variable(0)  # the start of the half that holds the entries
        for byte in k.range(digits):
            with k.when(bucket(keys.scalar(source.value), byte).scalar().convert(int64) < count):
                total, target = (
                    k.variable(k.constant(0, counts.dtype)),
                    self._capacity - source.value,
                )
                for at in k.range(byte * _BUCKETS, (byte + 1) * _BUCKETS):
                    held = counts.scalar(at)
                    counts.store(at, total.value)
                    total.value += held
                for at in k.range(source.value, source.value + count):
                    key = keys.scalar(at)
                    free = (place := bucket(key, byte)).scalar()
                    place.store(0, free + 1)
                    self.put(target + free.convert(int64), key, self.position(at))
                source.value = target
        with k.when(source.value != 0):
            for at in k.range(count):
                self.put(at, keys.scalar(source.value + at), self.position(source.value + at))
