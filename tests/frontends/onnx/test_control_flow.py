"""If, Loop, Scan and sequences, and shapes that depend on data."""

import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_graphs import assert_agrees, normal, parsed

import kernelwise as kw

pytestmark = pytest.mark.usefixtures("simd")


def load(text, **options):
    return kw.load_onnx(parsed(text, **options))


def programs():
    return kw.stats().programs_chosen


BRANCHES = """
g (float[n] x, float limit) => (float[m] y, float[n] same) <float[1] w = {3}> {
    total = ReduceSum<keepdims = 0>(x)
    large = Greater(total, limit)
    y, same = If(large) <
        then_branch = a () => (float[m] t, float[n] x) { t = Concat<axis = 0>(x, w) },
        else_branch = b () => (float[m] t, float[n] t) { t = Mul(x, w) }>
}"""


def test_branches_may_differ_in_shape_and_give_new_arrays():
    model = load(BRANCHES)
    for length in (4, 1, 0, 9):
        x = np.arange(length, dtype="f4")
        for limit, expected in [(-1, ([*x, 3], [*x])), (99, ([*3 * x], [*3 * x]))]:
            y, same = model(x, limit)
            assert ([*y], [*same]) == expected
            assert not np.shares_memory(same, x) and not np.shares_memory(same, y)


def test_a_branch_on_a_shape_is_part_of_the_graph():
    """The branch that is not taken could not even be built."""
    model = load("""
    g (float[n, k] x) => (float[] y) <int64 one = {1}, int64[1] axes = {1}> {
        shape = Shape(x)
        width = Gather(shape, one)
        single = Equal(width, one)
        z = If(single) <
            then_branch = a () => (float[] t) { t = Squeeze(x, axes) },
            else_branch = b () => (float[] t) { t = Identity(x) }>
        y = Neg(z)
    }""")
    assert model.loaded.flow is None
    for x in (normal(3, 1), normal(3, 2), normal(5, 1)):
        np.testing.assert_array_equal(model(x), -(x[:, 0] if x.shape[1] == 1 else x))
    assert len(kw.explain(model, x).steps) == 1
    np.testing.assert_array_equal(kw.jit(lambda x: model(x + x))(x), -2 * x[:, 0])


def test_a_constant_condition_leaves_the_other_branch_unread():
    model = load("""
    g (float[2] x) => (float[2] y) <bool flag = {0}> {
        y = If(flag) <
            then_branch = a () => (float[2] t) { t = com.example.Unknown(x) },
            else_branch = b () => (float[2] t) <float[2] w = {1, 2}> { t = Add(x, w) }>
    }""")
    assert model([1, 1]).tolist() == [2, 3] and model.loaded.flow is None


HALVING = """
g (int64 most, float[n] x) => (float[n] y, float[t] totals) <float half = {0.5}, float one = {1}> {
    start = ReduceMax<keepdims = 0>(x)
    go = Greater(start, one)
    y, totals = Loop(most, go, x) <
        body = b (int64 i, bool c, float[n] v) => (bool again, float[n] next, float total) {
            next = Mul(v, half)
            peak = ReduceMax<keepdims = 0>(next)
            again = Greater(peak, one)
            trip = Cast<to = 1>(i)
            total = Add(peak, trip)
        }>
}"""


@pytest.mark.parametrize(
    ("most", "x", "y", "totals"),
    [
        (9, [8, 2], [1, 0.25], [4, 3, 3]),
        (2, [8, 2, 4], [2, 0.5, 1], [4, 3]),
        (0, [8], [8], []),
        (-3, [8], [8], []),
        (9, [0.5, 1], [0.5, 1], []),
    ],
)
def test_a_loop_ends_by_its_count_or_its_condition(most, x, y, totals):
    x = np.float32(x)
    results = load(HALVING)(most, x)
    assert [each.tolist() for each in results] == [y, totals]
    assert results[1].dtype == "f4" and not np.shares_memory(results[0], x)


