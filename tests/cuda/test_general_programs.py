"""One program of each CUDA kernel serves every size. The test device checks each access."""

import cupy
import float64_references as exact
import numpy as np
import pytest
from gpu_kit import forced, machine, to_gpu, to_host, to_torch, view_of
from onnx.reference import ReferenceEvaluator
from onnx_graphs import assert_agrees, model_of, node, small_network
from size_streams import general_programs, random_sizes
from test_capture import ByCupy

import kernelwise as kw
from kernelwise.backends.cuda.common import launches
from kernelwise.dispatch.calls import general_program
from kernelwise.dispatch.calls.size_history import SizeHistory
from kernelwise.functions.internal import add_index, gather

from support import assert_same, assert_sums, ordinary, sample

SMALL = (2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 33)


def call(function, *args, **kwargs):
    return to_host(function(*map(to_gpu, args), **kwargs))


def test_a_new_size_is_not_planned_again():
    for number, size in enumerate([700, 300, *range(2, 400, 37)]):
        if number == 2:
            before = kw.stats()
        x = ordinary((size, 1, 1, 1, 1, 3))
        assert_same(to_host(kw.multiply(to_torch(x), 2)), x * 2)
    now, then = kw.stats().ops["multiply"], before.ops["multiply"]
    assert kw.stats().programs_chosen == before.programs_chosen
    assert (now.calls - then.calls, now.elements - then.elements) == (
        11,
        3 * sum(range(2, 400, 37)),
    )
    assert "Guards: " in str(kw.explain(kw.multiply, to_torch(x), 2))


def test_a_size_that_keeps_coming_earns_its_own_program_outside_a_capture(monkeypatch):
    monkeypatch.setattr(general_program, "SECONDS_PER_STEP", 1e-7)
    graph, x = ByCupy(), ordinary((9, 1, 1, 1, 1, 5))
    call(kw.relu, x[:4]), call(kw.relu, x[:5])
    given, before = to_gpu(x), kw.stats().programs_chosen
    with graph.capture():
        results = [kw.relu(given) for _ in range(9)]
    assert kw.stats().programs_chosen == before
    graph.replay()
    for result in (results[-1], *(kw.relu(given) for _ in range(9))):
        assert_same(to_host(result), x.clip(0))
    assert kw.stats().programs_chosen > before


@pytest.mark.parametrize("example", [(2, 2, 2), (16, 32, 64)])
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_broadcast_and_strided_sums(example, dtype):
    def operands(a, b, c):
        x = ordinary((a, b, c), dtype)
        yield x, x
        yield x, ordinary((b, 1), dtype, 1)
        # An address's alignment is part of a call's kind, so the last row starts a cache line.
        yield to_gpu(x[::-1], offset=-x[1:].nbytes % 64), ordinary((c,), dtype, 2)
        yield x, ordinary((a, c, b), dtype, 3).swapaxes(1, 2)

    with general_programs(at_most=4, kernel="cuda_rows"):
        for sizes in [example, *random_sizes(8, 3, choices=SMALL), (3, 2, 2003)]:
            for x, y in operands(*sizes):
                assert_same(call(kw.add, x, y), to_host(to_gpu(x)) + y)


@pytest.mark.parametrize("example", [(2, 2, 2), (2, 64, 128)])
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_transposes(example, dtype):
    with general_programs(kernel="cuda_tiles"):
        for sizes in [example, *random_sizes(6, 3, choices=SMALL), (2, 129, 197)]:
            x = ordinary(sizes, dtype)
            assert_same(call(kw.permute, x, (0, 2, 1)), x.transpose(0, 2, 1))


def test_colour_channels_and_blocks_of_channels():
    with general_programs(at_most=2, kernel="cuda_[tb]*", varying={0: [0, 1]}):
        for height, width in [(8, 16), *random_sizes(6, 2)]:
            x = sample("u1", (height, width, 3))
            assert_same(call(kw.convert_layout, x, "HWC", "CHW"), x.transpose(2, 0, 1))
    with general_programs(kernel="cuda_blocks", varying={0: [0, 2, 3]}):
        for n, height, width in random_sizes(5, 3, choices=SMALL[:7]):
            x = ordinary((n, 12, height, width))
            padded = np.pad(x, [(0, 0), (0, 4), (0, 0), (0, 0)]).reshape(n, 2, 8, height, width)
            assert_same(call(kw.convert_layout, x, "NCHW", "NCHW8c"), np.moveaxis(padded, 2, -1))


