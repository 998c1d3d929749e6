"""Scaled dot-product attention: the public op, and the one with all the options that models need.

`functions/attention.py` says what the options mean, and `attention_reference.py` computes them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.arrays.sizes import maximum, minimum
from kernelwise.core.errors import ArgumentError, DTypeError, ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops import attention_reference
from kernelwise.ops.accumulation import AccumulatingOp, float_dtype
from kernelwise.ops.attention_reference import Scoring
from kernelwise.ops.definition import Op, Sample, Work, moving_strides
from kernelwise.ops.epilogue import Epilogue

_ENDLESS = 1 << 60  # No length reaches a wider window, and positions in it could overflow.
_MASKED_ROWS = ("zeros", "nan", "guarded")
PRESENT = {"past_key": "key", "past_value": "value"}
"""Each cache, and the input that is appended to it."""


class AttentionDetail(NamedTuple):
    """`strides` reads each array, by name, over (*batch, key head, group, its last two axes)."""

    dtype: np.dtype
    batch: Shape
    key_heads: int
    group: int  # the query heads that share one key head
    queries: int
    keys: int  # including the past ones
    width: int
    value_width: int
    scoring: Scoring
    strides: Mapping[str, Strides]  # the result is named "out"
    epilogue: Epilogue

    @property
    def heads(self) -> int:
        return self.key_heads * self.group


def _number(op: str, name: str, value: Any, wanted: str, least: float = -math.inf) -> float | None:
    if value is not None and not (isinstance(value, Real) and least < float(value) < math.inf):
        raise ArgumentError(f"{op}: {name} must be {wanted} or None, not {value!r}")
    return None if value is None else float(value)


def _scoring(op: str, options: Mapping[str, Any]) -> Scoring:
    window, fill = options.get("window", (None, None)), options.get("fill", -math.inf)
    if not isinstance(window, tuple) or len(window) != 2:
        raise ArgumentError(f"{op}: window must be a pair (left, right), not {window!r}")
    left, right = (None if n is None else shapes.as_integer(op, "window", n) for n in window)
    left, right = (None if n is None or n >= _ENDLESS else n for n in (left, right))
    if any(n is not None and n < 0 for n in (left, right)):
        raise ArgumentError(f"{op}: window {window} must not be negative")
    if not isinstance(fill, Real) or not float(fill) < math.inf:
        raise ArgumentError(f"{op}: fill must be a finite number or -inf, not {fill!r}")
    if (masked_rows := options.get("masked_rows", "zeros")) not in _MASKED_ROWS:
        raise ArgumentError(f"{op}: masked_rows must be one of {_MASKED_ROWS}, not {masked_rows!r}")
    position = shapes.as_integer(op, "first_position", options.get("first_position", 0))
    right = 0 if shapes.as_flag(op, "causal", options["causal"]) else right
    return Scoring(
        _number(op, "scale", options["scale"], "a finite number"),
        _number(op, "softcap", options.get("softcap"), "a positive finite number", 0),
        float(fill),
        shapes.as_flag(op, "bias_after_mask", options.get("bias_after_mask", False)),
        None if left is None else position - left,
        None if right is None else position + right,
        masked_rows == "nan",
        masked_rows == "guarded",
    )


def _heads_of(x: Operand) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


class Attention(AccumulatingOp):
    name = "attention"
    kind = "attention"
    operands: tuple[str, ...] = ("query", "key", "value", "mask")
    sums_float_products = True
    least_axes = 2
    heads_inside = False  # the result's shape has the length before the heads

    def _mismatch(self, given: Mapping[str, Operand], a: str, b: str, what: str) -> ShapeError:
        return ShapeError(
            f"{self.name}: {a} has shape {given[a].shape} and {b} has shape {given[b].shape}, "
            f"but {what}"
        )

    def _batch_and_heads(self, given: Mapping[str, Operand]) -> tuple[Shape, int, int]:
        """The batch axes, the key heads and the group."""
        query, key, value = (given[name] for name in self.operands[:3])
        for name in self.operands[:3]:
            if given[name].ndim < self.least_axes:
                raise ShapeError(
                    f"{self.name}: {name} has shape {given[name].shape} but must be "
                    "(..., heads, length, width)"
                )
        if query.shape[-1] != key.shape[-1]:
            raise self._mismatch(given, "query", "key", "their widths must be equal")
        if key.shape[-2] != value.shape[-2]:
            raise self._mismatch(given, "key", "value", "their lengths must be equal")
        try:
            batch = shapes.broadcast_shapes(self.name, [x.shape[:-3] for x in (query, key, value)])
        except ShapeError:
            raise ShapeError(
                f"{self.name}: the batch axes of shapes {query.shape}, {key.shape} and "
                f"{value.shape} do not broadcast"
            ) from None
        heads, key_heads, value_heads = map(_heads_of, (query, key, value))
        if key_heads != value_heads and 1 not in (key_heads, value_heads):
            raise self._mismatch(given, "key", "value", "they must have equally many heads")
        shared, name = (value_heads, "value") if key_heads == 1 else (key_heads, "key")
        if heads in (shared, 1):
            return batch, shared, 1
        if not shared or heads % shared:
            raise self._mismatch(given, "query", name, f"{shared} heads do not divide {heads}")
        return batch, shared, heads // shared

    def _concatenations(self, given: Mapping[str, Operand], outer: Shape) -> tuple[Operand, ...]:
        if not PRESENT.keys() & given.keys():
            return ()
        if not PRESENT.keys() <= given.keys() or "offsets" in given:
            raise ArgumentError(
                f"{self.name}: past_key and past_value go together, with no offsets"
            )
        results = []
        for name, new_name in PRESENT.items():
            past, new = given[name], given[new_name]
            if past.dtype != new.dtype:
                raise DTypeError(f"{self.name}: {name} is {past} but {new_name} is {new}")
            if not past.shape[:-2] == new.shape[:-2] == outer or past.shape[-1] != new.shape[-1]:
                raise self._mismatch(
                    given, name, new_name, f"both must begin with {outer} and have one width"
                )
            results.append(
                Operand(new.dtype, (*outer, past.shape[-2] + new.shape[-2], new.shape[-1]))
            )
        if given["past_key"].shape[-2] != given["past_value"].shape[-2]:
            raise self._mismatch(given, "past_key", "past_value", "their lengths must be equal")
        return tuple(results)

    def _check_masks(self, given: Mapping[str, Operand], scores: Shape) -> None:
        for name, wanted in ("mask", "boolean or float"), ("bias", "float"):
            if (x := given.get(name)) is None:
                continue
            is_flags = name == "mask" and x.dtype == dtypes.boolean
            if not is_flags and not dtypes.is_float(dtypes.native(x.dtype)):
                raise DTypeError(f"{self.name}: {name} must be {wanted}, not {x.dtype}")
            pairs = zip(reversed(x.shape), reversed(scores), strict=False)
            if x.ndim > len(scores) or any(n != extent and n != 1 for n, extent in pairs):
                raise ShapeError(
                    f"{self.name}: {name} has shape {x.shape}, which does not broadcast to the "
                    f"scores' shape {scores}"
                )
        if (offsets := given.get("offsets")) is not None:
            if offsets.dtype not in (dtypes.int32, dtypes.int64) or offsets.ndim != 1:
                raise DTypeError(
                    f"{self.name}: offsets must be a vector of int32 or int64, not {offsets}"
                )
            if scores[-2] != scores[-1]:
                raise self._mismatch(given, "query", "key", "offsets need equal lengths")

    def set_output_and_detail(self, problem: Problem[AttentionDetail], out: Operand | None) -> None:
        given = dict(zip(problem.names, problem.inputs, strict=True))
        scoring = _scoring(self.name, problem.options)
        batch, key_heads, group = self._batch_and_heads(given)
        query, key, value = problem.inputs[:3]
        problem.later_outputs = self._concatenations(given, (*batch, key_heads))
        keys = (problem.later_outputs or [key])[0].shape[-2]
        (queries, width), value_width = query.shape[-2:], value.shape[-1]
        has_heads = max(query.ndim, key.ndim, value.ndim) > 2
        outer = (*batch, key_heads * group)[: len(batch) + has_heads]
        self._check_masks(given, (*outer, queries, keys))

        shape = (*outer, queries, value_width)
        self.set_output_shape(problem, self._swapped(shape), out)
        dtype = float_dtype(self.name, problem.inputs[:3])
        if out is None:
            # As in PyTorch, the result's memory order is the query's, so merging heads is free.
            follows = not self.heads_inside and query.ndim == len(shape)
            order = shapes.ufunc_result_order([moving_strides(query)[:-1]]) if follows else None
            order = order and [*order, len(order)]
            dense = shapes.dense_strides(problem.output.shape, dtype.itemsize, order)
            problem.output = Operand(dtype, problem.output.shape, dense)

        def over_groups(name: str, x: Operand) -> Strides:
            per_group = name in ("key", "value", *PRESENT)
            # A key's length never broadcasts, so a length of 1 needs no program of its own.
            own = x.strides[-2:] if per_group else ()
            rest = x.ndim - len(own)
            moving = moving_strides(Operand(x.dtype, x.shape[:rest], x.strides[:rest]))
            *before, head, down, across = (0,) * (len(batch) + 3 - x.ndim) + moving + own
            return (*before, *((head, 0) if per_group else (head * group, head)), down, across)

        given["out"] = Operand(dtype, shape, self._swapped(problem.output.strides))
        strides = {name: over_groups(name, x) for name, x in given.items() if name != "offsets"}
        epilogue = Epilogue.rounding(dtypes.working_dtype(dtype), dtype).into(self.name, out)
        problem.detail = AttentionDetail(
            dtype,
            batch,
            key_heads,
            group,
            queries,
            keys,
            width,
            value_width,
            scoring,
            strides,
            epilogue,
        )

    def _swapped(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        """Converts between the result's axes and (..., heads, length, width), either way."""
        return (*axes[:-3], axes[-2], axes[-3], axes[-1]) if self.heads_inside else axes

    def _joined(self, problem: Problem, inputs: Sequence[Any]) -> dict[str, np.ndarray]:
        """The inputs by name, with the past keys and values before the new ones."""
        arrays = dict(zip(problem.names, map(np.asarray, inputs), strict=True))
        for past, new in PRESENT.items() if problem.later_outputs else ():
            arrays[new] = np.concatenate([arrays.pop(past), arrays[new]], -2)
        return arrays

    def _computed(
        self, problem: Problem[AttentionDetail], inputs: Sequence[Any], bound: bool
    ) -> np.ndarray:
        detail = problem.detail
        outer = (*detail.batch, detail.key_heads, detail.group)
        arrays = self._joined(problem, inputs)
        result = attention_reference.attend(arrays, detail.scoring, detail.dtype, outer, bound)
        result = result.reshape(self._swapped(problem.output.shape))
        return result.swapaxes(-2, -3) if self.heads_inside else result

    def before_epilogue(self, problem: Problem[AttentionDetail], inputs: Sequence[Any]) -> Any:
        return self._computed(problem, inputs, bound=False)

    def magnitude(self, problem: Problem[AttentionDetail], inputs: Sequence[Any]) -> Any:
        return self._computed(problem, inputs, bound=True)

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        return super().numpy({**arguments, "out": None})

    def work(self, problem: Problem[AttentionDetail]) -> Work:
        if (detail := problem.detail) is None:
            return super().work(problem)
        rows = math.prod(detail.batch) * detail.heads * detail.queries
        flops = 2 * rows * keys_in_sight(problem) * (detail.width + detail.value_width)
        return super().work(problem)._replace(flops=flops)

    def samples(self) -> Iterator[Sample]:
        for number, (heads, key_heads, queries, keys, width) in enumerate(_SAMPLE_SIZES):
            given: dict[str, Shape] = {"query": (2, heads, queries, width)}
            given |= dict.fromkeys(("key", "value"), (2, key_heads, keys, width))
            if number % 3:
                given["mask"] = (queries, keys) if number % 3 == 1 else (2, 1, 1, keys)
            yield Sample(given, {"causal": number % 4 == 3})