def test_more_trips_and_other_lengths_choose_no_program():
    model = load(HALVING)
    for length in (5, 6):
        model(99, np.full(length, 4, "f4"))
    before = programs()
    y, totals = model(99, np.full(77, 2**60, "f4"))
    assert (y == 1).all() and len(totals) == 60 and programs() == before


def test_carried_values_may_swap_and_grow_and_loops_may_nest():
    model = load("""
    g (int64 n, int64[1] a, int64[1] b) => (int64[] p, int64[] q) {
        p, q = Loop(n, , a, b) <
            body = outer (int64 i, bool c, int64[] u, int64[] v) => (bool c, int64[] v, int64[] w) {
                grown = Concat<axis = 0>(u, a)
                w = Loop(i, , grown) <
                    body = inner (int64 j, bool d, int64[] z) => (bool d, int64[] next) {
                        next = Add(z, j)
                    }>
            }>
    }""")
    u, v = [1], [20]
    for trips in range(7):
        assert [each.tolist() for each in model(trips, [1], [20])] == [u, v]
        u, v = v, [each + sum(range(trips)) for each in [*u, 1]]


def test_the_trip_number_may_decide_a_shape():
    model = load("""
    g (int64 n, float[k] x) => (float[t] sums) <int64[1] zero = {0}> {
        sums = Loop(n, "") <body = b (int64[1] i, bool[1] c) => (bool[1] c, float total) {
            head = Slice(x, zero, i)
            total = ReduceSum<keepdims = 0>(head)
        }>
    }""")
    x = np.arange(40, dtype="f4")
    before = programs()
    assert model(40, x).tolist() == [sum(range(n)) for n in range(40)]
    assert programs() - before <= 8


@pytest.mark.parametrize("length", [0, 1, 5])
def test_scan_with_axes_and_directions(length):
    model = load("""
    g (float[3] s, float[3, t] a, float[t, 3] b) => (float[3] last, float[3, t] y) {
        last, y = Scan(s, a, b) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = g (float[3] state, float[3] p, float[3] q) => (float[3] next, float[3] state) {
                product = Mul(state, p)
                next = Add(product, q)
            }>
    }""")
    s, a, b = normal(3), normal(3, length, seed=1), normal(length, 3, seed=2)
    states = [s]
    for step in range(length):
        states.append(states[-1] * a[:, step] + b[length - 1 - step])
    last, y = model(s, a, b)
    np.testing.assert_array_equal(last, states[-1])
    np.testing.assert_array_equal(y, np.float32(states[-2::-1]).reshape(length, 3).T)
    with pytest.raises(kw.ModelError, match=r"Scan node 'last'.*differ in length"):
        model(s, a, normal(length + 1, 3))


def test_sequences_as_an_exporter_spells_repeat_interleave():
    model = load("""
    g (float[n, 2] x, int64[n] counts) => (float[m, 2] y) <int64[1] one = {1}> {
        rows = SplitToSequence(x)
        each = SplitToSequence(counts)
        n = SequenceLength(rows)
        empty = SequenceEmpty()
        parts = Loop(n, , empty) <
            body = b (int64 i, bool c, seq(float) so_far) => (bool c, seq(float) next) {
                row = SequenceAt(rows, i)
                count = SequenceAt(each, i)
                shape = Concat<axis = 0>(count, one)
                repeated = Expand(row, shape)
                more = SequenceInsert(so_far, repeated)
                next = Identity(more)
            }>
        y = ConcatFromSequence<axis = 0>(parts)
    }""")
    x, counts = normal(6, 2), np.array([2, 0, 1, 7, 3, 3])
    np.testing.assert_array_equal(model(x, counts), x.repeat(counts, 0))
    assert "SequenceAt node 'row' runs in NumPy." in kw.explain(model, x, counts).notes
    with pytest.raises(kw.ModelError, match="SequenceAt node 'count': position 2 is out of bounds"):
        model(x, counts[:2])


