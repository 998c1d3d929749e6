"""Users' dtypes. A registration lasts for the process, so these names are this file's alone."""

import ml_dtypes
import numpy as np
import pytest
from tuning.kit import candidate, expects_a_failure, registry, served  # noqa: F401

import kernelwise as kw
from kernelwise.testing import check_kernel

from support import every_kernel

FIXED = np.dtype([("test_q8_8", "i2")])
FLOAT8 = np.dtype(ml_dtypes.float8_e5m2)
PIXEL = np.dtype([("red", "u1"), ("green", "u1"), ("blue", "u1")])


def from_fixed(bits):
    return bits.view("int16").astype("float32") / 256


def to_fixed(value):
    return kw.rint(value * 256).astype("int16")


def to_float8(value):
    bits = value.view("uint32")
    size = bits & 0x7FFFFFFF
    normal = kw.minimum((size + 0xFFFFF + ((size >> 21) & 1) - (112 << 23)) >> 21, 0x7C)
    subnormal = kw.rint(kw.abs(value) * 2.0**16).astype("uint32")
    code = kw.where(size > 0x7F800000, 0x7E, kw.where(size < 113 << 23, subnormal, normal))
    return code | (bits >> 24) & 0x80


@pytest.fixture(autouse=True)
def dtypes():
    kw.register_dtype("test_q8_8", FIXED, from_fixed, to_fixed)
    kw.register_dtype(
        "float8_e5m2",
        FLOAT8,
        lambda b: (b.astype("uint16") << 8).view("float16").astype("float32"),
        to_float8,
    )
    kw.register_dtype("test_pixel", PIXEL)


def fixed(values):
    return np.clip(np.rint(np.asarray(values, "f4") * 256), -32768, 32767).astype("i2").view(FIXED)


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 9, (*shape, 3), "u1").view(PIXEL)[..., 0]


def test_the_registry_knows_builtin_and_users_types():
    assert (kw.dtype_info("float32").itemsize, kw.dtype_info("bfloat16").itemsize) == (4, 2)
    info = kw.dtype_info("test_pixel")
    assert (info.name, info.itemsize, info.dtype) == ("test_pixel", 3, PIXEL)
    assert (kw.dtype_info(PIXEL), kw.dtype_info("nothing")) == (info, None)


def test_fixed_point_gets_generated_code_that_rounds_and_saturates():
    a, b = np.random.default_rng(0).integers(-8000, 8000, (2, 1003), "i2")
    for key, product in every_kernel(kw.multiply, a.view(FIXED), b.view(FIXED)):
        assert key.variant.startswith("simd")
        assert product.tolist() == fixed((a / 256) * (b / 256)).tolist()
    assert kw.astype(a.view(FIXED), "float64").tolist() == (a / 256).tolist()
    assert kw.astype(np.array([1.5, -1000]), "test_q8_8").view("i2").tolist() == [384, -32768]
    assert kw.add(fixed([1.5]), np.float32([0.001])).dtype == np.float32


def test_a_chain_fuses_and_gives_the_bits_of_its_ops():
    x = fixed(np.linspace(-9, 9, 777))
    chain = lambda x: kw.relu(kw.add(kw.multiply(kw.tanh(x), x), -0.5))  # noqa: E731
    assert kw.jit(chain)(x).tolist() == chain(x).tolist()
    (step,) = kw.explain(kw.jit(chain), x).steps
    assert step.kernel.variant.startswith("simd")


@pytest.mark.parametrize("name", ["add", "multiply", "divide"])
def test_float8_matches_ml_dtypes_on_every_pair(each_kind_of_kernel, name):
    codes = np.arange(256, dtype="u1").view(FLOAT8)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(codes[:, None].astype("f4"), codes.astype("f4"))
        expected = exact.astype(FLOAT8).astype("f4")
    result = getattr(kw, name)(codes[:, None], codes)
    assert result.dtype == FLOAT8
    np.testing.assert_array_equal(result.astype("f4"), expected)


