"""Attention by its definition, and the cases that every device's kernels get."""

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.functions.attention import fused_attention

from support import bfloat16

LOWEST = float(np.finfo("f4").min)


def normal(shape, dtype="f4", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def flags(shape, share=0.6, seed=0):
    return np.random.default_rng([seed, *shape]).random(shape) < share


def heads(queries, keys, width=16, value_width=None, counts=(4, 2), batch=(2,), dtype="f4"):
    """A query, a key and a value."""
    return {
        "query": normal((*batch, counts[0], queries, width), dtype, 1),
        "key": normal((*batch, counts[1], keys, width), dtype, 2),
        "value": normal((*batch, counts[1], keys, value_width or width), dtype, 3),
    }


def by_definition(
    query,
    key,
    value,
    mask=True,
    bias=0.0,
    past_key=None,
    past_value=None,
    offsets=(),
    *,
    scale=None,
    causal=False,
    first_position=0,
    window=(None, None),
    softcap=None,
    fill=-np.inf,
    bias_after_mask=False,
    masked_rows="zeros",
):
    """The result in float64, as (..., heads, length, width)."""
    if past_key is not None:
        key, value = (np.concatenate(x, -2) for x in ((past_key, key), (past_value, value)))
    query, key, value = (x.astype("f8") for x in (query, key, value))
    count = max(x.shape[-3] for x in (query, key, value))
    query, key, value = (np.repeat(x, count // x.shape[-3], -3) for x in (query, key, value))
    mask, bias = np.asarray(mask), np.asarray(bias).astype("f8")
    with np.errstate(all="ignore"):
        scores = (
            query @ key.swapaxes(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
        )
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        if mask.dtype != bool:
            scores, hidden = scores + bias + mask.astype("f8"), mask.astype("f8") + bias == -np.inf
        elif bias_after_mask:
            scores = np.where(mask, scores, fill) + bias
            hidden = np.where(mask, 0, fill) + bias == -np.inf
        else:
            scores, hidden = (
                np.where(mask, scores + bias, fill),
                np.where(mask, bias, fill) == -np.inf,
            )
        scores = np.where(hidden, -np.inf, scores)
        outer = np.broadcast_shapes(scores.shape[:-2], value.shape[:-2])
        scores, value = (np.broadcast_to(x, outer + x.shape[-2:]) for x in (scores, value))
        result, keys = np.zeros((*scores.shape[:-1], value.shape[-1])), scores.shape[-1]
        for *head, row in np.ndindex(scores.shape[:-1]) if keys else ():
            position, (left, right) = first_position + row, window
            starts = [
                0,
                *(n for n in offsets if n <= row),
                *([] if left is None else [position - left]),
            ]
            stops = [keys, *(n for n in offsets if n > row)]
            stops += [position + 1] * causal + ([] if right is None else [position + right + 1])
            own = scores[(*head, row)]
            seen = [n for n in range(max(starts), min(stops)) if own[n] != -np.inf]
            if not seen or (masked_rows == "guarded" and not np.isfinite(own[seen]).all()):
                result[(*head, row)] = np.nan if masked_rows == "nan" else 0
                continue
            weights = np.maximum(np.exp(own[seen] - own[seen].max()), 1e-300)
            result[(*head, row)] = (weights[:, None] / weights.sum() * value[(*head, seen)]).sum(0)
    return result


def assert_attends(result, arguments):
    """The result has its heads before its length. The tolerance suits scores of about 1."""
    expected = by_definition(**arguments)
    rounding = float(dtypes.finfo(result.dtype).eps)
    summing = 32 * float(np.finfo(dtypes.working_dtype(result.dtype)).eps)
    assert result.shape == expected.shape
    np.testing.assert_allclose(result.astype("f8"), expected, rounding + summing, summing)


def check_fused(arguments, run=lambda arguments: fused_attention(**arguments)):
    result = run(arguments)
    if "past_key" in arguments:
        result, *caches = result
        for cache, name in zip(caches, ("key", "value"), strict=True):
            joined = np.concatenate([arguments[f"past_{name}"], arguments[name]], -2)
            assert cache.flags.c_contiguous and cache.shape == joined.shape
            assert cache.tobytes() == joined.tobytes()
    assert result.flags.c_contiguous
    assert_attends(result.swapaxes(-2, -3), arguments)


def _transposed(x, a=-1, b=-2):
    """The same values, with two axes swapped in memory."""
    return np.ascontiguousarray(x.swapaxes(a, b)).swapaxes(a, b)


def _padding(keys, low):
    """Sequence 0 is padded on the right, 1 on the left, 2 in the middle, and 3 is all padding."""
    at = np.arange(keys)
    real = np.stack([at <= keys // 5, at >= keys - 3, abs(at - keys // 2) > keys // 3, at < 0])
    real = real[:, None, None]
    return real if low is None else np.where(real, 0, low).astype("f4")


def _with(x, place, special):
    x = x.copy()
    x[place] = special
    return x


def cases(queries, keys):
    """Each case's name, and the arguments of `fused_attention`. Many share their code."""
    plain, four = heads(queries, keys), heads(queries, keys, batch=(4,))
    full, full_flags = normal((2, 4, queries, keys)), flags((2, 1, queries, keys))
    full_flags[1, :, 0] = False
    bias, end = normal((4, queries, keys), seed=4), {"first_position": keys - queries}
    yield "plain", plain
    yield (
        "large scores",
        plain | {"query": np.ones_like(plain["query"]), "key": plain["key"].round() * 64},
    )
    yield "scale", plain | {"scale": -0.3}
    yield "causal", plain | {"causal": True}
    yield "causal from the end", plain | {"causal": True} | end
    yield "causal before the start", plain | {"causal": True, "first_position": -2}
    yield "window", plain | {"window": (5, 2)} | end
    yield "window and softcap", plain | {"window": (70, None), "softcap": 2.0} | end
    yield "float mask", plain | {"mask": full}
    yield "boolean mask", plain | {"mask": full_flags}
    yield "NaN rows", plain | {"mask": full_flags, "masked_rows": "nan"}
    yield "mask of -inf", plain | {"mask": np.where(full_flags, full, -np.inf)}
    yield "mask of the lowest", plain | {"mask": np.where(full_flags, full, np.float32(LOWEST))}
    yield "transposed mask", plain | {"mask": _transposed(full), "causal": True} | end
    yield "mask of queries", plain | {"mask": flags((queries, 1))}
    yield "mask without axes", plain | {"mask": np.array(False)}
    yield "narrow mask", plain | {"mask": full.astype("f2"), "bias": bias.astype("f8")}
    for after in False, True:
        options = {"fill": LOWEST if after else -3.0, "bias_after_mask": after}
        yield f"fill, bias after: {after}", plain | {"mask": full_flags, "bias": bias} | options
    for low in None, -np.inf, LOWEST:
        yield f"padding of {low}", four | {"mask": _padding(keys, low)}
    yield "padding and causal", four | {"mask": _padding(keys, LOWEST), "causal": True} | end
    yield "padding with a fill", four | {"mask": _padding(keys, None), "fill": LOWEST}

    # The last key is padding in the first sequence.
    last, first = (..., -1, slice(None)), (..., 0, 0)
    for low in None, -np.inf, LOWEST:
        for name in "key", "value":
            spoilt = {name: _with(four[name], last, np.nan), "mask": _padding(keys, low)}
            yield f"NaN {name} under {low}", four | spoilt
    outweighs = {"query": np.ones_like(four["query"]), "key": _with(four["key"], last, 2.0**13)}
    yield "a key that outweighs its mask", four | outweighs | {"mask": _padding(keys, -1e4)}
    holes = {"value": _with(plain["value"], (..., keys // 2, slice(3)), [np.nan, np.inf, -np.inf])}
    yield "special values in holes", plain | holes | {"mask": full_flags}
    yield "special values ahead", plain | holes | {"causal": True} | end
    yield (
        "infinite value with no weight",
        plain | holes | {"mask": _with(full, (..., keys // 2), -500)},
    )
    yield "NaN query", plain | {"query": _with(plain["query"], first, np.nan)}
    yield "infinite key", plain | {"key": _with(plain["key"], first, np.inf)}
    special = {"mask": _with(full, (0, [0, 1], 0, -1), [np.nan, np.inf])}
    yield "special masks", plain | special
    yield "guarded weights", plain | special | {"masked_rows": "guarded"}
    yield "huge values", plain | {"value": np.full_like(plain["value"], 3e38)}

    yield "heads inside", {name: _transposed(x, 1, 2) for name, x in plain.items()}
    yield "transposed key", plain | {"key": _transposed(plain["key"])}
    yield "stepped query", plain | {"query": plain["query"].repeat(2, -1)[..., ::-2]}
    yield "reversed keys", plain | {name: plain[name][..., ::-1, :] for name in ("key", "value")}
    yield "one key head for all", plain | {name: plain[name][0, :1] for name in ("key", "value")}
    yield "one query head", plain | {"query": plain["query"][:1, :1]}
    yield "group of 7", heads(queries, keys, 24, 40, counts=(7, 1), batch=())
    yield "wide heads", heads(queries, keys, 128, counts=(2, 2), batch=(1, 1))
    yield "float64", heads(queries, keys, dtype="f8") | {"mask": full_flags, "causal": True} | end
    yield "float16", heads(queries, keys, dtype="f2") | {"mask": full.astype("f2")}
    narrow = heads(queries, keys, dtype=bfloat16)
    yield "bfloat16", narrow | {"key": _transposed(narrow["key"])}

    for length, past in ("empty", 0), ("short", 1), ("long", keys):
        new, old = heads(queries, queries), heads(1, past)
        cache = {"past_key": old["key"], "past_value": old["value"], "first_position": past}
        new = {name: _transposed(x, 1, 2) for name, x in new.items()}
        yield f"{length} cache", new | cache | {"causal": True}
    yield (
        "cache beyond a window",
        new | cache | {"window": (3, 0), "mask": flags((past + queries,))},
    )


def packed_cases():
    for name, offsets in [
        ("sequences", [0, 1, 1, 20, 23, 100, 110]),
        ("cuts", [7, 90]),
        ("no cuts", []),
        ("cuts beyond the ends", [-5, 50, 2**31 - 1]),
    ]:
        given = heads(110, 110) | {"offsets": np.array(offsets, "i4")}
        yield name, given
        yield f"causal {name}", given | {"causal": True, "mask": flags((110,), 0.9)}