def test_the_other_sequence_ops():
    model = load("""
    g (float[2] a, float[2] b, int64 at) => (float[2, 2] y) {
        two = SequenceConstruct(a, b)
        negated = Neg(a)
        three = SequenceInsert(two, negated, at)
        rest = SequenceErase(three)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(rest)
    }""")
    assert model([1, 2], [3, 4], -2).tolist() == [[-1, 1], [-2, 2]]
    assert model([1, 2], [3, 4], 2).tolist() == [[1, 3], [2, 4]]
    with pytest.raises(kw.ModelError, match="position 3 is out of bounds for a sequence of 2"):
        model([1, 2], [3, 4], 3)


STRETCHING = """
g (float[n] x) => (float[m] y, int64[1] shape)
    <int64 zero = {0}, int64 one = {1}, int64[1] axes = {0}> {
    total = ReduceSum<keepdims = 0>(x)
    count = Cast<to = 7>(total)
    positions = Range(zero, count, one)
    floats = Cast<to = 1>(positions)
    more = Add(count, one)
    listed = Unsqueeze(more, axes)
    ones = ConstantOfShape<value = float[1] {1}>(listed)
    own = Shape(x)
    copies = Expand(total, own)
    y = Concat<axis = 0>(floats, ones, copies)
    shape = Shape(y)
}"""


def stretched(x):
    count = int(x.sum())
    return [*range(count), *[1] * (count + 1), *[x.sum()] * len(x)]


def test_a_size_from_data_binds_the_rest_without_planning():
    model, before = load(STRETCHING), programs()
    for length, value in [(3, 2), (5, 7), (2, 1), (40, 3), (6, 1)]:
        y, shape = model(x := np.full(length, value, "f4"))
        assert y.tolist() == stretched(x) and shape.tolist() == [len(y)]
    assert programs() - before == len(model.loaded.regions) == 2
    for x in (np.zeros(0, "f4"), np.ones(1, "f4")):
        assert model(x)[0].tolist() == stretched(x)
    with pytest.raises(kw.ModelError, match=r"ConstantOfShape node 'ones'.*negative"):
        model([-5])


@pytest.mark.parametrize("scale", [2.0, 1.5, 3.0])
def test_floats_may_decide_a_shape(scale):
    model = load("""
    g (float[n] x, float[1] scales) => (float[m] y) {
        y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(
            x, , scales)
    }""")
    x = normal(4)
    for factor in (1.0, scale):
        picked = (np.arange(int(4 * factor)) / factor).astype(int)
        np.testing.assert_array_equal(model(x, [factor]), x[picked])


def test_narrow_floats_are_rounded_only_at_the_outputs():
    model = load("""
    g (float16[1] x, float16[1] step, int64 n) => (float16[1] y, float16[t, 1] all) {
        y, all = Loop(n, , x) <
            body = b (int64 i, bool c, float16[1] v) => (bool c, float16[1] w, float16[1] w) {
                w = Add(v, step)
            }>
    }""")
    y, every = model([2048], [1], 4)
    assert y.dtype == every.dtype == "f2" and (y[0], every[1, 0]) == (2052, 2050)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda m: m(normal(2, 2), 1), kw.ShapeError, r"input 'x' has shape \[2, 2\]"),
        (lambda m: m(normal(2), [1]), kw.ShapeError, r"input 'limit' has shape \[1\]"),
        (lambda m: m(np.ones(2), 1), kw.DTypeError, "input 'x' is float64"),
        (lambda m: m(normal(2), 1, out=normal(2)), kw.Error, "out= takes one array"),
        (lambda m: kw.jit(lambda x: m(x, 1), strict=True)(normal(2)), TypeError, "it calls"),
    ],
)
def test_a_wrong_call(call, error, cause):
    model = load(BRANCHES)
    model(normal(2), 1)
    with pytest.raises(error, match=cause):
        call(model)


