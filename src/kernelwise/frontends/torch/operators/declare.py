"""The table of converters, and what they share.

A converter takes the node's `Types` and then the op's own arguments, with a builder's value for
each tensor and a size for each `SymInt`. Its results are cast to the node's dtypes. It gives None
for a result that it lacks. Whatever it raises leaves the node to PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.sizes import is_symbolic
from kernelwise.core.errors import TraceError
from kernelwise.graph.ir import builder, size_arrays
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.nodes import Node
from kernelwise.ops import numpy_forms

Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}


class Types(NamedTuple):
    result: np.dtype  # of the first result
    common: Callable[[], np.dtype]  # what PyTorch promotes the first two arguments to

    @property
    def working(self) -> np.dtype:
        return dtypes.working_dtype(self.result)


def operator(names: str) -> Callable[[Converter], Converter]:
    """The names are ATen's, each with its overload unless that is the default one."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        return converter

    return register


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise TraceError(reason)


def as_dtype(x: Any, dtype: np.dtype) -> Value:
    """A tensor, a number or a size as an array. An int that does not fit wraps around."""
    if is_symbolic(x):
        x = size_arrays.from_formulas(x)
    if isinstance(x, Node | np.ndarray):
        return builder.cast(x, dtype)
    return np.asarray(numpy_forms.astype(np.array(x), dtype))


def row(name: str, *arguments: Any) -> Value:
    """An elementwise row. A Python number takes the dtype of the last array, and is compiled in."""
    dtype = [x for x in arguments if isinstance(x, Node | np.ndarray)][-1].dtype
    given = (x if isinstance(x, Node | np.ndarray) else as_dtype(x, dtype) for x in arguments)
    return builder.elementwise(
        name, *(x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in given)
    )


def axis_of(dim: int, x: Value) -> int:
    return dim % max(1, len(x.shape))


def axes_of(dims: Sequence[int] | int | None, x: Value) -> tuple[int, ...]:
    """None and an empty list stand for all axes."""
    listed = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return tuple(sorted(axis_of(dim, x) for dim in listed)) if x.shape else ()


def with_axis(x: Value) -> Value:
    """PyTorch lets a tensor with no axes be indexed along axis 0."""
    return x if x.shape else builder.reshape(x, [1])
