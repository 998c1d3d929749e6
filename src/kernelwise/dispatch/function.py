"""An op's public function. Calls that hit the native cache never come here."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np

from kernelwise import _kwnative
from kernelwise.core import settings, shapes
from kernelwise.core.errors import ArgumentTypeError, NoKernelError
from kernelwise.core.problem import NOTHING, Operand, Problem
from kernelwise.dispatch import arrays
from kernelwise.ops.definition import Op
from kernelwise.ops.terms import Uncovered
from kernelwise.tuning.choice import choose
from kernelwise.tuning.runners import plan_for, through_temporary

P = ParamSpec("P")
R = TypeVar("R")

SAME_START = 1  # of `_kwnative.overlap`


class Binding(NamedTuple):
    """Where one way of calling puts each parameter among the call's values."""

    positions: Mapping[str, int]
    operands: tuple[tuple[str, int], ...]
    options: tuple[tuple[str, int | None, Any], ...]  # with the default
    out: int | None


class Call(NamedTuple):
    """A call, checked and described."""

    problem: Problem
    picks: tuple[int, ...]  # where its inputs, and then its out, are among its values
    has_out: bool
    overlapping: bool = False  # if so, the problem's output is a temporary


def split_call(
    values: tuple[Any, ...], names: tuple[str, ...]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = len(values) - len(names)
    return values[:positional], dict(zip(names, values[positional:], strict=True))


def require_no_forced_kernel(op: str) -> None:
    if (wanted := settings.current().kernel) not in (None, "reference"):
        raise NoKernelError(
            f"{op}: the kernel option asks for {wanted}, but only NumPy takes this input"
        )


class OpFunction(_kwnative.Dispatcher, Generic[P, R]):
    """Called like the function whose signature and docstring it was made from."""

    def __init__(self, op: Op, declaration: Callable[P, R]) -> None:
        self._op = op
        self._signature = inspect.signature(declaration)
        self._bindings: dict[tuple[int, tuple[str, ...]], Binding] = {}
        positional = [
            p.name for p in self._signature.parameters.values() if p.kind < p.KEYWORD_ONLY
        ]
        out_position = positional.index("out") if "out" in positional else -1
        super().__init__(len(op.operands), op.operands, out_position, False)
        update_wrapper(self, declaration)

    if TYPE_CHECKING:
        __name__: str
        __qualname__: str

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def __repr__(self) -> str:
        return f"<kernelwise op {self._op.name}>"

    def __reduce__(self) -> str:
        return self.__qualname__

    def _binding(self, count: int, names: tuple[str, ...]) -> Binding:
        binding = self._bindings.get((count, names))
        if binding is None:
            args, kwargs = split_call(tuple(range(count)), names)
            try:
                positions = self._signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise ArgumentTypeError(f"{self._op.name}: {error}") from None
            operands = tuple(
                (name, positions[name]) for name in self._op.operands if name in positions
            )
            options = tuple(
                (name, positions.get(name), parameter.default)
                for name, parameter in self._signature.parameters.items()
                if name not in (*self._op.operands, "out")
            )
            binding = self._bindings[count, names] = Binding(
                positions, operands, options, positions.get("out")
            )
        return binding

    def _arguments(self, values: tuple[Any, ...], names: tuple[str, ...]) -> dict[str, Any]:
        """Every parameter's value."""
        positions = self._binding(len(values), names).positions
        return {
            name: values[positions[name]] if name in positions else parameter.default
            for name, parameter in self._signature.parameters.items()
        }

    def _require_operand(self, name: str) -> None:
        if self._signature.parameters[name].default is not None:
            raise ArgumentTypeError(
                f"{self._op.name}: {name} must be an array or a number, not None"
            )

    def _split(
        self, arguments: Mapping[str, Any]
    ) -> tuple[tuple[str, ...], list[Any], Mapping[str, Any]]:
        """The names and values of the operands that were given, and the options."""
        operands = self._op.operands
        for name in operands:
            if arguments[name] is None:
                self._require_operand(name)
        names = tuple(name for name in operands if arguments[name] is not None)
        options = {
            name: value for name, value in arguments.items() if name not in (*operands, "out")
        }
        return names, [arguments[name] for name in names], options

    def _describe(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Call:
        op, binding = self._op, self._binding(len(values), names)
        given, picks, inputs = [], [], []
        for name, position in binding.operands:
            if values[position] is None:
                self._require_operand(name)
                continue
            given.append(name)
            picks.append(position)
            inputs.append(Operand.of(values[position]))
        options = NOTHING
        if binding.options:
            options = {
                name: default if at is None else values[at] for name, at, default in binding.options
            }
        if binding.out is None or (out := values[binding.out]) is None:
            return Call(op.problem(tuple(given), tuple(inputs), options, None), tuple(picks), False)

        problem = op.problem(
            tuple(given), tuple(inputs), options, arrays.describe_out(op.name, out)
        )
        overlapping = mark_in_place(op, problem, [overlap(values[at], out) for at in picks])
        if overlapping:
            problem = op.problem(
                tuple(given), tuple(inputs), options, temporary_like(problem.output)
            )
        return Call(problem, (*picks, binding.out), True, overlapping)

    def _resolve(self, values: tuple[Any, ...], names: tuple[str, ...]) -> _kwnative.Entry:
        op = self._op
        try:
            problem, picks, has_out, overlapping = self._describe(values, names)
        except Uncovered:
            everything = tuple(range(len(values)))
            return _kwnative.Entry(
                lambda *values: self._in_numpy(values, names), everything, (), (), None, 0
            )
        target: Callable[..., Any]
        if not has_out and op.returns_input(problem):
            target = np.asarray
        else:
            plan = plan_for(op, problem, choose(op, problem, settings.current()))
            target = plan.program(problem, not has_out, op.scalar_results)
        return _kwnative.Entry(
            through_temporary(target, problem.output) if overlapping else target,
            picks,
            (),
            (),
            None,
            0,
        )

    def _in_numpy(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        require_no_forced_kernel(self._op.name)
        with np.errstate(all="ignore"):
            return self._op.numpy(self._arguments(values, names))

    def _converted(self, values: tuple[Any, ...], names: tuple[str, ...]) -> tuple[Any, ...] | None:
        """The values with every operand made plain, or None if only NumPy can take them."""
        binding, converted = self._binding(len(values), names), list(values)
        positions = [position for _, position in binding.operands]
        if binding.out is not None:
            converted[binding.out] = arrays.unwrapped_out(self._op.name, values[binding.out])
            positions.append(binding.out)
        if any(arrays.belongs_to_numpy(converted[position]) for position in positions):
            return None
        for position in positions:
            converted[position] = arrays.plain(self._op.name, converted[position])
        return tuple(converted)

    def _call_foreign(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        arguments = self._arguments(values, names)
        out = arguments["out"] = arrays.unwrapped_out(self._op.name, arguments["out"])
        for value in arguments.values():
            if isinstance(value, arrays.Traced):
                return value._record(self, arguments)
        converted = self._converted(values, names)
        if converted is None:
            return self._in_numpy(tuple(arguments.values()), tuple(arguments))
        args, kwargs = split_call(converted, names)
        result = self(*args, **kwargs)
        return result if out is None else out


def overlap(value: Any, out: np.ndarray) -> int:
    return _kwnative.overlap(value, out) if isinstance(value, np.ndarray) else 0


def mark_in_place(op: Op, problem: Problem, overlaps: list[int]) -> bool:
    """Note the inputs that are the output. True if one overlaps it in any other way."""
    shared = tuple([index for index, how in enumerate(overlaps) if how])
    if all(overlaps[index] == SAME_START and op.same_elements(problem, index) for index in shared):
        problem.in_place = shared
        return False
    return True


def temporary_like(out: Operand) -> Operand:
    order = shapes.order_by_stride(out.shape, out.strides, out.dtype.itemsize)
    return Operand(out.dtype, out.shape, shapes.dense_strides(out.shape, out.dtype.itemsize, order))