def one_if(condition="bool[k] c", first="t = Neg(x)", second="t = Abs(x)", outputs="y"):
    return f"""g ({condition}, float[2] x) => (float[2] y) {{
        {outputs} = If(c) <then_branch = a () => (t) {{ {first} }},
                           else_branch = b () => (t) {{ {second} }}> }}"""


def one_loop(body, inputs="n, , x"):
    return f"g (int64 n, float[2] x) => (float[] y) {{ y = Loop({inputs}) <body = b {body}> }}"


FAULTS = {
    r"its condition must be \(tensor\(bool\)\)": one_if("int32 c"),
    r"else_branch must be \(tensor\(float\)\)": one_if(second="t = Cast<to = 6>(x)"),
    "it has 2 outputs, but gets 1": one_if(outputs="y, z"),
    "reads 'nowhere', which nothing defines": one_if(first="t = Neg(nowhere)"),
    "has a cycle": one_if(first="t = Neg(y)"),
    "Guess node 't': the op is not supported$": one_if(first="t = Guess(x)"),
    "takes 2 inputs, but gets 3": one_loop("(i, c) => (c, x) {}"),
    "that its body carries must be": one_loop("(i, c, v) => (c, i) {}"),
    "the condition that its body gives": one_loop("(i, c, v) => (v, v) {}"),
    "gives 2 values for 1 outputs": one_loop("(i, c, v) => (c, v, v) {}"),
    "a sequence is not supported": "g (float[2] x) => (y) { y = SequenceConstruct(x) }",
    "cannot be a sequence of float32": "g (float x) => (y) { s = SequenceConstruct(x) y = Neg(s) }",
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_graph_is_refused_at_load(cause):
    with pytest.raises(kw.ModelError, match=cause):
        load(FAULTS[cause])


def test_values_that_cannot_decide_are_errors_that_name_the_node():
    with pytest.raises(kw.ModelError, match=r"If node 'y': it needs one number.*\(2,\)"):
        load(one_if())([True, False], normal(2))
    with pytest.raises(kw.ModelError, match=r"Reshape node 'y'.*1024 elements at most, not 1025"):
        load("g (float x, int64[n] s) => (y) { y = Reshape(x, s) }")(1, [1] * 1025)
    growing = one_loop("(i, c) => (c, r) { r = Range(i, n, n) }", 'n, ""').replace("float[] y", "y")
    assert load(growing)(2, [0, 0]).tolist() == [[0], [1]]
    with pytest.raises(kw.ModelError, match=r"Loop node 'y'.*same shape"):
        load(growing.replace("i, n, n", "i, n, one").replace("{ y", "<int64 one = {1}> { y"))(
            2, [0, 0]
        )


def test_an_endless_loop_can_be_interrupted():
    model = load(one_loop("(i, c, v) => (c, v) {}", ", , x"))
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    # The timer is a thread, so the loop must also let go of the GIL.
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            model(0, normal(2))
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous)


def test_threads_pickles_and_out():
    model = pickle.loads(pickle.dumps(load(STRETCHING)))
    inputs = [np.full(2 + n % 5, n % 7 + 1, "f4") for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y, _) in zip(inputs, pool.map(model, inputs), strict=True):
            assert y.tolist() == stretched(x)
    out = np.zeros((2, 2))
    assert load(one_if())([True], [1, 2], out=out) is out and out.tolist() == [[-1, -2]] * 2


def test_reports_and_tuning_cover_the_regions_that_run():
    model, x = load(BRANCHES), normal(3000)
    report = kw.explain(model, x, 1e9)
    assert "multiply" in {step.op for step in report.steps}
    assert report.notes[0] == "Regions: these inputs run 2 of 3."
    assert "concatenate" in {step.op for step in kw.explain(model, x, -1e9).steps}
    with kw.config(budget=30):
        assert any(step.measured for step in kw.tune(model, x, 1e9).steps)
    assert_agrees(model(x, 1e9)[0], 3 * x)
