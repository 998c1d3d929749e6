"""Ops that interpolate an image at given points."""

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.graph.ir import builder, indexing
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.composites import call, move_axis
from kernelwise.ops.resampling import PADDINGS


@operator("GridSample")
def grid_sample(node: NodeInfo) -> Converter:
    modes = ("bilinear", "bicubic") if node.version < 20 else ("linear", "cubic")
    mode = node.choice("mode", *modes, "nearest").removeprefix("bi")
    padding, aligned = node.choice("padding_mode", *PADDINGS), node.flag("align_corners")

    def convert(x: Value, grid: Value) -> Value:
        dtype = dtypes.float32 if x.dtype == grid.dtype == dtypes.float32 else dtypes.float64
        x, grid = builder.cast(x, dtype), builder.cast(grid, dtype)
        return call("grid_sample", x, grid, mode=mode, padding=padding, align_corners=aligned)

    return convert


@operator("RoiAlign")
def roi_align(node: NodeInfo) -> Converter:
    shift = node.choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel")
    label = node.label
    options = {
        "size": (node.at_least("output_height", 1), node.at_least("output_width", 1)),
        "scale": node.get("spatial_scale"),
        "samples": node.at_least("sampling_ratio", 0),
        "mode": node.choice("mode", "avg", "max"),
        "half_pixel": shift == "half_pixel",
    }

    def convert(x: Value, regions: Value, images: Value) -> Value:
        if len(x.shape) != 4:
            raise ModelError("its input needs a batch, channels and two spatial axes")
        images = indexing.marked(images, indexing.between(images, 0, x.shape[0]))
        pooled = call("roi_align", move_axis(x, 1, 3), regions, images, label=label, **options)
        return move_axis(pooled, 3, 1)

    return convert
