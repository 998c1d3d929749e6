"""ONNX Runtime's own ops against plain NumPy, on generated kernels alone."""

import math
import pickle

import microsoft_nodes as nodes
import numpy as np
import pytest
from microsoft_nodes import Case
from onnx_graphs import assert_agrees, normal
from sampling import sweep
from size_streams import general_programs, guarded

import kernelwise as kw


def check(case, *expected):
    with kw.config(kernel="simd*"):
        results = kw.load_onnx(case.model()).run(None, case.feed)
    for result, right in zip(results, expected, strict=True):
        assert_agrees(result, right.astype(result.dtype))


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def standardised(x, axis=-1, eps=1e-12):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


def rms_norm(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def heads_of(x, heads):
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merged(x):
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


def attend(query, key, value, added=0):
    weights = np.exp(np.float64(query) @ key.swapaxes(2, 3) / query.shape[3] ** 0.5 + added)
    return merged(weights / weights.sum(3, keepdims=True) @ value)


def rotated(x, cos, sin, interleaved):
    half, y = cos.shape[-1], x.copy()
    a, b = (
        np.s_[0 : 2 * half : 2, 1 : 2 * half : 2] if interleaved else np.s_[:half, half : 2 * half]
    )
    y[..., a], y[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return y


X, SKIP, BIAS, GAMMA = normal(2, 5, 12), normal(2, 5, 12, seed=1), normal(12), normal(12, seed=2)


def test_activations():
    y = np.float64(X) + BIAS
    check(Case("Gelu", [X]), gelu(X))
    check(Case("BiasGelu", [X, BIAS]), gelu(y))
    curve = np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))
    check(Case("FastGelu", [X, BIAS]), y * (1 + curve) / 2)
    check(Case("QuickGelu", [X]), X / (1 + np.exp(-1.702 * X)))
    check(Case("BiasAdd", [X, BIAS, SKIP]), y + SKIP)
    check(Case("BiasSplitGelu", [X, BIAS]), y[..., :6] * gelu(y[..., 6:]))


def test_products():
    a, flags = normal(5, 2, 3), {"alpha": 0.5, "transA": 1, "transBatchA": 1}
    check(Case("FusedMatMul", [a, X], flags), np.einsum("kbm,bkn->bmn", a, X) / 2)
    check(Case("TransposeMatMul", [X, SKIP], {"transB": 1}), X @ SKIP.swapaxes(1, 2))
    flags = {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.25}
    y = X[0] @ X[1].T
    check(Case("FusedGemm", [X[0], X[1]], flags), np.maximum(y, y / 4))
    weight, flags = normal(5, 5, 1), {"activation": "Clip", "activation_params": [-1.0, 2.0]}
    y = weight[..., 0] @ X + SKIP
    check(Case("FusedConv", [X, weight, None, SKIP], flags), y.clip(-1, 2))


def test_skip_norms():
    y = X + SKIP[0] + BIAS
    case = Case("SkipLayerNormalization", [X, SKIP[0], GAMMA, -GAMMA, BIAS], outputs="ffff")
    statistics = y.mean(2, keepdims=True), 1 / y.std(2, keepdims=True)
    check(case, standardised(y) * GAMMA - GAMMA, *statistics, y)
    case = Case("SkipSimplifiedLayerNormalization", [X, SKIP[:1], GAMMA, BIAS], {"epsilon": 0.5})
    check(case._replace(outputs="f  f"), rms_norm(y, 0.5) * GAMMA, y)


@pytest.mark.parametrize("last", [0, 1])
def test_group_norms(last):
    def laid_out(x):
        return np.ascontiguousarray(x if last else x.transpose(0, 3, 1, 2))

    def expected(x):
        groups = standardised(x.reshape(2, 12, 3, 4), (1, 3), 1e-5)
        return laid_out(groups.reshape(x.shape) * GAMMA + BIAS)

    x, flags = normal(2, 3, 4, 12), {"groups": 3, "activation": 0, "channels_last": last}
    check(Case("GroupNorm", [laid_out(x), GAMMA, BIAS], flags), expected(x))
    y = expected(whole := x + X[:, None, :1] + BIAS)
    inputs, flags = [laid_out(x), GAMMA, BIAS, X[:, 0].copy(), BIAS], flags | {"activation": 1}
    check(Case("SkipGroupNorm", inputs, flags, "ff"), y / (1 + np.exp(-y)), laid_out(whole))