def test_no_pack_assumes_the_alignment_of_its_example():
    """The first address and the first pitch are multiples of 16 bytes, and later ones are not."""
    with general_programs(at_most=3, kernel="cuda_rows", varying={0: [0]}):
        for rows, pitch, start in [(4, 64, 0), (5, 65, 0), (9, 42, 0), (4, 64, 1), (7, 51, 2)]:
            x, crop = ordinary((rows, pitch)), np.s_[:, start : start + 32]
            assert_same(to_host(kw.relu(view_of(to_gpu(x), lambda x: x[crop]))), x[crop].clip(0))  # noqa: B023


def test_wide_indices_serve_small_sizes_too(monkeypatch):
    monkeypatch.setattr(launches, "_NARROW_BELOW", 4000)
    with general_programs(at_most=2, kernel="cuda_rows"):
        before = kw.stats().programs_chosen
        for rows, programs in [(5, 1), (40, 1), (400, 2), (900, 2), (3, 2)]:
            x, y = ordinary((rows, 11)), ordinary(11, seed=1)
            assert_same(call(kw.add, x, y), x + y)
            assert kw.stats().programs_chosen - before == programs


def test_in_place_and_checked_sweeps():
    with general_programs(at_most=2, kernel="cuda*"):
        for size in (5, 2, 1031, 20_011):
            x, exponents = to_gpu(np.arange(size)), np.full(size, 2)
            assert kw.add(x, 1, out=x) is x
            assert_same(call(kw.power, x, exponents), np.arange(1, size + 1) ** 2)
            exponents[-1] = -1
            with pytest.raises(ValueError, match="negative"):
                call(kw.power, x, exponents)


def test_indexing():
    with general_programs(at_most=2, kernel="cuda*"):
        for rows, width, count in [(2, 2, 2), *random_sizes(6, 3)]:
            x, indices = ordinary((rows, width)), np.arange(count) * 7 % rows
            assert_same(call(gather, x, indices, 0), x[indices])
            assert_same(call(add_index, indices), indices + np.arange(count))
    assert_same(forced("cuda_positions", add_index, np.broadcast_to(5, 3)), np.arange(5, 8))


LINES = [(3, 16), (2, 2), (40, 15), (5, 18), (9, 100), (33, 33), (4, 1030), (2, 8200), (600, 20)]


@pytest.mark.parametrize("example", [(2, 2), (3, 9000)])
@pytest.mark.parametrize(
    ("axis", "dtype"), [(1, "f4"), (0, "f4"), (None, "f4"), (1, "f2"), (0, "f8")]
)
def test_float_sums_have_the_bits_of_their_exact_programs(example, axis, dtype, monkeypatch):
    shapes = [example, *LINES, (2, 70_002 if axis is None else 20_001)]
    arrays = [ordinary(shape[::-1] if axis == 0 else shape, dtype) for shape in shapes]
    with general_programs(kernel="cuda_reduce"):
        results = [call(kw.sum, x, axis) for x in arrays]
    monkeypatch.setattr(SizeHistory, "varying", lambda self, sizes: set())
    for x, result in zip(arrays, results, strict=True):
        assert_sums(result, x.sum(axis, "f8"), np.abs(x).sum(axis, "f8"), 66, dtype)
        assert_same(result, call(kw.sum, x, axis))


