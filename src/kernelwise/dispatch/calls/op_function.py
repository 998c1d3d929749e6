"""An op's public function. Calls that hit the native cache never come here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, Protocol, TypeVar

import numpy as np

from kernelwise import _kwnative
from kernelwise.core import settings
from kernelwise.core.arrays import devices
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.arrays.sizes import NeedsExactSizes
from kernelwise.core.errors import ArgumentError, ArgumentTypeError, KernelError
from kernelwise.core.kernels.problem import NOTHING, Operand, Problem
from kernelwise.core.kernels.registry import Priority, Registry
from kernelwise.dispatch.calls.base import Function, require_no_forced_kernel, split_call
from kernelwise.dispatch.calls.call_tasks import mark_in_place, temporary_like, with_hints
from kernelwise.dispatch.calls.stored_calls import Identity, is_literal
from kernelwise.dispatch.interchange import arrays, foreign_arrays
from kernelwise.ops.definition import Op, declare_functions
from kernelwise.ops.terms import NeedsNumPy
from kernelwise.runtime import counters

if TYPE_CHECKING:
    from kernelwise.core.kernels.requirements import Requires
    from kernelwise.dispatch.calls.call_steps import CallStep
    from kernelwise.dispatch.calls.general_program import GeneralProgram
    from kernelwise.dispatch.interchange.arrays import Redirected
    from kernelwise.tuning.measure.runners import Runner
    from kernelwise.tuning.task import Task

P = ParamSpec("P")
R = TypeVar("R")

if TYPE_CHECKING:
    import typing_extensions

    F = TypeVar("F")

    class _Decorator(Protocol):
        def __call__(self, function: F, /) -> F: ...

    Decorated = typing_extensions.TypeVar("Decorated", default=_Decorator)

_functions: dict[str, OpFunction[..., Any]] = {}


def function_named(op: str) -> OpFunction[..., Any]:
    """As `functions()[op]`, but an elementwise op's does not import all the others."""
    if op not in _functions:
        declare_functions("elementwise")
    return _functions.get(op) or functions()[op]


def functions() -> Mapping[str, OpFunction[..., Any]]:
    """Every op's function by the op's name. A user's op replaces any other of its name."""
    declare_functions()
    return _functions


class Binding(NamedTuple):
    """Where each parameter is among a call's values, for one argument count and set of keywords."""

    positions: Mapping[str, int]
    operands: tuple[tuple[str, int], ...]
    options: tuple[tuple[str, int | None, Any], ...]  # name, position and default
    out: int | None
    arrays: tuple[int, ...]  # where the operands and out are


class Call(NamedTuple):
    """A call whose arguments have been checked and described as a task."""

    task: Task
    picks: tuple[int, ...]  # where its inputs, and then its out, are among its values
    indirect: bool = False  # the task's output is a temporary, to be copied to out


def _immutable(option: Any) -> Any:
    """Turn lists into tuples, because the plan outlives the call and the caller may change them."""
    if isinstance(option, np.ndarray):
        option = option.tolist()
    return tuple(map(_immutable, option)) if isinstance(option, list | tuple) else option


def _unchanged_input(value: Any) -> Any:
    return value.owner if isinstance(value, devices.DeviceArray) else np.asarray(value)


