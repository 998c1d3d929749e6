"""The package's errors. Each derives from `Error`, and from what NumPy raises in the same place."""

import inspect
import os
import sys
import warnings

import numpy as np

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Error(Exception):
    """The base of all errors that kernelwise raises."""


class ShapeError(Error, ValueError):
    """Shapes or axes that do not fit together."""


class LayoutError(Error, ValueError):
    """A layout that is malformed, or does not fit the array or the other layout."""


class DTypeError(Error, TypeError):
    """A dtype that is unknown, that the op is not defined for, or that `out` cannot take."""


class DeviceError(Error, ValueError):
    """Arrays on different devices, or on one that cannot be used."""


class NoKernelError(Error, TypeError):
    """No kernel may run this problem. The message gives each kernel's reason."""


class KernelError(Error, RuntimeError):
    """A kernel failed."""


class UnforeseenResult(KernelError):
    """A user's op gave another shape or dtype than it gave before, for inputs of the same form."""


class ModelError(Error, ValueError):
    """A model file that cannot be read or run."""


class ArgumentError(Error, ValueError):
    """An argument or setting with an impossible value."""


class GradientError(ArgumentError):
    """A tensor that requires a gradient, which no result of ours could carry."""


class BoundsError(ModelError, ArgumentError):
    """An index that is out of range. In a model, the message starts with the node's label."""


class ArgumentTypeError(Error, TypeError):
    """An argument or setting of the wrong type."""


class AxisError(ShapeError, np.exceptions.AxisError):
    """An axis that the array does not have."""


class ScalarOverflowError(Error, OverflowError):
    """A Python int that the array's dtype cannot hold."""


class TraceError(Error, TypeError):
    """A part of a jit function that cannot be compiled, where it must be."""


def refuse_torch_module(caller: str, value: object) -> None:
    if isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ())):
        raise ArgumentTypeError(
            f'{caller} takes no PyTorch module; use torch.compile(module, backend="kernelwise")'
        )


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called into the package, however deep the call has gone."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
