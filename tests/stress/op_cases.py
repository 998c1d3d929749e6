"""Random calls of single ops. A pattern fixes all that code is specialised on, and its cases vary
the lengths, the data and where the arrays lie.

Each function takes the pattern's draw, and returns a function that makes a `Case` from another.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import float64_references
import ml_dtypes
import numpy as np
from stress import references
from stress.drawing import Form

import kernelwise as kw

from support import DTYPES, FLOATS, INTEGERS, bfloat16, sample

MOSTLY_FLOAT32 = [np.dtype("f4")] * 5 + FLOATS
CHANNELS = (1, 2, 3, 3, 4, 5, 7, 8, 8, 9, 12, 16, 16, 17, 24, 31, 32, 33, 40)
_LARGE = 0.06  # the share of patterns that go beyond one cache block


class Case(NamedTuple):
    function: Callable
    inputs: list  # of Guarded
    expected: object  # an array, or a tuple of them
    error: object = 0  # the most that an element may be off by


def _eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def _rounded(function, inputs, exact, dtype, error=0):
    """Whole sums are rounded once, so they have one right value. Others get the stated bound."""
    if not np.any(error):
        return Case(function, inputs, np.asarray(exact).astype(dtype))
    spacing = _eps(dtype) * (abs(exact) + float(ml_dtypes.finfo(dtype).smallest_normal))
    return Case(function, inputs, np.asarray(exact).astype(dtype), error + spacing)


def _working_eps(dtype):
    return _eps("f8" if dtype == "f8" else "f4")


def _elements(pattern):
    return 60_000 if pattern.chance(_LARGE) else 4000


def _stocked(pattern, dtypes, ranges):
    """Makes operands that broadcast together, cut from a stock of awkward values."""
    stocks = [sample(dtype, 4099, pattern.getrandbits(16)) for dtype in dtypes]
    kept = [[n == 0 or pattern.chance(0.8) for _ in ranges] for n in range(len(dtypes))]
    forms = [Form(pattern, len(ranges)) for _ in dtypes]

    def operands(draw):
        shape, made = draw.shape(ranges), []
        for stock, keeps, form in zip(stocks, kept, forms, strict=True):
            own = [n if keep else 1 for n, keep in zip(shape, keeps, strict=True)]
            values = np.resize(np.roll(stock, draw.randrange(len(stock))), own)
            made.append(form.holding(draw, values))
        return made

    return operands


_EXACT = {
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "minimum", "maximum"), 2),
    **dict.fromkeys(("negative", "abs", "sqrt", "floor", "rint"), 1),
    "where": 3,
}
_WITHIN_4_ULP = {"exp": np.exp, "log": np.log, "tanh": np.tanh}


def elementwise(pattern):
    name = pattern.choice([*_EXACT, *_WITHIN_4_ULP])
    dtypes = [pattern.choice(FLOATS + INTEGERS if _EXACT.get(name, 1) > 1 else FLOATS)] * 2
    if bfloat16 not in dtypes and pattern.chance(0.4):
        dtypes[1] = pattern.choice([dtype for dtype in DTYPES if dtype != bfloat16])
    dtypes = [np.dtype(bool), *dtypes] if name == "where" else dtypes[: _EXACT.get(name, 1)]
    operands = _stocked(pattern, dtypes, pattern.extents(pattern.randint(1, 4), _elements(pattern)))

    def case(draw):
        inputs = operands(draw)
        arrays = [each.array for each in inputs]
        if name in _EXACT:
            return Case(getattr(kw, name), inputs, getattr(np, name)(*arrays))
        exact = _WITHIN_4_ULP[name](arrays[0].astype(np.longdouble if dtypes[0] == "f8" else "f8"))
        expected = exact.astype(dtypes[0])
        tiny = float(ml_dtypes.finfo(dtypes[0]).smallest_normal)
        return Case(
            getattr(kw, name), inputs, expected, 4.5 * _eps(dtypes[0]) * (abs(exact) + tiny)
        )

    return case


def copies(pattern):
    """With a short axis more often than not, as images have."""
    ranges = pattern.extents(pattern.randint(1, 3), _elements(pattern) // 3)
    if pattern.chance(0.7):
        ranges.insert(pattern.one(0, len(ranges)), (pattern.randint(2, 8),) * 2)
    source, order = pattern.choice(DTYPES), pattern.order(len(ranges))
    wider = [each for each in DTYPES if each != bfloat16 and np.can_cast(source, each)]
    target, operands = pattern.choice(wider), _stocked(pattern, [source], ranges)
    function = kw.jit(lambda x: kw.permute(x.astype(target), order))
    if pattern.chance(0.5):
        target, function = source, lambda x, **out: kw.permute(x, order, **out)

    def case(draw):
        inputs = operands(draw)
        return Case(function, inputs, inputs[0].array.astype(target).transpose(order))

    return case


def reductions(pattern):
    name = pattern.one("sum", "mean", "max", "min", "softmax", "layer_norm")
    dtype = pattern.choice(DTYPES if name in ("sum", "max", "min") else MOSTLY_FLOAT32)
    ranges = pattern.extents(pattern.randint(1, 4), _elements(pattern))
    axes = tuple(sorted(pattern.sample(range(len(ranges)), pattern.randint(1, len(ranges)))))
    form, keepdims = Form(pattern, len(ranges)), pattern.chance(0.5)
    options = {"axis": axes} | ({} if name in ("softmax", "layer_norm") else {"keepdims": keepdims})

    def function(x, **out):
        return getattr(kw, name)(x, **options, **out)

    def case(draw):
        x = draw.whole(draw.shape(ranges), dtype, 9)
        inputs, terms = [form.holding(draw, x)], prod(x.shape[axis] for axis in axes)
        if dtype not in FLOATS:
            return Case(function, inputs, getattr(np, name)(x, **options))
        bound = (90 + (terms / 4 if dtype == "f8" else 0)) * _working_eps(dtype)
        if name in ("softmax", "layer_norm"):
            exact = getattr(float64_references, name)(x, axes)
            return _rounded(function, inputs, exact, dtype, bound * (abs(exact) + (name[0] == "l")))
        exact = getattr(np, name)(x.astype("f8"), **options)
        return _rounded(function, inputs, exact, dtype, bound * abs(exact) * (name == "mean"))

    return case


def products(pattern):
    dtype, linear = pattern.choice(MOSTLY_FLOAT32), pattern.chance(0.4)
    rows, depth, columns = (
        pattern.one((n, n), (n, n), (20, 70))
        for n in (pattern.one(1, 2, 3, 4, 5, 8, 17) for _ in "mkn")
    )
    if pattern.chance(0.25):  # many rows times a tiny matrix
        rows, depth, columns = (64, 400), *[(pattern.randint(1, 4),) * 2 for _ in "kn"]
    elif pattern.chance(2 * _LARGE):
        rows, depth, columns = pattern.sample([(10, 40), (100, 200), (500, 900)], 3)
    batch = [pattern.one(1, 2, 3) for _ in range(pattern.one(0, 0, 1, 2))]
    own_batch = [] if linear else [pattern.one(1, n) for n in batch][pattern.one(0, 1) :]
    forms = [Form(pattern, len(axes) + 2) for axes in (batch, own_batch)] + [Form(pattern, 1)]

    def case(draw):
        m, k, n = draw.shape([rows, depth, columns])
        a, b = draw.whole((*batch, m, k), dtype), draw.whole((*own_batch, k, n), dtype)
        bias = draw.whole(n, dtype)
        operands = (a, b.T, bias) if linear else (a, b)
        inputs = [form.holding(draw, x) for form, x in zip(forms, operands, strict=False)]
        exact = a.astype("f8") @ b.astype("f8") + (bias.astype("f8") if linear else 0)
        return _rounded(kw.linear if linear else kw.matmul, inputs, exact, dtype)

    return case


def any_layout(draw, rank):
    first = references.channels_first(rank)
    last, shuffled = f"N{first[2:]}C", "".join(draw.sample(first[:2], 2)) + first[2:]
    return draw.one(first, first, last, last, last, shuffled, f"{first}{draw.one(4, 8, 8, 16)}c")


def window_call(draw, name, channels, rank, dtype, plain=False):
    """The arguments after x, and the options. They leave an output for an input of any size.

    A `plain` convolution is one that Winograd takes, given enough channels.
    """
    if name == "batch_norm":
        mean, weight, bias = (draw.whole(channels, dtype, 2) for _ in "mwb")
        var = (4.0 ** -abs(draw.whole(channels, "f8", 1))).astype(dtype)
        return (mean, var, weight, bias), {"eps": 0}
    window = [draw.one(1, 2, 3, 3, 5 if rank < 3 else 2) for _ in range(rank)]
    stride = [draw.one(1, 1, 2, 3) for _ in window]
    dilation = [draw.one(1, 1, 1, 2) if name.startswith("conv") else 1 for _ in window]
    if draw.chance(0.6):  # what networks mostly have
        window, stride, dilation = ([n] * rank for n in (draw.one(1, 3, 3), draw.one(1, 1, 2), 1))
    if plain:
        window, stride, dilation = ([n] * rank for n in (3, 1, 1))
    reaches = [(w - 1) * d for w, d in zip(window, dilation, strict=True)]
    padding = [(n // 2, n - n // 2) if draw.chance(0.8) else (n, 0) for n in reaches]
    if name == "conv_transpose":
        padding = [(draw.randint(0, n // 2), draw.randint(0, n // 2)) for n in reaches]
    options = {"stride": stride, "padding": padding}
    if name != "avg_pool":
        options["dilation"] = dilation
    if name.endswith("pool"):
        return (window,), options
    groups = draw.one(1, 1, 1, channels, draw.choice([n for n in (1, 2, 3) if channels % n == 0]))
    each = draw.one(1, 1, 2) if groups == channels > 1 else -(-draw.choice(CHANNELS) // groups)
    if plain:
        groups, each = 1, draw.choice(CHANNELS[7:])
    shape = (each * groups, channels // groups) if name == "conv" else (channels, each)
    density = draw.one(1, 12 / (channels // groups * prod(window)))
    weight = draw.whole((*shape, *window), dtype, 2, density)
    bias = draw.whole(each * groups, dtype) if draw.chance(0.5) else None
    return (weight, bias), options | {"groups": groups}


def spatial_extents(draw, rank):
    longest = {1: 90, 2: 18, 3: 6}[rank]
    return [(n, n + draw.one(0, 2, longest // 3)) for n in draw.choices(range(1, longest), k=rank)]


def windows(pattern):
    """Eager with the weights on guard pages, or in a graph, which packs them and has Winograd."""
    name = pattern.one(*["conv"] * 5, "conv_transpose", "max_pool", "avg_pool", "batch_norm")
    rank, dtype = pattern.one(1, 2, 2, 2, 2, 3), pattern.choice(MOSTLY_FLOAT32)
    channels, layout = pattern.choice(CHANNELS), any_layout(pattern, rank + 2)
    plain = name == "conv" and rank == 2 and pattern.chance(0.3)
    if pattern.chance(_LARGE):
        channels = pattern.one(64, 100, 131, 256)
    arguments, options = window_call(pattern, name, channels, rank, dtype, plain)
    ranges = [pattern.one((1, 1), (2, 3)), (channels,) * 2, *spatial_extents(pattern, rank)]
    if "padding" in options and name != "conv_transpose" and pattern.chance(0.25):
        spare = [sum(pair) for pair in options["padding"]]
        ranges[2:] = [(a + n, b + n) for (a, b), n in zip(ranges[2:], spare, strict=True)]
        options["padding"] = [(0, 0)] * rank
    form, traced = Form(pattern, kw.Layout(layout).ndim, 0.75), plain or pattern.chance(0.3)
    given = [
        Form(pattern, each.ndim, 0.8).holding(pattern, each).array
        if isinstance(each, np.ndarray)
        else each
        for each in arguments
    ]

    def eager(x, **out):
        return getattr(kw, name)(x, *given, layout=layout, **options, **out)

    function = eager
    if traced:  # rounding to whole numbers takes out Winograd's error
        function = kw.jit(lambda x: kw.rint(eager(x)) if "conv" in name else eager(x))

    def case(draw):
        x = draw.whole(draw.shape(ranges), dtype)
        exact = references.in_layout(getattr(references, name)(x, *arguments, **options), layout)
        inputs = [form.holding(draw, references.in_layout(x, layout))]
        error = 2 * _working_eps(dtype) * abs(exact) * (name == "avg_pool")
        return _rounded(function, inputs, exact, dtype, error)

    return case
