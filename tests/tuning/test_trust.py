"""Each process finds out for itself whether a user's kernel is right."""

import json
import warnings
from itertools import count, islice
from unittest.mock import Mock

import numpy as np
import pytest
from tuning.kit import compiled, expects_a_failure, forget, served

import kernelwise as kw
from kernelwise.core.arrays.devices import DeviceArray
from kernelwise.testing import check_kernel
from kernelwise.tuning.measure import spot_checks, tuning_arrays
from kernelwise.tuning.measure.call_inputs import CallInputs
from kernelwise.tuning.select import kernel_status
from kernelwise.tuning.store import record_files

from support import assert_same, ordinary, run_python

FREE = {"cost": lambda problem: 0}
KNOBS = """
import numpy as np
FACTOR = {0}
TABLE = np.array([{0}.0])
class Scaler:
    def scale(self, x): return x * {0}
scaler = Scaler()
"""
READERS = """
    import knobs

    def imports(x):
        from knobs import FACTOR
        return x * FACTOR

    kernels = {
        "number": lambda x: x * knobs.FACTOR,
        "array": lambda x: x * knobs.TABLE[0],
        "method": lambda x: knobs.scaler.scale(x),
        "imports": imports,
    }
    for name, kernel in kernels.items():
        triple = kw.op(lambda x: x + x + x, name=name)
        triple.kernel(kernel, name="scaled", cost=lambda problem: 0)
        for size in (100_000, 3):
            print(*triple(np.arange(1.0, size + 1))[:3], end=" ")
        print(kw.stats().kernels[f"{name}/scaled@cpu"].calls)
"""


def test_an_edit_in_another_module_is_noticed_by_the_next_process(tmp_path):
    for factor, calls in [(3, 2), (30, 0), (3, 2)]:
        (tmp_path / "knobs.py").write_text(KNOBS.format(factor))
        printed = run_python(READERS, PYTHONPATH=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")
        assert printed.splitlines() == [f"3.0 6.0 9.0 3.0 6.0 9.0 {calls}"] * 4


@expects_a_failure
@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"strategy": "throughput"}])
@pytest.mark.parametrize("size", [3, 100_000])
def test_an_imported_pass_lets_no_wrong_kernel_serve(tmp_path, monkeypatch, options, size):
    triple, x = kw.op(lambda x: x + x + x, name="triple"), np.arange(1.0, size + 1)
    triple.kernel(lambda x: x * 30, name="wrong", **FREE)
    with monkeypatch.context() as patch:
        patch.setattr("kernelwise.tuning.measure.validation.check_result", lambda *_: None)
        with kw.config(budget=0.1):
            kw.tune(triple, x)
    kw.export_tuning(tmp_path / "false.json")
    (record,) = json.loads((tmp_path / "false.json").read_text())["records"]
    assert [verdict["fault"] for verdict in record["verdicts"]] == [None]
    monkeypatch.setenv("KERNELWISE_CACHE_DIR", str(tmp_path / "elsewhere"))
    forget()
    kw.import_tuning(tmp_path / "false.json")
    with kw.config(**options):
        assert_same(triple(x), x * 3)


def test_a_later_process_checks_only_the_winner_and_only_on_small_inputs():
    sizes, x = {"reference": [], "quick": [], "idle": []}, ordinary((300, 400))
    globals()["_sizes"] = sizes  # reached by a string, which keeps it out of the digests

    def noting(name):
        return lambda x: globals()["_sizes"][name].append(x.size) or x * 2

    double = kw.op(noting("reference"), name="double")
    double.kernel(noting("quick"), name="quick", **FREE)
    double.kernel(noting("idle"), name="idle", cost=lambda problem: 1)
    double(x)
    forget()
    for each in sizes.values():
        each.clear()
    double(x)
    checked = len(sizes["reference"])
    double(x)
    assert len(sizes["reference"]) == checked and not sizes["idle"]
    assert 0 < max(sizes["reference"]) <= 1500 and all(n % 2 for n in sizes["reference"])
    assert [n for n in sizes["quick"] if n > 1500] == [x.size] * 2


@pytest.mark.parametrize("builtin", [False, True])
def test_spot_checks_of_a_step_generate_no_full_size_inputs(monkeypatch, builtin):
    op = kw.softmax if builtin else kw.op(softmax, name="mine")
    op.kernel(softmax, name="plain", **FREE)
    x, sizes, generate = ordinary((300, 400)), [], tuning_arrays.synthetic_array
    kw.jit(op)(x)
    record_files.forget()
    # The output's shape stays known, as tracing needs a full-size run to learn it.
    kernel_status.forget()
    monkeypatch.setattr(
        tuning_arrays, "synthetic_array", lambda *a: sizes.append(np.prod(a[1])) or generate(*a)
    )
    kw.jit(op)(x)
    assert served() == {"plain"} and 0 < max(sizes) <= 1500


