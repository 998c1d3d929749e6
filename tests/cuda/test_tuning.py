"""Choosing among CUDA candidates, users' GPU kernels, and offload."""

import json
import sys
import time

import cupy
import numpy as np
import pytest
from gpu_kit import machine, to_gpu, to_host, to_torch, view_of
from tuning.fake_nvml import nvml_over
from tuning.kit import forget, registry  # noqa: F401

import kernelwise as kw
from kernelwise.core.arrays.devices import HOST
from kernelwise.core.system import digests
from kernelwise.testing import check_kernel

from support import assert_same, ordinary

X = ordinary((48, 64))


def step(function, *args, **kwargs):
    return kw.explain(function, *args, **kwargs).steps[0]


def reason(variant, function, *args):
    return next(c.rejected for c in step(function, *args).candidates if c.kernel.variant == variant)


def test_candidates_are_measured_and_stored_under_the_gpus_fingerprint(tmp_path):
    a, b, out = to_gpu(X), to_gpu(np.asfortranarray(X)), to_gpu(np.zeros_like(X))
    with kw.config(budget=30):
        candidates = kw.tune(kw.add, a, b, out=out).steps[0].candidates
    ran = [c for c in candidates if not c.rejected]
    assert len(ran) == 5 and all(c.measured and c.threads == 1 for c in ran)
    assert not to_host(out).any()
    assert kw.stats().kernels[ran[0].kernel.identifier].seconds == ran[0].seconds

    kw.export_tuning(tmp_path / "tuning.json")
    (record,) = json.loads((tmp_path / "tuning.json").read_text())["records"]
    assert record["machine"] != HOST.fingerprint
    forget()
    with kw.config(threads=1):
        again = step(kw.add, to_torch(X), to_torch(np.asfortranarray(X)))
    assert (again.kernel, again.measured) == (ran[0].kernel, True)
    assert not step(kw.add, X, np.asfortranarray(X)).measured


@pytest.mark.emulated
def test_times_come_from_events_and_belong_to_one_kind_of_gpu():
    """The test device's events count instructions, so no clock would agree with them twice."""
    x = to_gpu(X)
    with kw.config(strategy="throughput"):
        assert_same(to_host(kw.negative(x, out=x)), -X)
    tuned = step(kw.negative, x, out=x)
    assert tuned.measured
    with cupy.cuda.Device(1):
        other = to_gpu(X)
    assert not step(kw.negative, other, out=other).measured
    with kw.profile() as profile:
        kw.negative(x, out=x)
    assert profile.rows[0].seconds == pytest.approx(tuned.seconds)
    assert "unavailable" in str(profile)


class Meters(dict):
    """NVML's counters. Each rises by its entry, in millijoules, whenever it is read."""

    reads = 0

    def __getitem__(self, uuid):
        self.reads += 1
        return self.reads * self.get(uuid)


@pytest.mark.emulated
@pytest.mark.parametrize("index", [0, 1])
def test_energy_is_read_from_the_arrays_gpu_whatever_number_nvml_gives_it(index, monkeypatch):
    """GPUs are renumbered, as by CUDA_VISIBLE_DEVICES. The other visible GPU has no sensor."""
    hidden = {f"GPU-{number:08x}-1111-4111-8111-111111111111": 1 for number in range(3)}
    meters = Meters(hidden | {f"GPU-{machine.UUIDS[index]}": 7000})
    monkeypatch.setitem(sys.modules, "pynvml", nvml_over(meters))
    monkeypatch.setattr(machine, "SECONDS_PER_INSTRUCTION", 1e-3)  # so that one call is a sample
    with cupy.cuda.Device(index):
        x = to_gpu(X[0])
    with cupy.cuda.Device(1 - index):
        other = to_gpu(X[0])
    with kw.config(strategy="energy", kernel="cuda_rows", budget=30):
        best = kw.tune(kw.negative, x).steps[0].candidates[0]
    assert (best.measured, best.score, best.unit) == (True, pytest.approx(7), "J")
    for array, joules in [(x, pytest.approx(7)), (other, None)]:
        with kw.profile() as profile:
            kw.negative(array)
        assert profile.rows[0].joules == joules


