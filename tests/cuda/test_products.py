"""Products and convolutions against float64."""

import float64_references as exact
import numpy as np
import pytest
from gpu_kit import cuda_keys, every_kernel, forced, on_gpu, to_gpu, to_host
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelwise as kw

from support import FLOATS, assert_same, assert_sums, ordinary, sample, views


def check_product(result, a, b, dtype, bias=0):
    a, b = a.astype("f8"), b.astype("f8")
    assert_sums(result, a @ b + bias, np.abs(a) @ np.abs(b), a.shape[-1] + 2, dtype)


def test_every_kernel_multiplies_beyond_its_tile():
    a, b = ordinary((131, 37)), ordinary((37, 140), seed=1)
    for result in every_kernel(kw.matmul, a, b):
        check_product(result, a, b, "f4")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_cublas_serves_floats(dtype):
    x, weight, bias = (ordinary(s, dtype, n) for n, s in enumerate([(3, 20, 70), (33, 70), 33]))
    assert (
        kw.explain(kw.matmul, *[to_gpu(np.ones((256, 256), dtype))] * 2).steps[0].kernel.variant
        == "cuda_blas"
    )
    check_product(forced("cuda_blas", kw.matmul, x, weight.T), x, weight.T, dtype)
    result = forced("cuda_blas", kw.linear, x, weight, bias)
    check_product(result, x, weight.T, dtype, bias.astype("f8"))


@settings(max_examples=40)
@given(st.data())
def test_products_of_any_views(data):
    m, k, n = (data.draw(st.sampled_from([1, 3, 8, 21])) for _ in range(3))
    batches = [((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 3), (2, 3))]
    first, second = data.draw(st.sampled_from(batches))
    a = data.draw(views("f4", data.draw(st.sampled_from([(*first, m, k)] * 3 + [(k,)])), ordinary))
    b = data.draw(views(data.draw(st.sampled_from(["f4", "f4", "i1"])), (*second, k, n), ordinary))
    out = data.draw(views("f4", (a @ b).shape))
    kernel = data.draw(
        st.sampled_from(["cuda_blas"] * 3 + ["cuda_direct", cuda_keys("matmul")[-1]])
    )
    check_product(forced(kernel, kw.matmul, a, b, out=out), a, b, "f4")


@pytest.mark.parametrize("dtype", [bool, "u1", "i4", "i8"])
def test_integers_wrap_as_in_numpy(dtype):
    a, b = sample(dtype, (35, 19)), sample(dtype, (19, 40), 1)
    for kernel in ("cuda_direct", cuda_keys("matmul")[-1]):
        assert_same(forced(kernel, kw.matmul, a, b), a @ b)


def test_product_edge_cases():
    for kernel in ("cuda_direct", cuda_keys("matmul")[-1]):
        out = np.full((2, 2), np.nan)
        assert_same(
            forced(kernel, kw.matmul, np.ones((2, 0)), np.ones((0, 2)), out=out), np.zeros((2, 2))
        )
        result = forced(kernel, kw.matmul, np.zeros((2, 2)), np.array([[np.inf, 1], [1, 1]]))
        assert_same(result, np.array([[np.nan, 0], [np.nan, 0]]))
    inside = np.r_[np.nan, np.ones(11), np.nan][1:-1]
    assert on_gpu(kw.matmul, inside, inside) == 11
    assert forced("cuda_direct", kw.matmul, *[np.ones(70_000, "f4")] * 2) == 70_000
    x = to_gpu(np.array([[1.0, 2], [3, 4]]))
    assert_same(to_host(kw.matmul(x, x, out=x)), np.array([[7.0, 10], [15, 22]]))


def check_convolution(kernel, op, x, weight, bias, last, **options):
    reference = getattr(exact, op)
    expected = reference(x, weight, **options)
    expected += bias.astype("f8").reshape(-1, *[1] * (x.ndim - 2))
    layout = f"N{'DHW'[2 - x.ndim :]}C" if last else None
    given_x = np.ascontiguousarray(np.moveaxis(x, 1, -1)) if last else x
    result = forced(kernel, getattr(kw, op), given_x, weight, bias, layout=layout, **options)
    sizes, terms = (
        reference(np.abs(x), np.abs(weight), **options),
        2 + x.shape[1] // options["groups"] * weight[0, 0].size,
    )
    assert_sums(np.moveaxis(result, -1, 1) if last else result, expected, sizes, terms, x.dtype)


