"""The float64 references that the kernels are tested against mean what PyTorch means."""

import float64_references as exact
import numpy as np
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import kernelwise as kw

from support import ordinary


def agree(theirs, reference, function, *args, **options):
    """PyTorch, the tests' reference, the op's own reference, and its kernels."""
    np.testing.assert_allclose(reference, theirs.numpy(), rtol=0, atol=1e-12, strict=True)
    for kernel in ("reference", "simd*"):
        with kw.config(kernel=kernel):
            np.testing.assert_allclose(
                function(*args, **options), reference, rtol=0, atol=1e-12, strict=True
            )


def peer(name, rank):
    return getattr(functional, f"{name}{rank}d")


@settings(max_examples=40)
@given(exact.window_options(), st.sampled_from([1, 2]))
def test_conv(geometry, groups):
    extents, window, options = geometry
    x, weight = (
        ordinary((2, 3 * groups, *extents), "f8"),
        ordinary((2 * groups, 3, *window), "f8", 1),
    )
    padded = functional.pad(torch.tensor(x), [n for pair in options["padding"][::-1] for n in pair])
    theirs = peer("conv", len(window))(
        padded, torch.tensor(weight), None, options["stride"], 0, options["dilation"], groups
    )
    agree(
        theirs,
        exact.conv(x, weight, groups=groups, **options),
        kw.conv,
        x,
        weight,
        groups=groups,
        **options,
    )


@settings(max_examples=30)
@given(st.data(), exact.window_options(lambda window: window // 2), st.sampled_from([1, 2]))
def test_conv_transpose(data, geometry, groups):
    extents, window, options = geometry
    assume(min(extents) > 2)
    even = [before for before, _ in options["padding"]]
    options |= {
        "groups": groups,
        "output_padding": [data.draw(st.integers(0, s - 1)) for s in options["stride"]],
    }
    x, weight = (
        ordinary((1, 2 * groups, *extents), "f8"),
        ordinary((2 * groups, 3, *window), "f8", 1),
    )
    options["padding"] = even
    theirs = peer("conv_transpose", len(window))(torch.tensor(x), torch.tensor(weight), **options)
    reference = exact.conv_transpose(x, weight, **options | {"padding": [(n, n) for n in even]})
    agree(theirs, reference, kw.conv_transpose, x, weight, **options)


@settings(max_examples=40)
@given(exact.window_options(lambda window: window // 2), st.booleans(), st.booleans())
def test_pooling(geometry, ceil_mode, count_include_pad):
    extents, size, drawn = geometry
    x, even = (
        ordinary((2, 3, *(n + 4 for n in extents)), "f8"),
        [before for before, _ in drawn["padding"]],
    )
    for name, own in [
        ("max_pool", {"dilation": drawn["dilation"]}),
        ("avg_pool", {"count_include_pad": count_include_pad}),
    ]:
        options = own | {"stride": drawn["stride"], "padding": even, "ceil_mode": ceil_mode}
        reference = exact.pool(name, x, size, **options | {"padding": [(n, n) for n in even]})
        agree(
            peer(name, len(size))(torch.tensor(x), size, **options),
            reference,
            getattr(kw, name),
            x,
            size,
            **options,
        )


def test_norms_and_linear():
    x, (mean, var, weight, bias) = ordinary((4, 5, 6, 5), "f8"), abs(ordinary((4, 5), "f8", 1))
    tensors = [torch.tensor(array) for array in (x, mean, var, weight, bias)]
    agree(torch.softmax(tensors[0], 1), exact.softmax(x, 1), kw.softmax, x, 1)
    agree(
        functional.layer_norm(tensors[0], (6, 5)),
        exact.layer_norm(x, (2, 3)),
        kw.layer_norm,
        x,
        axis=(2, 3),
    )
    theirs = functional.batch_norm(*tensors)
    agree(theirs, theirs.numpy(), kw.batch_norm, x, mean, var, weight, bias)
    theirs = functional.linear(tensors[0], tensors[0][0, :, 0], tensors[-1])
    agree(theirs, theirs.numpy(), kw.linear, x, x[0, :, 0], bias)
