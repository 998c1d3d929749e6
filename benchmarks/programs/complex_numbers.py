"""Programs on complex numbers."""

import numpy as np

from .declare import program


def window_on_the_plane(rng):
    left, bottom = rng.uniform(-2.1, -2.0), rng.uniform(-1.3, -1.2)
    return (left, left + 2.7, bottom, bottom + 2.5), 400, 300


@program(window_on_the_plane)
def mandelbrot(extent, width, height, max_iterations=60):
    """Count the iterations that each point of a grid takes to escape."""
    xmin, xmax, ymin, ymax = extent
    c = np.linspace(xmin, xmax, width) + 1j * np.linspace(ymin, ymax, height)[:, None]
    z = np.zeros_like(c)
    counts = np.zeros(c.shape, dtype=int)
    for _ in range(max_iterations):
        inside = np.abs(z) <= 2
        z[inside] = z[inside] ** 2 + c[inside]
        counts += inside
    return counts


def bit_reversed(n):
    index = np.arange(n)
    result = np.zeros(n, dtype=int)
    for _ in range(n.bit_length() - 1):
        result = (result << 1) | (index & 1)
        index >>= 1
    return result


def complex_signal(rng):
    n = 2**18
    return (rng.standard_normal(n) + 1j * rng.standard_normal(n),)


@program(complex_signal)
def fft_butterflies(signal):
    """A radix-2 Fourier transform, doing each stage's butterflies at once through a view."""
    n = len(signal)
    spectrum = signal[bit_reversed(n)]
    size = 2
    while size <= n:
        half = size // 2
        twiddle = np.exp(-2j * np.pi * np.arange(half) / size)
        blocks = spectrum.reshape(-1, size)
        odd = blocks[:, half:] * twiddle
        blocks[:, half:] = blocks[:, :half] - odd
        blocks[:, :half] += odd
        size *= 2
    return spectrum
