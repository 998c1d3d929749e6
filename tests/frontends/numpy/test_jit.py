import collections
import gc
import operator
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sampling import examples

import kernelwise as kw

from support import DTYPES, INTEGERS, assert_same, every_kernel, quietly, sample, views

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def prepare(image):
    return kw.convert_layout((image.astype("float32") / 255 - MEAN) / STD, "HWC", "CHW")


def prepared(image):
    return ((image.astype("float32") / 255 - MEAN) / STD).transpose(2, 0, 1)


def check(function, *args, kernel="simd*"):
    """Against the same function on plain arrays, where NumPy does all the work."""
    expected = quietly(function, *args)
    with kw.config(kernel=kernel):
        result = kw.jit(function)(*args)
    assert_same(result, expected)
    return result


@pytest.mark.parametrize("shape", [(1, 1, 3), (17, 33, 3), (480, 640, 3)])
def test_normalising_an_image_on_every_kernel(shape):
    image = sample("u1", shape)
    for _, result in every_kernel(kw.jit(prepare), image):
        assert result.flags.c_contiguous
        assert_same(result, prepared(image))


def test_a_chain_takes_no_memory_but_its_output(simd):
    image, function = sample("u1", (600, 800, 3)), kw.jit(prepare)
    function(image)
    tracemalloc.start()
    result = function(image)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.nbytes <= peak < result.nbytes + 10_000


def test_out(simd):
    image, batch = sample("u1", (20, 30, 3)), np.zeros((2, 3, 20, 30), "f2")
    slot = batch[1]
    assert kw.jit(prepare)(image, out=slot) is slot
    assert_same(slot, prepared(image).astype("f2"))
    assert not batch[0].any()
    with pytest.raises(kw.ShapeError, match=r"\(3, 20, 30\) but out has shape \(2, 3\)"):
        kw.jit(prepare)(image, out=np.zeros((2, 3)))
    with pytest.raises(kw.DTypeError, match="float32 but out is uint8"):
        kw.jit(prepare)(image, out=np.zeros((3, 20, 30), "u1"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 + x,
        lambda x: x.T + 1,
        lambda x: x - x[::-1],
        lambda x: x + x[0],
        lambda x: np.concatenate([x[9:], x[:9]]),
        lambda x: x,
    ],
)
def test_out_may_be_the_input(simd, function):
    x = sample("i4", (67, 67))
    expected = function(x.copy())
    assert_same(kw.jit(function)(x, out=x), expected)


OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "lshift", "rshift"]
OPERATORS += ["lt", "le", "gt", "ge", "eq", "ne", "and_", "or_", "xor"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_operator(dtype):
    a, b = sample(dtype, 1001, 1), sample(dtype, 1001, 2)
    if dtype in INTEGERS:
        b[::2] %= 70
    for name in OPERATORS:
        function = getattr(operator, name)
        try:
            quietly(function, a, b)
        except TypeError:
            with pytest.raises(kw.DTypeError):
                kw.jit(function)(a, b)
        else:
            check(function, a, b)


@pytest.mark.parametrize("kernel", ["simd*", "reference"])
def test_integers_compare_exactly(kernel):
    signed, unsigned = np.array([-1, 2**63 - 1, 5]), np.array([2**64 - 1, 2**63, 5], "u8")
    for function in (operator.lt, operator.eq, operator.ge):
        check(function, signed, unsigned, kernel=kernel)
        check(function, unsigned, signed, kernel=kernel)
    for limit in (300, -1, 2**63, 2**70, -(2**70), 7):
        check(lambda x, limit=limit: x < limit, np.uint8([0, 7, 255]), kernel=kernel)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sqrt(np.abs(-x)) + np.floor(+x) * np.square(x),
        lambda x: np.where((x > 0) & ~(x > 3), x, 0.5),
        lambda x: np.logical_or(np.logical_not(x), np.logical_and(x > 1, x)),
        lambda x: (x.view("uint32") >> 23 & 0xFF).astype("int16") - 127,
        lambda x: x.view("uint8")[..., 3::4] + 1,
        lambda x: MEAN[:, None] * x + np.float64(2) * x.shape[0] + len(x),
        lambda x: (x * 2)[1:, ::-1, None, 2:-3:2].T + x[0, 1, 2],
        lambda x: (x + 1).reshape(-1, 5).transpose(1, 0) * 2,
        lambda x: (x.T * 3).reshape(6, -1) - 1,
        lambda x: (
            np.concatenate([x * 2, x[:, :1].astype("f8"), np.ones((4, 2, 10), "f4")], axis=1) + 1
        ),
        lambda x: np.stack([x[0], x[1] * 2], axis=-1),
        lambda x: np.squeeze(np.expand_dims(x, 1))[..., 5:5],
        lambda x: x[1, 2, 3] * 2,
    ],
)
@pytest.mark.parametrize("kernel", ["simd*", "reference"])
def test_what_works_inside(function, kernel):
    check(function, sample("f4", (4, 3, 10)), kernel=kernel)


