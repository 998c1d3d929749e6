"""A plan is a candidate made ready for a problem. It is data, which the native core runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernelwise._kwnative import Code
from kernelwise.core.arrays.devices import HOST, ArraySpec, Device
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import at_least, example, maximum, minimum
from kernelwise.core.kernels.problem import Operand, Problem

# Where a launch's argument is: a slot (the index of a buffer) and a byte offset into it. A Python
# step may add the dtype, shape and strides of the view that it is to get.
Place: TypeAlias = tuple[int, int] | tuple[int, int, ArraySpec]

STATUS: Place = (-1, 0)  # the word that a kernel sets to report a failure

# A launch shorter than this keeps the GIL, because releasing and retaking it can cost more.
_BRIEF_SECONDS = 5e-6
# A chunk must be long enough to hide the cost of claiming it, and short enough for a prompt Ctrl-C.
_CHUNK_SECONDS = (4e-6, 2e-3)
_CHUNKS_PER_THREAD = 8


class DeviceFunction:
    """A launch's function that only an accelerator's program can run."""


class PendingCode(ABC):
    """A launch's owner while its kernel is being compiled. The launch has no function yet."""

    code: Code | None = None

    @abstractmethod
    def wait(self) -> Code: ...


class Launch(NamedTuple):
    """One call of a function: the address of a native one, or a Python callable that gets arrays.

    The native function is `void f(void **arrays, const int64_t *parameters, int64_t begin, int64_t
    end)`. It is called for the `units` of work, `chunk` at a time, from up to `threads` threads.
    `arrays` holds the address of each place, then that of `scratch` bytes private to the thread.
    """

    function: int | Callable[..., object] | DeviceFunction
    places: tuple[Place, ...]
    parameters: tuple[int, ...] = ()
    units: int = 1
    chunk: int = 1
    threads: int = 1
    scratch: int = 0
    brief: int = False  # too short to release the GIL for
    failure: Callable[[], Exception] | None = None  # raised if the launch sets the status word
    owner: object = None  # keeps the function's code loaded
    grain: int = 1  # the function sees begin and end multiplied by this
    flushes: bool = False  # the native function treats subnormals as zero
    seconds: float = 0  # its estimated time on one thread, at the example of any symbolic size


def with_code(launch: Launch) -> Launch:
    """The launch as a program needs it. This waits if its kernel is still being compiled."""
    if not isinstance(launch.owner, PendingCode):
        return launch
    code = launch.owner.wait()
    return launch._replace(function=code.address, owner=code)


def choose_chunk(units: int, seconds: float, threads: int) -> tuple[int, bool]:
    """Choose a launch's `chunk` and `brief` from its estimated time on one thread."""
    shortest, longest = _CHUNK_SECONDS
    wanted = longest if threads == 1 else seconds / (threads * _CHUNKS_PER_THREAD)
    share = ceil_div(example(units), threads)
    chunks = max(1, round(seconds / threads / min(longest, max(shortest, wanted))))
    return max(1, ceil_div(share, chunks)), seconds < _BRIEF_SECONDS


def pace_by_work(launch: Launch, work: int, handover: tuple[float, float]) -> Launch:
    """Make the launch's threads and pacing formulas of its problem's `work`, a symbolic size.

    `handover` is the cost of using two threads, and of using all.
    """
    per_work = launch.seconds * 1e9 / max(1, example(work))
    ns = work * round(per_work) if per_work >= 1 else work // round(1 / (per_work or 1))
    brief, two, every, shortest, longest = (
        max(2, round(seconds * 1e9)) for seconds in (_BRIEF_SECONDS, *handover, *_CHUNK_SECONDS)
    )
    # The best count grows as the square root of the work, which two straight lines follow.
    threads = minimum(ns // two, launch.threads)
    if launch.threads > 4:
        threads = minimum(threads, launch.threads // 8 + 2 + ns // (every // 2))
    threads = maximum(1, threads)
    chunks = minimum(ns // shortest, _CHUNKS_PER_THREAD * launch.threads) * (launch.threads > 1)
    chunks = threads * maximum(1, maximum(chunks, ns // longest) // launch.threads)
    chunk = maximum(1, ceil_div(launch.units, chunks))
    return launch._replace(threads=threads, chunk=chunk, brief=at_least(brief, ns))


class Plan(NamedTuple):
    """Launches over numbered slots: the problem's inputs, its outputs, and then the `extras`.

    An extra is a constant array, or the size in bytes of a workspace that lasts for one call.
    """

    launches: tuple[Launch, ...]
    extras: tuple[np.ndarray | int, ...] = ()
    serves_all_sizes: bool = False  # No other example, exact size or tuning would make it faster.

    @property
    def threaded(self) -> bool:
        return any(
            example(launch.threads) > 1 and example(launch.units) > 1 for launch in self.launches
        )

    def program(
        self, problem: Problem, allocate: bool, scalar_result: bool, *general: Any
    ) -> Callable[..., Any]:
        """A callable that takes the inputs, and the outputs too unless it is to `allocate` them.

        For a symbolic problem, `general` are the program's formulas and tallies.
        """
        count = len(problem.inputs)
        written = range(count, count + len(problem.outputs))
        numbered = list(enumerate(self.extras, start=written.stop))
        constants = {slot: extra for slot, extra in numbered if isinstance(extra, np.ndarray)}
        workspaces = {
            slot: workspace_spec(extra)
            for slot, extra in numbered
            if not isinstance(extra, np.ndarray)
        }
        # A program's slots are its operands, then its constants, then what it allocates.
        middle = [*constants, *written] if allocate else [*written, *constants]
        order = [*range(count), *middle, *workspaces]
        moved = {old: new for new, old in enumerate(order)} | {-1: -1}

        def renumbered(place: Any) -> Any:
            return (moved[place[0]], *place[1:])

        launches = tuple(
            with_code(launch)._replace(places=tuple(map(renumbered, launch.places)))
            for launch in self.launches
        )
        outputs = map(array_spec, problem.outputs if allocate else ())
        return problem.site.program(
            count if allocate else written.stop,
            tuple(constants.values()),
            (*outputs, *workspaces.values()),
            launches,
            tuple(moved[slot] for slot in written) if problem.later_outputs else moved[count],
            scalar_result,
            *general,
        )


def python_plan(problem: Problem, function: Callable[..., object]) -> Plan:
    """A plan whose only launch calls `function(*inputs, *outputs)`."""
    slots = range(len(problem.inputs) + len(problem.outputs))
    return Plan((Launch(function, tuple((slot, 0) for slot in slots)),))


def workspace_spec(size: int) -> ArraySpec:
    return np.dtype(np.uint8), (size,), (1,)


def array_spec(operand: Operand) -> ArraySpec:
    return operand.dtype, operand.shape, operand.strides


def allocator(operand: Operand, device: Device = HOST) -> Callable[[], Any]:
    """A function that makes uninitialised arrays like the operand, which must be dense."""
    return device.program(0, (), (array_spec(operand),), (), 0, False)