class FusedAttention(Attention):
    name = "fused_attention"
    operands = (*Attention.operands, "bias", *PRESENT, "offsets")
    least_axes = 3
    heads_inside = True

    def reference(self, problem: Problem[AttentionDetail], inputs: Sequence[Any]) -> Any:
        result = super().reference(problem, inputs)
        if not problem.later_outputs:
            return result
        joined = self._joined(problem, inputs)
        return result, *(joined[name] for name in PRESENT.values())

    def allowed_error(self, problem: Problem, inputs: Sequence[Any], expected: np.ndarray) -> Any:
        """`expected` may be any of the results, and the concatenations are exact."""
        joined = self._joined(problem, inputs)
        for name in PRESENT.values() if problem.later_outputs else ():
            if (
                expected.shape == joined[name].shape
                and expected.tobytes() == joined[name].tobytes()
            ):
                return 0
        return super().allowed_error(problem, inputs, expected)

    def samples(self) -> Iterator[Sample]:
        for queries in 1, 19:
            given: dict[str, Shape] = {"query": (2, 4, queries, 16)}
            given |= dict.fromkeys(("key", "value"), (2, 2, queries, 16))
            options = {"causal": True, "first_position": 70, "window": (66, None), "softcap": 9.0}
            yield Sample(given | dict.fromkeys(PRESENT, (2, 2, 70, 16)), options)
            yield Sample(given | {"mask": (queries,), "bias": (4, queries, queries)})


def keys_in_sight(problem: Problem[AttentionDetail]) -> int:
    """About how many keys an average query sees, leaving masks aside. It may be symbolic."""
    detail = problem.detail
    if "offsets" in problem.names:
        return detail.keys // maximum(1, problem.inputs[-1].size - 1)
    first, last, middle = detail.scoring.first_key, detail.scoring.last_key, detail.queries // 2
    stop = detail.keys if last is None else minimum(detail.keys, middle + last + 1)
    return maximum(0, stop - (0 if first is None else maximum(0, middle + first)))


# Each is (heads, key heads, queries, keys, width), around the edges of the kernels' tiles.
_SAMPLE_SIZES = [(1, 1, 1, 1, 1), (2, 2, 3, 0, 4), (2, 1, 1, 131, 16)]
_SAMPLE_SIZES += [(2, 1, 49, 64, 16), (3, 3, 17, 65, 5)]

ATTENTION_OPS: tuple[Op, ...] = (Attention(), FusedAttention())
