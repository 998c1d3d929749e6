"""A built-in kernel is tested by being registered."""

import re

import numpy as np
import pytest
from sampling import sweep

import kernelwise as kw
from kernelwise.testing import check_kernel

# Those for a GPU are in tests/cuda.
KERNELS = kw.builtin_kernels().filter(lambda kernel: not kernel.key.variant.startswith("cuda"))


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.key.identifier)
@sweep(1 / 16, per=lambda kernel: kernel.key.variant)
def test_builtin_kernel_conforms(kernel):
    kw.negative(np.ones(1))  # loads LLVM here, and not in each child
    try:
        check_kernel(kernel)
    except kw.KernelError as error:
        if not re.search(r"no case was eligible.*(fit the registers|this CPU has no)", str(error)):
            raise
        pytest.skip("it is for another CPU")
