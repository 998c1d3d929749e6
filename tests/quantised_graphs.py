"""Small models in the form of ONNX Runtime's static quantiser, and its own ops at random."""

import ml_dtypes
import numpy as np
from microsoft_nodes import Case, floats, pick
from onnx_graphs import model_of, node


class Qdq:
    """Builds a graph from the input `x`. Each method gives the name of the value that it makes."""

    def __init__(self, activations="u1", weights="i1", per_channel=False, seed=0):
        self.nodes, self.constants, self.draw = [], {}, np.random.default_rng(seed)
        self.activations, self.weights, self.per_channel = activations, weights, per_channel

    def op(self, kind, *inputs, **attributes):
        """An input that is no name is a constant."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(node(kind, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = array
        return name

    def pair(self, x, scale=0.0431, zero=117):
        zero = np.array(zero - 128 * (self.activations == "i1"), self.activations)
        numbers = np.float32(scale), zero
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *numbers), *numbers)

    def weight(self, *shape, axis=0):
        count = shape[axis : axis + self.per_channel]
        scale = np.float32(
            self.draw.uniform(0.5, 1, count) / 64 / (np.prod(shape) / shape[axis]) ** 0.5
        )
        zero = self.draw.integers(100, 150, count) if self.weights == "u1" else np.zeros(count)
        values = bytes_of(self.draw, self.weights, *shape)
        return self.op("DequantizeLinear", values, scale, zero.astype(self.weights), axis=axis)

    def conv(self, x, outputs, inputs, side, **attributes):
        bias = self.draw.integers(-999, 999, outputs, np.int32), np.float32(3.1e-4)
        weight = self.weight(outputs, inputs, side, side)
        bias = self.op("DequantizeLinear", *bias)
        return self.op("Conv", x, weight, bias, pads=[side // 2] * 4, **attributes)

    def model(self, x, *outputs):
        return model_of(self.nodes, {"x": x}, self.constants, outputs, opset=21)


def vision_network(graph, shape):
    """A stem, a residual block with a depthwise layer, a concatenation and a classifier."""
    stem = graph.pair(
        graph.op("Relu", graph.conv(graph.pair("x"), 16, 3, 3, strides=[2, 2])), zero=0
    )
    pooled = graph.op("MaxPool", stem, kernel_shape=[3, 3], pads=[1] * 4)
    pooled = graph.pair(pooled, zero=0)
    wide = graph.pair(graph.op("Clip", graph.conv(pooled, 22, 16, 1), *np.float32([0, 6])))
    wide = graph.pair(graph.conv(wide, 22, 1, 3, group=22))
    total = graph.pair(graph.op("Add", graph.pair(graph.conv(wide, 16, 22, 1)), pooled), 0.0713)
    side = graph.pair(graph.conv(total, 6, 8, 3, group=2), 0.0577)
    joined = graph.pair(graph.op("Concat", total, side, axis=1), 0.0713)
    mean = graph.pair(graph.op("Flatten", graph.pair(graph.op("GlobalAveragePool", joined))))
    scores = graph.op("Gemm", mean, graph.weight(10, 22), floats(graph.draw, 10), transB=1)
    return graph.model(shape, scores, joined)


def bytes_of(draw, dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(draw.integers(limits.min, limits.max + 1, shape), dtype)


def scale(draw, *shape):
    return np.asarray(draw.uniform(0.02, 0.06, shape), "f4")


def tensor(draw, dtype, *shape):
    """With its scale and its zero point."""
    return [bytes_of(draw, dtype, *shape), *target(draw, dtype)]


def target(draw, dtype):
    return [scale(draw), np.array(draw.integers(100, 150) - 128 * (dtype == "i1"), dtype)]


def weight(draw, *shape, axis=-1, dtype=None):
    """An int8 one has 7 bits, so that ONNX Runtime's products do not saturate."""
    dtype, count = dtype or pick(draw, "u1", "i1"), pick(draw, (), (shape[axis],))
    values = bytes_of(draw, dtype, *shape) // (1 + (dtype == "i1"))
    return [values, scale(draw, *count) / 30, np.full(count, 121 * (dtype == "u1"), dtype)]


def case(op, inputs, attributes, output, fed=(0,)):
    constants = tuple(n for n in range(len(inputs)) if n not in fed)
    codes = output if output.isalpha() else np.dtype(output).char
    return Case(op, inputs, attributes, codes, constants)


def elementwise(draw):
    dtype, op = pick(draw, "u1", "i1"), pick(draw, "Add", "Mul", "Where", "Concat")
    a, b, y = tensor(draw, dtype, 3, 17), tensor(draw, dtype, 3, 17), target(draw, dtype)
    if op == "Concat":
        return case("QLinearConcat", y + a + b, {"axis": pick(draw, 0, -1)}, dtype, (2, 5))
    if op == "Where":
        return case("QLinearWhere", [draw.random((3, 17)) < 0.5, *a, *b, *y], {}, dtype, (0, 1))
    return case(f"QLinear{op}", a + b + y, {}, dtype, pick(draw, (0,), (0, 3)))


def unary(draw):
    dtype, last = pick(draw, "u1", "i1"), {"channels_last": pick(draw, 0, 1)}
    op, attributes = pick(
        draw,
        ("Sigmoid", {}),
        ("LeakyRelu", {"alpha": 0.2}),
        ("Softmax", {"opset": pick(draw, 11, 13), "axis": pick(draw, 1, -1)}),
        ("GlobalAveragePool", last),
        ("AveragePool", last | {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1], "strides": [1, 2]}),
    )
    y = target(draw, dtype)
    if op == "Softmax":
        y = [np.array(1 / 256, "f4"), np.array(np.iinfo(dtype).min, dtype)]
    return case(f"QLinear{op}", tensor(draw, dtype, 2, 5, 6, 7) + y, attributes, dtype)


