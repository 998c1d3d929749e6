"""The programs as a user of Numba would adapt them, with the same arguments and results."""

import math
from collections.abc import Callable

import numpy as np
from numba import njit, prange

from . import element_loops, products
from .broadcasts import SOFTENING, G
from .stencils import GRAVITY
from .ufunc_chains import D65_WHITE, EARTH_RADIUS_KM

ADAPTED: dict[str, Callable] = {}


def adapted(function: Callable) -> Callable:
    ADAPTED[function.__name__] = function
    return function


# Chains of ufuncs


@njit
def normal_cdf(x):
    return 0.5 * (1 + math.erf(x / math.sqrt(2)))


@adapted
@njit(parallel=True)
def option_prices(S, K, T, sigma, r=0.03):
    """Black-Scholes prices in a parallel loop over options."""
    call, put, vega = np.empty_like(S), np.empty_like(S), np.empty_like(S)
    for i in prange(len(S)):
        root_t = math.sqrt(T[i])
        d1 = (math.log(S[i] / K[i]) + (r + sigma[i] ** 2 / 2) * T[i]) / (sigma[i] * root_t)
        d2 = d1 - sigma[i] * root_t
        discounted = K[i] * math.exp(-r * T[i])
        call[i] = S[i] * normal_cdf(d1) - discounted * normal_cdf(d2)
        put[i] = call[i] - S[i] + discounted
        vega[i] = S[i] * root_t * math.exp(-0.5 * d1**2) / math.sqrt(2 * math.pi)
    return call, put, vega


@adapted
@njit(parallel=True)
def great_circle(lat1, lon1, lat2, lon2):
    """Distances and bearings by the plain array code, which Numba fuses."""
    phi1, phi2 = np.radians(lat1), np.radians(lat2)
    dlon = np.radians(lon2 - lon1)
    h = np.sin((phi2 - phi1) / 2) ** 2 + np.cos(phi1) * np.cos(phi2) * np.sin(dlon / 2) ** 2
    distance = 2 * EARTH_RADIUS_KM * np.arcsin(np.sqrt(h))
    east = np.sin(dlon) * np.cos(phi2)
    north = np.cos(phi1) * np.sin(phi2) - np.sin(phi1) * np.cos(phi2) * np.cos(dlon)
    bearing = np.degrees(np.arctan2(east, north)) % 360
    return distance, bearing


@njit
def linear_light(byte):
    c = byte / 255
    return c / 12.92 if c <= 0.04045 else np.float32((c + 0.055) / 1.055) ** np.float32(2.4)


@njit
def lab_curve(t):
    delta = 6 / 29
    return np.float32(t) ** np.float32(1 / 3) if t > delta**3 else t / (3 * delta**2) + 4 / 29


@adapted
@njit(parallel=True)
def srgb_to_lab(image):
    """CIELAB a pixel at a time, with the powers kept in float32."""
    xn, yn, zn = D65_WHITE
    lab = np.empty(image.shape, np.float32)
    for i in prange(image.shape[0]):
        for j in range(image.shape[1]):
            r = linear_light(image[i, j, 0])
            g = linear_light(image[i, j, 1])
            b = linear_light(image[i, j, 2])
            fx = lab_curve((0.4124 * r + 0.3576 * g + 0.1805 * b) / xn)
            fy = lab_curve((0.2126 * r + 0.7152 * g + 0.0722 * b) / yn)
            fz = lab_curve((0.0193 * r + 0.1192 * g + 0.9505 * b) / zn)
            lab[i, j, 0] = (116 * fy - 16) / 100
            lab[i, j, 1] = 5 * (fx - fy)
            lab[i, j, 2] = 2 * (fy - fz)
    return lab


# Broadcast, then reduce


