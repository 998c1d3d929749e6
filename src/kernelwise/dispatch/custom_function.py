"""`op`: a user's own op, dispatched as the built-in ones are."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, overload

import numpy as np

from kernelwise.core import devices, settings
from kernelwise.core.dtypes import dtype_name
from kernelwise.core.errors import ArgumentError, ArgumentTypeError, DTypeError
from kernelwise.core.problem import Operand
from kernelwise.dispatch import arrays, calls
from kernelwise.dispatch.function import Call, OpFunction
from kernelwise.ops.catalogue import OPS
from kernelwise.ops.custom import FLOATS, CustomOp
from kernelwise.ops.definition import require_out_shape
from kernelwise.tuning.contest import Contest
from kernelwise.tuning.referee import Referee
from kernelwise.tuning.task import Task


class CustomFunction(OpFunction[..., Any]):
    """Its inputs are the arguments that are arrays in a call. All others are options."""

    def _is_operand(self, value: Any) -> bool:
        return arrays.is_array_like(value) and not isinstance(value, list | float | np.generic)

    def _split(
        self, arguments: Mapping[str, Any]
    ) -> tuple[tuple[str, ...], list[Any], Mapping[str, Any]]:
        given = {name: value for name, value in arguments.items() if name != "out"}
        names = tuple(name for name, value in given.items() if self._is_operand(value))
        options = {name: _kept(value) for name, value in given.items() if name not in names}
        if floats := [n for n in names if isinstance(given[n], arrays.Traced) and given[n]._weak]:
            options[FLOATS] = tuple(floats)
        return names, [given[name] for name in names], options

    def _describe(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Call:
        op, binding = self._op, self._binding(len(values), names)
        arguments = self._arguments(values, names)
        given, inputs, options = self._split(arguments)
        # An array that is a parameter's default is not among the call's values.
        options = {
            **options,
            **{name: arguments[name] for name in given if name not in binding.positions},
        }
        given = tuple(name for name in given if name in binding.positions)
        inputs, picks = (
            [arguments[name] for name in given],
            tuple(binding.positions[name] for name in given),
        )
        task = Task(op, op.problem(given, tuple(map(Operand.of, inputs)), options, None), True)
        task.problem.site = devices.device_of(values)
        if binding.out is None or (out := values[binding.out]) is None:
            return Call(task, picks)

        described = arrays.describe_out(op.name, out)
        learn_output(task, inputs)
        result = task.problem.output
        require_out_shape(op.name, result.shape, described)
        if not np.can_cast(result.dtype, out.dtype, "same_kind"):
            raise DTypeError(
                f"{op.name}: the result is {dtype_name(result.dtype)} "
                f"but out is {dtype_name(out.dtype)}"
            )
        aligned = described.alignment >= out.dtype.alignment
        direct = out.dtype == result.dtype and described.contiguous and aligned
        indirect = not direct or any(devices.overlap(value, out) for value in inputs)
        return Call(task._replace(allocates=False), (*picks, binding.out), indirect)


def _kept(option: Any) -> Any:
    """A plan outlives the call, and the caller may change a list afterwards."""
    if type(option) in (list, tuple):
        return type(option)(map(_kept, option))
    return copy.copy(option) if isinstance(option, dict | set | bytearray) else option


def learn_output(task: Task, values: Any) -> None:
    current = settings.current()
    Referee(Contest(calls.with_hints(task, current), current), values).learn_output()


@overload
def op(body: Callable[..., Any], /, *, name: str | None = None) -> CustomFunction: ...
@overload
def op(*, name: str | None = None) -> Callable[[Callable[..., Any]], CustomFunction]: ...
def op(body: Callable[..., Any] | None = None, /, *, name: str | None = None) -> Any:
    """Make a function an op that kernels can be registered for. Its body is the reference.

    The body returns one array, whose shape and dtype follow from those of the arguments and from
    the arguments that are not arrays. The op's name is by default `module.function`.
    """
    if body is None:
        return lambda body: op(body, name=name)
    if not callable(body):
        raise ArgumentTypeError(f"op takes a function, not {body!r}; give a name as op(name=...)")
    if name is None:
        name = f"{body.__module__}.{getattr(body, '__name__', type(body).__name__)}"
    if not isinstance(name, str) or not name:
        raise ArgumentTypeError(f"an op's name must be a string that is not empty, not {name!r}")
    if name in OPS:
        raise ArgumentError(f"{name} is a built-in op; to add a kernel to it, use kw.{name}.kernel")
    return CustomFunction(CustomOp(name, body), body)
