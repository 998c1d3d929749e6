"""What each ONNX op means, in terms of the graph builder. Importing a module declares its ops."""

from kernelwise.frontends.onnx.operators import (  # noqa: F401
    arithmetic,
    indexing,
    layers,
    reductions,
    resize,
    shapes,
    windows,
)
from kernelwise.frontends.onnx.operators.declare import OPERATORS

__all__ = ["OPERATORS"]
