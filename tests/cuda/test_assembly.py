"""NVIDIA's assembler takes each kernel family's PTX for sm_80 and sm_90, and nothing spills."""

import re

import numpy as np
import pytest
from gpu_kit import assemble, cuda_keys, op_name, to_gpu

import kernelwise as kw
from kernelwise.backends.cuda.common.launches import KernelCall
from kernelwise.codegen.llvm import compiler
from kernelwise.codegen.targets import gpu_target
from kernelwise.functions.internal import add_index, gather
from kernelwise.functions.network import log_softmax, rms_norm

from support import bfloat16


def zeros(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


@kw.jit
def residual_block(x, weight):
    return kw.relu(kw.conv(x, weight, padding=1) + x)


IMAGES, LAST, FILTERS = zeros(4, 64, 28, 28), zeros(4, 28, 28, 64), zeros(64, 64, 3, 3)
CALLS = {
    "cuda_rows": [
        (kw.add, zeros(9999), zeros(9999)),
        (kw.power, zeros(99, 99, dtype="f8"), zeros(99, dtype="f8")),
        (kw.jit(lambda x: np.sin(x)), zeros(9999)),
        (kw.jit(lambda x: np.tan(x)), zeros(9999, dtype="f8")),
        (kw.gelu, zeros(9999, dtype=bfloat16)),
    ],
    "cuda_tiles": [
        (kw.convert_layout, IMAGES, "NCHW", "NHWC"),
        (kw.divide, zeros(128, 128, dtype="f2"), zeros(128, 128, dtype="u1").T),
    ],
    "cuda_blocks": [(kw.convert_layout, zeros(2, 20, 9, 9), "NCHW", "NCHW16c")],
    "cuda_gather": [(gather, zeros(99, 64), zeros(7, dtype="i8"), 0)],
    "cuda_positions": [(add_index, zeros(99, dtype="i8"))],
    "cuda_reduce": [(kw.sum, zeros(10**6)), (kw.max, zeros(999, 512, dtype="f2"), 0)],
    "cuda_direct": [
        (kw.max_pool, IMAGES, 3, {"stride": 2, "padding": 1}),
        (kw.conv, LAST, zeros(64, 1, 3, 3), {"groups": 64, "padding": 1, "layout": "NHWC"}),
    ],
    "cuda_lines": [
        (kw.softmax, zeros(64, 4096)),
        (log_softmax, zeros(64, 4096)),
        (rms_norm, zeros(64, 768), zeros(768)),
        (kw.layer_norm, zeros(3300, 8, dtype="f2"), {"axis": 0}),
        (kw.layer_norm, zeros(64, 768), zeros(768), zeros(768)),
        (kw.layer_norm, zeros(999, 64, dtype="f8"), {"axis": 0}),
    ],
    "cuda_scale": [(kw.batch_norm, IMAGES, zeros(64), zeros(64))],
    "cuda_attention": [
        (kw.attention, *[zeros(2, 99, 128, dtype="f2")] * 3, zeros(99, 99), {"causal": True}),
        (kw.attention, *[zeros(2, 99, 256, dtype="f8")] * 3),
    ],
    "cuda_blas": [
        (kw.linear, *(zeros(*shape, dtype="f2") for shape in [(9, 64), (64, 64), (64,)]))
    ],
    "cuda_gemm": [
        (residual_block, zeros(32, 64, 28, 28), FILTERS),
        (kw.conv, LAST, FILTERS, {"padding": 1, "layout": "NHWC"}),
    ],
}


def sources(key, function, *args):
    options = args[-1] if isinstance(args[-1], dict) else {}
    args = args[:-1] if options else args
    (step,) = kw.explain(function, *map(to_gpu, args), **options).steps
    key = kw.KernelKey(step.problem.op, key.variant, device="cuda", params=key.params)
    plan = kw.registry.lookup(key).function.plan(step.problem, 1, **key.params)
    return {each.function.source for each in plan.launches if isinstance(each.function, KernelCall)}


def candidates():
    """Pairs a family's candidates with its calls, so that each appears at least once."""
    for variant, calls in CALLS.items():
        keys = cuda_keys(op_name(calls[-1][0]), variant)
        for number in range(max(len(keys), len(calls))):
            key, call = keys[number % len(keys)], calls[number % len(calls)]
            yield pytest.param(key, call, id=f"{key.label}-{call[0].__name__}")


def test_every_family_is_listed():
    assert {k.key.variant for k in kw.builtin_kernels() if k.key.device == "cuda"} == CALLS.keys()


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize(("key", "call"), list(candidates()))
def test_it_assembles_with_no_spills(key, call, capability):
    found = sources(key, *call)
    assert found
    for source in found:
        ptx = compiler.ptx(source, gpu_target(capability)).decode()
        assert f".target sm_{capability[0]}0" in ptx
        assert assemble(ptx) * source.threads <= 65536
        assert not re.search(r"\.ftz|\.approx|\bcall\b", ptx)


def test_a_new_size_or_scalar_compiles_nothing():
    key = cuda_keys("add")[0]
    assert sources(key, kw.add, zeros(9999), 1.5) == sources(key, kw.add, zeros(77), -2.0)
    key, options = cuda_keys("conv", "cuda_gemm")[0], {"padding": 1}
    smaller, larger = zeros(20, 64, 32, 32), zeros(31, 64, 30, 44)
    assert sources(key, kw.conv, smaller, FILTERS, options) == sources(
        key, kw.conv, larger, FILTERS, options
    )