STEPS = [
    lambda x, y: x * 3 - 1,
    lambda x, y: x.T,
    lambda x, y: x[::-1],
    lambda x, y: x[..., 1:],
    lambda x, y: x + x[:1],
    lambda x, y: x.reshape(-1, x.shape[0]) if x.size else x,
    lambda x, y: x[None] ^ y.reshape(2, *[1] * x.ndim),
    lambda x, y: np.concatenate([x, x >> 1], axis=-1),
]


@examples(60)
@given(views(np.dtype("i4"), (6, 4, 10)), st.lists(st.sampled_from(STEPS), min_size=1, max_size=6))
def test_random_chains_of_ops_and_views(x, steps):
    def chain(x, y):
        for step in steps:
            x = step(x, y)
        return x

    result = check(chain, x, np.int32([5, 9]))
    assert not np.shares_memory(result, x)


def test_results_have_the_memory_order_that_eager_ops_give(simd):
    x = np.asfortranarray(sample("f4", (5, 6, 7)))
    assert check(lambda x: x * 2 + 1, x).flags.f_contiguous
    assert check(lambda x: (x * 2).T, x).flags.c_contiguous
    assert kw.jit(lambda x: kw.copy(x) * 2)(x).flags.c_contiguous


def test_long_chains_and_many_inputs_are_cut_into_passes(simd):
    def long(x):
        for step in range(700):
            x = x * 3 + step
        return x

    check(long, sample("i4", 50))
    check(lambda *xs: sum(xs), *(sample("i4", 50, seed) for seed in range(80)))


def test_floats_are_run_time_values_and_ints_are_signature(simd, traces):
    @kw.jit
    def scale(x, factor, shift=0):
        return x * (1 / factor) + shift

    x = sample("f2", 20)
    for factor, shift in [(2.0, 1), (3.0, 1), (0.1, 1), (2.0, 5)]:
        assert_same(scale(x, factor, shift=shift), quietly(lambda: x * (1 / factor) + shift))  # noqa: B023
    scale(x[::-1], 2.0, shift=5)
    assert len(traces) == 2


Scale = collections.namedtuple("Scale", "factor")


@pytest.mark.parametrize("pack", [Scale, lambda factor: (factor,)])
def test_equal_numbers_in_a_tuple_are_traced_apart(pack):
    function, x = kw.jit(lambda x, scale: x * scale[0]), np.arange(1, 4, dtype="i1")
    zeros = [kind(zero) for kind in (float, np.float32, np.float64) for zero in (0.0, -0.0)]
    for factor in (1, 1.0, True, *zeros):
        assert_same(function(x, pack(factor)), x * factor)


def test_constants_are_copied_when_traced(simd):
    offset = np.ones(4)
    function = kw.jit(lambda x: x + offset)
    function(np.zeros(4))
    offset[:] = 9
    kw.set_config()  # empties the call cache, but not the traces
    assert_same(function(np.zeros(4)), np.ones(4))


