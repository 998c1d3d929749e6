"""Layout conversions and permutations, against NumPy, PyTorch, JAX and OpenCV."""

from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from elementwise import log_uniform, values
from harness import Case, bound, copy_limit
from peers import in_jax, in_torch

import kernelwise as kw

CONVERSIONS = [
    ((8, 64, 56, 56), np.float32, "NCHW", "NHWC"),
    ((16, 3, 224, 224), np.float32, "NCHW", "NHWC"),
    ((1, 1080, 1920, 3), np.uint8, "NHWC", "NCHW"),
    ((2, 32, 32, 64, 64), np.float32, "NCDHW", "NDHWC"),
    ((16, 256, 1000), np.float16, "NCL", "NLC"),
]


def describe(x: np.ndarray) -> str:
    return f"{'×'.join(map(str, x.shape))} {x.dtype}"


def transposition(name: str, ours: Any, arguments: tuple[Any, ...], axes: tuple[int, ...]) -> Case:
    x = arguments[0]
    peers = {
        "NumPy": lambda: np.ascontiguousarray(x.transpose(axes)),
        "PyTorch": in_torch(lambda x: x.permute(axes).contiguous(), x),
        "JAX": in_jax(lambda x: x.transpose(axes), x),
        "OpenCV": bound(cv2.transposeND, cv2.Mat(x, wrap_channels=False), axes),
    }
    return Case(name, ours, arguments, peers, copy_limit(2 * x.nbytes))


def reversed_crop() -> Case:
    frame, window = values((1080, 1920, 3), np.uint8), np.s_[100:1000, 200:1700]
    crop = frame[window][..., ::-1]
    peers = {
        "NumPy": bound(np.ascontiguousarray, crop),
        "PyTorch": in_torch(lambda x: x[window].flip(2), frame),
        "JAX": in_jax(lambda x: x[window][..., ::-1], frame),
        "OpenCV": bound(cv2.cvtColor, frame[window], cv2.COLOR_BGR2RGB),
    }
    return Case(
        "BGR-reversed 900×1500 crop, uint8", kw.copy, (crop,), peers, copy_limit(2 * crop.nbytes)
    )


def random_permutations(seed: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Three each of rank 3 to 6, over about 25 million elements."""
    draw = np.random.default_rng(seed)
    for rank in np.repeat([3, 4, 5, 6], 3).tolist():
        weights = draw.uniform(0.6, 1.4, rank)
        shape = tuple(round(25e6 ** (weight / weights.sum())) for weight in weights.tolist())
        axes = identity = tuple(range(rank))
        while axes == identity:
            axes = tuple(draw.permutation(rank).tolist())
        yield shape, axes


def cases() -> Iterator[Case]:
    for shape, dtype, first, second in CONVERSIONS:
        x = values(shape, dtype)
        for source, target in ((first, second), (second, first)):
            axes = kw.Layout(source).permutation_to(target)
            yield transposition(
                f"{describe(x)}, {source} to {target}", kw.convert_layout, (x, source, target), axes
            )
            x = np.ascontiguousarray(x.transpose(axes))
    x = values((4096, 4096))
    yield transposition(f"{describe(x)}, transposed", kw.permute, (x, (1, 0)), (1, 0))
    yield reversed_crop()
    for shape, axes in random_permutations(seed=0):
        x = values(shape)
        yield transposition(
            f"{describe(x)}, axes {''.join(map(str, axes))}", kw.permute, (x, axes), axes
        )


def drawn(draw: np.random.Generator) -> Iterator[Case]:
    """Batches of odd images, with 2, 4 or many channels, in both directions."""
    for number, channels in enumerate([2, 4, 2, 4, 5, *[0] * 7]):
        channels = channels or log_uniform(draw, 9, 400)
        side = round((log_uniform(draw, 2e5, 1e7) / channels) ** 0.5)
        extents = {"N": int(draw.integers(1, 4)), "C": channels, "H": side | 1, "W": side + 3}
        source, target = ("NCHW", "NHWC")[:: 1 if (number + number // 2) % 2 else -1]
        dtype = draw.choice([np.float32, np.float32, np.float16, np.uint8])
        x, axes = (
            values([extents[a] for a in source], dtype),
            kw.Layout(source).permutation_to(target),
        )
        name = f"{describe(x)}, {source} to {target}"
        yield transposition(name, kw.convert_layout, (x, source, target), axes)
