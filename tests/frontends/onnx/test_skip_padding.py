"""`skip_padding`: real positions keep their values, padded ones are zero, or else all is run."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_graphs import assert_agrees, normal, parsed

import kernelwise as kw

pytestmark = pytest.mark.usefixtures("simd")

WIDTH, LONGEST = 16, 40
NUMBERS = {"nil": 0, "unit": 1, "low": -1e4, "mild": -9, "scale": 0.3}
WEIGHTS = {
    "words": normal(50, WIDTH),
    "places": normal(LONGEST, WIDTH, seed=1),
    "distances": normal(2, LONGEST, LONGEST, seed=2),
    "gain": normal(WIDTH, seed=3),
    **{name: normal(WIDTH, WIDTH, seed=ord(name[1])) / 4 for name in ("wq", "wk", "wv", "wo")},
    **{name: np.float32(x) for name, x in NUMBERS.items()},
    **{name: np.int64(x) for name, x in {"zero": 0, "one": 1}.items()},
    **{f"a{''.join(map(str, x))}": np.int64(x) for x in ([0], [1], [2], [1, 2], [0, 0])},
    "heads": np.int64([0, 0, 2, -1]),
    "merged": np.int64([0, 0, -1]),
    "flat": np.int64([-1, WIDTH]),
}
FLAGS = "m4 = Unsqueeze(mask, a12)  flags = Cast<to = 9>(m4)"
MASKS = {
    "added": f"{FLAGS}  f = Cast<to = 1>(m4)  off = Sub(unit, f)  add = Mul(off, low)",
    "from the ids": "r = Greater(ids, zero)  m4 = Unsqueeze(r, a12)  add = Where(m4, nil, low)",
    "causal": f"""{FLAGS}  column = Unsqueeze(at, a1)  earlier = LessOrEqual(at, column)
        both = And(flags, earlier)  add = Where(both, nil, low)""",
    "with a relative bias": f"""{FLAGS}  square = Concat<axis = 0>(length, length)
        bias = Slice(distances, a00, square, a12)  add = Where(flags, bias, low)""",
    "too mild": f"{FLAGS}  add = Where(flags, nil, mild)",
}


def layer(x, y):
    heads = "".join(
        f"{y}{n}0 = MatMul({x}, w{n})  {y}{n}1 = Reshape({y}{n}0, heads) "
        f"{y}{n} = Transpose<perm = {perm}>({y}{n}1)\n"
        for n, perm in zip("qkv", ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    return f"""{heads}
        {y}s = MatMul({y}q, {y}k)  {y}t = Mul({y}s, scale)  {y}u = Add({y}t, add)
        {y}p = Softmax({y}u)  {y}c = MatMul({y}p, {y}v)  {y}d = Transpose<perm = [0, 2, 1, 3]>({y}c)
        {y}e = Reshape({y}d, flat)  {y}f = Gemm({y}e, wo, gain)  {y}h = Shape({x})
        {y}g = Reshape({y}f, {y}h)  {y}r = Add({y}g, {x})  {y} = LayerNormalization({y}r, gain)"""


def encoder(mask="added", between="between = Tanh(first)", head="y = Identity(last)", outputs="y"):
    proto = parsed(f"""g (int64[b, n] ids, int64[b, n] mask) => ({outputs}) {{
        length = Shape<start = 1>(ids)  n = Squeeze(length)  at = Range(zero, n, one)
        word = Gather(words, ids)  place = Gather(places, at)  embedded = Add(word, place)
        {MASKS[mask]} {layer("embedded", "first")}
        {between} {layer("between", "last")} {head} }}""")
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in WEIGHTS.items())
    return proto


def feed_of(*rows):
    mask = np.array([[int(c) for c in row] for row in rows])
    return {
        "ids": np.random.default_rng(mask.size).integers(1, 50, mask.shape) * mask,
        "mask": mask,
    }


def run(proto, feed, model=None):
    """The results, the reference's, and what the report says of padding."""
    model = model or kw.load_onnx(proto)
    with kw.config(skip_padding=True):
        (note,) = (x for x in kw.explain(model, **feed).notes if x.startswith("Padding"))
        return model.run(None, feed), ReferenceEvaluator(proto).run(None, feed), note


