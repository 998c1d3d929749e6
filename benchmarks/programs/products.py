"""Products of vectors, matrices and tensors."""

import numpy as np

from .declare import program


def regression(rng):
    m, n = 4000, 1200
    A = rng.standard_normal((m, n)) / np.sqrt(m)
    return A, A @ rng.uniform(1, 2, n) + rng.normal(0, 0.01, m)


@program(regression)
def ridge_by_conjugate_gradients(A, b, damping=0.1, tol=1e-6, max_iterations=100):
    """Solve damped normal equations by conjugate gradients, never forming A.T @ A."""
    x = np.zeros(A.shape[1])
    r = A.T @ b
    p = r.copy()
    rr = np.dot(r, r)
    target = tol**2 * rr
    for _ in range(max_iterations):
        q = A.T @ (A @ p) + damping * p
        step = rr / np.dot(p, q)
        x += step * p
        r -= step * q
        rr, previous = np.dot(r, r), rr
        if rr < target:
            break
        p = r + (rr / previous) * p
    return x


def observations(rng):
    count, n = 500, 160
    X = rng.standard_normal((count, n))
    return X, X @ rng.uniform(1, 2, n) + rng.normal(0, 0.1, count)


@program(observations)
def recursive_least_squares(X, y, forgetting=0.999):
    """Fit a linear model an observation at a time, with rank-one updates of its covariance."""
    n = X.shape[1]
    w = np.zeros(n)
    P = np.eye(n)
    errors = np.zeros(len(y))
    for t, x in enumerate(X):
        Px = P.dot(x)
        gain = Px / (forgetting + x.dot(Px))
        errors[t] = y[t] - w.dot(x)
        w += gain * errors[t]
        P = (P - np.outer(gain, Px)) / forgetting
    return w, P, errors


def repulsion_integrals(rng):
    n = 36
    orbitals, _ = np.linalg.qr(rng.standard_normal((n, n)))
    return rng.uniform(0, 1, (n, n, n, n)), orbitals, 10


@program(repulsion_integrals)
def orbital_integrals(eri, C, occupied):
    """The two-electron part of a Fock matrix, its energy, and integrals in the orbital basis."""
    density = 2 * C[:, :occupied] @ C[:, :occupied].T
    coulomb = np.einsum("pqrs,rs->pq", eri, density)
    exchange = np.einsum("prqs,rs->pq", eri, density)
    fock = coulomb - 0.5 * exchange
    energy = 0.5 * np.einsum("pq,pq", density, fock)
    transformed = eri
    for _ in range(4):
        transformed = np.tensordot(transformed, C, axes=(0, 0))
    return fock, energy, transformed
