"""Places temporaries in one block of memory. Those that are never live together may share it."""

from collections.abc import Sequence

from kernelwise.graph.fusion import Step
from kernelwise.graph.views import Buffer

_ALIGNMENT = 64


def lifetimes(steps: Sequence[Step]) -> dict[Buffer, range]:
    """The steps during which each temporary is in use."""
    spans: dict[Buffer, range] = {}
    for time, step in enumerate(steps):
        for view in (*step.inputs, step.output):
            if view.buffer.role == "temporary":
                spans[view.buffer] = range(
                    spans.get(view.buffer, range(time, time)).start, time + 1
                )
    return spans


def place(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset, and the arena's size: largest first, each in the lowest gap."""
    spans = lifetimes(steps)
    taken: list[list[tuple[int, int]]] = [[] for _ in steps]
    offsets, total = {}, 0
    for buffer in sorted(spans, key=lambda buffer: -buffer.operand.nbytes):
        size = -(-buffer.operand.nbytes // _ALIGNMENT) * _ALIGNMENT
        offset = 0
        for start, end in sorted({block for time in spans[buffer] for block in taken[time]}):
            if start >= offset + size:
                break
            offset = max(offset, end)
        for time in spans[buffer]:
            taken[time].append((offset, offset + size))
        offsets[buffer], total = offset, max(total, offset + size)
    return offsets, total
