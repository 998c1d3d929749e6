"""Exports and imports tuning records as one JSON file, to carry them between machines."""

import json
import os
import warnings
from pathlib import Path

from kernelwise.core.errors import ArgumentError
from kernelwise.core.system.files import atomic_replace, replaceable, trim_folder
from kernelwise.runtime import cache_writer
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import FORMAT, Record

_MARK = "kernelwise tuning"


def export_tuning(path: str | os.PathLike[str]) -> int:
    """Write every stored record, other machines' too, to one file. Returns how many."""
    records = record_files.all_records()
    content = {"content": _MARK, "format": FORMAT, "records": [each.to_json() for each in records]}
    with atomic_replace(replaceable(Path(path))) as temporary:
        temporary.write_text(json.dumps(content, indent=1) + "\n")
    return len(records)


def _read(path: Path) -> list[Record]:
    content = path.read_bytes()
    try:
        data = json.loads(content)
        if not isinstance(data, dict) or data.get("content") != _MARK:
            raise ValueError("it was not written by export_tuning")
        if type(data.get("format")) is not int or data["format"] != FORMAT:
            raise ValueError(
                f"it has format {data.get('format')!r}, and this release reads format {FORMAT}"
            )
        if not isinstance(data.get("records"), list):
            raise ValueError("`records` is not a list")
        records = []
        for number, item in enumerate(data["records"], start=1):
            try:
                records.append(Record.from_json(item))
            except ValueError as error:
                raise ValueError(f"in record {number}, {error}") from None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not a usable tuning file: {error}") from None
    return records


def import_tuning(path: str | os.PathLike[str]) -> int:
    """Merge an exported file into the store; of two results the newer stays. Returns how many.

    Records of other kinds of machine are kept for export, and not used. A file with any fault
    changes nothing.
    """
    records = _read(Path(path))
    written = [record_files.save(record_files.load(each.key), each.rows()) for each in records]
    for machine in {record.key.machine for record in records}:
        trim_folder(record_files.folder() / machine, record_files.MAX_FILES, record_files.MAX_BYTES)
    cache_writer.discard_programs()
    record_files.invalidate_choices()
    if not all(written):
        warnings.warn(
            f"{record_files.folder()} cannot be written, so the import holds for this process only",
            stacklevel=2,
        )
    return len(records)