def test_spot_checks_of_a_builtin_op_download_nothing():
    x, device = ordinary((300, 400)), Mock()
    task, small = (kw.negative._describe((each,), ()).task for each in (x, x[:3, :5].copy()))
    inputs = CallInputs(task, [DeviceArray(device, None, 0, (x.dtype, x.shape, x.strides))])
    assert inputs.sample(small)[0].shape == (3, 5) and not device.download.called
    assert inputs.full == inputs.full and device.download.call_count == 1


def test_a_kernel_that_ignores_nan_is_found_on_clean_data():
    lowest = kw.op(lambda x: x.min(0), name="lowest")
    lowest.kernel(lambda x: np.fmin.reduce(x, 0), name="ignores_nan", **FREE)
    with pytest.warns(RuntimeWarning, match=r"lowest/ignores_nan.*instead of nan.*with NaN"):
        lowest(np.array([[1.0, 2], [3, 4]]))
    assert_same(lowest(np.array([[1, 2], [np.nan, 4]])), np.array([np.nan, 2]))


def by_eights(x):
    return np.where(np.arange(len(x)) < len(x) // 8 * 8, x * 2, 0)


def clean_in_the_tail(x):
    return np.append(x[:-1], np.nan_to_num(x[-1:], posinf=np.inf, neginf=-np.inf)) * 2


@pytest.mark.parametrize(
    ("body", "kernel", "reason"),
    [
        (lambda x: x * 2, lambda x: np.minimum(x, 1e30) * 2, "with infinity"),
        (lambda x: x * 2, lambda x: np.maximum(x, -1e30) * 2, "with -infinity"),
        (lambda x: x * 2, clean_in_the_tail, "with NaN at the end"),
        (lambda x: x * 2, by_eights, r"float32\[3\]"),
        (lambda x: 1 / x, lambda x: 1 / (x + 0), "with signed zeros"),
        (kw.negative, lambda x: 0 - x, "0.0 instead of -0.0.*with signed zeros"),
        (kw.sum, lambda x: np.nansum(x), "with NaN"),
    ],
)
@pytest.mark.parametrize("in_jit", [False, True])
def test_what_the_first_call_would_not_show(body, kernel, reason, in_jit):
    op, x = body if hasattr(body, "kernel") else kw.op(body, name="mine"), ordinary(4096)
    op.kernel(kernel, name="bad", **FREE)
    in_jit &= op is not kw.negative  # which is fused there
    with pytest.warns(RuntimeWarning, match=reason):
        (kw.jit(op) if in_jit else op)(x)
    assert "bad" not in served()


def test_a_fault_on_a_long_row_withdraws_the_kernel_from_short_ones():
    double, short = kw.op(lambda x: x * 2, name="double"), np.array([1.0, 2])
    double.kernel(lambda x: (np.nan_to_num(x) if len(x) > 16 else x) * 2, name="bad", **FREE)
    double(short)
    assert served() == {"bad"}
    with pytest.warns(RuntimeWarning):
        double(np.arange(100.0))
    kw.reset_stats()
    double(short)
    assert served() == {"reference"}


def finite_ones_agree(result, x):
    return np.allclose(result[np.isfinite(x)], x[np.isfinite(x)] * 2)


@pytest.mark.parametrize(
    "traits",
    [
        {"check": finite_ones_agree},
        {"check": lambda result, x: np.allclose(result, x * 2) and np.isfinite(x).all()},
        {"supports": lambda problem: problem.data_hints.get("finite")},
        {"supports": lambda problem: problem.data_hints.get("finite", True)},
    ],
)
def test_a_kernel_can_say_that_it_takes_only_finite_values(traits):
    double = kw.op(lambda x: x * 2, name="double")
    double.kernel(lambda x: np.nan_to_num(x) * 2, name="finite", **traits)
    with kw.config(data_hints={"finite": True}):
        double(ordinary(100))
    assert served() == {"finite"}


@pytest.mark.parametrize(
    "supports", [lambda p: p.inputs[0].size % 8 == 0, lambda p: p.inputs[0].size == 4096]
)
def test_a_kernel_that_takes_few_lengths_still_meets_nan(supports):
    double, x = kw.op(lambda x: x * 2, name="double"), ordinary(4096)
    double.kernel(lambda x: np.nan_to_num(by_eights(x)), name="bad", supports=supports, **FREE)
    double.kernel(by_eights, supports=supports)
    with pytest.warns(RuntimeWarning, match="double/bad.*with NaN"):
        double(x)
    assert served() == {"by_eights"}


def softmax(x):
    shifted = np.exp(x - x.max(-1, keepdims=True))
    return shifted / shifted.sum(-1, keepdims=True)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + np.float32(1e-5))


