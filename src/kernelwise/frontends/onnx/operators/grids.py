"""Ops whose elements follow from their positions: triangles, identity matrices and affine grids."""

import numpy as np

from kernelwise.core.arrays.sizes import maximum
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.element_types import dtype_of
from kernelwise.frontends.onnx.operators.arguments import integers
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.graph.ir import builder
from kernelwise.graph.ir.builder import Value, cast, reshape
from kernelwise.graph.ir.composites import along_axis, apply, arange
from kernelwise.graph.ir.nodes import Node


def _positions(count: int, like: Value, start: int = 0, step: int = 1) -> Value:
    """It is a node if `like` is one, so that no table of all positions is folded and stored."""
    positions = arange(count, start, step)
    return builder.as_node(positions) if isinstance(like, Node) else positions


def _diagonal_numbers(x: Value) -> Value:
    """Each element's column less its row, over the last two axes."""
    rows, columns = (_positions(n, x) for n in x.shape[-2:])
    return apply("subtract", columns, along_axis(rows, 0, 2))


@operator("Trilu", moves_data=True)
def trilu(node: NodeInfo) -> Converter:
    keeps = "greater_equal" if node.get("upper") else "less_equal"

    def convert(x: Value, k: Value | None = None) -> Value:
        if len(x.shape) < 2 or (k is not None and k.shape not in ((), (1,))):
            raise ModelError("it needs matrices, and one number for k")
        return apply("where", apply(keeps, _diagonal_numbers(x), 0 if k is None else k), x, 0)

    return convert


@operator("EyeLike", unread_inputs=(0,), moves_data=True)
def eye_like(node: NodeInfo) -> Converter:
    k, code = node.get("k"), node.get("dtype")
    dtype = node.dtypes[0] if code is None else dtype_of(code)
    if dtype is not None:
        node.output_dtypes[0] = dtype

    def convert(x: Value) -> Value:
        if len(x.shape) != 2:
            raise ModelError("its input must be a matrix")
        return apply("equal", _diagonal_numbers(x), np.array(k))

    return convert


@operator("AffineGrid", static_inputs=(1,))
def affine_grid(node: NodeInfo) -> Converter:
    aligns_corners = node.flag("align_corners")

    def convert(theta: Value, size: Value) -> Value:
        shape = integers(size)
        rank = len(shape) - 2
        if (
            rank not in (2, 3)
            or theta.shape != (shape[0], rank, rank + 1)
            or any(n < 0 for n in shape)
        ):
            raise ModelError(f"size {shape} must be of images or volumes, with a matrix for each")
        columns = reshape(theta, [shape[0], *[1] * rank, rank, rank + 1])
        grid = builder.index(columns, (..., rank))
        for axis, extent in enumerate(shape[2:], start=1):
            steps = cast(_positions(extent, theta, 1 - extent, 2), theta.dtype)
            centres = apply("divide", steps, maximum(1, extent - aligns_corners))
            column = builder.index(columns, (..., rank - axis))  # the first is for the last axis
            grid = apply(
                "add", grid, apply("multiply", column, along_axis(centres, axis, rank + 2))
            )
        return grid

    return convert
