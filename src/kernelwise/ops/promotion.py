"""Which dtypes an elementwise op computes in, by NumPy 2's rules.

A rule is given dtypes, with `int`, `float` and `complex` for Python scalars, and answers with the
dtype that each argument is cast to, then that of the result.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from kernelwise.core.arrays.dtypes import bfloat16, boolean, float16, float32, is_bfloat16, uint8

Kind: TypeAlias = np.dtype | type[int] | type[float] | type[complex]
LoopRule: TypeAlias = Callable[[Sequence[Kind]], tuple[np.dtype, ...]]


def _with_bfloat16(rule: LoopRule) -> LoopRule:
    """bfloat16 promotes as float16 does, and the two together give float32."""

    def extended(kinds: Sequence[Kind]) -> tuple[np.dtype, ...]:
        if not any(map(is_bfloat16, kinds)):
            return rule(kinds)
        if float16 in kinds:
            return rule([float32 if is_bfloat16(kind) else kind for kind in kinds])
        loop = rule([float16 if is_bfloat16(kind) else kind for kind in kinds])
        return tuple(bfloat16() if dtype == float16 else dtype for dtype in loop)

    return extended


def like(ufunc: np.ufunc) -> LoopRule:
    return _with_bfloat16(lambda kinds: ufunc.resolve_dtypes((*kinds, None)))


@_with_bfloat16
def common(kinds: Sequence[Kind]) -> tuple[np.dtype, ...]:
    """All in the one dtype that can hold them."""
    dtype = np.result_type(*(kind if isinstance(kind, np.dtype) else kind() for kind in kinds))
    return (dtype,) * (len(kinds) + 1)


def float32_to_uint8(kinds: Sequence[Kind]) -> tuple[np.dtype, ...]:
    return (*(float32 for _ in kinds), uint8)


def selection(kinds: Sequence[Kind]) -> tuple[np.dtype, ...]:
    return (boolean, *common(kinds[1:]))


def truth_values(kinds: Sequence[Kind]) -> tuple[np.dtype, ...]:
    return (boolean,) * (len(kinds) + 1)


def part(kinds: Sequence[Kind]) -> tuple[np.dtype, ...]:
    """A complex number gives the dtype of its real part, and any other gives its own."""
    dtype = common(kinds)[0]
    return dtype, np.finfo(dtype).dtype if dtype.kind == "c" else dtype
