"""Loops whose slices depend on the loop variable."""

import math

import numpy as np

from .declare import program


def covariance(rng):
    n = 200
    samples = rng.standard_normal((n, n))
    return (samples @ samples.T / n + np.eye(n),)


@program(covariance)
def cholesky_by_rows(A):
    """The lower Cholesky factor, an entry at a time from dot products of partial rows."""
    n = len(A)
    L = np.zeros((n, n))
    for i in range(n):
        for j in range(i):
            L[i, j] = (A[i, j] - np.dot(L[i, :j], L[j, :j])) / L[j, j]
        L[i, i] = math.sqrt(A[i, i] - np.sum(L[i, :i] ** 2))
    return L


def shuffled_dominant_matrix(rng):
    n = 200
    return (rng.permutation(rng.uniform(-1, 1, (n, n)) + n * np.eye(n)),)


@program(shuffled_dominant_matrix)
def lu_by_rows(A):
    """Factorise in place by row operations with partial pivoting, and give the rows' order."""
    n = A.shape[0]
    order = np.arange(n)
    for k in range(n - 1):
        pivot = k + np.argmax(np.abs(A[k:, k]))
        if pivot != k:
            A[[k, pivot]] = A[[pivot, k]]
            order[k], order[pivot] = order[pivot], order[k]
        for i in range(k + 1, n):
            A[i, k] /= A[k, k]
            A[i, k + 1 :] -= A[i, k] * A[k, k + 1 :]
    return A, order


def tall_matrix(rng):
    return (rng.standard_normal((600, 120)),)


@program(tall_matrix)
def gram_schmidt(A):
    """QR factors by modified Gram-Schmidt, a column at a time."""
    m, n = A.shape
    Q = np.zeros((m, n))
    R = np.zeros((n, n))
    for j in range(n):
        v = A[:, j].copy()
        for i in range(j):
            R[i, j] = Q[:, i] @ v
            v -= R[i, j] * Q[:, i]
        R[j, j] = np.linalg.norm(v)
        Q[:, j] = v / R[j, j]
    return Q, R


def forward_substitute(L, b):
    y = np.zeros_like(b)
    for i in range(len(b)):
        y[i] = (b[i] - L[i, :i] @ y[:i]) / L[i, i]
    return y


def back_substitute(U, y):
    x = np.zeros_like(y)
    for i in reversed(range(len(y))):
        x[i] = (y[i] - U[i, i + 1 :] @ x[i + 1 :]) / U[i, i]
    return x


def factors_and_loads(rng):
    n = 1000
    L = np.tril(rng.uniform(-1, 1, (n, n)), -1) / n + np.diag(rng.uniform(1, 2, n))
    U = np.triu(rng.uniform(-1, 1, (n, n)), 1) / n + np.diag(rng.uniform(1, 2, n))
    return L, U, rng.standard_normal((8, n))


@program(factors_and_loads)
def triangular_solves(L, U, loads):
    """Solve L U x = b for each row b of the loads, by forward and back substitution."""
    solutions = np.empty(loads.shape)
    for case, b in enumerate(loads):
        solutions[case] = back_substitute(U, forward_substitute(L, b))
    return solutions


def images_and_filters(rng):
    images = rng.standard_normal((8, 32, 32, 6), dtype=np.float32)
    filters = rng.standard_normal((5, 5, 6, 12), dtype=np.float32) / 12
    return images, filters, rng.standard_normal(12, dtype=np.float32)


@program(images_and_filters)
def convolution_by_positions(images, filters, bias, stride=1):
    """A float32 convolution layer with ReLU, as a loop over the output's positions."""
    batch, height, width, _ = images.shape
    kh, kw, _, features = filters.shape
    out_h = (height - kh) // stride + 1
    out_w = (width - kw) // stride + 1
    out = np.zeros((batch, out_h, out_w, features), dtype=images.dtype)
    for y in range(out_h):
        for x in range(out_w):
            top, left = y * stride, x * stride
            patch = images[:, top : top + kh, left : left + kw, :]
            out[:, y, x, :] = (patch[..., None] * filters).sum(axis=(1, 2, 3))
    return np.maximum(out + bias, 0)


def soil_columns(rng):
    levels, columns = 120, 800
    return rng.uniform(270, 300, (levels, columns)), rng.uniform(0.2, 2, (levels - 1, columns)), 20


@program(soil_columns)
def implicit_diffusion(T, conductance, steps, dt=0.5):
    """Diffuse many columns in place by backward Euler, with the Thomas algorithm down levels."""
    nz = T.shape[0]
    lower = np.zeros(T.shape)
    upper = np.zeros(T.shape)
    lower[1:] = -dt * conductance
    upper[:-1] = -dt * conductance
    diagonal = 1 - lower - upper
    c = np.empty_like(T)
    d = np.empty_like(T)
    for _ in range(steps):
        c[0] = upper[0] / diagonal[0]
        d[0] = T[0] / diagonal[0]
        for k in range(1, nz):
            denominator = diagonal[k] - lower[k] * c[k - 1]
            c[k] = upper[k] / denominator
            d[k] = (T[k] - lower[k] * d[k - 1]) / denominator
        T[-1] = d[-1]
        for k in range(nz - 2, -1, -1):
            T[k] = d[k] - c[k] * T[k + 1]
    return T
