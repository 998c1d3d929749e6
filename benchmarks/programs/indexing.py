"""Masks, gathers by index arrays, counts and running sums."""

import numpy as np

from .declare import program


def clustered_points(rng):
    n, k, d = 12_000, 10, 3
    centres = rng.uniform(-5, 5, (k, d))
    points = centres[rng.integers(0, k, n)] + rng.standard_normal((n, d))
    return points, points[:k].copy(), 8


@program(clustered_points)
def k_means(points, centres, rounds):
    """Move the centres in place by Lloyd's algorithm, and give the labels and the inertia."""
    k, d = centres.shape
    for _ in range(rounds):
        labels = np.argmin(((points[:, None] - centres) ** 2).sum(axis=2), axis=1)
        counts = np.bincount(labels, minlength=k)
        used = counts > 0
        for axis in range(d):
            sums = np.bincount(labels, weights=points[:, axis], minlength=k)
            centres[used, axis] = sums[used] / counts[used]
    inertia = np.sum((points - centres[labels]) ** 2)
    return centres, labels, inertia


def two_beams(rng):
    n, length = 100_000, 32.0
    v = rng.choice([-1.0, 1.0], n) + rng.normal(0, 0.1, n)
    return rng.uniform(0, length, n), v, length, 256, 15


@program(two_beams)
def particle_in_cell(x, v, length, cells, steps, dt=0.1):
    """Push the electrons of a periodic one-dimensional plasma in place through their own field."""
    dx = length / cells
    for _ in range(steps):
        left = np.floor(x / dx).astype(int)
        fraction = x / dx - left
        right = (left + 1) % cells
        density = np.bincount(left, weights=1 - fraction, minlength=cells)
        density += np.bincount(right, weights=fraction, minlength=cells)
        charge = 1 - density * cells / x.size
        field = (np.cumsum(charge) - 0.5 * charge) * dx
        field -= field.mean()
        v -= dt * (field[left] * (1 - fraction) + field[right] * fraction)
        x += dt * v
        x[x < 0] += length
        x[x >= length] -= length
    return x, v, field


def detector_frame(rng):
    frame = rng.gamma(4.0, 300.0, (1200, 1400))
    frame[rng.random(frame.shape) < 0.02] = -999.0
    return (frame,)


@program(detector_frame)
def equalise_histogram(frame, bins=256, saturation=4096.0):
    """Repair a frame's dead and saturated pixels in place, then equalise its histogram."""
    dead = frame < 0
    frame[frame > saturation] = saturation
    frame[dead] = frame[~dead].mean()
    counts, _ = np.histogram(frame, bins=bins, range=(0, saturation))
    cdf = np.cumsum(counts) / frame.size
    level = np.minimum((frame * (bins / saturation)).astype(np.intp), bins - 1)
    return frame, cdf[level], counts
