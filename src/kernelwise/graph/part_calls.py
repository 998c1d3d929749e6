"""Reports and tuning for a model that runs as several functions, such as its regions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from kernelwise.dispatch.calls.call_steps import CallSteps
    from kernelwise.tuning.select.tuner import Progress


class PartCalls(NamedTuple):
    calls: Mapping[Any, tuple[Any, ...]]  # each part that runs, with its arguments
    notes: Sequence[str]

    def _joined(self, outlines: Sequence[CallSteps]) -> CallSteps:
        from kernelwise.dispatch.calls.call_steps import CallSteps, joined

        sizes = [
            note for part, values in self.calls.items() for note in part.size_notes(values, ())
        ]
        return joined(
            [CallSteps((), None, (*self.notes,)), *outlines, CallSteps((), None, (*sizes,))]
        )

    def outline(self) -> CallSteps:
        return self._joined([part.outline(values, ()) for part, values in self.calls.items()])

    def tune(self, deadline: float, progress: Progress) -> CallSteps:
        """Each part gets a share of the time that is left, by its number of steps."""
        weights = [len(part.steps(values, ())) + 1 for part, values in self.calls.items()]
        outlines = []
        for number, (part, values) in enumerate(self.calls.items()):
            progress(sum(weights[:number]) / sum(weights))
            seconds = (deadline - perf_counter()) * weights[number] / sum(weights[number:])
            outlines.append(part.tune_call(values, (), perf_counter() + seconds, lambda done: None))
            part.discard_stored(values, ())
            part.keep_exact(values, ())
        return self._joined(outlines)
