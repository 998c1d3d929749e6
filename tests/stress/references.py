"""Window ops in NumPy, channels first, a tap at a time: quick enough for thousands of cases."""

import numpy as np

import kernelwise as kw


def _picks(tap, counts, stride, dilation):
    spans = zip(tap, counts, stride, dilation, strict=True)
    return (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in spans))


def _taps(x, window, stride, padding, dilation, fill):
    """Yield each tap, and what it sees from every output."""
    padded = np.full((*x.shape[:2], *np.add(x.shape[2:], np.sum(padding, 1))), fill, "f8")
    inner = [slice(p[0], p[0] + n) for p, n in zip(padding, x.shape[2:], strict=True)]
    padded[(..., *inner)] = x
    counts = (padded.shape[2:] - (np.array(window) - 1) * dilation - 1) // stride + 1
    for tap in np.ndindex(*window):
        yield tap, padded[_picks(tap, counts, stride, dilation)]


def _mixed(matrices, x):
    """One matrix for each group of x's channels."""
    grouped = x.reshape(len(x), len(matrices), matrices.shape[2], -1)
    return (matrices @ grouped).reshape(len(x), -1, *x.shape[2:])


def per_channel(values, rank):
    return np.asarray(values, "f8").reshape(-1, *[1] * (rank - 2))


def conv(x, weight, bias, *, stride, padding, dilation, groups):
    filters = weight.astype("f8").reshape(groups, -1, *weight.shape[1:])
    taps = _taps(x, weight.shape[2:], stride, padding, dilation, 0)
    total = sum(_mixed(filters[(..., *tap)], seen) for tap, seen in taps)
    return total if bias is None else total + per_channel(bias, x.ndim)


def conv_transpose(x, weight, bias, *, stride, padding, dilation, groups):
    filters = weight.astype("f8").reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    full = (np.array(x.shape[2:]) - 1) * stride + (np.array(weight.shape[2:]) - 1) * dilation + 1
    total, x = np.zeros((len(x), groups * weight.shape[1], *full)), x.astype("f8")
    for tap in np.ndindex(*weight.shape[2:]):
        total[_picks(tap, x.shape[2:], stride, dilation)] += _mixed(filters[(..., *tap)], x)
    total = total[(..., *(slice(before, -after or None) for before, after in padding))]
    return total if bias is None else total + per_channel(bias, x.ndim)


def max_pool(x, size, *, stride, padding, dilation):
    return np.max([seen for _, seen in _taps(x, size, stride, padding, dilation, -np.inf)], 0)


def avg_pool(x, size, *, stride, padding):
    return np.mean([seen for _, seen in _taps(x, size, stride, padding, [1] * len(size), 0)], 0)


def batch_norm(x, mean, var, weight, bias, *, eps):
    mean, var, weight, bias = (per_channel(each, x.ndim) for each in (mean, var, weight, bias))
    return (x.astype("f8") - mean) / np.sqrt(var + eps) * weight + bias


def channels_first(rank):
    return "NC" + "DHW"[5 - rank :]


def in_layout(x, layout):
    """A channels-first array, in another layout."""
    layout, letters = kw.Layout(layout), channels_first(x.ndim)
    order = [letters.index(letter) for letter in layout.axes]
    if layout.block is None:
        return x.transpose(order)
    spare = np.zeros((len(x), -x.shape[1] % layout.block, *x.shape[2:]), x.dtype)
    blocks = np.concatenate([x, spare], 1).reshape(len(x), -1, layout.block, *x.shape[2:])
    return np.moveaxis(blocks, 2, -1).transpose(*order, x.ndim)
