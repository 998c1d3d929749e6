"""The network ops from their definitions, channels first, in float64, one output at a time.

They share no code with kernelwise. tests/peers checks them against PyTorch.
"""

import numpy as np
from hypothesis import strategies as st


def _windows(x, window, stride, padding, dilation, fill, outs=None):
    """Yield each output's place and the elements that it sees."""
    reaches = [(w - 1) * d + 1 for w, d in zip(window, dilation, strict=True)]
    sizes = [n + sum(p) for n, p in zip(x.shape[2:], padding, strict=True)]
    outs = outs or [(n - r) // s + 1 for n, r, s in zip(sizes, reaches, stride, strict=True)]
    padded = np.pad(x.astype("f8"), [(0, 0), (0, 0), *padding], constant_values=fill)
    for place in np.ndindex(*outs):
        picks = [
            slice(i * s, i * s + r, d)
            for i, s, r, d in zip(place, stride, reaches, dilation, strict=True)
        ]
        yield place, outs, padded[(..., *picks)]


def conv(x, weight, stride, padding, dilation, groups):
    filters, results = weight.astype("f8").reshape(groups, len(weight) // groups, -1), []
    for _, outs, seen in _windows(x, weight.shape[2:], stride, padding, dilation, 0):  # noqa: B007
        results.append(np.einsum("ngk,gok->ngo", seen.reshape(len(x), groups, -1), filters))
    return np.stack(results, -1).reshape(len(x), len(weight), *outs)


def conv_transpose(x, weight, stride, padding, dilation, groups, output_padding):
    """As a convolution of the input, spread out, with the filters flipped."""
    spread = np.zeros(
        (*x.shape[:2], *((n - 1) * s + 1 for n, s in zip(x.shape[2:], stride, strict=True)))
    )
    spread[(..., *(slice(None, None, s) for s in stride))] = x
    filters = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    filters = np.flip(filters.reshape(-1, *filters.shape[2:]), tuple(range(2, weight.ndim)))
    full = [
        ((w - 1) * d, (w - 1) * d + e)
        for w, d, e in zip(weight.shape[2:], dilation, output_padding, strict=True)
    ]
    result = conv(spread, filters, [1] * len(stride), full, dilation, groups)
    return result[(..., *(slice(before, -after or None) for before, after in padding))]


def pool(op, x, size, stride, padding, ceil_mode, dilation=None, count_include_pad=True):
    dilation, outs = dilation or [1] * len(size), []
    for n, w, s, (before, after), d in zip(
        x.shape[2:], size, stride, padding, dilation, strict=True
    ):
        room = n + before + after - (w - 1) * d - 1
        outs.append(
            room // s + 1 + (ceil_mode and room % s > 0 and (room // s + 1) * s < n + before)
        )
    result, axes = np.empty((*x.shape[:2], *outs)), tuple(range(2, x.ndim))
    ones = _windows(np.ones_like(x), size, stride, padding, dilation, count_include_pad, outs)
    every = _windows(x, size, stride, padding, dilation, -np.inf if op == "max_pool" else 0, outs)
    for (place, _, seen), (_, _, counted) in zip(every, ones, strict=True):
        result[(..., *place)] = (
            seen.max(axes) if op == "max_pool" else seen.sum(axes) / counted.sum(axes)
        )
    return result


def softmax(x, axis):
    x = x.astype("f8")
    return np.exp(x - np.logaddexp.reduce(x, axis, keepdims=True))


def log_softmax(x, axis):
    x = x.astype(np.longdouble)
    x -= x.max(axis, keepdims=True)
    return (x - np.logaddexp.reduce(x, axis, keepdims=True)).astype("f8")


def rms_norm(x, axis, eps=1e-6):
    x = x.astype("f8")
    return x / np.sqrt(np.square(x).mean(axis, keepdims=True) + eps)


def layer_norm(x, axis, eps=1e-5):
    x = x.astype("f8")
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


@st.composite
def window_options(draw, max_padding=lambda window: 3):
    """Spatial extents, a window that fits them, and its stride, padding and dilation."""
    rank = draw(st.sampled_from([1, 2, 2, 2, 3]))
    window = [draw(st.sampled_from([1, 2, 3, 3, 5][: 6 - rank])) for _ in range(rank)]
    stride, dilation = (
        [draw(st.sampled_from(choices)) for _ in window] for choices in ([1, 1, 2, 3], [1, 1, 1, 2])
    )
    padding = [tuple(draw(st.integers(0, max_padding(w))) for _ in "ab") for w in window]
    spare = st.integers(0, {1: 70, 2: 18, 3: 5}[rank])
    extents = [
        max(1, (w - 1) * d + 1 - sum(p)) + draw(spare)
        for w, d, p in zip(window, dilation, padding, strict=True)
    ]
    return extents, window, {"stride": stride, "padding": padding, "dilation": dilation}
