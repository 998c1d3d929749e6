"""The definition of an op: what is computed, apart from how."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from importlib import import_module
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.errors import ShapeError
from kernelwise.core.kernels.problem import NOTHING, UNKNOWN, Operand, Problem
from kernelwise.core.system.locks import cached_property

if TYPE_CHECKING:
    from kernelwise.core.kernels.kernel import Kernel
    from kernelwise.core.kernels.registry import Registry

SHORT_AXIS = 8
EDGE_EXTENTS = (
    *range(1, 11),
    *(n + step for n in (16, 32, 64, 128, 256, 1024) for step in (-1, 0, 1)),
    4099,
)
"""Extents around the sizes that tiles tend to have."""

Names: TypeAlias = tuple[str, ...]
Options: TypeAlias = Mapping[str, Any]
WeightScaler: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Takes a weight and a factor for each of its outputs, and gives the new weight."""


class Work(NamedTuple):
    """The least arithmetic and memory traffic that any kernel needs."""

    flops: float
    bytes: float


class Sample(NamedTuple):
    shapes: Mapping[str, Shape]  # by operand
    options: Options = NOTHING
    dtypes: Mapping[str, np.dtype] = NOTHING  # of the operands that can have only one


class NoReference(Exception):
    """The op's reference turned out not to be defined for this problem."""


class ProblemKey(NamedTuple):
    """A problem's pattern and its size. Kernels rank alike for problems close in both."""

    pattern: tuple[Hashable, ...]
    extents: tuple[int, ...]

    @property
    def bucket(self) -> tuple[int, ...]:
        """The extents rounded up to powers of two. Of several axes, the short ones stay exact."""
        exact = SHORT_AXIS if len(self.extents) > 1 else 0
        return tuple([n if n <= exact else 1 << (n - 1).bit_length() for n in self.extents])


class AxisRoles(NamedTuple):
    """What the axes of a call's first input mean. Knowing that, a graph may choose its layout."""

    layout: str | None = None  # names every axis; the op's `layout` option can restate it
    combined: tuple[int, ...] | None = None  # its `axis` option, as a tuple; other axes are batches
    channels_last: bool = False  # a matrix product treats its last axis as channels
    new_channels: bool = False  # the result's channels are not the input's


class Affine(NamedTuple):
    """`(x - mean) * scale + bias`, with one value of each for every position along `axis`."""

    axis: int
    mean: np.ndarray
    scale: np.ndarray
    bias: np.ndarray | None


def declare_functions(*modules: str) -> None:
    """Importing the package declares none, to save time. The ops' signatures come from them."""
    every = ("attention", "elementwise", "internal", "layout", "network", "recurrent", "reductions")
    for module in modules or every:
        import_module(f"kernelwise.functions.{module}")


shared_names: set[str] = set()
"""The names that a user's op shares with a built-in one, which then has only generated kernels."""


@lru_cache(maxsize=256)
def _of_one_kind(kernels: tuple[Kernel, ...], generated: bool) -> tuple[Kernel, ...]:
    return tuple(kernel for kernel in kernels if kernel.is_generated == generated)


