"""Tensor operations on the fastest correct kernel for the machine they run on."""

from kernelwise.backends import builtin_kernels
from kernelwise.core import thread_limits as _thread_limits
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
from kernelwise.core.kernel import Kernel
from kernelwise.core.keys import KernelKey
from kernelwise.core.layouts import Layout
from kernelwise.core.registry import Priority, Registry
from kernelwise.core.registry import default_registry as registry
from kernelwise.core.settings import config, set_config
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
from kernelwise.functions.layout import convert_layout, copy, permute
from kernelwise.graph.compiled import jit

__all__ = [
    "DTypeError",
    "DeviceError",
    "Error",
    "Kernel",
    "KernelError",
    "KernelKey",
    "Layout",
    "LayoutError",
    "ModelError",
    "NoKernelError",
    "Priority",
    "Registry",
    "ShapeError",
    "abs",
    "add",
    "astype",
    "builtin_kernels",
    "clamp",
    "config",
    "convert_layout",
    "copy",
    "divide",
    "erf",
    "exp",
    "floor",
    "gelu",
    "hardswish",
    "jit",
    "log",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "permute",
    "power",
    "registry",
    "relu",
    "rint",
    "set_config",
    "sigmoid",
    "silu",
    "sqrt",
    "subtract",
    "tanh",
    "where",
]

registry.merge(builtin_kernels())
_thread_limits.register()
