"""The graph. A node is a value, and points to those it is made from.

| kind | detail | meaning |
|---|---|---|
| input | its index | an argument: an array, or a Python float |
| constant | the array | |
| map | an `Expr` | the expression over the arguments, broadcast together |
| transpose | the axes | |
| slice | (start, step) per axis | |
| reshape | | in C order |
| reinterpret | | the same bytes, with items of another size along the last axis |
| copy | | the same values; as a result, C-contiguous |
| concatenate | the axis | |
| call | an `Invocation` | an op that is not a sweep |
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays.shapes import Shape
from kernelwise.dispatch.calls.op_function import OpFunction

VIEWS = ("transpose", "slice", "reshape")  # the kinds that only change how memory is read


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """Never changed once made."""

    kind: str
    shape: Shape
    dtype: np.dtype
    args: tuple[Node, ...] = ()
    detail: Any = None
    name: str | None = None  # of the op, for reports
    layouts: tuple[str, str] | None = None  # what a `convert_layout` says of its input and result

    def with_args(self, args: tuple[Node, ...]) -> Node:
        if args == self.args:
            return self
        return Node(self.kind, self.shape, self.dtype, args, self.detail, self.name, self.layouts)


class Invocation(NamedTuple):
    function: OpFunction[..., Any]
    names: tuple[str, ...]  # the parameters that the node's arguments go to
    options: Mapping[str, Any]
