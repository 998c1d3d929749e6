"""Validates a kernel on small versions of a call, with odd lengths and special values.

These spot checks cost milliseconds, so every process can run them.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import copy
from functools import partial
from math import prod
from time import monotonic
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.devices import HOST, byte_span
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.errors import Error
from kernelwise.core.kernels.problem import UNKNOWN, Operand
from kernelwise.ops.definition import SHORT_AXIS
from kernelwise.ops.terms import NeedsNumPy
from kernelwise.tuning.measure import runners, tuning_arrays, validation, watchdog
from kernelwise.tuning.measure.call_inputs import CallInputs
from kernelwise.tuning.measure.expected_results import ExpectedResult
from kernelwise.tuning.measure.runners import WrongResult
from kernelwise.tuning.task import Candidate, Task

SMALL_ELEMENTS = 1 << 14  # a call with no more input elements is quick to check at full size
_ELEMENTS = 1500  # of an input with a long row, which is to span several of any vector or tile
_ROUND_EXTENTS = (64, 256, 1024)
_NOT_FINITE = MappingProxyType({"finite": False})
# A run on special values may take this long, plus a multiple of the time on ordinary ones.
_MIN_TIMEOUT_SECONDS, _TIMEOUT_FACTOR = 1.0, 20

Resize = Mapping[int, int]
"""The new length for each of a call's extents, so that equal extents stay equal."""


class SpotCheck(NamedTuple):
    task: Task
    values: Sequence[Any]
    special: Sequence[float] = ()  # the special values among them
    data: str = "ordinary values"  # for a message


def _extent_floor(task: Task, inputs: CallInputs) -> int:
    """Shrunken extents stay above this: the largest short extent, int option or index."""
    op, problem, _ = task
    extents = [n for array in problem.arrays for n in array.shape]
    numbers = [n for n in extents if n <= SHORT_AXIS]
    longest = max(extents, default=0)
    numbers += [abs(n) for n in problem.options.values() if type(n) is int and n <= longest]
    if not op.builtin and len(problem.arrays) > 1:
        numbers.append(inputs.largest_index())
    return max([2, *numbers])


def _odd_resize(extents: Sequence[int], starts: Mapping[int, int]) -> Resize:
    """Gives each extent the next odd length, counting from its entry in `starts` if it has one.

    The extents keep their order, as an op may need one to exceed another.
    """
    resize, length = dict[int, int](), 0
    for extent in extents:
        length = max(length + 1, starts.get(extent, 0)) | 1
        if length > extent:
            length = max((extent - 1) | 1, *resize.values(), 1)
        resize[extent] = length
    return resize


def _resizes(task: Task, inputs: CallInputs) -> Iterator[list[Resize]]:
    """Groups of resizes. Later groups are for kernels and ops that accept fewer shapes."""
    arrays, least = task.problem.arrays, _extent_floor(task, inputs)
    extents = sorted({n for a in arrays for n in a.shape if n > max(SHORT_AXIS, least + 1)})
    if extents:
        axes = (pair for a in arrays for pair in zip(a.strides, a.shape, strict=True))
        long_axes = (axis for axis in axes if axis[1] in extents)
        _, row = min(long_axes, key=lambda axis: (abs(axis[0]) or np.inf, -axis[1]))

        def with_row(length: int) -> Resize:
            return _odd_resize(extents, {extents[0]: least + 1, row: max(least + 1, length)})

        def size(length: int) -> int:
            resize = with_row(length)
            return max(prod(resize.get(n, n) for n in array.shape) for array in arrays)

        short = with_row(0)
        yield [short, with_row(bisect_right(range(_ELEMENTS), _ELEMENTS, key=size) - 1)]
        for extent in reversed(extents):
            yield [{extent: short[extent]}]
        for bound in (bound for bound in _ROUND_EXTENTS if bound > least):
            yield [{n: min(n, bound) for n in extents}]
    yield [{}]


