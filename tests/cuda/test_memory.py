"""Arrays that claim memory on a GPU which they do not have."""

import cupy
import numpy as np
import pytest
import torch
from gpu_kit import to_gpu, to_host, to_torch

import kernelwise as kw

from support import assert_same

X = np.arange(1024, dtype="f4")
FORM = {"dtype": torch.float32, "device": torch.device("cuda", 0)}


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return NotImplemented


def fake(size, offset):
    with torch._subclasses.FakeTensorMode():
        return torch.empty_strided((offset + size,), (1,), **FORM).as_strided((size,), (1,), offset)


def wrapper(size, offset):
    make = torch.Tensor._make_wrapper_subclass
    return make(Wrapper, (size,), strides=(1,), storage_offset=offset, **FORM)


def resized(size, offset, left=0):
    view = to_torch(np.zeros(offset + size, "f4")).as_strided((size,), (1,), offset)
    view.untyped_storage().resize_(left)
    return view


def over(memory, size, offset=0, stride=4):
    return cupy.ndarray((size,), "f4", cupy.cuda.MemoryPointer(memory, offset), (stride,))


def assert_refused(bad, move, message):
    """The array is refused in any position, even after a similar call has been cached."""
    good, out, twice = move(X), move(X), kw.jit(lambda x: x + x)
    kw.add(good, good, out=out), twice(good)
    for call in [
        lambda: kw.add(good, bad, out=out),
        lambda: kw.add(good, good, out=bad),
        lambda: twice(bad),
        lambda: kw.jit(lambda x: x + bad)(good, out=out),
        lambda: kw.tune(kw.negative, bad),
    ]:
        with pytest.raises(kw.Error, match=message):
            call()
    assert_same(to_host(out), 2 * X)


@pytest.mark.parametrize("offset", [0, 16], ids=["whole", "view"])
@pytest.mark.parametrize("make", [fake, wrapper, resized])
def test_a_tensor_without_memory_is_refused(make, offset):
    assert_refused(make(X.size, offset), to_torch, r": a tensor \(\w+\) has no memory on the GPU")


def test_a_tensor_whose_storage_has_shrunk_is_refused():
    assert_refused(resized(1024, 16, 4159), to_torch, "from byte 64 to 4160 .* has only 4159")
    enough = resized(1024, 16, 4160)
    assert_same(to_host(kw.negative(to_torch(X), out=enough)), -X)


def test_a_result_that_would_be_fake_is_refused():
    x = to_torch(X)
    kw.negative(x)
    with (
        torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True),
        pytest.raises(ValueError, match=r"a tensor \(FakeTensor\) has no memory"),
    ):
        kw.negative(x)


def test_a_cupy_array_without_memory_is_refused():
    freed = to_gpu(X)
    freed.data.mem.free()
    for bad in (freed, over(cupy.cuda.UnownedMemory(0, X.nbytes, None, 0), X.size)):
        assert_refused(bad, to_gpu, r"an array of shape \(1024,\) has no memory on the GPU")


@pytest.mark.parametrize(
    ("offset", "stride", "reach"), [(4, 4, "4 to 4100"), (0, 8, "0 to 8188"), (4088, -4, "-4 to")]
)
def test_a_cupy_array_that_overruns_its_memory_is_refused(offset, stride, reach):
    bad = over(cupy.cuda.alloc(X.nbytes).mem, X.size, offset, stride)
    assert_refused(bad, to_gpu, f"from byte {reach}.* has only 4096")


def test_the_stated_size_of_borrowed_memory_is_not_believed():
    x = to_gpu(X)
    borrowed = over(cupy.cuda.UnownedMemory(x.data.ptr, 0, x, 0), X.size)
    assert_same(to_host(kw.negative(borrowed)), -X)


@pytest.mark.real
def test_arrays_that_cupy_has_borrowed_from_pytorch():
    x = X.reshape(32, 32)
    for borrow in (cupy.from_dlpack, cupy.asarray):
        assert_same(to_host(kw.negative(borrow(to_torch(x)))), -x)


def test_empty_arrays_need_no_memory():
    null = over(cupy.cuda.UnownedMemory(0, 0, None, 0), 0)
    for empty in (fake(0, 16), wrapper(0, 16), resized(0, 16), null):
        assert tuple(kw.negative(empty).shape) == (0,)
        assert to_host(kw.sum(empty)) == 0