@pytest.mark.real
def test_nvml_knows_the_gpu_by_the_uuid_that_cuda_gives():
    pytest.importorskip("pynvml")
    with kw.profile() as profile:
        kw.negative(to_gpu(X))
    assert profile.rows[0].joules >= 0


def test_layouts_are_priced_on_the_gpu():
    x, weight = to_gpu(ordinary((2, 8, 6, 6))), to_gpu(ordinary((8, 8, 3, 3)))
    assert kw.preferred_layout(kw.conv, x, weight) in ("NCHW", "NHWC")
    assert kw.conversion_cost(x, "NCHW", "NHWC") == step(kw.permute, x, (0, 2, 3, 1)).seconds


@pytest.fixture
def double():
    """Its body takes only NumPy's arrays."""
    return kw.op(lambda x: np.asarray(x) * 2, name="double")


def test_a_bodys_time_on_the_host_does_not_outrank_a_gpus_kernel(double):
    double.kernel(lambda x: (time.sleep(0.02), kw.add(x, x))[1], name="slow", device="cuda")
    assert_same(to_host(double(to_gpu(X))), X * 2)


@pytest.mark.parametrize("move", [to_gpu, to_torch], ids=["CuPy", "PyTorch"])
def test_a_users_kernel_gets_the_callers_arrays_and_serves_once_it_is_right(double, move):
    x, seen = move(X), []

    @double.kernel(device="cuda", params={"way": ["add", "multiply"]})
    def twice(x, out, *, way):
        seen.append(x)
        kw.add(x, x, out=out) if way == "add" else kw.multiply(x, 2, out=out)

    assert_same(to_host(double(x)), 2 * X)
    assert {type(each) for each in seen} == {type(x)}
    assert seen[-1] is x and not any(each is x for each in seen[:-1])
    out = move(np.zeros(X.shape))
    assert double(x, out=out) is out
    assert_same(to_host(out), 2 * X.astype("f8"))
    assert sum(c.measured for c in kw.tune(double, x).steps[0].candidates) == 2
    assert_same(double(X), 2 * X)
    assert reason("twice", double, X) == "it runs on cuda, and the arrays are on cpu"


def beyond(out):
    return view_of(out, lambda out: np.lib.stride_tricks.as_strided(out, (out.size + 1,), (4,)))


def overruns(x, out):
    kw.add(0.0, 0.0, out=beyond(out))
    kw.add(x, x, out=out)


def stops_short(x, out):
    kw.multiply(view_of(x, lambda x: x[1:]), 2, out=view_of(out, lambda out: out[1:]))


def keeps_its_result(x, memory=[]):  # noqa: B006
    memory[:] = memory or [kw.copy(x)]
    return kw.add(x, x, out=memory[0])


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (lambda x: kw.add(x, 2), "elements are wrong"),
        (lambda x: kw.multiply(kw.astype(x, "f8"), 2), "it returned float64"),
        (lambda x: 2 * to_host(x), "not an array on cuda:0"),
        (lambda x: kw.copy(kw.add(x, x, out=x)), "it changed its input `x`"),
        (overruns, "it wrote outside its arrays"),
        (stops_short, "64 of 3072 output elements unwritten"),
        (keeps_its_result, "the same memory from every call"),
    ],
)
def test_a_wrong_gpu_kernel_is_rejected_with_its_reason(kernel, fault):
    double = kw.op(lambda x: kw.multiply(x, 2), name="double")
    double.kernel(kernel, name="wrong", device="cuda")
    x = to_gpu(X)
    with pytest.warns(RuntimeWarning, match=fault):
        assert_same(to_host(double(x)), 2 * X)
    assert_same(to_host(x), X)
    assert fault in reason("wrong", double, x)


