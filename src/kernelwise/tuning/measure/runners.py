"""Makes a runner of a candidate: a function of the inputs, then any outputs it does not make."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from kernelwise import _kwnative
from kernelwise.core import settings
from kernelwise.core.arrays.devices import (
    HOST,
    Accelerator,
    Device,
    on_host,
    overlap,
    to_library_array,
)
from kernelwise.core.arrays.dtypes import dtype_name
from kernelwise.core.kernels.plan import Plan, allocator
from kernelwise.core.kernels.problem import UNKNOWN, Operand, Problem
from kernelwise.ops.definition import moving_strides
from kernelwise.tuning.measure import c_kernels, python_kernels
from kernelwise.tuning.measure.device_copies import DeviceCopies
from kernelwise.tuning.task import Candidate, Task

Runner = Callable[..., Any]


class WrongResult(Exception):
    """A kernel's result is not what the op promises. The message says how."""


class _Tuning(threading.local):
    ops: tuple[str, ...] = ()


_tuning = _Tuning()


def in_tuning_run(op: str | None = None) -> bool:
    """Whether this thread is validating or benchmarking a kernel: of this op, or of any."""
    return op in _tuning.ops if op else bool(_tuning.ops)


@contextmanager
def tuning_runs(op: str) -> Iterator[None]:
    """Marks validation and benchmark runs. The ops that they call are left out of profiles."""
    before = _tuning.ops
    _tuning.ops = (*before, op)
    try:
        with settings.scoped({"profiling": False}):
            yield
    finally:
        _tuning.ops = before


def needs_output(task: Task, candidate: Candidate) -> bool:
    """Whether the candidate is handed an output, whose shape must then be known."""
    kernel = candidate.kernel
    if kernel is None:
        return False
    is_native = kernel.is_generated or bool(kernel.address)
    return is_native or "out" in python_kernels.convention(task.op, kernel).taken


def native_plan(task: Task, candidate: Candidate) -> Plan | None:
    kernel = candidate.kernel
    if kernel is not None and kernel.is_generated:
        plan: Plan = kernel.function.plan(task.problem, candidate.threads, **candidate.key.params)
        if not task.problem.flushes:
            return plan
        return plan._replace(launches=tuple(x._replace(flushes=True) for x in plan.launches))
    if kernel is not None and kernel.address:
        return c_kernels.plan(kernel, task.problem, candidate.threads)
    return None


def runner(task: Task, candidate: Candidate) -> Runner:
    if (plan := native_plan(task, candidate)) is not None:
        return plan.program(task.problem, task.allocates, task.op.scalar_results)
    return python_runner(task, candidate)


def host_runner(task: Task, candidate: Candidate) -> Runner:
    """A runner whose operands and result are on the host, wherever the kernel runs."""
    run, device = runner(task, candidate), task.problem.site
    if not isinstance(device, Accelerator):
        return run

    def run_on_device(*operands: Any) -> Any:
        copies = DeviceCopies(device, operands)
        result = run(*copies.operands)
        on_the_host = result_on_host(task, result)
        if task.allocates and candidate.kernel and (first := device.adopt(result)):
            if overlap(device.adopt(run(*DeviceCopies(device, operands).operands)), first):
                raise WrongResult("it returns the same memory from every call")
        elif task.allocates and candidate.kernel:
            raise _wrong_device(result, device)
        copies.download()
        outputs = operands[len(task.problem.inputs) :]
        return on_the_host if task.allocates else outputs if outputs[1:] else outputs[0]

    return run_on_device


def result_on_host(task: Task, result: Any) -> Any:
    device = task.problem.site
    array = device.adopt(result) if isinstance(device, Accelerator) else None
    return result if array is None else on_host(array)


def _wrong_device(result: Any, device: Device) -> WrongResult:
    return WrongResult(f"it returned {type(result).__name__}, not an array on {device}")


def without_forced_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """The `kernel` option is for the op that was called, not for the ops that its code calls."""
    if settings.current().kernel is None:
        return function

    def call(*arguments: Any) -> Any:
        with settings.scoped({"kernel": None}):
            return function(*arguments)

    return call


