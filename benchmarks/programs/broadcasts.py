"""Programs that broadcast, then reduce."""

import numpy as np

from .declare import program

G = 1.0
SOFTENING = 0.1


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis=axis, keepdims=True))
    return e / e.sum(axis=axis, keepdims=True)


def two_point_clouds(rng):
    queries = rng.standard_normal((600, 24), dtype=np.float32)
    return queries, rng.standard_normal((800, 24), dtype=np.float32)


@program(two_point_clouds)
def soft_neighbours(queries, points, temperature=0.5):
    """Pairwise distances in float32, and a softmax of them over each query's neighbours."""
    diff = queries[:, None, :] - points[None, :, :]
    distances = np.sqrt((diff**2).sum(axis=-1))
    return distances, softmax(-distances / temperature)


def mixture(rng):
    n, k, d = 20_000, 12, 8
    means = rng.normal(0, 1, (k, d))
    X = means[rng.integers(0, k, n)] + rng.standard_normal((n, d))
    weights = rng.dirichlet(np.full(k, 10.0))
    return X, {"weights": weights, "means": means, "variances": rng.uniform(0.7, 1.5, (k, d))}


@program(mixture)
def mixture_e_step(X, model):
    """Responsibilities and mean log-likelihood under a mixture of diagonal Gaussians."""
    mu, var = model["means"], model["variances"]
    log_p = -0.5 * np.sum((X[:, np.newaxis] - mu) ** 2 / var + np.log(2 * np.pi * var), axis=2)
    log_p += np.log(model["weights"])
    top = np.max(log_p, axis=1, keepdims=True)
    resp = np.exp(log_p - top)
    total = np.sum(resp, axis=1, keepdims=True)
    resp /= total
    return resp, np.mean(top + np.log(total))


def accelerations(pos, mass):
    d = pos[np.newaxis, :, :] - pos[:, np.newaxis, :]
    inv_r3 = (np.sum(d * d, axis=2) + SOFTENING**2) ** -1.5
    return G * np.sum(d * (mass * inv_r3)[:, :, np.newaxis], axis=1)


def star_cluster(rng):
    n = 300
    mass = rng.uniform(0.5, 1.5, n) / n
    return rng.standard_normal((n, 3)), rng.normal(0, 0.3, (n, 3)), mass, 0.01, 8


@program(star_cluster)
def n_body(pos, vel, mass, dt, steps):
    """Advance gravitating bodies in place by leapfrog, recording their kinetic energy."""
    kinetic = []
    acc = accelerations(pos, mass)
    for _ in range(steps):
        vel += 0.5 * dt * acc
        pos += dt * vel
        acc = accelerations(pos, mass)
        vel += 0.5 * dt * acc
        kinetic.append(0.5 * np.sum(mass[:, None] * vel**2))
    return pos, vel, np.array(kinetic)


def monthly_temperatures(rng):
    temperature = rng.normal(15, 4, (360, 60, 90))
    temperature[rng.random(temperature.shape) < 0.05] = np.nan
    return temperature, np.linspace(-88.5, 88.5, 60)


@program(monthly_temperatures)
def climate_anomalies(temperature, latitude):
    """Standardise gappy monthly fields by calendar month, and average each over the globe."""
    months, nlat, nlon = temperature.shape
    by_year = temperature.reshape(months // 12, 12, nlat, nlon)
    normal = np.nanmean(by_year, axis=0)
    spread = np.nanstd(by_year, axis=0)
    z = ((by_year - normal) / spread).reshape(months, nlat, nlon)
    area = np.cos(np.deg2rad(latitude))[:, None]
    index = np.nansum(z * area, axis=(1, 2)) / np.sum(~np.isnan(z) * area, axis=(1, 2))
    return index, normal, spread
