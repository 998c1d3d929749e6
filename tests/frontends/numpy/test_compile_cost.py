"""Compiled code and memory do not grow faster than the job. They are counted, not timed."""

import tracemalloc

import numpy as np
import pytest
from plain_calls import check, whole

import kernelwise as kw
from kernelwise.codegen.llvm import compiler

from support import assert_same, assert_sums


@pytest.fixture
def kernels(monkeypatch):
    """A list that grows each time that a kernel or a routine is asked for, cached or not."""
    found = []

    def counting(function):
        return lambda *args, **kwargs: found.append(1) or function(*args, **kwargs)

    for name in "compiled", "compiled_ir":
        monkeypatch.setattr(compiler, name, counting(getattr(compiler, name)))
    return found


def stencil(u, steps):
    for _ in range(steps):
        u[1:-1] = (u[:-2] + u[2:]) / 2


def formula(u, steps):
    for _ in range(steps):
        u = u * 0.5 + 1
    return u


def shrinking(u, steps):
    i = 0
    while i < steps:
        u[i + 1 :] -= u[i] / 64
        i += 1


def stacked_states(x, steps):
    states = []
    for _ in range(steps):
        x = x * 0.999 + 0.001
        states.append(x)
    return np.stack(states)


@pytest.mark.parametrize("function", [stencil, formula, shrinking, stacked_states])
def test_more_trips_need_no_more_code(kernels, function):
    strict = function is not stacked_states  # NumPy stacks a list whose length is not known.
    check(function, (whole(10_000), 40), strict=strict)
    few = len(kernels)
    jitted = check(function, (whole(10_000), 400), strict=strict)
    assert 0 < len(kernels) - few <= few <= 5
    programs = kw.stats().programs_chosen
    for steps in range(50, 70):
        jitted(whole(10_000 + steps), steps)
    assert kw.stats().programs_chosen == programs


def test_sizes_that_keep_changing_settle_on_a_few_routines():
    before = kw.stats().programs_chosen
    check(stencil, *((whole(size), size % 7) for size in range(40)))
    assert kw.stats().programs_chosen - before <= 6


def with_ops(a, b):
    d = a[:, None] - b
    return kw.sum(kw.exp(-d * d) * kw.tanh(d) + kw.erf(d), -1)


def with_numpy(a, b):
    d = a[:, None] - b
    return (np.exp(-d * d) * np.tanh(d) + np.sin(d)).sum(-1)


@pytest.mark.parametrize("function", [with_ops, with_numpy])
def test_a_broadcast_that_is_reduced_is_never_stored(function):
    """It would take 80 MB."""
    a, b = whole((200, 512), "f4") / 4, whole((200, 512), "f4", 1) / 4
    jitted = kw.jit(function, strict=True)
    tracemalloc.start()
    jitted(a, b)
    tracemalloc.reset_peak()
    before, result = tracemalloc.get_traced_memory()[0], jitted(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - before < 4e6
    assert before < 40e6, "it keeps a workspace"
    exact = function(a[:2].astype("f8"), b.astype("f8"))
    assert_sums(result[:2], exact, magnitude=2 * 512, terms=512, dtype="f4")


def test_a_formula_that_uses_each_value_twice_stays_linear():
    def f(x):
        for _ in range(60):
            x = (x + x) - x
        return x

    assert_same(kw.jit(f, strict=True)(whole(9)), whole(9))
