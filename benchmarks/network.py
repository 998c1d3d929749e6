"""Network ops, against PyTorch in the better of its two memory formats.

kernelwise gets channels last, and in the last column channels first.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from elementwise import log_uniform, values
from harness import Case, bound, roofline
from peers import in_torch
from torch.nn import functional

import kernelwise as kw

# Input channels, output channels, input side, window, stride, groups.
RESNET = [(3, 64, 224, 7, 2, 1), (64, 64, 56, 3, 1, 1)]
for width, side in [(64, 56), (128, 28), (256, 14)]:
    RESNET += [(width, 2 * width, side, window, 2, 1) for window in (3, 1)]
    RESNET += [(2 * width, 2 * width, side // 2, 3, 1, 1)]


def mobilenet() -> list[tuple[int, ...]]:
    layers, channels, side = [(3, 32, 224, 3, 2, 1)], 32, 112
    stages = [
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ]
    for expansion, outputs, repeats, first_stride in stages:
        for stride in [first_stride] + [1] * (repeats - 1):
            wide = channels * expansion
            layers += [(channels, wide, side, 1, 1, 1)] * (expansion > 1)
            layers += [
                (wide, wide, side, 3, stride, wide),
                (wide, outputs, side // stride, 1, 1, 1),
            ]
            channels, side = outputs, side // stride
    return list(dict.fromkeys([*layers, (320, 1280, 7, 1, 1, 1)]))


def channels_last(x: np.ndarray) -> np.ndarray:
    """The same values and shape, with the channels last in memory."""
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if x.ndim > 2 else x


def layer(
    name: str,
    ours: Any,
    theirs: Callable[..., Any],
    x: np.ndarray,
    *others: Any,
    flops: int = 0,
    **options: Any,
) -> Case:
    """`flops` is for each element of the result."""
    last = [channels_last(a) if isinstance(a, np.ndarray) else a for a in (x, *others)]
    peers = {
        "PyTorch": in_torch(lambda *a: theirs(*a, **options), x, *others),
        "PyTorch, last": in_torch(lambda *a: theirs(*a, **options), *last),
    }
    first = bound(ours, x, *others, **options)
    result = first()
    moved = result.nbytes + sum(np.asarray(a).nbytes for a in (x, *others))
    tolerance, layout = 1e-4 if x.itemsize > 2 else 1e-2, f"N{'DHW'[2 - x.ndim :]}C"
    case = Case(
        name,
        ours,
        (np.moveaxis(last[0], 1, -1), *others),
        peers,
        roofline(flops * result.size, moved),
        tolerance,
    )
    case.options, case.variants = options | {"layout": layout}, {"channels first": first}
    case.comparable = lambda result: np.moveaxis(result, -1, 1)
    return case


def convolution(
    inputs: int,
    outputs: int,
    side: int,
    window: int,
    stride: int,
    groups: int,
    rank: int = 2,
    dtype: Any = np.float32,
) -> Case:
    x, weight = (
        values((1, inputs, *[side] * rank), dtype),
        values((outputs, inputs // groups, *[window] * rank), dtype) - 1,
    )
    kind = "depthwise" if groups > 1 else "conv" if rank == 2 else f"{rank}-D conv"
    name = (
        f"{kind} {inputs} to {outputs} at {side}, window {window}"
        + f", stride {stride}" * (stride > 1)
        + f", {x.dtype}" * (x.itemsize < 4)
    )
    options = {"stride": stride, "padding": window // 2, "groups": groups}
    return layer(
        name,
        kw.conv,
        getattr(functional, f"conv{rank}d"),
        x,
        weight,
        values(outputs, dtype),
        flops=2 * weight[0].size,
        **options,
    )


def plain(name: str, ours: Any, theirs: Callable[..., Any], *arguments: Any) -> Case:
    """An op that has no layout, so both columns time the same call."""
    moved = ours(*arguments).nbytes + np.asarray(arguments[0]).nbytes
    case = Case(
        name, ours, arguments, {"PyTorch": in_torch(theirs, *arguments)}, roofline(0, moved), 1e-4
    )
    case.variants = {"channels first": bound(ours, *arguments)}
    return case


def cases() -> Iterator[Case]:
    yield from (convolution(*sizes) for sizes in RESNET + mobilenet())
    yield convolution(64, 128, 4000, 5, 1, 1, rank=1)
    yield convolution(16, 32, 32, 3, 1, 1, rank=3)
    yield convolution(64, 64, 28, 3, 1, 1, dtype=np.float16)
    x, weight = values((1, 128, 28, 28)), values((128, 64, 4, 4)) - 1
    name = "transposed conv 128 to 64 at 28, window 4, stride 2"
    yield layer(
        name,
        kw.conv_transpose,
        functional.conv_transpose2d,
        x,
        weight,
        flops=1024,
        stride=2,
        padding=1,
    )
    x = values((1, 64, 112, 112))
    yield layer(
        "max pool 64 at 112, window 3, stride 2",
        kw.max_pool,
        functional.max_pool2d,
        x,
        3,
        stride=2,
        padding=1,
    )
    yield layer("average pool 64 at 112, window 2", kw.avg_pool, functional.avg_pool2d, x, 2)
    yield layer("batch norm 64 at 112", kw.batch_norm, functional.batch_norm, x, *values((4, 64)))
    x = values((8, 197, 768))
    yield plain(
        "layer norm 8×197×768",
        kw.layer_norm,
        lambda x, *p: functional.layer_norm(x, (768,), *p),
        x,
        *values((2, 768)),
    )
    yield plain("softmax 96×197×197", kw.softmax, torch.softmax, values((96, 197, 197)), -1)
    yield plain("GELU 8×197×768", kw.gelu, functional.gelu, x)
    x = values((128, 128, 256))
    for name in ("sum", "mean"):
        for axis in range(3):
            yield plain(
                f"{name} of 128×128×256, axis {axis}",
                getattr(kw, name),
                getattr(torch, name),
                x,
                axis,
            )


def drawn(draw: np.random.Generator) -> Iterator[Case]:
    for number in range(12):
        inputs, outputs = (log_uniform(draw, 8, 300) for _ in range(2))
        inputs = (2, 4)[number] if number < 2 else inputs
        outputs = {3: 2, 4: 4}.get(number, outputs)
        window, stride = int(draw.choice([1, 3, 3, 5])), int(draw.choice([1, 1, 2]))
        side = round((log_uniform(draw, 3e4, 1e6) / max(inputs, outputs)) ** 0.5) * stride | 1
        if number % 3 == 2:
            yield convolution(inputs, inputs, side, max(3, window), stride, inputs)
        else:
            yield convolution(inputs, outputs, side, window, stride, 1)
