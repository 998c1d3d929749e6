"""Tables as plain text and as HTML, and the figures that go in them."""

import html
import io
from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """A table whose strings are all shown literally, never read as markup."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def text(self) -> str:
        from rich import box, table
        from rich.console import Console
        from rich.text import Text

        grid = table.Table(*self.headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in self.rows:
            grid.add_row(*map(Text, row))
        buffer = io.StringIO()
        Console(file=buffer, width=1000, color_system=None, force_jupyter=False).print(grid)
        lines = [self.title, *(buffer.getvalue().splitlines() if self.rows else ()), *self.notes]
        return "\n".join(line.rstrip() for line in lines if line.strip())

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            tagged = [f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells]
            return f"<tr>{''.join(tagged)}</tr>"

        body = row(self.headers, "th") + "".join(row(cells, "td") for cells in self.rows)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"<p><b>{html.escape(self.title)}</b></p><table>{body}</table>{notes}"


class Tabular:
    """A base class for results that display as tables, in a terminal or a notebook."""

    def _tables(self) -> list[Table]:
        raise NotImplementedError

    def __str__(self) -> str:
        return "\n\n".join(table.text() for table in self._tables())

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self._tables())


def duration(seconds: float) -> str:
    for unit, scale in (("ns", 1e9), ("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"
