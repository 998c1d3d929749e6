"""Random nodes of the ONNX ops that index, order, select and resample, with inputs of any size.

A case takes a generator for its attributes, another for its data, and three extents.
"""

from typing import NamedTuple

import numpy as np
from onnx_graphs import model_of, node


class Case(NamedTuple):
    op: str
    inputs: list  # None is left out, and a list is a weight
    attributes: dict
    opset: int
    outputs: int = 1

    @property
    def names(self):
        return ["" if x is None else f"x{n}" for n, x in enumerate(self.inputs)]

    @property
    def feed(self):
        pairs = zip(self.names, self.inputs, strict=True)
        return {name: np.asarray(x) for name, x in pairs if not isinstance(x, list | None)}

    def model(self, dynamic=False, folded=False):
        """With `dynamic` every axis has a name, and with `folded` every input is a weight."""
        pairs, feed = zip(self.names, self.inputs, strict=True), self.feed
        weights = {name: x for name, x in pairs if isinstance(x, list)}
        if dynamic:
            feed = {n: (x.dtype, [f"{n}_{a}" for a in range(x.ndim)]) for n, x in feed.items()}
        outputs = [f"y{n}" for n in range(self.outputs)]
        nodes = [node(self.op, self.names, outputs, name="under test", **self.attributes)]
        inputs, weights = ({}, weights | feed) if folded else (feed, weights)
        return model_of(nodes, inputs, weights, outputs, self.opset)


def pick(draw, *options):
    return options[draw.integers(len(options))]


def flags(draw, *names):
    return {name: pick(draw, 0, 1) for name in names}


def floats(data, *shape, dtype="f4"):
    return data.standard_normal(shape).astype(dtype)


def with_ties(data, dtype, *shape):
    return data.integers(-9, 10, shape).astype(dtype)


def indices(data, extent, *shape, dtype="i8"):
    return data.integers(-extent, extent, shape).astype(dtype)


def _along_axis(draw, data, a, b, c):
    axis, shape = pick(draw, -3, -2, -1, 0, 1, 2), [a + 2, b + 1, c]
    own = [a, b, c]
    own[axis] = a + b
    return shape, indices(data, shape[axis], *own, dtype=pick(draw, "i4", "i8")), {"axis": axis}


def gather_elements(draw, data, *sizes):
    shape, chosen, attributes = _along_axis(draw, data, *sizes)
    x = floats(data, *shape, dtype=pick(draw, "f2", "f4", "f8"))
    return Case("GatherElements", [x, chosen], attributes, pick(draw, 11, 13))


def scatter_elements(draw, data, *sizes):
    shape, chosen, attributes = _along_axis(draw, data, *sizes)
    inputs = [floats(data, *shape), chosen, floats(data, *chosen.shape)]
    if not (reduction := pick(draw, None, "none", "add", "mul", "min", "max")):
        return Case("Scatter", inputs, attributes, 9)
    return Case("ScatterElements", inputs, attributes | {"reduction": reduction}, 18)


def _coordinates(data, extents, *shape):
    return np.stack([indices(data, n, *shape) for n in extents], -1)


def gather_nd(draw, data, a, b, c):
    batch, shape = pick(draw, 0, 1, 2), (a, 3, b, c)
    chosen = _coordinates(data, shape[batch:][: pick(draw, 1, 2)], *shape[:batch], a + c)
    x = with_ties(data, pick(draw, "i1", "f4", "i8"), *shape)
    return Case("GatherND", [x, chosen], {"batch_dims": batch}, pick(draw, 12, 13))


def scatter_nd(draw, data, a, b, c):
    depth, shape = pick(draw, 1, 2, 3), (a, b, c)
    chosen, updates = _coordinates(data, shape[:depth], 2, b), floats(data, 2, b, *shape[depth:])
    attributes = {"reduction": pick(draw, "none", "add", "mul", "min", "max")}
    return Case("ScatterND", [floats(data, *shape), chosen, updates], attributes, 18)


