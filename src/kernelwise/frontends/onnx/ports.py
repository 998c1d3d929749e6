"""A model's inputs and outputs, in the form that ONNX Runtime gives them."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelwise.core.errors import DTypeError, ModelError, ShapeError

if TYPE_CHECKING:
    from kernelwise.core.arrays.shapes import Shape


class InputDTypeError(ModelError, DTypeError):
    """An input whose dtype is not the one that the model declares."""


class InputShapeError(ModelError, ShapeError):
    """An input whose shape is not one that the model declares."""


def onnx_name(name: str) -> str:
    """ONNX's name for one of NumPy's or ml_dtypes'."""
    others = {"float32": "float", "float64": "double", "float4_e2m1fn": "float4e2m1"}
    return others.get(name, name.replace("_", ""))


@cache
def type_name(dtype: np.dtype) -> str:
    """As ONNX's schemas and ONNX Runtime spell it. NumPy works out a `name` anew each time."""
    return f"tensor({onnx_name(dtype.name)})"


class Port:
    """An input or an output. An extent is a number, or a name or None if it may vary."""

    __slots__ = ("dtype", "extents", "name")

    name: str
    dtype: np.dtype
    extents: tuple[int | str | None, ...] | None  # None if even the rank may vary

    # It is no dataclass, because importing and making one would slow a warm start.
    def __init__(
        self, name: str, dtype: np.dtype, extents: tuple[int | str | None, ...] | None
    ) -> None:
        for field, value in (("name", name), ("dtype", dtype), ("extents", extents)):
            object.__setattr__(self, field, value)

    def __reduce__(self) -> tuple[object, ...]:
        return Port, (self.name, self.dtype, self.extents)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a port's {name} cannot be changed")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Port) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash((self.name, self.dtype, self.extents))

    @property
    def type(self) -> str:
        return type_name(self.dtype)

    @property
    def shape(self) -> list[int | str | None]:
        return list(self.extents or ())

    @property
    def fixed_shape(self) -> Shape | None:
        fixed = tuple(n for n in self.extents or () if isinstance(n, int))
        return fixed if fixed == self.extents else None

    @property
    def dynamic_axes(self) -> set[int]:
        return {axis for axis, extent in enumerate(self.shape) if not isinstance(extent, int)}

    def with_inferred(self, extents: tuple[int | str | None, ...] | None) -> Port:
        """A shape that the file declares stays as it is."""
        return Port(self.name, self.dtype, extents) if self.extents is None else self

    def __repr__(self) -> str:
        return f"Port(name={self.name!r}, type={self.type!r}, shape={self.shape})"

    def require_dtype(self, dtype: np.dtype) -> None:
        if dtype != self.dtype:
            raise InputDTypeError(
                f"input {self.name!r} is {dtype} but the model expects {self.dtype}"
            )

    def require_like(self, array: Any) -> None:
        """Check the dtype and the shape of anything that has them."""
        self.require_dtype(array.dtype)
        self.require_shape(array.shape)

    def require_shape(self, shape: Shape) -> None:
        from kernelwise.graph.ir import limits

        declared = shape if self.extents is None else self.extents
        if len(shape) != len(declared) or any(
            isinstance(wanted, int) and n != wanted
            for n, wanted in zip(shape, declared, strict=True)
        ):
            raise InputShapeError(
                f"input {self.name!r} has shape {list(shape)} but the model expects {self.shape}"
            )
        try:
            limits.require_size(shape, self.dtype)
        except ModelError as error:
            raise InputShapeError(f"input {self.name!r}: {error}") from None
