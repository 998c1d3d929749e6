"""No user's kernel serves before it has matched the reference."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from tuning.kit import candidate, chosen, expects_a_failure, forget, served, timed_op

import kernelwise as kw
from kernelwise.ops.custom import CustomOp

STRATEGIES = ["adaptive", "throughput", "latency", "energy", "balanced"]
FREE = {"cost": lambda problem: 0}
X = np.arange(1, 101, dtype="f4")


@pytest.fixture
def double():
    return kw.op(lambda x: x * 2, name="double")


def wrong_tail(x):
    result = x * 2
    result[len(x) // 8 * 8 :] = 0
    return result


def leaves_a_part(x, out):
    out[1:] = x[1:] * 2


def changes_input(x):
    x *= 2
    return x.copy()


def overruns(x, out):
    np.lib.stride_tricks.as_strided(out, (len(out) + 1,))[...] = np.append(x * 2, 0)


def raises(x):
    raise ZeroDivisionError("oops")


KEPT = np.empty(100, "f4")
FAULTS = [
    (wrong_tail, "4 of 100 elements are wrong, the first at [96]: 0.0 instead of 194.0"),
    (leaves_a_part, "left 1 of 100 output elements unwritten, the first at [0]"),
    (changes_input, "changed its input `x`"),
    (overruns, "wrote outside its arrays"),
    (raises, "raised ZeroDivisionError('oops')"),
    (lambda x: x.astype("f8") * 2, "returned float64[100], not float32[100]"),
    (lambda x: x[1:] * 2, "returned float32[99], not float32[100]"),
    (lambda x: None, "returned NoneType"),
    (lambda x: x * 2.001, "elements are wrong"),
    (lambda x: np.multiply(x, 2, out=KEPT), "the same memory from every call"),
]


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"strategy": "throughput"}])
@pytest.mark.parametrize(("kernel", "reason"), FAULTS)
@expects_a_failure
def test_a_wrong_kernel_never_serves(double, kernel, reason, options):
    double.kernel(kernel, name="bad")
    x = X.copy()
    with kw.config(**options):
        np.testing.assert_array_equal(double(x), X * 2)
        assert reason in candidate("bad", double, x).rejected
    np.testing.assert_array_equal(x, X)
    assert served() == {"reference"}


@expects_a_failure
def test_a_check_at_a_multiple_of_the_tile_does_not_vouch_for_a_tail(double):
    @double.kernel
    def wrong_in_a_last_tile_of_4(x):
        return wrong_tail(x) if len(x) % 8 == 4 else x * 2

    for size in (96, 100, 128, 127):
        x = np.arange(size, dtype="f4")
        np.testing.assert_array_equal(double(x), x * 2)
    assert chosen(double, X[:96].copy()) == "wrong_in_a_last_tile_of_4"


@pytest.mark.parametrize("fill", [0, 2])
@expects_a_failure
def test_uniform_data_does_not_let_a_wrong_kernel_pass(double, fill):
    double.kernel(lambda x: x * x, name="square")
    double(np.full(100, fill, "f4"))
    np.testing.assert_array_equal(double(X), X * 2)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_check_of_a_large_call_is_stored(clock, frozen):
    (double, add), x = timed_op(clock), np.arange(30_000.0)
    add("only", 0.1)
    with kw.config(frozen=frozen):
        double(x)
        assert clock.runs("reference") == 1
        forget()
        clock.log.clear()
        double(x)
    assert [name for name, _ in clock.log] == ["only"]


def test_tuning_runs_never_see_the_callers_arrays():
    x, out, seen = X.copy(), np.zeros_like(X), []

    @kw.negative.kernel(**FREE)
    def spy(x, out):
        seen.append((x, out))
        np.negative(x, out=out)

    kw.tune(kw.negative, x, out=out)
    assert seen
    assert not any(np.shares_memory(a, b) for pair in seen for a in pair for b in (x, out))
    assert not out.any()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_untuned_call_in_place_happens_once(strategy):
    kw.add.kernel(lambda a, b, out: np.add(a, b, out=out), name="mine")
    x = np.ones(3)
    with kw.config(strategy=strategy, budget=0.3):
        kw.add(x, 1, out=x)
    assert x.tolist() == [2, 2, 2]


@expects_a_failure
def test_a_kernel_that_is_wrong_only_in_place_serves_the_other_calls():
    @kw.add.kernel(**FREE)
    def in_two_steps(a, b, out):
        out[...] = b
        out += a

    x = X.copy()
    kw.add(x, X, out=x)
    np.testing.assert_array_equal(x, X * 2)
    assert "in_two_steps" not in served()
    np.testing.assert_array_equal(kw.add(X, X), X * 2)
    assert "in_two_steps" in served()


def test_inputs_that_share_memory_do_not_fail_a_right_kernel():
    kw.add.kernel(lambda a, b, out: np.add(a, b, out=out), name="mine", **FREE)
    windows, x = sliding_window_view(X, 5), X.copy()
    np.testing.assert_array_equal(kw.add(windows, windows), windows * 2)
    np.testing.assert_array_equal(kw.add(x, x, out=x), X * 2)
    assert served() == {"mine"}


def test_a_step_of_a_graph_is_checked_with_its_own_strides():
    kw.linear.kernel(lambda x, weight, bias: x @ weight.T + bias, name="mine", **FREE)
    x = X.reshape(10, 10)
    layer = kw.jit(lambda x, bias: kw.linear(x, x, bias[::2]))
    np.testing.assert_array_equal(layer(x, X[:20]), x @ x.T + X[:20:2])
    assert served() == {"mine"}


def test_the_padding_of_a_record_may_hold_anything():
    padded = np.dtype([("tag", "u1"), ("value", "f4")], align=True)
    flip = kw.op(lambda x: x[::-1].copy(), name="flip")

    @flip.kernel
    def by_field(x, out):
        for name in padded.names:
            out[name] = x[name][::-1]

    x = np.arange(80, dtype="u1").view(padded)
    assert flip(x).tolist() == x[::-1].tolist()
    assert served() == {"by_field"}


def test_another_order_of_summing_passes_and_nan_matches_nan():
    total = kw.op(lambda x: x.sum(-1), name="total")
    total.kernel(lambda x: x[:, ::-1].cumsum(-1)[:, -1], name="backwards")
    x = np.random.default_rng(0).standard_normal((50, 1000), "f4")
    x[3, 3] = np.nan
    total(x)
    assert served() == {"backwards"}


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
@pytest.mark.parametrize("at", [(0, 0), (41, 7), (149, 199)])
@expects_a_failure
def test_one_wrong_element_is_found_among_many_that_only_round_apart(double, dtype, at):
    @double.kernel(**FREE)
    def nearly(x):
        result = np.asfortranarray(x * 2 * (1 + np.finfo(dtype).eps))
        result[at] *= 2
        return result

    x = np.random.default_rng(0).uniform(1, 2, (150, 200)).astype(dtype)
    assert np.array_equal(double(x), x * 2)
    reason = candidate("nearly", double, x).rejected
    assert f"1 of 30000 elements are wrong, the first at {list(at)}" in reason


def test_kernels_share_the_work_of_finding_the_error_bound(double, monkeypatch):
    bounds, find = [], CustomOp.allowed_error
    monkeypatch.setattr(CustomOp, "allowed_error", lambda *a: bounds.append(a) or find(*a))
    for name in "abc":
        double.kernel(lambda x: x * 2 * (1 + np.finfo("f4").eps), name=name)
    with kw.config(budget=60):
        report = kw.tune(double, X)
    assert all(c.measured for c in report.steps[0].candidates)
    assert sum(expected.shape == X.shape for *_, expected in bounds) == 1


@pytest.mark.parametrize(("rtol", "server"), [(0.1, "rough"), (1e-4, "reference")])
@expects_a_failure
def test_a_kernels_own_check_replaces_the_comparison(double, rtol, server):
    close = lambda result, x: np.allclose(result, x * 2, rtol)  # noqa: E731
    double.kernel(lambda x: x * 2.01, name="rough", check=close)
    double(X)
    assert served() == {server}


@expects_a_failure
def test_tune_gives_a_failed_kernel_another_check(double):
    @double.kernel
    def dislikes_1000(x):
        return np.where(x == 1000, 0, x * 2)

    double(np.where(X == 100, 1000, X))
    assert "failed validation" in candidate("dislikes_1000", double, X).rejected
    kw.tune(double, X)
    assert candidate("dislikes_1000", double, X).measured


def test_an_error_of_the_reference_is_the_callers_and_blames_no_kernel():
    root = kw.op(lambda x: np.linalg.cholesky(x), name="root")
    root.kernel(lambda x: np.linalg.cholesky(x), name="same")
    with pytest.raises(np.linalg.LinAlgError):
        root(-np.eye(3))
    root(np.eye(3))
    assert served() == {"same"}


def test_values_that_the_op_refuses_do_not_ban_its_kernels():
    base, exponent = np.full(100, 2), np.full(100, -1)
    kw.tune(kw.power, base, exponent)
    assert chosen(kw.power, base, exponent).startswith("simd")


def test_the_validate_option_checks_every_call(double):
    double.kernel(lambda x: np.where(np.isinf(x) | (x == 0), x, np.abs(x)) * 2, name="positive")
    with kw.config(validate=True):
        double(X)
        with pytest.raises(kw.KernelError, match=r"double/positive.*100 of 100 elements"):
            double(-X)
        np.testing.assert_array_equal(double(-X), X * -2)
        np.testing.assert_array_equal(kw.jit(lambda x: x * 0.5 + 1)(X), X * 0.5 + 1)


def test_a_chosen_kernel_that_raises_is_reported_counted_and_dropped(double):
    @double.kernel
    def fragile(x):
        if x[0] == -1:
            raise OSError("negative")
        return x * 2

    double(X)
    with pytest.raises(kw.KernelError, match=r"double/fragile@cpu.*OSError") as caught:
        double(-X)
    assert isinstance(caught.value.__cause__, OSError)
    assert kw.stats().ops["double"].failures == 1
    assert kw.stats().kernels["double/fragile@cpu"].failures == 1
    np.testing.assert_array_equal(double(-X), X * -2)
    assert "in an earlier call" in candidate("fragile", double, X).rejected
