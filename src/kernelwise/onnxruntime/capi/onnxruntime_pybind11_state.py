"""ONNX Runtime's error classes."""

from kernelwise.core import errors as _errors

__all__ = [
    "DeviceReset",
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelRequiresCompilation",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class Fail(_errors.Error):
    """A failure that has no class of its own."""


class InvalidArgument(_errors.Error):
    """A wrong input or name, or an index out of range."""


class NoSuchFile(_errors.Error):
    """The model's file does not exist."""


class InvalidProtobuf(_errors.ModelError):
    """The file is not an ONNX model."""


class NotImplemented(_errors.ModelError):
    """The model or an option is not supported."""


class InvalidGraph(_errors.ModelError):
    """The model breaks ONNX's rules."""


# Only ONNX Runtime raises the rest, after a fallback.
class NoModel(_errors.Error): ...


class EngineError(_errors.Error): ...


class RuntimeException(_errors.Error): ...


class ModelLoaded(_errors.Error): ...


class EPFail(_errors.Error): ...


class ModelLoadCanceled(_errors.Error): ...


class ModelRequiresCompilation(_errors.Error): ...


class NotFound(_errors.Error): ...


class DeviceReset(_errors.Error): ...
