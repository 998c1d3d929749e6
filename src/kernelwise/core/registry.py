"""Registries of kernels. A key has one owner."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import NamedTuple

from kernelwise import _kwnative
from kernelwise.core.errors import ArgumentTypeError, Error
from kernelwise.core.kernel import Kernel
from kernelwise.core.keys import KernelKey
from kernelwise.core.locks import fork_safe_lock

# Changes are rare and quick, so one lock serves all registries and merging cannot deadlock.
_lock = fork_safe_lock()


class Priority(IntEnum):
    """Who owns a key when two kernels claim it. It says nothing of speed."""

    LOW = 0
    NORMAL = 1
    HIGH = 2


class _Owner(NamedTuple):
    kernel: Kernel
    priority: Priority


class Registry:
    """Kernels by key. Safe to use from many threads; a change applies from the next call."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self._owners: dict[str, _Owner] = {}
        self._by_op: dict[str, tuple[Kernel, ...]] = {}

    def register(self, kernel: Kernel, priority: Priority = Priority.NORMAL) -> bool:
        """Add a kernel, unless its key is held at this priority or a higher one.

        Returns whether the kernel now owns the key.
        """
        if not isinstance(kernel, Kernel):
            raise ArgumentTypeError(f"only a Kernel can be registered, not {kernel!r}")
        _check_priority(priority)
        with _lock:
            self._claim(_Owner(kernel, priority))
            return self._owners[kernel.key.identifier].kernel is kernel

    def merge(self, other: Registry, priority: Priority | None = None) -> int:
        """Register another registry's kernels, by default at the priorities they have there.

        Returns how many were taken.
        """
        if not isinstance(other, Registry):
            raise ArgumentTypeError(f"only a Registry can be merged, not {other!r}")
        if priority is not None:
            _check_priority(priority)
        with _lock:
            return sum(
                self._claim(owner if priority is None else _Owner(owner.kernel, priority))
                for owner in list(other._owners.values())
            )

    def unregister(self, key: KernelKey | str) -> bool:
        """Remove the kernel with this key or identifier. Returns whether there was one."""
        with _lock:
            kernel = self.lookup(key)
            if kernel is not None:
                del self._owners[kernel.key.identifier]
                self._changed(kernel.key.op)
            return kernel is not None

    def clear(self) -> None:
        with _lock:
            self._owners.clear()
            self._by_op.clear()
            _kwnative.invalidate()

    def lookup(self, key: KernelKey | str) -> Kernel | None:
        """The kernel with this key or identifier, or None."""
        owner = self._owners.get(str(key))
        if owner is None and isinstance(key, str):
            try:
                owner = self._owners.get(KernelKey.parse(key).identifier)
            except Error:
                return None
        return owner.kernel if owner else None

    def filter(self, predicate: Callable[[Kernel], object]) -> list[Kernel]:
        return [kernel for kernel in self if predicate(kernel)]

    def _for_op(self, op: str) -> tuple[Kernel, ...]:
        """The op's kernels, in an order that does not depend on how they were registered."""
        kernels = self._by_op.get(op)
        if kernels is None:
            with _lock:
                found = (kernel for kernel in self if kernel.key.op == op)
                kernels = self._by_op[op] = tuple(sorted(found, key=lambda k: k.key.identifier))
        return kernels

    def _claim(self, claimant: _Owner) -> bool:
        key = claimant.kernel.key
        owner = self._owners.get(key.identifier)
        if owner is not None and claimant.priority <= owner.priority:
            return False
        self._owners[key.identifier] = claimant
        self._changed(key.op)
        return True

    def _changed(self, op: str) -> None:
        self._by_op.pop(op, None)
        _kwnative.invalidate()

    def __len__(self) -> int:
        return len(self._owners)

    def __iter__(self) -> Iterator[Kernel]:
        with _lock:
            return iter([owner.kernel for owner in self._owners.values()])

    def __contains__(self, item: Kernel | KernelKey | str) -> bool:
        if isinstance(item, Kernel):
            return self.lookup(item.key) is item
        return self.lookup(item) is not None

    def __repr__(self) -> str:
        return f"<Registry {self.name!r} of {len(self)} kernels>"


def _check_priority(priority: object) -> None:
    if not isinstance(priority, Priority):
        raise ArgumentTypeError(
            f"priority must be a Priority, such as Priority.HIGH, not {priority!r}"
        )


default_registry = Registry("default")
