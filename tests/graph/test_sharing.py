"""What is stored, what is computed again, and that neither changes a result."""

import tracemalloc
from itertools import product

import float64_references as exact
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sampling import examples

import kernelwise as kw
from kernelwise.backends.cpu.common import launch
from kernelwise.codegen.llvm import compiler
from kernelwise.frontends.numpy.traced_function import TracedFunction

from support import assert_same, ordinary

pytestmark = pytest.mark.usefixtures("simd")


def steps(function, *args):
    return kw.explain(TracedFunction(function), *args).steps


def operations(function, *args):
    return [name for step in steps(function, *args) for name in (step.op, *step.fused)]


def states(x, count):
    kept = []
    for _ in range(count):
        x = x * 0.999 + 0.001
        kept.append(x)
    return kept


@pytest.mark.parametrize("gather", [np.stack, np.concatenate, tuple])
def test_each_state_of_a_loop_comes_from_the_last_by_one_kernel(gather):
    x, loop = ordinary(10_000, "f8"), lambda x: gather(states(x, 60))
    assert operations(loop, x)[:120] == ["multiply", "add"] * 60
    assert len(steps(loop, x)) == 60
    loaded = compiler.compiled.cache_info().misses
    assert_same(TracedFunction(loop)(x), loop(x))
    assert compiler.compiled.cache_info().misses - loaded <= 1


@examples(20)
@given(st.data())
def test_states_that_are_joined_in_any_way(data):
    picks = st.lists(st.integers(0, 4), min_size=1, max_size=5)
    first, second, axis = data.draw(picks), data.draw(picks), data.draw(st.integers(0, 1))
    x = data.draw(st.sampled_from([ordinary((3, 20)), ordinary((20, 3)).T, ordinary((1, 20))]))

    def joined(x):
        kept = states(x, 5)
        stacked = np.stack([kept[n] for n in first], axis)
        whole = np.concatenate([kept[n] for n in (*first, *second)], axis)
        return stacked, whole * 2, np.concatenate([kept[n] for n in second], axis), kept[first[0]]

    for result, expected in zip(TracedFunction(joined)(x), joined(x), strict=True):
        assert_same(result, expected)
    out = np.stack([x] * len(first))
    TracedFunction(lambda x: np.stack([states(x, 5)[n] for n in first]))(out[0], out=out)
    assert_same(out, np.stack([states(x, 5)[n] for n in first]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (kw.exp(x) + 1, kw.exp(x) + 2),
        lambda x: np.stack([kw.exp(x) + 1, kw.exp(x) + 2]),
        lambda x: kw.exp(x)[1:] - kw.exp(x)[:-1],
        lambda x: kw.sum(kw.exp(x)) + kw.max(kw.exp(x) * x),
    ],
)
def test_a_costly_value_is_computed_once(function):
    x = ordinary(100)
    terms = [
        getattr(s.problem.detail, "term", None) or s.problem.detail.expr for s in steps(function, x)
    ]
    assert sum(node.op == "exp" for term in terms for node in term.nodes()) == 1
    assert_same(TracedFunction(function)(x), function(x))


def test_a_cheap_value_and_halves_that_do_not_overlap_are_not_stored():
    assert len(steps(lambda x: ((x + 1) * 2, (x + 1) * 3), ordinary(100))) == 2
    assert len(steps(lambda x: kw.exp(x)[:50] * kw.exp(x)[50:], ordinary(100))) == 1


def test_the_steps_of_a_stencil_do_not_grow():
    def heat(u):
        for _ in range(30):
            u = u[1:-1] + 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
        return u

    u = ordinary(500)
    assert max(len(step.problem.inputs) for step in steps(heat, u)) <= 5
    assert_same(TracedFunction(heat)(u), heat(u))


def costly(d):
    return kw.exp(-d * d) * kw.tanh(d) + kw.erf(d)


def very_long(d):
    for _ in range(25):
        d = kw.tanh(d) + 0.1
    return d


