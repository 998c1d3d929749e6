"""Tensor operations on the fastest correct kernel for the machine they run on."""

import importlib as _importlib
import typing as _typing

from kernelwise.core.errors import (
    DeviceError,
    DTypeError,
    Error,
    KernelError,
    LayoutError,
    ModelError,
    NoKernelError,
    ShapeError,
    TraceError,
)
from kernelwise.core.kernels.registry import default_registry as registry
from kernelwise.core.system import import_hooks as _import_hooks

if _typing.TYPE_CHECKING:
    from kernelwise.backends import builtin_kernels
    from kernelwise.core.arrays.dtypes import dtype_info
    from kernelwise.core.arrays.layout_hint import LayoutHint
    from kernelwise.core.arrays.layout_inference import infer_layout
    from kernelwise.core.arrays.layouts import Layout
    from kernelwise.core.kernels.kernel import Kernel
    from kernelwise.core.kernels.keys import KernelKey
    from kernelwise.core.kernels.registry import Priority, Registry
    from kernelwise.core.kernels.requirements import Requires
    from kernelwise.core.settings import config, set_config
    from kernelwise.dispatch.calls.custom_function import op
    from kernelwise.dispatch.explain import explain, tune
    from kernelwise.dispatch.reports.plot import plot
    from kernelwise.dispatch.reports.profiler import profile
    from kernelwise.dispatch.reports.statistics import reset_stats, stats
    from kernelwise.frontends.numpy.codecs import register_dtype
    from kernelwise.frontends.numpy.jit_function import jit
    from kernelwise.functions.attention import attention
    from kernelwise.functions.elementwise import (
        abs,
        add,
        astype,
        clamp,
        divide,
        erf,
        exp,
        floor,
        gelu,
        hardswish,
        log,
        maximum,
        minimum,
        multiply,
        negative,
        power,
        relu,
        rint,
        sigmoid,
        silu,
        sqrt,
        subtract,
        tanh,
        where,
    )
    from kernelwise.functions.layout import conversion_cost, convert_layout, copy, permute
    from kernelwise.functions.network import (
        avg_pool,
        batch_norm,
        conv,
        conv_transpose,
        layer_norm,
        linear,
        matmul,
        max_pool,
        rms_norm,
        softmax,
    )
    from kernelwise.functions.preference import preferred_layout
    from kernelwise.functions.quantised import quantize
    from kernelwise.functions.reductions import max, mean, min, sum
    from kernelwise.onnx import load_onnx
    from kernelwise.tuning.store.transfer import export_tuning, import_tuning

__version__ = "0.1.0"
__all__ = [
    "DTypeError",
    "DeviceError",
    "Error",
    "Kernel",
    "KernelError",
    "KernelKey",
    "Layout",
    "LayoutError",
    "LayoutHint",
    "ModelError",
    "NoKernelError",
    "Priority",
    "Registry",
    "Requires",
    "ShapeError",
    "TraceError",
    "abs",
    "add",
    "astype",
    "attention",
    "avg_pool",
    "batch_norm",
    "builtin_kernels",
    "clamp",
    "config",
    "conv",
    "conv_transpose",
    "conversion_cost",
    "convert_layout",
    "copy",
    "divide",
    "dtype_info",
    "erf",
    "exp",
    "explain",
    "export_tuning",
    "floor",
    "gelu",
    "hardswish",
    "import_tuning",
    "infer_layout",
    "jit",
    "layer_norm",
    "linear",
    "load_onnx",
    "log",
    "matmul",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multiply",
    "negative",
    "op",
    "permute",
    "plot",
    "power",
    "preferred_layout",
    "profile",
    "quantize",
    "register_dtype",
    "registry",
    "relu",
    "reset_stats",
    "rint",
    "rms_norm",
    "set_config",
    "sigmoid",
    "silu",
    "softmax",
    "sqrt",
    "stats",
    "subtract",
    "sum",
    "tanh",
    "tune",
    "where",
]

# Each is imported on first use, so that a process pays only for what it runs.
_NAMES = {
    "backends": "builtin_kernels",
    "core.arrays.dtypes": "dtype_info",
    "core.arrays.layout_hint": "LayoutHint",
    "core.arrays.layout_inference": "infer_layout",
    "core.arrays.layouts": "Layout",
    "core.kernels.kernel": "Kernel",
    "core.kernels.keys": "KernelKey",
    "core.kernels.registry": "Priority Registry",
    "core.kernels.requirements": "Requires",
    "core.settings": "config set_config",
    "dispatch.calls.custom_function": "op",
    "dispatch.explain": "explain tune",
    "dispatch.reports.plot": "plot",
    "dispatch.reports.profiler": "profile",
    "dispatch.reports.statistics": "reset_stats stats",
    "frontends.numpy.codecs": "register_dtype",
    "frontends.numpy.jit_function": "jit",
    "functions.attention": "attention",
    "functions.elementwise": "abs add astype clamp divide erf exp floor gelu hardswish log maximum "
    "minimum multiply negative power relu rint sigmoid silu sqrt subtract tanh where",
    "functions.layout": "conversion_cost convert_layout copy permute",
    "functions.network": "avg_pool batch_norm conv conv_transpose "
    "layer_norm linear matmul max_pool rms_norm softmax",
    "functions.preference": "preferred_layout",
    "functions.quantised": "quantize",
    "functions.reductions": "max mean min sum",
    "onnx": "load_onnx",
    "tuning.store.transfer": "export_tuning import_tuning",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}


def _module(name: str) -> _typing.Any:
    if name == "backends":
        # It imports its own modules, so threads that entered it by different ones could deadlock.
        _importlib.import_module(f"{__name__}.backends.cpu")
    return _importlib.import_module(f"{__name__}.{name}")


if not _typing.TYPE_CHECKING:  # a type checker would take it to offer every name

    def __getattr__(name: str) -> object:
        if name not in (*_MODULES, "onnx"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = (
            getattr(_module(_MODULES[name]), name) if name in _MODULES else _module(name)
        )
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "onnx"})


registry.initial_kernels = lambda: _module("backends").kernels()
# Plug-ins are loaded on first use, because finding them is slow and they import this package.
registry.on_first_use.append(lambda registry: _module("dispatch.calls.plugins").load(registry))
_import_hooks.after_import("threadpoolctl", lambda: _module("core.thread_limits"))
