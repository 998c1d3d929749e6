"""The int8 kernels give the exact sums, whatever the weights and the target."""

from itertools import product

import numpy as np
import pytest
from sampling import sweep
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw
from kernelwise.backends.cpu.integer import saturation
from kernelwise.dispatch.calls.op_function import functions

from support import against_unreadable_page, assert_same

integer_linear, integer_conv = (functions()[name] for name in ("integer_linear", "integer_conv"))


def bell(spread):
    return lambda draw, shape: draw.normal(0, spread, shape).round().clip(-128, 127)


def outliers(draw, shape):
    return np.where(
        draw.random(shape) < 0.01, draw.choice([-128, 127], shape), bell(4)(draw, shape)
    )


# They lead to long runs, short ones, a few listed steps, and steps that are all listed twice.
WEIGHTS = {
    "small": bell(3),
    "wide": bell(30),
    "outliers": outliers,
    "at the bound": lambda draw, shape: (
        np.full(shape, 16) * draw.choice([-1, 1], shape[:1])[(..., *[None] * (len(shape) - 1))]
    ),
    "past the bound": lambda _, shape: np.resize([65, 64], shape),
    "lowest": lambda _, shape: np.full(shape, -128),
    "extreme": lambda draw, shape: draw.choice([-128, 127], shape),
}


def activations(draw, shape):
    """Half of the rows are all 255, which is the most that any weight can meet."""
    x = draw.integers(0, 256, shape, np.uint8)
    x[::2] = 255
    return against_unreadable_page(x)


def results(op, call, x):
    """With each of the op's kernels forced."""
    function, ran = kw.jit(call), 0
    for kernel in kw.builtin_kernels().filter(lambda kernel: kernel.key.op == op):
        try:
            with kw.config(kernel=kernel.key):
                yield function(x)
            ran += 1
        except kw.NoKernelError:
            pass
    assert ran


def exact_conv(x, weight, zero, stride, padding, dilation, groups):
    x = np.pad(x.astype("i8") - zero, [(0, 0), *padding, (0, 0)])
    window, reach = weight.shape[2:], (np.array(weight.shape[2:]) - 1) * dilation + 1
    extents = (np.array(x.shape[1:-1]) - reach) // stride + 1
    total = 0
    for tap in product(*map(range, window)):
        each = zip(np.multiply(tap, dilation), extents, stride, strict=True)
        seen = x[:, *(slice(at, at + (n - 1) * step + 1, step) for at, n, step in each)]
        mix = weight[..., *tap].astype("i8").reshape(groups, -1, weight.shape[1])
        sums = np.einsum("...gi,goi->...go", seen.reshape(*seen.shape[:-1], groups, -1), mix)
        total = total + sums.reshape(*seen.shape[:-1], -1)
    return total.astype("i4")


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 16), (7, 36, 3), (50, 384, 77)])
@sweep(1 / 2)
def test_products_are_exact(kind, rows, inputs, outputs):
    draw = np.random.default_rng(rows)
    weight = WEIGHTS[kind](draw, (outputs, inputs)).astype("i1")
    x, zero = activations(draw, (rows, inputs)), np.array(draw.integers(256), "u1")
    expected = ((x.astype("i8") - zero) @ weight.T.astype("i8")).astype("i4")
    for result in results("integer_linear", lambda x: integer_linear(x, weight, zero), x):
        assert_same(result, expected)


def test_a_sum_beyond_int32_wraps():
    weight, x = np.full((2, 70_000), 127, "i1"), np.full((1, 70_000), 255, "u1")
    for result in results("integer_linear", lambda x: integer_linear(x, weight, np.uint8(0)), x):
        assert_same(result, np.full((1, 2), 70_000 * 127 * 255).astype("i4"))