def embedding(ids, positions=None):
    inputs = [np.int32(ids), None, X[0], X[1], None, GAMMA, BIAS, np.int32(ids) % 2]
    return Case("EmbedLayerNormalization", [*inputs, positions and np.int32(positions)], {}, "fif")


def test_embeddings():
    y = X[0][ids := np.array([[4, 1, 3], [0, 2, 1]])] + X[1, :3]
    check(embedding(ids), standardised(y) * GAMMA + BIAS, np.array([2, 1]), y)


def rotary(positions, **attributes):
    caches = nodes.angles(np.random.default_rng(0), 9, 2)
    attributes |= {"num_heads": 2, "rotary_embedding_dim": 4}
    return Case("RotaryEmbedding", [X, np.int64(positions), *caches], attributes)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embeddings(interleaved):
    case = rotary([4], interleaved=interleaved)
    check(case, merged(rotated(heads_of(X, 2), *(x[4:] for x in case.inputs[2:]), interleaved)))


def test_attention_serves_every_length_with_one_program():
    weights, flags = normal(12, 48) / 4, {"num_heads": 2, "unidirectional": 1}
    case = Case("Attention", [X, weights, None, np.int32([0]), X], flags, "ff", (1,))
    shapes = {0: ["batch", "length", 12], 3: ["bounds"], 4: [2, "batch", 2, "past", 8]}
    model = kw.load_onnx(case.model(shapes))
    with general_programs():
        for batch, length, before in (3, 5, 4), (2, 2, 67), (5, 70, 2), (3, 3, 3):
            x, past = normal(batch, length, 12), normal(2, batch, 2, before, 8)
            places, ends = np.arange(before + length), before + length - np.arange(batch) % 3
            query, *new = (heads_of(part, 2) for part in np.split(x @ weights, 3, 2))
            present = np.concatenate([past, new], 3)
            seen = (places >= 1) & (places < ends[:, None, None, None])
            seen = seen & (places <= places[before:, None])
            feed = {"x0": x, "x3": np.int32([*ends, *[1] * batch]), "x4": past}
            results = model.run(None, {name: guarded(each) for name, each in feed.items()})
            assert_agrees(results[0], np.float32(attend(query, *present, -1e4 * ~seen)))
            assert_agrees(results[1], present)


def test_multi_head_attention_serves_every_past_with_one_program():
    case = Case("MultiHeadAttention", [X, X, X, None, None, None, X, X], {"num_heads": 2}, "fff")
    shapes = {n: [2, 1, 12] for n in (0, 1, 2)} | {n: [2, 2, "past", 6] for n in (6, 7)}
    model, new = kw.load_onnx(case.model(shapes)), [guarded(X[:, n, None]) for n in range(3)]
    with general_programs():
        for before in 7, 2, 131:
            past = [guarded(normal(2, 2, before, 6, seed=n), n) for n in (0, 1)]
            query, *rest = (heads_of(x, 2) for x in new)
            present = np.concatenate([past, rest], 3)
            result, *caches = model.run(None, dict(zip(case.feed, new + past, strict=True)))
            assert_agrees(result, np.float32(attend(query, *present)))
            np.testing.assert_array_equal(caches, present)


def test_packed_inputs_of_multi_head_attention():
    packed, bias, flags = normal(2, 5, 2, 3, 6), normal(36), {"num_heads": 2}
    parts = packed.transpose(3, 0, 2, 1, 4)
    expected = attend(*(parts + bias.reshape(3, 1, 2, 1, 6)))
    check(Case("MultiHeadAttention", [packed, None, None, bias], flags), expected)
    case = Case("MultiHeadAttention", [X[:, :3].copy(), packed[..., 1:, :].copy()], flags)
    check(case, attend(heads_of(X[:, :3], 2), *parts[1:]))


