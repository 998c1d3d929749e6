"""Makes a general program: kernels chosen at the example sizes, and bound to symbolic ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from kernelwise.backends.cpu.common.machine_model import machine
from kernelwise.core.arrays.devices import HOST
from kernelwise.core.arrays.sizes import NeedsExactSizes, at_least, example, maximum, minimum
from kernelwise.core.kernels.plan import Plan, pace_by_work
from kernelwise.core.settings import Settings
from kernelwise.dispatch.calls.call_symbols import CallSymbols
from kernelwise.dispatch.calls.prepared_kernel import (
    PreparedKernel,
    counting_failures,
    prepare_kernel,
)
from kernelwise.dispatch.calls.size_history import SECONDS_PER_STEP, BandReview, SizeHistory, Sizes
from kernelwise.runtime import counters
from kernelwise.runtime.formulas import Formulas, guard_text
from kernelwise.tuning.measure import runners
from kernelwise.tuning.select import candidates, strategies
from kernelwise.tuning.select.candidate_table import CandidateTable
from kernelwise.tuning.task import Candidate, Task

_SHOWN_GUARDS = 12
# A call that is predicted to take this many times as long as choosing again gets its own program.
_LONG_CALL = 4
# The share is known only at the example, and attention's grows with the length.
_LEAST_IMPROVABLE_SHARE = 1 / 16


def _general_candidate(task: Task, at_example: Task, settings: Settings) -> Candidate:
    """The best generated kernel at the example that also takes the symbolic problem."""
    # A user's kernel says for each size whether it runs it, and is checked on each.
    if not task.op.builtin or task.op.has_user_kernels(settings.registry):
        raise NeedsExactSizes

    def takes_it(candidate: Candidate) -> bool:
        kernel = candidate.kernel if candidate.compiles and not candidate.offloads else None
        return kernel is not None and not candidates.rejection(task.op, kernel, task.problem)

    if takes_it(best := strategies.choose(at_example, settings, None)):
        return best
    for candidate in filter(takes_it, CandidateTable(at_example, settings).ranked()):
        return candidate
    raise NeedsExactSizes


class GeneralProgram:
    """Collects the steps of one call, whose sizes are `symbols`."""

    def __init__(self, symbols: CallSymbols, settings: Settings) -> None:
        self.symbols, self.prepared_steps = symbols, list[PreparedKernel]()
        self.formulas: Formulas | None = None
        self._settings = settings
        self._tallies: list[tuple[np.ndarray, tuple[int, int]]] = []
        self._work, self._seconds = 0, 0.0

    def add_step(self, task: Task, at_example: Task) -> Plan:
        """The step's plan. Only a generated kernel can take symbolic sizes."""
        op, problem, _ = task
        if self._settings.frozen and not op.same_bits:
            raise NeedsExactSizes  # the bits would depend on which size was the example
        if not problem.is_symbolic:
            self.prepared_steps.append(prepared := prepare_kernel(at_example, self._settings, None))
            self._tallies.append((prepared.tally[0], (1, prepared.tally[1])))
            return prepared.as_plan()

        problem.at_example = at_example.problem
        candidate = _general_candidate(task, at_example, self._settings)
        # Each launch decides at run time how many threads its work is worth.
        candidate = candidate._replace(threads=problem.site.threads(self._settings.threads))
        plan, work = runners.native_plan(task, candidate), cast(int, sum(op.work(problem)))
        assert plan is not None
        self._work += work
        self._seconds += sum(launch.seconds for launch in plan.launches)
        plan, shares = counting_failures(plan, task, candidate), {False: 1}
        if problem.site is HOST:
            handover = machine(self._settings).handover
            launches = tuple(pace_by_work(launch, work, handover) for launch in plan.launches)
            threaded = at_least(maximum(0, *(minimum(x.threads, x.units) for x in launches)), 2)
            plan, shares = plan._replace(launches=launches), {True: threaded, False: 1 - threaded}
        for flag, calls in shares.items():
            totals = counters.tally(op.name, candidate.key.identifier, flag, True)
            self._tallies.append((totals, (calls, calls * problem.output.size)))
        self.prepared_steps.append(PreparedKernel(at_example, candidate, (totals, 0), plan))
        return plan

    @property
    def choosing_seconds(self) -> float:
        return SECONDS_PER_STEP * max(1, len(self.prepared_steps))

    @property
    def _improvable_share(self) -> float:
        """The share of the run time that choosing again could shorten."""
        seconds = {True: 0.0, False: 0.0}
        for plan in (prepared.plan for prepared in self.prepared_steps if prepared.plan):
            seconds[plan.serves_all_sizes] += sum(launch.seconds for launch in plan.launches)
        share = 1 - seconds[True] / (sum(seconds.values()) or 1)
        return max(share, _LEAST_IMPROVABLE_SHARE)

    def finish(self, picks: Sequence[int]) -> tuple[Formulas, tuple[Any, ...]]:
        """What a native program needs beside its launches. No guard may be recorded afterwards."""
        if self._seconds:
            growth = max(4.0, _LONG_CALL * self.choosing_seconds / self._seconds)
            limit = min(round(growth * example(self._work)), 2**62)
            self.symbols.require(limit - self._work, ">=")
        self.formulas = Formulas(self.symbols, picks)
        return self.formulas, tuple(self._tallies)

    def review(self, history: SizeHistory, sizes: Sizes, picks: tuple[int, ...]) -> BandReview:
        assert self.formulas is not None
        kernels = dict.fromkeys(prepared.candidate.key.label for prepared in self.prepared_steps)
        code, notes = self.formulas.as_bytes(), partial(_notes, self.symbols, [*kernels])
        cost = self.choosing_seconds / self._improvable_share
        return BandReview(history, sizes, picks, cost, code, notes)


def _notes(symbols: CallSymbols, kernels: Sequence[str]) -> tuple[str, ...]:
    named = ", ".join(f"{size} = {example(size)}" for size in symbols.sizes.values())
    # The guards that only say that the arrays keep their form would hide the others.
    guards = sorted((guard_text(g) for g in symbols.guards if g not in symbols.form), key=len)
    more = f"; and {len(guards) - _SHOWN_GUARDS} more" * (len(guards) > _SHOWN_GUARDS)
    return (
        f"Symbols, with the sizes that the program was chosen for: {named}.",
        f"Guards: {'; '.join(guards[:_SHOWN_GUARDS]) or 'none'}{more}.",
        f"Until this size has a program of its own, it runs on {', '.join(kernels)}.",
    )
