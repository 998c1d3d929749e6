"""Attention in float64 with NumPy, and the bound on a kernel's distance from it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.shapes import Shape
from kernelwise.ops.accumulation import widened

_BLOCK_SCORES = 1 << 21  # computed at once, so that memory stays linear in the length


class Scoring(NamedTuple):
    """How scores are made. Query i sees the keys from `i + first_key` to `i + last_key`."""

    scale: float | None
    softcap: float | None
    fill: float
    bias_after_mask: bool
    first_key: int | None
    last_key: int | None
    nan_rows: bool  # a query whose scores are all -inf gives NaN
    guarded: bool  # a query whose weights are NaN gives zeros


def _overflowed(x: np.ndarray, working: np.dtype) -> np.ndarray:
    """Scores overflow where the kernels' do: the sum of two masks of the lowest float is -inf."""
    rounded = x.astype(working)
    return np.where(np.isinf(rounded), rounded, x)


def _in_sight(
    rows: np.ndarray, keys: int, scoring: Scoring, offsets: np.ndarray | None
) -> np.ndarray:
    """Which keys these queries see, leaving masks aside."""
    ahead = np.arange(keys) - rows[:, None]
    seen = np.ones(ahead.shape, bool)
    if scoring.first_key is not None:
        seen &= ahead >= scoring.first_key
    if scoring.last_key is not None:
        seen &= ahead <= scoring.last_key
    if offsets is not None:
        sequence = np.searchsorted(np.maximum.accumulate(offsets), np.arange(keys), "right")
        seen &= sequence == sequence[rows, None]
    return seen


def _scores(
    block: Mapping[str, np.ndarray], scoring: Scoring, working: np.dtype, bound: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The scores, and with `bound` the error of each, in eps."""
    query, key, mask = block["query"], block["key"].swapaxes(-1, -2), block.get("mask")
    scores, error = _overflowed(query @ key, working), np.zeros(())
    if bound:
        floor = np.finfo(working).smallest_normal  # scaling the query may underflow
        error = (query.shape[-1] + 2) * (np.maximum(abs(query), floor) @ abs(key))
    if scoring.softcap is not None:  # tanh shrinks errors, and adds its own
        scores = scoring.softcap * np.tanh(scores / scoring.softcap)
        error = error + 6 * abs(scores)
    terms = [widened(block.get("bias", 0), working)]
    if mask is not None and mask.dtype == bool:
        scores, error = np.where(mask, scores, 0), np.where(mask, error, 0)
        terms = [terms[0] if scoring.bias_after_mask else np.where(mask, terms[0], 0)]
        terms.append(np.where(mask, 0, widened(scoring.fill, working)))
    elif mask is not None:
        terms.append(widened(mask, working))
    addend = _overflowed(np.asarray(sum(terms)), working)
    scores = np.where(addend == -np.inf, -np.inf, _overflowed(scores + addend, working))
    return scores, error + sum(map(abs, terms)) + abs(scores) if bound else error


def _weighted_mean(scores: np.ndarray, value: np.ndarray, scoring: Scoring) -> np.ndarray:
    """Each score above -inf has a positive weight, even if that is too small for a float."""
    highest = scores.max(-1, keepdims=True)
    weights, finite = np.exp(scores - highest), np.isfinite(value)
    result = (weights / weights.sum(-1, keepdims=True)) @ np.where(finite, value, 0)
    for special in () if finite.all() else (np.inf, -np.inf, np.nan):
        holds = np.isnan(value) if math.isnan(special) else value == special
        result = result + np.where((scores > -np.inf) @ holds, special, 0)
    is_empty = ~np.isfinite(highest) if scoring.guarded else highest == -np.inf
    return np.where(is_empty, math.nan if scoring.nan_rows else 0, result)


def _error_bound(
    scores: np.ndarray, score_error: np.ndarray, value: np.ndarray, working: np.dtype
) -> np.ndarray:
    """The bound on each element of the result, in eps.

    Let a kernel's weight for key j be within `drift[j]` of the true `w[j]`. The true result o
    satisfies `sum(w * (v - o)) = 0`, so the kernel's differs from it by at most
    `sum(drift * |v - o|) / sum(the kernel's weights)`. Rounding the two sums, and rescaling them
    as the maximum grows, adds 2 eps for each key. No mean lies beyond the values' own range.
    """
    limits, keys = np.finfo(working), scores.shape[-1]
    eps, tiny = float(limits.eps), float(limits.smallest_normal)
    size, seen = np.where(np.isfinite(value), abs(value), 0), scores > -np.inf
    shifted = scores - scores.max(-1, keepdims=True)
    # The subtraction and exp's argument reduction each round, and its polynomial is within 4 ulp.
    slack = np.where(seen, eps * score_error - 2 * eps * shifted + 4 * eps, 0)
    weights = np.exp(shifted)
    # Weights below the smallest normal number are flushed.
    drift = np.exp(shifted + slack) * -np.expm1(-slack) + 2 * tiny * seen
    mean_size = weights @ size / weights.sum(-1, keepdims=True)
    least_total = np.exp(shifted - slack).sum(-1, keepdims=True)
    bound = (drift @ size + drift.sum(-1, keepdims=True) * mean_size) / least_total
    bound = np.fmin(bound, 2 * size.max(-2, keepdims=True))
    return np.asarray(bound / eps + (2 * keys + 8) * (np.nan_to_num(mean_size) + tiny))


def attend(
    arrays: Mapping[str, np.ndarray], scoring: Scoring, dtype: np.dtype, outer: Shape, bound: bool
) -> np.ndarray:
    """The result or its error bound, as (*batch, key head, group, query, width).

    `outer` is that shape without its last two axes.
    """
    working = dtypes.working_dtype(dtype)
    (queries, width), (keys, value_width) = arrays["query"].shape[-2:], arrays["value"].shape[-2:]
    result = np.zeros((*outer, queries, value_width))
    if not result.size or not keys:
        return result

    def by_groups(name: str) -> np.ndarray:
        x = arrays[name][(None,) * (len(outer) + 1 - arrays[name].ndim)]
        alone = name in ("key", "value") or x.shape[-3] == 1
        return x[..., None, :, :] if alone else x.reshape(*x.shape[:-3], *outer[-2:], *x.shape[-2:])

    step = max(1, _BLOCK_SCORES // (math.prod(outer) * keys))
    scale = 1 / math.sqrt(max(1, width)) if scoring.scale is None else scoring.scale
    with np.errstate(all="ignore"):
        query, key, value = (widened(by_groups(x), working) for x in ("query", "key", "value"))
        by_rows = {name: by_groups(name) for name in ("mask", "bias") if name in arrays}
        by_rows["query"] = query * scale
        for start in range(0, queries, step):
            rows = slice(start, start + step)
            block = {n: x[..., rows, :] if x.shape[-2] > 1 else x for n, x in by_rows.items()}
            scores, error = _scores(block | {"key": key}, scoring, working, bound)
            seen = _in_sight(np.arange(queries)[rows], keys, scoring, arrays.get("offsets"))
            scores = np.where(seen, scores, -np.inf)
            result[..., rows, :] = (
                _error_bound(scores, error, value, working)
                if bound
                else _weighted_mean(scores, value, scoring)
            )
    return result