@pytest.mark.parametrize("axes", [(0, 2), (1, 2), (1,)])
def test_means_of_crops_have_the_bits_of_their_exact_programs(axes, monkeypatch):
    """Crops and the length of their rows decide the order of a sum, so they may need programs."""
    sizes = [(3, 5, 20, 4), (3, 5, 20, 0), *random_sizes(8, 4, choices=(*SMALL, 70))]
    arrays = [ordinary((a, b, c + more))[..., :c] for a, b, c, more in sizes]
    with general_programs(at_most=len(arrays) - 2, kernel="cuda_reduce"):
        results = [call(kw.mean, x, axes) for x in arrays]
    monkeypatch.setattr(SizeHistory, "varying", lambda self, sizes: set())
    for x, result in zip(arrays, results, strict=True):
        assert_sums(result, x.mean(axes, "f8"), np.abs(x).mean(axes), 66, "f4")
        assert_same(result, call(kw.mean, x, axes))


@pytest.mark.parametrize("example", [(2, 2), (300, 64)])
@pytest.mark.parametrize("axis", [0, 1])
def test_other_reductions(example, axis):
    with general_programs(at_most=3, kernel="cuda_reduce"):
        for shape in [example, *LINES, (8200, 2)]:
            x, counts = ordinary(shape), sample("i4", shape)
            assert_same(call(kw.max, x, axis), x.max(axis))
            assert_same(call(kw.sum, counts, axis), counts.sum(axis))
            assert_sums(call(kw.mean, x, axis), x.mean(axis, "f8"), np.abs(x).mean(axis), 66, "f4")


@pytest.mark.parametrize(("example", "axis"), [((2, 2), 1), ((8, 1024), 1), ((64, 4), 0)])
def test_norms(example, axis):
    with general_programs(at_most=2, kernel="cuda_lines"):
        for shape in [example, *LINES[:-2], (300, 3), (2, 2048), (2, 2049), (2, 8200)]:
            x = 3 * ordinary(shape)
            expected = exact.softmax(x, axis)
            assert_sums(call(kw.softmax, x, axis), expected, expected, 72 + 12, "f4")
            expected = exact.layer_norm(x, axis)
            assert_sums(call(kw.layer_norm, x, axis=axis), expected, np.abs(expected) + 1, 72, "f4")


def test_batch_norm():
    with general_programs(kernel="cuda_scale"):
        for shape in random_sizes(5, 3, choices=SMALL):
            x, mean = ordinary(shape), ordinary(shape[1], seed=1)
            expected = (x.astype("f8") - mean[:, None]) / np.sqrt(4 + 1e-5)
            result = call(kw.batch_norm, x, mean, np.full(shape[1], 4, "f4"))
            assert_sums(result, expected, np.abs(expected), 4, "f4")


@pytest.mark.parametrize("example", [(2, 2, 2, 2), (2, 8, 512, 8)])
@pytest.mark.parametrize("kernel", ["cuda_direct", "cuda_gemm", "cuda_blas"])
def test_products(kernel, example):
    with general_programs(at_most=2, kernel=kernel):
        for batch, m, k, n in [example, *random_sizes(4, 4, choices=SMALL), (2, 3, 700, 35)]:
            a, b, bias = ordinary((batch, m, k)), ordinary((batch, k, n), seed=1), ordinary(n)
            wide, sizes = a.astype("f8") @ b, np.abs(a) @ np.abs(b)
            assert_sums(call(kw.matmul, a, b), wide, sizes, k + 2, "f4")
            x, weight = a[0].astype("f2"), b[0].T.copy()  # cuBLAS needs x widened first
            wide, sizes = x.astype("f8") @ b[0] + bias, np.abs(x) @ np.abs(b[0]) + np.abs(bias)
            assert_sums(call(kw.linear, x, weight, bias), wide, sizes, k + 2, "f4")


IMAGES = [(2, 8, 8), (3, 5, 6), (2, 6, 5), (2, 7, 13), (4, 16, 9)]


