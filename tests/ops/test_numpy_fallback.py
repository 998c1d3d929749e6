"""Input that no kernel covers means the same as input that one does."""

import warnings

import numpy as np
import pytest

import kernelwise as kw

from support import assert_same, bfloat16

X = np.array([[-1.0, 0.5], [2.0, 3.0]])


class Subclass(np.ndarray):
    pass


ACTIVATIONS = {
    "sigmoid": kw.sigmoid,
    "silu": kw.silu,
    "hardswish": kw.hardswish,
    "gelu": kw.gelu,
    "approximate gelu": lambda x: kw.gelu(x, approximate=True),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_of_a_matrix_is_elementwise(name):
    result = ACTIVATIONS[name](X.view(np.matrix))
    assert type(result) is np.matrix
    np.testing.assert_allclose(result, ACTIVATIONS[name](X), rtol=1e-14)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_of_a_masked_array_keeps_its_dtype_and_mask(name):
    x = np.ma.array(X.astype("f4"), mask=X > 2)
    result = ACTIVATIONS[name](x)
    assert result.dtype == "f4"
    assert_same(result.mask, x.mask)
    np.testing.assert_allclose(result.compressed(), ACTIVATIONS[name](x.compressed()), rtol=1e-6)


def test_options_are_checked():
    with pytest.raises(TypeError, match="approximate must be True or False, not 'none'"):
        kw.gelu(X.view(Subclass), approximate="none")


@pytest.mark.parametrize(
    "call",
    [
        kw.softmax,
        kw.copy,
        lambda x, out: kw.sum(x, 0, out=out),
        lambda x, out: kw.matmul(x, x, out=out),
        lambda x, out: kw.linear(x, x, out=out),
        lambda x, out: kw.convert_layout(x, "NC", "NC2c", out=out),
    ],
)
def test_only_an_elementwise_result_is_stretched_to_fill_out(call):
    with pytest.raises(kw.ShapeError, match=r"but out has shape \(2, 2, 2\)"):
        call(X.view(Subclass), out=np.zeros((2, 2, 2)))


def test_a_network_op_keeps_a_shape_with_no_axes():
    assert_same(kw.softmax(np.array(3.0).view(Subclass), ()), np.array(1.0))


def test_a_network_op_names_a_registered_dtype_that_it_cannot_take():
    dtype = np.dtype([("fallback_q8", "i1")])
    kw.register_dtype("fallback_q8", dtype)
    with pytest.raises(kw.DTypeError, match="softmax: x is fallback_q8"):
        kw.softmax(np.zeros(3, dtype).view(Subclass))


@pytest.mark.parametrize("dtype", [bfloat16, "f2", ">f4", "i4"], ids=str)
def test_a_complex_number_is_cast_to_a_real_one_with_no_warning(dtype):
    with warnings.catch_warnings(action="error"):
        assert_same(kw.astype(np.array([2 + 3j]), dtype), np.array([2], dtype))
