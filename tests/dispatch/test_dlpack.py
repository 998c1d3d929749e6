"""Arrays of any library that supports DLPack. tests/peers covers PyTorch and JAX."""

import array_api_strict as xp
import numpy as np
import pytest

import kernelwise as kw

from support import assert_same, bfloat16, run_python

X = np.arange(12, dtype="f4").reshape(3, 4)


class Exporter:
    """An array that supports DLPack and no other protocol."""

    def __init__(self, array, device=(1, 0)):
        self._array, self._device = array, device

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device


def test_a_result_is_of_the_kind_that_came(simd):
    x = xp.asarray(X)
    pair = kw.jit(lambda a: {"sum": kw.sum(a), "twice": [a * 2, None]})(x)
    for result, expected in [
        (kw.add(x, x), X + X),
        (kw.subtract(X[0], x[::-1, :]), X[0] - X[::-1]),
        (kw.max(x), np.float32(11)),
        (pair["sum"], np.float32(66)),
        (pair["twice"][0], X * 2),
    ]:
        assert type(result) is type(x) and result.dtype == xp.float32
        assert_same(kw.copy(result, out=np.empty_like(expected)), expected)
    assert pair["twice"][1] is None
    assert kw.convert_layout(x, "NC", "NC") is x
    assert kw.explain(kw.add, x, 1).steps[0].kernel.variant.startswith("simd")


def test_an_op_reads_the_callers_own_memory():
    addresses = []

    @kw.op
    def noting(x):
        addresses.append(x.ctypes.data)
        return x + 1

    assert_same(noting(Exporter(X)), X + 1)
    assert addresses[-1] == X.ctypes.data


def test_a_library_that_cannot_take_a_result_gets_numpys(simd):
    assert_same(kw.multiply(Exporter(X.T), 2), X.T * 2)
    assert type(kw.add(Exporter(X), xp.ones(4))) is type(xp.ones(1))


def test_what_dlpack_cannot_carry_may_come_by_numpys_protocol(simd):
    class Both(Exporter):
        def __array__(self, dtype=None, copy=None):
            return self._array

    assert_same(kw.negative(Both(X.astype(bfloat16))), -X.astype(bfloat16))


@pytest.mark.skipif(
    not np.from_dlpack(X).flags.writeable, reason="this NumPy imports DLPack as read-only"
)
def test_out(simd):
    memory = np.zeros_like(X)
    out = Exporter(memory)
    assert kw.add(X, 1, out=out) is kw.jit(lambda x: x * 3)(out, out=(out,)) is out
    assert_same(memory, (X + 1) * 3)
    memory.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        kw.add(X, 1, out=out)


class IgnoresTheOption(Exporter):
    def __dlpack__(self, **options):
        return self._array.copy().__dlpack__(**options)


class PredatesTheOption(Exporter):
    def __dlpack__(self, stream=None):
        return self._array.copy().__dlpack__()


class KeepsOneCopy(Exporter):
    def __dlpack__(self, copy=None, **options):
        if copy is False:
            raise BufferError("it must be copied")
        return vars(self).setdefault("kept", self._array.copy()).__dlpack__(**options)


class CopiesForNumpyToo(KeepsOneCopy):
    def __array__(self, dtype=None, copy=None):
        return self._array.copy()


@pytest.mark.parametrize(
    "kind", [IgnoresTheOption, PredatesTheOption, KeepsOneCopy, CopiesForNumpyToo]
)
def test_a_producer_that_exports_a_copy_is_read_but_is_no_out(kind):
    cause = f"{kind.__name__}.*cop"
    if not np.from_dlpack(X).flags.writeable:  # NumPy 2.0 imports all DLPack memory read-only
        cause += "|read-only"
    for function in (kw.negative, kw.jit(lambda x: -x), kw.op(lambda x: -x, name="minus")):
        assert_same(function(kind(X)), -X)
        with pytest.raises(kw.Error, match=cause):
            function(X, out=kind(np.zeros_like(X)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kw.abs(Exporter(X, (2, 0))), "abs: .* is on a GPU"),
        (lambda: kw.abs(Exporter(X.astype(">f4"))), "abs: NumPy cannot share .*Exporter"),
        (lambda: kw.astype(xp.ones(3), "bfloat16"), "astype: .* cannot hold bfloat16"),
    ],
)
def test_what_cannot_be_exchanged_is_named(call, message):
    with pytest.raises(kw.Error, match=message):
        call()


def test_no_other_library_is_imported():
    script = """
        import pickle, sys
        pickle.dumps(kw.add)
        kw.jit(lambda x: kw.relu(x) + 1)([1.0, 2.0])
        print({"cloudpickle", "dask", "jax", "ml_dtypes", "onnx", "torch"} & set(sys.modules))
    """
    assert run_python(script) == "set()"
