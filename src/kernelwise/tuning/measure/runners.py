"""Makes a contender callable: with the task's inputs, and its output unless it allocates one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelwise import _kwnative
from kernelwise.core import settings
from kernelwise.core.arrays.devices import HOST, Accelerator, Device, for_users, on_host, overlap
from kernelwise.core.arrays.dtypes import dtype_name
from kernelwise.core.kernels.plan import Plan, allocator
from kernelwise.core.kernels.problem import UNKNOWN, Operand
from kernelwise.ops.definition import moving_strides
from kernelwise.tuning import c_kernels, python_kernels
from kernelwise.tuning.measure.mirrors import Mirror
from kernelwise.tuning.task import Contender, Task

Runner = Callable[..., Any]


class WrongResult(Exception):
    """A kernel's result is not what the op promises. The message says how."""


def needs_output(task: Task, contender: Contender) -> bool:
    """Whether the contender is handed an output, whose shape must then be known."""
    kernel = contender.kernel
    if kernel is None:
        return False
    return (
        kernel.is_generated
        or bool(kernel.address)
        or "out" in python_kernels.convention(task.op, kernel).taken
    )


def native_plan(task: Task, contender: Contender) -> Plan | None:
    kernel = contender.kernel
    if kernel is not None and kernel.is_generated:
        return kernel.function.plan(task.problem, contender.threads, **contender.key.params)  # type: ignore[no-any-return]
    if kernel is not None and kernel.address:
        return c_kernels.plan(kernel, task.problem, contender.threads)
    return None


def runner(task: Task, contender: Contender) -> Runner:
    if (plan := native_plan(task, contender)) is not None:
        return plan.program(task.problem, task.allocates, task.op.scalar_results)
    return python_runner(task, contender)


def trial_runner(task: Task, contender: Contender) -> Runner:
    """Takes a trial's arrays, which are on the host, and gives its result there."""
    run, device = runner(task, contender), task.problem.site
    if not isinstance(device, Accelerator):
        return run

    def mirrored(*operands: Any) -> Any:
        mirror = Mirror(device, operands)
        result = run(*mirror.operands)
        on_the_host = result_on_host(task, result)
        if task.allocates and contender.kernel and (first := device.adopt(result)):
            if overlap(device.adopt(run(*Mirror(device, operands).operands)), first):
                raise WrongResult("it returns the same memory from every call")
        elif task.allocates and contender.kernel:
            raise _misplaced(result, device)
        mirror.bring_back()
        return on_the_host if task.allocates else operands[-1]

    return mirrored


def result_on_host(task: Task, result: Any) -> Any:
    device = task.problem.site
    array = device.adopt(result) if isinstance(device, Accelerator) else None
    return result if array is None else on_host(array)


def _misplaced(result: Any, device: Device) -> WrongResult:
    return WrongResult(f"it returned {type(result).__name__}, not an array on {device}")


def unforced(function: Callable[..., Any]) -> Callable[..., Any]:
    """The `kernel` option is for the op that was called, not for the ops that its code calls."""
    if settings.current().kernel is None:
        return function

    def call(*arguments: Any) -> Any:
        with settings.scoped({"kernel": None}):
            return function(*arguments)

    return call


