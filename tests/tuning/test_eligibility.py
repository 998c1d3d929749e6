import numpy as np
import pytest
from tuning.kit import candidate, chosen, served, timed_op

import kernelwise as kw
from kernelwise.core.kernels.problem import Operand
from kernelwise.tuning.measure import machine_limits
from kernelwise.tuning.select import candidates

X = np.arange(64, dtype="f4")


@pytest.fixture
def double():
    return kw.op(lambda x, layout=None: x * 2, name="double")


def twice(x, layout=None):
    return x + x


@pytest.mark.parametrize(
    ("traits", "reason"),
    [
        ({"dtypes": ["float64"]}, "it takes float64, not float32"),
        ({"device": "cuda"}, "it runs on cuda"),
        ({"layout": "NC"}, "it is for layout NC"),
        ({"requires": kw.Requires(cpu_features=["warp_drive"])}, "CPU feature warp_drive"),
        ({"requires": kw.Requires(l2_bytes=1 << 50)}, "l2_bytes"),
        ({"requires": kw.Requires(compute_capability=(8, 0))}, "compute_capability"),
        ({"supports": lambda problem: False}, "`supports` declined"),
        ({"supports": lambda problem: 1 / 0}, "`supports` raised ZeroDivisionError"),
        ({"cost": lambda problem: float("nan")}, "`cost` raised"),
    ],
)
def test_each_rejection_keeps_its_reason(double, traits, reason):
    double.kernel(twice, **traits)
    np.testing.assert_array_equal(double(X), X * 2)
    assert served() == {"reference"}
    assert reason in candidate("twice", double, X).rejected
    with kw.config(kernel="twice"), pytest.raises(kw.NoKernelError) as caught:
        double(X)
    assert reason in str(caught.value)
    assert "double/reference@cpu: the kernel option asks for twice" in str(caught.value)


def test_memory_bandwidth_is_measured_once_and_kept(double, monkeypatch):
    monkeypatch.setattr(machine_limits, "_BUSY_BELOW", 0)
    measured = machine_limits.memory_bandwidth()
    assert 1e7 < measured < 1e13
    machine_limits.forget()
    double.kernel(twice, name="greedy", requires=kw.Requires(memory_bandwidth=measured * 1.001))
    double.kernel(twice, name="modest", requires=kw.Requires(memory_bandwidth=measured))
    assert "memory_bandwidth" in candidate("greedy", double, X).rejected
    assert chosen(double, X) == "modest"


def test_a_kernel_for_a_layout_serves_calls_that_state_it(double):
    double.kernel(twice, layout="NC")
    assert chosen(double, X.reshape(8, 8), layout="NC") == "twice"
    assert chosen(double, X.reshape(8, 8), layout="CN") == "reference"


@pytest.mark.parametrize("strategy", ["adaptive", "throughput"])
def test_supports_is_asked_for_the_exact_problem_within_a_tuned_bucket(clock, strategy):
    double, add = timed_op(clock, reference=0.01)
    add("even", 0.001, supports=lambda problem: problem.inputs[0].size % 2 == 0)
    add("any", 0.002)
    kw.tune(double, np.ones(1000))
    with kw.config(strategy=strategy):
        for size, server in [(1000, "even"), (1001, "any"), (1002, "even")]:
            double(np.ones(size))
            assert clock.log[-1][0] == server
        kw.tune(double, np.ones(1001))
        assert chosen(double, np.ones(1002)) == "even"


def test_alignment_is_asked_again_for_a_cached_call(double):
    memory = np.arange(200, dtype="f4")
    start = -memory.ctypes.data % 64 // 4
    addresses = []

    @double.kernel(supports=lambda problem: problem.inputs[0].alignment >= 64)
    def aligned(x):
        addresses.append(x.ctypes.data)
        return x * 2

    for offset in (0, 1, 0, 4):
        double(memory[start + offset :][:64])
    assert kw.stats().kernels["double/aligned@cpu"].calls == 2
    assert all(address % 64 == 0 for address in addresses)


def test_supports_sees_the_access_pattern():
    seen = []
    kw.add.kernel(lambda a, b: a + b, supports=lambda problem: seen.append(problem.access))
    for a, b, access in [
        (X, X, "contiguous"),
        (X[::2], X[::2], "strided"),
        (X, X[:1], "broadcast"),
    ]:
        kw.add(a, b)
        assert seen[-1] == access


def test_hints_reach_supports_and_are_tuned_apart(double):
    double.kernel(twice, supports=lambda problem: problem.data_hints.get("sparsity", 0) > 0.9)
    assert chosen(double, X) == "reference"
    with kw.config(data_hints={"sparsity": 0.95}):
        kw.tune(double, X)
        assert candidate("twice", double, X).measured
    with kw.config(data_hints={"sparsity": 0.99}):
        assert not candidate("twice", double, X).measured


def test_a_kernel_that_leaves_out_an_option_serves_only_its_default():
    scale = kw.op(lambda x, by=2: x * by, name="scale")
    scale.kernel(lambda x: x + x, name="doubling")
    assert chosen(scale, X) == "doubling"
    assert "does not take `by`" in candidate("doubling", scale, X, 3).rejected


def test_ops_run_with_an_empty_registry():
    with kw.config(registry=kw.Registry()):
        np.testing.assert_array_equal(kw.add(X, X), X * 2)
    assert served() == {"reference"}


def test_a_kernel_for_one_layout_need_not_take_the_argument(double):
    double.kernel(lambda x: x + x, name="stated", layout="NC")
    double.kernel(lambda x: x + x, name="any")
    assert chosen(double, X.reshape(8, 8), layout="NC") == "stated"
    assert "does not take `layout`" in candidate("any", double, X, layout="NC").rejected


def test_a_users_kernel_is_not_given_the_planners_own_options():
    def mine(x, weight, **options): ...

    x, weight = (Operand(np.dtype("f4"), shape) for shape in [(1, 8, 4, 4), (8, 8, 1, 1)])
    options = {"layout": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    problem = kw.conv.op.problem(("x", "weight"), (x, weight), options | {"result_block": 8}, None)
    kernel = kw.Kernel(kw.KernelKey("conv", "mine"), mine)
    assert "`result_block`" in candidates.rejection(kw.conv.op, kernel, problem)
