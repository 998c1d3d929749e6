"""Whole jit functions on the GPU."""

import float64_references as exact
import numpy as np
import pytest
from gpu_kit import every_kernel, machine, on_gpu, to_gpu, to_host, to_torch, view_of

import kernelwise as kw

from support import assert_same, bfloat16, ordinary, quietly, sample

WEIGHTS = [
    ordinary(s, seed=n) / 4
    for n, s in enumerate([(16, 3, 3, 3), (16, 1, 3, 3), (16, 16, 1, 1), (10, 16)])
]
MEAN, VAR = ordinary(16, seed=5), np.abs(ordinary(16, seed=6)) + 1


def network(x):
    first, depthwise, pointwise, last = WEIGHTS
    x = kw.relu(kw.batch_norm(kw.conv(x, first, padding=1), MEAN, VAR))
    x = kw.max_pool(x, 2)
    x = x + kw.conv(kw.hardswish(kw.conv(x, depthwise, padding=1, groups=16)), pointwise)
    return kw.softmax(kw.linear(kw.mean(x, (2, 3)), last))


def network_in_float64(x):
    first, depthwise, pointwise, last = WEIGHTS
    ones, same, none = [1, 1], [(1, 1)] * 2, [(0, 0)] * 2
    x = exact.conv(x, first, ones, same, ones, 1)
    x = np.maximum((x - MEAN[:, None, None]) / np.sqrt(VAR[:, None, None] + 1e-5), 0)
    x = exact.pool("max_pool", x, [2, 2], [2, 2], none, False)
    y = exact.conv(x, depthwise, ones, same, ones, 16)
    x = x + exact.conv(y * np.clip(y + 3, 0, 6) / 6, pointwise, ones, none, ones, 1)
    return exact.softmax(x.mean((2, 3)) @ last.T, -1)


@pytest.mark.parametrize("dtype", ["f2", bfloat16, "f4", "f8"], ids=str)
def test_a_fused_chain_gives_the_bits_of_its_ops(dtype):
    def chain(a, b, c):
        return (a - b) * c + a * a - b / c

    arrays = [sample(dtype, (70, 90), seed) for seed in range(3)]
    arrays[1] = np.asfortranarray(arrays[1])
    for result in every_kernel(kw.jit(chain), *arrays):
        assert_same(result, quietly(chain, *arrays))


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u8"])
def test_pythons_operators(dtype):
    def chain(a, b):
        return (a // b) ^ (a % b) + (a << b) - (~a >> b) * ((a < b) | (a == 3))

    a, b = sample(dtype, 3000), sample(dtype, 3000, 1)
    assert_same(on_gpu(kw.jit(chain), a, b), quietly(chain, a, b))


def test_an_image_is_prepared_in_one_launch():
    mean, std = np.float32([0.4, 0.5, 0.6]), to_gpu(np.float32([0.2, 0.3, 0.1]))

    @kw.jit
    def prepare(image, gain):
        return kw.convert_layout((image.astype("float32") * gain - mean) / std, "HWC", "CHW")

    image, batch = sample("u1", (36, 52, 3)), to_gpu(np.zeros((2, 3, 36, 52), "f4"))
    (step,) = kw.explain(prepare, to_gpu(image), 0.5).steps
    assert (step.kernel.device, step.kernel.variant) == ("cuda", "cuda_tiles")
    for number, gain in enumerate([0.5, 1 / 255]):
        out = view_of(batch, lambda batch: batch[number])  # noqa: B023
        assert prepare(to_gpu(image), gain, out=out) is out
        expected = (image.astype("f4") * gain - mean) / to_host(std)
        assert_same(to_host(batch)[number], expected.transpose(2, 0, 1))


@pytest.mark.parametrize(
    "hints", [(), [kw.LayoutHint("convolution", "NHWC")]], ids=["planned", "NHWC"]
)
def test_a_network_has_a_plan_for_each_device(hints):
    x, compiled = ordinary((2, 3, 12, 12)), kw.jit(network)
    with kw.config(layout_hints=hints):
        for array, device in [(to_gpu(x), "cuda"), (x, "cpu"), (to_torch(x), "cuda")]:
            steps = kw.explain(compiled, array).steps
            assert {step.kernel.device for step in steps} == {device}
            assert any("relu" in step.fused for step in steps if step.op == "conv")
            result = compiled(array)
            assert type(result) is type(array)
            result = result if device == "cpu" else to_host(result)
            np.testing.assert_allclose(result, network_in_float64(x), rtol=1e-4)


@pytest.mark.emulated
def test_a_graph_is_replayed_without_waiting_or_uploading():
    x, compiled = to_gpu(ordinary((2, 3, 12, 12))), kw.jit(network)
    compiled(x)
    machine.counts.clear()
    compiled(x)
    assert machine.counts["allocations"] == 2  # the result and the arena
    assert machine.counts["waits"] == machine.counts["uploads"] == 0


def test_a_tuned_graph_races_whole_plans():
    weight = ordinary((4, 3, 3, 3))
    x, compiled = ordinary((1, 3, 6, 6)), kw.jit(lambda x: kw.max_pool(kw.conv(x, weight), 2))
    with kw.config(budget=20, kernel="cuda_[dr]*"):
        report = kw.tune(compiled, to_gpu(x), out=to_gpu(np.zeros((1, 4, 2, 2), "f4")))
    assert all(step.measured for step in report.steps)
    assert "when whole plans were timed" in str(report)
    assert not any(step.measured for step in kw.explain(compiled, x).steps)


def test_views_prologues_and_several_results():
    def parts(x, y):
        joined = np.concatenate([x[1:, ::-1], y.T * 2])
        return {"joined": joined, "squares": kw.sum((x - y.T[:1]) ** 2, 1), "x": x}

    x, y = (sample("i4", shape) >> 16 for shape in [(9, 64), (64, 5)])
    for offset in (0, 4):
        results = kw.jit(parts)(to_gpu(x, offset), to_gpu(y))
        for name, expected in parts(x, y).items():
            assert_same(to_host(results[name]), expected)


def test_out_may_overlap_an_argument():
    x = to_gpu(np.arange(5000.0))
    kw.jit(lambda x: x[::-1] + x)(x, out=x)
    assert_same(to_host(x), np.full(5000, 4999.0))


def test_a_graph_refuses_mixed_devices():
    with pytest.raises(kw.DeviceError, match="on the host"):
        kw.jit(lambda a, b: a + b)(to_gpu(np.ones(3)), np.ones(3))
