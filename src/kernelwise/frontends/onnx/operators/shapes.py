"""Ops that read shapes, make tensors from them, or only rearrange elements."""

from math import ceil, prod
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.sizes import is_symbolic
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.arguments import axes_of, integers, numbers
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator, register
from kernelwise.graph.ir import builder, composites, limits, size_arrays
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply

_LITERALS = {
    "value_float": dtypes.float32,
    "value_floats": dtypes.float32,
    "value_int": dtypes.int64,
    "value_ints": dtypes.int64,
}


@operator("Constant", takes_codes=True)
def constant(node: NodeInfo) -> Converter:
    given = [
        np.asarray(value, dtype)
        for name, dtype in {"value": None, **_LITERALS}.items()
        if (value := node.get(name)) is not None
    ]
    if len(given) != 1:
        raise ModelError("it needs exactly one value, of dense numbers")
    node.output_dtypes[0] = given[0].dtype
    return lambda: given[0]


@operator("ConstantOfShape", static_inputs=(0,))
def constant_of_shape(node: NodeInfo) -> Converter:
    fill = node.get("value", np.zeros(1, np.float32))
    if fill.size != 1:
        raise ModelError(f"its value has {fill.size} elements and not one")
    node.output_dtypes[0] = fill.dtype
    return lambda shape: builder.broadcast(fill.reshape(()), integers(shape))


