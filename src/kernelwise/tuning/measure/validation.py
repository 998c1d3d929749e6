"""Checks a kernel's result, running it on copies of the inputs and an output filled with poison."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from math import gcd
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from kernelwise import _kwnative
from kernelwise.core.arrays.devices import HOST
from kernelwise.core.errors import ArgumentTypeError
from kernelwise.core.kernels.problem import UNKNOWN, Operand
from kernelwise.core.system import digests
from kernelwise.ops.definition import SHORT_AXIS, NoReference
from kernelwise.tuning.measure import python_kernels, runners, tuning_arrays
from kernelwise.tuning.measure.expected_results import ExpectedResult
from kernelwise.tuning.measure.runners import WrongResult
from kernelwise.tuning.measure.tuning_arrays import OperandCopies
from kernelwise.tuning.task import Candidate, Task, reference_key

_POISONS = (0xA5, 0xFF)  # bytes that make an improbable float, and NaN
_TILE_SIZES = 2**10 * 3 * 5 * 7  # an extent counts by which of this number's divisors divide it

Oracle = Callable[[Task, Sequence[Any]], np.ndarray | None]
"""Gives the expected result for a task's inputs, or None if there is no way to compute it."""


def case_of(task: Task) -> str:
    """A digest shared by the problems that one full check covers, within a record.

    A kernel with a wrong tail is right at multiples of its tile, so divisibility is part of it.
    """
    op, problem, _ = task

    def extent_class(n: int) -> int | tuple[int, int]:
        return n if n <= 2 * SHORT_AXIS else (n.bit_length(), gcd(n, _TILE_SIZES))

    operands = [
        (
            [extent_class(n) for n in operand.shape],
            operand.contiguous,
            operand.alignment >= operand.dtype.alignment,
            operand.scalar is not None,
        )
        for operand in problem.inputs
    ]
    output = op.builtin and (problem.output.contiguous, problem.output.ndim)
    traits = (operands, output, problem.in_place, op.variation(problem), op.code)
    return digests.of_text(repr(traits))


def as_result(op: str, result: Any) -> np.ndarray:
    if not isinstance(result, np.ndarray | np.generic | int | float | complex):
        raise ArgumentTypeError(
            f"{op}: an op must return one array or number, not {type(result).__name__}"
        )
    return np.asarray(result)


def run_reference(task: Task, values: Sequence[Any]) -> Any:
    op, problem, _ = task
    # A built-in reference may rely on the problem's strides, and a user's may change its inputs.
    pairs = zip(values, problem.inputs, strict=True)
    usable = all(getattr(value, "strides", ()) == operand.strides for value, operand in pairs)
    inputs = (
        values if op.builtin and usable else OperandCopies(task, values, with_output=False).inputs
    )
    reference = runners.without_forced_kernel(op.reference)
    with np.errstate(all="ignore"):
        if problem.later_outputs:
            shapes = (output.shape for output in problem.outputs)
            return tuple(map(np.broadcast_to, reference(problem, inputs), shapes))
        try:
            result = as_result(op.name, reference(problem, inputs))
        except Exception as error:
            if op.builtin or problem.site is HOST or isinstance(error, NoReference):
                raise
            # A user's body may take only the arrays of the device's library.
            body = Candidate(reference_key(op.name), None)
            run = runners.host_runner(task._replace(allocates=True), body)
            result = as_result(op.name, run(*OperandCopies(task, values, with_output=False).inputs))
    return np.broadcast_to(result, problem.output.shape) if op.builtin else result


def _first(where: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(int(where.argmax()), where.shape)))


def passes_own_check(
    task: Task, check: Callable[..., object], result: np.ndarray, values: Sequence[Any]
) -> bool:
    """The check gets as many of the op's arguments as it takes. Returning None is passing."""
    given = {**task.problem.options, **dict(zip(task.problem.names, values, strict=True))}
    arguments = [given.get(name) for name in task.op.signature.parameters if name != "out"]
    taken = [parameter.kind for parameter in python_kernels.parameters_of(check)]
    if inspect.Parameter.VAR_POSITIONAL not in taken:
        arguments = arguments[: sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in taken) - 1]
    try:
        passed = runners.without_forced_kernel(check)(result, *arguments)
    except Exception as error:
        raise WrongResult(f"its `check` raised {error!r}") from error
    return passed is None or bool(np.all(passed))


def check_result(
    task: Task,
    candidate: Candidate,
    values: Sequence[Any],
    result: Any,
    expected: ExpectedResult | None,
    poisoned: Any = False,
) -> None:
    """Raises `WrongResult` unless the result is right for these inputs."""
    check = candidate.kernel and candidate.kernel.check
    if expected and expected.later:
        result, *later = result
        for got, right in zip(later, expected.later, strict=True):
            check_result(task, candidate, values, got, right)
    if expected:
        result = runners.require_dtype_and_shape(result, expected.array.dtype, expected.array.shape)
    elif result is None:
        raise WrongResult("it returned None, not an array")
    if check:
        if not passes_own_check(task, check, result, values):
            raise WrongResult("its result failed its own `check`")
    elif expected and (wrong := expected.mismatches(result)).any():
        if (wrong & poisoned).any():
            raise _unwritten(wrong & poisoned)
        at = _first(wrong)
        raise WrongResult(
            f"{wrong.sum()} of {wrong.size} elements are wrong, the first at {list(at)}: "
            f"{result[at]!s} instead of {expected.array[at]!s}"
        )