@pytest.mark.parametrize("last", [False, True], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize("key", cuda_keys("conv"), ids=lambda key: key.label)
def test_every_kernel_convolves_in_both_layouts(key, last):
    x, weight = ordinary((2, 5, 9, 8)), ordinary((132, 5, 3, 3), seed=1)
    options = {"stride": [1, 1], "padding": [(1, 1)] * 2, "dilation": [1, 1], "groups": 1}
    check_convolution(key, "conv", x, weight, ordinary(132, seed=2), last, **options)


@pytest.mark.parametrize("last", [False, True], ids=["NCHW", "NHWC"])
def test_a_deep_convolution_of_few_outputs_is_summed_in_parts(last):
    x, weight = ordinary((1, 101, 5, 5)), ordinary((21, 101, 3, 3), seed=1)
    options = {"stride": [1, 1], "padding": [(1, 1)] * 2, "dilation": [1, 1], "groups": 1}
    key = cuda_keys("conv")[-1]
    check_convolution(key, "conv", x, weight, ordinary(21, seed=2), last, **options)
    problem = kw.explain(kw.conv, to_gpu(x), to_gpu(weight)).steps[0].problem
    tiles, _ = kw.registry.lookup(key).function.plan(problem, 1, **key.params).launches
    assert tiles.units > 1


@settings(max_examples=30)
@given(exact.window_options(), st.data())
def test_any_convolution(geometry, data):
    extents, window, options = geometry
    channels = [(1, 1, 8), (1, 2, 3), (3, 5, 1), (4, 8, 2), (1, 1, 1)]
    inputs, outputs, groups = data.draw(st.sampled_from(channels))
    dtype = data.draw(st.sampled_from([*FLOATS, "f4", "f4"]))
    op, shape = "conv", (outputs * groups, inputs)
    if np.prod(options["stride"]) <= 4 and data.draw(st.booleans()):
        op, shape = "conv_transpose", (inputs * groups, outputs)
        extents = [n // 3 + sum(p) + 1 for n, p in zip(extents, options["padding"], strict=True)]
        options["output_padding"] = [data.draw(st.integers(0, s - 1)) for s in options["stride"]]
    x, weight = (
        ordinary((2, inputs * groups, *extents), dtype),
        ordinary((*shape, *window), dtype, 1),
    )
    kernel, last = (
        data.draw(st.sampled_from(["cuda_direct", cuda_keys(op)[-1]])),
        data.draw(st.booleans()),
    )
    bias = ordinary(outputs * groups, dtype, 2)
    check_convolution(kernel, op, x, weight, bias, last, groups=groups, **options)


def test_convolution_edge_cases():
    for kernel in ("cuda_direct", cuda_keys("conv")[-1]):
        x, weight = np.float32([[[1, np.inf, 1, 1]]]), np.ones((1, 1, 3), "f4")
        assert_same(forced(kernel, kw.conv, x, weight), np.float32([[[np.inf] * 2]]))
        result = forced(kernel, kw.conv, x[:, :0], weight[:, :0], np.float32([5]), padding=1)
        assert_same(result, np.float32([[[5] * 4]]))
        assert forced(kernel, kw.conv, x[:0], weight).shape == (0, 1, 2)
        only_padding = forced(kernel, kw.conv, x[..., :1], weight[..., :1], padding=1, stride=3)
        assert_same(only_padding, np.float32([[[0]]]))
        # Only every other output has a tap.
        result = forced("cuda*", kw.conv_transpose, x[..., 2:], weight[..., :1], stride=2)
        assert_same(result, np.float32([[[1, 0, 1]]]))


def test_the_cost_model_tells_dense_from_depthwise():
    x, weight = (to_gpu(np.zeros(shape, "f4")) for shape in [(8, 64, 56, 56), (64, 64, 3, 3)])
    assert kw.explain(kw.conv, x, weight, padding=1).steps[0].kernel.variant == "cuda_gemm"
    weight = to_gpu(np.zeros((64, 1, 3, 3), "f4"))
    assert kw.explain(kw.conv, x, weight, groups=64).steps[0].kernel.variant == "cuda_direct"


def test_blocked_channels_are_declined():
    x, weight = to_gpu(np.ones((1, 1, 4, 4, 8), "f4")), to_gpu(np.ones((8, 8, 1, 1), "f4"))
    with pytest.raises(kw.NoKernelError, match="the channels are in blocks"):
        kw.conv(x, weight, layout="NCHW8c")