@adapted
@njit(parallel=True)
def soft_neighbours(queries, points, temperature=0.5):
    """Distances and their softmax in a parallel loop over queries."""
    distances = np.empty((len(queries), len(points)), np.float32)
    weights = np.empty_like(distances)
    for i in prange(len(queries)):
        for j in range(len(points)):
            total = np.float32(0)
            for k in range(points.shape[1]):
                diff = queries[i, k] - points[j, k]
                total += diff * diff
            distances[i, j] = np.sqrt(total)
        e = np.exp((distances[i].min() - distances[i]) / np.float32(temperature))
        weights[i] = e / e.sum()
    return distances, weights


@njit(parallel=True)
def responsibilities(X, weights, mu, var):
    n, d = X.shape
    k = len(weights)
    offset = np.log(weights) - 0.5 * np.log(2 * np.pi * var).sum(axis=1)
    resp = np.empty((n, k))
    likelihood = 0.0
    for i in prange(n):
        top = -np.inf
        for c in range(k):
            squares = 0.0
            for j in range(d):
                squares += (X[i, j] - mu[c, j]) ** 2 / var[c, j]
            resp[i, c] = offset[c] - 0.5 * squares
            top = max(top, resp[i, c])
        total = 0.0
        for c in range(k):
            resp[i, c] = math.exp(resp[i, c] - top)
            total += resp[i, c]
        for c in range(k):
            resp[i, c] /= total
        likelihood += top + math.log(total)
    return resp, likelihood / n


@adapted
def mixture_e_step(X, model):
    """The E step in a parallel loop over samples, with the dict unpacked outside."""
    return responsibilities(X, model["weights"], model["means"], model["variances"])


@njit(parallel=True)
def accelerations(pos, mass):
    acc = np.empty_like(pos)
    for i in prange(len(pos)):
        ax = ay = az = 0.0
        for j in range(len(pos)):
            dx, dy, dz = pos[j, 0] - pos[i, 0], pos[j, 1] - pos[i, 1], pos[j, 2] - pos[i, 2]
            r2 = dx * dx + dy * dy + dz * dz + SOFTENING**2
            pull = G * mass[j] / (r2 * math.sqrt(r2))
            ax += dx * pull
            ay += dy * pull
            az += dz * pull
        acc[i, 0], acc[i, 1], acc[i, 2] = ax, ay, az
    return acc


@adapted
@njit
def n_body(pos, vel, mass, dt, steps):
    """Leapfrog, with the forces in a parallel loop over bodies."""
    kinetic = np.empty(steps)
    acc = accelerations(pos, mass)
    for t in range(steps):
        vel += 0.5 * dt * acc
        pos += dt * vel
        acc = accelerations(pos, mass)
        vel += 0.5 * dt * acc
        kinetic[t] = 0.5 * np.sum(mass[:, None] * vel**2)
    return pos, vel, kinetic


@adapted
@njit(parallel=True)
def climate_anomalies(temperature, latitude):
    """Anomalies by loops, since Numba's nanmean and nanstd take no axis."""
    months, nlat, nlon = temperature.shape
    normal = np.empty((12, nlat, nlon))
    spread = np.empty((12, nlat, nlon))
    for month in prange(12):
        for i in range(nlat):
            for j in range(nlon):
                series = temperature[month::12, i, j]
                normal[month, i, j] = np.nanmean(series)
                spread[month, i, j] = np.nanstd(series)
    area = np.cos(np.deg2rad(latitude))
    index = np.empty(months)
    for t in prange(months):
        month = np.int64(t) % 12
        total = covered = 0.0
        for i in range(nlat):
            for j in range(nlon):
                z = (temperature[t, i, j] - normal[month, i, j]) / spread[month, i, j]
                if not math.isnan(z):
                    total += z * area[i]
                    covered += area[i]
        index[t] = total / covered
    return index, normal, spread


# Stencils


@njit
def vibrate(u_old, u, u_new, c2):
    for i in range(1, len(u) - 1):
        u_new[i] = 2 * u[i] - u_old[i] + c2 * (u[i + 1] - 2 * u[i] + u[i - 1])


