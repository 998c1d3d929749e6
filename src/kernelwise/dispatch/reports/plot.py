"""A chart of each kernel's speed over the problem's size."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from kernelwise.core.errors import ArgumentError
from kernelwise.dispatch.reports.report import Report


def plot(reports: Iterable[Report]) -> Any:
    """Chart what `tune` measured at several sizes. Returns a Matplotlib figure (extra `plot`)."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError(
            "plot needs Matplotlib: install kernelwise with its `plot` extra"
        ) from None
    steps = [step for report in reports for step in report.steps]
    speeds: dict[str, dict[float, float]] = {}
    for step in steps:
        for candidate in step.candidates:
            if candidate.measured and candidate.seconds:
                line = speeds.setdefault(candidate.kernel.label, {})  # at its best thread count
                speed = step.bytes / candidate.seconds / 1e9
                line[step.bytes] = max(line.get(step.bytes, 0), speed)
    if not speeds:
        raise ArgumentError("plot: the reports hold no measurement; make them with tune")
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for label, line in speeds.items():
        axes.plot(*zip(*sorted(line.items()), strict=True), marker="o", label=label)
    axes.set(xscale="log", xlabel="bytes read and written", ylabel="GB/s, measured", ylim=0)
    axes.set_title(", ".join(dict.fromkeys(step.op for step in steps)))
    axes.legend()
    return figure