def require_dtype_and_shape(result: Any, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    if not isinstance(result, np.ndarray | np.generic | int | float | complex):
        raise WrongResult(f"it returned {type(result).__name__}, not an array")
    # A Python number has no dtype of its own to be wrong about.
    is_number = not isinstance(result, np.ndarray | np.generic)
    weak = is_number and np.can_cast(type(result), dtype, "same_kind")
    array = np.asarray(result, dtype if weak else None)
    _require_exactly(array, dtype, shape)
    return array


def _require_exactly(array: Any, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    if (array.dtype, array.shape) != (dtype, shape):
        raise WrongResult(
            f"it returned {dtype_name(array.dtype)}{list(array.shape)}, "
            f"not {dtype_name(dtype)}{list(shape)}"
        )


def unwrap_floats(task: Task, operands: Sequence[Any]) -> Sequence[Any]:
    """Unwraps the floats that a graph keeps in arrays, whose dtype a user's op would promote to."""
    if task.op.builtin:
        return operands
    pairs = zip(task.problem.inputs, operands, strict=False)
    inputs = [x if operand.scalar is None else float(on_host(x)) for operand, x in pairs]
    return (*inputs, *operands[len(inputs) :])


def python_runner(task: Task, candidate: Candidate) -> Runner:
    op, problem, allocates = task
    output, count, kernel = problem.output, len(problem.inputs), candidate.kernel
    if kernel is None:
        compute = without_forced_kernel(lambda operands: op.reference(problem, operands[:count]))
    else:
        compute = without_forced_kernel(python_kernels.bind(op, kernel, problem))
    if problem.later_outputs:
        return partial(_store_results, problem, compute)
    if not op.builtin and len(problem.arrays) < count:
        on_floats = compute
        compute = lambda operands: on_floats(unwrap_floats(task, operands))  # noqa: E731
    if isinstance(problem.site, Accelerator):
        return _on_accelerator(task, candidate, problem.site, compute)
    takes_out = needs_output(task, candidate)
    if allocates and not op.builtin and not takes_out:
        return lambda *operands: compute(operands)  # a user's op promises no particular strides
    assert output is not UNKNOWN
    allocate = allocator(output) if allocates else None
    as_scalar = allocates and op.scalar_results and not output.shape
    strides = moving_strides(output)

    def fill(*operands: Any) -> Any:
        out = allocate() if allocate else operands[-1]
        compute((*operands[:count], out))
        return out[()] if as_scalar else out

    def deliver(*operands: Any) -> Any:
        result = compute(operands[:count])
        if kernel is not None or not op.builtin:
            result = require_dtype_and_shape(result, output.dtype, output.shape)
        if allocates and _can_be_returned(result, output, strides, operands):
            return result[()] if as_scalar else result
        out = allocate() if allocate else operands[-1]
        np.copyto(out, result, casting="no")
        return out[()] if as_scalar else out

    return fill if takes_out else deliver


def _store_results(problem: Problem, reference: Runner, *operands: Any) -> tuple[Any, ...]:
    """Runs the reference of an op with several results. It takes no user's kernel."""
    outputs = operands[len(problem.inputs) :] or tuple(allocator(x)() for x in problem.outputs)
    for out, result in zip(outputs, reference(operands), strict=True):
        np.copyto(out, result, casting="no")
    return outputs


def _on_accelerator(
    task: Task, candidate: Candidate, device: Accelerator, compute: Callable[[Any], Any]
) -> Runner:
    """Users' code gets its own library's arrays, with their device current."""
    op, problem, allocates = task
    output, count, takes_out = problem.output, len(problem.inputs), needs_output(task, candidate)

    def call(operands: Sequence[Any]) -> Any:
        if op.builtin and candidate.kernel is None:
            result = np.broadcast_to(compute([*map(on_host, operands)]), output.shape)
            return to_library_array(device.upload(result.copy()))
        with device.current():
            return compute([*map(to_library_array, unwrap_floats(task, operands))])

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
            return to_library_array(out)
        if (result := device.adopt(given := call(inputs))) is None:
            raise _wrong_device(given, device)
        _require_exactly(result, output.dtype, output.shape)
        if any(overlap(operand, result) for operand in operands) or (
            allocates and moving_strides(Operand.of(result)) != strides
        ):
            result = device.copy(result, device.adopt(allocate()))
        return to_library_array(result if allocates else device.copy(result, operands[-1]))

    return run


def _can_be_returned(
    result: np.ndarray, output: Operand, strides: tuple[int, ...], operands: tuple[Any, ...]
) -> bool:
    """Whether the result is writable, has the output's strides, and overlaps no operand."""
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
        return to_library_array(device.copy(result, operands[-1]))

    return run_and_copy
