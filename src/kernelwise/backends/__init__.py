"""The built-in kernels, by device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kernelwise.core.kernels.registry import Registry

if TYPE_CHECKING:
    from kernelwise.core.kernels.kernel import Kernel


def kernels() -> tuple[Kernel, ...]:
    from kernelwise.backends import cpu, cuda

    return *cpu.kernels(), *cuda.KERNELS


def builtin_kernels() -> Registry:
    """A new registry of the built-in kernels, to merge into another or to restore from."""
    registry = Registry("builtin")
    for kernel in kernels():
        registry.register(kernel)
    return registry
