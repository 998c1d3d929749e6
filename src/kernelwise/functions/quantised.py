"""`quantize`, and the weight that it gives to `linear` and `matmul`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.dtypes import float32
from kernelwise.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceError,
    DTypeError,
    ShapeError,
)
from kernelwise.core.system.float_mode import in_standard_float_mode
from kernelwise.dispatch.interchange import arrays, foreign_arrays
from kernelwise.frontends.numpy.traced_function import TracedFunction
from kernelwise.functions import network
from kernelwise.functions.declare import Array
from kernelwise.functions.internal import quantised_linear
from kernelwise.graph.ir.coded_weights import kept, takes_block
from kernelwise.graph.ir.constants import freeze
from kernelwise.ops import encode_weights, packed_codes, promotion
from kernelwise.ops.packed_codes import INT4, WORD


def _product(x: Array, codes: Array, scales: Array, bias: Array, form: tuple[Any, ...]) -> Array:
    outputs, block, code_dtype, x_is_second = form
    rank = len(x.shape)
    swap = (*range(rank - 2), rank - 1, rank - 2) if x_is_second and rank > 1 else None
    x = (x.transpose(swap) if swap else x).astype(float32)
    y = quantised_linear(x, codes, scales, outputs=outputs, block=block, code_dtype=code_dtype)
    y = y if bias is None else y + bias.astype(float32)
    return np.transpose(y, swap).copy() if swap else y


_product.__name__ = _product.__qualname__ = "linear"
_PRODUCT = TracedFunction(_product)


class QuantizedWeight(arrays.Packed):
    """A matrix that is held as codes, with a float32 scale for each block of a row."""

    __array_ufunc__ = None  # so that `x @ weight.T` comes here

    def __init__(
        self,
        codes: np.ndarray,
        scales: np.ndarray,
        shape: tuple[int, ...],
        block: int,
        name: str,
        is_transposed: bool = False,
    ) -> None:
        self._codes, self._scales, self._shape = codes, scales, shape
        self._block, self._name, self._is_transposed = block, name, is_transposed

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape[::-1] if self._is_transposed else self._shape

    @property
    def nbytes(self) -> int:
        return self._codes.nbytes + self._scales.nbytes

    @property
    def T(self) -> QuantizedWeight:
        """The transpose, which shares the codes."""
        parts = self._codes, self._scales, self._shape, self._block, self._name
        return QuantizedWeight(*parts, not self._is_transposed)

    @in_standard_float_mode
    def dequantize(self) -> np.ndarray:
        """The float32 matrix that the codes stand for."""
        values = packed_codes.decoded(self._codes, self._name, *self._shape)
        weight = packed_codes.dequantised(values, self._scales, None, self._block)
        return weight.T if self._is_transposed else weight

    def __matmul__(self, other: Array) -> Array:
        return network.matmul(self, other)

    def __rmatmul__(self, other: Array) -> Array:
        return network.matmul(other, self)

    def __eq__(self, other: object) -> bool:
        """Each `.T` is a new object, and a jit function must not trace again for each."""
        if not isinstance(other, QuantizedWeight):
            return NotImplemented
        return self._codes is other._codes and self._is_transposed == other._is_transposed

    def __hash__(self) -> int:
        return hash((id(self._codes), self._is_transposed))

    def __reduce__(self) -> tuple[Any, ...]:
        rest = self._shape, self._block, self._name, self._is_transposed
        return _unpickled, (self._codes, self._scales, *rest)

    def __repr__(self) -> str:
        return f"<kernelwise {self._name} weight {list(self.shape)} in blocks of {self._block}>"

    def redirect(self, op: str, arguments: Mapping[str, Any]) -> arrays.Redirected:
        others = {name: x for name, x in arguments.items() if x is not self and name != "out"}
        is_weight = op == "linear" and arguments["weight"] is self
        if not (is_weight or op == "matmul") or len(others) != 1 + is_weight:
            raise ArgumentTypeError(f"{op}: {_WHERE_TAKEN}")
        x, bias = _as_array(op, next(iter(others.values()))), _as_array(op, arguments.get("bias"))
        x_is_second, out = arguments.get("a") is self, {"out": arguments["out"]}
        given = [each.dtype for each in (x, bias) if each is not None]
        is_float32 = all(map(_is_real, given)) and promotion.common([*given, float32])[0] == float32
        sums_rows = self._is_transposed == (op == "matmul" and not x_is_second)
        outputs, inputs = self._shape
        fits = x is not None and len(x.shape) > 0 and (bias is None or bias.shape == (outputs,))
        fits = fits and x.shape[-min(len(x.shape), 1 + x_is_second)] == inputs
        # A jit function would broadcast into an `out` that the op refuses.
        fits = fits and _suits(arguments["out"], x, outputs, x_is_second)
        if fits and is_float32 and sums_rows and 0 not in self._shape:
            form = outputs, self._block, self._name, x_is_second
            return _PRODUCT, (x, self._codes, self._scales, bias, form), out
        # The op itself serves what the kernel does not, and gives the error for a wrong call.
        plain = {name: self.dequantize() if x is self else x for name, x in arguments.items()}
        return getattr(network, op), (), plain


def _unpickled(codes: np.ndarray, scales: np.ndarray, *rest: Any) -> QuantizedWeight:
    """The arrays become constants again, or each jit function would copy them."""
    return QuantizedWeight(freeze(codes, copy=False), freeze(scales, copy=False), *rest)


_WHERE_TAKEN = "a quantised weight can only be the weight of linear, or one factor of matmul"


def _is_real(dtype: np.dtype) -> bool:
    return dtype.kind in "biu" or dtypes.is_float(dtypes.native(dtype))


def _suits(out: Any, x: Array, outputs: int, x_is_second: bool) -> bool:
    shape = [*x.shape]
    shape[-min(len(shape), 1 + x_is_second)] = outputs
    return out is None or getattr(out, "shape", None) == tuple(shape)


def _as_array(op: str, value: Any) -> Any:
    if isinstance(value, arrays.Packed):
        raise ArgumentTypeError(f"{op}: {_WHERE_TAKEN}")
    if value is None or isinstance(value, arrays.Traced):
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise DTypeError(f"{op}: a masked array cannot go with a quantised weight")
    if foreign_arrays.as_device_array(op, value) is not None:
        raise DeviceError(f"{op}: quantised weights are for the CPU, but an array is on a GPU")
    return np.asarray(arrays.to_host_array(op, value))


def _code_dtype(dtype: Any) -> str:
    if isinstance(dtype, str) and dtype == INT4:
        return INT4
    info = dtypes.dtype_info(dtype)
    if info and (info.decode or info.dtype == dtypes.int8 or dtypes.is_narrow_float(info.dtype)):
        return info.name
    raise DTypeError(
        f"quantize: {info.name if info else dtype!r} has no decoder; use 'int4', 'int8', "
        "'float16', 'bfloat16', or a dtype that register_dtype was given decode and encode for"
    )


@in_standard_float_mode
def quantize(weight: Array, dtype: Any = "int8", block: int | None = None) -> QuantizedWeight:
    """A weight of (outputs, inputs) as codes, which `linear` and `matmul` decode in registers.

    `dtype` is "int4", "int8", or a dtype that has a decoder. Each `block` of neighbouring inputs
    in a row has a scale of its own, and by default the whole row has one.
    """
    name = _code_dtype(dtype)
    if isinstance(weight, arrays.Traced | arrays.Packed) or weight is None:
        raise ArgumentTypeError(
            f"quantize: weight must be an array whose values are known, not {weight!r}"
        )
    matrix = _as_array("quantize", weight)
    if matrix.ndim != 2:
        raise ShapeError(f"quantize: weight has shape {matrix.shape} but must be (outputs, inputs)")
    if not _is_real(matrix.dtype):
        raise DTypeError(f"quantize: weight must hold real numbers, not {matrix.dtype}")
    inputs = max(1, matrix.shape[1])
    size = inputs if block is None else shapes.as_integer("quantize", "block", block)
    if isinstance(block, bool) or size < 1 or not takes_block(size, inputs):
        raise ArgumentError(
            f"quantize: block must be a positive multiple of {WORD}, or None for whole rows, "
            f"not {block}"
        )
    size = min(size, inputs)
    codes, scales = encode_weights.encode(matrix, name, size)
    return QuantizedWeight(kept(codes), kept(scales), matrix.shape, size, name)
