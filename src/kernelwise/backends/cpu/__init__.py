"""Generated SIMD kernels. Importing a module of them declares them."""

from kernelwise.backends.cpu import sweep_kernels
from kernelwise.backends.cpu.declare import KERNELS

__all__ = ["KERNELS", "sweep_kernels"]
