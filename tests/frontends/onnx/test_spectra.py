"""DFT, STFT and MelWeightMatrix. ONNX's node cases and the peers' tests cover ordinary calls."""

import numpy as np
import pytest
from onnx_graphs import assert_agrees, normal, one_node

import kernelwise as kw

HANN = np.hanning(21)[:20].astype("f4")


def run(op, x, *weights, **attributes):
    return kw.load_onnx(one_node(op, x, *weights, opset=20, **attributes)).run(None, {"x": x})[0]


def by_definition(signal):
    """Along the last axis, with the parts as a new one."""
    count = signal.shape[-1]
    result = signal @ np.exp(-2j * np.pi * np.outer(*[range(count)] * 2) / count)
    return np.stack([result.real, result.imag], -1)


@pytest.mark.parametrize(("dtype", "bound"), [("f2", 1e-3), ("f4", 1e-6), ("f8", 1e-13)])
def test_a_complex_signal_in_each_dtype(dtype, bound):
    x, window = normal(2, 31, 2).astype(dtype), HANN.astype(dtype)
    signal = x.astype("f8") @ [1, 1j]
    assert_agrees(run("DFT", x), by_definition(signal).astype(dtype), bound)
    frames = np.stack([signal[:, at : at + 20] * window for at in (0, 5, 10)], 1)
    assert_agrees(run("STFT", x, 5, window, onesided=0), by_definition(frames).astype(dtype), bound)


def test_phases_are_finite_where_the_signal_is_nearly_constant():
    x = np.float32(-0.07) + np.round(normal(1, 5000, 1)) * np.float32(2**-27)
    real, imaginary = np.moveaxis(run("STFT", x, 5, HANN), -1, 0)
    assert (real != 0).all()
    assert (real[..., 0] < 0).all() and (imaginary[..., 0] > 0).all()


@pytest.mark.parametrize(
    ("op", "shape", "weights", "attributes", "fault"),
    [
        ("DFT", (2, 8, 3), (), {}, "a last one of 1 or 2"),
        ("DFT", (2, 8, 1), (0,), {}, "dft_length must be at least 1"),
        ("DFT", (2, 8, 1), (None, -1), {}, "axis -1 is not"),
        ("DFT", (2, 8, 1), (None, 2), {}, "axis 2 is not"),
        ("DFT", (2, 8, 2), (), {"onesided": 1}, "needs a real signal"),
        ("DFT", (2, 8, 1), (), {"onesided": 1, "inverse": 1}, "needs a complex signal"),
        ("STFT", (1, 19, 1), (5, HANN), {}, "longer than the signal"),
        ("STFT", (1, 40, 1), (0, HANN), {}, "frame_step must be at least 1"),
        ("STFT", (1, 40, 1), ([5, 5], HANN), {}, "frame_step must be one number"),
        ("STFT", (1, 40, 1), (5, HANN, 16), {}, r"must have shape \(16,\)"),
    ],
)
def test_bad_input_names_the_node(op, shape, weights, attributes, fault):
    with pytest.raises(kw.ModelError, match=f"{op} node.*{fault}"):
        run(op, normal(*shape), *weights, **attributes)


@pytest.mark.parametrize("edges", [(-1, 4000), (300, 200), (0, 9000), (0, np.nan)])
def test_mel_edges_must_lie_in_the_spectrum(edges):
    with pytest.raises(kw.ModelError, match="within the spectrum"):
        run("MelWeightMatrix", np.array(8), 64, 16000, *np.float32(edges))