BATCHES = [
    ("1111000", "1100000", "1111111"),
    ("00111", "01111"),
    ("1010011" * 5, "0" * 35, "0" * 34 + "1", "1" * 35),
    ("0110",),
    ("11", "11"),
    ("100", "000"),
    ("000", "000"),
]


@pytest.mark.parametrize("mask", [name for name in MASKS if name != "too mild"])
def test_real_positions_keep_their_values_and_the_others_are_zero(mask):
    model = kw.load_onnx(proto := encoder(mask, outputs="y, embedded"))
    for rows in BATCHES:
        feed = feed_of(*rows)
        results, expected, note = run(proto, feed, model)
        assert (
            note == f"Padding: {feed['mask'].sum()} of {feed['mask'].size} positions are computed."
        )
        for result, whole in zip(results, expected, strict=True):
            assert_agrees(result, whole * feed["mask"][..., None].astype("f4"))
            assert not result[feed["mask"] == 0].any()


def test_the_products_and_attention_see_only_real_tokens():
    feed = feed_of("11100000", "11110000", "00000000")
    with kw.config(skip_padding=True):
        steps = kw.explain(kw.load_onnx(encoder()), **feed).steps
    heavy = [x for x in steps if x.op in ("matmul", "linear", "fused_attention", "layer_norm")]
    assert len(heavy) >= 8 and all(7 in step.problem.output.shape for step in heavy)


def test_two_programs_serve_every_batch_length_and_count():
    model, draw = kw.load_onnx(proto := encoder()), np.random.default_rng(0)
    before = kw.stats().programs_chosen
    for _ in range(12):
        feed = feed_of(*(draw.random((draw.integers(2, 6), draw.integers(6, 40))) < 0.7))
        with kw.config(skip_padding=True):
            y = model(**feed)
        (whole,) = ReferenceEvaluator(proto).run(None, feed)
        assert_agrees(y, whole * feed["mask"][..., None].astype("f4"))
    assert kw.stats().programs_chosen - before == 2


WEIGHT = "m3 = Unsqueeze(mask, a2)  w = Cast<to = 1>(m3)"
POOLS = {
    "mean": f"{WEIGHT} p = Mul(last, w) t = ReduceSum(p, a1) c = ReduceSum(w, a1) y = Div(t, c)",
    "max": f"{WEIGHT} c = Greater(w, nil) p = Where(c, last, low) y = ReduceMax(p, a1)",
    "first token": "p = Gather<axis = 1>(last, zero)  q = MatMul(p, wo)  y = Tanh(q)",
}


@pytest.mark.parametrize("pool", POOLS)
def test_pooling_that_leaves_padding_out(pool):
    (y,), (expected,), note = run(encoder(head=POOLS[pool]), feed_of("11100", "10110"))
    assert note == "Padding: 6 of 10 positions are computed."
    assert_agrees(y, expected)


CODES = """step = Constant<value_float = 0.02>()  centre = Constant<value = int8 {0}>()
    codes = QuantizeLinear(wo, step, centre)  w8 = DequantizeLinear(codes, step, centre)"""
QUANTISED = {
    "quantised_linear": f"{CODES}  between = MatMul(first, w8)",
    "integer_linear": f"""{CODES}  q = QuantizeLinear(first, scale, centre)
        r = DequantizeLinear(q, scale, centre)  between = MatMul(r, w8)""",
}
DYNAMIC = "q, s, z = DynamicQuantizeLinear(first)  between = DequantizeLinear(q, s, z)"


@pytest.mark.parametrize("op", QUANTISED)
def test_a_quantised_product_with_fixed_scales_sees_only_real_tokens(op):
    model, feed = kw.load_onnx(encoder(between=QUANTISED[op])), feed_of("11100", "10110")
    whole = model(**feed)
    with kw.config(skip_padding=True):
        assert_agrees(model(**feed), whole * feed["mask"][..., None].astype("f4"))
        (step,) = (x for x in kw.explain(model, **feed).steps if x.op == op)
    assert step.problem.output.size == 6 * WIDTH


