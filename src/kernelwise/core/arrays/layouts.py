"""A layout names an array's axes, outermost first."""

from __future__ import annotations

import re
from functools import lru_cache

from kernelwise.core.errors import LayoutError


class Layout:
    """An order of axes, one letter each, such as `NCHW`. `C` is the channels and `N` the batch.

    A blocked layout, such as `NCHW16c`, ends in one more axis that holds 16 of the channels; its
    `C` axis then counts blocks. Wherever a layout is asked for, its name will do.
    """

    __slots__ = ("_axes", "_block")

    def __init__(self, name: str | Layout) -> None:
        self._axes, self._block = _parse(name) if isinstance(name, str) else _copy(name)

    @property
    def axes(self) -> str:
        """The letters, without the block."""
        return self._axes

    @property
    def block(self) -> int | None:
        """How many channels the last axis holds, or None if the layout is not blocked."""
        return self._block

    @property
    def ndim(self) -> int:
        return len(self._axes) + (self._block is not None)

    @property
    def channel_axis(self) -> int | None:
        return self._axes.index("C") if "C" in self._axes else None

    @property
    def channels_first(self) -> bool:
        """Whether the channels come before every axis but the batch."""
        return self._block is None and self._axes.replace("N", "").startswith("C")

    def permutation_to(self, other: str | Layout) -> tuple[int, ...]:
        """The axes for which `x.transpose(axes)` has the other layout."""
        other = Layout(other)
        self.require_same_axes(other)
        if self._block != other._block:
            raise LayoutError(f"no permutation turns {self} into {other}: their blocks differ")
        order = tuple(map(self._axes.index, other._axes))
        return order if self._block is None else (*order, len(order))

    def require_same_axes(self, other: Layout) -> None:
        if sorted(self._axes) != sorted(other._axes):
            raise LayoutError(f"the layouts {self} and {other} do not name the same axes")

    def require_rank(self, op: str, shape: tuple[int, ...]) -> None:
        if len(shape) != self.ndim:
            raise LayoutError(
                f"{op}: layout {self} has {self.ndim} axes but x has {len(shape)} (shape {shape})"
            )
        if self._block is not None and shape[-1] != self._block:
            raise LayoutError(
                f"{op}: layout {self} ends in {self._block} channels but x has shape {shape}"
            )

    def __str__(self) -> str:
        return self._axes if self._block is None else f"{self._axes}{self._block}c"

    def __repr__(self) -> str:
        return f"Layout({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) if isinstance(other, Layout | str) else NotImplemented

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[type[Layout], tuple[str]]:
        return Layout, (str(self),)


def _copy(layout: object) -> tuple[str, int | None]:
    if not isinstance(layout, Layout):
        raise LayoutError(f"a layout is a name such as 'NCHW', not {layout!r}")
    return layout.axes, layout.block


@lru_cache(maxsize=256)
def _parse(name: str) -> tuple[str, int | None]:
    parts = re.fullmatch(r"([A-Z]+)(?:([1-9][0-9]{0,3})C)?", name.upper(), re.ASCII)
    if not parts or not name.isascii():
        raise LayoutError(
            f"unknown layout {name!r}: expected a letter per axis, such as 'NCHW' or 'NCHW16c'"
        )
    axes, block = parts.groups()
    if len(set(axes)) < len(axes):
        raise LayoutError(f"unknown layout {name!r}: it names an axis twice, unlike 'NCHW'")
    if block and "C" not in axes:
        raise LayoutError(f"layout {name!r} has a block of channels but no C axis")
    return axes, int(block) if block else None
