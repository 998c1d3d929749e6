"""Elementwise ops and fused chains, against NumPy, PyTorch, numexpr and JAX."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import torch
from harness import Case, bound, copy_limit
from peers import in_jax, in_numexpr, in_torch

import kernelwise as kw

MI = 1 << 20
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
generator = np.random.default_rng(0)


def values(shape: Any, dtype: Any = np.float32) -> np.ndarray:
    if np.dtype(dtype).kind in "iu":
        return generator.integers(0, 256, shape, dtype)
    return (generator.random(shape, np.float32) + 0.5).astype(dtype)


def case(
    name: str,
    ours: Callable[..., Any],
    arrays: tuple[Any, ...],
    peers: dict[str, Any],
    tolerance: float = 0,
) -> Case:
    moved = ours(*arrays).nbytes + sum(np.asarray(array).nbytes for array in arrays)
    return Case(name, ours, arrays, peers, copy_limit(moved), tolerance)


def binary(
    name: str, op: str, a: np.ndarray, b: np.ndarray, jax_form: Any = None, tolerance: float = 0
) -> Case:
    formula = {"add": "a+b", "subtract": "a-b", "multiply": "a*b", "divide": "a/b", "power": "a**b"}
    peers = {
        "NumPy": bound(getattr(np, op), a, b),
        "PyTorch": in_torch(getattr(torch, "pow" if op == "power" else op), a, b),
        "JAX": jax_form or in_jax(getattr(jnp, op), a, b),
    }
    if a.dtype.itemsize != 2:
        peers["numexpr"] = in_numexpr(formula.get(op, f"{op}(a, b)"), a, b)
    return case(name, getattr(kw, op), (a, b), peers, tolerance)


def clamp(x: np.ndarray) -> Case:
    peers = {
        "NumPy": bound(np.clip, x, 0.75, 1.25),
        "PyTorch": in_torch(torch.clamp, x, 0.75, 1.25),
        "JAX": in_jax(lambda x: jnp.clip(x, 0.75, 1.25), x),
        "numexpr": in_numexpr("minimum(maximum(a, b), c)", x, np.float32(0.75), np.float32(1.25)),
    }
    return case("float32 clamp, 1 Mi", kw.clamp, (x, 0.75, 1.25), peers)


def chain(a: Any, b: Any, c: Any) -> Any:
    return (a - b) * c + a * a - b / c


def fused_chain() -> Case:
    arrays = tuple(values(4 * MI) for _ in range(3))
    peers = {
        "NumPy": bound(chain, *arrays),
        "PyTorch": in_torch(chain, *arrays),
        "JAX": in_jax(chain, *arrays),
        "numexpr": in_numexpr("(a-b)*c + a*a - b/c", *arrays),
    }
    return case("fused (a-b)*c + a*a - b/c, 4 Mi", kw.jit(chain), arrays, peers, 1e-6)


def normalised_image() -> Case:
    @kw.jit
    def prepare(image: Any) -> Any:
        return kw.convert_layout((image.astype("float32") / 255 - MEAN) / STD, "HWC", "CHW")

    def in_place(planes: Any, mean: Any, std: Any) -> Any:
        planes /= 255
        planes -= mean
        planes /= std
        return planes

    image, mean, std = values((1080, 1920, 3), np.uint8), MEAN[:, None, None], STD[:, None, None]
    dense = torch.contiguous_format
    peers = {
        "NumPy": lambda: in_place(
            image.transpose(2, 0, 1).astype(np.float32, order="C"), mean, std
        ),
        "PyTorch": in_torch(
            lambda x, m, s: in_place(
                x.permute(2, 0, 1).to(torch.float32, memory_format=dense), m, s
            ),
            image,
            mean,
            std,
        ),
        "JAX": in_jax(
            lambda x: ((x.astype(jnp.float32) / 255 - MEAN) / STD).transpose(2, 0, 1), image
        ),
    }
    return case("uint8 1080p HWC to normalised float32 CHW", prepare, (image,), peers, 1e-6)


def cases() -> Iterator[Case]:
    for label, size in {"8": 8, "1 Ki": 1024, "64 Ki": 65536, "1 Mi": MI, "16 Mi": 16 * MI}.items():
        yield binary(f"float32 add, {label}", "add", values(size), values(size))
    for op, dtype, tolerance in [
        ("add", np.float16, 0),
        ("multiply", ml_dtypes.bfloat16, 0),
        ("divide", np.float64, 0),
        ("add", np.int32, 0),
        ("power", np.float32, 1e-6),
        ("maximum", np.float32, 0),
    ]:
        name = f"{np.dtype(dtype)} {op}, 1 Mi"
        yield binary(name, op, values(MI, dtype), values(MI, dtype), tolerance=tolerance)
    yield clamp(values(MI))
    yield binary("1080×1920×3 minus a mean of 3", "subtract", values((1080, 1920, 3)), MEAN)
    yield binary(
        "the same as uint8, times 3 float32", "multiply", values((1080, 1920, 3), np.uint8), STD
    )
    yield binary(
        "8×512×7×7 plus a 512×1×1 bias", "add", values((8, 512, 7, 7)), values((512, 1, 1))
    )
    a, b = values((2048, 2048)), values((2048, 2048))
    yield binary("a + b.T, 2048²", "add", a, b.T, in_jax(lambda a, b: a + b.T, a, b))
    a, b = values(2 * MI), values(2 * MI)
    yield binary(
        "a[::2] + b[::2], 1 Mi", "add", a[::2], b[::2], in_jax(lambda a, b: a[::2] + b[::2], a, b)
    )
    yield fused_chain()
    yield normalised_image()


def log_uniform(draw: np.random.Generator, low: float, high: float) -> int:
    return round(low * (high / low) ** draw.random())


def drawn(draw: np.random.Generator) -> Iterator[Case]:
    """Odd sizes, with operands that are alike, per channel, per row, cropped or transposed."""
    for form in ("alike", "channels", "rows", "crop", "transposed", "channels") * 2:
        op = str(draw.choice(["add", "subtract", "multiply", "divide"]))
        dtype = draw.choice([np.float32, np.float32, np.float64, np.float16])
        shape = log_uniform(draw, 100, 2000), log_uniform(draw, 100, 2000)
        a, b, in_place = values(shape, dtype), values(shape, dtype), None
        if form == "channels":
            channels = draw.choice([2, 4, 5])
            a, b = values((*shape, channels), dtype), values(channels, dtype)
        elif form == "rows":
            b = b[:, :1].copy()
        elif form != "alike":
            view = (lambda x: x[3:, 5:]) if form == "crop" else (lambda x: x.T)
            b = values((shape[0] + 3, shape[1] + 5) if form == "crop" else shape[::-1], dtype)
            in_place = in_jax(lambda a, b, op=op, view=view: getattr(jnp, op)(a, view(b)), a, b)
            b = view(b)
        name = f"{a.dtype} {op}, {'×'.join(map(str, a.shape))}, {form}"
        yield binary(name, op, a, b, in_place, 1e-3 if a.itemsize == 2 else 1e-6)
