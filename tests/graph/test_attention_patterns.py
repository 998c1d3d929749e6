"""Attention is found however it is spelt, and only where the op means the same."""

import numpy as np
import pytest
from graph.patterns import assert_close, check, largest, ops, softmax, swap, total
from onnx_graphs import normal, parsed
from sampling import sweep
from size_streams import general_programs, guarded

import kernelwise as kw
from kernelwise.frontends.numpy.traced_function import TracedFunction

LOWEST = np.finfo("f4").min
Q, K, V = normal(2, 4, 5, 8), normal(2, 4, 7, 8, seed=1), normal(2, 4, 7, 6, seed=2)
BIAS = normal(4, 5, 7, seed=3)
KEEP = (np.arange(7) < np.array([[7], [4]]))[:, None, None]
NO_KEYS = KEEP & np.array([True, False])[:, None, None, None]  # the second text is all padding


def guard(weights):
    return np.where(weights != weights, 0, weights)


def additive(keep, fill):
    return np.where(keep, np.float32(0), np.float32(fill))


SCORES = {
    "plain": lambda s, keep, bias: s,
    "divided": lambda s, keep, bias: s / 2.5,
    "scaled twice": lambda s, keep, bias: 0.5 * (s / 3),
    "added mask": lambda s, keep, bias: s * 0.3 + additive(keep, LOWEST),
    "mask first": lambda s, keep, bias: additive(keep, -1e4 * 3e5) + s,
    "hiding mask": lambda s, keep, bias: s + additive(keep, -np.inf),
    "kept": lambda s, keep, bias: np.where(keep, s, LOWEST),
    "filled": lambda s, keep, bias: np.where(~keep, -np.inf, s / 2),
    "mild fill": lambda s, keep, bias: np.where(keep, s, -1.5),
    "scaled after the fill": lambda s, keep, bias: np.where(keep, s, -1.5) * 0.25,
    "scaled after the bias": lambda s, keep, bias: (s + bias) * 0.25,
    "bias and mask": lambda s, keep, bias: s + bias + additive(keep, LOWEST),
    "three terms": lambda s, keep, bias: s + bias + bias[0] + additive(keep, -np.inf),
    "bias, then fill": lambda s, keep, bias: np.where(keep, s + bias, -2.0),
    "fill, then bias": lambda s, keep, bias: np.where(keep, s, -2.0) + bias,
    "two masks": lambda s, keep, bias: np.where(bias > -1, np.where(keep, s, -3.0), -3.0),
    "capped": lambda s, keep, bias: np.tanh(s * 0.5 / 2) * 2 + bias,
    "causal": lambda s, keep, bias: np.where(np.tri(5, 7, 1, bool) & keep, s, -np.inf),
    "causal from a later row": lambda s, keep, bias: np.where(np.tri(5, 7, -1, bool), s, -np.inf),
    "causal with a fill": lambda s, keep, bias: np.where(np.tri(5, 7, 0, bool), s, -1.0),
    "nearly causal": lambda s, keep, bias: np.where(
        np.tri(5, 7, 0, bool) | np.eye(5, 7, 4, bool), s, -np.inf
    ),
    "constant rows": lambda s, keep, bias: s + np.tile(BIAS[0, 0], (5, 1)),
}


@sweep(0.5, per=lambda name, **_: name)
@pytest.mark.parametrize("guards", [False, True])
@pytest.mark.parametrize("name", SCORES)
def test_scores_in_every_spelling(name, guards):
    """A row with no keys keeps its meaning: NaN, zeros behind a guard, or the values' mean."""

    def attend(q, k, v, keep, bias):
        weights = softmax(SCORES[name](q @ swap(k), keep, bias))
        return (guard(weights) if guards else weights) @ v

    for keep in KEEP, NO_KEYS:
        found = check(attend, Q, K, V, keep, BIAS)
    assert "fused_attention" in found
    assert not {"matmul", "softmax"} & set(found)


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_guard_also_clears_the_weights_of_a_score_that_is_not_finite(special, queries):
    def attend(q, k, v):
        return guard(softmax(q @ swap(k))) @ v

    spoilt = Q[:, :, :queries].copy()
    spoilt[0, 1, 0, 2] = special
    assert "fused_attention" in check(attend, spoilt, K, V)


def spelt_out_softmax(s):
    e = np.exp(s - largest(s, -1, keepdims=True))
    return e / total(e, -1, keepdims=True)


def merged(x):
    return x.reshape(-1, *x.shape[2:])


