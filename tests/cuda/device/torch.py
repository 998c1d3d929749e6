"""As much of PyTorch as kernelwise calls, over the test device. Its streams are not CuPy's."""

from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import machine
import ml_dtypes
import numpy as np
from machine import Queue

strided = "torch.strided"
_state = SimpleNamespace(gradients=True, streams=[0] * len(machine.GPUS))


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


class UntypedStorage:
    def __init__(self, memory):
        self._memory = memory

    def data_ptr(self):
        return self._memory.ptr


class Tensor:
    is_cuda, is_nested, requires_grad, layout, _version = True, False, False, strided, 0

    def __array__(self, dtype=None):
        raise TypeError("a CUDA tensor is not converted to NumPy")

    def set_(self, source, storage_offset, size, stride):
        assert storage_offset >= 0 and min(stride, default=0) >= 0
        self._storage, self._offset = source, storage_offset
        self.shape, self._stride = tuple(size), tuple(stride)
        return self

    def untyped_storage(self):
        return self._storage

    def data_ptr(self):
        return (
            0 if 0 in self.shape else self._storage.data_ptr() + self._offset * self.dtype.itemsize
        )

    def stride(self):
        return self._stride

    def get_device(self):
        return self.device.index

    def is_neg(self):
        return False

    def is_conj(self):
        return False


def empty_strided(size, stride, *, dtype, device):
    tensor = Tensor()
    tensor.dtype, tensor.device = dtype, device
    reach = 0 if 0 in size else 1 + sum((n - 1) * s for n, s in zip(size, stride, strict=True))
    before, machine.current.device = machine.current.device, device.index
    memory = machine.Allocation(reach * dtype.itemsize, Queue.of(_state.streams[device.index]))
    machine.current.device = before
    return tensor.set_(UntypedStorage(memory), 0, size, stride)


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
    yield
    _state.streams[index] = before


def _increment_version(tensor):
    tensor._version += 1


cuda = SimpleNamespace(
    Stream=Stream,
    stream=_on_stream,
    current_stream=lambda device: SimpleNamespace(cuda_stream=_state.streams[device]),
)
autograd = SimpleNamespace(graph=SimpleNamespace(increment_version=_increment_version))
