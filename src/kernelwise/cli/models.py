"""`kernelwise run`, `explain` and `tune`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import typer

from kernelwise.cli import array_files, compare_onnxruntime
from kernelwise.cli.model_inputs import InputOptions, ShapeOptions, feed_for
from kernelwise.cli.output import JsonFlag, doing, print_json, print_table, printable
from kernelwise.core import settings
from kernelwise.core.errors import ArgumentError
from kernelwise.dispatch import explain as reporting
from kernelwise.dispatch.reports.report import Report, Step
from kernelwise.dispatch.reports.tables import duration
from kernelwise.onnx import load_onnx

if TYPE_CHECKING:
    from kernelwise.frontends.onnx.model import Model

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="The .onnx file.")]

TUNING_SECONDS = 30.0
_REPORT_FIELDS = ("seconds", "conversion_seconds", "gain", "notes")
_STEP_FIELDS = (
    "op",
    "fused",
    "threads",
    "seconds",
    "measured",
    "layout",
    "input_layouts",
    "sources",
)


def load_model(path: Path) -> Model:
    with doing("Loading the model"):
        return load_onnx(path)


def _print_run(facts: Mapping[str, Any]) -> None:
    compared = facts.get("comparison")

    def cells(output: Mapping[str, Any]) -> list[str]:
        row = [printable(output["name"]), f"{output['dtype']}{output['shape']}"]
        row += [output["saved_as"]] if "saved_as" in output else []
        if compared:
            found = output["difference"]
            row += ["not finite" if found is None else f"{found:.1e}"]
            row += ["agrees" if output["agrees"] else "DIFFERS"]
        return row

    headers = ["output", "array", *["saved as"] * ("saved_as" in facts["outputs"][0])]
    headers += ["difference / scale", ""] if compared else []
    print_table(headers, map(cells, facts["outputs"]))
    if facts["made_up_inputs"]:
        print(f"Made-up values for {', '.join(map(printable, facts['made_up_inputs']))}.")
    first, load = duration(facts["first_run_seconds"]), duration(facts["load_seconds"])
    print(f"Loaded in {load}; the first run, with planning and compiling, took {first}.")
    if compared:
        print(
            f"Measured on {compared['threads']} threads: kernelwise "
            f"{duration(compared['seconds'])}, ONNX Runtime {compared['onnxruntime_version']} "
            f"{duration(compared['onnxruntime_seconds'])}; {compared['speedup']:.2f}x its speed."
        )


def _compare(
    path: Path, model: Model, feed: dict[str, np.ndarray], results: list[Any], facts: dict[str, Any]
) -> None:
    with doing("Timing against ONNX Runtime"):
        peer = compare_onnxruntime.Peer(path, feed)
        ours, theirs = compare_onnxruntime.seconds_of([lambda: model.run(None, feed), peer.run])
    for output, pair in zip(facts["outputs"], zip(results, peer.outputs, strict=True), strict=True):
        output.update(compare_onnxruntime.agreement(*pair))
    facts["comparison"] = {
        "onnxruntime_version": peer.version,
        "threads": settings.current().threads,
        "agrees": all(output["agrees"] for output in facts["outputs"]),
        "seconds": ours,
        "onnxruntime_seconds": theirs,
        "speedup": theirs / ours,
    }


def run(
    path: ModelFile,
    files: InputOptions = None,
    shapes: ShapeOptions = None,
    output: Annotated[
        Path | None, typer.Option(help="The .npz file to write, or .npy for one output.")
    ] = None,
    compare: Annotated[
        bool,
        typer.Option(
            "--compare",
            help="Check the outputs and the time against ONNX Runtime; status 1 if they differ.",
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run an ONNX model."""
    start = perf_counter()
    model = load_model(path)
    load_seconds, names = perf_counter() - start, [port.name for port in model.get_outputs()]
    feed, made_up = feed_for(model, files, shapes, random_if_fixed=compare)
    with ExitStack() as stack:
        if output is not None:
            suffix = output.suffix.lower()
            if suffix != ".npz" and (suffix != ".npy" or len(names) > 1):
                raise ArgumentError(f"--output {output} must end in .npz, or .npy for one output")
            # Opened now, so that a bad place is found before the work is done.
            file = stack.enter_context(array_files.writing(output))
        start = perf_counter()
        with doing("Planning and compiling"):
            results = model.run(None, feed)
        facts: dict[str, Any] = {
            "outputs": [
                {"name": name, "dtype": str(x.dtype), "shape": list(x.shape)}
                for name, x in zip(names, results, strict=True)
            ],
            "made_up_inputs": made_up,
            "load_seconds": load_seconds,
            "first_run_seconds": perf_counter() - start,
        }
        if compare:
            _compare(path, model, feed, results, facts)
        if output is not None and suffix == ".npy":
            array_files.write_array(file, results[0])
        elif output is not None:
            keys = array_files.write_archive(file, names, results)
            for described, key in zip(facts["outputs"], keys, strict=True):
                described["saved_as"] = key
    (print_json if as_json else _print_run)(facts)
    if compare and not facts["comparison"]["agrees"]:
        sys.exit("kernelwise: the outputs differ from ONNX Runtime's")


def _step_facts(step: Step) -> dict[str, Any]:
    return {name: getattr(step, name) for name in _STEP_FIELDS} | {
        "problem": str(step.problem),
        "kernel": step.kernel.identifier,
        "candidates": [vars(c) | {"kernel": c.kernel.identifier} for c in step.candidates],
    }


def _print_report(report: Report, as_json: bool) -> None:
    if not as_json:
        print(report)
        return
    converting = set(map(id, report.conversions))
    print_json(
        {name: getattr(report, name) for name in _REPORT_FIELDS}
        | {
            "steps": [*map(_step_facts, report.steps)],
            "conversions": [at for at, step in enumerate(report.steps) if id(step) in converting],
        }
    )


def explain(
    path: ModelFile,
    files: InputOptions = None,
    shapes: ShapeOptions = None,
    drawing: Annotated[
        Literal["dot", "mermaid"] | None,
        typer.Option("--format", help="Print the steps as a graph.", case_sensitive=False),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show an ONNX model's steps, and the kernel that each would run on. It measures nothing."""
    if drawing and as_json:
        raise ArgumentError("--format and --json cannot be used together")
    model = load_model(path)
    feed, _ = feed_for(model, files, shapes, random_if_fixed=True)
    with doing("Planning"):
        report = reporting.explain(model, *feed.values())
    if drawing:
        print(report.to_dot() if drawing == "dot" else report.to_mermaid())
    else:
        _print_report(report, as_json)


def tune(
    path: ModelFile,
    files: InputOptions = None,
    shapes: ShapeOptions = None,
    budget: Annotated[float, typer.Option(help="The most seconds to spend.")] = TUNING_SECONDS,
    as_json: JsonFlag = False,
) -> None:
    """Measure the kernels for an ONNX model's steps, and store the winners."""
    with settings.config(budget=budget):
        model = load_model(path)
        feed, _ = feed_for(model, files, shapes, random_if_fixed=True)
        if not sys.stderr.isatty():  # where there is no bar
            print(f"Tuning {model.__name__} for up to {budget:g} s.", file=sys.stderr)
        report = reporting.tune(model, *feed.values())
    _print_report(report, as_json)