def with_merged_heads(q, k, v):
    scores = (merged(q) @ swap(merged(k))).reshape(2, 4, 5, 7) + BIAS[:, :1]
    return (softmax(merged(scores)) @ merged(v)).reshape(2, 4, 5, 6)


OPERANDS = {
    "scaled query": lambda q, k, v: softmax((q * 0.3) @ swap(k)) @ v,
    "scaled key": lambda q, k, v: softmax(q @ swap(k / 3)) @ v,
    "both scaled": lambda q, k, v: softmax((q * 0.5 * 0.8) @ (swap(k) * 0.5)) @ v,
    "spelt-out softmax": lambda q, k, v: spelt_out_softmax(q @ swap(k)) @ v,
    "one head": lambda q, k, v: softmax(q[0, 0] @ k[0, 0].T + BIAS[0, 0]) @ v[0, 0],
    "no batch": lambda q, k, v: softmax(q[0] @ swap(k[0])) @ v[0],
    "five axes": lambda q, k, v: (
        softmax(q.reshape(2, 2, 2, 5, 8) @ swap(k[:, :2, None])) @ v[:, :2, None]
    ),
    "shared keys": lambda q, k, v: softmax(q @ swap(k[0, 0])) @ v[:1, :1],
    "shared queries": lambda q, k, v: softmax(q[0, 0] @ swap(k)) @ v[0, 0],
    "merged heads": with_merged_heads,
}


@pytest.mark.parametrize("name", OPERANDS)
def test_operands_in_every_spelling(name):
    assert [op for op in check(OPERANDS[name], Q, K, V) if op != "copy"] == ["fused_attention"]


def test_heads_are_split_and_merged_with_no_copy():
    def attend(*arrays):
        q, k, v = (x.reshape(2, 5, 4, 8).transpose(0, 2, 1, 3) for x in arrays)
        heads = merged(softmax(merged(q) @ swap(merged(k))).reshape(2, 4, 5, 5)) @ merged(v)
        return heads.reshape(2, 4, 5, 8).transpose(0, 2, 1, 3).reshape(2, 5, 32) @ normal(32, 3)

    assert check(attend, *(normal(2, 5, 32, seed=n) for n in range(3))) == [
        "fused_attention",
        "matmul",
    ]


def test_a_scale_that_is_an_argument():
    def attend(q, k, v, scale):
        return softmax(q @ swap(k) / scale) @ v

    for scale in 2.0, -0.5:
        assert "fused_attention" in check(attend, Q, K, V, scale)


MISSES = {
    "another axis": lambda q, k, v: softmax(q @ swap(k), -2) @ v,
    "two axes": lambda q, k, v: softmax(q @ swap(k), (-2, -1)) @ v,
    "weights returned": lambda q, k, v: ((w := softmax(q @ swap(k))) @ v, w),
    "scores returned": lambda q, k, v: (softmax(s := q @ swap(k) * 0.5) @ v, s),
    "product read twice": lambda q, k, v: softmax((s := q @ swap(k)) * 0.5) @ v + s[..., :6],
    "unguarded weights returned": lambda q, k, v: (guard(w := softmax(q @ swap(k))) @ v, w),
    "another guard": lambda q, k, v: np.where((w := softmax(q @ swap(k))) != w, 1, w) @ v,
    "weights on the right": lambda q, k, v: swap(q) @ softmax(q @ swap(k)),
    "weights squared": lambda q, k, v: (w := softmax(q @ swap(q))) @ w,
    "scaled weights": lambda q, k, v: (softmax(q @ swap(k)) * 2) @ v,
    "scale for each head": lambda q, k, v: softmax(q @ swap(k) * BIAS[:, :1, :1]) @ v,
    "inverse": lambda q, k, v: softmax(1 / (abs(q) @ abs(swap(k)))) @ v,
    "subtracted from": lambda q, k, v: softmax(BIAS - q @ swap(k)) @ v,
    "scores broadcast": lambda q, k, v: softmax(q[:, :1] @ swap(k[:, :1]) + BIAS) @ v,
    "values broadcast": lambda q, k, v: softmax(q[0] @ swap(k[0])) @ v,
    "rows regrouped": lambda q, k, v: softmax((q @ swap(k)).reshape(2, 4, 7, 5)) @ q,
    "capped after the bias": lambda q, k, v: softmax(np.tanh(q @ swap(k) + BIAS)) @ v,
    "two fills": lambda q, k, v: (
        softmax(np.where(BIAS > 0, np.where(KEEP, q @ swap(k), -1), -2)) @ v
    ),
    "a bias on both sides": lambda q, k, v: (
        softmax(np.where(KEEP, q @ swap(k) + BIAS, -1) + BIAS) @ v
    ),
    "a layer's weight": lambda q, k, v: softmax(q @ K[0, 0].T) @ v,
    "a vector of values": lambda q, k, v: softmax(q @ swap(k)) @ v[0, 0, :, 0],
    "wider values": lambda q, k, v: (softmax(q @ swap(k)) @ v.astype("f8")).astype("f4"),
}


