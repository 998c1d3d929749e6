"""Finds out whether a kernel is right, by running it on copies and poisoned outputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from math import gcd
from time import monotonic, perf_counter
from typing import Any, NamedTuple

import numpy as np

from kernelwise import _kwnative
from kernelwise.core.arrays.devices import HOST
from kernelwise.core.errors import ArgumentTypeError
from kernelwise.core.kernels.problem import UNKNOWN, Operand
from kernelwise.core.system import digests
from kernelwise.ops.definition import SHORT_AXIS, NoReference, Profile
from kernelwise.tuning.measure import runners, spot_checks, trials, watchdog
from kernelwise.tuning.measure.answers import Answer
from kernelwise.tuning.measure.runners import WrongResult
from kernelwise.tuning.measure.spot_checks import SpotCheck
from kernelwise.tuning.measure.trials import Fenced, Trial
from kernelwise.tuning.task import Contender, Task, reference_key

_POISONS = (0xA5, 0xFF)  # a float that no result is by chance, and NaN
_TILE_SIZES = 2**10 * 3 * 5 * 7  # an extent counts by which of this number's divisors divide it
# A run on special values may take so long, and so many times as long as that on ordinary ones.
_LEAST_PATIENCE_SECONDS, _PATIENCE_FACTOR = 1.0, 20

Oracle = Callable[[Task, Sequence[Any]], np.ndarray | None]
"""The right result for a task's inputs, or None if nothing knows it."""


def case_of(task: Task, profile: Profile) -> str:
    """The kind of problem that one check vouches for, within a record's pattern and size.

    A kernel with a wrong tail is right at multiples of its tile, so divisibility is part of it.
    """
    op, problem, _ = task
    operands = [
        (
            [
                n if n <= 2 * SHORT_AXIS else (n.bit_length(), gcd(n, _TILE_SIZES))
                for n in operand.shape
            ],
            operand.contiguous,
            operand.alignment >= operand.dtype.alignment,
            operand.scalar is not None,
        )
        for operand in problem.inputs
    ]
    output = op.builtin and (problem.output.contiguous, problem.output.ndim)
    return digests.of_text(
        repr((operands, output, problem.in_place, op.variation(problem), op.code))
    )


def as_result(op: str, result: Any) -> np.ndarray:
    if not isinstance(result, np.ndarray | np.generic | int | float | complex):
        raise ArgumentTypeError(
            f"{op}: an op must return one array or number, not {type(result).__name__}"
        )
    return np.asarray(result)


def by_reference(task: Task, values: Sequence[Any]) -> np.ndarray:
    op, problem, _ = task
    # A built-in reference may rely on the problem's strides, and a user's may change its inputs.
    pairs = zip(values, problem.inputs, strict=True)
    laid_out = all(getattr(value, "strides", ()) == operand.strides for value, operand in pairs)
    inputs = values if op.builtin and laid_out else Trial(task, values, with_output=False).inputs
    with np.errstate(all="ignore"):
        try:
            result = as_result(op.name, runners.unforced(op.reference)(problem, inputs))
        except Exception as error:
            if op.builtin or problem.site is HOST or isinstance(error, NoReference):
                raise
            # A user's body may take only the arrays of the device's library.
            body = Contender(reference_key(op.name), None)
            run = runners.trial_runner(task._replace(allocates=True), body)
            result = as_result(op.name, run(*Trial(task, values, with_output=False).inputs))
    return np.broadcast_to(result, problem.output.shape) if op.builtin else result


def _first(where: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(int(where.argmax()), where.shape)))


def _passes_own_check(
    task: Task, check: Callable[..., object], result: np.ndarray, values: Sequence[Any]
) -> bool:
    """The check gets as many of the op's arguments as it takes. Returning None is passing."""
    given = {**task.problem.options, **dict(zip(task.problem.names, values, strict=True))}
    arguments = [given.get(name) for name in task.op.signature.parameters if name != "out"]
    try:
        taken = [p.kind for p in inspect.signature(check).parameters.values()]
    except (TypeError, ValueError):
        taken = [inspect.Parameter.VAR_POSITIONAL]
    if inspect.Parameter.VAR_POSITIONAL not in taken:
        arguments = arguments[: sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in taken) - 1]
    try:
        answer = runners.unforced(check)(result, *arguments)
    except Exception as error:
        raise WrongResult(f"its `check` raised {error!r}") from error
    return answer is None or bool(np.all(answer))