def grouped_reference(case):
    """One query at a time."""
    query, key, value, *past, last, total, cos, sin, ids, bias, sink = [*case.inputs, *[None] * 5][
        :12
    ]
    get, heads, shared = (
        case.attributes.get,
        *map(case.attributes.get, ("num_heads", "kv_num_heads")),
    )
    if key is None:
        query, key, value = np.split(
            heads_of(query, heads + 2 * shared), [heads, heads + shared], 1
        )
    else:
        query, key, value = heads_of(query, heads), heads_of(key, shared), heads_of(value, shared)
    if case.inputs[14:]:
        query, key = (
            rms_norm(x, 1e-6) * w for x, w in zip((query, key), case.inputs[14:], strict=True)
        )
    (batch, _, queries, width), new = query.shape, key.shape[2]
    present = np.zeros((2, batch, shared, max(total, past[0].shape[2]), width))
    result = np.zeros(query.shape)
    for b, length in enumerate(last + 1):
        start, q, k = 0 if total == queries else length - queries, query[b], key[b]
        if get("do_rotary"):
            places = start + np.arange(queries)
            places = places if ids is None else places + ids[0, 0] if total == queries else ids[b]
            turn = cos[places], sin[places], get("rotary_interleaved")
            q, k = rotated(q, *turn), rotated(k, *turn) if new else k
        kept = start if new else length
        present[:, b, :, :kept] = [x[b, :, :kept] for x in past]
        present[:, b, :, kept : kept + new] = k, value[b]
        for h, s in np.ndindex(heads, queries):
            stop = min(length, start + s + 1) if get("causal", 1) else length
            seen = slice(max(0, start + s + 1 - get("local_window_size", 10**6)), stop)
            keys, values = present[:, b, h * shared // heads, seen]
            scores = keys @ q[h, s] * get("scale", width**-0.5)
            scores = cap * np.tanh(scores / cap) if (cap := get("softcap")) else scores
            weights = np.exp(
                scores + (0 if bias is None else bias[b % len(bias), h % bias.shape[1], s, seen])
            )
            spare = get("smooth_softmax", 0) if sink is None else np.exp(sink[h])
            result[b, h, s] = weights @ values / (weights.sum() + spare or 1)
    return merged(result), *present


@sweep(0.2)
@pytest.mark.parametrize("seed", range(30))
def test_group_query_attention(seed):
    case = nodes.group_query_attention(np.random.default_rng(seed))
    check(case, *grouped_reference(case))


def grouped(queries, past, lengths, total, *later, **attributes):
    """The cache holds NaN beyond each sequence's keys."""
    batch = len(lengths)
    caches = [normal(batch, 2, past, 8, seed=n) for n in (1, 2)]
    for b, length in enumerate(lengths):
        caches[0][b, :, max(0, length - queries) :] = caches[1][
            b, :, max(0, length - queries) :
        ] = np.nan
    inputs = [normal(batch, queries, 64), None, None, *caches, np.int32(lengths) - 1]
    attributes = {"num_heads": 4, "kv_num_heads": 2} | attributes
    return Case(
        "GroupQueryAttention", [*inputs, np.array(total, np.int32), *later], attributes, "fff"
    )


@pytest.mark.parametrize(
    "case",
    [
        grouped(3, 6, [9, 4], 9),
        grouped(5, 0, [5, 2], 5, local_window_size=2),
        grouped(1, 9, [3, 6], 6, *[None] * 7, GAMMA[:8], BIAS[:8]),
    ],
    ids=["ragged chunks", "padding with a window", "norms"],
)
def test_group_query_attention_beyond_onnx_runtimes_cpu_kernel(case):
    check(case, *grouped_reference(case))


def test_a_buffer_serves_every_total_with_one_program():
    shapes = {n: [2, 2, "capacity", 8] for n in (3, 4)}
    model = kw.load_onnx(grouped(1, 9, [1, 1], 1).model(shapes))
    with general_programs():
        for capacity, *lengths in (20, 4, 7), (20, 20, 1), (131, 5, 70), (3, 2, 2):
            case = grouped(1, capacity, lengths, max(lengths))
            results = model.run(
                None, {name: guarded(x) if x.ndim else x for name, x in case.feed.items()}
            )
            for result, right in zip(results, grouped_reference(case), strict=True):
                assert_agrees(result, np.float32(right))


def test_a_decoder_has_one_program_for_prompts_and_one_for_tokens():
    """Each token's logits must be those that a longer prompt gives."""
    model, draw = kw.load_onnx(nodes.decoder()), np.random.default_rng(0)
    with general_programs(at_most=2):
        for length in 7, 2, 70, 33:
            ids = draw.integers(50, size=(1, length + 2))
            (whole,) = nodes.generate(model, ids, np.ones_like(ids), ids[:, :0])
            prompt = ids[:, :length].copy()
            steps = [*nodes.generate(model, prompt, np.ones_like(prompt), ids[:, length:])]
            assert_agrees(np.concatenate([step[0] for step in steps], 1), whole[0])
            assert_agrees(steps[-1][-1], whole[-1])


def test_outputs_without_shapes_and_pickling():
    case = Case("BiasGelu", [X, BIAS])
    assert kw.load_onnx(case.model()).get_outputs()[0].shape == [2, 5, 12]
    model = pickle.loads(pickle.dumps(kw.load_onnx(case.model({0: ["batch", 5, 12]}))))
    assert [port.type for port in model.get_outputs()] == ["tensor(float)"]
    assert_agrees(model.run(None, case.feed)[0], np.float32(gelu(X + BIAS)))


def test_a_float16_cache_stays_float16():
    case = grouped(1, 4, [5, 3], 5)
    inputs = [x.astype("e") if x is not None and x.dtype == "f" else x for x in case.inputs]
    case = case._replace(inputs=inputs, outputs="eee")
    results = kw.load_onnx(case.model()).run(None, case.feed)
    for result, right in zip(results, grouped_reference(case), strict=True):
        assert_agrees(result, np.float16(right), 1e-3)


ANGLES = nodes.angles(np.random.default_rng(0), 4, 4)
HEADS = {"num_heads": 2}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (grouped(1, 4, [6], 5), "seqlens_k.*out of bounds"),
        (grouped(1, 4, [0], 5), "seqlens_k.*out of bounds"),
        (grouped(3, 4, [2], 7), "seqlens_k.*out of bounds"),
        (grouped(3, 0, [3, 4], 3), "seqlens_k.*out of bounds"),
        (grouped(1, 4, [5], 9), "total_sequence_length is 9"),
        (grouped(1, 4, [5], 5, *ANGLES, do_rotary=1), "positions.*out of bounds"),
        (rotary([5]), "positions.*out of bounds"),
        (rotary([-1]), "positions.*out of bounds"),
        (embedding([[-1, 0]]), "input_ids.*out of bounds"),
        (embedding([[1, 0]], [[0, 5]]), "position_ids.*out of bounds"),
        (embedding([[0] * 6]), "6 tokens but only 5 positions"),
        (Case("BiasGelu", [X, BIAS[:1]]), r"the bias has shape \[1\] but must have \[12\]"),
        (Case("SkipLayerNormalization", [X, SKIP[:, :1], GAMMA]), "skip has shape"),
        (Case("SkipLayerNormalization", [X, BIAS[:1], GAMMA]), "skip has shape"),
        (Case("MultiHeadAttention", [X, X[:1], X[:1]], HEADS), "key has shape"),
        (Case("MultiHeadAttention", [X, X, X, None, np.int32([1] * 3)], HEADS), "a mask of shape"),
    ],
)
def test_bad_input_names_the_node(case, message):
    with pytest.raises(kw.Error, match=f"{case.op}.* 'it'.*{message}"):
        kw.load_onnx(case.model()).run(None, case.feed)


