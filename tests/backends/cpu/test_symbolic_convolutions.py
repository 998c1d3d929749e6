"""One program of each convolution kernel serves every batch and every image size."""

import float64_references as exact
import numpy as np
import pytest
from sampling import sweep
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.calls.call_symbols import CallSymbols
from kernelwise.ops import terms
from kernelwise.ops.windows import SPATIAL
from kernelwise.runtime.formulas import Formulas
from kernelwise.tuning.select import candidates

from support import ordinary


def whole_numbers(*shape, seed=0):
    """With these, every order of summing gives the same result."""
    return np.rint(ordinary(shape, seed=seed) * 2)


def layout_of(rank, last):
    return f"N{SPATIAL[rank]}C" if last else f"NC{SPATIAL[rank]}"


def arranged(x, last):
    return np.moveaxis(x, 1, -1) if last else x


def all_but_channels(layout):
    return {0: [axis for axis, letter in enumerate(layout) if letter != "C"]}


def image_shapes(example, rank):
    """Batches and extents: the example, the least, awkward ones, and each axis very long."""
    choices = (2, 3, 4, 5, 7, 9, 13, 17, 31, 33, 65)[: {1: 11, 2: 11, 3: 6}[rank]]
    drawn = random_sizes(12, rank, choices=choices)
    long = [tuple(1201 if axis == n else 2 for axis in range(rank)) for n in range(rank)]
    extents = [(2,) * rank, *drawn, *long]
    return [(2, *[example] * rank), *((2 + n % 3, *each) for n, each in enumerate(extents))]