def test_several_results_in_any_structure(simd):
    Pair = collections.namedtuple("Pair", "low high")
    x = sample("i4", 30)
    first, second, third = kw.jit(lambda x: (x + 1, x, x))(x)
    assert_same(first, x + 1)
    assert_same(third, x)
    assert not np.shares_memory(second, x) and not np.shares_memory(second, third)
    result = kw.jit(lambda x: {"pair": Pair(x - 1, x + 1), "rest": [x.ndim, None]})(x)
    assert_same(result["pair"].high, x + 1)
    assert result["rest"] == [1, None]


def test_updating_an_intermediate_in_place():
    def function(x):
        y = x.astype("f4")
        alias = y
        y *= np.float64(0.1)
        y = np.add(y, 1, out=y)
        return alias

    check(function, sample("u1", 40))


def test_jit_functions_nest_and_bind_as_methods(simd):
    inner = kw.jit(lambda x: x * 2)

    class Layer:
        @kw.jit
        def forward(self, x):
            return inner(x) + 1

    assert_same(Layer().forward(np.arange(3)), np.array([1, 3, 5]))


def test_a_nested_function_takes_lists_and_gives_new_arrays_as_when_called_alone():
    offset = np.ones(3)
    inner = kw.jit(lambda x, steps: (x, offset, x * (steps + 1)))

    def outer(x):
        y = x + 1
        same, constant, scaled = inner(y, [1, 2, 3])
        same += 1
        constant += 1
        return y + same + constant + scaled

    assert_same(kw.jit(outer)(np.zeros(3)), np.array([7.0, 8, 9]))
    assert_same(offset, np.ones(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x[0] > 0 else -x,
        lambda x: x * float(x[0]) + x.sum() + x.flags.writeable,
        lambda x: np.sort(np.cbrt(x * 8)[::-1]),
        lambda x: np.asarray(x)[x > 0],
        lambda x: operator.iadd(x[1:], 1),
        lambda x: kw.add(x, 1, out=np.zeros(3)),
        lambda x: [y := x + 1, y[::-1], operator.iadd(y, 1)],
        lambda x: [y := x + 1, operator.iadd(kw.convert_layout(y, "C", "C"), 1)],
        lambda x: [operator.setitem(x, 0, 5), x][1],
        lambda x: kw.layer_norm(x, eps=float(x[1])),
        lambda x: np.concatenate([x, x], dtype="f4"),
        lambda x: x.reshape(3, order="F"),
    ],
)
def test_what_is_no_graph_runs_all_the_same(function):
    given, plain = np.array([[-1.0, 1.0, 8.0]] * 2)
    assert_same(kw.jit(function)(given), function(plain))
    assert_same(given, plain)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: x + np.ones(4), ValueError, r"shapes \(3,\) and \(4,\) do not broadcast"),
        (lambda x: x.reshape(2, -1), ValueError, "cannot become"),
        (lambda x: x[3], IndexError, "out of bounds"),
    ],
)
def test_an_error_of_a_graph_is_both_ours_and_numpys(function, kind, message):
    with pytest.raises(kw.Error, match=message) as raised:
        kw.jit(function)(np.ones(3))
    assert isinstance(raised.value, kind)


def test_wrong_arguments_of_jit():
    with pytest.raises(TypeError, match="takes a function"):
        kw.jit(3)
    with pytest.raises(TypeError, match="strict must be True or False"):
        kw.jit(abs, strict="yes")


def test_input_that_only_numpy_takes_runs_the_function_as_written():
    function = kw.jit(lambda x: kw.add(x, 1) * 2)
    assert function(np.ma.array([1, 2], mask=[0, 1])).tolist() == [4, None]
    assert function(np.array([1, 2], object)).tolist() == [4, 6]
    assert function(np.array([1, 2], np.longdouble)).dtype == np.longdouble
    assert_same(function([1j, 2]), np.array([2 + 2j, 6]))


