"""What each ONNX op means, in the operations of `values`. Importing a module declares its ops."""

from kernelwise.onnx.operators import (  # noqa: F401
    arithmetic,
    indexing,
    layers,
    reductions,
    resizing,
    shaping,
    windows,
)
from kernelwise.onnx.operators.declare import OPERATORS

__all__ = ["OPERATORS"]