def tensor_scatter(draw, data, a, b, c):
    axis, mode = pick(draw, 1, -2), pick(draw, "linear", "circular")
    shape, own = [a, 2, 2, c], [a, 2, 2, c]
    shape[axis], own[axis] = b + 4, b
    starts = data.integers(0, 5 if mode == "linear" else 99, a)
    inputs = [floats(data, *shape), floats(data, *own), pick(draw, starts, starts, None)]
    return Case("TensorScatter", inputs, {"axis": axis, "mode": mode}, 24)


def reverse_sequence(draw, data, a, b, c):
    time = pick(draw, 0, 1)
    lengths = data.integers(1, (a, b)[time] + 1, (b, a)[time])
    attributes = {"time_axis": time, "batch_axis": 1 - time}
    return Case("ReverseSequence", [floats(data, a, b, c), lengths], attributes, 10)


def one_hot(draw, data, a, b, c):
    inputs = [indices(data, 9, a, b), [7], floats(data, 2)]
    return Case("OneHot", inputs, {"axis": pick(draw, -3, -1, 0, 1, 2)}, 11)


def cum_sum(draw, data, *sizes):
    x = (floats(data, *sizes) * 9).astype(pick(draw, "f4", "f8", "i4", "i8"))
    inputs = [x, [pick(draw, -1, 0, 1)]]
    return Case("CumSum", inputs, flags(draw, "exclusive", "reverse"), pick(draw, 11, 14))


def cum_prod(draw, data, *sizes):
    inputs = [floats(data, *sizes), [pick(draw, -1, 0, 1)]]
    return Case("CumProd", inputs, flags(draw, "exclusive", "reverse"), 26)


def arg_extreme(draw, data, *sizes):
    opset = pick(draw, 7, 11, 12, 13)
    attributes = flags(draw, "keepdims", *["select_last_index"] * (opset > 11))
    x = with_ties(data, pick(draw, "f4", "i4"), *sizes)
    return Case(
        pick(draw, "ArgMax", "ArgMin"), [x], attributes | {"axis": pick(draw, 0, 1, 2)}, opset
    )


def hardmax(draw, data, *sizes):
    x = with_ties(data, "f4", *sizes)
    return Case("Hardmax", [x], {"axis": pick(draw, 0, 1, 2)}, pick(draw, 7, 11, 13))


def top_k(draw, data, a, b, c):
    axis, opset, count = pick(draw, 0, 1, 2), pick(draw, 9, 10, 11, 11), pick(draw, 1, 5, 60)
    shape = [a, b, c]
    shape[axis] = 7 * shape[axis] + count
    if opset == 9:
        return Case("TopK", [floats(data, *shape)], {"axis": axis, "k": count}, opset, 2)
    x = with_ties(data, pick(draw, "f4", "f8", "i8") if opset > 10 else "f4", *shape)
    attributes = flags(draw, *["largest"] * (opset > 10)) | {"axis": axis}
    return Case("TopK", [x, [count]], attributes, opset, 2)


def non_zero(draw, data, *sizes):
    x = with_ties(data, "i4", *sizes[: pick(draw, 1, 2, 3)]) // 7
    return Case("NonZero", [x.astype(pick(draw, "?", "f4", "i8"))], {}, pick(draw, 9, 13))


def compress(draw, data, *sizes):
    axis, x = pick(draw, None, 0, 1, -1), floats(data, *sizes)
    length = (x.size if axis is None else sizes[axis]) + pick(draw, -1, 0, 0, 2)
    attributes = {} if axis is None else {"axis": axis}
    return Case("Compress", [x, data.random(length) < 0.6], attributes, 11)


def unique(draw, data, a, b, c):
    axis, dtype = pick(draw, None, 0, -1), pick(draw, "f4", "i8", "i1")
    shape = {None: (a, b, c), 0: (a * b, 2), -1: (1, 3, a * b)}[axis]
    x = with_ties(data, dtype, *shape) // (1 if axis is None else 5)
    attributes = flags(draw, "sorted") | ({} if axis is None else {"axis": axis})
    return Case("Unique", [x], attributes, 11, 4)