def require_form(result: Any, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    if not isinstance(result, np.ndarray | np.generic | int | float | complex):
        raise WrongResult(f"it returned {type(result).__name__}, not an array")
    # A Python number has no dtype of its own to be wrong about.
    weak = not isinstance(result, np.ndarray | np.generic) and np.can_cast(
        type(result), dtype, "same_kind"
    )
    array = np.asarray(result, dtype if weak else None)
    _require_same_form(array, dtype, shape)
    return array


def _require_same_form(array: Any, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    if (array.dtype, array.shape) != (dtype, shape):
        raise WrongResult(
            f"it returned {dtype_name(array.dtype)}{list(array.shape)}, "
            f"not {dtype_name(dtype)}{list(shape)}"
        )


def as_given(task: Task, operands: Sequence[Any]) -> Sequence[Any]:
    """A graph keeps a float that it computed in an array, which a user's op would promote to."""
    if task.op.builtin:
        return operands
    pairs = zip(task.problem.inputs, operands, strict=False)
    inputs = [
        value if operand.scalar is None else float(on_host(value)) for operand, value in pairs
    ]
    return (*inputs, *operands[len(inputs) :])


def python_runner(task: Task, contender: Contender) -> Runner:
    op, problem, allocates = task
    output, count, kernel = problem.output, len(problem.inputs), contender.kernel
    if kernel is None:
        compute = unforced(lambda operands: op.reference(problem, operands[:count]))
    else:
        compute = unforced(python_kernels.bound(op, kernel, problem))
    if not op.builtin and len(problem.arrays) < count:
        on_floats = compute
        compute = lambda operands: on_floats(as_given(task, operands))  # noqa: E731
    if isinstance(problem.site, Accelerator):
        return _on_accelerator(task, contender, problem.site, compute)
    takes_out = needs_output(task, contender)
    if allocates and not op.builtin and not takes_out:
        return lambda *operands: compute(operands)  # a user's op promises nothing more
    assert output is not UNKNOWN
    allocate = allocator(output) if allocates else None
    as_scalar, strides = (
        allocates and op.scalar_results and not output.shape,
        moving_strides(output),
    )

    def fill(*operands: Any) -> Any:
        out = allocate() if allocate else operands[-1]
        compute((*operands[:count], out))
        return out[()] if as_scalar else out

    def deliver(*operands: Any) -> Any:
        result = compute(operands[:count])
        if kernel is not None or not op.builtin:
            result = require_form(result, output.dtype, output.shape)
        if allocates and _is_fresh(result, output, strides, operands):
            return result[()] if as_scalar else result
        out = allocate() if allocate else operands[-1]
        np.copyto(out, result, casting="no")
        return out[()] if as_scalar else out

    return fill if takes_out else deliver


def _on_accelerator(
    task: Task, contender: Contender, device: Accelerator, compute: Callable[[Any], Any]
) -> Runner:
    """Users' code gets its own library's arrays, with their device current."""
    op, problem, allocates = task
    output, count, takes_out = problem.output, len(problem.inputs), needs_output(task, contender)

    def call(operands: Sequence[Any]) -> Any:
        if op.builtin and contender.kernel is None:
            result = np.broadcast_to(compute([*map(on_host, operands)]), output.shape)
            return for_users(device.upload(result.copy()))
        with device.current():
            return compute([*map(for_users, as_given(task, operands))])

    if allocates and not op.builtin and not takes_out:
        return lambda *operands: call(operands)
    spare = output if allocates else Operand(output.dtype, output.shape)
    allocate, strides = allocator(spare, device), moving_strides(output)

    def run(*operands: Any) -> Any:
        inputs = operands[:count]
        if takes_out:
            out: Any = device.adopt(allocate()) if allocates else operands[-1]
            call((*inputs, out))
            device.note_written(out)
            return for_users(out)
        if (result := device.adopt(given := call(inputs))) is None:
            raise _misplaced(given, device)
        _require_same_form(result, output.dtype, output.shape)
        if any(overlap(operand, result) for operand in operands) or (
            allocates and moving_strides(Operand.of(result)) != strides
        ):
            result = device.copy(result, device.adopt(allocate()))
        return for_users(result if allocates else device.copy(result, operands[-1]))

    return run


def _is_fresh(
    result: np.ndarray, output: Operand, strides: tuple[int, ...], operands: tuple[Any, ...]
) -> bool:
    """Whether it can be handed to the caller as it is."""
    return (
        result.shape == output.shape
        and result.flags.writeable
        and (result.strides == output.strides or moving_strides(Operand.of(result)) == strides)
        and not any(
            isinstance(x, np.ndarray) and (x is result or _kwnative.overlap(x, result))
            for x in operands
        )
    )


def through_temporary(run: Runner, temporary: Operand, device: Device = HOST) -> Runner:
    """For an `out` that cannot be written directly: `run` fills a temporary, which is copied."""
    allocate = allocator(temporary, device)

    def run_and_copy(*operands: Any) -> Any:
        if not isinstance(device, Accelerator):
            np.copyto(operands[-1], run(*operands[:-1], allocate()))
            return operands[-1]
        result = device.adopt(allocate())
        run(*operands[:-1], result)
        return for_users(device.copy(result, operands[-1]))

    return run_and_copy
