"""Registries of kernels. Each key belongs to one kernel, and priority settles a clash."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from kernelwise import _kwnative
from kernelwise.core.errors import ArgumentError, ArgumentTypeError, Error
from kernelwise.core.system.locks import fork_safe_lock

if TYPE_CHECKING:
    from kernelwise.core.kernels.kernel import Kernel
    from kernelwise.core.kernels.keys import KernelKey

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
        self._by_variant: dict[tuple[str, str], dict[str, Kernel]] = {}
        self._by_op: dict[str, tuple[Kernel, ...]] = {}  # filled on demand
        # A hook that returns False is called again at the next use of the registry.
        self.on_first_use: list[Callable[[Registry], bool]] = []
        # Declaring the built-in kernels takes longer than a warm start, which needs none of them.
        self.initial_kernels: Callable[[], Sequence[Kernel]] | None = None
        self.has_changed = False  # since it got its initial kernels

    def _add_initial_kernels(self) -> None:
        if initial := self.initial_kernels:
            kernels = initial()
            with _lock:
                for kernel in kernels if self.initial_kernels is initial else ():
                    self._store(_Owner(kernel, Priority.NORMAL))
                self.initial_kernels = None

    def _run_first_use_hook(self) -> None:
        """Call this before taking the lock, because a hook may import modules."""
        self._add_initial_kernels()
        if self.on_first_use:
            try:
                load = self.on_first_use.pop()
            except IndexError:  # another thread was first
                return
            if not load(self):
                self.on_first_use.append(load)

    def register(self, kernel: Kernel, priority: Priority = Priority.NORMAL) -> bool:
        """Add a kernel, unless its key is held at this priority or a higher one.

        Returns whether the kernel now owns the key.
        """
        from kernelwise.core.kernels.kernel import Kernel

        if not isinstance(kernel, Kernel):
            raise ArgumentTypeError(f"only a Kernel can be registered, not {kernel!r}")
        _check_priority(priority)
        self._run_first_use_hook()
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
        self._run_first_use_hook()
        other._run_first_use_hook()
        with _lock:
            return sum(
                self._claim(owner if priority is None else _Owner(owner.kernel, priority))
                for owner in list(other._owners.values())
            )

    def unregister(self, key: KernelKey | str) -> bool:
        """Remove the kernel with this key or identifier. Returns whether there was one."""
        self._run_first_use_hook()
        with _lock:
            kernel = self.lookup(key)
            if kernel is not None:
                self._release(kernel.key)
            return kernel is not None

    def clear(self) -> None:
        self._run_first_use_hook()
        with _lock:
            self._owners.clear()
            self._by_variant.clear()
            self._by_op.clear()
            self.has_changed = True
            _kwnative.invalidate()

    def lookup(self, key: KernelKey | str) -> Kernel | None:
        """The kernel with this key or identifier, or None."""
        from kernelwise.core.kernels.keys import KernelKey

        self._run_first_use_hook()
        owner = self._owners.get(str(key))
        if owner is None and isinstance(key, str):
            try:
                owner = self._owners.get(KernelKey.parse(key).identifier)
            except Error:
                return None
        return owner.kernel if owner else None

    def filter(self, predicate: Callable[[Kernel], object]) -> list[Kernel]:
        return [kernel for kernel in self if predicate(kernel)]

    def kernels_for(self, op: str) -> tuple[Kernel, ...]:
        """The op's kernels, oldest first. The tuple is the same object until they change."""
        kernels = self._by_op.get(op)
        if kernels is None or self.on_first_use:
            self._run_first_use_hook()
            with _lock:
                kernels = self._by_op[op] = tuple(kernel for kernel in self if kernel.key.op == op)
        return kernels

    def priority_of(self, key: KernelKey) -> Priority | None:
        self._run_first_use_hook()
        owner = self._owners.get(key.identifier)
        return owner.priority if owner else None

    def define(
        self, kernels: Sequence[Kernel], priority: Priority, supersedes: Callable[[Kernel], bool]
    ) -> None:
        """Register one variant's kernels, and remove its old ones for which `supersedes` is true.

        A clash at equal priority raises an error and changes nothing.
        """
        _check_priority(priority)
        self._run_first_use_hook()
        with _lock:
            variant = self._by_variant.get((kernels[0].key.op, kernels[0].key.variant), {})
            old = {kernel.key for kernel in variant.values() if supersedes(kernel)}
            for key in (kernel.key for kernel in kernels if kernel.key not in old):
                if self.priority_of(key) == priority:
                    raise ArgumentError(
                        f"{key} is already registered at priority {priority.name}; "
                        "give this kernel another name or a higher priority"
                    )
            for key in old:
                self._release(key)
            for kernel in kernels:
                self._claim(_Owner(kernel, priority))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Undo the block's changes if it raises. It may import modules, so no lock is held."""
        self._add_initial_kernels()
        before = list(self._owners.values())
        try:
            yield
        except BaseException:
            with _lock:
                self.clear()
                for owner in before:
                    self._claim(owner)
            raise

    def _claim(self, claimant: _Owner) -> bool:
        key = claimant.kernel.key
        owner = self._owners.get(key.identifier)
        if owner is not None and claimant.priority <= owner.priority:
            return False
        self._store(claimant)
        self._changed(key.op)
        return True

    def _store(self, owner: _Owner) -> None:
        key = owner.kernel.key
        self._owners[key.identifier] = owner
        self._by_variant.setdefault((key.op, key.variant), {})[key.identifier] = owner.kernel

    def _release(self, key: KernelKey) -> None:
        variant = self._by_variant[key.op, key.variant]
        del self._owners[key.identifier], variant[key.identifier]
        if not variant:
            del self._by_variant[key.op, key.variant]
        self._changed(key.op)

    def _changed(self, op: str) -> None:
        self._by_op.pop(op, None)
        self.has_changed = True
        _kwnative.invalidate()

    def __len__(self) -> int:
        self._run_first_use_hook()
        return len(self._owners)

    def __iter__(self) -> Iterator[Kernel]:
        self._run_first_use_hook()
        with _lock:
            return iter([owner.kernel for owner in self._owners.values()])

    def __contains__(self, item: Kernel | KernelKey | str) -> bool:
        from kernelwise.core.kernels.kernel import Kernel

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