def test_a_dynamic_scale_depends_on_the_padding_so_all_is_run():
    model, feed = kw.load_onnx(encoder(between=DYNAMIC)), feed_of("11100", "10110")
    whole = model(**feed)
    with kw.config(skip_padding=True):
        assert "all positions are computed" in " ".join(kw.explain(model, **feed).notes)
        np.testing.assert_array_equal(model(**feed), whole)


RUNS_ALL = {
    "reach the mean": encoder(head="y = ReduceMean(last, a1)"),
    "reach the slice": encoder(head=POOLS["first token"]),
    "reach the multiply": encoder(head=POOLS["mean"].replace("(last, w)", "(last, word)")),
    "reach the where": encoder(head=POOLS["max"].replace("last, low", "low, last")),
    "reach the softmax": encoder(between="between = Softmax<axis = 1>(first)"),
    "reach the max": encoder(between="top = ReduceMax(first)  between = Div(first, top)"),
    "reach the accumulate": encoder(between="between = CumSum(first, zero)"),
    "no self-attention with a mask": encoder(head="y = Neg(embedded)"),
    "has control flow": encoder(head="where = NonZero(mask)  y = Neg(last)", outputs="y, where"),
}


@pytest.mark.parametrize("reason", RUNS_ALL)
def test_where_padding_may_reach_a_result_all_is_run(reason):
    (y, *_), (expected, *_), note = run(RUNS_ALL[reason], feed_of("01110", "11000"))
    assert note.startswith("Padding: all positions are computed, because") and reason in note
    assert_agrees(y, expected)


@pytest.mark.parametrize("rows", [("11100", "10110"), ("01100",)])
@pytest.mark.parametrize(
    "sequences",
    [
        "q = Tanh(x)  k = Tanh(memory)",
        "q = Add(x, memory)  k = Tanh(memory)",
        "both = Concat<axis = 1>(x, memory)  q, k = Split<axis = 1, num_outputs = 2>(both)",
    ],
)
def test_a_memorys_mask_marks_no_query_as_padding(sequences, rows):
    proto = parsed(f"""g (float[b, n, 8] x, float[b, m, 8] memory, bool[b, 1, 1, m] mask) => (y) {{
        {sequences}  axis = Constant<value_ints = [1]>()  low = Constant<value_float = -1e4>()
        queries = Unsqueeze(q, axis)  values = Unsqueeze(k, axis)
        keys = Transpose<perm = [0, 1, 3, 2]>(values)  s = MatMul(queries, keys)
        t = Where(mask, s, low)  p = Softmax(t)  y = MatMul(p, values) }}""")
    feed = {name: normal(len(rows), 5, 8, seed=len(name)) for name in ("x", "memory")}
    (y,), (expected,), note = run(proto, feed | {"mask": feed_of(*rows)["mask"][:, None, None] > 0})
    assert "no self-attention" in note
    assert_agrees(y, expected)


def test_a_mask_that_only_weakens_keys_marks_no_padding():
    (y,), (expected,), note = run(encoder("too mild"), feed_of("110", "100"))
    assert note == "Padding: 6 of 6 positions are computed."
    assert_agrees(y, expected)


def test_out_lists_and_jit():
    model, feed, out = kw.load_onnx(encoder()), feed_of("110", "100"), np.ones((2, 3, WIDTH), "f4")
    whole = model(**feed)
    with kw.config(skip_padding=True):
        assert model(feed["ids"].tolist(), feed["mask"], out=out) is out
        with pytest.warns(UserWarning, match="inside a jit function, padding is not skipped"):
            assert_agrees(kw.jit(lambda ids: model(ids, feed["mask"]))(feed["ids"]), whole)
        with pytest.raises(kw.ShapeError, match="input 'mask' has shape"):
            model(feed["ids"], feed["mask"][0])
    assert_agrees(out, whole * feed["mask"][..., None].astype("f4"))
