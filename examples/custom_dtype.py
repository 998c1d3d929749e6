"""Two dtypes that NumPy's ufuncs do not know get every elementwise op as generated, fused code."""

import ml_dtypes
import numpy as np

import kernelwise as kw

# Fixed point: 8 bits on each side of the binary point. A float cast to an integer saturates.
q8_8 = kw.register_dtype(
    "q8_8",
    np.dtype([("q8_8", "int16")]),
    decode=lambda bits: bits.view("int16").astype("float32") / 256,
    encode=lambda value: kw.rint(value * 256).astype("int16"),
).dtype


def decode_e5m2(bits):
    """It is the upper byte of a float16."""
    return (bits.astype("uint16") << 8).view("float16").astype("float32")


def encode_e5m2(value):
    """Round to the nearest, ties to even. Beyond the largest value comes infinity."""
    bits = value.view("uint32")
    size = bits & 0x7FFFFFFF
    rounded = size + 0xFFFFF + ((size >> 21) & 1)
    normal = kw.minimum((rounded - (112 << 23)) >> 21, 0x7C)
    subnormal = kw.rint(kw.abs(value) * 2.0**16).astype("uint32")
    code = kw.where(size > 0x7F800000, 0x7E, kw.where(size < 113 << 23, subnormal, normal))
    return code | (bits >> 24) & 0x80


float8 = kw.register_dtype("float8_e5m2", ml_dtypes.float8_e5m2, decode_e5m2, encode_e5m2).dtype


@kw.jit
def layer(x, gain):
    return kw.relu(x * gain + 0.5)


def show_fixed_point():
    x = kw.astype(np.linspace(-100, 100, 100_001), q8_8)
    gain = kw.astype(np.full(x.shape, 1.5), q8_8)
    print(kw.explain(layer, x, gain), end="\n\n")

    product = np.rint(x.view("int16") * 1.5).clip(-32768, 32767)
    np.testing.assert_array_equal(layer(x, gain).view("int16"), (product + 128).clip(0, 32767))


def show_float8():
    every = np.arange(256, dtype="uint8").view(float8)
    x, gain = every[:, None], every[None, :]
    print(kw.explain(layer, x, gain))

    # Each step rounds to float8, fused or not.
    with np.errstate(all="ignore"):
        expected = np.maximum((x * gain + float8.type(0.5)).astype("float32"), 0)
    np.testing.assert_array_equal(kw.astype(layer(x, gain), "float32"), expected)


if __name__ == "__main__":
    show_fixed_point()
    show_float8()