def test_a_body_that_takes_only_gpu_arrays_is_the_reference_too():
    double = kw.op(lambda x: kw.multiply(view_of(x, lambda x: x), 2), name="double")
    double.kernel(lambda x: kw.add(x, 1), name="wrong", device="cuda")
    double.kernel(lambda x: kw.add(x, x), name="right", device="cuda")
    with pytest.warns(RuntimeWarning, match="double/wrong@cuda failed validation"):
        assert_same(to_host(double(to_gpu(X))), 2 * X)
    assert step(double, to_gpu(X)).kernel.variant == "right"


def test_a_built_in_op_takes_gpu_kernels_by_their_requirements():
    def needing(capability):
        return {"device": "cuda", "requires": kw.Requires(compute_capability=capability)}

    def mine(x):
        return kw.add(kw.maximum(x, kw.negative(x)), 0.0)  # the sum makes -0.0 positive

    kw.abs.kernel(mine, **needing((7, 0)))
    kw.abs.kernel(lambda x: x, name="future", **needing((99, 0)))
    x, out = to_gpu(X.T), to_gpu(np.zeros(X.T.shape, "f4"))
    assert "needs a GPU of compute_capability (99, 0), and this one has (" in reason(
        "future", kw.abs, x
    )
    with kw.config(kernel="mine", validate=True):
        assert_same(to_host(kw.abs(x)), np.abs(X.T))
        assert_same(to_host(kw.abs(x, out=out)), np.abs(X.T))


@pytest.mark.parametrize("move", [to_gpu, to_torch], ids=["CuPy", "PyTorch"])
def test_a_users_op_is_a_step_of_a_gpu_graph(move):
    scale = kw.op(lambda x, factor: np.asarray(x) * factor, name="scale")
    scale.kernel(lambda x, factor: kw.multiply(x, factor), name="on_gpu", device="cuda")
    compiled = kw.jit(lambda x, factor: scale(x[1:] + 1, factor * 2).T - 3)
    assert_same(to_host(compiled(move(X), 0.75)), ((X[1:] + 1) * 1.5).T - 3)


@pytest.mark.parametrize("move", [to_gpu, to_torch], ids=["CuPy", "PyTorch"])
def test_check_kernel_finds_the_smallest_wrong_case(double, move):
    @double.kernel(device="cuda")
    def right(x, out):
        kw.add(x, x, out=out)

    @double.kernel(device="cuda")
    def wrong_when_odd(x):
        return kw.multiply(x, 2 + x.shape[0] % 2)

    check_kernel(right, move(X[0]))
    with pytest.raises(AssertionError, match=r"(?s)elements are wrong.*float32\[1\]"):
        check_kernel(wrong_when_odd, move(X[0]))


def test_check_kernel_takes_a_built_in_gpu_kernel():
    before = machine and machine.counts["launches"]
    check_kernel("gather/cuda_gather@cuda")
    assert not machine or machine.counts["launches"] > before


def test_editing_a_librarys_kernel_changes_its_digest():
    def wrapped(module, **source):
        kind = type("Kernel", (), {"__module__": module, "__call__": None, "__name__": "same"})
        kernel = kind()
        vars(kernel).update(source)
        return digests.digest(lambda x: kernel(x))

    assert wrapped("cupy._core.raw", code="a") != wrapped("cupy._core.raw", code="b")
    assert wrapped("triton.jit", fn=lambda: 1) != wrapped("triton.jit", fn=lambda: 2)
    assert wrapped("triton.jit", fn=abs, cache=1) == wrapped("triton.jit", fn=abs, cache=2)


@pytest.mark.real
def test_a_cupy_kernel(double):
    kernel = cupy.ElementwiseKernel("T x", "T y", "y = x + x")
    double.kernel(lambda x, out: kernel(x, out), name="elementwise", device="cuda")
    assert_same(to_host(double(to_gpu(X))), 2 * X)


