"""Each converter against eager PyTorch, on the samples that PyTorch tests its own ops with."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

FORCED = {"strict": True, "kernel": "simd*"}  # Neither PyTorch nor NumPy may serve.
NAMES = """abs acos acosh add addmm all amax amin any arange argmax argmin asin asinh atan atan2
atanh baddbmm bitwise_and bitwise_not bitwise_or bitwise_xor bmm cat ceil chunk clamp clamp_min
clone constant_pad_nd copysign cos cosh cumprod cumsum div eq erf erfc exp exp2 expand expm1 fill
flip floor floor_divide fmax fmin fmod full full_like gather ge grid_sampler_2d gt hypot index_put
index_select isinf isnan le linalg.vector_norm log log10 log1p log2 log_softmax logaddexp
logical_and logical_not logical_or logical_xor lt masked_fill matmul max maximum mean min minimum
mm mul ne neg permute pow prod reciprocal remainder repeat reshape roll round rsqrt rsub
scalar_tensor scatter scatter_add scatter_reduce select select_scatter sigmoid sign sin sinh slice
slice_scatter softmax split_with_sizes sqrt squeeze stack std sub sum t tan tanh topk transpose
tril trunc unsqueeze var var_mean where __getitem__ __rpow__ bool char float"""
LAYERS = """adaptive_avg_pool2d adaptive_avg_pool3d avg_pool2d avg_pool3d batch_norm conv1d conv2d
conv3d conv_transpose1d conv_transpose2d embedding gelu group_norm hardswish hardtanh interpolate
layer_norm leaky_relu linear max_pool2d max_pool3d mish pad relu rms_norm
scaled_dot_product_attention silu"""
WANTED = {*NAMES.split(), *(f"nn.functional.{name}" for name in LAYERS.split())}
LEFT_OUT = {
    "area",
    "trilinear",
    "bicubic",
    "circular",
    "decimals_0",
    "decimals_3",
    "decimals_neg_3",
}
LEFT_OUT |= {"without_cudnn", "complex", "mean"}
DTYPES = [torch.float32, torch.int64, torch.bfloat16, torch.bool, torch.float64, torch.uint8]
# What the manual says stays with PyTorch.
REFUSALS = (
    "an integer divisor may be zero",
    "an integer's exponent may be negative",
    "it has a divisor of its own",
    "its windows differ in size",
    "it indexes by a mask",
    "it is of order",
    "its correction is no whole number",
    "its result 1 is used",
    "its tensor has no axes",
    "its tensor is not of floats",
    "it counts integers by floats",
    "it is no power of a number",
    "eps must be a finite number of at least 0",
    "it takes a mean, or leaves out the old elements",
    "PyTorch rounds its positions",
)
_SAMPLES = 6  # of each op and dtype; four times as many for float32


def cases():
    for op in op_db:
        if op.name in WANTED and op.variant_test_name not in LEFT_OUT:
            kinds = [dtype for dtype in DTYPES if op.supports_dtype(dtype, "cpu")]
            if op.variant_test_name == "bilinear":  # Tracing rounds its bytes otherwise than eager.
                kinds = [dtype for dtype in kinds if dtype.is_floating_point]
            yield pytest.param(op, kinds, id=f"{op.name} {op.variant_test_name}".strip())


def is_inference(sample):
    names = "dropout_p", "training", "max_norm", "return_indices"
    return not any(map(sample.kwargs.get, names))


def samples_of(op, dtype):
    found = [x for x in op.sample_inputs("cpu", dtype) if is_inference(x)]
    count = _SAMPLES * 4 if dtype == torch.float32 else _SAMPLES // 2
    return [(x.input, x.args, x.kwargs) for x in found[:: max(1, len(found) // count)][:count]]


def assert_same(result, expected):
    """A narrow float may be off by the rounding of the terms that it is a sum of."""
    for ours, theirs in zip(tree_leaves(result), tree_leaves(expected), strict=True):
        bounds = {}
        if theirs.is_floating_point():
            scale = max(1.0, float(theirs.nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0)
            eps = torch.finfo(theirs.dtype).eps * (2 if theirs.itemsize == 2 else 32)
            bounds = {"rtol": eps, "atol": eps * scale}
        torch.testing.assert_close(ours, theirs, equal_nan=True, **bounds)


def check(op, samples):
    """It gives how many of the samples were ours."""
    function = op.op
    if op.name == "nn.functional.scaled_dot_product_attention":
        function = torch.nn.functional.scaled_dot_product_attention

    def run(given):
        return [function(x, *args, **kwargs) for x, args, kwargs in given]

    torch.compiler.reset()
    compiled = torch.compile(run, backend="kernelwise", dynamic=False, options=FORCED)
    try:
        results = compiled(samples)
    except Exception as error:
        if not any(reason in str(error) for reason in REFUSALS):
            raise
        half = len(samples) // 2
        return check(op, samples[:half]) + check(op, samples[half:]) if half else 0
    for sample, result, expected in zip(samples, results, run(samples), strict=True):
        try:
            assert_same(*((x[0] if op.name == "topk" else x) for x in (result, expected)))
        except AssertionError as error:
            raise AssertionError(f"{error}\nfor {sample}") from None
    return len(samples)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("op", "dtypes"), [*cases()])
@torch.no_grad()
def test_op(op, dtypes):
    assert check(op, [sample for dtype in dtypes for sample in samples_of(op, dtype)])
