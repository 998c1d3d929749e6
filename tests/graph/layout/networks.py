"""Small networks whose sums are whole numbers, so that every layout gives the same bits."""

import numpy as np

import kernelwise as kw

from support import assert_same, ordinary


def whole(*shape, seed=0):
    """Small whole numbers, so that every order of summing gives the same bits."""
    return np.rint(ordinary(shape, seed=seed))


def layers(rank, channels=16):
    """Functions of x and of an earlier value, which all keep the shape."""
    ones = [1] * rank
    wide, point = (whole(channels, channels, *[n] * rank, seed=n) for n in (2, 1))
    each, mixed = whole(channels, 1, *[3] * rank), whole(channels, channels, seed=4)
    image = whole(channels, *[4] * rank, seed=5)
    mean, var, half = whole(channels), np.full(channels, 1, "f4"), channels // 2
    space = tuple(range(2, rank + 2))

    def conv(x, weight, **options):
        return kw.clamp(kw.conv(x, weight, padding="same", **options), -3, 3)

    def doubled(x):
        split = x.reshape(*x.shape, 1)
        return (split + np.zeros(2, "f4")).reshape(*x.shape[:-1], -1)

    return [
        lambda x, skip: conv(x, wide),
        lambda x, skip: kw.clamp(kw.conv(x, point) + skip, -3, 3),
        lambda x, skip: conv(x, each, groups=channels),
        lambda x, skip: kw.max_pool(x, 3, stride=1, padding=1) - skip,
        lambda x, skip: x * kw.clamp(kw.max(skip, space, keepdims=True), -1, 1),
        lambda x, skip: kw.batch_norm(x, mean, var, eps=0) + image,
        lambda x, skip: np.concatenate([conv(x, point[:half]), conv(skip, wide[half:])], 1),
        lambda x, skip: np.concatenate([conv(x, point)[:, 3:], skip[:, :3]], 1),
        lambda x, skip: x[..., ::-1] - kw.sum(skip, 1, keepdims=True).clip(-2, 2),
        lambda x, skip: kw.clamp(mixed @ x.reshape(len(x), channels, -1), -3, 3).reshape(x.shape),
        lambda x, skip: kw.max_pool(doubled(x), (*ones[1:], 2)),
        lambda x, skip: kw.clamp(kw.conv_transpose(x, point), -3, 3),
    ]


def random_network(seed, rank=2, length=5):
    """With forks and joins, and two results."""
    draw, kinds = np.random.default_rng(seed), layers(rank)
    plan = [(kinds[draw.integers(len(kinds))], draw.integers(n + 1)) for n in range(length)]

    def network(x):
        values = [x]
        for layer, skip in plan:
            values.append(layer(values[-1], values[skip]))
        return values[-1], values[length // 2]

    return network, whole(2, 16, *[4] * rank, seed=seed)


def check(function, *args):
    """The values and the memory order of eager ops, and the inputs untouched."""
    before = [np.copy(arg) for arg in args]
    with kw.config(kernel="reference"):
        expected = function(*args)
    with kw.config(kernel="simd_[!w]*"):  # Winograd rounds otherwise
        results = kw.jit(function)(*args)
    if not isinstance(expected, tuple):
        results, expected = [results], [expected]
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result, wanted, signed_zeros=False)
        assert result.flags.c_contiguous == wanted.flags.c_contiguous
    for arg, old in zip(args, before, strict=True):
        assert_same(arg, old)
