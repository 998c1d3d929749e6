"""Random graphs with forks, joins, views, casts and several results.

One description runs on tracers and on NumPy arrays. Its values stay small whole numbers, so every
layout, kernel and order of summing must give the same bits. No draw depends on a length, so it is
the same graph at every size.
"""

from math import prod

import numpy as np
from stress import references
from stress.drawing import Draw, Form
from stress.op_cases import CHANNELS, Case, any_layout, spatial_extents, window_call

import kernelwise as kw

_DTYPES = ("f4",) * 6 + ("f8", "f2", "i2", "i4")


class Network:
    """Each layer maps a channels-first value to another."""

    def __init__(self, seed, inputs):
        self.draw, self.values = Draw(seed), list(inputs)
        self.traced = not isinstance(inputs[0], np.ndarray)
        self.ops = kw if self.traced else np

    def results(self):
        draw = self.draw
        for _ in range(draw.randint(2, 6)):
            x = self.values[-1] if draw.chance(0.8) else draw.choice(self.values)
            self.values.append(draw.choice(_LAYERS)(self, x))
        others = draw.choices(self.values, k=draw.one(0, 0, 1, 2))
        results = [self.presented(x) for x in (self.values[-1], *others)]
        return tuple(results) if others else results[0]

    def presented(self, x):
        order = self.draw.order(x.ndim)
        how = self.draw.one("as it is", "as it is", "as it is", "transposed", "permuted", "flat")
        if how == "permuted" and self.traced:
            return kw.permute(x, order)
        if how == "flat":
            return x.reshape(len(x), -1)
        return x if how == "as it is" else x.transpose(order)

    def tamed(self, x):
        return x.clip(-15, 15) if self.draw.chance(0.7) else x % 13 - 6

    def partner(self, x):
        """x and an earlier value, cut so that they broadcast together."""
        other = self.draw.choice(self.values)
        common = tuple(slice(min(pair)) for pair in zip(x.shape, other.shape, strict=True))
        x, other = x[common], other[common]
        if self.draw.chance(0.25):
            other = other[tuple(self.draw.one(slice(None), slice(1)) for _ in x.shape)]
        return x, other

    def floats(self, x):
        wanted = self.draw.one("f4", "f4", "f8")
        return x if x.dtype in ("f4", "f8") else x.astype(wanted)

    def windowed(self, name, x):
        """The op's result, and its window."""
        draw, first = self.draw, references.channels_first(x.ndim)
        layout = any_layout(draw, x.ndim) if draw.chance(0.3) else first
        plain = name == "conv" and draw.chance(0.2)
        arguments, options = window_call(draw, name, x.shape[1], x.ndim - 2, x.dtype, plain)
        if not self.traced:
            result = getattr(references, name)(x, *arguments, **options)
            return result.astype(x.dtype), arguments[0]
        if layout == first:
            return getattr(kw, name)(x, *arguments, **options), arguments[0]
        channels = {"conv": len(arguments[0])}.get(name, x.shape[1])
        if name == "conv_transpose":
            channels = arguments[0].shape[1] * options["groups"]
        given = kw.convert_layout(x, first, layout)
        result = getattr(kw, name)(given, *arguments, layout=layout, **options)
        blocked = {"channels": channels} if kw.Layout(layout).block else {}
        return kw.convert_layout(result, layout, first, **blocked), arguments[0]

    def convolution(self, x):
        name = self.draw.one("conv", "conv", "conv", "conv", "conv_transpose")
        x, weight = self.windowed(name, self.floats(x))
        if self.draw.chance(0.3):
            x = self.windowed("batch_norm", x)[0]
        if self.draw.chance(0.3):
            x = np.add(*self.partner(x))
        if weight.shape[2:] == (3, 3) or weight.shape[2:-1] in (
            (),
            (1,),
            (1, 1),
        ):  # this takes out Winograd's error
            x = self.ops.rint(x)
        if name == "conv_transpose":
            x = x[(slice(None), slice(None), *[slice(24)] * (x.ndim - 2))]
        return self.tamed(x)

    def pooling(self, x):
        if self.draw.chance(0.6):
            return self.windowed("max_pool", x)[0]
        x, window = self.windowed("avg_pool", self.floats(x))
        return self.tamed(self.ops.rint(x * prod(window)))

    def normalisation(self, x):
        return self.tamed(self.windowed("batch_norm", self.floats(x))[0])

    def join(self, x):
        operator = self.draw.one(np.add, np.subtract, np.multiply, np.maximum, np.greater)
        x, other = self.partner(x)
        result = operator(x, other)
        return np.where(result, x, -other) if operator is np.greater else self.tamed(result)

    def scaling(self, x):
        shape = [self.draw.one(1, n) for n in x.shape][self.draw.randint(0, x.ndim - 1) :]
        return self.tamed(x * self.draw.whole(shape, x.dtype) + self.draw.randint(-2, 2))

    def concatenation(self, x):
        axis, other = (
            self.draw.one(1, 1, 1, self.draw.randrange(x.ndim)),
            self.draw.choice(self.values),
        )
        common = [slice(min(pair)) for pair in zip(x.shape, other.shape, strict=True)]
        common[axis] = slice(24)
        parts = [x[tuple(common)], other[tuple(common)]]
        return np.concatenate(parts[:: self.draw.one(1, -1)], axis)

    def slicing(self, x):
        def pick(n):
            cuts = (
                slice(None, None, -1),
                slice(None, None, 2),
                slice(n // 3, None),
                slice(n // 2 + 1),
            )
            return self.draw.one(slice(None), slice(None), slice(None), *cuts)

        return x[tuple(map(pick, x.shape))]

    def transposition(self, x):
        return x.transpose(0, 1, *(2 + axis for axis in self.draw.order(x.ndim - 2)))

    def shuffling(self, x):
        """Of the channels, or of some of them into the last axis, as upsampling does."""
        factor = next((n for n in (2, 3) if x.shape[1] % n == 0), 1)
        split = x.reshape(len(x), factor, -1, *x.shape[2:])
        if self.draw.chance(0.5):
            return split.transpose(0, 2, 1, *range(3, split.ndim)).reshape(x.shape)
        moved = split.transpose(0, *range(2, split.ndim), 1)
        return moved.reshape(*moved.shape[:-2], -1)

    def reduction(self, x):
        axes = self.draw.one((1,), tuple(range(2, x.ndim)), (x.ndim - 1,), (0,))
        reduce = getattr(self.ops, self.draw.one("sum", "max", "min"))
        x = self.floats(x)
        reduced = reduce(x * 2 - 1 if self.draw.chance(0.4) else x, axes, keepdims=True)
        return self.tamed(reduced if self.draw.chance(0.2) else x - reduced)

    def mixing(self, x):
        x, channels = self.floats(x), self.draw.choice(CHANNELS)
        weight = self.draw.whole((channels, x.shape[1]), x.dtype, 2, 6 / x.shape[1])
        if self.draw.chance(0.5):
            mixed = weight @ x.reshape(*x.shape[:2], -1)
            return self.tamed(mixed).reshape(len(x), channels, *x.shape[2:])
        last, bias = x.transpose(0, *range(2, x.ndim), 1), self.draw.whole(channels, x.dtype)
        mixed = kw.linear(last, weight, bias) if self.traced else last @ weight.T + bias
        return self.tamed(mixed).transpose(0, x.ndim - 1, *range(1, x.ndim - 1))

    def ranking(self, x):
        """Which channels are the largest, or above the mean: that much of the result is exact."""
        x, largest = self.floats(x), self.draw.chance(0.5)
        if self.traced:
            marked = (kw.softmax(x * 50, 1) if largest else kw.layer_norm(x, axis=1)) > 1e-4
        else:
            marked = x == x.max(1, keepdims=True) if largest else x > x.mean(1, keepdims=True)
        return np.where(marked, x, -x)

    def cast(self, x):
        return x.astype(self.draw.choice(_DTYPES[5:]))


_LAYERS = (
    *[Network.convolution] * 6,
    *[Network.pooling, Network.join, Network.concatenation] * 2,
    *(Network.normalisation, Network.scaling, Network.slicing, Network.transposition),
    *(Network.shuffling, Network.reduction, Network.mixing, Network.ranking, Network.cast),
)


def graphs(pattern):
    """One jit function meets every size, so that it recalls the plans that it has made."""
    seed, rank = pattern.getrandbits(32), pattern.one(1, 2, 2, 2, 2, 3)
    ranges = [pattern.one((1, 1), (2, 2), (1, 3)), *spatial_extents(pattern, rank)]
    kinds = [
        (pattern.choice(CHANNELS), pattern.choice(_DTYPES), Form(pattern, rank + 2, 0.6))
        for _ in range(pattern.one(1, 1, 2))
    ]
    function = kw.jit(lambda *inputs: Network(seed, inputs).results())

    def case(draw):
        batch, *extents = draw.shape(ranges)
        arrays = [draw.whole((batch, channels, *extents), dtype) for channels, dtype, _ in kinds]
        inputs = [form.holding(draw, x) for x, (*_, form) in zip(arrays, kinds, strict=True)]
        return Case(function, inputs, Network(seed, arrays).results())

    return case