def conv(draw):
    groups = pick(draw, 1, 3)
    inputs = tensor(draw, "u1", 2, 9, 8, 6) + weight(draw, 9, 6 // groups, 3, 2, axis=0)
    inputs += [*target(draw, "u1"), draw.integers(-999, 999, 9, np.int32)]
    attributes = {"channels_last": 1, "group": groups, "pads": [1, 0, 1, 1]}
    return case("QLinearConv", inputs, attributes, "u1")


def gemm(draw):
    a, b = pick(draw, 0, 1), pick(draw, 0, 1)
    inputs = tensor(draw, "u1", *(5, 19)[:: 1 - 2 * a])
    inputs += weight(draw, *(19, 21)[:: 1 - 2 * b], axis=1 - b)
    inputs += [pick(draw, None, draw.integers(-999, 999, 21, np.int32))]
    y = pick(draw, [], target(draw, "u1"))
    return case("QGemm", inputs + y, {"transA": a, "transB": b, "alpha": 0.7}, "u1" if y else "f")


def matmul_to_float(draw):
    (b, scales, zeros), bias = weight(draw, 19, 21), pick(draw, None, floats(draw, 21))
    if pick(draw, False, True):
        return case(
            "DynamicQuantizeMatMul", [floats(draw, 2, 5, 19), b, scales, zeros, bias], {}, "f"
        )
    a, a_scale, a_zero = tensor(draw, "u1", 2, 5, 19)
    inputs = [a, b, a_scale, scales, a_zero, zeros, bias]
    return case("MatMulIntegerToFloat", inputs, {}, "f", pick(draw, (0,), (0, 2, 4), (0, 1)))


def attention(draw):
    (x, x_scale, x_zero), (w, scales, zeros) = tensor(draw, "u1", 2, 5, 12), weight(draw, 12, 36)
    mask = pick(draw, None, np.int32([5, 3]))
    inputs = [x, w, floats(draw, 36), x_scale, scales, mask, x_zero, zeros]
    return case("QAttention", inputs, {"num_heads": 3, "unidirectional": pick(draw, 0, 1)}, "f")


def embed_norm(draw):
    tables = [tensor(draw, "u1", *shape) for shape in ((9, 8), (7, 8), (2, 8), (8,), (8,))]
    values, scales, zeros = zip(*tables, strict=True)
    ids, segments = (draw.integers(0, n, (2, 5), np.int32) for n in (9, 2))
    inputs = [ids, segments, *values, np.ones((2, 5), "i4"), *scales, *zeros]
    return case("QEmbedLayerNormalization", inputs, {}, "fi", (0, 1, 7))


def n_bits(draw):
    bits, block, inputs = pick(draw, 2, 4, 4, 8), pick(draw, 16, 32, 128), pick(draw, 64, 83)
    blocks = -(-inputs // block)
    zeros = pick(draw, None, bytes_of(draw, "u1", 21, -(-blocks * bits // 8)))
    if bits == 4:
        zeros = pick(draw, zeros, zeros, np.float32(draw.uniform(0, 15, (21, blocks))))
    groups = draw.integers(0, blocks, inputs, np.int32) if bits == 4 and inputs == 64 else None
    if zeros is not None and zeros.dtype == "u1":
        groups = None  # Given both, ONNX Runtime ignores the zero points.
    given = [floats(draw, pick(draw, 1, 2), pick(draw, 1, 9), inputs)]
    given += [bytes_of(draw, "u1", 21, blocks, block * bits // 8), scale(draw, 21, blocks), zeros]
    given += [pick(draw, None, None, groups), pick(draw, None, floats(draw, 21))]
    attributes = {"K": inputs, "N": 21, "bits": bits, "block_size": block}
    return case("MatMulNBits", given, attributes, "f", pick(draw, (0,), (0,), (0, 1)))


def gather_blocks(draw):
    dtype, indices = pick(draw, "u1", ml_dtypes.int4, ml_dtypes.uint4), np.int64([[3, -1], [0, 17]])
    attributes = {"block_size": 16, "gather_axis": 0, "quantize_axis": 1}
    if dtype == "u1":
        attributes["bits"] = bits = pick(draw, 4, 8)
        data, scales = bytes_of(draw, "u1", 20, 48 * bits // 8), scale(draw, 20, 3)
        zeros = bytes_of(draw, "u1", 20, -(-3 * bits // 8))
    else:
        attributes["gather_axis"] = pick(draw, 0, 1)
        data, zeros = (bytes_of(draw, "u1", 20, n).astype(dtype) for n in (43, 3))
        scales = scale(draw, 20, 3)
    inputs = [data, indices, scales, pick(draw, None, zeros)]
    return case("GatherBlockQuantized", inputs, attributes, "f", (1,))


def lstm(draw):
    directions = pick(draw, 1, 2)
    shape = pick(draw, (directions,), (directions, 24))
    w, r = (bytes_of(draw, "i1", directions, n, 24) // 2 for n in (5, 6))
    scaling = [scale(draw, *shape) / 9, np.zeros(shape, "i1")]
    inputs = [floats(draw, 4, 2, 5), w, r, floats(draw, directions, 48), *[None] * 4, *scaling * 2]
    direction = "forward" if directions == 1 else "bidirectional"
    return case("DynamicQuantizeLSTM", inputs, {"hidden_size": 6, "direction": direction}, "fff")