def random_convolution(draw, depthwise):
    rank = int(draw.integers(1, 3 if depthwise else 4))
    window, stride, dilation = (tuple(draw.integers(1, n, rank).tolist()) for n in (5, 4, 3))
    padding = tuple(map(tuple, (draw.integers(0, 3, (rank, 2)) * draw.integers(2)).tolist()))
    groups = int(draw.choice([3, 8, 17, 40] if depthwise else [1, 1, 2, 3]))
    inputs, outputs = (1, 1) if depthwise else (4 * draw.integers(1, 5), draw.choice([2, 16, 70]))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    kind = draw.choice([*WEIGHTS])
    weight = WEIGHTS[kind](draw, (groups * outputs, inputs, *window)).astype("i1")
    return weight, np.array(draw.integers(256), "u1"), options


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize("seed", range(24))
@sweep(1 / 4, per=lambda depthwise, seed: depthwise)
def test_convolutions_are_exact(depthwise, seed):
    weight, zero, options = random_convolution(draw := np.random.default_rng(seed), depthwise)
    extents = draw.integers(7, 60 // (weight.ndim - 2), weight.ndim - 2)
    x = activations(draw, (2, *extents, weight.shape[1] * options["groups"]))
    expected = exact_conv(x, weight, zero, **options)
    for result in results("integer_conv", lambda x: integer_conv(x, weight, zero, **options), x):
        assert_same(result, expected)


def test_an_epilogue_reads_operands_of_any_strides_and_writes_any_order():
    draw = np.random.default_rng(0)
    weight, x = bell(20)(draw, (21, 8, 3, 3)).astype("i1"), activations(draw, (2, 9, 7, 8))
    gains, residual = draw.integers(9, size=(2, 1, 1, 21)), draw.integers(99, size=(21, 7, 5))
    options = {"stride": (1, 1), "padding": ((0, 0),) * 2, "dilation": (1, 1), "groups": 1}

    def layer(x, sums=integer_conv):
        y = sums(x, weight, np.uint8(3), **options) * gains + residual.transpose(1, 2, 0)
        return y.transpose(0, 3, 1, 2).astype("i2").copy()

    with kw.config(kernel="simd*"):
        function = kw.jit(layer)
        assert len(kw.explain(function, x).steps) == 1
        assert_same(function(x), layer(x, exact_conv))


@pytest.mark.parametrize(("inputs", "groups"), [(8, 1), (1, 20)])
def test_one_program_serves_every_image_size(inputs, groups):
    draw = np.random.default_rng(0)
    weight = outliers(draw, (20, inputs, 3, 3)).astype("i1")
    options = {"stride": (2, 1), "padding": ((1, 1),) * 2, "dilation": (1, 1), "groups": groups}
    function = kw.jit(lambda x: integer_conv(x, weight, np.uint8(9), **options))
    with general_programs(varying={0: (0, 1, 2)}):
        for sizes in [(3, 20, 21), *random_sizes(10, 3, choices=(3, 4, 7, 9, 33))]:
            x = guarded(draw.integers(0, 256, (*sizes, inputs * groups), np.uint8))
            assert_same(function(x), exact_conv(x, weight, 9, **options))


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("run", [2, 3, 8])
def test_what_stays_in_a_run_cannot_overflow_16_bits(kind, run):
    steps = WEIGHTS[kind](np.random.default_rng(run), (5, 22, 32)).astype("i1")
    moved = saturation.unsafe_steps(steps, run)
    kept = np.where(moved[..., None], 0, steps.astype("i8")).reshape(5, 22, 16, 2)
    for lanes in np.split(kept, range(run, 22, run), 1):
        assert 255 * lanes.clip(0).sum((1, 3)).max() < 2**15
        assert 255 * lanes.clip(None, 0).sum((1, 3)).min() >= -(2**15)
    assert kind != "small" or not moved.any()


@pytest.mark.parametrize("kind", WEIGHTS)
def test_listed_steps_cannot_saturate_and_lose_no_weight(kind):
    steps = WEIGHTS[kind](np.random.default_rng(0), (64, 32)).astype("i1")
    safe, sources = saturation.safe_steps(steps)
    pairs = safe.astype("i8").reshape(-1, 2)
    assert 255 * pairs.clip(0).sum(1).max() < 2**15
    assert 255 * pairs.clip(None, 0).sum(1).min() >= -(2**15)
    np.add.at(total := np.zeros(steps.shape, "i8"), sources, safe)
    assert_same(total, steps.astype("i8"))
