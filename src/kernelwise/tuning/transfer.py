"""Carries tuning results between machines in one JSON file."""

import json
import os
import warnings
from pathlib import Path

from kernelwise.core.errors import ArgumentError
from kernelwise.core.files import replaceable, replacing, trim_folder
from kernelwise.tuning import store
from kernelwise.tuning.records import FORMAT, Record

_MARK = "kernelwise tuning"


def export_tuning(path: str | os.PathLike[str]) -> int:
    """Write every stored record, other machines' too, to one file. Returns how many."""
    records = store.everything()
    content = {
        "content": _MARK,
        "format": FORMAT,
        "records": [record.to_json() for record in records],
    }
    with replacing(replaceable(Path(path))) as temporary:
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
    written = [store.save(store.load(record.key), record.rows()) for record in records]
    for machine in {record.key.machine for record in records}:
        trim_folder(store.folder() / machine, store.MAX_FILES, store.MAX_BYTES)
    store.reconsider()
    if not all(written):
        warnings.warn(
            f"{store.folder()} cannot be written, so the import holds for this process only",
            stacklevel=2,
        )
    return len(records)
