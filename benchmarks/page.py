"""Puts the benchmarks' output in the manual, and makes the summary and its chart from that."""

import io
import re
import statistics
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE, CHART, README = ROOT / "docs/performance.md", ROOT / "docs/ratios.svg", ROOT / "README.md"
RESULTS = ROOT / "benchmarks/results.md"
# These are not in the summary, and each names the machine that it ran on.
_APART: tuple[str, ...] = (
    "attention",
    "encoders",
    "decoders",
    "padding",
    "quantised",
    "clients",
    "server",
)
_APART += ("jit_programs", "torch_compile", "many_cores", "peak", "planning", "tuning")
_COLOURS = {"Tuned": "#1f6fb4", "Untuned": "#e08a1e"}


def _marked(name: str) -> re.Pattern[str]:
    return re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def _file_of(name: str) -> Path:
    return PAGE if _marked(name).search(PAGE.read_text()) else RESULTS


def _put(path: Path, name: str, text: str) -> None:
    written, count = _marked(name).subn(lambda _: f"{text.strip()}\n", path.read_text(), count=1)
    assert count == 1, f"{path.name} has no place for {name}"
    path.write_text(written)


@contextmanager
def copied() -> Iterator[io.StringIO]:
    """What is printed within it is also kept."""
    shown = sys.stdout

    class Copied(io.StringIO):
        def write(self, text: str) -> int:
            print(text, end="", file=shown, flush=True)
            return super().write(text)

    with redirect_stdout(Copied()) as copy:
        yield copy


def _ratios(text: str) -> dict[str, list[float]]:
    """Of a family's listed and drawn cases together."""
    found: dict[str, list[float]] = {column: [] for column in _COLOURS}
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        headers, _, *rows = (line[2:-2].split(" | ") for line in table.splitlines())
        for column in found.keys() & headers:
            found[column] += [float(row[headers.index(column)].rstrip("×")) for row in rows]
    return found


def _draw(ratios: Mapping[str, Mapping[str, list[float]]]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    for row, columns in enumerate(ratios.values()):
        for shift, (column, values) in zip((-0.15, 0.15), columns.items(), strict=True):
            style = {"color": _COLOURS[column], "linestyle": "none"}
            label = None if row else column
            axes.plot(values, [row + shift] * len(values), ".", alpha=0.45, label=label, **style)
            axes.plot(statistics.geometric_mean(values), row + shift, "|", ms=14, mew=3, **style)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(
        xscale="log",
        xlabel="Speed over the best peer's. A dot is a case; a bar, the geometric mean.",
    )
    ticks = [0.5, 1, 1.5, 2, 3, 5, 10]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ratios"}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def _summary(ratios: Mapping[str, Mapping[str, list[float]]]) -> str:
    lines = ["| Family | Cases | Tuned | Worst | Untuned | Worst |", "|---|--:|--:|--:|--:|--:|"]
    for title, columns in ratios.items():
        cells = [
            f"{f(each):.2f}×" for each in columns.values() for f in (statistics.geometric_mean, min)
        ]
        lines.append(f"| {title} | {len(columns['Tuned'])} | {' | '.join(cells)} |")
    return "\n".join(lines)


def write(sections: Mapping[str, str], titles: Mapping[str, str]) -> None:
    """The summary and the chart take the other families from the results as they stand."""
    machine = sections["machine"].splitlines()[0]
    for name in sections.keys() & _APART:
        _put(_file_of(name), name, f"{machine}\n\n{sections[name].strip()}")
    together = {name: text for name, text in sections.items() if name not in _APART}
    if together.keys() == {"machine"}:
        return
    for name, text in together.items():
        _put(_file_of(name), name, text)
    text = RESULTS.read_text()
    ratios = {title: _ratios(_marked(name).findall(text)[0]) for name, title in titles.items()}
    for path in (PAGE, README):
        _put(path, "summary", _summary(ratios))
    _draw(ratios)


def write_summary(place: str, sections: Mapping[str, str], titles: Mapping[str, str]) -> None:
    """A run for a named CPU, or on another machine, leaves only its machine and its summary."""
    ratios = {title: _ratios(sections[name]) for name, title in titles.items() if name in sections}
    _put(PAGE, place, f"{sections['machine'].splitlines()[0]}\n\n{_summary(ratios)}")