def _over_one_denominator(*bounds: Any) -> list[int] | None:
    """The numerators of sizes and floats, and then their denominator, if none is very large."""
    if not all(is_symbolic(n) or abs(n) < 2**24 for n in bounds):
        return None
    ratios = [(n, 1) if is_symbolic(n) else n.as_integer_ratio() for n in bounds]
    common = max(denominator for _, denominator in ratios)  # they are powers of two
    return [*(n * (common // d) for n, d in ratios), common] if common <= 2**36 else None


@operator("Range", static_inputs=(0, 1, 2))
def range_(node: NodeInfo) -> Converter:
    node.choice("stash_type", 1)

    def convert(*bounds: Value) -> Value:
        (start,), (limit,), (delta,) = given = [*map(numbers, bounds)]
        if not delta:
            raise ModelError("delta is 0")
        if all(is_symbolic(n) or (n % 1 == 0 and abs(n) < 2**63) for (n,) in given):
            start, limit, delta = (integers(bound)[0] for bound in bounds)
            return composites.arange(max(0, -((start - limit) // delta)), start, delta)
        if is_symbolic(start, limit) and (ratios := _over_one_denominator(start, limit, delta)):
            first, last, step, denominator = ratios
            numerators = composites.arange(max(0, -((first - last) // step)), first, step)
            return apply("multiply", builder.cast(numerators, dtypes.float64), 1 / denominator)
        count = max(0, ceil((limit - start) / delta))
        limits.require_foldable([count], dtypes.int64)
        return np.asarray(start + np.arange(count) * delta)

    return convert


@operator("Shape", unread_inputs=(0,), moves_data=True)
def shape_of(node: NodeInfo) -> Converter:
    part = slice(node.get("start"), node.get("end"))
    return lambda x: size_arrays.from_formulas(x.shape[part])


@operator("Reshape", static_inputs=(1,), moves_data=True, folds_sizes=True)
def reshape_to(node: NodeInfo) -> Converter:
    zero_copies = not node.flag("allowzero")

    def convert(x: Value, shape: Value) -> Value:
        extents = integers(shape)
        if any(n < -1 for n in extents) or (zero_copies and 0 in extents[len(x.shape) :]):
            raise ModelError(f"shape {x.shape} cannot become {extents}")
        return reshape(
            x, [x.shape[axis] if zero_copies and not n else n for axis, n in enumerate(extents)]
        )

    return convert


@operator("Flatten", moves_data=True)
def flatten(node: NodeInfo) -> Converter:
    axis = node.get("axis")

    def convert(x: Value) -> Value:
        if abs(axis) > len(x.shape):
            raise ModelError(f"axis {axis} is out of bounds for {len(x.shape)} axes")
        return reshape(x, [prod(x.shape[:axis]), prod(x.shape[axis:])])

    return convert


def _squeeze(x: Value, axes: Value | None = None) -> Value:
    listed, rank = [] if axes is None else integers(axes), len(x.shape)
    dropped = axes_of(listed or [axis for axis in range(rank) if x.shape[axis] == 1], rank)
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ModelError(f"axes {listed} of shape {x.shape} are not all of extent 1")
    return reshape(x, [n for axis, n in enumerate(x.shape) if axis not in dropped])


def _unsqueeze(x: Value, axes: Value) -> Value:
    listed, extents = integers(axes), iter(x.shape)
    rank = len(x.shape) + len(listed)
    added = axes_of(listed, rank)
    return reshape(x, [1 if axis in added else next(extents) for axis in range(rank)])


def _expand(x: Value, shape: Value) -> Value:
    return builder.broadcast(x, shapes.broadcast_shapes("it", [x.shape, tuple(integers(shape))]))


def _tile(x: Value, repeats: Value) -> Value:
    counts = integers(repeats)
    if len(counts) != len(x.shape):
        raise ModelError(f"repeats {counts} must have a count for each axis")
    pairs = list(zip(counts, x.shape, strict=True))
    split = reshape(x, [n for extent in x.shape for n in (1, extent)])
    spread = builder.broadcast(split, [n for pair in pairs for n in pair], "tile")
    return reshape(spread, [*map(prod, pairs)])


register("Expand", _expand, static_inputs=(1,), moves_data=True)
register(
    "Size", lambda x: size_arrays.from_formulas(prod(x.shape)), unread_inputs=(0,), moves_data=True
)
register("Tile", _tile, static_inputs=(1,), moves_data=True)
for _name, _convert in {"Squeeze": _squeeze, "Unsqueeze": _unsqueeze}.items():
    register(
        _name,
        _convert,
        static_inputs=(1,),
        old_attributes=("axes",),
        moves_data=True,
        folds_sizes=True,
    )


@operator("Transpose", moves_data=True)
def transpose(node: NodeInfo) -> Converter:
    order = node.at_least("perm", 0)
    return lambda x: builder.transpose(x, shapes.permutation("it", order, x.shape))


@operator("DepthToSpace", moves_data=True)
def depth_to_space(node: NodeInfo) -> Converter:
    block, depth_last = node.at_least("blocksize", 1), node.choice("mode", "DCR", "CRD") == "DCR"

    def convert(x: Value) -> Value:
        if len(x.shape) != 4:
            raise ModelError("its input needs a batch, channels and 2 spatial axes")
        batch, channels, height, width = x.shape
        depth = channels // block**2
        parts = (block, block, depth) if depth_last else (depth, block, block)
        order = (0, 3, 4, 1, 5, 2) if depth_last else (0, 1, 4, 2, 5, 3)
        moved = builder.transpose(reshape(x, (batch, *parts, height, width)), order)
        return reshape(moved, (batch, depth, height * block, width * block))

    return convert


@operator("SpaceToDepth", moves_data=True)
def space_to_depth(node: NodeInfo) -> Converter:
    block, depth_last = node.at_least("blocksize", 1), node.choice("mode", "DCR", "CRD") == "DCR"

    def convert(x: Value) -> Value:
        if len(x.shape) != 4 or any(n % block for n in x.shape[2:]):
            raise ModelError(f"its input needs a batch, channels and 2 axes that {block} divides")
        batch, depth = x.shape[:2]
        height, width = (n // block for n in x.shape[2:])
        order = (0, 3, 5, 1, 2, 4) if depth_last else (0, 1, 3, 5, 2, 4)
        moved = builder.transpose(reshape(x, (batch, depth, height, block, width, block)), order)
        return reshape(moved, (batch, depth * block**2, height, width))

    return convert


@operator("CenterCropPad", static_inputs=(1,), moves_data=True)
def center_crop_pad(node: NodeInfo) -> Converter:
    listed = node.get("axes")

    def convert(x: Value, shape: Value) -> Value:
        rank, extents = len(x.shape), integers(shape)
        axes = axes_of(range(rank) if listed is None else listed, rank)
        if len(extents) != len(axes) or any(n < 0 for n in extents):
            raise ModelError(f"shape {extents} must have an extent for each of {len(axes)} axes")
        for axis, extent in zip(axes, extents, strict=True):
            if (missing := extent - x.shape[axis]) > 0:
                x = composites.pad(x, axis, missing // 2, missing - missing // 2)
            else:
                start = -missing // 2
                x = composites.slice_axes(x, {axis: slice(start, start + extent)})
        return x

    return convert
