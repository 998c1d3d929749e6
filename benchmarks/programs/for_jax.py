"""The programs as a user of JAX would adapt them: they return JAX arrays and change no argument."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import jit, lax
from jax.scipy.special import erf, logsumexp

from .broadcasts import SOFTENING, G
from .element_loops import CRC_POLYNOMIAL, SCALE_HEIGHT
from .stencils import GRAVITY, laplacian
from .ufunc_chains import D65_WHITE, EARTH_RADIUS_KM

jax.config.update("jax_enable_x64", True)

ADAPTED: dict[str, Callable] = {}


def adapted(function: Callable) -> Callable:
    ADAPTED[function.__name__] = function
    return function


# Chains of ufuncs


def normal_cdf(x):
    return 0.5 * (1 + erf(x / math.sqrt(2)))


@adapted
@jit
def option_prices(S, K, T, sigma, r=0.03):
    """Black-Scholes prices by the plain array code."""
    d1 = (jnp.log(S / K) + (r + sigma**2 / 2) * T) / (sigma * jnp.sqrt(T))
    d2 = d1 - sigma * jnp.sqrt(T)
    discounted = K * jnp.exp(-r * T)
    call = S * normal_cdf(d1) - discounted * normal_cdf(d2)
    put = call - S + discounted
    vega = S * jnp.sqrt(T) * jnp.exp(-0.5 * d1**2) / math.sqrt(2 * math.pi)
    return call, put, vega


@adapted
@jit
def great_circle(lat1, lon1, lat2, lon2):
    """Distances and bearings by the plain array code."""
    phi1, phi2 = jnp.radians(lat1), jnp.radians(lat2)
    dlon = jnp.radians(lon2 - lon1)
    h = jnp.sin((phi2 - phi1) / 2) ** 2 + jnp.cos(phi1) * jnp.cos(phi2) * jnp.sin(dlon / 2) ** 2
    distance = 2 * EARTH_RADIUS_KM * jnp.arcsin(jnp.sqrt(h))
    east = jnp.sin(dlon) * jnp.cos(phi2)
    north = jnp.cos(phi1) * jnp.sin(phi2) - jnp.sin(phi1) * jnp.cos(phi2) * jnp.cos(dlon)
    bearing = jnp.degrees(jnp.arctan2(east, north)) % 360
    return distance, bearing


def lab_curve(t):
    delta = 6 / 29
    return jnp.where(t > delta**3, jnp.cbrt(t), t / (3 * delta**2) + 4 / 29)


@adapted
@jit
def srgb_to_lab(image):
    """CIELAB by the plain array code."""
    rgb = image.astype(jnp.float32) / 255
    rgb = jnp.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    r, g, b = rgb[..., 0], rgb[..., 1], rgb[..., 2]
    xn, yn, zn = D65_WHITE
    fx = lab_curve((0.4124 * r + 0.3576 * g + 0.1805 * b) / xn)
    fy = lab_curve((0.2126 * r + 0.7152 * g + 0.0722 * b) / yn)
    fz = lab_curve((0.0193 * r + 0.1192 * g + 0.9505 * b) / zn)
    return jnp.stack([116 * fy - 16, 500 * (fx - fy), 200 * (fy - fz)], axis=-1) / 100


# Broadcast, then reduce


@adapted
@jit
def soft_neighbours(queries, points, temperature=0.5):
    """Distances by the plain array code, and JAX's own softmax."""
    diff = queries[:, None, :] - points[None, :, :]
    distances = jnp.sqrt((diff**2).sum(axis=-1))
    return distances, jax.nn.softmax(-distances / temperature)


@adapted
@jit
def mixture_e_step(X, model):
    """The E step by the plain array code."""
    mu, var = model["means"], model["variances"]
    log_p = -0.5 * jnp.sum((X[:, None] - mu) ** 2 / var + jnp.log(2 * jnp.pi * var), axis=2)
    log_p += jnp.log(model["weights"])
    top = jnp.max(log_p, axis=1, keepdims=True)
    resp = jnp.exp(log_p - top)
    total = jnp.sum(resp, axis=1, keepdims=True)
    return resp / total, jnp.mean(top + jnp.log(total))


