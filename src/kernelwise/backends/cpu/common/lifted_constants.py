"""Moves an epilogue's arbitrary numbers out of the code, into the launch's first words."""

from __future__ import annotations

from functools import lru_cache
from typing import cast

import numpy as np

from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Builder, Value
from kernelwise.core.arrays.dtypes import float32, float64
from kernelwise.core.arrays.expressions import Expr

_WORD = "word"  # the op of a lifted constant, whose value is its position among the words
# Other ops, such as a power or a maximum, give shorter code for a number that they know.
_INDIFFERENT_OPS = ("add", "subtract", "multiply", "quantise")


def _arbitrary_bytes(node: Expr) -> bytes | None:
    """None unless the node is a float that is large or has a long mantissa.

    The others, such as 0.5 and 3, recur in every layer, and knowing them may simplify the code.
    """
    source = node.args[0] if node.op == "cast" else node
    if source.op != "constant" or not {source.dtype, node.dtype} <= {float32, float64}:
        return None
    with np.errstate(all="ignore"):
        number = source.number.astype(node.dtype)
    bits: bytes = number.tobytes()
    return bits if np.isfinite(number) and (any(bits[:2]) or abs(number) > 8) else None


@lru_cache(maxsize=1024)
def lift_constants(expr: Expr) -> tuple[Expr, tuple[int, ...]]:
    """The expression that reads its arbitrary constants from words, and those words."""
    positions: dict[bytes, int] = {}
    new: dict[Expr, Expr] = {}

    def lifted(arg: Expr) -> Expr:
        if (bits := _arbitrary_bytes(arg)) is None:
            return new[arg]
        position = positions.setdefault(bits, len(positions))
        return Expr(_WORD, arg.dtype, value=position.to_bytes(4))

    for node in expr.nodes():
        args = map(lifted if node.op in _INDIFFERENT_OPS else new.__getitem__, node.args)
        new[node] = Expr(node.op, node.dtype, tuple(args), node.value)
    return new[expr], tuple(int.from_bytes(bits, "little", signed=True) for bits in positions)


def load_constants(k: Builder, expr: Expr) -> dict[Expr, Value]:
    words = cast(KernelBuilder, k).parameters
    lifted = (node for node in expr.nodes() if node.op == _WORD)
    return {n: (words + int.from_bytes(n.value)).view(n.dtype).invariant() for n in lifted}