@pytest.mark.real
def test_a_triton_kernel(double):
    triton = pytest.importorskip("triton")
    global tl
    import triton.language as tl

    @triton.jit
    def kernel(source, target, size, block: tl.constexpr):
        places = tl.program_id(0) * block + tl.arange(0, block)
        tl.store(target + places, 2 * tl.load(source + places, places < size), places < size)

    @double.kernel(device="cuda", params={"block": [256, 1024]})
    def tiled(x, out, *, block):
        kernel[(triton.cdiv(x.numel(), block),)](x, out, x.numel(), block)

    assert_same(to_host(double(to_torch(X))), 2 * X)


def test_offload_uploads_computes_and_downloads():
    a, b, out = ordinary((30, 40))[::-1], ordinary((40, 20), seed=1), np.zeros((30, 40), "f4")
    assert reason("cuda_offload", kw.matmul, a, b) == "the offload option is off"
    with kw.config(offload=True, kernel="cuda_offload"):
        product = kw.matmul(a, b, out=out[:, ::2])
        assert_same(kw.add(a, 0.1), a + 0.1)
        assert type(kw.max(a)) is np.float32 and kw.max(a) == a.max()
        reversed_out = np.zeros(1200, "f4")[::-1]
        assert_same(kw.negative(a.ravel(), out=reversed_out), -a.ravel())
        weight = ordinary((4, 30, 3))
        result = kw.jit(lambda x: kw.relu(kw.conv(x[None], weight)))(a)
    np.testing.assert_allclose(product, a @ b, atol=1e-4)
    assert not out[:, 1::2].any()
    np.testing.assert_allclose(result, kw.relu(kw.conv(a[None], weight)), atol=1e-4)


@pytest.fixture
def slow_host(registry, monkeypatch):  # noqa: F811
    """The host takes 50 ms over any negation, though the model expects less."""
    for kernel in registry.filter(lambda kernel: kernel.key.variant.startswith("simd")):
        registry.unregister(kernel.key)
    monkeypatch.setattr(kw.negative.op, "reference", lambda _, x: time.sleep(0.05) or -x[0])


def test_offload_serves_only_where_it_measured_faster(slow_host):
    x = ordinary(40_000)
    with kw.config(offload=True):
        assert step(kw.negative, x).kernel.variant == "reference"
        assert kw.tune(kw.negative, x).steps[0].kernel.variant == "cuda_offload"
        kw.reset_stats()
        assert_same(kw.negative(x), -x)
        assert list(kw.stats().kernels) == ["negative/cuda_offload@cpu"]
        assert step(kw.negative, np.tile(x, 2)).kernel.variant == "reference"
    assert step(kw.negative, x).kernel.variant == "reference"


def test_offload_is_raced_but_not_trusted_where_the_model_favours_it(slow_host, monkeypatch):
    monkeypatch.setattr("kernelwise.backends.cuda.offload.seconds", lambda *_: 1e-9)
    with kw.config(offload=True):
        with kw.config(strategy="throughput"):
            kw.negative(ordinary(40_000))
        assert all(c.measured for c in step(kw.negative, ordinary(40_000)).candidates)
        assert step(kw.negative, ordinary(80_000)).kernel.variant == "reference"


def test_the_default_strategy_finds_offload_in_time(slow_host):
    x, deadline = ordinary(40_000), time.monotonic() + 30
    with kw.config(offload=True, budget=0.2):
        while "negative/cuda_offload@cpu" not in kw.stats().kernels and time.monotonic() < deadline:
            assert_same(kw.negative(x), -x)
    assert kw.stats().kernels["negative/cuda_offload@cpu"].calls


@pytest.mark.emulated
def test_offload_loses_when_the_transfers_are_slow(slow_host, monkeypatch):
    copy = cupy.runtime.memcpyAsync
    monkeypatch.setattr(cupy.runtime, "memcpyAsync", lambda *a: time.sleep(0.06) or copy(*a))
    with kw.config(offload=True):
        first, second, *_ = kw.tune(kw.negative, ordinary(40_000)).steps[0].candidates
    assert (first.kernel.variant, second.kernel.variant) == ("reference", "cuda_offload")
    assert second.measured and second.seconds > 0.12
