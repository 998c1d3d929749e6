"""Places temporaries in one block of memory. Those that are never live together may share it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import example, is_symbolic, maximum
from kernelwise.graph.lower.views import Buffer

_ALIGNMENT = 64
_FAN = 16  # a period of time is one step, or this many shorter periods

Period = tuple[int, int]  # its length in steps, and its number among those of that length


def lifetimes(steps: Sequence[Sequence[Buffer]]) -> dict[Buffer, range]:
    """The steps during which each temporary is in use, given the buffers that each step uses."""
    spans: dict[Buffer, range] = {}
    for time, buffers in enumerate(steps):
        for buffer in buffers:
            if buffer.role == "temporary":
                spans[buffer] = range(spans.get(buffer, range(time, time)).start, time + 1)
    return spans


def _periods(span: range) -> Iterator[Period]:
    """The fewest periods that cover the span. A long lifetime then costs little to look up."""
    time = span.start
    while time < span.stop:
        length = 1
        while time % (length * _FAN) == 0 and time + length * _FAN <= span.stop:
            length *= _FAN
        yield length, time // length
        time += length


def _take(edges: list[int], start: int, end: int) -> None:
    """Mark bytes as taken. `edges` alternates between the starts and the ends of taken runs."""
    first, last = bisect_left(edges, start), bisect_right(edges, end)
    edges[first:last] = (start, end)[first % 2 : 2 - last % 2]


def _is_free(edges: list[int], start: int, end: int) -> bool:
    after = bisect_right(edges, start)
    return after % 2 == 0 and (after == len(edges) or edges[after] >= end)


def _packed(spans: dict[Buffer, range], sizes: dict[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """Place the largest first, each in the lowest gap."""
    periods = {buffer: list(_periods(span)) for buffer, span in spans.items()}
    lengths = {length for own in periods.values() for length, _ in own} - {1}
    # What is taken at some time in each period, and what is taken for all of it.
    sometime: dict[Period, list[int]] = defaultdict(list)
    throughout: dict[Period, list[int]] = defaultdict(list)
    offsets, total = {}, 0
    for buffer in sorted(spans, key=lambda buffer: -sizes[buffer]):
        size, span = sizes[buffer], spans[buffer]
        around = [(length, time // length) for length in lengths for time in (span[0], span[-1])]
        lists = [sometime[period] for period in periods[buffer]]
        taken = lists + [throughout[period] for period in around]
        offset = 0
        for start, end in sorted([(e[n], e[n + 1]) for e in taken for n in range(0, len(e), 2)]):
            if start >= offset + size:
                break
            offset = max(offset, end)
        if lengths:
            lists += [sometime[period] for period in around]
            lists += [throughout[period] for period in periods[buffer] if period[0] > 1]
        for edges in lists if size else ():
            _take(edges, offset, offset + size)
        offsets[buffer], total = offset, max(total, offset + size)
    return offsets, total


def _in_slots(
    spans: dict[Buffer, range], sizes: dict[Buffer, int]
) -> tuple[dict[Buffer, int], int]:
    """Place buffers of symbolic size. Each takes a whole slot, as long as its longest tenant.

    Gaps that fit at the example may not fit other sizes, but slots never overlap.
    """
    tenants: list[list[Buffer]] = []
    taken: list[list[int]] = []  # the steps during which each slot is in use
    for buffer in sorted(spans, key=lambda buffer: -example(sizes[buffer])):
        start, stop = spans[buffer].start, spans[buffer].stop
        free = (n for n, edges in enumerate(taken) if _is_free(edges, start, stop))
        if (slot := next(free, len(taken))) == len(taken):
            tenants.append([])
            taken.append([])
        tenants[slot].append(buffer)
        _take(taken[slot], start, stop)
    offsets, total = dict[Buffer, int](), 0
    for own in tenants:
        offsets |= dict.fromkeys(own, total)
        total += maximum(*(sizes[buffer] for buffer in own))
    return offsets, total


def place(steps: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset, and the arena's size."""
    spans = lifetimes(steps)
    sizes = {buffer: ceil_div(buffer.operand.nbytes, _ALIGNMENT) * _ALIGNMENT for buffer in spans}
    return (_in_slots if is_symbolic(*sizes.values()) else _packed)(spans, sizes)
