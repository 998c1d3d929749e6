"""The commands' output: tables for people, and JSON for programs."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_header=any(headers), show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def printable(name: str) -> str:
    """Escape a name read from a file, so that it cannot send control codes to the terminal."""
    return name if name.isprintable() else repr(name)


@contextmanager
def doing(what: str) -> Iterator[None]:
    """Show a status line on a terminal. No thread redraws it, as one would disturb timings."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield
        return
    with Live(Text(f"{what}..."), console=console, transient=True, auto_refresh=False):
        yield


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"
