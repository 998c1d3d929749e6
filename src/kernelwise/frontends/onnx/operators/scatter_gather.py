"""Ops that pick or update single elements and slices, at indices that a tensor holds."""

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.arguments import axes_of, axis_of, integers
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.graph.ir import builder, composites, indexing
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.composites import along_axis, apply
from kernelwise.graph.ir.size_arrays import from_formulas

_REDUCTIONS = {
    "none": "none",
    "add": "add",
    "mul": "multiply",
    "min": "minimum",
    "max": "maximum",
    "mean": "mean",
}


@operator("GatherElements", moves_data=True)
def gather_elements(node: NodeInfo) -> Converter:
    along, label = node.get("axis"), node.label

    def convert(x: Value, indices: Value) -> Value:
        offsets = indexing.offsets_along_axis(x.shape, indices, axis_of(along, x))
        return indexing.gather_slices(x, len(x.shape), offsets, label)

    return convert


@operator("GatherND", moves_data=True)
def gather_nd(node: NodeInfo) -> Converter:
    batch_axes, label = node.at_least("batch_dims", 0) or 0, node.label

    def convert(x: Value, indices: Value) -> Value:
        axes, offsets = indexing.offsets_of_coordinates(x.shape, indices, batch_axes)
        return indexing.gather_slices(x, axes, offsets, label)

    return convert


@operator("Scatter", moves_data=True)
@operator("ScatterElements", moves_data=True)
def scatter_elements(node: NodeInfo) -> Converter:
    along, label = node.get("axis"), node.label
    reduction = _REDUCTIONS[node.choice("reduction", *_REDUCTIONS)]

    def convert(x: Value, indices: Value, updates: Value) -> Value:
        offsets = indexing.offsets_along_axis(x.shape, indices, axis_of(along, x))
        return indexing.scatter_slices(x, len(x.shape), offsets, updates, reduction, label)

    return convert


@operator("ScatterND", moves_data=True)
def scatter_nd(node: NodeInfo) -> Converter:
    reduction, label = _REDUCTIONS[node.choice("reduction", *_REDUCTIONS)], node.label

    def convert(x: Value, indices: Value, updates: Value) -> Value:
        axes, offsets = indexing.offsets_of_coordinates(x.shape, indices)
        return indexing.scatter_slices(x, axes, offsets, updates, reduction, label)

    return convert


@operator("TensorScatter", moves_data=True)
def tensor_scatter(node: NodeInfo) -> Converter:
    along, label = node.get("axis"), node.label
    circular = node.choice("mode", "linear", "circular") == "circular"

    def convert(cache: Value, update: Value, starts: Value | None = None) -> Value:
        axis = axis_of(along, cache)
        if (
            not axis
            or len(update.shape) != len(cache.shape)
            or update.shape[axis] > cache.shape[axis]
        ):
            raise ModelError("the update must fit the cache, along an axis after the batch")
        extent, positions = cache.shape[axis], composites.arange(update.shape[axis])
        if starts is not None:
            if starts.shape != cache.shape[:1]:
                raise ModelError("write_indices must have one index for each entry of the batch")
            positions = apply("add", positions, along_axis(starts, 0, axis + 1))
        if circular:
            positions = apply("remainder", positions, from_formulas(extent))
        positions = indexing.marked(positions, indexing.between(positions, 0, extent))
        offsets = indexing.offsets_in_lines(cache.shape[: axis + 1], positions)
        return indexing.scatter_slices(cache, axis + 1, offsets, update, label=label)

    return convert


@operator("ReverseSequence", moves_data=True)
def reverse_sequence(node: NodeInfo) -> Converter:
    batch_axis, time_axis = node.choice("batch_axis", 1, 0), node.choice("time_axis", 0, 1)
    label = node.label
    if batch_axis == time_axis:
        node.refuse("a batch_axis that is the time_axis")

    def convert(x: Value, lengths: Value) -> Value:
        if len(x.shape) < 2 or lengths.shape != (x.shape[batch_axis],):
            raise ModelError("sequence_lens must have one length for each entry of the batch")
        steps, strides = x.shape[time_axis], (x.shape[1], 1)
        times = along_axis(composites.arange(steps), time_axis, 2)
        lengths = along_axis(lengths, batch_axis, 2)
        mirrored = apply("subtract", apply("subtract", lengths, 1), times)
        times = apply("where", apply("less", times, lengths), mirrored, times)
        starts = composites.arange(x.shape[batch_axis], 0, strides[batch_axis])
        offsets = apply("multiply", times, from_formulas(strides[time_axis]))
        offsets = apply("add", offsets, along_axis(starts, batch_axis, 2))
        offsets = indexing.marked(offsets, indexing.between(lengths, 0, steps + 1))
        return indexing.gather_slices(x, 2, offsets, label)

    return convert


@operator("OneHot", static_inputs=(1,), moves_data=True)
def one_hot(node: NodeInfo) -> Converter:
    along = node.get("axis")

    def convert(indices: Value, depth: Value, values: Value) -> Value:
        """ONNX defines the result for an index that is out of range: every element is off."""
        counts, rank = integers(depth), len(indices.shape) + 1
        if len(counts) != 1 or counts[0] < 1 or values.shape != (2,):
            raise ModelError("it needs one positive depth and two values")
        (axis,), indices = axes_of([along], rank), builder.cast(indices, dtypes.int64)
        wrapped = apply("where", apply("less", indices, 0), from_formulas(counts[0]), 0)
        indices = builder.index(apply("add", indices, wrapped), (*[slice(None)] * axis, None))
        hot = apply("equal", indices, along_axis(composites.arange(counts[0]), axis, rank))
        return apply("where", hot, builder.index(values, 1), builder.index(values, 0))

    return convert
