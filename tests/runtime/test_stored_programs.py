"""A stored program is loaded for the calls that it is right for, and for no others."""

import shutil
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
from program_stores import cache, counts, restart, stored_files  # noqa: F401
from quantised_graphs import Qdq, vision_network

import kernelwise as kw
from kernelwise.core.arrays import dtypes
from kernelwise.core.system import hardware
from kernelwise.dispatch.calls import stored_calls
from kernelwise.functions import quantised
from kernelwise.runtime import environment
from kernelwise.tuning.store import record_files

from support import assert_same, bfloat16, ordinary

X = ordinary((6, 6))
SCALE = 2
LOADED, CHOSEN = (1, 0), (0, 1)


def in_a_new_process(function, *args, **kwargs):
    restart()
    return function(*args, **kwargs), counts()


def negate():
    """Whether the program was loaded or chosen."""
    result, how = in_a_new_process(kw.negative, X)
    assert_same(result, -X)
    return how


def test_a_loaded_op_gives_the_same_bits_and_is_counted_alike():
    first = kw.matmul(X, X)
    kernels = kw.stats().kernels
    second, how = in_a_new_process(kw.matmul, X, X)
    assert_same(second, first)
    assert how == LOADED and kw.stats().kernels == kernels


def _unaligned(x):
    copy = np.zeros(x.nbytes + 1, "u1")[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def _shifted(library):
    x = X.flatten()
    return library.add(x[:-1], x[:-1], out=x[1:])


def _into_itself(library, view):
    x = X.copy()
    return library.subtract(view(x), X, out=x)


SIMILAR_CALLS = [
    lambda m: m.subtract(X, X.T),
    lambda m: m.subtract(X.T, X),
    lambda m: m.subtract(X[::-1], X),
    lambda m: m.subtract(_unaligned(X), X.T),
    lambda m: m.subtract(X.astype(">f4"), X.T),
    lambda m: m.subtract(X.view("i4"), X.view("i4").T),
    lambda m: m.subtract(X.astype(bfloat16), X.astype(bfloat16).T),
    lambda m: m.subtract(X.astype("f2"), X.astype("f2").T),
    lambda m: m.subtract(X, X.T, out=np.empty((6, 6), "f4")),
    lambda m: m.subtract(X, X.T, out=np.empty((6, 6), "f8")),
    lambda m: _into_itself(m, lambda x: x),
    lambda m: _into_itself(m, lambda x: x.T),
    _shifted,
    lambda m: m.subtract(X, 0.1),
    lambda m: m.subtract(X, np.float64(0.1)),
    lambda m: m.subtract(X, np.float32(0.1)),
    lambda m: m.subtract(X, 3),
    lambda m: m.subtract(X, True),
    lambda m: m.max(X, 0),
    lambda m: m.max(X, 1),
    lambda m: m.max(X, axis=np.int8(0)),
    lambda m: m.max(X, axis=(0, 1)),
    lambda m: m.max(X, axis=0, keepdims=True),
    lambda m: m.max(X, keepdims=False, axis=1),
]


def test_similar_calls_of_an_op_do_not_take_each_others_programs():
    for _ in range(2):
        loaded = 0
        for call in SIMILAR_CALLS:
            result, how = in_a_new_process(call, kw)
            assert_same(result, call(np))
            loaded += how == LOADED
    assert loaded >= len(SIMILAR_CALLS) - 4  # the rest run some Python


def test_keywords_in_another_order_are_another_call():
    for _ in range(2):
        assert_same(in_a_new_process(kw.subtract, a=X, b=2 * X)[0], -X)
        assert_same(in_a_new_process(kw.subtract, b=X, a=2 * X)[0], X)
        function = kw.jit(lambda a, b: a - b)
        assert_same(in_a_new_process(function, a=X, b=2 * X)[0], -X)
        assert_same(in_a_new_process(function, b=X, a=2 * X)[0], X)


def test_a_call_that_is_refused_is_refused_after_a_similar_one_was_stored():
    out, small = np.empty_like(X), np.ones(5, "u1")
    kw.negative(X, out=out), kw.add(small, 255)
    restart()
    out.flags.writeable = False
    with pytest.raises(kw.Error, match=r"read-only|writ"):
        kw.negative(X, out=out)
    with pytest.raises(OverflowError):
        kw.add(small, 256)


def test_a_dtype_that_cannot_be_named_is_not_stored():
    x = X.astype(ml_dtypes.float8_e5m2)
    for _ in range(2):
        assert in_a_new_process(kw.copy, x.T)[0].tobytes() == x.T.tobytes()


def test_a_loaded_program_raises_and_counts_its_errors():
    base, exponent = np.arange(9), np.full(9, 2)
    kw.power(base, exponent)
    with pytest.raises(ValueError, match="negative") as first:
        kw.power(base, -exponent)
    restart()
    with pytest.raises(ValueError) as second:
        kw.power(base, -exponent)
    assert (second.type, str(second.value)) == (first.type, str(first.value))
    assert counts() == LOADED and kw.stats().ops["power"].failures == 1
    assert_same(kw.power(base, exponent), base**2)


Pair = namedtuple("Pair", "first second")
TABLE = np.arange(36, dtype="f4").reshape(6, 6)


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        (lambda x, c: x * c, [2, 3, 0.0, -0.0, np.float64(2)]),
        (lambda x, c: x + c, [TABLE, TABLE + 1, TABLE.T, TABLE.view("i4"), TABLE[0], TABLE[:, :1]]),
        (lambda x, c: c(x), [np.abs, np.negative, np.transpose, lambda x: x[::-1]]),
        (lambda x, c: np.concatenate([x, -x], c), [0, 1]),
        (lambda x, c: x[c : c + 2] + 1, [0, 1]),
    ],
)
def test_a_jit_function_whose_closure_has_changed(body, settings):
    def closing_over(c):
        return lambda x: body(x, c)

    for expected in (CHOSEN, LOADED):
        for setting in settings:
            result, how = in_a_new_process(kw.jit(closing_over(setting)), X)
            assert_same(result, body(X, setting))
            assert how == expected


