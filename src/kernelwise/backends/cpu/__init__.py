"""Generated SIMD kernels. Importing a module of them declares them."""

from importlib import import_module

from kernelwise.backends.cpu.common.declare import KERNELS

__all__ = ["KERNELS"]

# Of two candidates with equal predictions, the one that is declared first wins.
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
for _module in _MODULES:
    import_module(f"{__name__}.{_module}")
