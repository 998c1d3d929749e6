"""softmax, log_softmax, layer_norm, rms_norm and batch_norm, as PyTorch defines them."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.shapes import Strides
from kernelwise.core.errors import ArgumentError, ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops import windows
from kernelwise.ops.accumulation import AccumulatingOp, float_dtype, widened
from kernelwise.ops.definition import EDGE_EXTENTS, Affine, AxisRoles, Sample, Work, moving_strides
from kernelwise.ops.epilogue import Epilogue
from kernelwise.ops.reductions import MAX_PARTIAL_SUM_TERMS, along_axis_option
from kernelwise.ops.windows import LayoutAxes

Computed = tuple[np.ndarray, Any]  # a result in float64, and its `magnitude`


class Normalisation(NamedTuple):
    """The other inputs vary along `axes`, and `strides` reads each input over the shape of x."""

    dtype: np.dtype
    axes: tuple[int, ...]
    strides: tuple[Strides, ...]
    eps: float
    epilogue: Epilogue
    roles: LayoutAxes | None = None  # of a batch norm


class Normalise(AccumulatingOp):
    kind = "normalization"
    flops_per_element = 8

    def roles(self, problem: Problem[Normalisation]) -> LayoutAxes | None:
        return None

    def axis_roles(self, problem: Problem[Normalisation]) -> AxisRoles:
        return AxisRoles(problem.layout) if self.takes_layout else along_axis_option(problem)

    @abstractmethod
    def compute(self, detail: Normalisation, x: np.ndarray, **others: np.ndarray) -> Computed:
        """`others` are the inputs after x, by name, shaped to broadcast against it."""

    def set_output_and_detail(self, problem: Problem[Normalisation], out: Operand | None) -> None:
        (x, *others), roles, op = problem.inputs, self.roles(problem), self.name
        if roles is None:
            axes = shapes.normalise_axes(op, "axis", problem.options["axis"], x.ndim)
            expected = tuple(x.shape[axis] for axis in axes)
        else:
            axes, expected = (roles.channel,), (roles.channels(x.shape, others[0].size),)
            problem.layout = roles.layout
        strides = [x.strides]
        for name, other in zip(problem.names[1:], others, strict=True):
            if other.shape != expected:
                raise ShapeError(
                    f"{op}: {name} has shape {other.shape} but x (shape {x.shape}) needs {expected}"
                )
            along = dict(zip(axes, other.strides, strict=True))
            spread = tuple(along.get(axis, 0) for axis in range(x.ndim))
            strides.append(roles.per_channel(other.strides[0]) if roles else spread)
        eps = problem.options.get("eps", 0)
        if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
            raise ArgumentError(f"{op}: eps must be a finite number of at least 0, not {eps!r}")
        self.set_output_shape(problem, x.shape, out)
        dtype, own = float_dtype(op, problem.inputs), dtypes.native(x.dtype)
        if dtype == dtypes.float32 and dtypes.is_narrow_float(own):
            dtype = own  # as in PyTorch, float32 parameters do not widen x
        order = None if problem.layout else shapes.ufunc_result_order([moving_strides(x)])
        dense = shapes.dense_strides(x.shape, dtype.itemsize, order)
        problem.output = out or Operand(dtype, x.shape, dense)
        epilogue = Epilogue.rounding(dtypes.working_dtype(dtype), dtype).into(op, out)
        problem.detail = Normalisation(dtype, axes, tuple(strides), float(eps), epilogue, roles)

    def _computed(self, problem: Problem[Normalisation], inputs: Sequence[Any]) -> Computed:
        detail = problem.detail
        x, *others = (widened(value, dtypes.working_dtype(detail.dtype)) for value in inputs)
        if not x.size:
            return x, 0
        repeated = [axis for axis in range(x.ndim) if axis not in detail.axes]
        spread = {
            name: np.expand_dims(other.transpose(np.argsort(detail.axes)), repeated)
            for name, other in zip(problem.names[1:], others, strict=True)
        }
        with np.errstate(all="ignore"):
            return self.compute(detail, x, **spread)

    def before_epilogue(self, problem: Problem[Normalisation], inputs: Sequence[Any]) -> np.ndarray:
        return self._computed(problem, inputs)[0]

    def magnitude(self, problem: Problem[Normalisation], inputs: Sequence[Any]) -> Any:
        return self._computed(problem, inputs)[1]

    def work(self, problem: Problem[Normalisation]) -> Work:
        return super().work(problem)._replace(flops=self.flops_per_element * problem.output.size)

    def samples(self) -> Iterator[Sample]:
        cases: list[tuple[tuple[int, ...], Any]] = [((3, n), -1) for n in EDGE_EXTENTS[::3]]
        cases += [((5, 19, 70), 1), ((130, 3, 9), 0), ((4, 9, 11), (1, 2)), ((70, 300), -1)]
        for number, (shape, axis) in enumerate(cases):
            along = tuple(np.take(shape, np.atleast_1d(axis)).tolist())
            names = self.operands[1:] if number % 2 else ()
            yield Sample({"x": shape} | dict.fromkeys(names, along), {"axis": axis})


def _sum_error(x: np.ndarray, detail: Normalisation) -> float:
    """The error of a sum along the axes, in eps, as for `sum`."""
    depth = math.prod(x.shape[axis] for axis in detail.axes)
    return (
        min(depth, MAX_PARTIAL_SUM_TERMS) + 8 + (depth / 4 if detail.dtype == dtypes.float64 else 0)
    )


class Softmax(Normalise):
    name = "softmax"
    kind = "activation"
    operands = ("x",)
    flops_per_element = 20

    def compute(self, detail: Normalisation, x: np.ndarray, **others: np.ndarray) -> Computed:
        shifted = x - x.max(detail.axes, keepdims=True)
        result = np.exp(shifted) / np.exp(shifted).sum(detail.axes, keepdims=True)
        return result, result * (_sum_error(x, detail) + np.nan_to_num(-shifted))


class LogSoftmax(Softmax):
    name = "log_softmax"

    def compute(self, detail: Normalisation, x: np.ndarray, **others: np.ndarray) -> Computed:
        shifted = x - x.max(detail.axes, keepdims=True)
        # One largest term, which is 1, is left out, so that a logarithm near 0 keeps its digits.
        ties = (shifted == 0).sum(detail.axes, keepdims=True) - 1
        terms = np.where(shifted == 0, 0, np.exp(shifted))
        rest = terms.sum(detail.axes, keepdims=True) + ties
        result = shifted - np.log1p(rest)
        rounded_shifts = (terms * np.nan_to_num(-shifted)).sum(detail.axes, keepdims=True)
        return result, -result * _sum_error(x, detail) + rounded_shifts / (1 + rest)


def _with_safe_squares(x: np.ndarray, detail: Normalisation) -> tuple[np.ndarray, np.ndarray]:
    """x and eps, scaled by powers of two so that float64 squares neither overflow nor vanish."""
    exponent = np.frexp(np.abs(x).max(detail.axes, keepdims=True))[1]
    exponent = exponent - exponent.clip(-400 if detail.eps == 0 else None, 400)
    return np.ldexp(x, -exponent), np.ldexp(detail.eps, -2 * exponent)


class RmsNorm(Normalise):
    name = "rms_norm"
    operands = ("x", "weight")
    flops_per_element = 4

    def compute(self, detail: Normalisation, x: np.ndarray, **others: np.ndarray) -> Computed:
        x, eps = _with_safe_squares(x, detail)
        normal = x / np.sqrt((x * x).mean(detail.axes, keepdims=True) + eps)
        result = normal * others.get("weight", 1)
        return result, _sum_error(x, detail) * np.abs(result)


class LayerNorm(Normalise):
    name = "layer_norm"
    operands = ("x", "weight", "bias")

    def compute(self, detail: Normalisation, x: np.ndarray, **others: np.ndarray) -> Computed:
        x, eps = _with_safe_squares(x, detail)
        centred = x - x.mean(detail.axes, keepdims=True)
        centred -= centred.mean(detail.axes, keepdims=True)
        normal = centred / np.sqrt((centred * centred).mean(detail.axes, keepdims=True) + eps)
        weight, bias = others.get("weight", 1), others.get("bias", 0)
        return normal * weight + bias, _sum_error(x, detail) * (np.abs(normal) + 1) * np.abs(weight)


class BatchNorm(Normalise):
    name = "batch_norm"
    operands = ("x", "mean", "var", "weight", "bias")
    takes_layout = True
    flops_per_element = 3

    def as_affine(
        self, problem: Problem[Normalisation], constants: Mapping[str, np.ndarray]
    ) -> Affine | None:
        roles = self.roles(problem)
        with np.errstate(all="ignore"):
            deviation = np.sqrt(constants["var"].astype(np.float64) + problem.options["eps"])
            scale = constants.get("weight", 1) / deviation
        affine = Affine(roles.channel, constants["mean"], scale, constants.get("bias"))
        return None if roles.block else affine

    def roles(self, problem: Problem[Normalisation]) -> LayoutAxes:
        shape = problem.inputs[0].shape
        return windows.layout_axes(self.name, problem.options["layout"], shape, None, least=0)

    def _computed(self, problem: Problem[Normalisation], inputs: Sequence[Any]) -> Computed:
        roles = problem.detail.roles
        if not roles or not roles.block or not problem.output.size:
            return super()._computed(problem, inputs)
        detail = problem.detail._replace(axes=(1,))
        plain: Problem = Problem(self.name, problem.names, (), problem.output, detail=detail)
        x = roles.to_standard(np.asarray(inputs[0]), len(inputs[1]))
        result, magnitude = super()._computed(plain, [x, *inputs[1:]])
        return roles.from_standard(result), roles.from_standard(magnitude)

    def compute(self, detail: Normalisation, x: np.ndarray, **others: np.ndarray) -> Computed:
        scale = others.get("weight", 1) / np.sqrt(others["var"] + detail.eps)
        scaled = (x - others["mean"]) * scale
        return scaled + others.get("bias", 0), 4 * np.abs(scaled)

    def samples(self) -> Iterator[Sample]:
        for shape, layout in [
            ((5, 3), None),
            ((2, 17, 7, 7), None),
            ((2, 9, 11, 35), "NHWC"),
            ((40, 50, 3), "HWC"),
        ]:
            names = self.operands[1 : 3 if layout is None else None]
            along = (shape[1 if layout is None else -1],)
            yield Sample({"x": shape} | dict.fromkeys(names, along), {"layout": layout})
        for channels in (16, 11):
            given = {"x": (2, 2, 5, 7, 8)} | dict.fromkeys(self.operands[1:], (channels,))
            yield Sample(given, {"layout": "NCHW8c"})


NORMALISATIONS = (BatchNorm(), LayerNorm(), RmsNorm(), Softmax(), LogSoftmax())