def conv(x, weight):
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[2:], (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, weight)


@pytest.mark.parametrize(
    ("op", "kernel", "shapes"),
    [
        (kw.softmax, softmax, [(40, 300)]),
        (kw.layer_norm, layer_norm, [(40, 300)]),
        (kw.matmul, lambda a, b: np.einsum("ij,jk", a, b), [(40, 300), (300, 50)]),
        (kw.conv, conv, [(2, 16, 20, 24), (12, 16, 3, 3)]),
        (kw.mean, lambda x: x.mean(), [(40, 300)]),
        (kw.relu, lambda x: np.maximum(0, x), [(40, 300)]),
        (kw.maximum, lambda a, b: np.maximum(b, a), [(40, 300), (300,)]),
        (kw.gelu, lambda x: x * (1 + kw.erf(x.astype("f8") / 2**0.5)).astype("f4") / 2, [(99,)]),
    ],
)
@pytest.mark.parametrize("view", [lambda x: x, np.asfortranarray, lambda x: x.repeat(2, 0)[::-2]])
def test_right_kernels_pass_and_are_given_the_calls_pattern_of_strides(op, kernel, shapes, view):
    x, *others = (ordinary(shape, seed=seed) for seed, shape in enumerate(shapes))
    x, patterns = view(x), set()

    def noting(problem):
        strides = np.array(problem.inputs[0].strides)
        patterns.add((problem.inputs[0].contiguous, *np.argsort(abs(strides)), *np.sign(strides)))
        return True

    op.kernel(kernel, name="mine", supports=noting)
    with kw.config(kernel="mine"):
        op(x, *others)
    assert len(patterns) == 1


def test_ops_that_expect_something_of_their_data_keep_their_kernels():
    square = ordinary((40, 40), "f8")
    starts, table = np.arange(0, 4001, 40), ordinary(4000, "f8")
    cases = [
        (np.linalg.cholesky, [square @ square.T + np.eye(40)]),
        (lambda x, starts: np.add.reduceat(x, starts[:-1]), [table, starts]),
        (lambda x: x * table, [table]),
        (lambda x, n: x.reshape(n, -1).sum(1), [table, 40]),
    ]
    for number, (function, arguments) in enumerate(cases):
        body = function if number else lambda x, f=function: f(x)
        op = kw.op(body, name=f"op{number}")
        op.kernel(body, name="same")
        op(*arguments)
    assert served() == {"same"}


def moving_sum(x, n):
    return np.lib.stride_tricks.sliding_window_view(x, n).sum(-1)


@pytest.mark.parametrize(
    ("body", "kernel", "arguments"),
    [
        (lambda x, n: np.convolve(x, np.ones(n), "valid"), moving_sum, [1000, 20]),
        *(
            (
                lambda x, w: np.convolve(x, w, "valid"),
                lambda x, w: np.lib.stride_tricks.sliding_window_view(x, len(w)) @ w[::-1],
                [1000, (taps,)],
            )
            for taps in (8, 50)
        ),
        (lambda x, b, v: (x @ b) @ v, lambda x, b, v: x @ (b @ v), [(20, 20), (20, 20), (20,)]),
        (lambda x: np.nanmean(x, 0), lambda x: np.nanmean(x.T, 1), [(1, 30)]),
    ],
)
def test_right_kernels_of_users_ops_pass_without_a_warning(body, kernel, arguments):
    x, *others = arguments
    others = [ordinary(each, "f8", seed=1) if type(each) is tuple else each for each in others]
    op = kw.op(body, name="mine")
    op.kernel(kernel, name="right")
    op(ordinary(x, "f8"), *others)
    assert served() == {"right"}


def newton(x, most=None):
    root = np.abs(x) + 1
    for _ in islice(count(), most):
        root -= (step := (root * root - np.abs(x) - 1) / (2 * root))
        if np.abs(step).max() < 1e-12:
            break
    return root


