"""Places temporaries in one block of memory. Those that are never live together may share it."""

from collections.abc import Sequence

from kernelwise.graph.views import Buffer

_ALIGNMENT = 64


def lifetimes(steps: Sequence[Sequence[Buffer]]) -> dict[Buffer, range]:
    """The steps during which each temporary is in use, given the buffers that each step uses."""
    spans: dict[Buffer, range] = {}
    for time, buffers in enumerate(steps):
        for buffer in buffers:
            if buffer.role == "temporary":
                spans[buffer] = range(spans.get(buffer, range(time, time)).start, time + 1)
    return spans


def place(steps: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, int], int]:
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
