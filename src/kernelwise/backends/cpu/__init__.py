"""Generated SIMD kernels. Importing a module of them declares them."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelwise.core.kernels.kernel import Kernel

# Of two candidates with equal predictions, the one that is listed first wins.
_MODULES = (
    *("sweep.plan", "gemm.blas", "sweep.blocked_layouts", "conv.plan", "gemm.plan"),
    *("gemm.plan_dots", "index.gather", "conv.plan_indirect", "conv.plan_narrow"),
    *("reduce.plan", "norm.plan", "window.plan", "window.plan_planes", "gemm.short_products"),
    *("window.plan_sliding", "winograd.plan", "index.add_index"),
    *("winograd.plan_1d", "recurrent.plan", "attention.plan", "gemm.plan_streamed"),
    *("index.scatter", "index.accumulate", "index.nonzero", "order.arg_extreme", "order.top_k"),
    *("order.sort_rows", "order.suppress_boxes", "order.pool_indices"),
    *("resample.grid_sample", "resample.roi_align"),
    *("integer.plan", "integer.depthwise", "decode.plan"),
)


def kernels() -> list[Kernel]:
    """They are slow to import, and a jit function's routines need none of them."""
    from kernelwise.backends.cpu.common.declare import KERNELS

    names = [import_module(f"{__name__}.{module}").__name__ for module in _MODULES]
    return sorted(KERNELS, key=lambda kernel: names.index(kernel.function.plan.__module__))