def test_a_jit_function_whose_global_or_option_has_changed(monkeypatch):
    for scale, axis, how in [(2, 0, CHOSEN), (3, 0, CHOSEN), (2, 1, CHOSEN), (2, 0, LOADED)]:
        monkeypatch.setitem(globals(), "SCALE", scale)
        result = in_a_new_process(kw.jit(lambda x, axis=axis: kw.max(x * SCALE, axis)), X)
        assert_same(result[0], (X * scale).max(axis))
        assert result[1] == how


@pytest.mark.parametrize(
    "body",
    [lambda x, n: x * n, lambda x, n: x[:n] + 1, lambda x, n: x + [5, 6, 7, 8, 9][n] if n else -x],
)
def test_a_jit_function_whose_int_argument_has_changed(body):
    for n in [2, 3, 4, 0, 1, -2, True, 2, 3]:
        assert_same(in_a_new_process(kw.jit(body), X, n)[0], body(X, n))
    assert counts() == LOADED


def test_results_are_put_in_the_structure_of_the_function_at_hand():
    shapes = [
        lambda y: y,
        lambda y: (y,),
        lambda y: [y],
        lambda y: {"y": y, "n": 1},
        lambda y: {"n": 2, "z": y},
        lambda y: Pair(None, y),
    ]
    for shape in shapes:
        result, how = in_a_new_process(kw.jit(lambda x, shape=shape: shape(-x)), X)
        assert type(result) is type(shape(-X))
        np.testing.assert_equal(result, shape(-X))
    assert how == LOADED


def test_a_general_program_is_loaded_only_where_its_guards_hold():
    def body(x):
        return x[1:] * len(x) if len(x) > 8 else x[::-1] + 1, len(x) % 2

    for size in (5, 7, 6, 12, 9, 1, 8, 0, 13, 5):
        x = ordinary(size)
        np.testing.assert_equal(in_a_new_process(kw.jit(body), x)[0], body(x))
    assert counts() == LOADED


def test_a_script_that_sees_one_size_each_time_stops_planning():
    for size in (5, 7, 11):
        x = ordinary(size)
        result, how = in_a_new_process(kw.negative, x)
        assert_same(result, -x)
    assert how == LOADED


@pytest.mark.parametrize("dtype", ["f4", "g"])
def test_the_cache_adds_no_trace(dtype, traces):
    """A function that only NumPy can run is traced as far as that goes, and then run."""
    for runs in 1, 2:
        function = kw.jit(lambda x: x * x)
        assert_same(in_a_new_process(function, X.astype(dtype))[0], X.astype(dtype) ** 2)
        assert len(traces) == runs


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 1},
        {"kernel": "simd*"},
        {"auto_layout": False},
        {"data_hints": {"sparse": True}},
        {"frozen": True},
    ],
    ids=str,
)
def test_an_option_has_programs_of_its_own(four_cores, options):
    assert negate() == CHOSEN
    with kw.config(**options):
        assert [negate(), negate()] == [CHOSEN, LOADED]
    assert negate() == LOADED


@pytest.mark.parametrize(
    "scope",
    [
        lambda: kw.config(validate=True),
        lambda: kw.config(strategy="latency", budget=0.01),
        lambda: kw.config(kernel="reference"),
        lambda: kw.config(offload=True),
        lambda: kw.config(registry=kw.builtin_kernels()),
        kw.profile,
    ],
)
def test_some_options_load_nothing(scope):
    negate()
    with scope():
        assert negate()[0] == negate()[0] == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(kw, "__version__", "99"),
        lambda patch: patch.setattr(np, "__version__", "99"),
        lambda patch: patch.setattr(environment, "_code_digest", lambda: "edited"),
        lambda patch: patch.setenv("KERNELWISE_CPU", "baseline"),
        lambda patch, host=hardware.host: patch.setattr(
            hardware, "host", lambda: host()._replace(features=host().features | {"new"})
        ),
        lambda patch, host=hardware.host: patch.setattr(
            hardware, "host", lambda: host()._replace(l2_bytes=host().l2_bytes * 2)
        ),
    ],
)
def test_other_software_or_another_cpu_is_a_miss(change):
    negate()
    stored_files("programs")
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        environment.machine.cache_clear()
        stored = kw.negative._stored((X,), ())
    environment.machine.cache_clear()
    assert stored.exact_entry(set()) is None
    assert kw.negative._stored((X,), ()).exact_entry(set()) is not None


