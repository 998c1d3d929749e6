"""Every thread computes in its caller's floating-point mode, and nothing keeps that mode."""

import platform
from contextlib import contextmanager

import numpy as np
import pytest
from onnx_graphs import model_of, node

import kernelwise as kw
from kernelwise import _kwnative

from support import assert_same

# The bits of MXCSR or FPCR.
FLUSH, UPWARD = {"x86_64": (0x8040, 0x4000), "aarch64": (1 << 24, 1 << 22)}[platform.machine()]
LEAST_NORMAL = np.full(2**23, 2**-126, "f4")


@contextmanager
def mode(bits):
    before = _kwnative.swap_float_mode(_kwnative.STANDARD_FLOAT_MODE | bits)
    try:
        yield
    finally:
        left = _kwnative.swap_float_mode(before)
    assert left == _kwnative.STANDARD_FLOAT_MODE | bits


def test_workers_flush_only_while_their_caller_does(four_cores, simd):
    assert kw.explain(kw.multiply, LEAST_NORMAL, 0.5).steps[0].threads > 1
    for _ in range(2):
        with mode(FLUSH):
            flushed = kw.multiply(LEAST_NORMAL, 0.5)
        assert not flushed.any()
        assert (kw.multiply(LEAST_NORMAL, 0.5) == 2**-127).all()


def test_workers_round_as_their_caller_does(four_cores, simd):
    ones = np.ones(2**23, "f4")
    with mode(UPWARD):
        above = kw.add(ones, 2**-30)
    assert (above == 1 + 2**-23).all()
    assert (kw.add(ones, 2**-30) == 1).all()


@pytest.mark.parametrize("first", [lambda f, x: f(x), kw.explain, kw.tune])
def test_a_trace_does_not_keep_the_mode_that_it_was_made_in(simd, first):
    scaled, x = kw.jit(lambda x: x * 1e-40), np.full(3, 2**20, "f4")
    with mode(FLUSH), kw.config(budget=0):
        first(scaled, x)
    assert_same(scaled(x), x * 1e-40)


def test_a_model_does_not_keep_the_mode_that_it_was_loaded_in(simd):
    nodes = [node("Mul", ["w", "w"], ["tiny"]), node("Mul", ["x", "tiny"], ["y"])]
    w, x = np.full(3, 2**-70, "f4"), np.full(3, 2**20, "f4")
    with mode(FLUSH):
        model = kw.load_onnx(model_of(nodes, {"x": x}, {"w": w}))
    assert_same(model(x), np.full(3, 2**-120, "f4"))