def test_a_loop_that_never_ends_on_nan_is_given_up(monkeypatch):
    monkeypatch.setattr(spot_checks, "_MIN_TIMEOUT_SECONDS", 0.3)
    x = ordinary(100, "f8")
    endless = kw.op(lambda x: newton(x), name="endless")
    endless.kernel(lambda x: newton(x, 50), name="bounded")
    np.testing.assert_allclose(endless(x), np.sqrt(abs(x) + 1))
    assert served() == {"bounded"}
    bounded = kw.op(lambda x: newton(x, 50), name="bounded")
    bounded.kernel(lambda x: newton(x), name="endless")
    with pytest.warns(RuntimeWarning, match="did not return.*with NaN; `supports` or `check`"):
        bounded(x)


def test_nothing_is_run_on_values_that_supports_declines():
    def strict(x):
        if not np.isfinite(x).all():
            pytest.fail("it was given a special value")
        return x * 2

    double = kw.op(strict, name="double")
    double.kernel(strict, supports=lambda problem: problem.data_hints.get("finite", True))
    double(ordinary(100))
    assert served() == {"strict"}


@expects_a_failure
def test_a_later_process_samples_all_of_a_large_call():
    factor, x = globals().setdefault("_unseen", [0]), np.linspace(-1, 1, 20_001)
    for factor[0] in (3, 30):
        forget()
        triple = kw.op(lambda x: np.maximum(x, 0) * 3, name="triple")
        triple.kernel(lambda x: np.maximum(x, 0) * globals()["_unseen"][0], name="scaled", **FREE)
        assert triple(x)[-1] == 3


def test_native_code_that_takes_the_calls_size_as_given_does_no_harm(tmp_path):
    source = """void fixed(void **arrays, const int64_t *geometry, int64_t begin, int64_t end) {
        for (int i = 0; i < 1 << 22; i++) ((float *)arrays[1])[i] = 2 * ((float *)arrays[0])[i];
    }"""
    double, x = kw.op(lambda x: x * 2, name="double"), ordinary(1 << 22)
    double.kernel(compiled(tmp_path, source).fixed, dtypes=["float32"])
    assert_same(double(x), x * 2)
    assert served() == {"fixed"}


def test_without_a_reference_the_first_kernel_is_the_baseline_for_special_values():
    @kw.op(name="lowest")
    def lowest(x):
        raise NotImplementedError

    lowest.kernel(lambda x: x.min(0), name="first")
    lowest.kernel(lambda x: np.fmin.reduce(x, 0), name="ignores_nan", **FREE)
    with pytest.warns(RuntimeWarning, match="ignores_nan"):
        lowest(ordinary((20, 30)))
    assert served() == {"first"}


def test_there_is_one_warning_for_a_definition_and_it_points_at_the_caller():
    double = kw.op(lambda x: x * 2, name="double")
    double.kernel(lambda x, by: x * by, name="scaled", params={"by": [3, 4]})
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in (5, 100, 1000):
            double(ordinary(size))
            double(ordinary(size, "f8"))
        kw.tune(double, ordinary(5))
    (warning,) = caught
    assert warning.filename == __file__
    assert "double/scaled@cpu(by=3) failed validation" in str(warning.message)
    assert "5 of 5 elements are wrong" in str(warning.message)


def test_a_stored_failure_is_warned_of_in_each_process():
    double, x = kw.op(lambda x: x * 2, name="double"), np.arange(5000.0)
    double.kernel(lambda x: np.where(x == 4000, 0, x * 2), name="bad")
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=r"the first at \[4000\]"):
            double(x)
        forget()


def test_a_kernel_that_check_kernel_fails_is_withdrawn():
    double, x = kw.op(lambda x: x * 2, name="double"), ordinary(100)
    doubled = kw.jit(double)

    @double.kernel(params={"wrong_at": [16, 32, 99_999]}, cost=lambda problem: 0)
    def fragile(x, wrong_at):
        return x * (2 + (len(x) == wrong_at))

    def serving():
        kw.reset_stats()
        double(x), doubled(x)
        return {kw.KernelKey.parse(name).label for name in kw.stats().kernels}

    assert serving() == {"fragile(wrong_at=16)"}
    with pytest.raises(kw.KernelError, match="wrong_at=16"):
        check_kernel(fragile, x)
    assert serving() == {"fragile(wrong_at=99999)"}
    with kw.config(budget=0.1):
        rejected = [c.rejected for c in kw.tune(double, x).steps[0].candidates if c.rejected]
    assert len(rejected) == 2 and all("failed check_kernel" in reason for reason in rejected)
