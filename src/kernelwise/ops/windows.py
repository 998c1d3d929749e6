"""The geometry of convolution and pooling: which axis is which, and how a window slides."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.arrays.sizes import at_least, maximum, pin
from kernelwise.core.errors import ArgumentError, LayoutError, ShapeError

T = TypeVar("T")
_MAX_BITS = 48  # of a stride, padding or dilation, so that no coordinate overflows
SPATIAL = {0: "", 1: "L", 2: "HW", 3: "DHW"}


class LayoutAxes(NamedTuple):
    """Where a layout has its batch, its channels and its spatial axes.

    With a `block`, the `channel` axis counts blocks, and one more axis at the end runs within them.
    """

    layout: str
    batch: int | None
    channel: int
    spatial: tuple[int, ...]
    block: int | None = None

    def standard(self, values: Sequence[T], missing: T) -> tuple[T, ...]:
        """Per-axis values in the order batch, channel, spatial."""
        batch = missing if self.batch is None else values[self.batch]
        return (batch, values[self.channel], *(values[axis] for axis in self.spatial))

    def channels(self, shape: Shape, expected: int | None = None) -> int:
        """The channel count. It is `expected` if the rest can be the padding of a last block."""
        block = self.block or 1
        held = shape[self.channel] * block
        return expected if expected is not None and held - block < expected <= held else held

    def shape(self, batch: int, channels: int, extents: Sequence[int]) -> Shape:
        by_axis = {self.batch: batch, self.channel: ceil_div(channels, self.block or 1)}
        by_axis |= dict(zip(self.spatial, extents, strict=True))
        shape = tuple(by_axis[axis] for axis in sorted(self._order))
        return (*shape, self.block) if self.block else shape

    def per_channel(self, stride: int) -> Strides:
        """The strides that read one value for each channel over an array of this layout."""
        rank, outer = len(self._order), stride * (self.block or 1)
        strides = tuple(outer * (axis == self.channel) for axis in range(rank))
        return (*strides, stride) if self.block else strides

    @property
    def _order(self) -> list[int]:
        return [axis for axis in (self.batch, self.channel, *self.spatial) if axis is not None]

    def to_standard(self, x: np.ndarray, channels: int | None = None) -> np.ndarray:
        x = x.transpose([*self._order, *range(len(self._order), x.ndim)])
        x = x[None if self.batch is None else ...]
        if self.block:
            x = np.moveaxis(x, -1, 2).reshape(len(x), x.shape[1] * self.block, *x.shape[2:-1])
        return x[:, :channels]

    def from_standard(self, x: np.ndarray) -> np.ndarray:
        if self.block:
            x = np.pad(x, [(0, -x.shape[1] % self.block * (axis == 1)) for axis in range(x.ndim)])
            x = x.reshape(len(x), x.shape[1] // self.block, self.block, *x.shape[2:])
            x = np.moveaxis(x, 2, -1)
        x = x[0 if self.batch is None else ...]
        return x.transpose([*np.argsort(self._order), *range(len(self._order), x.ndim)])


@lru_cache(maxsize=256)
def roles_in(layout: Layout) -> LayoutAxes:
    axes = layout.axes
    spatial = tuple(i for i, letter in enumerate(axes) if letter not in "NC")
    batch = axes.index("N") if "N" in axes else None
    return LayoutAxes(str(layout), batch, axes.index("C"), spatial, layout.block)


def layout_axes(op: str, layout: Any, shape: Shape, rank: int | None, least: int = 1) -> LayoutAxes:
    """`rank` is the number of spatial axes, if another argument has told it."""
    if layout is None:
        batched = rank is None or len(shape) != rank + 1
        spatial = len(shape) - 1 - batched
        if not least <= spatial <= 3 or rank not in (None, spatial):
            expected = f"{least} to 3" if rank is None else rank
            raise ShapeError(
                f"{op}: x has shape {shape} but needs a batch, channels and {expected} spatial axes"
            )
        layout = "N" * batched + "C" + SPATIAL[spatial]
    layout = Layout(layout)
    layout.require_rank(op, shape)
    if layout.channel_axis is None:
        raise LayoutError(f"{op}: layout {layout} must have a C axis")
    roles = roles_in(layout)
    if not least <= len(roles.spatial) <= 3 or rank not in (None, len(roles.spatial)):
        raise LayoutError(
            f"{op}: layout {layout} has {len(roles.spatial)} spatial axes but the window "
            f"has {rank or '1 to 3'}"
        )
    return roles


class WindowAxis(NamedTuple):
    """Along one axis, output `i` sees input `i * stride + tap * dilation - before` for each tap."""

    extent: int = 1
    out: int = 1
    window: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return max(0, (self.window - 1) * self.dilation + 1)

    def span(self, outputs: int) -> int:
        """How many input elements this many neighbouring outputs read."""
        return (outputs - 1) * self.stride + self.reach

    def tap_slice(self, tap: int, outputs: int) -> slice:
        """The elements of the padded input that one tap reads for this many outputs."""
        start = tap * self.dilation
        return slice(start, start + (outputs - 1) * self.stride + 1, self.stride)


def per_axis(op: str, name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    items = value if isinstance(value, tuple | list) else (value,)
    if len(items) not in (1, rank):
        raise ArgumentError(
            f"{op}: {name} {value} has {len(items)} values but there are {rank} spatial axes"
        )
    numbers = tuple(shapes.as_integer(op, name, item) for item in items)
    if any(number < least for number in numbers):
        raise ArgumentError(f"{op}: {name} must be at least {least}, not {value}")
    if any(number >= 1 << _MAX_BITS for number in numbers):
        raise ArgumentError(f"{op}: {name} must be under 2**{_MAX_BITS}, not {value}")
    return numbers * (rank // len(numbers))


def paddings(op: str, padding: Any, same: Sequence[int]) -> list[tuple[int, int]]:
    """Each axis's (before, after). `same` holds the totals for "same"; an odd one goes after."""
    rank = len(same)
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ArgumentError(
                f"{op}: padding must be numbers, 'same' or 'valid', not {padding!r}"
            )
        return [(total // 2, total - total // 2) if padding == "same" else (0, 0) for total in same]
    items = list(padding) if isinstance(padding, tuple | list) else [padding]
    if rank == 1 and len(items) == 2:
        items = [tuple(items)]
    if len(items) not in (1, rank) or any(
        isinstance(item, tuple | list) and len(item) != 2 for item in items
    ):
        raise ArgumentError(
            f"{op}: padding {padding} must have a number or a pair for each of {rank} spatial axes"
        )
    pairs = [per_axis(op, "padding", item, 2, 0) for item in items]
    return [(before, after) for before, after in pairs] * (rank // len(pairs))


def window_axes(
    op: str,
    extents: Sequence[int],
    window: Sequence[int],
    stride: Any,
    dilation: Any,
    padding: Any,
    ceil_mode: bool = False,
) -> tuple[WindowAxis, ...]:
    """Extents and paddings may be symbolic. Kernels compile in the rest, so that is pinned."""
    rank, window = len(extents), pin(tuple(window))
    steps = zip(
        pin(per_axis(op, "stride", stride, rank, 1)),
        pin(per_axis(op, "dilation", dilation, rank, 1)),
        strict=True,
    )
    bare = [
        WindowAxis(n, 0, size, *step) for n, size, step in zip(extents, window, steps, strict=True)
    ]
    is_same = isinstance(padding, str) and padding == "same"
    same = [
        maximum(0, s.reach - 1 - (s.extent - 1) % s.stride) if is_same and s.reach > 1 else 0
        for s in bare
    ]
    result = []
    for slide, (before, after) in zip(bare, paddings(op, padding, same), strict=True):
        room = slide.extent + before + after - slide.reach
        if room < 0:
            name = "weight's window" if op == "conv" else "size"
            raise ShapeError(
                f"{op}: {name} {tuple(window)} reaches over {slide.reach} elements, but x has only "
                f"{room + slide.reach} there with its padding (spatial shape {tuple(extents)})"
            )
        out = (slide.extent - 1 if is_same else room) // slide.stride + 1
        # A last, partial window counts if it starts within the input or the padding before it.
        if ceil_mode:
            starts_within = at_least(slide.extent + before - 1, out * slide.stride)
            out += at_least(room % slide.stride, 1) * starts_within
        result.append(slide._replace(out=out, before=before, after=after))
    return tuple(result)


def window_options(geometry: Sequence[WindowAxis]) -> dict[str, Any]:
    """The options of a convolution or a pooling that give these axes."""
    return {
        "stride": tuple(s.stride for s in geometry),
        "padding": tuple((s.before, s.after) for s in geometry),
        "dilation": tuple(s.dilation for s in geometry),
    }


def spatial(picks: Iterable[int | slice]) -> Any:
    """The index that picks along an array's last axes."""
    return (..., *picks)


def taps(
    x: np.ndarray, geometry: Sequence[WindowAxis], fill: Any
) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Each tap, with the element that it reads for every output. `x` is channels first."""
    widths = [(s.before, max(0, s.span(s.out) - s.before - s.extent)) for s in geometry]
    padded = np.pad(x, [(0, 0), (0, 0), *widths], constant_values=x.dtype.type(fill))
    for tap in product(*(range(s.window) for s in geometry)):
        picks = [s.tap_slice(t, s.out) for t, s in zip(tap, geometry, strict=True)]
        yield tap, padded[spatial(picks)]


def sample_input(extents: Shape, channels: int, channels_last: bool) -> tuple[Shape, str | None]:
    """The shape and the `layout` option of a sample's x, which has a batch of two."""
    if channels_last:
        return (2, *extents, channels), f"N{'DHW'[-len(extents) :]}C"
    return (2, channels, *extents), None