def shared_by_three(a, b):
    e = kw.exp(-abs(kw.softmax(a)[:, None] - b))
    return kw.sum(e * b, 1) / kw.sum(e, 1) + kw.max(e, (0, 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: kw.sum(costly(a[:, None] - b), -1),
        lambda a, b: kw.mean(costly(a[:, None] - b), 1),
        lambda a, b: kw.min(costly(a[:, None] - b).T, (0, 1)),
        lambda a, b: kw.sum(very_long(a[:, None] - b), -1),
        lambda a, b: kw.sum(sum(a[:, None, n : n + 50] * b[:, n : n + 50] for n in range(12)), -1),
        lambda a, b: kw.sum((a.astype("i4")[:, None] - b.astype("i4")) ** 2, -1),
        lambda a, b: kw.sum(d := costly(a[:, None] - b), -1) + d[:, :, 0],
        shared_by_three,
    ],
)
@kw.config(frozen=True)
def test_a_broadcast_that_is_only_reduced_is_never_stored(function):
    a, b = ordinary((101, 67)), ordinary((90, 67), seed=1)
    compiled = TracedFunction(function)
    np.testing.assert_allclose(compiled(a, b), function(a, b), rtol=1e-5, atol=1e-4)
    tracemalloc.start()
    try:
        compiled(a, b)
        assert tracemalloc.get_traced_memory()[1] < 101 * 90 * 67 * 4 / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("width", [1, 3, 17, 700])
@pytest.mark.parametrize("axis", [0, 2])
def test_a_long_term_against_float64(width, axis):
    a, b = ordinary((11, width)), ordinary((9, width), seed=1)
    result = TracedFunction(lambda a, b: kw.sum(very_long(a[:, None] - b), axis))(a, b)
    d = a.astype("f8")[:, None] - b
    for _ in range(25):
        d = np.tanh(d) + 0.1
    np.testing.assert_allclose(result, d.sum(axis), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("order", [1, -1])
def test_a_concatenation_that_extends_another_copies_two_parts(order):
    weights = [np.rint(ordinary((2, 2 + 2 * n, 1, 1), seed=n)) for n in range(12)]

    def network(x):
        earlier = [x]
        for weight in weights:
            earlier.append(kw.clamp(kw.conv(np.concatenate(earlier[::order], 1), weight), -3, 3))
        return earlier[-1]

    x = np.rint(ordinary((1, 2, 5, 5)))
    with kw.config(auto_layout=False):
        assert len(steps(network, x)) <= 2 * 12 + 3
    assert_same(TracedFunction(network)(x), network(x), signed_zeros=False)


@pytest.mark.parametrize(
    ("variant", "layout"),
    [*product(["simd_direct", "simd_winograd"], ["NHWC", "NCHW"]), ("simd_indirect", "NHWC")],
)
def test_convolutions_over_many_channels_share_their_code(monkeypatch, variant, layout):
    addresses, compiled = [], launch.compiled
    monkeypatch.setattr(
        launch, "compiled", lambda *given: addresses.append(compiled(*given)) or addresses[-1]
    )
    seen = []
    for channels in (68, 80, 92):
        x, weight = ordinary((1, channels, 9, 10)), ordinary((24, channels, 3, 3), seed=1)
        given = np.ascontiguousarray(x.transpose(kw.Layout("NCHW").permutation_to(layout)))
        key = kw.registry.filter(lambda k: k.key.op == "conv" and k.key.variant == variant)[0].key
        addresses.clear()
        with kw.config(kernel=key, auto_layout=False, threads=1):
            result = TracedFunction(lambda x, w=weight: kw.conv(x, w, padding=1, layout=layout))(
                given
            )
        expected = exact.conv(x, weight, [1, 1], [(1, 1)] * 2, [1, 1], 1)
        result = result.transpose(kw.Layout(layout).permutation_to("NCHW"))
        np.testing.assert_allclose(result, expected, rtol=0, atol=3e-6 * abs(expected).max())
        seen.append(addresses[0].address)
    assert len(set(seen)) == 1
