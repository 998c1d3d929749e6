"""The ATen ops that have a converter. Importing a module adds its ops to the table."""

from kernelwise.frontends.torch.operators import elementwise, indexing, layers, reductions, shapes
from kernelwise.frontends.torch.operators.declare import CONVERTERS

__all__ = ["CONVERTERS", "elementwise", "indexing", "layers", "reductions", "shapes"]