@pytest.mark.parametrize("name", MISSES)
def test_near_misses(name):
    assert "fused_attention" not in check(MISSES[name], Q, K, V)


def test_a_scaled_query_that_is_also_returned():
    def attend(q, k, v):
        return softmax((scaled := q * 0.3) @ swap(k)) @ v, scaled

    assert "fused_attention" in check(attend, Q, K, V)


def with_cache(q, k, v, past_k, past_v):
    k, v = np.concatenate([past_k, k], 2), np.concatenate([past_v, v], 2)
    return softmax(q @ swap(k) * q.shape[-1] ** -0.5) @ v, k, v


def cached(queries, past):
    lengths = [queries] * 3 + [past] * 2
    return [normal(2, 4, length, 8, seed=n) for n, length in enumerate(lengths)]


@pytest.mark.parametrize(("queries", "past"), [(1, 9), (5, 3), (5, 0)])
def test_a_cache_is_appended_to_by_attention(queries, past):
    arrays = cached(queries, past)
    assert "concatenate" not in check(with_cache, *arrays)
    for made, expected in zip(
        TracedFunction(with_cache)(*arrays)[1:], with_cache(*arrays)[1:], strict=True
    ):
        assert np.array_equal(made, expected)


def test_a_cache_with_another_reader_stays_a_concatenation():
    def attend(q, k, v, past_k, past_v):
        k, v = np.concatenate([past_k, k], 2), np.concatenate([past_v, v], 2)
        return softmax((q + k[:, :, -1:]) @ swap(k)) @ v

    assert {"concatenate", "fused_attention"} <= set(check(attend, *cached(2, 3)))


def test_a_cache_whose_parts_differ_stays_a_concatenation():
    def attend(q, k, v, past_k, past_v):
        return with_cache(q, k, past_v, past_k, v)

    assert {"concatenate", "fused_attention"} <= set(check(attend, *cached(2, 3)))


def test_one_jit_program_serves_every_length():
    function = TracedFunction(with_cache)
    with general_programs(varying=dict.fromkeys(range(5), (0, 1, 2))):
        for queries, past in (3, 5), (2, 70), (33, 2), (4, 4):
            arrays = [*map(guarded, cached(queries, past))]
            assert_close(function(*arrays), with_cache(*arrays))
    assert "fused_attention" in ops(function, *arrays)


def test_jit_finds_attention_around_the_softmax_op():
    q, k, v, *_ = cached(5, 3)
    function = kw.jit(lambda q, k, v: kw.softmax(q @ swap(k) / 4, axis=-1) @ v)
    assert_close(function(q, k, v), softmax(q @ swap(k) / 4) @ v)
    assert ops(function, q, k, v)[0] == "fused_attention"


# A decoder's layer as exporters write it. The slots hold the parts that the tests vary.
LAYER = """
layer (float[b, 4, n, 8] q, float[b, 2, n, 8] k, float[b, 2, n, 8] v, float[b, 2, p, 8] past_k,
       float[b, 2, p, 8] past_v, bool[b, 1, 1, t] keep) => (float[b, n, 4, 8] y,
       float[b, 2, t, 8] all_k, float[b, 2, t, 8] all_v)
    <int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64 four = {{4}},
     int64[1] last = {{1}},
     int64[1] axis = {{{axis}}}, int64[5] copies = {{{copies}}}, int64[4] heads = {{0, 4, -1, 8}},
     float nothing = {{0}}, float fill = {{{fill}}}, float scale = {{0.6}}> {{
    all_k = Concat <axis = 2> (past_k, k)
    all_v = Concat <axis = 2> (past_v, v)
    single_k = Unsqueeze (all_k, axis)
    single_v = Unsqueeze (all_v, axis)
    spread_k = Expand (single_k, copies)
    spread_v = Expand (single_v, copies)
    keys = Reshape (spread_k, heads)
    values = Reshape (spread_v, heads)
    past_shape = Shape (past_k)
    whole_shape = Shape (all_k)
    past = Gather (past_shape, two)
    total = Gather (whole_shape, two)
    key_at = Range (zero, total, one)
    positions = Range (past, total, one)
    query_at = Unsqueeze (positions, last)
    visible = {visible}
    allowed = And (visible, keep)
    mask = Where (allowed, nothing, fill)
    columns = Transpose <perm = [0, 1, 3, 2]> (keys)
    left = Mul (q, scale)
    right = Mul (columns, scale)
    products = MatMul (left, right)
    scores = Add (products, mask)
    weights = Softmax (scores)
    empty = IsNaN (weights)
    safe = Where (empty, nothing, weights)
    mixed = MatMul (safe, values)
    y = Transpose <perm = [0, 2, 1, 3]> (mixed)
}}
"""
CAUSAL = "LessOrEqual (key_at, query_at)"
VISIBLE = {
    CAUSAL: np.less_equal,
    "GreaterOrEqual (query_at, key_at)": np.less_equal,
    "Less (key_at, query_at)": np.less,
    "GreaterOrEqual (key_at, query_at)": np.greater_equal,
    "GreaterOrEqual (query_at, zero)": lambda key, query: query >= 0,
    "GreaterOrEqual (query_at, four)": lambda key, query: query >= 4,
}


