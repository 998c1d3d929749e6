"""A built-in kernel is tested by being registered."""

import re

import numpy as np
import pytest

import kernelwise as kw
from kernelwise.ops.catalogue import OPS
from kernelwise.testing import check_kernel


def _only_copies(key):
    """Direct tiles move elements unchanged, so no call of an op that computes can reach them."""
    passes_through = OPS[key.op].kind == "conversion" or key.op in ("astype", "fused")
    return key.variant == "simd_tiles" and key.params.get("direct") and not passes_through


KERNELS = [kernel for kernel in kw.builtin_kernels() if not _only_copies(kernel.key)]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.key.identifier)
def test_builtin_kernel_conforms(kernel):
    kw.negative(np.ones(1))  # loads LLVM here, and not in each child
    try:
        check_kernel(kernel)
    except kw.KernelError as error:
        if not re.search(
            r"no case was eligible.*(fit the registers|this CPU has none)", str(error)
        ):
            raise
        pytest.skip("it is for another CPU")
