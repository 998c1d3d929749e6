"""Matrix products, against NumPy, PyTorch and JAX."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import torch
from elementwise import log_uniform, values
from harness import Case, bound, roofline
from peers import in_jax, in_torch

import kernelwise as kw

TOLERANCES = {"float32": 1e-4, "float64": 1e-12, "float16": 2e-3, "bfloat16": 2e-2, "int32": 0}


def case(
    m: int,
    k: int,
    n: int,
    dtype: Any = np.float32,
    batch: tuple[int, ...] = (),
    transposed: str = "",
) -> Case:
    stored = [
        values((*batch, *(shape[::-1] if name in transposed else shape)), dtype)
        for name, shape in (("a", (m, k)), ("b", (k, n)))
    ]

    def viewed(*arrays: Any) -> list[Any]:
        return [x.T if name in transposed else x for name, x in zip("ab", arrays, strict=True)]

    a, b = viewed(*stored)
    peers = {
        "NumPy": bound(np.matmul, a, b),
        "PyTorch": in_torch(torch.matmul, a, b),
        "JAX": in_jax(lambda *arrays: jnp.matmul(*viewed(*arrays)), *stored),
    }
    size = int(np.prod(batch)) * m * n
    limit = roofline(
        2 * size * k * max(1, a.itemsize // 4), a.nbytes + b.nbytes + size * a.itemsize
    )
    name = (
        f"{''.join(f'{count} of ' for count in batch)}({m}, {k}, {n}) {a.dtype}"
        + f", {transposed} transposed" * bool(transposed)
    )
    return Case(name, kw.matmul, (a, b), peers, limit, TOLERANCES[a.dtype.name])


def cases() -> Iterator[Case]:
    for side in (8, 64, 256, 1024, 2048):
        yield case(side, side, side)
    for shape in [(1, 4096, 4096), (8, 4096, 4096), (128, 768, 3072), (100_000, 3, 3)]:
        yield case(*shape)
    yield case(4, 4, 4, batch=(10_000,))
    yield case(128, 64, 128, batch=(96,))
    yield case(1024, 1024, 1024, transposed="a")
    yield case(1024, 1024, 1024, transposed="b")
    yield case(512, 512, 512, np.float64)
    for dtype in (np.float16, ml_dtypes.bfloat16, np.int32):
        yield case(256, 256, 256, dtype)


def drawn(draw: np.random.Generator) -> Iterator[Case]:
    for number in range(12):
        batch = (log_uniform(draw, 4, 300),) * (number % 4 == 3)
        m, k, n = (log_uniform(draw, 3, 150 if batch else 2000) for _ in range(3))
        dtype = np.float64 if number % 6 == 5 else np.float32
        yield case(m, k, n, dtype, batch, "" if batch else str(draw.choice(["", "", "a", "b"])))
    for _ in range(2):  # a table of samples, times its own kind and times a vector
        samples, features = log_uniform(draw, 5e3, 2e5), log_uniform(draw, 3, 150)
        yield case(features, samples, features, transposed="a")
        yield case(samples, features, 1)