def _unwritten(where: np.ndarray) -> WrongResult:
    return WrongResult(
        f"it left {where.sum()} of {where.size} output elements unwritten, "
        f"the first at {list(_first(where))}"
    )


class _Run(NamedTuple):
    result: Any
    poisoned: Any  # where the output still holds the poison
    seconds: float


def _checked_run(
    task: Task,
    candidate: Candidate,
    copies: OperandCopies,
    expected: ExpectedResult | None,
    poison: int,
) -> _Run:
    output, in_place = copies.output, task.problem.in_place
    bits = pattern = None
    if output is not None and not in_place and not output.dtype.hasobject:
        bits = tuning_arrays.as_bytes(output)
        bits[...] = pattern = np.full(output.itemsize, poison, np.uint8).view(bits.dtype)[0]
    try:
        with np.errstate(all="ignore"):
            run = runners.host_runner(task._replace(allocates=output is None), candidate)
            start = perf_counter()
            result = run(*copies.operands)
            seconds = perf_counter() - start
    except (WrongResult, MemoryError):
        raise
    except Exception as error:
        raise WrongResult(f"it raised {error!r}") from error
    if not copies.margins_intact:
        raise WrongResult("it wrote outside its arrays")
    if (changed := copies.changed_input()) is not None:
        raise WrongResult(f"it changed its input `{task.problem.names[changed]}`")
    poisoned = False if bits is None else np.asarray(bits == pattern)
    inputs = copies.originals if in_place else copies.inputs
    check_result(task, candidate, inputs, result, expected, poisoned)
    return _Run(result, poisoned, seconds)


def run_and_check(
    task: Task, candidate: Candidate, cases: Iterable[tuple[OperandCopies, ExpectedResult | None]]
) -> float:
    """Runs one or two cases, and returns the shorter time. Raises `WrongResult` at a fault.

    With two, an unwritten element shows even where there is no expected result to compare with.
    """
    runs = [
        _checked_run(task, candidate, copies, expected, poison)
        for (copies, expected), poison in zip(cases, _POISONS, strict=False)
    ]
    if len(runs) == 2:
        first, second = runs
        if np.any(never_written := first.poisoned & second.poisoned):
            raise _unwritten(never_written)
        arrays = all(isinstance(run.result, np.ndarray) for run in runs)
        if arrays and _kwnative.overlap(first.result, second.result):
            raise WrongResult("it returns the same memory from every call")
    return min(run.seconds for run in runs)


class FullChecker:
    """Validates kernels at the task's full size, asking the oracle once for each set of inputs."""

    def __init__(self, task: Task, values: Sequence[Any], oracle: Oracle) -> None:
        self._task, self._values, self._oracle = task, values, oracle
        self._cases: list[tuple[Sequence[Any], ExpectedResult | None]] = []
        self.oracle_seconds = 0.0

    def cases(self) -> list[tuple[Sequence[Any], ExpectedResult | None]]:
        """Two sets of inputs with their expected results. An error in the reference propagates."""
        if not self._cases:
            start = perf_counter()
            expected = self._oracle(self._task, self._values)
            self.oracle_seconds = perf_counter() - start
            self._cases = [(self._values, None)] * 2
            if expected is not None:
                if self._task.problem.output is UNKNOWN:
                    self._task.problem.output = Operand(expected.dtype, expected.shape)
                first = (self._values, ExpectedResult(self._task, self._values, expected))
                self._cases = [first, self._other_case(expected) or first]
        return self._cases

    def _other_case(self, like: np.ndarray) -> tuple[Sequence[Any], ExpectedResult] | None:
        if (values := tuning_arrays.varied_inputs(self._task, self._values)) is self._values:
            return None
        values = tuning_arrays.copied_inputs(self._task, values)
        try:
            expected = self._oracle(self._task, values)
        except Exception:  # the op does not take synthetic data
            return None
        if expected is None or expected.shape != like.shape:
            return None
        return values, ExpectedResult(self._task, values, expected)

    def run(self, candidate: Candidate) -> tuple[str | None, float]:
        """The candidate's fault or None, and the seconds that a run took if it passed."""
        cases, task = self.cases(), self._task
        if candidate.kernel and candidate.kernel.check:
            cases = [cases[0]] * 2
        with_output = not task.allocates or runners.needs_output(task, candidate)
        copies = (
            (OperandCopies(task, values, with_output), expected) for values, expected in cases
        )
        try:
            return None, run_and_check(task, candidate, copies)
        except WrongResult as fault:
            return str(fault), 0
