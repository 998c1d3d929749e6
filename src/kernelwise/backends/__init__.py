"""The built-in kernels, by device."""

from kernelwise.backends import cpu, cuda
from kernelwise.core.kernels.registry import Registry

KERNELS = (*cpu.KERNELS, *cuda.KERNELS)


def builtin_kernels() -> Registry:
    """A new registry of the built-in kernels, to merge into another or to restore from."""
    registry = Registry("builtin")
    for kernel in KERNELS:
        registry.register(kernel)
    return registry