def test_each_thread_gets_its_own_result():
    function, wrong = kw.jit(lambda x: (x.T + 1).reshape(-1) * 2), []

    def work(value):
        x = np.full((300, 200), value)
        wrong.extend(value for _ in range(30) if (function(x) != (value + 1) * 2).any())

    threads = [threading.Thread(target=work, args=(value,)) for value in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_a_jit_function_is_freed():
    function = kw.jit(prepare)
    function(sample("u1", (4, 4, 3)))
    function(np.ones((4, 4, 3), object))
    alive = weakref.ref(function)
    del function
    gc.collect()
    assert alive() is None


def summed_in_place(a, b):
    total = before = kw.sum(a)
    total += kw.sum(b)
    first = b[0]
    first /= 4
    return total - before + first


def multiplied_in_place(x):
    y = alias = x + 1
    y @= x
    return alias


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (summed_in_place, (np.float16([200]), np.int32([100_000]))),
        (multiplied_in_place, (np.ones((2, 2)),)),
        (lambda x, s: x * ((s > 0) + (s > 1)), (np.ones(1, "f4"), 2.0)),
        (lambda x, s: x * (1 - (s > 0)) + ((s > 0) - (s < 0)), (np.ones(1, "f2"), -2.0)),
        (lambda s: np.expand_dims(s, 0).view("u4"), (2.0,)),
        (lambda s: kw.softmax(np.expand_dims(s, 0)) + kw.sum(s), (2.0,)),
        (lambda b: np.square(b) + np.square(b), (np.ones(3, bool),)),
        (lambda x: np.concatenate([x, x]), (np.ones(3, ">f4"),)),
        (lambda x: divmod(x, 2)[1] + np.clip(x, a_min=1, a_max=2), (np.arange(5),)),
    ],
)
@pytest.mark.parametrize("kernel", ["simd*", "reference"])
def test_scalars_and_aliases_behave_as_they_do_eagerly(function, arguments, kernel):
    check(function, *arguments, kernel=kernel)


def test_an_int_that_depends_on_a_float_overflows_as_in_numpy():
    function, x = kw.jit(lambda x, s: x + 300 * (s > 0)), np.ones(3, "u1")
    assert_same(function(x, -1.0), x)
    with pytest.raises(OverflowError, match="300 out of bounds"):
        function(x, 1.0)


def test_an_error_in_a_later_step_leaves_out_alone():
    out = np.full(4, 7)
    with pytest.raises(ValueError, match="negative integer powers"):
        kw.jit(lambda a, b: np.concatenate([a, a**b]))([2, 2], [1, -1], out=out)
    assert (out == 7).all()


def test_other_ops_keep_their_memory_order_too(simd):
    x = np.ones((4, 5, 6), "f4").T
    for function in (kw.softmax, lambda x: kw.sum(x, 1)):
        assert check(lambda x, function=function: function(x), x).strides == function(x).strides


def test_an_int_is_not_taken_for_an_equal_float_that_was_traced_before():
    x = np.ones(3, np.int8)
    assert kw.jit(lambda x: x // 2.0**70)(x).dtype == np.float64
    with pytest.raises(OverflowError):
        kw.jit(lambda x: x // 2**70)(x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sign_isinf_and_fmod(dtype):
    a, b = sample(dtype, 999), sample(dtype, 999, 1)
    if dtype.kind == "i":
        a[:2], b[:2] = np.iinfo(dtype).min, (-1, 0)
    check(lambda a: np.isinf(a), a)
    check(lambda a, b: np.fmod(a, b), a, b)
    if dtype.kind != "b":
        # For -0.0, ml_dtypes gives -0.0 where NumPy gives 0.0.
        expected = np.sign(a.astype("f4") if dtype.name == "bfloat16" else a).astype(dtype)
        with kw.config(kernel="simd*"):
            assert_same(kw.jit(lambda a: np.sign(a))(a), expected)


def test_elementary_functions_of_integers_have_numpys_dtypes(simd):
    for dtype in ("?", "u1", "i2", "i4"):
        x = np.array([0, 1], dtype)
        result = kw.jit(lambda x: np.sin(x))(x)
        assert result.dtype == np.sin(x).dtype
        np.testing.assert_allclose(result, np.sin(x), rtol=4 * np.finfo(result.dtype).eps)
