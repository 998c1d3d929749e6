"""Tensor operations on the fastest correct kernel for the machine they run on."""

from kernelwise.backends import builtin_kernels
from kernelwise.core import thread_limits as _thread_limits
from kernelwise.core.arrays.dtypes import dtype_info
from kernelwise.core.arrays.layout_hint import LayoutHint
from kernelwise.core.arrays.layout_inference import infer_layout
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.errors import (
    DeviceError,
    DTypeError,
    Error,
    KernelError,
    LayoutError,
    ModelError,
    NoKernelError,
    ShapeError,
)
from kernelwise.core.kernels.kernel import Kernel
from kernelwise.core.kernels.keys import KernelKey
from kernelwise.core.kernels.registry import Priority, Registry
from kernelwise.core.kernels.registry import default_registry as registry
from kernelwise.core.kernels.requirements import Requires
from kernelwise.core.settings import config, set_config
from kernelwise.dispatch.calls import plugins as _plugins
from kernelwise.dispatch.calls.custom_function import op
from kernelwise.dispatch.explain import explain, tune
from kernelwise.dispatch.reports.plot import plot
from kernelwise.dispatch.reports.profiler import profile
from kernelwise.dispatch.reports.statistics import reset_stats, stats
from kernelwise.frontends.numpy.codecs import register_dtype
from kernelwise.frontends.numpy.jit_function import jit
from kernelwise.functions import internal as _internal  # noqa: F401 (declares its ops)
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
    softmax,
)
from kernelwise.functions.preference import preferred_layout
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
    "abs",
    "add",
    "astype",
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
    "register_dtype",
    "registry",
    "relu",
    "reset_stats",
    "rint",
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

registry.merge(builtin_kernels())
# Plug-ins are loaded on first use, because finding them is slow and they import this package.
registry.on_first_use.append(_plugins.load)
_thread_limits.register()