def padding_of(padding, extents, window, stride, dilation):
    if padding != "same":
        return [padding] * len(extents)
    reach = (window - 1) * dilation + 1
    totals = [max(0, (-(-n // stride) - 1) * stride + reach - n) for n in extents]
    return [(total // 2, total - total // 2) for total in totals]


# rank, input and output channels in a group, groups, window, stride, dilation, padding
CASES = {
    "plain": (2, 5, 24, 1, 3, 1, 1, (1, 1)),
    "stem": (2, 3, 16, 1, 3, 2, 1, (1, 1)),
    "same and grouped": (2, 4, 7, 2, 3, 2, 1, "same"),
    "one tap": (1, 12, 20, 1, 1, 2, 1, "same"),
    "one tap, padded after": (1, 12, 20, 1, 1, 2, 1, (0, 1)),
    "dilated": (1, 3, 5, 1, 3, 3, 17, (20, 14)),
    "volume": (3, 2, 9, 1, 2, 1, 1, (0, 0)),
}
KERNELS = [
    ("simd_direct", False),
    ("simd_direct", True),
    ("simd_indirect", True),
    ("simd_narrow", False),
]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("kernel", "last"), KERNELS)
@pytest.mark.parametrize("example", [2, 24])
@sweep(1 / 2, per=lambda name, **_: name)
def test_conv(four_cores, name, kernel, last, example):
    check_conv(CASES[name], kernel, last, example)


@pytest.mark.parametrize("example", [2, 24])
@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        ("simd_sliding", (2, 4, 4, 5, 3, 2, 1, (1, 1))),
        ("simd_sliding", (1, 2, 2, 128, 5, 1, 2, "same")),
        (
            kw.KernelKey("conv", "simd_indirect", params={"vectors": "inputs"}),
            (2, 21, 3, 2, 3, 2, 1, "same"),
        ),
    ],
)
def test_small_groups_and_few_outputs(four_cores, kernel, case, example):
    check_conv(case, kernel, True, example)


def check_conv(case, kernel, last, example):
    rank, inputs, outputs, groups, window, stride, dilation, padding = case
    outputs = min(outputs, 7) if kernel == "simd_narrow" else outputs
    weight = whole_numbers(outputs * groups, inputs, *[window] * rank, seed=1)
    bias, layout = whole_numbers(len(weight), seed=2), layout_of(rank, last)
    options = {"stride": stride, "dilation": dilation, "groups": groups, "layout": layout}
    options["padding"] = padding if padding == "same" else (padding,) * rank
    with general_programs(kernel=kernel, varying=all_but_channels(layout)):
        for n, (batch, *extents) in enumerate(image_shapes(example, rank)):
            x = whole_numbers(batch, inputs * groups, *extents, seed=n)
            result = kw.conv(guarded(arranged(x, last), n), weight, bias, **options)
            pads = padding_of(padding, extents, window, stride, dilation)
            expected = exact.conv(x, weight, [stride] * rank, pads, [dilation] * rank, groups)
            expected += bias.reshape(-1, *[1] * rank)
            np.testing.assert_array_equal(result, arranged(expected, last))


@pytest.mark.parametrize("example", [2, 24])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("kernel", ["simd_direct", "simd_narrow"])
@pytest.mark.parametrize(
    ("window", "stride", "pad", "extra"), [(2, 2, 0, 0), (3, 2, 1, 1), (2, 3, 0, 2)]
)
@sweep(1 / 3)
def test_conv_transpose(four_cores, window, stride, pad, extra, kernel, last, example):
    weight, layout = whole_numbers(6, 3, window, window, seed=1), layout_of(2, last)
    options = {"stride": stride, "padding": pad, "output_padding": extra, "layout": layout}
    with general_programs(kernel=kernel, varying=all_but_channels(layout)):
        for n, (batch, *extents) in enumerate(image_shapes(example, 2)):
            x = whole_numbers(batch, 6, *extents, seed=n)
            result = kw.conv_transpose(guarded(arranged(x, last), n), weight, groups=2, **options)
            expected = exact.conv_transpose(
                x, weight, [stride] * 2, [(pad, pad)] * 2, [1, 1], 2, [extra] * 2
            )
            np.testing.assert_array_equal(result, arranged(expected, last))


@pytest.mark.parametrize("kernel", ["simd_direct", "simd_indirect", "simd_narrow"])
@pytest.mark.parametrize("side", [3, 20])
def test_only_the_batch_varies(four_cores, kernel, side):
    weight, last = whole_numbers(7, 5, 3, 3, seed=1), kernel == "simd_indirect"
    with general_programs(kernel=kernel, varying={0: [0]}):
        for batch in (2, 3, 4, 5, 17, 200):
            x = whole_numbers(batch, 5, side, side, seed=batch)
            result = kw.conv(guarded(arranged(x, last), batch), weight, layout=layout_of(2, last))
            expected = exact.conv(x, weight, [1, 1], [(0, 0)] * 2, [1, 1], 1)
            np.testing.assert_array_equal(result, arranged(expected, last))


def test_blocked_channels_and_half_precision(four_cores):
    weight = whole_numbers(12, 16, 3, 3, seed=1).astype("f2")
    with general_programs(kernel="simd_direct", varying={0: [0, 2, 3]}):
        for n, (batch, *extents) in enumerate(image_shapes(5, 2)):
            x = whole_numbers(batch, 16, *extents, seed=n).astype("f2")
            blocked = guarded(np.moveaxis(x.reshape(batch, 2, 8, *extents), 2, -1), n)
            result = kw.conv(blocked, weight, padding=1, layout="NCHW8c")
            expected = exact.conv(
                x, np.pad(weight, [(0, 4), *[(0, 0)] * 3]), [1, 1], [(1, 1)] * 2, [1, 1], 1
            )
            np.testing.assert_array_equal(
                np.moveaxis(result, -1, 2).reshape(expected.shape), expected
            )


def test_channels_that_change_are_not_taken_for_the_first_ones(four_cores):
    with general_programs(at_most=4):
        for n, (height, width) in enumerate(random_sizes(12, 2)):
            inputs, outputs, window = [(3, 8, 3), (8, 3, 3), (3, 8, 2), (5, 40, 3)][n % 4]
            x = whole_numbers(2, inputs, height, width, seed=n)
            weight = whole_numbers(outputs, inputs, window, window)
            expected = exact.conv(x, weight, [1, 1], [(1, 1)] * 2, [1, 1], 1)
            np.testing.assert_array_equal(kw.conv(guarded(x, n), weight, padding=1), expected)


def residual_block(key, x, weight, layout):
    """The general program of `relu(conv(x, weight) + x)` with a constant weight, and its guards."""
    varying = [(0, axis) for axis in all_but_channels(layout)[0]]
    symbols, op = CallSymbols([x], ["x"], varying, False), kw.conv.op
    (step,) = kw.conv.steps((x, weight, "same", layout), ("padding", "layout"))
    at_example, (symbolic,) = step.task.problem, symbols.values
    problem = op.problem(at_example.names, (symbolic, Operand.of(weight)), at_example.options, None)
    total, added = (terms.Term(Expr.input(index, x.dtype)) for index in range(2))
    expr = terms.apply("relu", [terms.Term(terms.apply("add", [total, added]))])
    problem = op.with_epilogue(problem, expr, [symbolic], problem.output)
    problem = op.with_constants(problem, [None, weight].__getitem__)
    (kernel,) = kw.builtin_kernels().filter(
        lambda kernel: kernel.key.label == key.label and kernel.key.op == "conv"
    )
    assert candidates.rejection(op, kernel, problem) is None
    plan = kernel.function.plan(problem, 3, **kernel.key.params)
    formulas = Formulas(symbols, (0, 1, 2))
    return plan.program(problem, True, False, formulas, ()), formulas


@pytest.mark.parametrize("example", [2, 24])
@pytest.mark.parametrize(
    ("kernel", "params", "last", "channels"),
    [
        ("simd_winograd", {"side": 2}, True, 64),
        ("simd_winograd", {"side": 4}, True, 40),
        ("simd_winograd", {"side": 4}, False, 9),
        ("simd_indirect", {"vectors": 2}, True, 68),
        ("simd_direct", {"vectors": 2}, True, 68),
        ("simd_direct", {"vectors": 2}, False, 68),
        ("simd_narrow", {}, False, 5),
        ("simd_narrow", {}, True, 5),
    ],
)
@sweep(1 / 2, per=lambda kernel, **_: kernel)
def test_constant_weights_and_a_residual(four_cores, kernel, params, last, channels, example):
    weight, key = (
        whole_numbers(channels, channels, 3, 3),
        kw.KernelKey("conv", kernel, params=params),
    )
    program = None
    for n, (batch, *extents) in enumerate(image_shapes(example, 2)):
        x = whole_numbers(batch, channels, *extents, seed=n)
        given = guarded(arranged(x, last), n)
        if program is None:
            program, formulas = residual_block(key, given, weight, layout_of(2, last))
        assert formulas.accepts((given, weight, given))
        expected = np.maximum(exact.conv(x, weight, [1, 1], [(1, 1)] * 2, [1, 1], 1) + x, 0)
        # Winograd's transforms round, but any misplaced term would be off by a whole number.
        error = 0.05 if kernel == "simd_winograd" else 0
        np.testing.assert_allclose(
            program(given, weight, given), arranged(expected, last), rtol=0, atol=error
        )