def accelerations(pos, mass):
    d = pos[None, :, :] - pos[:, None, :]
    inv_r3 = lax.rsqrt(jnp.sum(d * d, axis=2) + SOFTENING**2) ** 3
    return G * jnp.sum(d * (mass * inv_r3)[:, :, None], axis=1)


@adapted
@partial(jit, static_argnames="steps")
def n_body(pos, vel, mass, dt, steps):
    """Leapfrog as a scan over steps."""

    def step(state, _):
        pos, vel, acc = state
        vel += 0.5 * dt * acc
        pos += dt * vel
        acc = accelerations(pos, mass)
        vel += 0.5 * dt * acc
        return (pos, vel, acc), 0.5 * jnp.sum(mass[:, None] * vel**2)

    (pos, vel, _), kinetic = lax.scan(step, (pos, vel, accelerations(pos, mass)), length=steps)
    return pos, vel, kinetic


@adapted
@jit
def climate_anomalies(temperature, latitude):
    """Anomalies by the plain array code."""
    months, nlat, nlon = temperature.shape
    by_year = temperature.reshape(months // 12, 12, nlat, nlon)
    normal = jnp.nanmean(by_year, axis=0)
    spread = jnp.nanstd(by_year, axis=0)
    z = ((by_year - normal) / spread).reshape(months, nlat, nlon)
    area = jnp.cos(jnp.deg2rad(latitude))[:, None]
    index = jnp.nansum(z * area, axis=(1, 2)) / jnp.sum(~jnp.isnan(z) * area, axis=(1, 2))
    return index, normal, spread


# Stencils


@adapted
@jit
def wave_1d(u0, steps, courant=0.9):
    """The string as a loop that carries two time levels."""

    def step(_, state):
        u_old, u = state
        inside = 2 * u[1:-1] - u_old[1:-1] + courant**2 * (u[2:] - 2 * u[1:-1] + u[:-2])
        return u, jnp.pad(inside, 1)

    return lax.fori_loop(0, steps, step, (u0, u0))[1]


@partial(jit, static_argnames="steps")
def slosh(eta, dx, dy, depth, drag, steps):
    dt = 0.5 * jnp.minimum(dx, dy) / jnp.sqrt(GRAVITY * depth)
    ny, nx = eta.shape

    def step(state, _):
        eta, u, v = state
        u = u.at[:, 1:-1].add(-GRAVITY * dt / dx * (eta[:, 1:] - eta[:, :-1])) * (1 - drag * dt)
        v = v.at[1:-1, :].add(-GRAVITY * dt / dy * (eta[1:, :] - eta[:-1, :])) * (1 - drag * dt)
        eta -= depth * dt * ((u[:, 1:] - u[:, :-1]) / dx + (v[1:, :] - v[:-1, :]) / dy)
        return (eta, u, v), eta[ny // 2, nx // 2]

    start = eta, jnp.zeros((ny, nx + 1)), jnp.zeros((ny + 1, nx))
    state, gauge = lax.scan(step, start, length=steps)
    return *state, gauge


@adapted
def shallow_water(eta, params):
    """The basin as a scan, with the dict unpacked outside so that its length is static."""
    return slosh(eta, **params)


@adapted
@jit
def reaction_diffusion(U, V, rates, steps):
    """Gray-Scott as a loop, wrapping the edges by padding."""
    Du, Dv, feed, kill = rates

    def step(_, state):
        u, v = state[0][1:-1, 1:-1], state[1][1:-1, 1:-1]
        U, V = jnp.pad(u, 1, mode="wrap"), jnp.pad(v, 1, mode="wrap")
        reaction = u * v * v
        du = Du * laplacian(U) - reaction + feed * (1 - u)
        dv = Dv * laplacian(V) + reaction - (feed + kill) * v
        return U.at[1:-1, 1:-1].set(u + du), V.at[1:-1, 1:-1].set(v + dv)

    return lax.fori_loop(0, steps, step, (U, V))


@adapted
@jit
def heat_3d(T0, steps, alpha=1.2e-4, h=0.01):
    """Conduction as a loop that sets the inside of the block."""
    dt = h * h / (8 * alpha)
    r = alpha * dt / h**2

    def step(_, T):
        inside = T[1:-1, 1:-1, 1:-1] + r * (
            T[2:, 1:-1, 1:-1]
            + T[:-2, 1:-1, 1:-1]
            + T[1:-1, 2:, 1:-1]
            + T[1:-1, :-2, 1:-1]
            + T[1:-1, 1:-1, 2:]
            + T[1:-1, 1:-1, :-2]
            - 6 * T[1:-1, 1:-1, 1:-1]
        )
        return T.at[1:-1, 1:-1, 1:-1].set(inside)

    return lax.fori_loop(0, steps, step, T0)


@adapted
@partial(jit, static_argnames="generations")
def game_of_life(board, generations):
    """Life as a scan over generations."""

    def step(board, _):
        shifts = [(di, dj) for di in (-1, 0, 1) for dj in (-1, 0, 1) if di or dj]
        neighbours = sum(jnp.roll(board, shift, axis=(0, 1)) for shift in shifts)
        board = ((neighbours == 3) | ((board == 1) & (neighbours == 2))).astype(jnp.uint8)
        return board, jnp.count_nonzero(board)

    return lax.scan(step, board, length=generations)


@adapted
@jit
def pressure_solver(p, b, dx, dy, tol=2e-3, max_iterations=5000):
    """Jacobi sweeps as a while loop."""

    def unconverged(state):
        _, residual, iterations = state
        return (residual > tol) & (iterations < max_iterations)

    def sweep(state):
        old, _, iterations = state
        inside = (
            (old[1:-1, 2:] + old[1:-1, :-2]) * dy**2
            + (old[2:, 1:-1] + old[:-2, 1:-1]) * dx**2
            - b[1:-1, 1:-1] * dx**2 * dy**2
        ) / (2 * (dx**2 + dy**2))
        p = old.at[1:-1, 1:-1].set(inside)
        p = p.at[:, 0].set(p[:, 1])
        p = p.at[:, -1].set(p[:, -2])
        p = p.at[0, :].set(p[1, :])
        return p, jnp.sqrt(jnp.sum((p - old) ** 2) / jnp.sum(p**2)), iterations + 1

    return lax.while_loop(unconverged, sweep, (p, 1.0, 0))


# Loops whose slices depend on the loop variable. A slice's length must be static, so these take
# whole rows and rely on masks, or on the zeros that are not yet filled.


@adapted
@jit
def cholesky_by_rows(A):
    """Cholesky a whole column at a time, under a mask."""
    index = jnp.arange(len(A))

    def column(j, L):
        remainder = A[:, j] - L @ L[j]
        return L.at[:, j].set(jnp.where(index >= j, remainder / jnp.sqrt(remainder[j]), 0))

    return lax.fori_loop(0, len(A), column, jnp.zeros_like(A))


@adapted
@jit
def lu_by_rows(A):
    """LU with each pivot's row operations as one masked outer product."""
    index = jnp.arange(len(A))

    def eliminate(k, state):
        A, order = state
        pivot = jnp.argmax(jnp.where(index >= k, jnp.abs(A[:, k]), -1))
        pair = jnp.array([k, pivot])
        A = A.at[pair].set(A[pair[::-1]])
        order = order.at[pair].set(order[pair[::-1]])
        later = index > k
        factors = jnp.where(later, A[:, k] / A[k, k], 0)
        A -= jnp.outer(factors, jnp.where(later, A[k], 0))
        return A.at[:, k].set(jnp.where(later, factors, A[:, k])), order

    return lax.fori_loop(0, len(A) - 1, eliminate, (A, index))


@adapted
@jit
def gram_schmidt(A):
    """Modified Gram-Schmidt as nested loops, with Q kept transposed."""
    m, n = A.shape

    def column(j, state):
        Qt, R = state

        def project(i, state):
            v, overlaps = state
            overlap = Qt[i] @ v
            return v - overlap * Qt[i], overlaps.at[i].set(overlap)

        v, overlaps = lax.fori_loop(0, j, project, (A[:, j], jnp.zeros(n)))
        norm = jnp.linalg.norm(v)
        return Qt.at[j].set(v / norm), R.at[:, j].set(overlaps.at[j].set(norm))

    Qt, R = lax.fori_loop(0, n, column, (jnp.zeros((n, m)), jnp.zeros((n, n))))
    return Qt.T, R


def substitute(triangle, b, reverse):
    def row(x, i):
        return x.at[i].set((b[i] - triangle[i] @ x) / triangle[i, i]), None

    return lax.scan(row, jnp.zeros_like(b), jnp.arange(len(b)), reverse=reverse)[0]


@adapted
@jit
def triangular_solves(L, U, loads):
    """Substitution as scans over rows, mapped over the loads."""
    return jax.vmap(lambda b: substitute(U, substitute(L, b, False), True))(loads)


@adapted
@partial(jit, static_argnames="stride")
def convolution_by_positions(images, filters, bias, stride=1):
    """The convolution by JAX's own operator."""
    layouts = ("NHWC", "HWIO", "NHWC")
    out = lax.conv_general_dilated(
        images, filters, (stride, stride), "VALID", dimension_numbers=layouts
    )
    return jnp.maximum(out + bias, 0)


@adapted
@jit
def implicit_diffusion(T, conductance, steps, dt=0.5):
    """The Thomas algorithm as a scan down the levels and a scan back up."""
    lower = jnp.pad(-dt * conductance, ((1, 0), (0, 0)))
    upper = jnp.pad(-dt * conductance, ((0, 1), (0, 0)))
    diagonal = 1 - lower - upper
    zero = jnp.zeros(T.shape[1])

    def down(above, level):
        c, d = above
        low, middle, high, value = level
        denominator = middle - low * c
        here = high / denominator, (value - low * d) / denominator
        return here, here

    def up(below, level):
        c, d = level
        here = d - c * below
        return here, here

    def step(_, T):
        _, factors = lax.scan(down, (zero, zero), (lower, diagonal, upper, T))
        return lax.scan(up, zero, factors, reverse=True)[1]

    return lax.fori_loop(0, steps, step, T)


# Loops over single elements


@adapted
@jit
def edit_distance(a, b):
    """The Levenshtein table as a scan over rows of a scan over cells."""

    def row(previous, letter):
        def cell(left, item):
            above, corner, other = item
            edited = 1 + jnp.minimum(jnp.minimum(above, left), corner)
            value = jnp.where(letter == other, corner, edited)
            return value, value

        first = previous[0] + 1
        _, rest = lax.scan(cell, first, (previous[1:], previous[:-1], b))
        return jnp.concatenate([first[None], rest]), None

    return lax.scan(row, jnp.arange(len(b) + 1), a)[0][-1]


@adapted
@jit
def crc32(data):
    """CRC-32 as a scan over bytes, with the bits unrolled."""

    def step(crc, byte):
        crc ^= byte
        for _ in range(8):
            crc = jnp.where(crc & 1, (crc >> 1) ^ CRC_POLYNOMIAL, crc >> 1)
        return crc, None

    return lax.scan(step, jnp.int64(0xFFFFFFFF), data)[0] ^ 0xFFFFFFFF


@adapted
@jit
def gauss_seidel(phi, fixed, omega=1.5, tol=1e-4, max_sweeps=200):
    """Over-relaxation as a scan over rows of a scan over points, inside a while loop."""

    def point(left, item):
        above, below, right, value, held = item
        mean = 0.25 * (above + below + left + right)
        value = jnp.where(held, value, value + omega * (mean - value))
        return value, value

    def row(above, item):
        here, below, held = item
        items = above[1:-1], below[1:-1], here[2:], here[1:-1], held[1:-1]
        here = here.at[1:-1].set(lax.scan(point, here[0], items)[1])
        return here, here

    def unconverged(state):
        _, largest, sweeps = state
        return (largest >= tol) & (sweeps < max_sweeps)

    def sweep(state):
        phi, _, sweeps = state
        _, rows = lax.scan(row, phi[0], (phi[1:-1], phi[2:], fixed[1:-1]))
        return phi.at[1:-1].set(rows), jnp.max(jnp.abs(rows - phi[1:-1])), sweeps + 1

    phi, _, sweeps = lax.while_loop(unconverged, sweep, (phi, jnp.inf, 0))
    return phi, sweeps


@adapted
@jit
def csr_product(matrix, x):
    """The sparse product as a gather and a sum by segments."""
    values, indices, indptr = matrix
    n = len(indptr) - 1
    rows = jnp.repeat(jnp.arange(n), jnp.diff(indptr), total_repeat_length=len(values))
    return jax.ops.segment_sum(values * x[indices], rows, n, indices_are_sorted=True)


@adapted
@jit
def projectile_ranges(speeds, angles, drag, dt=0.02):
    """One flight as a while loop, mapped over the shots."""

    def step(state):
        x, y, vx, vy, peak = state
        slowing = drag * jnp.exp(-y / SCALE_HEIGHT) * jnp.hypot(vx, vy)
        vx -= slowing * vx * dt
        vy -= (GRAVITY + slowing * vy) * dt
        x += vx * dt
        y += vy * dt
        return x, y, vx, vy, jnp.maximum(peak, y)

    def fly(speed, angle):
        start = 0.0, 0.0, speed * jnp.cos(angle), speed * jnp.sin(angle), 0.0
        x, y, vx, vy, peak = lax.while_loop(lambda state: state[1] >= 0, step, start)
        return x - y * vx / vy, peak

    return jax.vmap(fly)(speeds, jnp.radians(angles))


# Products


@adapted
@jit
def ridge_by_conjugate_gradients(A, b, damping=0.1, tol=1e-6, max_iterations=100):
    """Conjugate gradients as a while loop, multiplying on the left to avoid a transpose."""
    r = b @ A
    target = tol**2 * (r @ r)

    def unconverged(state):
        *_, rr, iterations = state
        return (rr >= target) & (iterations < max_iterations)

    def iterate(state):
        x, r, p, previous, iterations = state
        q = (A @ p) @ A + damping * p
        step = previous / (p @ q)
        r -= step * q
        rr = r @ r
        return x + step * p, r, r + (rr / previous) * p, rr, iterations + 1

    return lax.while_loop(unconverged, iterate, (jnp.zeros_like(r), r, r, r @ r, 0))[0]


@adapted
@jit
def recursive_least_squares(X, y, forgetting=0.999):
    """Recursive least squares as a scan over observations."""

    def update(state, observation):
        w, P = state
        x, target = observation
        Px = P @ x
        gain = Px / (forgetting + x @ Px)
        error = target - w @ x
        return (w + gain * error, (P - jnp.outer(gain, Px)) / forgetting), error

    n = X.shape[1]
    (w, P), errors = lax.scan(update, (jnp.zeros(n), jnp.eye(n)), (X, y))
    return w, P, errors


@adapted
@partial(jit, static_argnames="occupied")
def orbital_integrals(eri, C, occupied):
    """The contractions by the plain array code."""
    density = 2 * C[:, :occupied] @ C[:, :occupied].T
    coulomb = jnp.einsum("pqrs,rs->pq", eri, density)
    exchange = jnp.einsum("prqs,rs->pq", eri, density)
    fock = coulomb - 0.5 * exchange
    energy = 0.5 * jnp.einsum("pq,pq", density, fock)
    transformed = eri
    for _ in range(4):
        transformed = jnp.tensordot(transformed, C, axes=(0, 0))
    return fock, energy, transformed


# Indexing


@adapted
@jit
def k_means(points, centres, rounds):
    """Lloyd's algorithm as a loop, with sums by segments."""
    k = len(centres)

    def step(_, state):
        centres, _ = state
        labels = jnp.argmin(((points[:, None] - centres) ** 2).sum(axis=2), axis=1)
        counts = jnp.bincount(labels, length=k)[:, None]
        sums = jax.ops.segment_sum(points, labels, k)
        return jnp.where(counts > 0, sums / counts, centres), labels

    centres, labels = lax.fori_loop(0, rounds, step, (centres, jnp.zeros(len(points), int)))
    return centres, labels, jnp.sum((points - centres[labels]) ** 2)


@adapted
@partial(jit, static_argnames="cells")
def particle_in_cell(x, v, length, cells, steps, dt=0.1):
    """The plasma as a loop, with scattered adds and where in place of masks."""
    dx = length / cells

    def step(_, state):
        x, v, _ = state
        left = jnp.floor(x / dx).astype(int)
        fraction = x / dx - left
        right = (left + 1) % cells
        density = jnp.zeros(cells).at[left].add(1 - fraction).at[right].add(fraction)
        charge = 1 - density * cells / x.size
        field = (jnp.cumsum(charge) - 0.5 * charge) * dx
        field -= field.mean()
        v -= dt * (field[left] * (1 - fraction) + field[right] * fraction)
        x += dt * v
        x = jnp.where(x < 0, x + length, x)
        return jnp.where(x >= length, x - length, x), v, field

    return lax.fori_loop(0, steps, step, (x, v, jnp.zeros(cells)))


@adapted
@partial(jit, static_argnames="bins")
def equalise_histogram(frame, bins=256, saturation=4096.0):
    """Equalisation with where in place of masks, counting the levels that it gathers by."""
    dead = frame < 0
    frame = jnp.minimum(frame, saturation)
    frame = jnp.where(dead, jnp.mean(frame, where=~dead), frame)
    level = jnp.minimum((frame * (bins / saturation)).astype(int), bins - 1)
    counts = jnp.bincount(level.ravel(), length=bins)
    cdf = jnp.cumsum(counts) / frame.size
    return frame, cdf[level], counts


# Complex numbers


@adapted
@partial(jit, static_argnames=("width", "height"))
def mandelbrot(extent, width, height, max_iterations=60):
    """Escape times as a loop over the whole grid, with where in place of the mask."""
    xmin, xmax, ymin, ymax = extent
    c = jnp.linspace(xmin, xmax, width) + 1j * jnp.linspace(ymin, ymax, height)[:, None]

    def step(_, state):
        z, counts = state
        inside = z.real**2 + z.imag**2 <= 4
        return jnp.where(inside, z * z + c, z), counts + inside

    return lax.fori_loop(0, max_iterations, step, (jnp.zeros_like(c), jnp.zeros(c.shape, int)))[1]


@adapted
@jit
def fft_butterflies(signal):
    """The radix-2 transform with its stages unrolled."""
    n = len(signal)
    bits = n.bit_length() - 1
    index = jnp.arange(n)
    spectrum = signal[sum(((index >> bit) & 1) << (bits - 1 - bit) for bit in range(bits))]
    for stage in range(bits):
        half = 2**stage
        twiddle = np.exp(-1j * np.pi * np.arange(half) / half)  # a constant of the trace
        blocks = spectrum.reshape(-1, 2 * half)
        even, odd = blocks[:, :half], blocks[:, half:] * twiddle
        spectrum = jnp.concatenate([even + odd, even - odd], axis=1)
    return spectrum.ravel()


# Library calls


@adapted
@jit
def spectral_phase_field(u, steps, dt=0.05, width=1.5):
    """The Allen-Cahn equation as a loop around JAX's transforms."""
    ny, nx = u.shape
    ky = 2 * jnp.pi * jnp.fft.fftfreq(ny)
    kx = 2 * jnp.pi * jnp.fft.rfftfreq(nx)
    decay = jnp.exp(-dt * width**2 * (kx[None, :] ** 2 + ky[:, None] ** 2))
    growth = jnp.exp(2 * dt)

    def step(_, u):
        u = u * jnp.sqrt(growth / (1 + (growth - 1) * u**2))
        return jnp.fft.irfft2(jnp.fft.rfft2(u) * decay, s=u.shape)

    u = lax.fori_loop(0, steps, step, u)
    return u, jnp.mean((1 - u**2) ** 2) / 4


@adapted
@jit
def bayesian_logistic_fit(X, y, noise, prior_precision=1.0, newton_steps=8):
    """Newton's method as a loop, then the plain array code."""
    d = X.shape[1]

    def newton(_, state):
        w, _ = state
        p = 1 / (1 + jnp.exp(-X @ w))
        hessian = (X.T * (p * (1 - p))) @ X + prior_precision * jnp.eye(d)
        return w + jnp.linalg.solve(hessian, X.T @ (y - p) - prior_precision * w), hessian

    w, hessian = lax.fori_loop(0, newton_steps, newton, (jnp.zeros(d), jnp.eye(d)))
    draws = w + noise @ jnp.linalg.cholesky(jnp.linalg.inv(hessian)).T
    logits = draws @ X.T
    log_likelihood = y * logits - jnp.log1p(jnp.exp(logits))
    score = jnp.sum(logsumexp(log_likelihood, axis=0) - jnp.log(len(draws)))
    ordered = jnp.sort(draws, axis=0)
    tail = len(draws) // 40
    return w, score, ordered[tail], ordered[-tail - 1]
