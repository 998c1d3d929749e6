"""Loops over single elements, with branches."""

import math

import numpy as np

from .declare import program

CRC_POLYNOMIAL = 0xEDB88320
GRAVITY = 9.81
SCALE_HEIGHT = 8500.0


def two_genes(rng):
    return rng.integers(0, 4, 220, dtype=np.uint8), rng.integers(0, 4, 240, dtype=np.uint8)


@program(two_genes)
def edit_distance(a, b):
    """The Levenshtein distance between two sequences, from the full table."""
    n, m = len(a), len(b)
    D = np.zeros((n + 1, m + 1), dtype=int)
    D[:, 0] = np.arange(n + 1)
    D[0, :] = np.arange(m + 1)
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            if a[i - 1] == b[j - 1]:
                D[i, j] = D[i - 1, j - 1]
            else:
                D[i, j] = 1 + min(D[i - 1, j], D[i, j - 1], D[i - 1, j - 1])
    return D[n, m]


def packet(rng):
    return (rng.integers(0, 256, 40_000, dtype=np.uint8),)


@program(packet)
def crc32(data):
    """The CRC-32 of an array of bytes, a bit at a time."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= int(byte)
        for _ in range(8):
            if crc & 1:
                crc = (crc >> 1) ^ CRC_POLYNOMIAL
            else:
                crc >>= 1
    return crc ^ 0xFFFFFFFF


def electrodes(rng):
    n = 32
    fixed = rng.random((n, n)) < 0.08
    return np.where(fixed, rng.uniform(1, 5, (n, n)), 0.0), fixed


@program(electrodes)
def gauss_seidel(phi, fixed, omega=1.5, tol=1e-4, max_sweeps=200):
    """Over-relax a potential in place around fixed points, until a sweep changes little."""
    rows, cols = phi.shape
    sweeps = 0
    while sweeps < max_sweeps:
        sweeps += 1
        largest = 0.0
        for i in range(1, rows - 1):
            for j in range(1, cols - 1):
                if fixed[i, j]:
                    continue
                mean = 0.25 * (phi[i - 1, j] + phi[i + 1, j] + phi[i, j - 1] + phi[i, j + 1])
                change = omega * (mean - phi[i, j])
                phi[i, j] += change
                largest = max(largest, abs(change))
        if largest < tol:
            break
    return phi, sweeps


def sparse_matrix_and_vector(rng):
    n = 10_000
    indptr = np.concatenate([[0], np.cumsum(rng.integers(0, 21, n))]).astype(np.int32)
    indices = rng.integers(0, n, indptr[-1], dtype=np.int32)
    return (rng.uniform(0.1, 1, indptr[-1]), indices, indptr), rng.uniform(0.1, 1, n)


@program(sparse_matrix_and_vector)
def csr_product(matrix, x):
    """Multiply a matrix in compressed sparse rows by a vector."""
    values, indices, indptr = matrix
    y = np.zeros(len(indptr) - 1)
    for row in range(y.size):
        for k in range(indptr[row], indptr[row + 1]):
            y[row] += values[k] * x[indices[k]]
    return y


def drag_per_metre(height, drag):
    return drag * math.exp(-height / SCALE_HEIGHT)


def launches(rng):
    n = 40
    return rng.uniform(100, 300, n), rng.uniform(20, 70, n), 4e-4


@program(launches)
def projectile_ranges(speeds, angles, drag, dt=0.02):
    """Fly each shot through thinning air until it lands, giving its range and its peak."""
    ranges = []
    peaks = np.zeros(len(speeds))
    for shot, (speed, angle) in enumerate(zip(speeds, angles, strict=True)):
        vx = speed * math.cos(math.radians(angle))
        vy = speed * math.sin(math.radians(angle))
        x = y = 0.0
        while y >= 0:
            slowing = drag_per_metre(y, drag) * math.hypot(vx, vy)
            vx -= slowing * vx * dt
            vy -= (GRAVITY + slowing * vy) * dt
            x += vx * dt
            y += vy * dt
            if y > peaks[shot]:
                peaks[shot] = y
        ranges.append(x - y * vx / vy)  # back along the last step to the ground
    return np.array(ranges), peaks
