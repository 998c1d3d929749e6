"""Turns a declaration into the function of the built-in op of the same name."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias, TypeVar

from kernelwise.dispatch.function import OpFunction
from kernelwise.graph.tracer import FUNCTIONS
from kernelwise.ops.catalogue import OPS

P = ParamSpec("P")
R = TypeVar("R")

Array: TypeAlias = Any
"""An array, anything NumPy makes one of, or a traced array inside `jit`."""


def builtin(declaration: Callable[P, R]) -> OpFunction[P, R]:
    function = FUNCTIONS[declaration.__name__] = OpFunction(OPS[declaration.__name__], declaration)
    return function
