"""A model with dynamic axes gets one program, which is right at every size."""

import threading

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_graphs import assert_agrees, model_of, node, normal, small_network
from sampling import sweep
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw
from kernelwise.graph.ir import size_arrays

LAST = 2**63 - 1


def ints(*numbers):
    return np.array(numbers, np.int64)


class Writer:
    """Writes a model of `x`, float32[rows, columns]. Each method is an op, and returns a name."""

    def __init__(self):
        self.nodes, self.weights = [], {}

    def _name(self, value):
        if isinstance(value, str):
            return value
        self.weights[name := f"w{len(self.weights)}"] = value
        return name

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"v{len(self.nodes)}_{n}" for n in range(outputs)]
            self.nodes.append(node(op, [*map(self._name, inputs)], names, **attributes))
            return names if outputs > 1 else names[0]

        return add

    def extent(self, axis, of="x"):
        return self.Gather(self.Shape(of), np.int64(axis))

    def vector(self, *scalars):
        parts = [ints(n) if isinstance(n, int) else self.Unsqueeze(n, ints(0)) for n in scalars]
        return self.Concat(*parts, axis=0)

    def image(self):
        return self.Unsqueeze("x", ints(0, 1))

    def floats(self, value):
        return self.Cast(value, to=TensorProto.FLOAT)

    def model(self, *outputs):
        return model_of(self.nodes, {"x": ["rows", "columns"]}, self.weights, outputs, opset=19)


def position_embeddings(w):
    positions = w.Range(np.int64(0), w.extent(1), np.int64(1))
    return w.Add("x", w.Gather(normal(400), positions))


def sliced_positions(w):
    return w.Add("x", w.Slice(normal(1, 400), ints(0), w.vector(w.extent(1)), ints(1)))


def causal_mask(w):
    rows, columns = (w.Range(np.int64(0), w.extent(n), np.int64(1)) for n in (0, 1))
    hidden = w.Less(w.Unsqueeze(rows, ints(1)), columns)
    return w.Softmax(w.Where(hidden, np.float32(-np.inf), "x"))


def backward_range(w):
    return w.Range(w.extent(0), w.Neg(w.extent(1)), np.int64(-2))


def float_range(w):
    return w.Range(np.float32(1), w.floats(w.Add(w.extent(0), w.extent(1))), np.float32(2))


def expand_as_exported(w):
    shape = w.vector(3, -1, w.extent(1))
    ones = w.ConstantOfShape(w.Shape(shape), value=numpy_helper.from_array(ints(1)))
    return w.Expand("x", w.Where(w.Equal(shape, w.Neg(ones)), ones, shape))


def filled(w):
    return w.Concat(
        "x", w.ConstantOfShape(w.Shape("x"), value=numpy_helper.from_array(normal(1))), axis=0
    )


def mean_by_count(w):
    return w.Div(w.ReduceSum("x", ints(1)), w.Sqrt(w.floats(w.Size("x"))))


def shape_as_output(w):
    halves = w.Div(w.Shape("x"), np.int64(2))
    return w.Concat(w.Mod(w.Shape("x"), np.int64(3)), w.Max(halves, ints(4, 4)), axis=0)


def negative_quotient(w):
    return w.Div(w.Sub(np.int64(1), w.Shape("x")), np.int64(4))


def heads(w):
    wide = w.MatMul(w.Unsqueeze("x", ints(2)), normal(1, 24))
    split = w.Reshape(wide, w.vector(w.extent(0), w.extent(1), 3, -1))
    q, k = w.Transpose(split, perm=[0, 2, 1, 3]), w.Transpose(split, perm=[0, 2, 3, 1])
    mixed = w.MatMul(w.Softmax(w.Mul(w.MatMul(q, k), np.float32(0.05))), q)
    return w.MatMul(
        w.Reshape(w.Transpose(mixed, perm=[0, 2, 1, 3]), ints(0, 0, 24)), normal(24, 40)
    )


def heads_of_a_respelt_length(w):
    """The length is equal at every size, but by a formula that does not simplify."""
    wide = w.MatMul(w.Unsqueeze("x", ints(2)), normal(1, 320))
    half = w.Div(w.extent(1), np.int64(2))
    length = w.Add(half, w.Div(w.Add(w.extent(1), np.int64(1)), np.int64(2)))
    split = w.Reshape(wide, w.vector(w.extent(0), length, -1, 8))
    return w.MatMul(w.Reshape(split, w.vector(w.extent(0), length, -1)), normal(320, 256))


