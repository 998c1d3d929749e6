"""Infers a batch's layout from its shape, where the shape is not ambiguous."""

from collections.abc import Sequence

from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.layouts import Layout

_SPATIAL = {3: "L", 4: "HW", 5: "DHW"}
_IMAGE_CHANNELS = (1, 3, 4)


def infer_layout(shape: Sequence[int], channels: int | None = None) -> Layout | None:
    """Channels first or channels last for a batch of rank 3 to 5; None if the shape is ambiguous.

    A known number of `channels` decides if only one axis has it. Otherwise the evidence is 1, 3
    or 4 channels, and equal height and width; where the two disagree, the answer is None.
    """
    extents = [shapes.as_integer("infer_layout", "shape", n) for n in shape]
    if len(extents) not in _SPATIAL:
        return None
    spatial = _SPATIAL[len(extents)]
    readings = {
        f"NC{spatial}": (extents[1], extents[2:]),
        f"N{spatial}C": (extents[-1], extents[1:-1]),
    }
    if channels is not None:
        known = shapes.as_integer("infer_layout", "channels", channels)
        readings = {name: reading for name, reading in readings.items() if reading[0] == known}
    if len(readings) < 2:
        return Layout(*readings) if readings else None
    by_channels = [name for name, (count, _) in readings.items() if count in _IMAGE_CHANNELS]
    by_squareness = [
        name for name, (_, sides) in readings.items() if len(sides) > 1 and sides[-1] == sides[-2]
    ]
    favoured = {names[0] for names in (by_channels, by_squareness) if len(names) == 1}
    return Layout(*favoured) if len(favoured) == 1 else None