def run_layer(visible=CAUSAL, fill=-np.inf, axis=2):
    """Checks the model at several sizes, and gives the problem of its attention."""
    copies = ", ".join("2" if at == axis else "1" for at in range(5))
    text = LAYER.format(visible=visible, fill=float(fill), axis=axis, copies=copies)
    model = kw.load_onnx(parsed(text))
    with general_programs(at_most=2, varying=dict.fromkeys(range(5), (0, 2)) | {5: (0, 3)}):
        for batch, new, past in (3, 5, 3), (2, 19, 70), (2, 2, 2), (2, 4, 0):
            q = normal(batch, 4, new, 8)
            rest = [normal(batch, 2, n, 8, seed=s) for s, n in enumerate([new, new, past, past], 1)]
            keep = np.arange(past + new) >= 3 * np.arange(batch)[:, None, None, None]
            whole = [np.concatenate(pair, 2) for pair in (rest[2::-2], rest[3::-2])]
            k, v = (x.repeat(2, 1) if axis == 2 else np.tile(x, (1, 2, 1, 1)) for x in whole)
            seen = VISIBLE[visible](np.arange(past + new), past + np.arange(new)[:, None]) & keep
            with np.errstate(invalid="ignore"):
                heads = guard(softmax(q @ swap(k) * np.float32(0.36) + additive(seen, fill))) @ v
            assert_close(model(q, *rest, keep), (heads.transpose(0, 2, 1, 3), *whole))
            if past == 3:
                example = q, *rest, keep
    steps = kw.explain(model, *example).steps
    (problem,) = (step.problem for step in steps if step.op == "fused_attention")
    return problem, dict(zip(problem.names, problem.inputs, strict=True))


@sweep(0.5, per=lambda visible, **_: visible)
@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
@pytest.mark.parametrize("visible", VISIBLE)
def test_a_decoder_layer(visible, fill):
    problem, inputs = run_layer(visible, fill)
    assert inputs["past_key"].shape == (3, 2, 3, 8)
    assert problem.detail.group == 2
    # With a finite fill, a row that is all padding sees the later keys too.
    causal = VISIBLE[visible] in (np.less_equal, np.less) and fill == -np.inf
    assert problem.options["causal"] == causal
    assert inputs["mask"].shape[-2] == (1 if causal or "zero" in visible else 5)


def test_heads_that_are_tiled_are_not_groups():
    problem, _ = run_layer(axis=1)
    assert problem.detail.group == 1


def test_an_expanded_mask_is_narrowed():
    text = """g (float[b, n, 8] q, float[b, 1, n] keep) => (float[b, n, 8] y)
        <float one = {1}, float low = {-10000}, int64[1] axis = {1}> {
        columns = Transpose <perm = [0, 2, 1]> (q)
        products = MatMul (q, columns)
        shape = Shape (products)
        square = Expand (keep, shape)
        inverse = Sub (one, square)
        mask = Mul (inverse, low)
        scores = Add (products, mask)
        weights = Softmax (scores)
        y = MatMul (weights, q)
    }"""
    model, q, keep = kw.load_onnx(parsed(text)), K[:, 0], KEEP[:, 0].astype("f4")
    assert_close(model(q, keep), softmax(q @ swap(q) + (1 - keep) * -10000) @ q)
    assert kw.explain(model, q, keep).steps[0].problem.output.shape == (2, 1, 7)