def _with_shape(operand: Operand, shape: Shape) -> Operand:
    """Resizes the operand, keeping its axis order, stride signs, broadcasts and gaps."""
    if shape == operand.shape:
        return operand
    strides = [0] * len(shape)
    old_reach = reach = size = operand.dtype.itemsize
    for axis in sorted(range(len(shape)), key=lambda axis: abs(operand.strides[axis])):
        if old := operand.strides[axis]:
            stride = reach + size * (abs(old) > old_reach and shape[axis] > 1)
            strides[axis] = stride if old > 0 else -stride
            if shape[axis] > 1:
                old_reach, reach = abs(old) * operand.shape[axis], stride * shape[axis]
    return Operand(operand.dtype, shape, tuple(strides), operand.alignment)


def _resized_task(task: Task, resize: Resize) -> Task | None:
    """None if the op refuses the new shapes. Data hints are dropped, as they may not hold."""
    op, problem, _ = task
    inputs = tuple(_with_shape(x, tuple(resize.get(n, n) for n in x.shape)) for x in problem.inputs)
    try:
        small = op.problem(problem.names, inputs, problem.options, None)
        if op.builtin and not task.allocates:
            if small.output.ndim != problem.output.ndim:
                return None
            out = _with_shape(problem.output, small.output.shape)
            small = op.problem(problem.names, inputs, problem.options, out)
    except (Error, NeedsNumPy):
        return None
    small.site, small.in_graph, small.in_place = problem.site, problem.in_graph, problem.in_place
    if not all(op.same_elements(small, index) for index in small.in_place):
        return None
    return task._replace(problem=small)


def small_tasks(
    task: Task, inputs: CallInputs, accepts: Callable[[Task], bool]
) -> Iterator[list[Task]]:
    """Groups of small tasks that a kernel accepts. It needs only the first that the op accepts."""
    seen = set()
    for resizes in _resizes(task, inputs):
        group = []
        for small in filter(None, (_resized_task(task, resize) for resize in resizes)):
            if (shapes := shapes_of(small)) not in seen and accepts(small):
                group.append(small)
            seen.add(shapes)
        if group:
            yield group


def shapes_of(task: Task) -> tuple[Shape, ...]:
    return tuple(operand.shape for operand in task.problem.inputs)


def _slack(task: Task) -> int:
    """Spare bytes after each small array, for native code that assumes the call's full size."""
    problem = task.problem
    arrays = [*problem.arrays, *[problem.output] * (problem.output is not UNKNOWN)]
    return max(high - low for low, high in map(byte_span, arrays)) if problem.site is HOST else 0


def _with_special(special: Sequence[float], last: bool, value: Any, index: int) -> Any:
    """Inserts only a few special values, or every sum would be NaN. Each input has other places."""
    if not isinstance(value, np.ndarray) or not dtypes.is_inexact(value.dtype) or not value.size:
        return value
    changed = tuning_arrays.unbroadcast(value).copy()
    start = changed.size - len(special) - index if last else changed.size // 2 + index
    changed.flat[np.arange(start, start + len(special)) % changed.size] = special
    return np.broadcast_to(changed, value.shape)


# The flag puts the values last, where a kernel's tail handles them, instead of in the middle.
_SPECIAL_VALUES = (
    ("NaN", [np.nan], False),
    ("NaN at the end", [np.nan], True),
    ("infinity", [np.inf], False),
    ("-infinity", [-np.inf], False),
    ("signed zeros", [0.0, -0.0], False),
)
_ALL_AT_ONCE = (("special values", [np.nan, 1, np.inf, 1, -np.inf, 0.0, -0.0], False),)


