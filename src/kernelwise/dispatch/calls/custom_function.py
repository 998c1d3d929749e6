"""`op`: a user's own op, dispatched as the built-in ones are."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, overload

import numpy as np

from kernelwise.core import settings
from kernelwise.core.arrays import devices
from kernelwise.core.arrays.dtypes import dtype_name
from kernelwise.core.errors import ArgumentError, ArgumentTypeError, DTypeError
from kernelwise.core.kernels.kernel import Kernel
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.calls.call_tasks import with_hints
from kernelwise.dispatch.calls.op_function import Call, OpFunction
from kernelwise.dispatch.calls.pickling import PicklableFunction
from kernelwise.dispatch.interchange import arrays
from kernelwise.ops.catalogue import OPS, RESERVED_NAMES
from kernelwise.ops.custom import FLOATS, CustomOp
from kernelwise.ops.definition import require_out_shape, shared_names
from kernelwise.tuning.select.candidate_table import CandidateTable
from kernelwise.tuning.select.tuner import Tuner
from kernelwise.tuning.task import Task

P = ParamSpec("P")
R = TypeVar("R")


class CustomFunction(PicklableFunction, OpFunction[P, R]):
    """The function of a user's op. A call's arrays are its inputs, and the rest are options."""

    op: CustomOp

    def __init__(self, name: str, body: Callable[P, R]) -> None:
        if name in OPS:
            shared_names.add(name)
        super().__init__(CustomOp(name, body), body)

    if TYPE_CHECKING:

        @overload
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
        @overload  # a keyword cannot be added to P
        def __call__(self, *args: Any, out: Any, **kwargs: Any) -> R: ...
        def __call__(self, *args: Any, **kwargs: Any) -> R: ...

    def _parts(self) -> tuple[Any, ...]:
        """Includes only its Python kernels, as a C address is useless in another process."""
        registry = settings.current().registry
        kernels = [
            ({f.name: getattr(each, f.name) for f in fields(each)}, registry.priority_of(each.key))
            for each in self.op.kernels(registry)
            if each.address is None
        ]
        return self.op.name, self.op.body, kernels

    def _assemble(self, *parts: Any) -> None:
        (name, body, kernels), registry = parts, settings.current().registry
        CustomFunction.__init__(self, name, body)
        for described, priority in kernels:
            kernel = Kernel(**described)
            known = registry.lookup(kernel.key)
            if known is not None and known.function is not kernel.function:
                registry.unregister(kernel.key)
            registry.register(kernel, priority)

    def _is_operand(self, value: Any) -> bool:
        return arrays.is_array_like(value) and not isinstance(value, list | float | np.generic)

    def split_arguments(
        self, arguments: Mapping[str, Any]
    ) -> tuple[tuple[str, ...], list[Any], Mapping[str, Any]]:
        given = {name: value for name, value in arguments.items() if name != "out"}
        names = tuple(name for name, value in given.items() if self._is_operand(value))
        options = {name: _copied(value) for name, value in given.items() if name not in names}
        traced = [name for name in names if isinstance(given[name], arrays.Traced)]
        if floats := [name for name in traced if given[name].is_python_float()]:
            options[FLOATS] = tuple(floats)
        return names, [given[name] for name in names], options

    def _describe(
        self, values: tuple[Any, ...], names: tuple[str, ...], symbolic: Sequence[Any] = ()
    ) -> Call:
        op, binding = self.op, self._binding(len(values), names)
        arguments = self.bind_arguments(values, names)
        given, _, options = self.split_arguments(arguments)
        # A default array is not among the call's values, so it is passed as an option.
        defaults = {name: arguments[name] for name in given if name not in binding.positions}
        options = {**options, **defaults}
        given = tuple(name for name in given if name not in defaults)
        inputs = [arguments[name] for name in given]
        picks = tuple(binding.positions[name] for name in given)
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


def _copied(option: Any) -> Any:
    """Copy a mutable option, because the plan outlives the call and the caller may change it."""
    if type(option) in (list, tuple):
        return type(option)(map(_copied, option))
    return copy.copy(option) if isinstance(option, dict | set | bytearray) else option


def learn_output(task: Task, values: Any) -> None:
    """Set the problem's output shape and dtype, which only running a user's op reveals."""
    current = settings.current()
    Tuner(CandidateTable(with_hints(task, current), current), values).learn_output()


class _OpDecorator(Protocol):
    def __call__(self, body: Callable[P, R], /) -> CustomFunction[P, R]: ...


@overload
def op(body: Callable[P, R], /, *, name: str | None = None) -> CustomFunction[P, R]: ...
@overload
def op(*, name: str | None = None) -> _OpDecorator: ...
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
        # A spawned worker runs the script under another name, and must find the same records.
        module = "__main__" if body.__module__ == "__mp_main__" else body.__module__
        name = f"{module}.{getattr(body, '__name__', type(body).__name__)}"
    if not isinstance(name, str) or not name:
        raise ArgumentTypeError(f"an op's name must be a string that is not empty, not {name!r}")
    if name in RESERVED_NAMES:
        raise ArgumentError(f"{name} is a built-in op; to add a kernel to it, use kw.{name}.kernel")
    return CustomFunction(name, body)