def last_half(w):
    return w.Slice("x", w.vector(w.Div(w.extent(1), np.int64(2))), ints(LAST), ints(1))


def resized_to(mode, **attributes):
    def write(w):
        sizes = w.vector(1, 1, w.Add(w.extent(1), np.int64(3)), w.Mul(w.extent(1), np.int64(2)))
        return w.Resize(w.image(), "", "", sizes, mode=mode, **attributes)

    return write


def resized_by(mode, *scales, **attributes):
    return lambda w: w.Resize(w.image(), "", np.float32([1, 1, *scales]), mode=mode, **attributes)


def resized_to_constant(mode):
    return lambda w: w.Resize("x", "", "", ints(11, 23), mode=mode)


def padded(mode):
    return lambda w: w.Pad("x", ints(1, 0, 1, 1), mode=mode)


def remainders(w, *divisors):
    return [w.Mod(w.extent(n % 2), np.int64(divisor)) for n, divisor in enumerate(divisors)]


def padded_by_sizes(w):
    return w.Pad("x", w.vector(*remainders(w, 2, 3, 4, 2)), np.float32(7))


def reflected_by_sizes(w):
    return w.Pad("x", w.vector(0, 0, *remainders(w, 2, 2)), mode="reflect")


def conv_padded_by_sizes(w):
    top, left, bottom, right = remainders(w, 2, 3, 4, 2)
    image = w.Pad(w.image(), w.vector(0, 0, top, left, 0, 0, bottom, right))
    return w.Conv(image, normal(5, 1, 2, 2))


def upsampled_to_skip(w):
    pooled = w.Pad(w.image(), ints(0, 0, 1, 1, 0, 0, 1, 1))
    small = w.MaxPool(pooled, kernel_shape=[2, 2], strides=[2, 2])
    return w.Resize(small, "", "", w.Shape(pooled), nearest_mode="floor")


def filled_to(rounding, scale):
    def write(w):
        sizes = rounding(w, w.Add(w.Mul(w.floats(w.Shape("x")), np.float32(scale)), np.float32(2)))
        return w.ConstantOfShape(w.Cast(sizes, to=TensorProto.INT64))

    return write


# Each has the number of programs that it may take. A second is for a result's axis that is 1.
CASES = {
    "position embeddings": (position_embeddings, 1),
    "sliced positions": (sliced_positions, 1),
    "causal mask": (causal_mask, 1),
    "backward range": (backward_range, 1),
    "float range": (float_range, 1),
    "expand as exported": (expand_as_exported, 1),
    "filled": (filled, 1),
    "mean by count": (mean_by_count, 1),
    "shape as output": (shape_as_output, 1),
    "negative quotient": (negative_quotient, 4),
    "heads of a respelt length": (heads_of_a_respelt_length, 1),
    "heads": (heads, 1),
    "last half": (last_half, 2),
    "last row": (lambda w: w.Gather("x", np.int64(-1)), 1),
    "rows from both ends": (lambda w: w.Gather("x", ints(0, -1, 1, -2)), 1),
    "reversed": (lambda w: w.Slice("x", ints(-1), ints(-LAST), ints(1), ints(-1)), 1),
    "flattened": (lambda w: w.Flatten(w.Transpose("x"), axis=0), 1),
    "tiled": (lambda w: w.Tile("x", w.vector(2, w.extent(0))), 1),
    "split": (
        lambda w: w.Add(*w.Split(w.Concat("x", "x", axis=1), axis=1, num_outputs=2, outputs=2)),
        1,
    ),
    **{f"pad {mode}": (padded(mode), 1) for mode in ("constant", "edge", "reflect", "wrap")},
    "pad by sizes": (padded_by_sizes, 1),
    "reflect by sizes": (reflected_by_sizes, 1),
    "conv padded by sizes": (conv_padded_by_sizes, 1),
    "floor of a half": (filled_to(lambda w, x: w.Floor(x), 0.5), 1),
    "ceiling of a quarter": (filled_to(lambda w, x: w.Ceil(x), 0.25), 1),
    "truncated product": (filled_to(lambda w, x: x, 1.75), 1),
    "nearest to a skip": (upsampled_to_skip, 1),
    "nearest by 2": (resized_by("nearest", 2, 3), 1),
    "nearest by 1.5": (resized_by("nearest", 1.5, 1, nearest_mode="floor"), 1),
    "linear by 2": (resized_by("linear", 2, 2), 1),
    "linear to a size": (resized_to("linear", coordinate_transformation_mode="align_corners"), 2),
    **{f"{mode} to a constant": (resized_to_constant(mode), 1) for mode in ("linear", "cubic")},
    "cubic to a size": (resized_to("cubic"), 2),
    "dilated average": (
        lambda w: w.AveragePool(
            w.image(), kernel_shape=[2, 2], dilations=[2, 1], pads=[1, 1, 1, 1]
        ),
        1,
    ),
    "same padding": (
        lambda w: w.Conv(w.image(), normal(5, 1, 3, 3), auto_pad="SAME_UPPER", strides=[1, 1]),
        1,
    ),
}