def _checks_of(small: Task, values: Sequence[Any]) -> Iterator[SpotCheck]:
    """A check with NaN or infinity says so in its data hints, so that `supports` can decline it."""
    ordinary = tuning_arrays.varied_inputs(small, values)
    yield SpotCheck(small, tuning_arrays.copied_inputs(small, ordinary))
    hinted = small._replace(problem=copy(small.problem))
    hinted.problem.data_hints = _NOT_FINITE
    quick = sum(array.size for array in small.problem.arrays) <= SMALL_ELEMENTS
    for name, special, last in _SPECIAL_VALUES if quick else _ALL_AT_ONCE:
        changed = [_with_special(special, last, x, index) for index, x in enumerate(ordinary)]
        if any(new is not old for new, old in zip(changed, ordinary, strict=True)):
            task = small if np.isfinite(special).all() else hinted
            yield SpotCheck(task, tuning_arrays.copied_inputs(small, changed), special, name)


class SpotChecker:
    """Validates kernels on small versions of a task, asking the oracle once for each check."""

    def __init__(self, task: Task, inputs: CallInputs, oracle: validation.Oracle) -> None:
        self._inputs, self._oracle = inputs, oracle
        self._allocate = partial(tuning_arrays.PaddedArray, slack=_slack(task))
        self._checks: dict[Hashable, list[SpotCheck]] = {}
        self._expected: dict[int, ExpectedResult | None] = {}  # by the id of a check
        self._oracle_hangs = False  # on special values

    def _ask_oracle(self, check: SpotCheck) -> ExpectedResult | None:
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
        return ExpectedResult(check.task, check.values, expected, nan_for_infinity=loose)

    def _expected_result(self, check: SpotCheck, timeout: float) -> ExpectedResult | None:
        if id(check) not in self._expected:
            self._expected[id(check)] = None
            if not (check.special and self._oracle_hangs):
                try:
                    with _time_limit(check, timeout):
                        self._expected[id(check)] = self._ask_oracle(check)
                except watchdog.TimeLimitExceeded:
                    self._oracle_hangs = True
        return self._expected[id(check)]

    def _try(
        self, candidate: Candidate, check: SpotCheck, expected: ExpectedResult, timeout: float
    ) -> bool:
        """Skips the check, returning False, if the kernel's `check` refuses the expected result."""
        task, own = check.task, candidate.kernel and candidate.kernel.check
        with_output = not task.allocates or runners.needs_output(task, candidate)
        try:
            with _time_limit(check, timeout):
                if own and not _is_accepted(own, check, expected):
                    return False
                copies = tuning_arrays.OperandCopies(
                    task, check.values, with_output, self._allocate
                )
                validation.run_and_check(task, candidate, [(copies, expected)])
        except (WrongResult, watchdog.TimeLimitExceeded) as fault:
            advice = "; `supports` or `check` can rule such values out" * bool(check.special)
            what = str(fault) or "it did not return"
            raise WrongResult(f"{what}, on {task.problem} with {check.data}{advice}") from None
        return True

    def run(self, candidate: Candidate, small: Task, accepts: Callable[[Task], bool]) -> int:
        """How many checks the kernel passed. Raises `WrongResult` at the first that it fails."""
        if (shapes := shapes_of(small)) not in self._checks:
            self._checks[shapes] = list(_checks_of(small, self._inputs.sample(small)))
        count, timeout = 0, _MIN_TIMEOUT_SECONDS
        with watchdog.without_runtime_warnings():
            for check in self._checks[shapes]:
                start = monotonic()
                # The kernel is asked twice, as a user op's output is unknown until the op has run.
                expected = self._expected_result(check, timeout) if accepts(check.task) else None
                if expected and accepts(check.task):
                    count += self._try(candidate, check, expected, timeout)
                if not check.special:
                    timeout += _TIMEOUT_FACTOR * (monotonic() - start)
        return count


def _time_limit(check: SpotCheck, timeout: float) -> AbstractContextManager[None]:
    """Special values need a limit, because a loop that waits for convergence never ends on NaN."""
    return watchdog.time_limit(timeout) if check.special else nullcontext()


def _is_accepted(own: Callable[..., object], check: SpotCheck, expected: ExpectedResult) -> bool:
    values = tuning_arrays.copied_inputs(check.task, check.values)
    with suppress(WrongResult), np.errstate(all="ignore"):
        return validation.passes_own_check(check.task, own, expected.array.copy(), values)
    return False
