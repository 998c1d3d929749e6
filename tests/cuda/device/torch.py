"""As much of PyTorch as kernelwise calls, over the test device. Its streams are not CuPy's."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import machine
import ml_dtypes
import numpy as np
from machine import Queue

strided = "torch.strided"
_state = SimpleNamespace(gradients=True, fake=False, streams=[0] * len(machine.GPUS))


class dtype:
    def __init__(self, name, itemsize):
        self._name, self.itemsize = name, itemsize

    def __str__(self):
        return f"torch.{self._name}"


_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64"
globals().update({name: dtype(name, np.dtype(name).itemsize) for name in _NAMES.split()})
bfloat16 = dtype("bfloat16", np.dtype(ml_dtypes.bfloat16).itemsize)
float8_e5m2 = dtype("float8_e5m2", 1)


class device(NamedTuple):
    type: str
    index: int


def _allocated(size, index):
    before, machine.current.device = machine.current.device, index
    memory = machine.Allocation(size, Queue.of(_state.streams[index]))
    machine.current.device = before
    return memory


class UntypedStorage:
    def __init__(self, size, device):
        self.device = device
        self.resize_(size)

    def resize_(self, size):
        """Unlike PyTorch's, it keeps none of the contents."""
        self._size, self._memory = size, None
        if self.device.type == "cuda":
            self._memory = _allocated(size, self.device.index)

    def data_ptr(self):
        return self._memory.ptr if self._memory else 0

    def nbytes(self):
        return self._size


class _WrappersStorage(UntypedStorage):
    def __init__(self, size, device):
        self._size, self.device, self._memory = size, device, None

    def data_ptr(self):
        raise RuntimeError("a wrapper's storage has no pointer")


class Tensor:
    is_cuda, is_nested, requires_grad, layout, _version = True, False, False, strided, 0

    def __array__(self, dtype=None):
        raise TypeError("a CUDA tensor is not converted to NumPy")

    def set_(self, source, storage_offset, size, stride):
        assert storage_offset >= 0 and min(stride, default=0) >= 0
        self._storage, self._offset = source, storage_offset
        self.shape, self._stride = tuple(size), tuple(stride)
        return self

    @staticmethod
    def _make_wrapper_subclass(cls, size, *, strides, storage_offset, dtype, device):
        tensor = object.__new__(cls)
        tensor.dtype, tensor.device = dtype, device
        storage = _WrappersStorage(
            (storage_offset + _reach(size, strides)) * dtype.itemsize, device
        )
        return tensor.set_(storage, storage_offset, size, strides)

    def as_strided(self, size, stride, storage_offset):
        return copy.copy(self).set_(self._storage, storage_offset, size, stride)

    def untyped_storage(self):
        return self._storage

    def storage_offset(self):
        return self._offset

    def data_ptr(self):
        """With no memory, it is the offset alone."""
        start = self._storage._memory.ptr if self._storage._memory else 0
        return 0 if 0 in self.shape else start + self._offset * self.dtype.itemsize

    def stride(self):
        return self._stride

    def get_device(self):
        return self.device.index

    def is_neg(self):
        return False

    def is_conj(self):
        return False


def _reach(size, stride):
    return 0 if 0 in size else 1 + sum((n - 1) * s for n, s in zip(size, stride, strict=True))


_META = device("meta", None)
_FakeTensor = type("FakeTensor", (Tensor,), {})


def empty_strided(size, stride, *, dtype, device):
    tensor, where = (_FakeTensor(), _META) if _state.fake else (Tensor(), device)
    tensor.dtype, tensor.device = dtype, device
    storage = UntypedStorage(_reach(size, stride) * dtype.itemsize, where)
    return tensor.set_(storage, 0, size, stride)


@contextmanager
def _fake_mode(allow_non_fake_inputs=False):
    before, _state.fake = _state.fake, True
    try:
        yield
    finally:
        _state.fake = before


_subclasses = SimpleNamespace(FakeTensorMode=_fake_mode)


def is_grad_enabled():
    return _state.gradients


@contextmanager
def no_grad():
    before, _state.gradients = _state.gradients, False
    yield
    _state.gradients = before


class Stream:
    def __init__(self):
        self.cuda_stream = Queue(machine.current.device).handle


@contextmanager
def _on_stream(stream):
    index = machine.current.device
    before, _state.streams[index] = _state.streams[index], stream.cuda_stream
    try:
        yield
    finally:
        _state.streams[index] = before


class _Graph:
    def replay(self):
        self._capture.replay(Queue.of(_state.streams[machine.current.device]))


@contextmanager
def _capturing(cuda_graph):
    Queue.drain_all(machine.current.device)
    with _on_stream(side := Stream()):
        cuda_graph._capture = machine.Capture(Queue.of(side.cuda_stream))
        try:
            yield
        finally:
            cuda_graph._capture.end()


def _increment_version(tensor):
    tensor._version += 1


cuda = SimpleNamespace(
    Stream=Stream,
    stream=_on_stream,
    CUDAGraph=_Graph,
    graph=_capturing,
    current_stream=lambda device: SimpleNamespace(cuda_stream=_state.streams[device]),
)
autograd = SimpleNamespace(graph=SimpleNamespace(increment_version=_increment_version))
