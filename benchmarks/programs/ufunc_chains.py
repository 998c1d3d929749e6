"""Chains of ufuncs, SciPy's special functions among them."""

import math

import numpy as np
from scipy.special import erf

from .declare import program

EARTH_RADIUS_KM = 6371.0088
D65_WHITE = (0.95047, 1.0, 1.08883)


def normal_cdf(x):
    return 0.5 * (1 + erf(x / math.sqrt(2)))


def option_book(rng):
    n = 400_000
    spot = rng.uniform(80, 120, n)
    strike = rng.uniform(80, 120, n)
    return spot, strike, rng.uniform(0.5, 3, n), rng.uniform(0.2, 0.5, n)


@program(option_book)
def option_prices(S, K, T, sigma, r=0.03):
    """Black-Scholes prices of European calls and puts, and their vega."""
    d1 = (np.log(S / K) + (r + sigma**2 / 2) * T) / (sigma * np.sqrt(T))
    d2 = d1 - sigma * np.sqrt(T)
    discounted = K * np.exp(-r * T)
    call = S * normal_cdf(d1) - discounted * normal_cdf(d2)
    put = call - S + discounted
    vega = S * np.sqrt(T) * np.exp(-0.5 * d1**2) / math.sqrt(2 * math.pi)
    return call, put, vega


def journeys(rng):
    n = 250_000
    lat1, lat2 = rng.uniform(-70, 70, n), rng.uniform(-70, 70, n)
    return lat1, rng.uniform(-80, 80, n), lat2, rng.uniform(-80, 80, n)


@program(journeys)
def great_circle(lat1, lon1, lat2, lon2):
    """Haversine distance in kilometres and initial bearing in degrees between pairs of places."""
    phi1, phi2 = np.radians(lat1), np.radians(lat2)
    dlon = np.radians(lon2 - lon1)
    h = np.sin((phi2 - phi1) / 2) ** 2 + np.cos(phi1) * np.cos(phi2) * np.sin(dlon / 2) ** 2
    distance = 2 * EARTH_RADIUS_KM * np.arcsin(np.sqrt(h))
    east = np.sin(dlon) * np.cos(phi2)
    north = np.cos(phi1) * np.sin(phi2) - np.sin(phi1) * np.cos(phi2) * np.cos(dlon)
    bearing = np.degrees(np.arctan2(east, north)) % 360
    return distance, bearing


def lab_curve(t):
    delta = 6 / 29
    return np.where(t > delta**3, np.cbrt(t), t / (3 * delta**2) + 4 / 29)


def photograph(rng):
    return (rng.integers(0, 256, (600, 800, 3), dtype=np.uint8),)


@program(photograph)
def srgb_to_lab(image):
    """Convert an 8-bit sRGB image to CIELAB in float32, scaled so that white's lightness is 1."""
    rgb = image.astype(np.float32) / 255
    rgb = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    r, g, b = rgb[..., 0], rgb[..., 1], rgb[..., 2]
    xn, yn, zn = D65_WHITE
    fx = lab_curve((0.4124 * r + 0.3576 * g + 0.1805 * b) / xn)
    fy = lab_curve((0.2126 * r + 0.7152 * g + 0.0722 * b) / yn)
    fz = lab_curve((0.0193 * r + 0.1192 * g + 0.9505 * b) / zn)
    return np.stack([116 * fy - 16, 500 * (fx - fy), 200 * (fy - fz)], axis=-1) / 100