def non_max_suppression(draw, data, a, b, c):
    boxes = data.random((a % 3 + 2, 4 * c, 4), np.float32) - 0.1
    scores = with_ties(data, "f4", len(boxes), b, 4 * c)
    limit = pick(draw, [3], [2**63 - 1], np.int64([20]), np.int64([2**63 - 1]))
    thresholds = np.float32([data.random()]), pick(draw, None, np.float32([data.normal()]))
    inputs = [boxes, scores, limit, *thresholds]
    return Case("NonMaxSuppression", inputs, flags(draw, "center_point_box"), pick(draw, 10, 11))


def grid_sample(draw, data, a, b, c):
    rank, mode = pick(draw, 2, 2, 3), pick(draw, "linear", "linear", "nearest", "cubic")
    attributes = flags(draw, "align_corners")
    attributes["padding_mode"] = pick(draw, "zeros", "border", "reflection")
    old = mode == "cubic" or (rank == 2 and pick(draw, False, True))
    rank = 2 if old else rank
    attributes["mode"] = f"bi{mode}" if old and mode != "nearest" else mode
    x, grid = floats(data, 2, c, *(a, b, 4)[:rank]), floats(data, 2, *(b, c, 2)[:rank], rank)
    return Case("GridSample", [x, grid], attributes, 16 if old else 20)


def roi_align(draw, data, a, b, c):
    attributes = {"output_height": pick(draw, 1, 3), "output_width": 2, "spatial_scale": 0.25}
    attributes |= {"mode": pick(draw, "avg", "max"), "sampling_ratio": pick(draw, 0, 0, 1, 3)}
    if (opset := pick(draw, 10, 16, 16)) > 10:
        attributes["coordinate_transformation_mode"] = pick(draw, "half_pixel", "output_half_pixel")
    corners = np.sort(data.uniform(-2, 6, (b, 2, 2)), 1) * [b, a]
    inputs = [floats(data, 2, c, a, b), corners.reshape(b, 4).astype("f4"), data.integers(0, 2, b)]
    return Case("RoiAlign", inputs, attributes, opset)


def max_pool(draw, data, a, b, c):
    size = [pick(draw, 2, 3, 4) for _ in range(pick(draw, 1, 2, 3))]
    attributes = flags(draw, "storage_order", "ceil_mode") | {"kernel_shape": size}
    attributes |= {"pads": [pick(draw, 0, 1) for _ in size * 2]}
    attributes |= {name: [pick(draw, 1, 2) for _ in size] for name in ("strides", "dilations")}
    x = with_ties(data, "f4", 2, 3, *(n + 9 for n in (a, b, c)[: len(size)]))
    return Case("MaxPool", [x], attributes, 22, 2)


def max_unpool(draw, data, a, b, c):
    attributes = {"kernel_shape": [pick(draw, 2, 3), 2], "strides": [2, pick(draw, 2, 3)]}
    x = floats(data, 2, a, b, c)
    return Case("MaxUnpool", [x, data.integers(0, 4 * x.size, x.shape)], attributes, 11)


def col_to_im(draw, data, a, b, c, rank=2):
    """In other ranks, ONNX Runtime differs from ONNX's reference."""
    block, strides, dilations, pads = (draw.integers(1, 4, rank) for _ in range(4))
    extents = np.array([9, 8, 7][:rank])
    counts = (extents + pads + 1 - dilations * (block - 1) - 1) // strides + 1
    attributes = {"strides": strides.tolist(), "dilations": dilations.tolist()}
    x = floats(data, a, b * block.prod(), counts.prod())
    inputs = [x, extents.tolist(), block.tolist()]
    return Case("Col2Im", inputs, attributes | {"pads": [1] * rank + pads.tolist()}, 18)


CASES = [
    *(gather_elements, scatter_elements, gather_nd, scatter_nd, tensor_scatter, reverse_sequence),
    *(one_hot, cum_sum, cum_prod, arg_extreme, hardmax, top_k),
    *(non_zero, compress, unique, non_max_suppression),
    *(grid_sample, roi_align, max_pool, max_unpool, col_to_im),
]


def make(case, seed, sizes):
    """The seed alone decides the node, so its model serves all sizes."""
    return case(np.random.default_rng(seed), np.random.default_rng([seed, *sizes]), *sizes)
