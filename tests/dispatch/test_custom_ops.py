"""Users' ops, and the `kernel` decorator."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pytest
from tuning.kit import chosen, expects_a_failure, served, step

import kernelwise as kw

from support import run_python

X = np.arange(12, dtype="f4").reshape(3, 4)


@pytest.fixture
def scale():
    @kw.op(name="scale")
    def scale(x, by=2, *, shift=0.0):
        """Scales."""
        return x * by + shift

    return scale


@pytest.fixture(params=["reference", "returning", "filling"])
def each_server(request, scale):
    scale.kernel(lambda x, by, shift: shift + by * x, name="returning")
    scale.kernel(lambda x, by, shift, out: np.add(x * by, shift, out=out), name="filling")
    with kw.config(kernel=request.param):
        yield scale
    assert served() == {request.param}


def test_an_op_keeps_its_name_and_docstring(scale):
    @kw.op
    def plain(x):
        return x

    assert (scale.__name__, scale.__doc__) == ("scale", "Scales.")
    assert step(plain, X).op == f"{__name__}.plain"


def test_arguments_come_in_any_spelling(each_server):
    for _ in range(2):
        assert each_server(X).tolist() == (X * 2).tolist()
        assert each_server(X, 3, shift=0.5).tolist() == (X * 3 + 0.5).tolist()
        assert each_server(shift=0.25, by=X[0], x=X).tolist() == (X * X[0] + 0.25).tolist()
        assert each_server(X.T[::-1], np.float32(4)).tolist() == (X.T[::-1] * 4).tolist()
        assert each_server(X[:0]).shape == (0, 4)


def test_out_may_be_strided_wider_or_an_input(each_server):
    for out in (np.empty_like(X), np.empty((4, 3), "f4").T, np.empty((3, 4), "f8")):
        assert each_server(X, out=out) is out
        assert out.tolist() == (X * 2).tolist()
    x = X.copy()
    each_server(x[::-1], out=x)
    assert x.tolist() == (X[::-1] * 2).tolist()
    with pytest.raises(kw.ShapeError, match=r"\(3, 4\) but out has shape \(4,\)"):
        each_server(X, out=np.empty(4, "f4"))
    with pytest.raises(kw.DTypeError, match="out is int32"):
        each_server(X, out=np.empty((3, 4), "i4"))


def test_an_op_is_a_step_of_a_jit_function(each_server):
    chain = kw.jit(lambda x: each_server(each_server(x, 3), shift=1.0))
    assert chain(X).tolist() == (X * 6 + 1).tolist()
    assert [s.op for s in kw.tune(chain, X).steps] == ["scale", "scale"]


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("server", ["reference", "filling"])
def test_within_jit_a_python_float_stays_one(scale, server, validate):
    if server == "filling":
        scale.kernel(lambda x, by, shift, out: np.add(x * by, shift, out=out), name=server)
    chain = kw.jit(lambda x, by: scale(x, by, shift=by * 3))
    for by in (0.5, 0.25):
        with kw.config(validate=validate, frozen=True):
            result = chain(X, by)
        assert (result.dtype, result.tolist()) == (X.dtype, (X * by + by * 3).tolist())
    assert kw.stats().kernels[f"scale/{server}@cpu"].calls == 2


@expects_a_failure
def test_within_jit_an_op_may_expect_something_of_its_data():
    pick = kw.op(lambda x, rows: x[rows], name="pick")
    pick.kernel(lambda x, rows: x[rows * 0], name="always_first")
    pick.kernel(lambda x, rows: x.take(rows, 0), name="take")
    rows = np.array([2, 0, 1, 1, 2, 0, 2, 1])
    assert kw.jit(lambda x, rows: pick(x, rows))(X, rows).tolist() == X[rows].tolist()
    assert served() == {"take"}

    root = kw.op(lambda x: np.linalg.cholesky(x), name="root")
    assert kw.jit(lambda x: root(x * 4))(np.eye(9)).tolist() == (2 * np.eye(9)).tolist()

    fussy = kw.op(lambda x: x + 1 // int(x.sum() == 66), name="fussy")
    assert kw.jit(fussy)(X).tolist() == (X + 1).tolist()


def test_a_number_comes_back_as_a_scalar():
    total = kw.op(lambda x: x.sum(), name="total")
    total.kernel(lambda x, out: x.sum(out=out), name="filling")
    assert (type(total(X)), total(X), served()) == (np.float32, 66, {"filling"})


def test_options_that_change_the_shape_are_told_apart():
    head = kw.op(lambda x, count: x[: int(count)].copy(), name="head")
    head.kernel(lambda x, count, out: np.copyto(out, x[: len(out)]), name="filling")
    for count in (1, 2, 1.0, 2.0, Decimal(1), Decimal(2)):
        assert head(X, count).tolist() == X[: int(count)].tolist()
    assert served() == {"filling"}


def test_a_list_that_changes_after_the_call_is_not_remembered():
    pick, rows = kw.op(lambda x, rows: x[rows], name="pick"), [0]
    pick(X, rows)
    rows.append(1)
    assert (len(pick(X, rows)), len(pick(X, [0]))) == (2, 1)


def test_masked_arrays_go_to_the_body(scale):
    scale.kernel(lambda x: np.asarray(x) * 2, name="plain")
    assert scale(np.ma.array([1, 2], mask=[0, 1])).tolist() == [2, None]


def test_many_threads_make_the_first_call(scale, registry):
    scale.kernel(lambda x, out: np.add(x, x, out=out), name="filling")

    def call(n):
        with kw.config(registry=registry, strategy="throughput", budget=0.05):
            return scale(X + n).tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(16))) == [((X + n) * 2).tolist() for n in range(16)]


def test_a_kernel_of_a_builtin_op_may_return_or_fill():
    kw.clamp.kernel(lambda x, lo, hi: np.clip(x, lo, hi), name="returning")
    kw.clamp.kernel(lambda x, lo, hi, out: np.clip(x, lo, hi, out=out), name="filling")
    for name in ("returning", "filling"):
        with kw.config(kernel=name):
            assert kw.clamp(X, hi=5).tolist() == X.clip(None, 5).tolist()
            assert kw.clamp(X, 2, 5.5, out=X.copy()).tolist() == X.clip(2, 5.5).tolist()
    assert served() == {"returning", "filling"}


def test_a_users_kernel_of_a_builtin_op_runs_within_jit():
    kw.add.kernel(lambda a, b: a + b, name="mine", cost=lambda problem: 0)
    assert kw.jit(lambda x: (x + 1.5) * 2)(X).tolist() == ((X + 1.5) * 2).tolist()


def test_a_kernel_that_returns_its_input_does_not_alias_the_result():
    kw.copy.kernel(lambda x: x, name="lazy", cost=lambda problem: 0)
    assert not np.shares_memory(kw.copy(X), X)
    assert served() == {"lazy"}


def test_a_cell_that_runs_again_replaces_its_kernel(scale, registry):
    cell = "@scale.kernel(params={'n': %s})\ndef mine(x, n): return x + x"
    before = len(registry)
    for grid in ([1, 2, 3], [4]):
        exec(cell % grid, {"scale": scale, "__name__": "__main__"})
    assert len(registry) == before + 1
    assert dict(step(scale, X).kernel.params) == {"n": 4}


def test_a_clash_is_an_error_unless_priorities_differ(scale, registry):
    def first(x):
        return x + x

    def second(x):
        return 2 * x

    assert scale.kernel(first, name="same") is first
    with pytest.raises(ValueError, match="already registered at priority NORMAL"):
        scale.kernel(second, name="same")
    scale.kernel(second, name="same", priority=kw.Priority.LOW)
    assert registry.lookup("scale/same@cpu").function is first
    scale.kernel(second, name="same", priority=kw.Priority.HIGH)
    assert registry.lookup("scale/same@cpu").function is second


def test_a_kernel_serves_only_from_its_own_registry(scale):
    mine = kw.Registry("mine")
    scale.kernel(lambda x: x + x, name="private", registry=mine)
    assert chosen(scale, X) == "reference"
    with kw.config(registry=mine):
        assert chosen(scale, X) == "private"


@pytest.mark.parametrize(
    ("function", "traits", "reason"),
    [
        (lambda: 0, {}, "does not take the op's argument `x`"),
        (lambda x, *, block: 0, {}, "it needs `block`"),
        (lambda x: 0, {"params": {"block": [1]}}, "does not take its param `block`"),
        (lambda x, n: 0, {"params": {"n": []}}, "has no values"),
        (lambda x: 0, {"dtypes": ["flaot32"]}, "unknown dtype 'flaot32'"),
        (lambda x: 0, {"name": "reference"}, "belongs to the op itself"),
        (lambda x: 0, {"device": "tpu"}, "device must be one of"),
        (lambda x: 0, {"requires": ["avx2"]}, "must be a Requires"),
        (lambda x: 0, {"supports": True}, "supports must be callable"),
        (lambda x: 0, {"priority": 5}, "must be a Priority"),
        (lambda x, by: 0, {"params": {"by": [1]}}, "param `by` is an argument of the op"),
    ],
)
def test_a_bad_kernel_is_refused_when_it_is_defined(scale, registry, function, traits, reason):
    before = len(registry)
    with pytest.raises(kw.Error, match=reason):
        scale.kernel(function, **traits)
    assert len(registry) == before


def test_bad_ops_and_calls_are_refused(scale):
    with pytest.raises(ValueError, match="built-in op"):
        kw.op(lambda x: x, name="add")
    with pytest.raises(TypeError, match="must name each of its arguments"):
        kw.op(lambda *arrays: 0)
    with pytest.raises(TypeError, match="scale: missing a required argument: 'x'"):
        scale()
    pair = kw.op(lambda x: (x, x), name="pair")
    pair.kernel(lambda x: (x, x), name="same")
    with pytest.raises(TypeError, match="must return one array or number, not tuple"):
        pair(X)


def test_an_op_may_have_the_name_of_a_built_in_one_that_came_after_the_first_release():
    script = """
        import pytest
        from kernelwise.testing import check_kernel

        @kw.op(name="rms_norm")
        def mine(x):
            return x + 1

        @mine.kernel
        def quick(x):
            return 1 + x

        x = np.float32([[3, -3]])
        with kw.config(kernel="quick"):
            assert mine(x).tolist() == [[4, -2]]
        check_kernel(quick, x)
        assert {c.kernel.variant for c in kw.explain(mine, x).steps[0].candidates} == {
            "quick", "reference"
        }
        assert kw.rms_norm(x, eps=0).tolist() == [[1, -1]]
        assert "quick" not in str(kw.explain(kw.rms_norm, x))
        with pytest.raises(kw.Error, match="an op of your own has this name"):
            kw.rms_norm.kernel(lambda x, weight, axis, eps: x, name="other")
    """
    run_python(script)
