"""Generated SIMD kernels. Importing a module of them declares them."""

from kernelwise.backends.cpu import (  # noqa: F401
    blas,
    block_kernels,
    conv_kernels,
    dot_products,
    gather_kernels,
    indirect_conv,
    narrow_conv,
    normalisation_kernels,
    plane_window,
    product_kernels,
    reduction_kernels,
    short_products,
    sliding_window,
    sweep_kernels,
    window_kernels,
    winograd_kernels,
)
from kernelwise.backends.cpu.declare import KERNELS

__all__ = ["KERNELS"]
