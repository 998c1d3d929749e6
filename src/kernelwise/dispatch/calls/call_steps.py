"""The steps of a call, as `explain` and `tune` get them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelwise.tuning.task import Task


class CallStep(NamedTuple):
    """One step of a call, with what a report shows about it."""

    task: Task
    values: Sequence[Any] | None  # its inputs' values, if they exist before the call
    name: str
    fused: tuple[str, ...] = ()
    input_layouts: tuple[str | None, ...] = ()
    layout: str | None = None
    converts: bool = False  # it only changes a layout
    sources: tuple[int, ...] = ()  # the steps whose results it reads


class CallSteps(NamedTuple):
    """The steps of a call, from which `explain` and `tune` make a report."""

    steps: Sequence[CallStep]
    as_written: Sequence[Task] | None = None  # the tasks without layout planning, if it ran
    notes: tuple[str, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()  # that the call sets for itself


def joined(calls: Sequence[CallSteps]) -> CallSteps:
    """The steps of several calls that run one after another."""
    steps, as_written = list[CallStep](), list[Task]()
    for call in calls:
        start = len(steps)
        steps += [x._replace(sources=tuple(start + n for n in x.sources)) for x in call.steps]
        as_written += call.as_written or [step.task for step in call.steps]
    notes = dict.fromkeys(note for call in calls for note in call.notes)
    return CallSteps(steps, as_written if any(x.as_written for x in calls) else None, (*notes,))