@pytest.mark.parametrize("op", [kw.exp, kw.sqrt, kw.gelu])
def test_results_in_a_users_dtype_can_be_validated(op):
    with kw.config(validate=True):
        for x in (
            np.arange(256, dtype="u1").view(FLOAT8),
            np.arange(65536, dtype="u2").view(FIXED),
        ):
            assert op(x).dtype == x.dtype


def test_a_kernel_that_is_one_code_off_fails_an_exact_op():
    kw.negative.kernel(lambda x: (~x.view("i2")).view(FIXED), name="off", dtypes=["test_q8_8"])
    with pytest.raises(AssertionError, match="elements are wrong"):
        check_kernel("negative/off@cpu[test_q8_8]")


def test_an_opaque_dtype_is_copied_and_permuted_at_once():
    x = pixels(5, 37, 9)
    assert kw.copy(x[::-1, ::2]).tolist() == x[::-1, ::2].tolist()
    assert kw.permute(x, (2, 0, 1)).tolist() == x.transpose(2, 0, 1).tolist()
    assert kw.convert_layout(x, "NCL", "NLC").tolist() == x.transpose(0, 2, 1).tolist()
    with pytest.raises(kw.NoKernelError, match=r"(?s)no decode.*no reference for this call"):
        kw.add(x, x)


@pytest.mark.parametrize("builtin", [True, False])
@expects_a_failure
def test_with_no_reference_the_first_kernel_is_trusted_and_judges_the_rest(builtin):
    op = kw.add if builtin else kw.op(lambda a, b: a + b, name="plus")
    by_bytes = lambda f: lambda a, b: f(a.view("u1"), b.view("u1")).view(PIXEL)  # noqa: E731
    for name, function in [
        ("first", np.add),
        ("agrees", lambda a, b: b + a),
        ("differs", np.maximum),
    ]:
        op.kernel(by_bytes(function), name=name, dtypes=["test_pixel"])
    x = pixels(40)
    assert op(x, x).tobytes() == (x.view("u1") * 2).tobytes()
    assert served() == {"first"}
    assert "trusted without a check" in candidate("first", op, x, x).note
    assert candidate("agrees", op, x, x).note is None
    assert "failed validation" in candidate("differs", op, x, x).rejected


@expects_a_failure
def test_a_trusted_kernel_must_still_write_all_its_output():
    kw.negative.kernel(lambda x, out: np.copyto(out[1:], x[1:]), name="lazy", dtypes=["test_pixel"])
    with pytest.raises(kw.NoKernelError, match="1 of 40 output elements unwritten"):
        kw.negative(pixels(40))


OTHER = np.dtype([("other", "u1")])


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("test_pixel", OTHER), "already registered"),
        (("another_name", PIXEL), "already registered"),
        (("float32", OTHER), "already registered"),
        (("test_q8_8", FIXED), "another decode or encode"),
        (("test_q8_8", FIXED, lambda b: from_fixed(b) * 2, to_fixed), "another decode or encode"),
        (("S3", OTHER), "to NumPy, 'S3' means"),
        (("not a name", OTHER), "identifier"),
        (("boxes", np.dtype([("box", "O")])), "plain bytes"),
        (("other", OTHER, from_fixed), "both decode and encode"),
        (("wide", np.dtype("V3"), from_fixed, to_fixed), "1, 2, 4 or 8 bytes"),
        (("other", OTHER, lambda b: b * 0.5, lambda v: v), "bits as an integer"),
        (("other", OTHER, lambda b: b[::-1], lambda v: v), "only elementwise ops"),
    ],
)
def test_a_bad_definition_is_refused(arguments, reason):
    with pytest.raises(kw.Error, match=reason):
        kw.register_dtype(*arguments)
    assert kw.dtype_info(OTHER) is None
