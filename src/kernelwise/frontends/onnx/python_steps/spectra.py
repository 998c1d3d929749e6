"""Fourier transforms, by NumPy's FFT."""

from __future__ import annotations

import numpy as np


def _integer(name: str, value: np.ndarray, least: int | None = 1) -> int:
    if value.size != 1:
        raise ValueError(f"{name} must be one number, not of shape {value.shape}")
    number = int(value.item())
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def _signal(x: np.ndarray) -> np.ndarray:
    """ONNX gives a signal a last axis of 1 if it is real, and of 2 if it is complex."""
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ValueError(f"a signal needs an axis and then a last one of 1 or 2, not {x.shape}")
    dtype = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
    if x.shape[-1] == 1:
        return x[..., 0].astype(dtype, copy=False)
    return np.ascontiguousarray(x, dtype).view(f"c{2 * dtype.itemsize}")[..., 0]


def _as_outputs(result: np.ndarray) -> tuple[np.ndarray]:
    """The reverse of `_signal`."""
    return (np.ascontiguousarray(result)[..., None].view(result.real.dtype),)


def _forward(signal: np.ndarray, length: int, axis: int, onesided: bool) -> tuple[np.ndarray]:
    if onesided and signal.dtype.kind == "c":
        raise ValueError("a onesided transform needs a real signal")
    return _as_outputs((np.fft.rfft if onesided else np.fft.fft)(signal, length, axis))


def dft(
    x: np.ndarray,
    length: np.ndarray | None = None,
    axis: np.ndarray | None = None,
    *,
    default_axis: int,
    inverse: bool,
    onesided: bool,
) -> tuple[np.ndarray]:
    signal, along = _signal(x), default_axis if axis is None else _integer("axis", axis, None)
    if along == -1 or not -x.ndim <= along < signal.ndim:
        raise ValueError(f"axis {along} is not one of the signal's, in shape {x.shape}")
    along %= x.ndim
    default = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    count = _integer("dft_length", np.array(default) if length is None else length)
    if not inverse:
        return _forward(signal, count, along, onesided)
    if onesided and signal.dtype.kind != "c":
        raise ValueError("a onesided inverse transform needs a complex signal")
    return _as_outputs((np.fft.irfft if onesided else np.fft.ifft)(signal, count, along))


def stft(
    x: np.ndarray,
    step: np.ndarray,
    window: np.ndarray | None = None,
    length: np.ndarray | None = None,
    *,
    onesided: bool,
) -> tuple[np.ndarray]:
    if x.ndim not in (2, 3):
        raise ValueError(f"the signal must be (batch, length, 1 or 2), not {x.shape}")
    signal = _signal(x if x.ndim == 3 else x[..., None])  # PyTorch leaves the last axis out
    default = signal.shape[1] if window is None else window.size
    count = _integer("frame_length", np.array(default) if length is None else length)
    if window is not None and window.shape != (count,):
        raise ValueError(f"the window must have shape {(count,)}, not {window.shape}")
    if count > signal.shape[1]:
        raise ValueError(f"a frame of {count} is longer than the signal, of {signal.shape[1]}")
    # In float32 a nearly constant frame's high bins often cancel to exactly 0. Models take a bin's
    # phase from the quotient of its parts, which would then be NaN.
    wide = signal.astype(np.result_type(signal, np.float64))
    frames = np.lib.stride_tricks.sliding_window_view(wide, count, axis=1)
    frames = frames[:, :: _integer("frame_step", step)]
    if window is not None:
        frames = frames * window.astype(np.float64)
    (spectra,) = _forward(frames, count, -1, onesided)
    if count & (count - 1) and signal.dtype.kind == "f":
        # Exported models take an exact 0 here to mean a phase of -pi, where PyTorch has +pi. At
        # these lengths ONNX Runtime's rounding error has the sign that gives +pi, so ours has too.
        spectra[:, :, 0, 1] = spectra[:, :, 0, 0] * -(2.0**-60)
    return (spectra.astype(signal.real.dtype, copy=False),)
