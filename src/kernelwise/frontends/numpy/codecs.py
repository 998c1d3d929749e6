"""`register_dtype`. It is here because `decode` and `encode` are traced, as jit functions are."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelwise import _kwnative
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.dtypes import DTypeInfo
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.errors import ArgumentError, ArgumentTypeError, DTypeError
from kernelwise.core.system.float_mode import in_standard_float_mode
from kernelwise.core.traversal import topological_order
from kernelwise.frontends.numpy import trace_function
from kernelwise.graph.ir.nodes import Constant, Input, Map, Node
from kernelwise.runtime import program_cache


@in_standard_float_mode
def _expression(role: str, function: Callable[[Any], Any], dtype: np.dtype) -> Expr:
    if not callable(function):
        raise ArgumentTypeError(f"register_dtype: {role} must be a function, not {function!r}")
    graph = trace_function.trace(function, (np.zeros(2, dtype),), ())
    expressions: dict[Node, Expr] = {}
    for node in topological_order(graph.results):
        if isinstance(node, Input):
            expressions[node] = Expr.input(0, dtype)
        elif isinstance(node, Constant) and not node.shape:
            expressions[node] = Expr.constant(node.array, node.dtype)
        elif isinstance(node, Map):
            expressions[node] = node.expr.substitute([expressions[arg] for arg in node.args])
        else:
            raise ArgumentError(
                f"register_dtype: {role} may use only elementwise ops and numbers, "
                f"not a {type(node).__name__.lower()}"
            )
    if not graph.returns_one_array:
        raise ArgumentError(f"register_dtype: {role} must return one value")
    return expressions[graph.results[0]]


def register_dtype(
    name: str,
    dtype: Any,
    decode: Callable[[Any], Any] | None = None,
    encode: Callable[[Any], Any] | None = None,
) -> DTypeInfo:
    """Give a NumPy dtype a name, so that it can be copied and have kernels of its own.

    With `decode(bits)`, from an unsigned integer of the dtype's size to a built-in dtype, and
    `encode(value)`, back again, it also gets every elementwise op as generated code.
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise ArgumentError(
            f"register_dtype: the name must be an identifier such as 'q8_8', not {name!r}"
        )
    dtype = dtypes.as_dtype(dtype)
    if (decode is None) != (encode is None):
        raise ArgumentError("register_dtype: give both decode and encode, or neither")
    decoded = encoded = None
    if decode is not None and encode is not None:
        bits = dtypes.UNSIGNED.get(dtype.itemsize)
        if bits is None:
            raise DTypeError(
                f"register_dtype: decode needs items of 1, 2, 4 or 8 bytes, not {dtype.itemsize}"
            )
        decoded = _expression("decode", decode, bits)
        if not (dtypes.is_float(decoded.dtype) or decoded.dtype.kind in "biu"):
            raise DTypeError(
                f"register_dtype: decode must give a built-in real dtype, not {decoded.dtype}"
            )
        encoded = _expression("encode", encode, decoded.dtype)
        if encoded.dtype.kind not in "iu":
            raise DTypeError(
                f"register_dtype: encode must give the bits as an integer, not {encoded.dtype}"
            )
        encoded = encoded.cast(bits)
    info = dtypes.register(DTypeInfo(name, dtype, False, decoded, encoded))
    program_cache.bypass()  # a dtype's name no longer says all about it
    _kwnative.invalidate()
    return info
