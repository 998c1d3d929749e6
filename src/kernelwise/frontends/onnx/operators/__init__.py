"""What each ONNX op means, in terms of the graph builder. Importing a module declares its ops."""

from importlib import import_module
from pkgutil import iter_modules

from kernelwise.frontends.onnx.operators.declare import OPERATORS

__all__ = ["OPERATORS"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
