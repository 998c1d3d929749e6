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
from kernelwise.core.system.cache_folder import is_trusted
from kernelwise.core.system.files import cache_folder
from kernelwise.dispatch.reports.tables import duration
from kernelwise.graph.layout.planner import RECORD_OP
from kernelwise.runtime import cache_writer, object_cache, program_cache
from kernelwise.tuning.store import record_files, transfer
from kernelwise.tuning.store.records import Record

app = typer.Typer(
    help="Show, move or clear tuning results, programs and kernels.", no_args_is_help=True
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


def _programs() -> tuple[list[dict[str, Any]], int]:
    """Each stored program or model, and all their bytes. An array that two share counts once."""
    entries, arrays = cache_writer.listing(program_cache.folder())
    sizes = {name: status.st_size for name, status in arrays.items()}
    listed = [
        {"name": entry.label, "bytes": entry.size + sum(sizes.get(n, 0) for n in set(entry.files))}
        for entry in entries
        if entry.label
    ]
    total = sum(entry.size for entry in entries) + sum(sizes.values())
    return sorted(listed, key=lambda program: program["name"]), total


@app.command()
def show(as_json: JsonFlag = False) -> None:
    """Show the stored programs, and the tuning's winners for this kind of machine."""
    records, sizes = record_files.all_records(), []
    with suppress(OSError):
        sizes = [path.stat().st_size for path in object_cache.folder().glob("*.o")]
    here = {HOST.fingerprint, *(gpu["fingerprint"] for gpu in gpus()[0])}
    ours = [record for record in records if record.key.machine in here]
    winners = sorted(
        (winner for record in ours for winner in _winners(record)), key=lambda w: w["problem"]
    )
    foreign, (programs, program_bytes) = len(records) - len(ours), _programs()
    if as_json:
        counts = {
            "records": len(ours),
            "other_machines_records": foreign,
            "compiled_kernels": len(sizes),
            "compiled_bytes": sum(sizes),
            "program_bytes": program_bytes,
            "max_program_bytes": program_cache.max_bytes(),
            "programs": programs,
        }
        print_json({"cache_folder": str(cache_folder()), **counts, "winners": winners})
        return
    print(f"{cache_folder()}: {len(sizes)} compiled kernels ({size_text(sum(sizes))}),", end=" ")
    print(f"{len(ours)} tuning records for this kind of machine and {foreign} for others")
    if not is_trusted(program_cache.FOLDER):
        print("Other users can write to this folder, so no code is read from it.")
    if programs:
        limit = size_text(program_cache.max_bytes())
        print(f"Programs and models take {size_text(program_bytes)} of {limit}, and share weights:")
        rows = [[printable(each["name"]), size_text(each["bytes"])] for each in programs]
        print_table(["program", "size"], rows)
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
    """Delete all tuning records, programs and compiled kernels."""
    cache_writer.flush()
    record_files.clear()
    for folder in (record_files.folder(), object_cache.folder(), Path(program_cache.folder())):
        if folder.exists():
            shutil.rmtree(folder)
    print(f"cleared {cache_folder()}")
