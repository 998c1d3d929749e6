"""Lists the modes that a step can run in, each with its cost here."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

from kernelwise.codegen.targets import channel_block
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.settings import Settings
from kernelwise.graph.layout import modes
from kernelwise.graph.layout.apply_layouts import conversions
from kernelwise.graph.layout.frames import Frames
from kernelwise.graph.layout.modes import AS_WRITTEN, Mode, Storages
from kernelwise.graph.layout.storage import Frame, Storage
from kernelwise.graph.lower.step_tasks import task_of
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import View
from kernelwise.tuning.select.contest import Contest
from kernelwise.tuning.task import Task

FAMILIES = ("channels first", "channels last", "blocked")
NO_KERNEL_SECONDS = 1e6  # finite, so that if nothing can run, the step itself reports why
_CHANGE = 1.005  # a layout other than the written one must gain this much


class Price(NamedTuple):
    seconds: float
    predicted: float | None  # what the model says, if `seconds` is a measurement


class Choice(NamedTuple):
    mode: Mode
    storages: Storages
    seconds: float
    families: frozenset[str]  # the single-layout plans that it may be part of
    pure: frozenset[str]  # those whose layout it both reads and writes


def _geometry(view: View) -> Hashable:
    """All but which buffer it is."""
    buffer, *within = view
    whole = buffer.operand
    return buffer.role, whole.shape, whole.strides, whole.kind, *within


def _walk(view: View) -> Hashable:
    """What a kernel's time depends on, which is not where in its buffer the view lies."""
    strides = tuple([s if n > 1 else 0 for n, s in zip(view.shape, view.strides, strict=True)])
    constant, aligned = view.buffer.role == "constant", view.offset % 16 == 0
    return constant, view.buffer.operand.kind, view.dtype, view.shape, strides, aligned


def _signature(step: Step) -> Hashable:
    return step.op, step.computation, *map(_geometry, step.views)


def family_layouts(frame: Frame) -> dict[str, Layout]:
    batch, spatial, block = "N" * ("N" in frame), modes.spatial_letters(frame), channel_block()
    names = f"{batch}C{spatial}", f"{batch}{spatial}C", f"{batch}C{spatial}{block}c"
    return dict(zip(FAMILIES, map(Layout, names), strict=True))


def price_of(task: Task, settings: Settings) -> Price:
    if not (best := Contest(task, settings).best()):
        return Price(NO_KERNEL_SECONDS, None)
    return Price(best.expected, None if best.expected == best.predicted else best.predicted)


def calibrated(prices: Sequence[Price]) -> list[float]:
    """Where the model was found to be off for a step, it is taken to be off in every layout."""
    errors = [seconds / predicted for seconds, predicted in prices if predicted and seconds]
    error = geometric_mean(errors or [1])
    return [seconds * (1 if predicted else error) for seconds, predicted in prices]


class Pricer:
    """Prices steps for one planning. A network repeats its layers, so each is priced once."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._prices: dict[Hashable, Price] = {}
        self._choices: dict[Hashable, list[Choice]] = {}

    def price(self, step: Step) -> Price:
        signature = step.op, step.computation, *map(_walk, step.views)
        if signature not in self._prices:
            self._prices[signature] = price_of(task_of(step, self._settings), self._settings)
        return self._prices[signature]

    def conversion(self, view: View, source: Storage | None, target: Storage | None) -> float:
        steps = conversions(view, source, target, (None, None))
        return sum(self.price(step).seconds for step, *_ in steps)

    def _modes(
        self, step: Step, frame: Frame, extra: Sequence[Layout]
    ) -> Iterator[tuple[Mode, set[str], set[str]]]:
        """Each with its `families`, and its `pure` ones."""
        named = family_layouts(frame)
        layouts = [
            *named.values(),
            *filter(None, (modes.in_letters(e, frame) for e in extra)),
            None,
        ]
        # A user's kernel is promised the layout that it is registered for, on both sides.
        alike = self._settings.registry.has_user_kernels(step.op.name)
        takes_argument = any(view.buffer.role == "input" for view in step.inputs)
        gives_result = step.output.buffer.role == "result"
        yield AS_WRITTEN, set(), set()
        for read, write in product(layouts, layouts):
            families = {name for name, layout in named.items() if layout == read}
            if read == write:
                yield Mode(read, write), families, families
            elif not alike:
                families = families if gives_result and write is None else set()
                yield Mode(read, write), families, set()
            if takes_argument and not alike:
                yield Mode(read, write, direct=True), families, set()

    def choices(
        self, step: Step, frames: Frames | None, hinted: Mode | None, extra: Sequence[Layout]
    ) -> list[Choice]:
        """`extra` are layouts to try beside the usual ones."""
        signature = _signature(step), frames, hinted
        if signature not in self._choices:
            everything = set(FAMILIES)
            if hinted is None and frames is not None and frames[0] is not None:
                offered = list(self._modes(step, frames[0], extra))
            else:
                offered = [(hinted or AS_WRITTEN, everything, everything)]
            self._choices[signature] = self._priced(step, frames, offered)
        return self._choices[signature]

    def _priced(
        self, step: Step, frames: Frames | None, offered: Sequence[tuple[Mode, set[str], set[str]]]
    ) -> list[Choice]:
        users = self._settings.registry.has_user_kernels(step.op.name)
        distinct: dict[Hashable, Choice] = {}
        for mode, families, pure in offered:
            if (storages := modes.storages(step, frames, mode)) is not None:
                key = (storages, mode.write if users else None)
                old = distinct.get(key, Choice(mode, storages, 0, frozenset(), frozenset()))
                distinct[key] = old._replace(families=old.families | families, pure=old.pure | pure)
        if len(distinct) == 1:
            return list(distinct.values())
        prices = []
        for choice in distinct.values():
            views = [*map(modes.seen_in, step.views, choice.storages)]
            prices.append(self.price(modes.posed(step, frames, choice.mode, views)))
        return [
            choice._replace(seconds=seconds * (1 if choice.mode == AS_WRITTEN else _CHANGE))
            for choice, seconds in zip(distinct.values(), calibrated(prices), strict=True)
        ]
