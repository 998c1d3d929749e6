"""Turns a declaration into the function of the built-in op of the same name."""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias, TypeVar

from kernelwise.dispatch.function import OpFunction
from kernelwise.ops.catalogue import OPS

P = ParamSpec("P")
R = TypeVar("R")

Array: TypeAlias = Any
"""An array, anything NumPy makes one of, or a traced array inside `jit`."""


def builtin(declaration: Callable[P, R]) -> OpFunction[P, R]:
    op = OPS[declaration.__name__]
    op.signature = inspect.signature(declaration)
    return OpFunction(op, declaration)