class Op(ABC):
    """`operands` names the parameters that take arrays; the others, `out` aside, are options."""

    name: str
    kind: str
    operands: tuple[str, ...]
    builtin = True
    code = "built in"  # a digest of the reference, for ops whose reference can change
    same_bits = False  # every built-in kernel gives the same result
    scalar_results = False  # a result with no axes is a NumPy scalar, as a ufunc's is
    takes_layout = False  # it has a `layout` option
    takes_epilogue = False  # its kernels can apply an expression to the result; see `with_epilogue`
    reads_contiguous = False  # its kernels need a C-contiguous first input, which a graph supplies
    takes_prologue = False  # its kernels can compute its one input; see `with_prologue`
    sums_float_products = False  # so a model may flush its subnormals, and its last bits may vary

    @cached_property
    def signature(self) -> inspect.Signature:
        """It is set by the op's public function, which is declared on first use."""
        declare_functions()
        if "signature" not in vars(self):
            raise AttributeError(f"{self.name} has no function")
        return self.signature

    def kernels(self, registry: Registry) -> tuple[Kernel, ...]:
        """The tuple is the same object until they change."""
        found = registry.kernels_for(self.name)
        return _of_one_kind(found, self.builtin) if self.name in shared_names else found

    def has_user_kernels(self, registry: Registry) -> bool:
        return bool(_of_one_kind(self.kernels(registry), False))

    def problem(
        self, names: Names, inputs: tuple[Operand, ...], options: Options, out: Operand | None
    ) -> Problem:
        """Check a call and work out its result. Raises `NeedsNumPy` to leave it to `numpy`."""
        problem = Problem(self.name, names, inputs, out or UNKNOWN, options)
        self.describe(problem, out)
        return problem

    @abstractmethod
    def describe(self, problem: Problem, out: Operand | None) -> None:
        """Check the call, and set the problem's `detail` and, without `out`, its `output`."""

    @abstractmethod
    def reference(self, problem: Problem, inputs: Sequence[Any]) -> np.ndarray:
        """The right answer, in the output's dtype and a shape that broadcasts to the output's.

        An op with several results gives a tuple of them.
        """

    @abstractmethod
    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        """NumPy's result, for input that no kernel covers."""

    def store_same_shape(self, result: Any, out: Any) -> Any:
        """As `store_in_out`, for the ops whose result may not broadcast to `out`."""
        if out is not None:
            require_out_shape(self.name, np.shape(result), out)
        return store_in_out(result, out)

    @abstractmethod
    def allowed_error(self, problem: Problem, inputs: Sequence[Any], expected: np.ndarray) -> Any:
        """How far a kernel's floats may be from the reference's: a number, or one per element."""

    def promises_zero_signs(self, problem: Problem) -> bool:
        """Whether a kernel is wrong to give 0.0 where the reference gives -0.0."""
        return False

    def samples(self) -> Iterator[Sample]:
        """Calls that cover the op's options and the edges of any tiling, for `check_kernel`."""
        return iter(())

    def has_reference(self, problem: Problem) -> bool:
        return True

    def variation(self, problem: Problem) -> Hashable:
        """What else, beside the profile, could make a kernel that was right go wrong."""
        return tuple(
            (value == self.signature.parameters[name].default, value > 0, value in (0, 1))
            for name, value in problem.options.items()
            if isinstance(value, float)
        )

    def returns_input(self, problem: Problem) -> bool:
        """Whether, without `out`, the result is the first input itself."""
        return False

    def work(self, problem: Problem) -> Work:
        return Work(
            problem.output.size,
            sum(a.nbytes for a in problem.outputs) + sum(a.distinct_bytes for a in problem.inputs),
        )

    def effort(self, problem: Problem) -> float:
        """A size that time grows with, to carry a measurement over to a nearby problem."""
        return sum(self.work(problem))

    def same_elements(self, problem: Problem, index: int) -> bool:
        """Whether an input that starts where `out` does may be overwritten as it is read."""
        return False

    def profile(self, problem: Problem) -> ProblemKey:
        operands = (*problem.inputs, problem.output)
        walks = [(a.kind, stride_pattern(moving_strides(a), a.dtype.itemsize)) for a in operands]
        options = [
            (name, value) for name, value in problem.options.items() if not isinstance(value, float)
        ]
        return ProblemKey(
            (problem.names, *walks, *options), tuple([n for a in problem.inputs for n in a.shape])
        )

    # The passes over a graph call these. The defaults leave a call as it is written.

    def axis_roles(self, problem: Problem) -> AxisRoles | None:
        return AxisRoles(problem.layout) if self.takes_layout else None

    def batch_axes(self, problem: Problem) -> tuple[int, Mapping[int, int]]:
        """The result's axes along which each position is computed apart from the others.

        It gives one input's number, and that input's axis for each. No other input varies there.
        """
        roles, rank = self.axis_roles(problem), problem.inputs[0].ndim
        if roles and roles.combined is not None:
            apart = [axis for axis in range(rank) if axis not in roles.combined]
            return 0, dict(
                zip(apart, apart, strict=True) if problem.output.ndim == rank else enumerate(apart)
            )
        if roles and roles.channels_last and problem.inputs[1].ndim <= 2:
            return 0, {axis: axis for axis in range(rank - 1)}
        return 0, {}

    def with_epilogue(
        self, problem: Problem, expr: Expr, extra: Sequence[Operand], output: Operand
    ) -> Problem:
        """The call followed by `expr`, whose input 0 is the result and whose others are `extra`."""
        raise NotImplementedError

    def epilogue_lanes(self, problem: Problem) -> float:
        """How many results an epilogue can work on at once, if that is fewer than a vector."""
        return inf

    def with_prologue(self, problem: Problem, expr: Expr, inputs: tuple[Operand, ...]) -> Problem:
        """The call on `expr` of the inputs, which broadcast to the shape of its own input."""
        raise NotImplementedError

    def with_constants(
        self, problem: Problem, constant: Callable[[int], np.ndarray | None]
    ) -> Problem:
        """The call with what kernels may prepare once. `constant(n)` is input n, if it is fixed."""
        return problem

    def with_padding(self, problem: Problem, axis: int, before: int, after: int) -> Options | None:
        """The options with which the call itself pads an axis of its input with more zeros."""
        return None

    def as_affine(self, problem: Problem, constants: Mapping[str, np.ndarray]) -> Affine | None:
        """What the call does to its first input, if its others are these constants."""
        return None

    def scale_weight(self, problem: Problem, axis: int) -> WeightScaler | None:
        """For an op of x, weight and bias: how its weight can scale the result along `axis`."""
        return None


def moving_strides(operand: Operand) -> Strides:
    """The strides, with 0 for each axis that has fewer than two elements."""
    return tuple([s if n > 1 else 0 for n, s in zip(operand.shape, operand.strides, strict=True)])


def stride_pattern(strides: Strides, itemsize: int) -> tuple[int, ...]:
    """Strides with their sizes left out: 0 repeats, 1 is contiguous, the rest count up from 2."""
    if len(strides) == 1:
        (stride,) = strides
        return (stride and (1 if abs(stride) == itemsize else 2) * (1 if stride > 0 else -1),)
    ranks = {
        size: rank for rank, size in enumerate(sorted({*map(abs, strides)} - {0, itemsize}), 2)
    }
    ranks[itemsize], ranks[0] = 1, 0
    return tuple([ranks[stride] if stride >= 0 else -ranks[-stride] for stride in strides])


def coarsest(*given: np.dtype) -> tuple[float, float]:
    """The epsilon and the smallest normal number, each the largest among the inexact dtypes."""
    formats = [dtypes.finfo(dtypes.native(d)) for d in given if dtypes.is_inexact(d)]
    return max(float(f.eps) for f in formats), max(float(f.smallest_normal) for f in formats)


def require_out_shape(op: str, shape: Shape, out: Operand) -> None:
    if out.shape != shape:
        raise ShapeError(f"{op}: the result has shape {shape} but out has shape {out.shape}")


def store_in_out(result: Any, out: Any) -> Any:
    """Copy NumPy's result into `out` and return that, or return the result if there is none."""
    if out is None:
        return result
    if isinstance(out, np.ma.MaskedArray):
        out[...] = result
    else:
        np.copyto(out, result, casting="same_kind")
    return out