@pytest.mark.parametrize("kernel", ["cuda_direct", "cuda_gemm"])
@pytest.mark.parametrize("last", [False, True], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("op", "stride", "padding"),
    [("conv", 1, (1, 1)), ("conv", 2, (0, 1)), ("conv_transpose", 2, (1, 0))],
)
def test_convolutions(kernel, last, op, stride, padding):
    weight, reference = ordinary((4, 4, 3, 3), seed=1), getattr(exact, op)
    options = {"stride": [stride] * 2, "padding": [padding] * 2, "dilation": [1, 1], "groups": 1}
    if op == "conv_transpose":
        options["output_padding"] = [0, 0]
    with general_programs(kernel=kernel, varying={0: [0, 1, 2] if last else [0, 2, 3]}):
        for n, height, width in IMAGES[::-1]:
            x = ordinary((n, 4, height, width))
            given = np.ascontiguousarray(np.moveaxis(x, 1, -1)) if last else x
            result = call(
                getattr(kw, op), given, weight, layout="NHWC" if last else None, **options
            )
            expected, sizes = (
                reference(x, weight, **options),
                reference(abs(x), abs(weight), **options),
            )
            assert_sums(np.moveaxis(result, -1, 1) if last else result, expected, sizes, 38, "f4")


@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
@pytest.mark.parametrize(("padding", "ceil_mode"), [(0, False), (0, True), (1, True)])
def test_pooling(op, padding, ceil_mode):
    options = {"stride": [2, 2], "padding": [(padding, padding)] * 2, "ceil_mode": ceil_mode}
    with general_programs(kernel="cuda_direct"):
        for n, height, width in [(2, 7, 7), *IMAGES]:
            x = ordinary((n, 3, height, width))
            expected, sizes = (exact.pool(op, each, [3, 3], **options) for each in (x, abs(x)))
            assert_sums(call(getattr(kw, op), x, 3, **options), expected, sizes, 11, "f4")


def test_a_network():
    model, reference = kw.load_onnx(small_network()), ReferenceEvaluator(small_network())
    with general_programs(kernel="cuda*", varying={0: [0, 3]}):
        for batch, width in [(2, 4), (3, 2), (5, 9), (2, 33)]:
            x = ordinary((batch, 3, 8, width))
            assert_agrees(call(model, x), reference.run(None, {"x": x})[0])


def sizes_as_values():
    """Returns x plus its rows' numbers, and x's shape."""
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "zero"], ["rows"]),
        node("Range", ["zero", "rows", "one"], ["numbers"]),
        node("Unsqueeze", ["numbers", "last"], ["column"]),
        node("Add", ["x", "column"], ["y"]),
    ]
    constants = {"zero": np.array(0), "one": np.array(1), "last": np.array([1])}
    return kw.load_onnx(model_of(nodes, {"x": ("i8", ["a", "b"])}, constants, ["y", "shape"]))


def test_sizes_reach_a_capture_as_values():
    model, graph = sizes_as_values(), ByCupy()
    with general_programs(kernel="cuda*"):
        for shape in [(4, 5), (2, 9), (300, 2)]:
            x = sample("i8", shape) >> 8
            given = to_gpu(x)
            model(to_gpu(np.zeros((6, 6), "i8")))
            with graph.capture():
                y, sizes = model(given)
            graph.replay()
            assert_same(to_host(y), x + np.arange(len(x))[:, None])
            assert_same(to_host(sizes), np.array(shape))


def test_a_product_is_captured_at_the_size_of_its_call():
    graph = ByCupy()
    with general_programs(kernel="cuda_blas"):
        call(kw.matmul, ordinary((4, 5)), ordinary((5, 6)))
        for m, k, n in [(9, 3, 7), (2, 33, 5)]:
            a, b = ordinary((m, k)), ordinary((k, n), seed=1)
            given = to_gpu(a), to_gpu(b)
            with graph.capture():
                result = kw.matmul(*given)
            graph.replay()
            assert_sums(to_host(result), a.astype("f8") @ b, np.abs(a) @ np.abs(b), k + 2, "f4")


@pytest.mark.emulated
def test_a_new_size_neither_waits_nor_loads_code():
    compiled = kw.load_onnx(small_network())
    with general_programs(kernel="cuda*"):
        call(compiled, ordinary((3, 3, 8, 5)))
        x, loaded = to_gpu(ordinary((2, 3, 8, 23))), len(machine.loaded)
        machine.counts.clear()
        assert type(compiled(x)) is cupy.ndarray
        assert machine.counts["waits"] == machine.counts["uploads"] == 0
        assert len(machine.loaded) == loaded