@pytest.mark.parametrize(
    ("case", "what"),
    [
        (grouped(1, 4, [5], 5, sliding_window_cache=1), "sliding_window_cache=1"),
        (grouped(1, 4, [5], 5, k_quant_type="PER_TENSOR"), "k_quant_type='PER_TENSOR'"),
        (grouped(1, 4, [5], 5, qk_output=1), "qk_output=1"),
        (grouped(1, 4, [5], 5, local_window_size=0), "local_window_size=0"),
        (grouped(1, 4, [5], 5, kv_num_heads=3), "kv_num_heads=3"),
        (grouped(1, 4, [5], 5, do_rotary=1), "do_rotary without"),
        (grouped(1, 4, [5], 5, ANGLES[0]), "only one of cos_cache and sin_cache"),
        (grouped(1, 4, [5], 5, *[None] * 9, np.int32([1])), "the input query_seqlens"),
        (Case("Attention", [X, X[0]], HEADS | {"do_rotary": 1}), "do_rotary=1"),
        (Case("Attention", [X, X[0]], HEADS | {"past_present_share_buffer": 1}), "share_buffer=1"),
        (Case("MultiHeadAttention", [X, X, X, *[None] * 6, np.int32([0])], HEADS), "indirection"),
        (rotary([0], scale=2.0), "scale=2.0"),
        (Case("FusedGemm", [X[0], X[0]], {"activation": "Cos"}), "activation='Cos'"),
        (Case("FusedGemm", [X[0], X[0]], {"activation": "Elu"}), "without exactly the parameters"),
        (Case("MatMulBnb4", [X]), "this op of the domain 'com.microsoft'"),
    ],
)
def test_refusals_come_at_load(case, what):
    with pytest.raises(kw.ModelError, match=f"{what}.* is not supported"):
        kw.load_onnx(case.model())