@adapted
@njit
def wave_1d(u0, steps, courant=0.9):
    """The string by a serial loop, since a step is too short to share."""
    c2 = courant**2
    u_old = u0.copy()
    u = u0.copy()
    u_new = np.zeros_like(u0)
    for _ in range(steps):
        vibrate(u_old, u, u_new, c2)
        u_new[0] = u_new[-1] = 0.0
        u_old, u, u_new = u, u_new, u_old
    return u


@njit(parallel=True)
def slosh(eta, dx, dy, depth, drag, steps):
    dt = 0.5 * min(dx, dy) / math.sqrt(GRAVITY * depth)
    gx, gy, keep = GRAVITY * dt / dx, GRAVITY * dt / dy, 1 - drag * dt
    ny, nx = eta.shape
    u = np.zeros((ny, nx + 1))
    v = np.zeros((ny + 1, nx))
    gauge = np.zeros(steps)
    for t in range(steps):
        for i in prange(ny):
            for j in range(1, nx):
                u[i, j] = (u[i, j] - gx * (eta[i, j] - eta[i, j - 1])) * keep
        for i in prange(1, ny):
            for j in range(nx):
                v[i, j] = (v[i, j] - gy * (eta[i, j] - eta[i - 1, j])) * keep
        for i in prange(ny):
            for j in range(nx):
                outflow = (u[i, j + 1] - u[i, j]) / dx + (v[i + 1, j] - v[i, j]) / dy
                eta[i, j] -= depth * dt * outflow
        gauge[t] = eta[ny // 2, nx // 2]
    return eta, u, v, gauge


@adapted
def shallow_water(eta, params):
    """The basin by parallel loops over rows, with the dict unpacked outside."""
    return slosh(eta, **params)


@njit
def laplacian(f, i, j):
    return f[i - 1, j] + f[i + 1, j] + f[i, j - 1] + f[i, j + 1] - 4 * f[i, j]


@njit
def wrap_edges(f):
    f[0, :] = f[-2, :]
    f[-1, :] = f[1, :]
    f[:, 0] = f[:, -2]
    f[:, -1] = f[:, 1]


@adapted
@njit(parallel=True)
def reaction_diffusion(U, V, rates, steps):
    """Gray-Scott by parallel loops over rows."""
    Du, Dv, feed, kill = rates
    ny, nx = U.shape
    du, dv = np.empty_like(U), np.empty_like(V)
    for _ in range(steps):
        wrap_edges(U)
        wrap_edges(V)
        for i in prange(1, ny - 1):
            for j in range(1, nx - 1):
                reaction = U[i, j] * V[i, j] * V[i, j]
                du[i, j] = Du * laplacian(U, i, j) - reaction + feed * (1 - U[i, j])
                dv[i, j] = Dv * laplacian(V, i, j) + reaction - (feed + kill) * V[i, j]
        for i in prange(1, ny - 1):
            for j in range(1, nx - 1):
                U[i, j] += du[i, j]
                V[i, j] += dv[i, j]
    return U, V


@njit(parallel=True)
def conduct(T, T_next, r):
    nx, ny, nz = T.shape
    for i in prange(1, nx - 1):
        for j in range(1, ny - 1):
            for k in range(1, nz - 1):
                T_next[i, j, k] = T[i, j, k] + r * (
                    T[i + 1, j, k]
                    + T[i - 1, j, k]
                    + T[i, j + 1, k]
                    + T[i, j - 1, k]
                    + T[i, j, k + 1]
                    + T[i, j, k - 1]
                    - 6 * T[i, j, k]
                )


@adapted
@njit
def heat_3d(T0, steps, alpha=1.2e-4, h=0.01):
    """Conduction by a parallel loop over planes."""
    dt = h * h / (8 * alpha)
    r = alpha * dt / h**2
    T = T0.copy()
    T_next = T0.copy()
    for _ in range(steps):
        conduct(T, T_next, r)
        T, T_next = T_next, T
    return T


@njit(parallel=True)
def next_generation(padded, result):
    for i in prange(padded.shape[0] - 2):
        above, here, below = padded[i], padded[i + 1], padded[i + 2]
        for j in range(padded.shape[1] - 2):
            neighbours = above[j] + above[j + 1] + above[j + 2] + here[j] + here[j + 2]
            neighbours += below[j] + below[j + 1] + below[j + 2]
            result[i + 1, j + 1] = (neighbours == 3) | ((here[j + 1] == 1) & (neighbours == 2))


@adapted
@njit
def game_of_life(board, generations):
    """Life by loops over a padded board, since Numba's roll takes no axis."""
    padded = np.zeros((board.shape[0] + 2, board.shape[1] + 2), np.uint8)
    padded[1:-1, 1:-1] = board
    population = np.empty(generations, np.int64)
    for t in range(generations):
        wrap_edges(padded)
        result = np.zeros_like(padded)
        next_generation(padded, result)
        padded = result
        population[t] = padded.sum()
    return padded[1:-1, 1:-1], population


@adapted
@njit
def pressure_solver(p, b, dx, dy, tol=2e-3, max_iterations=5000):
    """Jacobi sweeps by serial loops, since a sweep is too short to share."""
    ny, nx = p.shape
    residual = 1.0
    iterations = 0
    while residual > tol and iterations < max_iterations:
        old = p.copy()
        for i in range(1, ny - 1):
            for j in range(1, nx - 1):
                p[i, j] = (
                    (old[i, j + 1] + old[i, j - 1]) * dy**2
                    + (old[i + 1, j] + old[i - 1, j]) * dx**2
                    - b[i, j] * dx**2 * dy**2
                ) / (2 * (dx**2 + dy**2))
        p[:, 0] = p[:, 1]
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        change = size = 0.0
        for i in range(ny):
            for j in range(nx):
                change += (p[i, j] - old[i, j]) ** 2
                size += p[i, j] ** 2
        residual = math.sqrt(change / size)
        iterations += 1
    return p, residual, iterations


# Loops whose slices depend on the loop variable


@adapted
@njit
def cholesky_by_rows(A):
    """The plain Cholesky factorisation, compiled as it is."""
    n = len(A)
    L = np.zeros((n, n))
    for i in range(n):
        for j in range(i):
            L[i, j] = (A[i, j] - np.dot(L[i, :j], L[j, :j])) / L[j, j]
        L[i, i] = math.sqrt(A[i, i] - np.sum(L[i, :i] ** 2))
    return L


@adapted
@njit
def lu_by_rows(A):
    """LU with the row swaps and row operations as loops."""
    n = A.shape[0]
    order = np.arange(n)
    for k in range(n - 1):
        pivot = k + np.argmax(np.abs(A[k:, k]))
        if pivot != k:
            for j in range(n):
                A[k, j], A[pivot, j] = A[pivot, j], A[k, j]
            order[k], order[pivot] = order[pivot], order[k]
        for i in range(k + 1, n):
            factor = A[i, k] / A[k, k]
            A[i, k] = factor
            for j in range(k + 1, n):
                A[i, j] -= factor * A[k, j]
    return A, order


@adapted
@njit
def gram_schmidt(A):
    """Gram-Schmidt with Q kept transposed, since Numba's dot wants contiguous vectors."""
    m, n = A.shape
    Qt = np.zeros((n, m))
    R = np.zeros((n, n))
    for j in range(n):
        v = A[:, j].copy()
        for i in range(j):
            overlap = Qt[i] @ v
            R[i, j] = overlap
            for k in range(m):
                v[k] -= overlap * Qt[i, k]
        R[j, j] = np.linalg.norm(v)
        Qt[j] = v / R[j, j]
    return Qt.T, R


@njit
def forward_substitute(L, b):
    y = np.zeros_like(b)
    for i in range(len(b)):
        y[i] = (b[i] - L[i, :i] @ y[:i]) / L[i, i]
    return y


@njit
def back_substitute(U, y):
    x = np.zeros_like(y)
    for i in range(len(y) - 1, -1, -1):
        x[i] = (y[i] - U[i, i + 1 :] @ x[i + 1 :]) / U[i, i]
    return x


@adapted
@njit(parallel=True)
def triangular_solves(L, U, loads):
    """The plain substitutions in a parallel loop over loads."""
    solutions = np.empty(loads.shape)
    for case in prange(len(loads)):
        solutions[case] = back_substitute(U, forward_substitute(L, loads[case]))
    return solutions


@adapted
@njit(parallel=True)
def convolution_by_positions(images, filters, bias, stride=1):
    """The convolution as a nest of loops, parallel over images."""
    batch, height, width, channels = images.shape
    kh, kw, _, features = filters.shape
    out_h = (height - kh) // stride + 1
    out_w = (width - kw) // stride + 1
    out = np.zeros((batch, out_h, out_w, features), dtype=images.dtype)
    for n in prange(batch):
        for y in range(out_h):
            for x in range(out_w):
                for i in range(kh):
                    for j in range(kw):
                        for c in range(channels):
                            pixel = images[n, y * stride + i, x * stride + j, c]
                            for f in range(features):
                                out[n, y, x, f] += pixel * filters[i, j, c, f]
                for f in range(features):
                    out[n, y, x, f] = max(out[n, y, x, f] + bias[f], 0)
    return out


@adapted
@njit(error_model="numpy")
def implicit_diffusion(T, conductance, steps, dt=0.5):
    """The Thomas algorithm with an inner loop over columns, dividing unchecked to vectorise."""
    nz, columns = T.shape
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
            for j in range(columns):
                denominator = diagonal[k, j] - lower[k, j] * c[k - 1, j]
                c[k, j] = upper[k, j] / denominator
                d[k, j] = (T[k, j] - lower[k, j] * d[k - 1, j]) / denominator
        T[-1] = d[-1]
        for k in range(nz - 2, -1, -1):
            for j in range(columns):
                T[k, j] = d[k, j] - c[k, j] * T[k + 1, j]
    return T


# Loops over single elements


@adapted
@njit
def edit_distance(a, b):
    """The plain table, with a dtype that Numba accepts."""
    n, m = len(a), len(b)
    D = np.zeros((n + 1, m + 1), dtype=np.int64)
    D[:, 0] = np.arange(n + 1)
    D[0, :] = np.arange(m + 1)
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            if a[i - 1] == b[j - 1]:
                D[i, j] = D[i - 1, j - 1]
            else:
                D[i, j] = 1 + min(D[i - 1, j], D[i, j - 1], D[i - 1, j - 1])
    return D[n, m]


adapted(njit(element_loops.crc32))
adapted(njit(element_loops.gauss_seidel))


@adapted
@njit(parallel=True)
def csr_product(matrix, x):
    """The sparse product in a parallel loop over rows."""
    values, indices, indptr = matrix
    y = np.empty(len(indptr) - 1)
    for row in prange(y.size):
        total = 0.0
        for k in range(indptr[row], indptr[row + 1]):
            total += values[k] * x[indices[k]]
        y[row] = total
    return y


drag_per_metre = njit(element_loops.drag_per_metre)


@adapted
@njit(parallel=True)
def projectile_ranges(speeds, angles, drag, dt=0.02):
    """The flights in a parallel loop over shots."""
    ranges = np.empty(len(speeds))
    peaks = np.zeros(len(speeds))
    for shot in prange(len(speeds)):
        vx = speeds[shot] * math.cos(math.radians(angles[shot]))
        vy = speeds[shot] * math.sin(math.radians(angles[shot]))
        x = y = 0.0
        while y >= 0:
            slowing = drag_per_metre(y, drag) * math.hypot(vx, vy)
            vx -= slowing * vx * dt
            vy -= (GRAVITY + slowing * vy) * dt
            x += vx * dt
            y += vy * dt
            if y > peaks[shot]:
                peaks[shot] = y
        ranges[shot] = x - y * vx / vy
    return ranges, peaks


# Products

adapted(njit(products.ridge_by_conjugate_gradients))


@adapted
@njit
def recursive_least_squares(X, y, forgetting=0.999):
    """Recursive least squares with the rank-one update as loops, in place."""
    n = X.shape[1]
    w = np.zeros(n)
    P = np.eye(n)
    errors = np.zeros(len(y))
    for t in range(len(X)):
        x = X[t]
        Px = P.dot(x)
        gain = Px / (forgetting + x.dot(Px))
        errors[t] = y[t] - w.dot(x)
        w += gain * errors[t]
        for i in range(n):
            for j in range(n):
                P[i, j] = (P[i, j] - gain[i] * Px[j]) / forgetting
    return w, P, errors


@adapted
@njit(parallel=True)
def orbital_integrals(eri, C, occupied):
    """Loops for einsum and matrix products for tensordot, since Numba has neither."""
    n = len(C)
    filled = C[:, :occupied].copy()
    density = 2 * filled @ filled.T
    fock = np.empty((n, n))
    for p in prange(n):
        for q in range(n):
            total = 0.0
            for r in range(n):
                for s in range(n):
                    total += (eri[p, q, r, s] - 0.5 * eri[p, r, q, s]) * density[r, s]
            fock[p, q] = total
    energy = 0.5 * np.sum(density * fock)
    return fock, energy, transform_indices(eri, C)


@njit
def transform_indices(eri, C):
    transformed = eri
    for _ in range(4):
        transformed = (transformed.reshape(len(C), -1).T @ C).reshape(eri.shape)
    return transformed


# Indexing


@njit(parallel=True)
def nearest_centres(points, centres):
    labels = np.empty(len(points), np.int64)
    for i in prange(len(points)):
        best, nearest = np.inf, 0
        for c in range(len(centres)):
            distance = 0.0
            for axis in range(points.shape[1]):
                distance += (points[i, axis] - centres[c, axis]) ** 2
            if distance < best:
                best, nearest = distance, c
        labels[i] = nearest
    return labels


@adapted
@njit
def k_means(points, centres, rounds):
    """Lloyd's algorithm by loops, labelling in parallel."""
    k, d = centres.shape
    for _ in range(rounds):
        labels = nearest_centres(points, centres)
        counts = np.zeros(k)
        sums = np.zeros((k, d))
        for i, label in enumerate(labels):
            counts[label] += 1
            for axis in range(d):
                sums[label, axis] += points[i, axis]
        for c in range(k):
            if counts[c] > 0:
                centres[c] = sums[c] / counts[c]
    inertia = np.sum((points - centres[labels]) ** 2)
    return centres, labels, inertia


@njit
def cell_of(position, dx, cells):
    left = math.floor(position / dx)
    return left, left + 1 if left + 1 < cells else 0, position / dx - left


@njit(parallel=True)
def push(x, v, field, length, dt):
    cells = len(field)
    for i in prange(len(x)):
        left, right, fraction = cell_of(x[i], length / cells, cells)
        v[i] -= dt * (field[left] * (1 - fraction) + field[right] * fraction)
        x[i] += dt * v[i]
        if x[i] < 0:
            x[i] += length
        if x[i] >= length:
            x[i] -= length


@adapted
@njit
def particle_in_cell(x, v, length, cells, steps, dt=0.1):
    """A serial deposit of charge and a parallel push."""
    dx = length / cells
    for _ in range(steps):
        density = np.zeros(cells)
        for position in x:
            left, right, fraction = cell_of(position, dx, cells)
            density[left] += 1 - fraction
            density[right] += fraction
        charge = 1 - density * cells / x.size
        field = (np.cumsum(charge) - 0.5 * charge) * dx
        field -= field.mean()
        push(x, v, field, length, dt)
    return x, v, field


@adapted
@njit
def equalise_histogram(frame, bins=256, saturation=4096.0):
    """Equalisation with loops in place of the masks, the histogram and the gather."""
    pixels = frame.reshape(-1)
    total, live = 0.0, 0
    for i in range(pixels.size):
        pixels[i] = min(pixels[i], saturation)
        if pixels[i] >= 0:
            total += pixels[i]
            live += 1
    scale = bins / saturation
    counts = np.zeros(bins, np.int64)
    for i in range(pixels.size):
        if pixels[i] < 0:
            pixels[i] = total / live
        counts[min(int(pixels[i] * scale), bins - 1)] += 1
    cdf = np.cumsum(counts) / frame.size
    equalised = np.empty(pixels.size)
    for i in range(pixels.size):
        equalised[i] = cdf[min(int(pixels[i] * scale), bins - 1)]
    return frame, equalised.reshape(frame.shape), counts


# Complex numbers


@adapted
@njit(parallel=True)
def mandelbrot(extent, width, height, max_iterations=60):
    """Escape times a point at a time, parallel over rows."""
    xmin, xmax, ymin, ymax = extent
    xs, ys = np.linspace(xmin, xmax, width), np.linspace(ymin, ymax, height)
    counts = np.empty((height, width), np.int64)
    for i in prange(height):
        for j in range(width):
            c, z, count = complex(xs[j], ys[i]), 0j, 0
            while count < max_iterations and z.real**2 + z.imag**2 <= 4:
                z = z * z + c
                count += 1
            counts[i, j] = count
    return counts


@adapted
@njit
def fft_butterflies(signal):
    """The radix-2 transform a butterfly at a time."""
    n = len(signal)
    bits = round(math.log2(n))
    spectrum = np.empty_like(signal)
    for i in range(n):
        source = 0
        for bit in range(bits):
            source = (source << 1) | ((i >> bit) & 1)
        spectrum[i] = signal[source]
    size = 2
    while size <= n:
        half = size // 2
        twiddle = np.exp(-2j * np.pi * np.arange(half) / size)
        for start in range(0, n, size):
            for k in range(half):
                even, odd = spectrum[start + k], spectrum[start + half + k] * twiddle[k]
                spectrum[start + k] = even + odd
                spectrum[start + half + k] = even - odd
        size *= 2
    return spectrum


# Library calls


@njit
def react(u, growth):
    return u * np.sqrt(growth / (1 + (growth - 1) * u**2))


@adapted
def spectral_phase_field(u, steps, dt=0.05, width=1.5):
    """A compiled reaction between NumPy's transforms, which Numba lacks."""
    ny, nx = u.shape
    ky = 2 * np.pi * np.fft.fftfreq(ny)
    kx = 2 * np.pi * np.fft.rfftfreq(nx)
    decay = np.exp(-dt * width**2 * (kx[None, :] ** 2 + ky[:, None] ** 2))
    growth = np.exp(2 * dt)
    for _ in range(steps):
        u = np.fft.irfft2(np.fft.rfft2(react(u, growth)) * decay, s=u.shape)
    return u, np.mean((1 - u**2) ** 2) / 4


@njit
def laplace_draws(X, y, noise, prior_precision, newton_steps):
    d = X.shape[1]
    w = np.zeros(d)
    for _ in range(newton_steps):
        p = 1 / (1 + np.exp(-X @ w))
        hessian = (X.T * (p * (1 - p))) @ X + prior_precision * np.eye(d)
        w += np.linalg.solve(hessian, X.T @ (y - p) - prior_precision * w)
    return w, w + noise @ np.linalg.cholesky(np.linalg.inv(hessian)).T


@njit(parallel=True)
def predictive_score(X, y, draws):
    logits = X @ draws.T
    score = 0.0
    for i in prange(len(X)):
        log_likelihood = y[i] * logits[i] - np.log1p(np.exp(logits[i]))
        top = log_likelihood.max()
        score += top + np.log(np.mean(np.exp(log_likelihood - top)))
    return score


@adapted
def bayesian_logistic_fit(X, y, noise, prior_precision=1.0, newton_steps=8):
    """A compiled fit and score, with logsumexp spelt out and the sort along an axis in NumPy."""
    w, draws = laplace_draws(X, y, noise, prior_precision, newton_steps)
    ordered = np.sort(draws, axis=0)
    tail = len(draws) // 40
    return w, predictive_score(X, y, draws), ordered[tail], ordered[-tail - 1]
