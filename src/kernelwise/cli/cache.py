"""`kernelwise cache` shows, exports, imports and clears what is stored on disk."""

import shutil
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelwise.cli.info import gpus
from kernelwise.cli.output import JsonFlag, print_json, print_table, printable, size_text
from kernelwise.core.arrays.devices import HOST
from kernelwise.core.errors import ArgumentError
from kernelwise.core.system.files import cache_folder
from kernelwise.dispatch.reports.tables import duration
from kernelwise.graph.layout.planner import RECORD_OP
from kernelwise.runtime import object_cache
from kernelwise.tuning.store import record_files, transfer
from kernelwise.tuning.store.records import Record

app = typer.Typer(
    help="Show, move or clear tuning results and compiled kernels.", no_args_is_help=True
)


def _describe_layout_record(size: tuple[int, ...], steps: str) -> str:
    """Summarise a graph's record: its rounded-up input extents, and each step's `read>written`."""
    written = Counter(step.partition(">")[2] or "as written" for step in steps.split())
    layouts = ", ".join(f"{count} {layout}" for layout, count in written.most_common())
    return f"{RECORD_OP}(inputs up to {list(size)}; {written.total()} steps: {layouts})"


def _winners(record: Record) -> list[dict[str, Any]]:
    key, rankings = record.key, record.rankings.values()
    found = [record.measurements.get((r.metric, *r.order[0])) for r in rankings if r.order]
    return [
        {
            "op": key.op,
            "problem": _describe_layout_record(key.size, won.problem)
            if key.op == RECORD_OP
            else won.problem,
            "strategy": won.metric,
            "kernel": won.kernel,
            "threads": won.threads,
            "seconds": won.seconds,
        }
        for won in filter(None, found)
    ]


@app.command()
def show(as_json: JsonFlag = False) -> None:
    """Show the stored winners for this kind of machine, and what else the cache holds."""
    records, sizes = record_files.all_records(), []
    with suppress(OSError):
        sizes = [path.stat().st_size for path in object_cache.folder().glob("*.o")]
    here = {HOST.fingerprint, *(gpu["fingerprint"] for gpu in gpus()[0])}
    ours = [record for record in records if record.key.machine in here]
    winners = sorted(
        (winner for record in ours for winner in _winners(record)), key=lambda w: w["problem"]
    )
    foreign = len(records) - len(ours)
    if as_json:
        counts = {
            "records": len(ours),
            "other_machines_records": foreign,
            "compiled_kernels": len(sizes),
            "compiled_bytes": sum(sizes),
        }
        print_json({"cache_folder": str(cache_folder()), **counts, "winners": winners})
        return
    print(f"{cache_folder()}: {len(sizes)} compiled kernels ({size_text(sum(sizes))}),", end=" ")
    print(f"{len(ours)} tuning records for this kind of machine and {foreign} for others")
    if winners:
        columns = ["problem", "strategy", "kernel", "threads"]
        rows = [
            [*(printable(str(winner[name])) for name in columns), duration(winner["seconds"])]
            for winner in winners
        ]
        print_table([*columns, "measured"], rows)


@app.command("export")
def export_records(file: Annotated[Path, typer.Argument(help="The JSON file to write.")]) -> None:
    """Write all tuning records to one file."""
    print(f"exported {transfer.export_tuning(file)} records to {file}")


@app.command("import")
def import_records(
    file: Annotated[Path, typer.Argument(help="A file from `cache export`.")],
) -> None:
    """Merge a file of tuning records into the store."""
    with warnings.catch_warnings(record=True, action="always") as unsaved:
        count = transfer.import_tuning(file)
    if unsaved:  # they would be lost when this process ends
        raise ArgumentError(f"nothing was imported: {record_files.folder()} cannot be written")
    print(f"imported {count} records from {file}")


@app.command()
def clear() -> None:
    """Delete all tuning records and compiled kernels."""
    record_files.clear()
    for folder in (record_files.folder(), object_cache.folder()):
        if folder.exists():
            shutil.rmtree(folder)
    print(f"cleared {cache_folder()}")