def assert_right_at(proto, sizes, bound=1e-4):
    model, reference = kw.load_onnx(proto), ReferenceEvaluator(proto)
    for n, shape in enumerate(sizes):
        feed = {"x": guarded(normal(*shape, seed=n), n)}
        for ours, theirs in zip(model.run(None, feed), reference.run(None, feed), strict=True):
            assert_agrees(ours, theirs, bound)


@sweep(0.5, per=lambda name, example: name)
@pytest.mark.parametrize("example", [(2, 2), (24, 24)])
@pytest.mark.parametrize("name", CASES)
def test_shape_arithmetic_stays_symbolic(name, example):
    (write, programs), writer = CASES[name], Writer()
    slow_reference = any(word in name for word in ("nearest", "linear", "cubic", "average"))
    sizes = (
        random_sizes(12, 2, choices=(2, 3, 4, 5, 7, 13, 17))
        if slow_reference
        else [*random_sizes(20, 2), (211, 3), (2, 307)]
    )
    with general_programs(at_most=programs):
        assert_right_at(writer.model(write(writer)), [example, *sizes])


@pytest.mark.parametrize("name", ["causal mask", "filled", "last half", "heads", "shape as output"])
def test_axes_of_0_and_1_get_programs_of_their_own(name, simd):
    writer = Writer()
    empty = [] if name in ("causal mask", "heads") else [(0, 4), (4, 0)]
    assert_right_at(
        writer.model(CASES[name][0](writer)), [(5, 5), (1, 7), (7, 1), (1, 1), *empty, (6, 9)]
    )


def test_a_shape_that_is_no_formula_is_right_for_each_size(simd):
    w = Writer()
    root = w.Cast(w.Sqrt(w.floats(w.extent(1))), to=TensorProto.INT64)
    assert_right_at(w.model(w.Slice("x", ints(0), w.vector(root), ints(1))), random_sizes(8, 2))


def test_symbolic_widths_pad_and_crop():
    w = Writer()
    widths = [w.Sub(n, np.int64(2)) for n in remainders(w, 5, 4, 3, 5)]
    model = kw.load_onnx(w.model(w.Pad("x", w.vector(*widths))))
    with general_programs(at_most=1):
        for rows, columns in random_sizes(20, 2, choices=range(6, 21)):
            x = normal(rows, columns)
            part = (
                slice(4 - rows % 5, rows + rows % 3),
                slice(4 - columns % 4, columns + columns % 5),
            )
            np.testing.assert_array_equal(model(x), np.pad(x, 2)[part])


@pytest.mark.parametrize("scale", [0.7, 0.1, 1.3, 1 / 3, 0.99999994, -0.7, -0.1, 2.5])
def test_the_floor_of_a_rounded_product_is_right_or_unknown(scale):
    up, down = float(np.float32(scale)).as_integer_ratio()
    extents = [*range(3000), *range(2**21, 2**21 + 500)]
    floors = {n: size_arrays.floor_as_float(up * n, down, np.dtype(np.float32)) for n in extents}
    known = {n: floor for n, floor in floors.items() if floor is not None}
    assert known == {n: int(np.floor(np.float32(scale) * np.float32(n))) for n in known}
    assert len(known) > 2500


