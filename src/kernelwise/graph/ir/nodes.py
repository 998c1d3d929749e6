"""The graph's nodes. A node is one array value, and `args` are the nodes that it is made from.

Each kind of node has a class. Front ends make them through `builder`, and none is ever changed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.definition import Op


@dataclass(eq=False, repr=False)
class Node:
    shape: Shape
    dtype: np.dtype
    args: tuple[Node, ...]

    def with_args(self, args: tuple[Node, ...]) -> Self:
        """The same operation on other nodes, which have the same shapes and dtypes."""
        return self if args == self.args else replace(self, args=args)


@dataclass(eq=False, repr=False)
class Input(Node):
    """An argument of the function: an array, or a Python float."""

    index: int


@dataclass(eq=False, repr=False)
class Constant(Node):
    array: np.ndarray


@dataclass(eq=False, repr=False)
class SizeArray(Node):
    """An array of symbolic sizes, in C order. The program computes them in each call."""

    sizes: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Operation(Node):
    """A node that reports list under its `name`, if it has one."""

    name: str | None


@dataclass(eq=False, repr=False)
class Map(Operation):
    """An elementwise expression over the arguments, which are broadcast together."""

    expr: Expr
    is_cast: bool = False  # as in NumPy, a cast keeps the memory order of its argument


@dataclass(eq=False, repr=False)
class Copy(Operation):
    """The same values. As a result of the graph, they are C-contiguous."""

    layouts: tuple[str, str] | None = None  # of the argument and the result, if they were stated


@dataclass(eq=False, repr=False)
class Concatenate(Operation):
    axis: int


@dataclass(eq=False, repr=False)
class Call(Operation):
    """A call of an op that has kernels of its own. The node's value is the op's first result.

    `problem` describes the call on C-contiguous arguments. Its `detail` is the op's typed record.
    """

    op: Op
    options: Mapping[str, Any]
    problem: Problem
    layouts: tuple[str, str] | None = None  # as for `Copy`
    label: str | None = None  # names the call in the error for an index that is out of bounds

    @property
    def operands(self) -> dict[str, Node]:
        """The arguments, by the names of the op's parameters."""
        return dict(zip(self.problem.names, self.args, strict=True))


@dataclass(eq=False, repr=False)
class LaterResult(Node):
    """A result after the first of the `Call` that is its argument."""

    index: int


class Quantise(Node):
    """To uint8, from x, one scale and one zero point. `simplify` leaves no such node."""


@dataclass(eq=False, repr=False)
class Dequantise(Node):
    """To float32, from x, its scale and its zero point. `simplify` leaves no such node.

    x is uint8 activations with one scale, a constant of bytes, or a product's int32 sums.
    """

    axis: int = 0  # These are as in `quantisation.Scaling`.
    block: int = 0


class Reindex(Node):
    """A node that only changes how its argument's elements are indexed."""


@dataclass(eq=False, repr=False)
class Transpose(Reindex):
    axes: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Slice(Reindex):
    starts: tuple[int, ...]
    steps: tuple[int, ...]


class Reshape(Reindex):
    """It reads and writes in C order."""


class Reinterpret(Node):
    """The same bytes, as items of another size along the last axis."""
