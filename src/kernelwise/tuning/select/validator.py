"""Decides which checks a user's kernel needs before it may serve, and records their results.

A kernel is compared with the op's reference. If the op has none, its first kernel that runs
without a fault is trusted, and becomes the baseline with which the others are compared.
"""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from time import perf_counter
from typing import Any

import numpy as np

from kernelwise.core.kernels.problem import UNKNOWN, Operand
from kernelwise.core.system import digests
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.ops.definition import NoReference
from kernelwise.tuning.measure import runners, spot_checks, tuning_arrays, validation
from kernelwise.tuning.measure.call_inputs import CallInputs
from kernelwise.tuning.select import candidates, kernel_status
from kernelwise.tuning.select.candidate_table import CandidateTable
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import ValidationResult
from kernelwise.tuning.task import Candidate, Task

# The outputs of users' ops are never stored, because a file could give a kernel a wrong size.
_outputs: BoundedCache[Hashable, Operand] = BoundedCache(4096)


class Validator:
    def __init__(self, table: CandidateTable, values: Sequence[Any] | None) -> None:
        self.table, self.task = table, table.task
        self.inputs = CallInputs(table.task, values)
        self._full_checker: validation.FullChecker | None = None
        self._spot_checker: spot_checks.SpotChecker | None = None
        self._baseline: Candidate | None = None

    def choice(self) -> Candidate:
        """The best-ranked candidate that passes validation, which is run as needed."""
        self._warn_of_failures()
        while ranked := self.table.ranked():
            if runners.in_tuning_run(self.task.op.name):  # the kernel being tuned calls its own op
                return next(
                    (candidate for candidate in ranked if candidate.skips_validation), ranked[0]
                )
            if self.table.is_validated(ranked[0]):
                return ranked[0]
            self.validate(ranked[0])
        raise candidates.no_kernel_error(self.task.problem, self.table.all_candidates())

    def may_run(self, candidate: Candidate) -> bool:
        """Whether it has passed validation, which is run if it has neither passed nor failed."""
        table = self.table
        return table.is_validated(candidate) or (
            not table.fault(candidate) and self.validate(candidate)
        )

    def validate_unchecked(self, deadline: float) -> None:
        """To speed up start-up, a candidate with a stored result waits until it is wanted."""
        for candidate in self.table.ranked():
            if perf_counter() < deadline and not self.table.validation_result(candidate):
                self.may_run(candidate)

    def validate(self, candidate: Candidate) -> bool:
        """Checks a user's kernel on this call and small versions of it, even if it has failed."""
        table, site = self.table, self.task.problem.site
        site.require_no_capture(f"validate {candidate.key}; call it before the capture")
        kernel_status.faults.discard(table.kind_key(candidate))
        with runners.tuning_runs(self.task.op.name):
            if self._may_skip_full_check(candidate) and self._spot_check(candidate):
                kernel_status.passed.put(table.case_key(candidate), True)
            elif not kernel_status.faults.get(table.kind_key(candidate)):
                self._full_check(candidate)
        self._warn_of_failures()
        return table.is_validated(candidate)

    def learn_output(self) -> None:
        """Sets the output's shape and dtype, for which a user's op runs once in each process."""
        problem = self.task.problem
        if problem.output is not UNKNOWN:
            return
        if known := _outputs.get(key := self._output_key()):
            problem.output = known
            return
        with runners.tuning_runs(self.task.op.name):
            result = self._oracle(self.task, self.inputs.full)
            if result is None:
                allocating = (c for c in self._kernels() if not runners.needs_output(self.task, c))
                self._baseline = next(allocating, None)
                result, self._baseline = self._oracle(self.task, self.inputs.full), None
        # With no result to go by, a kernel that takes `out` gets one like its first input.
        like = problem.inputs[0] if result is None else result
        problem.output = _outputs.put(key, Operand(like.dtype, like.shape))

    def _output_key(self) -> Hashable:
        op, problem, _ = self.task
        shapes = spot_checks.shapes_of(self.task)
        return op.code, self.table.record.key, shapes, digests.digest(dict(problem.options))

    def _kernels(self) -> list[Candidate]:
        """The eligible candidates but the reference, in the order of registration."""
        return [c for c in self.table.all_candidates() if not c.rejected and c.kernel]

    def _accepts(self, candidate: Candidate, task: Task) -> bool:
        """It accepts the call, for which it was listed. A small task must be checked anew."""
        assert candidate.kernel is not None
        is_the_call = task.problem is self.task.problem
        return is_the_call or candidates.rejection(task.op, candidate.kernel, task.problem) is None

    def _oracle(self, task: Task, values: Sequence[Any]) -> np.ndarray | None:
        """The expected result: the reference's, else the baseline's, else None."""
        (op, problem, _), full, baseline = task, self.task.problem, self._baseline
        if op.has_reference(full):
            with suppress(NoReference):
                return np.asarray(validation.run_reference(task, values))
            self.table.refresh_candidates()
        if baseline is None or not self._accepts(baseline, task):
            return None
        if (with_output := runners.needs_output(task, baseline)) and problem.output is UNKNOWN:
            # A small task's output is known only if the call's has the shape of its first input.
            if full.output.shape != full.inputs[0].shape:
                return None
            problem.output = Operand(full.output.dtype, problem.inputs[0].shape)
        copies = tuning_arrays.OperandCopies(task, values, with_output)
        run = runners.host_runner(task._replace(allocates=copies.output is None), baseline)
        return validation.as_result(op.name, run(*copies.operands))

    def _may_skip_full_check(self, candidate: Candidate) -> bool:
        """A stored pass replaces the full check, unless the call is small enough to repeat it."""
        stored = self.table.validation_result(candidate)
        size = sum(array.size for array in self.task.problem.arrays)
        return stored is not None and stored.fault is None and size > spot_checks.SMALL_ELEMENTS

    def _spot_check(self, candidate: Candidate) -> bool:
        """Whether it passed on small inputs. It has not if it accepts none of them."""
        kind, accepts = self.table.kind_key(candidate), partial(self._accepts, candidate)
        for group in spot_checks.small_tasks(self.task, self.inputs, accepts):
            if kernel_status.passed.get(key := (kind, *map(spot_checks.shapes_of, group))):
                return True
            if self._spot_checker is None:
                self._spot_checker = spot_checks.SpotChecker(self.task, self.inputs, self._oracle)
            try:
                if sum(self._spot_checker.run(candidate, small, accepts) for small in group):
                    return kernel_status.passed.put(key, True)
            except runners.WrongResult as fault:
                kernel_status.faults.put(kind, str(fault))
                record_files.invalidate_choices()  # it may be serving other sizes
                break
        return False

    def _prepare_full_checker(self) -> validation.FullChecker:
        if self._full_checker is None:
            unknown = self.task.problem.output is UNKNOWN
            checker = validation.FullChecker(self.task, self.inputs.full, self._oracle)
            checker.cases()
            self._full_checker = checker
            if unknown and self.task.problem.output is not UNKNOWN:
                _outputs.put(self._output_key(), self.task.problem.output)
        return self._full_checker

    def _full_check(self, candidate: Candidate) -> None:
        """Compares it with the reference or an earlier kernel, or else tries it as the baseline."""
        self._prepare_full_checker()  # only running the reference shows whether there is one
        possible_baselines = []
        if not self.task.op.has_reference(self.task.problem) and self._baseline is None:
            self.learn_output()
            possible_baselines = self._kernels()
            self._pick_baseline(takewhile(lambda c: c != candidate, possible_baselines))
        if self._baseline is None and candidate in possible_baselines:
            self._pick_baseline([candidate])
        else:
            self._check_and_store(candidate, trusted=False)

    def _pick_baseline(self, among: Iterable[Candidate]) -> None:
        for candidate in among:
            if self.table.is_validated(candidate) or self._check_and_store(candidate, trusted=True):
                self._baseline, self._full_checker, self._spot_checker = candidate, None, None
                break

    def _check_and_store(self, candidate: Candidate, trusted: bool) -> bool:
        table, checker = self.table, self._prepare_full_checker()
        kind, (fault, seconds) = table.kind_key(candidate), checker.run(candidate)
        if not trusted:
            self._spot_check(candidate)
        # A spot check's fault is not stored, as it would outlast a fix that no digest detects.
        if spot_fault := kernel_status.faults.get(kind):
            kernel_status.faults.put(
                kind, f"{fault}, on {self.task.problem}" if fault else spot_fault
            )
            return False
        trusted = trusted and not (candidate.kernel and candidate.kernel.check)
        stored = table.validation_result(candidate)
        if stored is None or (stored.fault, stored.trusted) != (fault, trusted):
            subject = (*candidate.name, table.case, table.code_of(candidate))
            timings = (seconds, checker.oracle_seconds, table.record.now())
            record_files.save(table.record, [ValidationResult(*subject, fault, trusted, *timings)])
        return kernel_status.passed.put(table.case_key(candidate), fault is None)

    def _warn_of_failures(self) -> None:
        for candidate in self.table.failed():
            assert candidate.kernel is not None
            kernel_status.warn_once(candidate.kernel, self.table.fault(candidate) or "")
