"""quantised_linear: float32 rows times a weight that is held as codes. See `packed_codes`.

An element of the weight is `(decode(code) - zero) * scale`, with the zero and the scale of its
block of inputs. With `rounds_x`, x is first rounded to int8, so that the products are integers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays.dtypes import float32, uint8, uint16, uint32
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import pin
from kernelwise.core.errors import ArgumentError, DTypeError, ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops import packed_codes
from kernelwise.ops.definition import ProblemKey, Sample
from kernelwise.ops.epilogue import Epilogue
from kernelwise.ops.packed_codes import INT4, PANEL, UINT4, WORD
from kernelwise.ops.products import SumOfProducts, rows_as_batch

ROUNDED_PEAK = 127
_LONGEST_ROUNDED_GROUP = 32  # Sums of so many products of an int8 and a nibble fit 16 bits.


class QuantisedProduct(NamedTuple):
    dtype: np.dtype
    depth: int
    outputs: int
    block: int
    code_dtype: str
    nibbles: bool
    has_zeros: bool
    rounded_group: int  # how many neighbours in x are rounded with one scale; 0 if none are
    epilogue: Epilogue
    weight: np.ndarray | None = None  # the codes, if they never change


def can_round_x(code_dtype: str, inputs: int, block: int) -> bool:
    return code_dtype in (INT4, UINT4) and inputs % WORD == 0 == block % WORD


def rounded(x: np.ndarray, group: int) -> np.ndarray:
    """Each group of neighbours as whole multiples of its largest magnitude over `ROUNDED_PEAK`."""
    groups = x.reshape(*x.shape[:-1], x.shape[-1] // group, group)
    step = np.abs(groups).max(-1, keepdims=True) / np.float32(ROUNDED_PEAK)
    counts = np.rint(groups / np.maximum(step, np.finfo(float32).smallest_normal))
    return np.asarray(counts.astype(np.float64) * step).reshape(x.shape)


class QuantisedLinear(SumOfProducts):
    name = "quantised_linear"
    kind = "fully_connected"
    operands = ("x", "codes", "scales", "zeros")
    reads_contiguous = True
    batch_axes = rows_as_batch

    def set_output_and_detail(
        self, problem: Problem[QuantisedProduct], out: Operand | None
    ) -> None:
        (x, codes, scales, *zeros), options = problem.inputs, problem.options
        outputs, block, name = pin(options["outputs"]), pin(options["block"]), options["code_dtype"]
        nibbles = packed_codes.holds_nibbles(codes.dtype, name)
        wanted = uint32 if nibbles or name in (INT4, UINT4) else packed_codes.code_bits(name)
        given = [each.dtype for each in problem.inputs]
        if given != [float32, wanted, float32, uint8][: len(given)] or not x.shape:
            raise DTypeError(f"{self.name}: {problem.inputs} are not rows, codes, scales and zeros")
        depth, panels = pin(x.shape[-1]), ceil_div(outputs, PANEL)
        if block < 1 or (block % WORD and block < depth):
            raise ArgumentError(f"{self.name}: block is {block}, which is no multiple of {WORD}")
        counts = [ceil_div(depth, n) for n in (WORD if nibbles else 1, block, block)]
        for operand, count in zip((codes, scales, *zeros), counts, strict=False):
            if pin(operand.shape) != (shape := (panels, count, PANEL)):
                raise ShapeError(f"{self.name}: {operand} must have shape {shape}")
        if options["rounds_x"] and not can_round_x(name, depth, block):
            raise ArgumentError(f"{self.name}: rounds_x needs whole words of 4-bit integers")
        group = gcd(block, depth, _LONGEST_ROUNDED_GROUP) if options["rounds_x"] else 0
        self.set_output_shape(problem, (*x.shape[:-1], outputs), out)
        epilogue = Epilogue.rounding(float32, float32).into(self.name, out)
        problem.detail = QuantisedProduct(
            float32, depth, outputs, block, name, nibbles, bool(zeros), group, epilogue
        )

    def epilogue_lanes(self, problem: Problem[QuantisedProduct]) -> float:
        return problem.detail.outputs

    def profile(self, problem: Problem[QuantisedProduct]) -> ProblemKey:
        pattern, _ = super().profile(problem)
        return ProblemKey((*pattern, problem.detail.depth), problem.inputs[0].shape[:-1])

    def _factors(self, problem: Problem[QuantisedProduct], inputs: Sequence[Any]) -> list[Any]:
        detail, (x, codes, scales) = problem.detail, map(np.asarray, inputs[:3])
        values = packed_codes.decoded(codes, detail.code_dtype, detail.outputs, detail.depth)
        zeros = np.asarray(inputs[3]) if detail.has_zeros else None
        weight = packed_codes.dequantised(values, scales, zeros, detail.block)
        x = rounded(x, detail.rounded_group) if detail.rounded_group else x
        return [each.astype(np.float64) for each in (x, weight)]

    def sums(self, problem: Problem[QuantisedProduct], a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.asarray(a @ b.T)

    def before_epilogue(self, problem: Problem[QuantisedProduct], inputs: Sequence[Any]) -> Any:
        return self.sums(problem, *self._factors(problem, inputs))

    def magnitude(self, problem: Problem[QuantisedProduct], inputs: Sequence[Any]) -> Any:
        """As for `linear`."""
        sizes = self.sums(problem, *map(np.abs, self._factors(problem, inputs)))
        return (problem.detail.depth + 2) * sizes

    def samples(self) -> Iterator[Sample]:
        for rows, inputs, outputs, block, name, has_zeros, rounds_x in _SAMPLES:
            bits = {INT4: uint32, UINT4: uint32, "bfloat16": uint16}.get(name, uint8)
            panels, words = ceil_div(outputs, PANEL), ceil_div(inputs, WORD)
            given = {
                "x": (rows, inputs),
                "codes": (panels, words if bits == uint32 else inputs, PANEL),
                "scales": (panels, ceil_div(inputs, block), PANEL),
            }
            yield Sample(
                given | ({"zeros": given["scales"]} if has_zeros else {}),
                {"outputs": outputs, "block": block, "code_dtype": name, "rounds_x": rounds_x},
                {"x": float32, "codes": bits, "scales": float32, "zeros": uint8},
            )


# rows, inputs, outputs, block, the codes' dtype, whether there are zeros, whether x is rounded
_SAMPLES = [
    (1, 64, 16, 32, INT4, False, False),
    (3, 77, 37, 16, UINT4, True, False),
    (17, 403, 70, 128, INT4, False, False),
    (2, 5, 1, 5, "int8", False, False),
    (9, 50, 21, 24, "uint8", True, False),
    (1, 96, 40, 32, UINT4, True, True),
    (11, 144, 35, 64, INT4, False, True),
]