def test_any_scale_keeps_extents_symbolic():
    w = Writer()
    model = kw.load_onnx(w.model(resized_by("nearest", 0.7, 1.3)(w)))
    with general_programs(at_most=1):
        for shape in [(11, 13), (10, 21), (30, 7), (7, 99), (170, 4)]:
            expected = np.floor(np.float32([0.7, 1.3]) * np.float32(shape))
            assert model(normal(*shape)).shape[2:] == tuple(expected)


def test_an_axis_that_keeps_its_size_is_copied_whatever_came_before():
    w = Writer()
    model = kw.load_onnx(w.model(w.Resize("x", "", "", ints(4, 4), mode="linear")))
    model(normal(6, 6))
    x = normal(4, 4)
    x[1, 2] = np.inf
    np.testing.assert_array_equal(model(x), x)


def test_a_gathered_line_whose_least_extent_is_unknown(simd):
    w = Writer()
    count = w.Sub(w.extent(1), w.Div(w.extent(1), np.int64(2)))
    picked = w.Gather("x", w.Range(np.int64(0), count, np.int64(1)), axis=1)
    assert_right_at(w.model(picked), [(6, 9), (3, 40)])


def test_paddings_whose_long_formulas_begin_alike_are_told_apart():
    w = Writer()
    n, weight = w.extent(0), w.Slice(w.image(), ints(0, 0), ints(3, 3), ints(2, 3))
    for _ in range(12):
        n = w.Add(w.Div(w.Mul(n, np.int64(1009)), np.int64(1013)), w.extent(1))
    pads = [w.vector(0, 0, w.Div(n, np.int64(d)), 0, 0, 0, 0, 0) for d in (7, 11)]
    assert_right_at(w.model(*(w.Conv(w.Pad(w.image(), p), weight) for p in pads)), [(9, 9)])


def test_a_wrong_size_names_the_node_and_spares_the_program():
    w = Writer()
    model = kw.load_onnx(w.model(sliced_positions(w)))
    model(normal(2, 10))
    with pytest.raises(kw.ModelError, match=r"Add.*float32\[2, 401\].*do not broadcast"):
        model(normal(2, 401))
    before = kw.stats().programs_chosen
    assert model(normal(3, 400)).shape == (3, 400)
    assert kw.stats().programs_chosen == before


def test_an_index_beyond_a_smaller_input_is_refused():
    w = Writer()
    model = kw.load_onnx(w.model(w.Gather("x", ints(0, 7, 2))))
    assert model(normal(9, 4)).shape == (3, 4)
    with pytest.raises(kw.ModelError, match="index 7 is out of bounds for an axis of 7"):
        model(normal(7, 4))


def test_threads_call_one_program_with_different_sizes():
    w = Writer()
    proto = w.model(heads(w))
    model, reference = kw.load_onnx(proto), ReferenceEvaluator(proto)
    inputs = [normal(rows % 5 + 2, columns) for rows, columns in random_sizes(40, 2)]
    results = {}

    def call(first):
        for n in range(first, len(inputs), 4):
            results[n] = model(inputs[n])

    threads = [threading.Thread(target=call, args=(first,)) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for n, x in enumerate(inputs):
        assert_agrees(results[n], reference.run(None, {"x": x})[0])


def test_declared_axes_are_symbols_from_the_first_call():
    model = kw.load_onnx(small_network())
    model(normal(2, 3, 8, 40))
    kw.reset_stats()
    for batch, width in random_sizes(10, 2):
        assert model(normal(batch, 3, 8, width)).shape == (batch, width, 5)
    assert (kw.stats().programs_chosen, kw.stats().kernels_compiled) == (0, 0)
    report = str(kw.explain(model, normal(3, 3, 8, 11)))
    assert "x.shape[0] = 2, x.shape[3] = 40" in report and "x.shape[3] >= 2" in report


def test_frozen_bits_do_not_depend_on_the_order_of_sizes():
    w = Writer()
    proto, inputs = w.model(heads(w)), [normal(2, columns) for columns in (3, 150, 40, 17)]
    with kw.config(frozen=True):
        forward, backward = kw.load_onnx(proto), kw.load_onnx(proto)
        late = [backward(x) for x in inputs[::-1]][::-1]
        assert [forward(x).tobytes() for x in inputs] == [y.tobytes() for y in late]
