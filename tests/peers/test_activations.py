"""The activations mean what PyTorch's do."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import kernelwise as kw

PAIRS = {
    "relu": (kw.relu, functional.relu),
    "sigmoid": (kw.sigmoid, torch.sigmoid),
    "silu": (kw.silu, functional.silu),
    "hardswish": (kw.hardswish, functional.hardswish),
    "erf": (kw.erf, torch.erf),
    "gelu": (kw.gelu, functional.gelu),
    "gelu_tanh": (partial(kw.gelu, approximate=True), partial(functional.gelu, approximate="tanh")),
}


@pytest.mark.parametrize("name", PAIRS)
def test_against_pytorch(each_kind_of_kernel, name):
    ours, theirs = PAIRS[name]
    x = np.concatenate([np.linspace(-30, 30, 6001), [np.nan, np.inf, -np.inf]])
    # Now and then PyTorch 2.13 loses digits in its first such call, if that is on several threads.
    theirs(torch.from_numpy(x[:1]))
    np.testing.assert_allclose(ours(x), theirs(torch.from_numpy(x)).numpy(), rtol=1e-14, atol=2e-15)
