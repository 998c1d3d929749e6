"""Stencils that assign to slices in a loop over time."""

import math

import numpy as np

from .declare import program

GRAVITY = 9.81


def plucked_string(rng):
    x = np.linspace(0, 1, 8000)
    shape = sum(rng.normal() / k * np.sin(k * np.pi * x) for k in range(1, 9))
    return shape, 1500


@program(plucked_string)
def wave_1d(u0, steps, courant=0.9):
    """Vibrate a string with fixed ends, rotating three buffers."""
    c2 = courant**2
    u_old = u0.copy()
    u = u0.copy()
    u_new = np.zeros_like(u0)
    for _ in range(steps):
        u_new[1:-1] = 2 * u[1:-1] - u_old[1:-1] + c2 * (u[2:] - 2 * u[1:-1] + u[:-2])
        u_new[0] = u_new[-1] = 0.0
        u_old, u, u_new = u, u_new, u_old
    return u


def basin(rng):
    n = 200
    params = {"dx": 100.0, "dy": 120.0, "depth": 40.0, "drag": 1e-3, "steps": 100}
    return rng.normal(0, 0.1, (n, n)), params


@program(basin)
def shallow_water(eta, params):
    """Slosh a closed basin on a staggered grid, changing its surface in place."""
    dx, dy, depth = params["dx"], params["dy"], params["depth"]
    dt = 0.5 * min(dx, dy) / math.sqrt(GRAVITY * depth)
    ny, nx = eta.shape
    u = np.zeros((ny, nx + 1))
    v = np.zeros((ny + 1, nx))
    gauge = np.zeros(params["steps"])
    for t in range(params["steps"]):
        u[:, 1:-1] -= GRAVITY * dt / dx * (eta[:, 1:] - eta[:, :-1])
        v[1:-1, :] -= GRAVITY * dt / dy * (eta[1:, :] - eta[:-1, :])
        u *= 1 - params["drag"] * dt
        v *= 1 - params["drag"] * dt
        eta -= depth * dt * ((u[:, 1:] - u[:, :-1]) / dx + (v[1:, :] - v[:-1, :]) / dy)
        gauge[t] = eta[ny // 2, nx // 2]
    return eta, u, v, gauge


def laplacian(f):
    return f[:-2, 1:-1] + f[2:, 1:-1] + f[1:-1, :-2] + f[1:-1, 2:] - 4 * f[1:-1, 1:-1]


def wrap_edges(f):
    f[0, :] = f[-2, :]
    f[-1, :] = f[1, :]
    f[:, 0] = f[:, -2]
    f[:, -1] = f[:, 1]


def reactants(rng):
    shape = (194, 194)
    return rng.uniform(0.4, 0.6, shape), rng.uniform(0.2, 0.3, shape), (0.16, 0.08, 0.04, 0.06), 80


@program(reactants)
def reaction_diffusion(U, V, rates, steps):
    """Run the Gray-Scott model in place, through views of the inside of a periodic grid."""
    Du, Dv, feed, kill = rates
    u, v = U[1:-1, 1:-1], V[1:-1, 1:-1]
    for _ in range(steps):
        wrap_edges(U)
        wrap_edges(V)
        reaction = u * v * v
        du = Du * laplacian(U) - reaction + feed * (1 - u)
        dv = Dv * laplacian(V) + reaction - (feed + kill) * v
        u += du
        v += dv
    return U, V


def hot_block(rng):
    return rng.uniform(280, 360, (64, 64, 64)), 20


@program(hot_block)
def heat_3d(T0, steps, alpha=1.2e-4, h=0.01):
    """Conduct heat through a block whose faces are held fixed, swapping two buffers."""
    dt = h * h / (8 * alpha)
    r = alpha * dt / h**2
    T = T0.copy()
    T_next = T0.copy()
    for _ in range(steps):
        T_next[1:-1, 1:-1, 1:-1] = T[1:-1, 1:-1, 1:-1] + r * (
            T[2:, 1:-1, 1:-1]
            + T[:-2, 1:-1, 1:-1]
            + T[1:-1, 2:, 1:-1]
            + T[1:-1, :-2, 1:-1]
            + T[1:-1, 1:-1, 2:]
            + T[1:-1, 1:-1, :-2]
            - 6 * T[1:-1, 1:-1, 1:-1]
        )
        T, T_next = T_next, T
    return T


def soup(rng):
    return (rng.random((400, 400)) < 0.35).astype(np.uint8), 100


@program(soup)
def game_of_life(board, generations):
    """Play Life on a torus, counting neighbours with roll and the population as it goes."""
    population = []
    for _ in range(generations):
        neighbours = np.zeros_like(board)
        for di in (-1, 0, 1):
            for dj in (-1, 0, 1):
                if di != 0 or dj != 0:
                    neighbours += np.roll(board, (di, dj), axis=(0, 1))
        board = ((neighbours == 3) | ((board == 1) & (neighbours == 2))).astype(np.uint8)
        population.append(np.count_nonzero(board))
    return board, np.array(population)


def divergence_field(rng):
    n = 128
    return np.zeros((n, n)), rng.normal(0, 100, (n, n)), 1 / (n - 1), 1.5 / (n - 1)


@program(divergence_field)
def pressure_solver(p, b, dx, dy, tol=2e-3, max_iterations=5000):
    """Relax a Poisson equation in place by Jacobi sweeps while the relative change is large."""
    residual = 1.0
    iterations = 0
    while residual > tol and iterations < max_iterations:
        old = p.copy()
        p[1:-1, 1:-1] = (
            (old[1:-1, 2:] + old[1:-1, :-2]) * dy**2
            + (old[2:, 1:-1] + old[:-2, 1:-1]) * dx**2
            - b[1:-1, 1:-1] * dx**2 * dy**2
        ) / (2 * (dx**2 + dy**2))
        p[:, 0] = p[:, 1]  # three walls; the last row stays open at its given pressure
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        residual = np.sqrt(np.sum((p - old) ** 2) / np.sum(p**2))
        iterations += 1
    return p, residual, iterations