def judge(
    task: Task,
    contender: Contender,
    values: Sequence[Any],
    result: Any,
    answer: Answer | None,
    poisoned: Any = False,
) -> None:
    """Raise `WrongResult` unless the result is right for these inputs."""
    check = contender.kernel and contender.kernel.check
    if answer:
        result = runners.require_form(result, answer.array.dtype, answer.array.shape)
    elif result is None:
        raise WrongResult("it returned None, not an array")
    if check:
        if not _passes_own_check(task, check, result, values):
            raise WrongResult("its result failed its own `check`")
    elif answer and (wrong := answer.differing(result)).any():
        if (wrong & poisoned).any():
            raise _unwritten(wrong & poisoned)
        at = _first(wrong)
        raise WrongResult(
            f"{wrong.sum()} of {wrong.size} elements are wrong, the first at {list(at)}: "
            f"{result[at]!s} instead of {answer.array[at]!s}"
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


def _attempt(
    task: Task, contender: Contender, trial: Trial, answer: Answer | None, poison: int
) -> _Run:
    output, in_place = trial.output, task.problem.in_place
    bits = venom = None
    if output is not None and not in_place and not output.dtype.hasobject:
        bits = trials.as_bytes(output)
        bits[...] = venom = np.full(output.itemsize, poison, np.uint8).view(bits.dtype)[0]
    try:
        with np.errstate(all="ignore"):
            run = runners.trial_runner(task._replace(allocates=output is None), contender)
            start = perf_counter()
            result = run(*trial.operands)
            seconds = perf_counter() - start
    except (WrongResult, MemoryError):
        raise
    except Exception as error:
        raise WrongResult(f"it raised {error!r}") from error
    if not trial.intact:
        raise WrongResult("it wrote outside its arrays")
    if (changed := trial.changed_input()) is not None:
        raise WrongResult(f"it changed its input `{task.problem.names[changed]}`")
    poisoned = False if bits is None else np.asarray(bits == venom)
    judge(task, contender, trial.originals if in_place else trial.inputs, result, answer, poisoned)
    return _Run(result, poisoned, seconds)


def run_trials(
    task: Task, contender: Contender, cases: Iterable[tuple[Trial, Answer | None]]
) -> float:
    """Raise `WrongResult` unless one or two trials go right. Gives the seconds of the faster.

    With two, an unwritten element shows even where there is no right result to compare with.
    """
    runs = [
        _attempt(task, contender, trial, answer, poison)
        for (trial, answer), poison in zip(cases, _POISONS, strict=False)
    ]
    if len(runs) == 2:
        first, second = runs
        if np.any(never_written := first.poisoned & second.poisoned):
            raise _unwritten(never_written)
        arrays = all(isinstance(run.result, np.ndarray) for run in runs)
        if arrays and _kwnative.overlap(first.result, second.result):
            raise WrongResult("it returns the same memory from every call")
    return min(run.seconds for run in runs)


class Examiner:
    """Validates kernels for one task, asking the oracle once for each set of inputs."""

    def __init__(self, task: Task, values: Sequence[Any], oracle: Oracle) -> None:
        self._task, self._values, self._oracle = task, values, oracle
        self._cases: list[tuple[Sequence[Any], Answer | None]] = []
        self.oracle_seconds = 0.0

    def cases(self) -> list[tuple[Sequence[Any], Answer | None]]:
        """Inputs with their right results. An error of the reference's is the caller's to see."""
        if not self._cases:
            start = perf_counter()
            expected = self._oracle(self._task, self._values)
            self.oracle_seconds = perf_counter() - start
            self._cases = [(self._values, None)] * 2
            if expected is not None:
                if self._task.problem.output is UNKNOWN:
                    self._task.problem.output = Operand(expected.dtype, expected.shape)
                first = (self._values, Answer(self._task, self._values, expected))
                self._cases = [first, self._other_case(expected) or first]
        return self._cases

    def _other_case(self, like: np.ndarray) -> tuple[Sequence[Any], Answer] | None:
        if (varied := trials.varied(self._task, self._values)) is self._values:
            return None
        varied = trials.laid_out(self._task, varied)
        try:
            expected = self._oracle(self._task, varied)
        except Exception:  # the op does not take made-up data
            return None
        if expected is None or expected.shape != like.shape:
            return None
        return varied, Answer(self._task, varied, expected)

    def examine(self, contender: Contender) -> tuple[str | None, float]:
        """What is wrong with the contender, if anything, and else the seconds that a run took."""
        cases, task = self.cases(), self._task
        if contender.kernel and contender.kernel.check:
            cases = [cases[0]] * 2
        with_output = not task.allocates or runners.needs_output(task, contender)
        copies = ((Trial(task, values, with_output), answer) for values, answer in cases)
        try:
            return None, run_trials(task, contender, copies)
        except WrongResult as fault:
            return str(fault), 0


class SpotChecker:
    """Validates kernels on a task's small relatives, asking the oracle once for each."""

    def __init__(self, task: Task, values: Sequence[Any], oracle: Oracle) -> None:
        self._values, self._oracle = values, oracle
        self._fence = partial(Fenced, slack=spot_checks.slack(task))
        self._checks: dict[Hashable, list[SpotCheck]] = {}
        self._answers: dict[int, Answer | None] = {}  # by the id of a check
        self._endless = False  # the op has failed to return on special values

    def _answered(self, check: SpotCheck) -> Answer | None:
        """None if the op does not take these inputs."""
        op, problem, _ = check.task
        try:
            expected = self._oracle(check.task, check.values)
        except Exception:
            return None
        if expected is not None and problem.output is UNKNOWN:
            problem.output = Operand(expected.dtype, expected.shape)
        if expected is None or expected.shape != problem.output.shape:
            return None
        # In another order of operations, two infinities may meet and give NaN.
        loose = not op.builtin and bool(np.isinf(check.special).any())
        return Answer(check.task, check.values, expected, nan_for_infinity=loose)

    def _answer(self, check: SpotCheck, patience: float) -> Answer | None:
        if id(check) not in self._answers:
            self._answers[id(check)] = None
            if not (check.special and self._endless):
                try:
                    with _limited(check, patience):
                        self._answers[id(check)] = self._answered(check)
                except watchdog.Overdue:
                    self._endless = True
        return self._answers[id(check)]

    def _try(self, contender: Contender, check: SpotCheck, answer: Answer, patience: float) -> bool:
        """False if the kernel's own check refuses the right result, and so these inputs."""
        task, own = check.task, contender.kernel and contender.kernel.check
        with_output = not task.allocates or runners.needs_output(task, contender)
        try:
            with _limited(check, patience):
                if own and not _is_accepted(own, check, answer):
                    return False
                trial = Trial(task, check.values, with_output, self._fence)
                run_trials(task, contender, [(trial, answer)])
        except (WrongResult, watchdog.Overdue) as fault:
            advice = "; `supports` or `check` can rule such values out" * bool(check.special)
            what = str(fault) or "it did not return"
            raise WrongResult(f"{what}, on {task.problem} with {check.data}{advice}") from None
        return True

    def run(self, contender: Contender, small: Task, takes: Callable[[Task], bool]) -> int:
        """How many checks the kernel took. Raises `WrongResult` at the first that it fails."""
        if (shapes := spot_checks.shapes_of(small)) not in self._checks:
            self._checks[shapes] = list(spot_checks.checks_of(small, self._values))
        count, patience = 0, _LEAST_PATIENCE_SECONDS
        with watchdog.without_runtime_warnings():
            for check in self._checks[shapes]:
                start = monotonic()
                # It is asked twice, because a user's op shows its output only with its answer.
                answer = self._answer(check, patience) if takes(check.task) else None
                if answer and takes(check.task):
                    count += self._try(contender, check, answer, patience)
                if not check.special:
                    patience += _PATIENCE_FACTOR * (monotonic() - start)
        return count


def _limited(check: SpotCheck, patience: float) -> AbstractContextManager[None]:
    """A loop that waits for convergence never ends on NaN."""
    return watchdog.time_limit(patience) if check.special else nullcontext()


def _is_accepted(own: Callable[..., object], check: SpotCheck, answer: Answer) -> bool:
    values = trials.laid_out(check.task, check.values)
    with suppress(WrongResult), np.errstate(all="ignore"):
        return _passes_own_check(check.task, own, answer.array.copy(), values)
    return False
