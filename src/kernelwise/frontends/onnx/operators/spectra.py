"""Fourier transforms, and the mel filter bank."""

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.element_types import dtype_of
from kernelwise.frontends.onnx.operators.arguments import known
from kernelwise.frontends.onnx.operators.declare import Converter, InNumPy, NodeInfo, operator
from kernelwise.graph.ir import limits
from kernelwise.graph.ir.builder import Value


@operator("DFT")
def dft(node: NodeInfo) -> InNumPy:
    flags = {name: node.flag(name) for name in ("inverse", "onesided")}
    return InNumPy("spectra.dft", {"default_axis": node.get("axis", -2), **flags})


@operator("STFT")
def stft(node: NodeInfo) -> InNumPy:
    return InNumPy("spectra.stft", {"onesided": node.flag("onesided")})


def _mel_filters(*inputs: Value) -> Value:
    """A triangle in each column. Its corners are whole bins, evenly spaced on the mel scale."""
    arrays = [*map(known, inputs)]
    if any(array.size != 1 for array in arrays):
        raise ModelError("each of its inputs must be one number")
    filters, length, rate, lowest, highest = (array.item() for array in arrays)
    if filters < 0 or min(length, rate) < 1:
        raise ModelError("num_mel_bins, dft_length and sample_rate must be above 0")
    bins = length // 2 + 1
    if not (0 <= lowest <= highest and (length + 1) * highest // rate < bins):
        raise ModelError(f"the edges {lowest} and {highest} must be in order, within the spectrum")
    limits.require_foldable([bins, filters], dtypes.float64)
    low, high = np.log1p(np.array([lowest, highest]) / 700)
    hertz = 700 * np.expm1(np.linspace(low, high, filters + 2, endpoint=False))
    hertz[0] = lowest  # rounding could move it into the bin below
    corners = (length + 1) * hertz // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    offset = np.arange(bins)[:, None] - peak
    reach = np.maximum(1, np.where(offset < 0, peak - left, right - peak))
    return np.asarray(np.maximum(0, reach - abs(offset)) / reach)


@operator("MelWeightMatrix", static_inputs=(0, 1, 2, 3, 4))
def mel_weight_matrix(node: NodeInfo) -> Converter:
    node.output_dtypes[0] = dtype_of(node.get("output_datatype"))
    return _mel_filters