def test_a_folders_digest_follows_its_content_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "_SETTLED_NS", 0)
    (tmp_path / "one/inner").mkdir(parents=True)
    for number in range(8):
        (tmp_path / f"one/inner/{number}.py").write_text("old")
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    for number in range(8):  # as editors leave beside a file that is open
        (tmp_path / f"two/inner/.#{number}.py").symlink_to("nowhere")

    def digest(name):
        restart()
        return environment.digest_of_folder(str(tmp_path / name), (".py",))

    old = digest("one")
    assert digest("one") == digest("two") == old
    (tmp_path / "two/inner/3.py").write_text("new")
    assert digest("two") != old


def test_a_registered_kernel_is_not_hidden_by_a_stored_program():
    negate()
    kw.negative.kernel(lambda x: -x, name="mine", cost=lambda problem: 0)
    try:
        assert negate() == CHOSEN
        assert all("mine" in identifier for identifier in kw.stats().kernels)
    finally:
        for kernel in kw.registry.filter(lambda kernel: kernel.key.variant == "mine"):
            kw.registry.unregister(kernel.key)


def test_a_users_op_is_not_stored():
    for factor in (2, 3):
        op = kw.op(lambda x, factor=factor: x * factor, name="scaled")
        assert_same(in_a_new_process(op, X)[0], X * factor)
        assert_same(in_a_new_process(kw.jit(lambda x, op=op: -op(x)), X)[0], -X * factor)


def test_nothing_is_loaded_once_a_dtype_is_registered(monkeypatch):
    for table in ("_by_name", "_by_dtype"):
        monkeypatch.setattr(dtypes, table, dict(getattr(dtypes, table)))
    negate()
    kw.register_dtype("stored_pair", np.dtype([("stored", "u1"), ("pair", "u1")]))
    assert negate() == CHOSEN


def tune_negative():
    with kw.config(budget=0.02):
        kw.tune(kw.negative, X)


def test_tuning_a_call_replaces_its_program():
    assert [negate(), negate()] == [CHOSEN, LOADED]
    tune_negative()
    assert [negate(), negate()] == [CHOSEN, LOADED]


def test_a_tuned_size_does_not_start_on_an_old_general_program():
    def body(x):
        return -x

    for rows in (3, 4, 6):
        _, how = in_a_new_process(kw.jit(body), X[:rows])
    assert how == LOADED
    with kw.config(budget=0.02):
        kw.tune(kw.jit(body), X)
    assert in_a_new_process(kw.jit(body), X)[1] == CHOSEN


def test_importing_tuning_results_replaces_every_program(tmp_path):
    tune_negative()
    kw.export_tuning(tmp_path / "tuning.json")
    record_files.clear()
    assert [negate(), negate()] == [CHOSEN, LOADED]
    kw.import_tuning(tmp_path / "tuning.json")
    assert [negate(), negate()] == [CHOSEN, LOADED]


def test_a_frozen_program_goes_with_its_store():
    with kw.config(frozen=True):
        assert [negate(), negate()] == [CHOSEN, LOADED]
        with kw.config(budget=0.02):
            kw.tune(kw.abs, X)
        assert [negate(), negate()] == [CHOSEN, LOADED]


def test_a_loaded_program_that_runs_for_long_is_planned_once_so_that_it_can_be_tuned(monkeypatch):
    negate()
    monkeypatch.setattr(stored_calls, "_TUNING_PAYBACK", 1e-8)
    for size in (5, 7):  # so that the history says that sizes vary
        in_a_new_process(kw.negative, ordinary((size, size)))
    restart()
    for _ in range(1000):
        assert kw.negative(X)[0, 0] == -X[0, 0]
    assert counts() == (1, 1)


def test_a_quantised_model_is_loaded_with_its_packed_weights(tmp_path):
    x = ordinary((2, 3, 9, 8))
    (path := tmp_path / "m.onnx").write_bytes(vision_network(Qdq(), x).SerializeToString())
    first = kw.load_onnx(path)(x)
    second, how = in_a_new_process(lambda: kw.load_onnx(path)(x))
    assert how == LOADED
    for result, expected in zip(second, first, strict=True):
        assert_same(result, expected)


def test_a_stored_product_serves_another_quantised_weight(monkeypatch):
    for weight, expected in [(X, CHOSEN), (X.T * 2, LOADED)]:
        monkeypatch.setattr(quantised, "_PRODUCT", quantised.TracedFunction(quantised._product))
        result, how = in_a_new_process(kw.linear, X, packed := kw.quantize(weight, "int4"))
        np.testing.assert_allclose(result, X @ packed.dequantize().T, atol=1e-4)
        assert how == expected
