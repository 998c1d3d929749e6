"""Calls of linalg, fft, sort and logsumexp, with array arithmetic between them."""

import numpy as np
from scipy.special import logsumexp

from .declare import program


def binary_alloy(rng):
    return rng.uniform(-0.5, 0.5, (192, 192)), 40


@program(binary_alloy)
def spectral_phase_field(u, steps, dt=0.05, width=1.5):
    """Evolve the Allen-Cahn equation, reacting in real space and diffusing in Fourier space."""
    ny, nx = u.shape
    ky = 2 * np.pi * np.fft.fftfreq(ny)
    kx = 2 * np.pi * np.fft.rfftfreq(nx)
    decay = np.exp(-dt * width**2 * (kx[None, :] ** 2 + ky[:, None] ** 2))
    growth = np.exp(2 * dt)
    for _ in range(steps):
        u = u * np.sqrt(growth / (1 + (growth - 1) * u**2))
        u = np.fft.irfft2(np.fft.rfft2(u) * decay, s=u.shape)
    return u, np.mean((1 - u**2) ** 2) / 4


def trial_outcomes(rng):
    n, d, draws = 500, 12, 1000
    X = rng.standard_normal((n, d))
    chance = 1 / (1 + np.exp(-X @ rng.normal(0, 0.4, d)))
    return X, (rng.random(n) < chance).astype(float), rng.standard_normal((draws, d))


@program(trial_outcomes)
def bayesian_logistic_fit(X, y, noise, prior_precision=1.0, newton_steps=8):
    """Find a posterior's mode by Newton's method, and score draws from its Laplace fit."""
    d = X.shape[1]
    w = np.zeros(d)
    for _ in range(newton_steps):
        p = 1 / (1 + np.exp(-X @ w))
        hessian = (X.T * (p * (1 - p))) @ X + prior_precision * np.eye(d)
        w += np.linalg.solve(hessian, X.T @ (y - p) - prior_precision * w)
    draws = w + noise @ np.linalg.cholesky(np.linalg.inv(hessian)).T
    logits = draws @ X.T
    log_likelihood = y * logits - np.log1p(np.exp(logits))
    score = np.sum(logsumexp(log_likelihood, axis=0) - np.log(len(draws)))
    ordered = np.sort(draws, axis=0)
    tail = len(draws) // 40
    return w, score, ordered[tail], ordered[-tail - 1]