class OpFunction(Function, Generic[P, R]):
    """An op's function. It takes its signature and docstring from `declaration`."""

    def __init__(self, op: Op, declaration: Callable[P, R]) -> None:
        self.op, self._history_label = op, op.name * op.builtin
        self._bindings: dict[tuple[int, tuple[str, ...]], Binding] = {}
        positional = [p.name for p in op.signature.parameters.values() if p.kind < p.KEYWORD_ONLY]
        out_position = positional.index("out") if "out" in positional else -1
        if op.builtin:
            super().__init__(len(op.operands), op.operands, out_position, _kwnative.VARY_NUMBERS)
        else:
            super().__init__(-1, (), out_position, _kwnative.VARY_NOTHING)
        update_wrapper(self, declaration, updated=())
        self.__signature__ = op.signature
        if not op.builtin or op.name not in _functions:
            _functions[op.name] = self

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def __repr__(self) -> str:
        return f"<kernelwise op {self.op.name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.__qualname__

    def kernel(
        self,
        function: Decorated | None = None,
        /,
        *,
        name: str | None = None,
        dtypes: Iterable[Any] | None = None,
        device: str = "cpu",
        layout: str | Layout | None = None,
        params: Mapping[str, Sequence[Any]] | None = None,
        requires: Requires | None = None,
        supports: Callable[[Problem], object] | None = None,
        cost: Callable[[Problem], float] | None = None,
        check: Callable[..., object] | None = None,
        priority: Priority = Priority.NORMAL,
        registry: Registry | None = None,
    ) -> Decorated:
        """A decorator that registers a Python or C function as a kernel of this op.

        Each combination of `params` is a candidate. The function serves no call until it has
        matched the op's reference, and is returned unchanged. It replaces an earlier definition
        of itself; any other clash at equal priority is an error.
        """
        from kernelwise.dispatch.calls import registration

        def register(function: F) -> F:
            keys = registration.keys_for(self.op, function, name, dtypes, device, layout, params)
            traits = {"requires": requires, "supports": supports, "cost": cost, "check": check}
            chosen = settings.current().registry if registry is None else registry
            registration.register(self.op, function, keys, traits, priority, chosen)
            return function

        return register if function is None else register(function)  # type: ignore[return-value]

    def _binding(self, count: int, names: tuple[str, ...]) -> Binding:
        binding = self._bindings.get((count, names))
        if binding is None:
            op, (args, kwargs) = self.op, split_call(tuple(range(count)), names)
            try:
                positions = op.signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise ArgumentTypeError(f"{op.name}: {error}") from None
            operands = tuple((name, positions[name]) for name in op.operands if name in positions)
            options = tuple(
                (name, positions.get(name), parameter.default)
                for name, parameter in op.signature.parameters.items()
                if name not in (*op.operands, "out")
            )
            places = tuple(positions[name] for name in (*op.operands, "out") if name in positions)
            binding = self._bindings[count, names] = Binding(
                positions, operands, options, positions.get("out"), places
            )
        return binding

    def bind_arguments(self, values: tuple[Any, ...], names: tuple[str, ...]) -> dict[str, Any]:
        """Every parameter's value."""
        positions = self._binding(len(values), names).positions
        return {
            name: values[positions[name]] if name in positions else parameter.default
            for name, parameter in self.op.signature.parameters.items()
        }

    def _refuse_none_if_required(self, name: str) -> None:
        if self.op.signature.parameters[name].default is not None:
            raise ArgumentTypeError(
                f"{self.op.name}: {name} must be an array or a number, not None"
            )

    def split_arguments(
        self, arguments: Mapping[str, Any]
    ) -> tuple[tuple[str, ...], list[Any], Mapping[str, Any]]:
        """The names and values of the operands that were given, and the options."""
        operands = self.op.operands
        for name in operands:
            if arguments[name] is None:
                self._refuse_none_if_required(name)
        names = tuple(name for name in operands if arguments[name] is not None)
        options = {
            name: _immutable(value)
            for name, value in arguments.items()
            if name not in (*operands, "out")
        }
        return names, [arguments[name] for name in names], options

    def _describe(
        self, values: tuple[Any, ...], names: tuple[str, ...], symbolic: Sequence[Any] = ()
    ) -> Call:
        """`symbolic` are the values with symbolic sizes, for a general program."""
        from kernelwise.tuning.task import Task

        described = symbolic or values
        op, binding = self.op, self._binding(len(values), names)
        given, picks, inputs = [], [], []
        for name, position in binding.operands:
            if values[position] is None:
                self._refuse_none_if_required(name)
                continue
            given.append(name)
            picks.append(position)
            inputs.append(Operand.of(described[position]))
        options = NOTHING
        if binding.options:
            options = {
                name: default if at is None else _immutable(values[at])
                for name, at, default in binding.options
            }
        site = devices.device_of(values)

        def task_for(out: Operand | None) -> Task:
            problem = op.problem(tuple(given), tuple(inputs), options, out)
            problem.site = site
            return Task(op, problem, out is None)

        if binding.out is None or (out := values[binding.out]) is None:
            return Call(task_for(None), tuple(picks))
        task = task_for(arrays.describe_out(op.name, described[binding.out]))
        if task.problem.later_outputs:
            raise ArgumentError(f"{op.name}: out= takes one array, but the op has several results")
        indirect = mark_in_place(task, [devices.overlap(values[at], out) for at in picks])
        if indirect:
            task = task_for(temporary_like(task.problem.output))
        return Call(task, (*picks, binding.out), indirect)

    def _identity(
        self,
        values: tuple[Any, ...],
        names: tuple[str, ...],
        objects: tuple[Any, ...],
        symbols: Any,
    ) -> Identity | None:
        return Identity(self.op.name, objects) if self.op.builtin and is_literal(objects) else None

    def _general_target(
        self, values: tuple[Any, ...], names: tuple[str, ...], program: GeneralProgram
    ) -> tuple[Runner, tuple[int, ...]]:
        if not self.op.builtin:
            raise NeedsExactSizes
        at_example = with_hints(self._describe(values, names).task, settings.current())
        task, picks, indirect = self._describe(values, names, program.symbols.values)
        unchanged = task.allocates and self.op.returns_input(task.problem)
        if indirect or unchanged or not task.problem.is_symbolic:
            raise NeedsExactSizes
        plan, scalar = program.add_step(task, at_example), self.op.scalar_results
        return plan.program(task.problem, task.allocates, scalar, *program.finish(picks)), picks

    def _exact_entry(self, values: tuple[Any, ...], names: tuple[str, ...]) -> _kwnative.Entry:
        from kernelwise.dispatch.calls.prepared_kernel import cache_entry, prepare_kernel
        from kernelwise.tuning.measure.runners import through_temporary

        current = settings.current()
        try:
            task, picks, indirect = self._describe(values, names)
            if task.allocates and self.op.returns_input(task.problem):
                return _kwnative.Entry(_unchanged_input, picks, (), (), None, 0)
            inputs = [values[at] for at in picks[: len(task.problem.inputs)]]
            prepared = prepare_kernel(with_hints(task, current), current, inputs)
        except NeedsNumPy:
            return self._numpy_entry(len(values), names)
        except Exception as error:
            if not isinstance(error, KernelError):  # a KernelError has already been counted
                counters.count_failure(self.op.name)
            raise
        target = prepared.as_runner()
        if indirect:
            target = through_temporary(target, task.problem.output, task.problem.site)
        return cache_entry(target, values, picks, [prepared], current, eager=True)

    def steps(self, values: tuple[Any, ...], names: tuple[str, ...]) -> list[CallStep]:
        from kernelwise.dispatch.calls.call_steps import CallStep

        task, picks, _ = self._describe(values, names)
        op, problem, _ = with_hints(task, settings.current())
        inputs = [values[at] for at in picks[: len(problem.inputs)]]
        layouts = (problem.layout, *[None] * (len(inputs) - 1))
        result_layout = problem.layout
        if op.name == "convert_layout":
            result_layout = str(Layout(problem.options["target"]))
        converts = op.kind == "conversion" and op.name != "copy"
        return [CallStep(task, inputs, op.name, (), layouts, result_layout, converts)]

    def _in_numpy(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        from kernelwise.tuning.task import reference_key

        arrays.require_host(self.op.name, values)
        require_no_forced_kernel(self.op.name)
        with np.errstate(all="ignore"):
            result = self.op.numpy(self.bind_arguments(values, names))
        name = self.op.name
        totals = counters.tally(name, reference_key(name).identifier, False, False)
        totals += 1, np.size(result)
        return result

    def _is_operand(self, value: Any) -> bool:
        return True

    def to_plain_arrays(
        self, values: tuple[Any, ...], names: tuple[str, ...]
    ) -> tuple[Any, ...] | None:
        binding, converted = self._binding(len(values), names), list(values)
        positions = [at for _, at in binding.operands if self._is_operand(values[at])]
        if binding.out is not None:
            converted[binding.out] = arrays.unwrapped_out(self.op.name, values[binding.out])
            positions.append(binding.out)
        if placed := foreign_arrays.on_accelerator(self.op.name, converted, positions, binding.out):
            return placed
        if any(arrays.belongs_to_numpy(converted[position]) for position in positions):
            return None
        for position in positions:
            converted[position] = arrays.to_host_array(self.op.name, converted[position])
        return tuple(converted)

    def redirected(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Redirected | None:
        for value in values if self.op.builtin else ():
            if isinstance(value, arrays.Packed):
                return value.redirect(self.op.name, self.bind_arguments(values, names))
        return None

    def _call_foreign(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        op, binding, out = self.op.name, self._binding(len(values), names), None
        if (at := binding.out) is not None:
            out = arrays.unwrapped_out(op, values[at])
            values = (*values[:at], out, *values[at + 1 :])
        if loan := foreign_arrays.as_numpy_views(op, values, binding.arrays, at):
            result = self._call_with(loan.views, names)
            return loan.returned(result) if out is None else out
        if other := self.redirected(values, names):
            function, args, kwargs = other
            return function(*args, **kwargs)
        for value in values:
            if isinstance(value, arrays.Traced):
                return value.record_call(self, self.bind_arguments(values, names) | {"out": out})
        converted = self.to_plain_arrays(values, names)
        if converted is None:
            return self._in_numpy(values, names)
        result = self._call_with(converted, names)
        return result if out is None else out
