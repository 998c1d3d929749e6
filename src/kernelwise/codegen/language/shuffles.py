"""Moving elements between memory order and lane order.

x86 shuffles cheaply only within 16-byte segments of a register, but loads a segment into any place
of one for free. So segments are put where they belong by loads, and only then shuffled.
AVX-512 also permutes two whole registers at once; bytes only with its VBMI extension.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from kernelwise.codegen.language.values import Builder, Pointer, Value
from kernelwise.core.system import hardware

SEGMENT_BYTES = 16


def transpose_segments(vectors: Sequence[Value]) -> list[Value]:
    """Transpose the square that each segment forms with the same segment of the other vectors."""
    side, lanes = len(vectors), vectors[0].lanes
    half = side // 2

    def interleaved(offset: int) -> list[int]:
        starts = range(0, lanes, side)
        return [
            s + offset + i + source for s in starts for i in range(half) for source in (0, lanes)
        ]

    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle(interleaved(offset), b) for a, b in pairs for offset in (0, half)]
    return list(vectors)


def load_transposed(lines: Sequence[Pointer], side: int) -> list[Value]:
    """Vector `i` holds element `i` of every line, for `side` elements. `side` divides the lines."""
    k = lines[0].k
    return transpose_segments(
        [k.join([line.load(0, side) for line in lines[i::side]]) for i in range(side)]
    )


def every_other(lanes: int, itemsize: int) -> list[int]:
    """The even lanes of two vectors, in an order that takes none out of its segment."""
    segment = max(2, min(lanes, SEGMENT_BYTES // itemsize))
    starts = [first + second for first in range(0, lanes, segment) for second in (0, lanes)]
    return [start + lane for start in starts for lane in range(0, segment, 2)]


def select_lanes(sources: Sequence[Value], picks: Sequence[tuple[int, int]]) -> Value:
    """The vector whose lanes are the given (source, lane) of equally wide sources."""
    width = sources[0].lanes
    used = sorted({source for source, _ in picks})
    if len(used) <= 2:
        lanes = [lane + width * used.index(source) for source, lane in picks]
        return sources[used[0]].shuffle(lanes, sources[used[1]] if len(used) == 2 else None)
    result = None
    for start in range(0, len(used), 2):
        pair = used[start : start + 2]
        taken = [lane + width * pair.index(s) if s in pair else None for s, lane in picks]
        part = sources[pair[0]].shuffle(taken, sources[pair[1]] if len(pair) == 2 else None)
        blend = [i if pick is None else i + len(picks) for i, pick in enumerate(taken)]
        result = part if result is None else result.shuffle(blend, part)
    assert result is not None
    return result


class Run(NamedTuple):
    """Memory that may be read: the elements `first` to `last` from a pointer."""

    pointer: Pointer
    first: int
    last: int


class Gatherer:
    """Builds vectors from elements at offsets known when generating, sharing loads among them."""

    def __init__(self, k: Builder, runs: dict[Hashable, Run]) -> None:
        self._k = k
        self._runs = runs
        self._loaded: dict[Hashable, Value] = {}
        itemsize = next(iter(runs.values())).pointer.dtype.itemsize
        self._segment = SEGMENT_BYTES // itemsize
        self._across_segments = k.isa.vector_bytes == 64 and (
            itemsize > 1 or "avx512vbmi" in hardware.host().features
        )

    def gather(self, elements: Sequence[tuple[Hashable, int]]) -> Value:
        """The vector of the given (run, offset); one lane if they are all the same."""
        run, start = elements[0]
        if len(set(elements)) == 1:
            return self._load(run, start, 1)
        if list(elements) == [(run, start + i) for i in range(len(elements))]:
            return self._load(run, start, len(elements))
        register = self._k.lanes(self._runs[run].pointer.dtype)
        if len(elements) > register:
            parts = [elements[i : i + register] for i in range(0, len(elements), register)]
            return self._k.join([self.gather(part).spread(register) for part in parts])
        shortest = min(self._runs[run].last - self._runs[run].first + 1 for run, _ in elements)
        if len(elements) == register <= shortest and self._across_segments:
            return self._from_windows(elements, register, register)
        window = min(self._segment, 1 << shortest.bit_length() - 1)
        if window == 1 or (window < self._segment and len(elements) > self._segment):
            return self._k.join([self._load(run, offset, 1) for run, offset in elements])
        return self._from_windows(elements, window, self._segment)

    def _load(self, run: Hashable, offset: int, lanes: int) -> Value:
        key = (run, offset, lanes)
        if key not in self._loaded:
            self._loaded[key] = self._runs[run].pointer.load(offset, lanes)
        return self._loaded[key]

    def _window_start(self, run: Hashable, offset: int, window: int) -> int:
        _, first, last = self._runs[run]
        return min(offset - (offset - first) % window, last + 1 - window)

    def _from_windows(
        self, elements: Sequence[tuple[Hashable, int]], window: int, segment: int
    ) -> Value:
        """Source `n` holds, in each segment, the `n`th window of memory that the segment needs."""
        needed: list[list[tuple[Hashable, int]]] = []
        picks = []
        for lane, (run, offset) in enumerate(elements):
            if lane % segment == 0:
                needed.append([])
            start = self._window_start(run, offset, window)
            if (run, start) not in needed[-1]:
                needed[-1].append((run, start))
            picks.append(
                (needed[-1].index((run, start)), (len(needed) - 1) * window + offset - start)
            )
        sources = []
        for n in range(max(map(len, needed))):
            key = tuple(windows[min(n, len(windows) - 1)] for windows in needed)
            if key not in self._loaded:
                self._loaded[key] = self._k.join(
                    [self._load(run, start, window) for run, start in key]
                ).pinned()
            sources.append(self._loaded[key])
        return select_lanes(sources, picks)
