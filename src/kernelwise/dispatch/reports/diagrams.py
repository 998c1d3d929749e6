"""Draws a graph of steps in Graphviz's DOT or in Mermaid. No name is ever read as markup."""

from collections.abc import Sequence
from typing import NamedTuple


class Box(NamedTuple):
    lines: Sequence[str]
    result: str  # labels the arrows that leave it
    sources: Sequence[int]
    rounded: bool


def _escaped(text: str, entity: str) -> str:
    """Write special characters as numeric entities, which both languages show as plain text."""
    return "".join(c if c.isalnum() or c in " +,.=_" else entity.format(ord(c)) for c in text)


def dot(name: str, boxes: Sequence[Box]) -> str:
    def quoted(*lines: str) -> str:
        escaped = [_escaped(line.replace("\\", "\\\\"), "&#{};") for line in lines]
        return '"' + "\\n".join(escaped) + '"'

    lines = [f"digraph {quoted(name)} {{"]
    for number, box in enumerate(boxes):
        shape = "ellipse" if box.rounded else "box"
        lines.append(f"  step{number} [shape={shape}, label={quoted(*box.lines)}];")
        for source in box.sources:
            lines.append(f"  step{source} -> step{number} [label={quoted(boxes[source].result)}];")
    return "\n".join([*lines, "}"])


def mermaid(boxes: Sequence[Box]) -> str:
    def quoted(*lines: str) -> str:
        return '"' + "<br>".join(_escaped(line, "#{};") for line in lines) + '"'

    lines = ["flowchart TD"]
    for number, box in enumerate(boxes):
        label = f"[{quoted(*box.lines)}]"
        lines.append(f"  step{number}({label})" if box.rounded else f"  step{number}{label}")
        lines += [f"  step{n} -->|{quoted(boxes[n].result)}| step{number}" for n in box.sources]
    return "\n".join(lines)
