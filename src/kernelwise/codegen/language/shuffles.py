"""Transposes and strided loads, built from contiguous loads and register shuffles.

x86 shuffles cheaply only within a 16-byte segment of a register, but loads into any segment for
free. So loads put each segment in its place, and shuffles then work within the segments.
AVX-512 also permutes two whole registers at once; for bytes, that needs its VBMI extension.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from kernelwise.codegen.language.values import Builder, Pointer, Value
from kernelwise.core.arrays.dtypes import float32, int32
from kernelwise.core.system import hardware

SEGMENT_BYTES = 16


def transpose_segments(vectors: Sequence[Value], side: int | None = None) -> list[Value]:
    """Transpose the square that each segment forms with the same segment of the other vectors.

    A segment has `side` lanes. If there are fewer vectors than that, they are interleaved: the
    results' segments, one after another, hold lane 0 of every vector, then lane 1, and so on.
    """
    count, lanes = len(vectors), vectors[0].lanes
    side = side or count
    half = side // 2

    def interleaved(offset: int) -> list[int]:
        picks = [start + offset + i for start in range(0, lanes, side) for i in range(half)]
        return [pick + source for pick in picks for source in (0, lanes)]

    for _ in range(count.bit_length() - 1):
        pairs = zip(vectors[: count // 2], vectors[count // 2 :], strict=True)
        vectors = [a.shuffle(interleaved(offset), b) for a, b in pairs for offset in (0, half)]
    return list(vectors)


def load_transposed(lines: Sequence[Pointer], side: int) -> list[Value]:
    """Load `side` vectors, of which number `i` holds element `i` of every line.

    The number of lines must be a multiple of `side`.
    """
    k = lines[0].k
    return transpose_segments(
        [k.join([line.load(0, side) for line in lines[i::side]]) for i in range(side)]
    )


def fold_lanes(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while x.lanes > 1:
        x = combine(*x.split(x.lanes // 2))
    return x


def every_other(lanes: int, itemsize: int) -> list[int]:
    """A shuffle mask for the even lanes of two vectors, which keeps each lane in its segment."""
    segment = max(2, min(lanes, SEGMENT_BYTES // itemsize))
    starts = [first + second for first in range(0, lanes, segment) for second in (0, lanes)]
    return [start + lane for start in starts for lane in range(0, segment, 2)]


def add_runs(vectors: Sequence[Value], run: int) -> Value:
    """Lane `i` of the result is the sum of run `i // len(vectors)` of vector `i % len(vectors)`."""
    count, itemsize = len(vectors), vectors[0].dtype.itemsize
    # For each lane of each vector, the lane of the result that it belongs to.
    owners = [[v + lane // run * count for lane in range(vectors[0].lanes)] for v in range(count)]
    for _ in range(run.bit_length() - 1):
        # The nearest lanes are added first, since x86 shuffles most cheaply within a segment.
        lanes, apart, step = len(owners[0]), owners[0].index(owners[0][0], 1), min(2, len(vectors))
        firsts = [lane for lane in range(step * lanes) if not lane & apart]
        firsts = every_other(lanes, itemsize) if (apart, step) == (1, 2) else firsts
        seconds = [lane + apart for lane in firsts]
        pairs = [(n, n + step - 1) for n in range(0, len(vectors), step)]
        owners = [[(owners[a] + owners[b])[lane] for lane in firsts] for a, b in pairs]
        vectors = [
            vectors[a].shuffle(firsts, vectors[b]) + vectors[a].shuffle(seconds, vectors[b])
            for a, b in pairs
        ]
    order = [owner for own in owners for owner in own]
    return vectors[0].k.join(vectors).shuffle([*map(order.index, range(len(order)))])


def select_lanes(sources: Sequence[Value], picks: Sequence[tuple[int, int]]) -> Value:
    """Build a vector from (source, lane) pairs. The sources have equally many lanes."""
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


class Span(NamedTuple):
    """Memory that may be read: the elements `first` to `last` from a pointer."""

    pointer: Pointer
    first: int
    last: int


class VectorLoader:
    """Loads vectors whose elements lie at compile-time offsets, and shares loads among them."""

    def __init__(self, k: Builder, spans: dict[Hashable, Span]) -> None:
        self._k = k
        self._spans = spans
        self._loaded: dict[Hashable, Value] = {}
        itemsize = next(iter(spans.values())).pointer.dtype.itemsize
        self._segment = SEGMENT_BYTES // itemsize
        self._across_segments = k.isa.vector_bytes == 64 and (
            itemsize > 1 or "avx512vbmi" in hardware.host().features
        )

    def gather(self, elements: Sequence[tuple[Hashable, int]]) -> Value:
        """Load one (span, offset) into each lane. If they are all the same, give a scalar."""
        span, start = elements[0]
        if len(set(elements)) == 1:
            return self._load(span, start, 1)
        if list(elements) == [(span, start + i) for i in range(len(elements))]:
            return self._load(span, start, len(elements))
        register = self._k.lanes(self._spans[span].pointer.dtype)
        if len(elements) > register:
            parts = [elements[i : i + register] for i in range(0, len(elements), register)]
            return self._k.join([self.gather(part).spread(register) for part in parts])
        shortest = min(self._spans[span].last - self._spans[span].first + 1 for span, _ in elements)
        if len(elements) == register <= shortest and self._across_segments:
            return self._from_windows(elements, register, register)
        window = min(self._segment, 1 << shortest.bit_length() - 1)
        if window == 1 or (window < self._segment and len(elements) > self._segment):
            return self._k.join([self._load(span, offset, 1) for span, offset in elements])
        return self._from_windows(elements, window, self._segment)

    def _load(self, span: Hashable, offset: int, lanes: int) -> Value:
        key = (span, offset, lanes)
        if key not in self._loaded:
            self._loaded[key] = self._spans[span].pointer.load(offset, lanes)
        return self._loaded[key]

    def _window_start(self, span: Hashable, offset: int, window: int) -> int:
        _, first, last = self._spans[span]
        return min(offset - (offset - first) % window, last + 1 - window)

    def _from_windows(
        self, elements: Sequence[tuple[Hashable, int]], window: int, segment: int
    ) -> Value:
        """Load contiguous windows of `window` elements, and shuffle the lanes out of them.

        Each segment of source vector `n` holds the `n`th window that this segment needs.
        """
        needed: list[list[tuple[Hashable, int]]] = []
        picks = []
        for lane, (span, offset) in enumerate(elements):
            if lane % segment == 0:
                needed.append([])
            start = self._window_start(span, offset, window)
            if (span, start) not in needed[-1]:
                needed[-1].append((span, start))
            segment_start = (len(needed) - 1) * window
            picks.append((needed[-1].index((span, start)), segment_start + offset - start))
        sources = []
        for n in range(max(map(len, needed))):
            key = tuple(windows[min(n, len(windows) - 1)] for windows in needed)
            if key not in self._loaded:
                loads = [self._load(span, start, window) for span, start in key]
                self._loaded[key] = self._k.join(loads).pinned()
            sources.append(self._loaded[key])
        return select_lanes(sources, picks)


def look_up(table: Sequence[float], index: Value) -> Value:
    """In each lane, the one of 16 float32 numbers that the low four bits of a uint32 pick."""
    k, lanes = index.k, index.lanes
    is_x86 = k.isa.architecture == "x86_64" and 4 * lanes <= k.isa.native_bytes
    permute = {16: "avx512.permvar.sf.512", 8: "avx2.permps"}.get(lanes) if is_x86 else None
    if permute:
        parts = [k.vector(table[at : at + lanes], float32) for at in range(0, 16, lanes)]
        calls = (k.call(x.type, f"llvm.x86.{permute}", [x.typed, index.typed]) for x in parts)
        choices = [k.emit(float32, lanes, text) for text in calls]
    else:
        choices = [k.constant(number, float32, lanes) for number in table]
    while len(choices) > 1:
        bit = 5 - len(choices).bit_length()
        is_set = (index << 31 - bit).view(int32) < 0
        choices = [k.where(is_set, b, a) for a, b in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]
