"""The code for PyTorch's CUDA tensors, on real tensors that are on the host."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import kernelwise as kw
from kernelwise.backends.cuda.torch_tensors import TorchTensors
from kernelwise.core.arrays.devices import DeviceArray
from kernelwise.core.system.digests import digest

from support import DTYPES, run_python

TENSORS = TorchTensors(torch, foreign_stream=None)


def adopted(tensor):
    return DeviceArray(None, tensor, *TENSORS.describe(tensor))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_view_is_described_as_numpy_would(dtype):
    whole = torch.zeros((4, 6), dtype=getattr(torch, dtype.name))
    array, like = adopted(whole[1:, ::2].T), np.zeros((4, 6), dtype)[1:, ::2].T
    assert (array.dtype, array.shape, array.strides) == (like.dtype, like.shape, like.strides)
    assert array.address == TENSORS.address(whole) + 6 * dtype.itemsize
    assert TENSORS.index_of(whole) is None


def test_part_of_an_arena_becomes_a_tensor_of_another_dtype():
    arena = torch.arange(16, dtype=torch.float32).view(torch.uint8)[8:]
    tensor = TENSORS.view(adopted(arena).view(4, (np.dtype("f4"), (2, 3), (4, 16))))
    assert tensor.tolist() == [[3, 7, 11], [4, 8, 12]]
    assert tensor.data_ptr() == arena.data_ptr() + 4


def test_tensors_that_are_more_than_their_memory_are_refused():
    z = torch.ones(2, dtype=torch.complex64).conj()
    for tensor, reason in [
        (torch.nn.Parameter(torch.ones(2)), "requires a gradient"),
        (torch.eye(2).to_sparse(), "sparse"),
        (z, "pending sign"),
        (z.imag, "pending sign"),
    ]:
        with pytest.raises(ValueError, match=reason):
            TENSORS.describe(tensor)


def test_autograd_notices_a_saved_tensor_that_is_written():
    x, saved = torch.ones(2, requires_grad=True), torch.ones(2)
    total = (x * saved).sum()
    TENSORS.note_written(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
    with torch.inference_mode():
        TENSORS.note_written(torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("left", [0, 8, 199])
def test_a_tensor_whose_storage_was_freed_or_cut_is_refused(dtype, left):
    for call in (lambda t: kw.add(t, 1), lambda t: kw.copy(torch.ones(50, dtype=dtype), out=t)):
        tensor = torch.ones(100, dtype=dtype)[50:]
        tensor.untyped_storage().resize_(left)
        with pytest.raises(ValueError, match=r"storage|memory"):
            call(tensor)


def test_threads_follow_pytorchs_flushing_on_and_off():
    script = """
        import torch
        x = np.full(2**23, 2**-126, "f4")
        torch.set_flush_denormal(True)
        flushed = kw.multiply(x, 0.5)
        torch.set_flush_denormal(False)
        print(np.count_nonzero(flushed), np.count_nonzero(kw.multiply(x, 0.5)))
    """
    assert run_python(script) == f"0 {2**23}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_element_of_a_captured_tensor_counts(dtype):
    table = torch.ones(5000, dtype=dtype)
    before = digest(lambda x: x * table)
    assert digest(lambda x: x * table) == before
    table[2500] = 2
    assert digest(lambda x: x * table) != before


def test_a_kernel_whose_captured_tensor_was_edited_is_validated_again(tmp_path):
    script = """
        import os, torch
        table = torch.full((5000,), 3.0)
        table[2500] = float(os.environ["MIDDLE"])
        triple = kw.op(lambda x: x + x + x, name="triple")
        triple.kernel(lambda x: x * table.numpy()[: len(x)], name="table", cost=lambda _: 0)
        print(triple(np.ones(5000, "f4"))[2500], kw.stats().kernels["triple/table@cpu"].calls)
    """
    for middle, calls in [("3", 1), ("30", 0)]:
        printed = run_python(script, MIDDLE=middle, KERNELWISE_CACHE_DIR=str(tmp_path))
        assert printed == f"3.0 {calls}"


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_without_memory_gives_no_address():
    with FakeTensorMode():
        fake = torch.empty(8)
    freed = torch.ones(8)[4:]
    freed.untyped_storage().resize_(0)
    for tensor in (fake, freed):
        with pytest.raises(ValueError, match="has no memory"):
            TENSORS.describe(tensor)
