"""NumPy's functions under `strict`, against NumPy. A few expressions share each function."""

import re

import numpy as np
import pytest
import scipy.special
from plain_calls import check, define, whole
from sampling import sweep

from kernelwise.core.errors import TraceError

# Each topic has its error bound in ulps, and its expressions. Sums of whole numbers are exact.
_ROUNDED = 8  # 4 of ours, and as many of NumPy's
_SUMMED = 2 * 66  # for two orders of a sum of at most 66 positive terms
TOPICS = {
    "arithmetic": (0, """
        a + b * 2 - v; a / p; a // p; a % p; np.fmod(a, p); divmod(a, p); np.divmod(k, 3); -a; +a
        a ** 2; k ** 3; p ** -1; p ** 0.5; np.sqrt(p); np.square(k); np.reciprocal(p); abs(k)
        np.sign(x); np.copysign(a, b); np.signbit(a); np.heaviside(a, 0.5); np.nextafter(a, b)
        np.floor(a / 3); np.ceil(a / 3); np.trunc(a / 3); np.rint(a / 2); np.round(a / 7, 2)
        np.maximum(x, b); np.fmin(x, b); np.clip(x, -1, 2); a.clip(min=b); np.clip(k, 0, None)
        np.isnan(x); np.isfinite(a / b); np.isinf(a / b); np.nan_to_num(x / b); np.ldexp(a, k)
        k & 3 | k << 2 ^ ~k >> 1; np.gcd(k, 6); np.lcm(k, 6); np.bitwise_count(k); k // -3; k / 2
        np.logical_xor(a, w); ~w & (a < b); np.isclose(a, b); np.allclose(a, a)
        np.array_equal(a, b)
        np.where(w, a, 0); np.where(w, 1, 2); np.select([a < 0, a > 2], [b, a], 7); np.polyval(v, a)
        h * 2.5; h * a; h + k; w + w; w * 2.0; h * np.float64(2); np.add(h, h, dtype=float)
        a.astype(int); k.astype(np.uint8); a.astype(bool); np.float32(a); a.view(np.int64)
    """),
    "transcendental": (_ROUNDED, """
        np.exp(a); np.exp2(a); np.expm1(a); np.log(p); np.log2(p); np.log10(p); np.log1p(p)
        np.sin(a); np.cos(h); np.tan(a); np.arcsin(a / 4); np.arccos(a / 4); np.arctan(k)
        np.sinh(a); np.cosh(a); np.tanh(a); np.arcsinh(a); np.arccosh(p); np.arctanh(a / 5)
        np.arctan2(a, b); np.hypot(a, b); np.cbrt(a); p ** b; 2.0 ** a; np.float_power(p, k)
        np.logaddexp(p, b); np.logaddexp2(p, b); np.deg2rad(a); np.degrees(a); np.sinc(a / 9)
        special.erf(a); special.expit(a); special.xlogy(a, p); special.gammaln(p + 3)
        math.sqrt(p[0, 0]); math.exp(u[1]); math.log(p[0, 1], 2); math.atan2(u[0], u[1])
    """),
    "reductions": (0, """
        a.sum(); np.sum(a, 0); a.sum(axis=-1, keepdims=True); t.sum((0, 2)); t.sum(axis=())
        k.sum(); w.sum(0); h.sum(dtype=np.float64); k.sum(1, np.int8); a.sum(where=w)
        np.sum(a, axis=1, where=v > 0, initial=2); a.sum(0, out=v); a[:0].sum(0)
        u.sum(keepdims=True)
        a.prod(1); np.prod(k, axis=0); np.prod(a, 1, where=w); a[:, :0].prod()
        a.max(); x.max(0); np.min(x, axis=1, keepdims=True); np.amax(t, (1, 2)); k.min(); w.max(1)
        a.max(1, where=w, initial=-9); np.ptp(a, axis=0); a.max(initial=9)
        w.any(); np.all(a, axis=0); w.any(1, keepdims=True); np.all(a > 0, where=w); x.all()
        a.mean(); np.mean(k, 0); h.mean(1, keepdims=True); t.mean((0, 1)); w.mean(); a.mean(where=w)
        h.mean(dtype=float); np.average(a, 1, weights=p[0]); np.average(a); np.trapezoid(a, axis=0)
        np.count_nonzero(a); np.count_nonzero(w, axis=1); np.add.reduce(a); np.maximum.reduce(t, 2)
        np.logical_and.reduce(w, axis=1); np.bitwise_or.reduce(k); sum(u); max(u); min(u[0], 1.5)
        sum(a); any(w[0]); np.linalg.norm(a, 1, axis=1); np.linalg.norm(u, np.inf)
    """),
    "nan and arg forms": (0, """
        np.nansum(x); np.nansum(x, 1, keepdims=True); np.nanprod(x, 0); np.nanmean(x, 0)
        np.nanmax(x); np.nanmin(x, axis=1); np.nansum(k); np.nancumsum(x, 1); np.nansum(x, where=w)
        a.argmax(); a.argmin(0); np.argmax(t, -1); x.argmax(1); np.argmin(x); a.T.argmax()
        k.argmax(axis=1, keepdims=True); w.argmax(0); np.nanargmax(x); np.nanargmin(x, axis=0)
        np.nanmean(x, where=w)
    """),
    "spread": (_SUMMED, """
        a.var(); a.std(0); np.var(k, 1, ddof=1); np.std(h, axis=1, keepdims=True); a.std(where=w)
        h.var(dtype=float); np.nanvar(x, 0); np.nanstd(x); z.var(); np.linalg.norm(u)
        np.linalg.norm(a); np.linalg.norm(a, axis=1, keepdims=True); np.linalg.norm(z)
        np.linalg.norm(a, "fro"); np.linalg.norm(u, 3); np.linalg.norm(k, axis=0)
    """),
    "products": (0, """
        a @ b.T; a @ v; u @ a; u @ u; np.dot(a.T, b); a.dot(v); np.dot(2, a); t @ b.T; k @ k.T
        h @ v; w @ w.T; a[::-1, ::2] @ b.T[::2]; np.dot(t, b.T); np.matmul(a, b.T, out=q)
        np.outer(u, v); np.inner(a, b); np.vdot(a, b); np.multiply.outer(u, v); np.kron(a[:2], b)
        np.subtract.outer(u, u); np.cross(a[:, :3], b[:, :3]); np.trace(q); q.trace(1)
        np.einsum("ij,kj->ik", a, b); np.einsum("ij,ij->i", a, b); np.einsum("ii", q)
        np.einsum("ij->ji", a); np.einsum("bij,kj,k", t, a, u); np.einsum("...j,j->...", t, v)
        np.einsum("ii->i", q); np.einsum("i,j", u, v); np.einsum("ij,kj", a, b, optimize=True)
        np.tensordot(t, a); np.tensordot(a, b, (0, 0)); np.tensordot(u, v, 0); a[:, :0] @ b.T[:0]
    """),
    "creation": (0, """
        np.zeros(a.shape); np.ones((len(u), 2), int); np.full(len(v), 2.5); np.full((2, 3), u[0])
        np.zeros_like(k); np.ones_like(a.T, dtype=bool); np.full_like(k, 2.7)
        np.empty_like(a).shape
        np.zeros_like(a, shape=3); np.zeros(()); np.zeros(a.shape, order="F"); np.zeros(3, a.dtype)
        np.ndarray((len(u), 2), a.dtype).shape; np.zeros_like(a.T, order="C"); np.eye(3, k=1)
        np.arange(len(u)); np.arange(1, len(v), 2); np.arange(len(u), 0, -1.0); np.arange(0, 1, 0.1)
        np.linspace(0, 1, len(u)); np.linspace(u[0], 9, len(v), endpoint=False)
        np.eye(len(u)); np.eye(len(u), len(v), 1, int); np.identity(3); np.tri(len(u), k=-1)
        np.diag(u); np.diag(a, 1); np.meshgrid(u, v); np.meshgrid(u, v, indexing="ij")
        np.mgrid[: len(u), 1:4]; np.ogrid[:3, : len(v)]; np.indices(a.shape)
        np.fromfunction(lambda i, j: i * j, a.shape); np.array([u[0], 1, v[1]]); np.array([u, u])
        np.array(a); np.asarray(a); np.asarray(k, float); np.ascontiguousarray(a.T); np.copy(a.T)
    """),
    "rearranging": (0, """
        np.pad(a, 1); np.pad(u, (2, 0), constant_values=7); np.pad(a, ((1, 2), (0, 1)), "edge")
        np.pad(a, 2, "wrap"); np.pad(a, 2, mode="reflect"); np.pad(k, 1, "symmetric")
        np.roll(u, 1); np.roll(a, -2, 1); np.roll(a, 3); np.roll(a, (1, 40), (0, 1))
        np.roll(u, i[0])
        np.diff(u); np.diff(a, 2, axis=0); np.diff(w); np.diff(u, prepend=0); np.gradient(a)
        np.gradient(u, 0.5); np.flip(t); np.flip(a, 1); np.flipud(a); np.fliplr(a)
        np.tile(u, 2); np.tile(a, (2, 1, 3)); np.tile(v, (len(u), 1)); np.repeat(u, 3)
        a.repeat(2, axis=1); np.repeat(a, 2); np.repeat(u, abs(i)); np.triu(a); np.tril(t, -1)
        np.triu(k, 2); np.concatenate([a, k]); np.concatenate((a, q), axis=1); np.stack([a, b], -1)
        np.vstack([v, a]); np.hstack([u, v]); np.column_stack([u, a]); np.append(u, 1)
        np.concatenate([[0], u]); np.triu(u); np.outer(a, 2); np.ascontiguousarray(a[:, 1:])
    """),
    "views": (0, """
        a.T; t.transpose(2, 0, 1); t.mT; np.moveaxis(t, 0, -1); t.swapaxes(0, 1); a.reshape(-1)
        t.reshape(2, -1); a.T.reshape(-1); a.ravel(); a.T.ravel(); a.flatten(); a[None, ..., None]
        np.expand_dims(u, 1); a[:1].squeeze(0); np.atleast_2d(u); np.broadcast_to(v, a.shape)
        a.diagonal(); np.lib.stride_tricks.sliding_window_view(u, 3); a[1, ...]; u[2, ...]
        a.real; a.imag; a.conj(); a.astype(float, copy=False); a[:]; a[-99:99:2, 9:1:-3]
        a.shape; a.size; a.ndim; a.nbytes; a.dtype; a[1, 2]; a[1, 2].item()
    """),
    "scans": (0, """
        u.cumsum(); np.cumsum(a); a.cumsum(0); np.cumsum(t, axis=-1); k.cumsum(1); w.cumsum()
        np.cumsum(h, dtype=float); a.cumprod(1); np.cumprod(k, 0); np.cumsum(u[::-1])[::-1]
        np.maximum.accumulate(u); np.minimum.accumulate(x, axis=1); np.add.accumulate(a)
        np.cumsum(a, axis=0, out=b); np.logical_or.accumulate(w); a[:0].cumsum(0)
    """),
    "index arrays and masks": (0, """
        u[i]; a[i]; a[:, j]; a[i, i % 3]; a[i[:, None], j]; t[0, i]; t[0, :, j]; t[:, i, 1:]
        t[i % 2, :, i % 3]; a[[0, 2]]; u[k % 3]; a[i[0]]; a[np.arange(len(a)), a.argmax(1)]
        np.take(a, i); a.take(j, axis=1); np.take_along_axis(a, k % 3, 1)
        a[w]; a[u > 0]; a[:, v > 0]; t[:, w]; a[w].sum(); a[a > 9]; x[~np.isnan(x)].mean()
        np.nonzero(w); np.where(u > 0); np.flatnonzero(a); a[np.where(w)]; a.T[w.T]; a[u > 0, 1]
        np.bincount(abs(i)); np.bincount(abs(i), u, minlength=20); np.histogram(a, 4, (-4, 4))
    """),
    "complex": (0, """
        z * z + a; z - 1j; z * 2; z ** 2; z.real; z.imag; z.conj(); np.conj(y); y * y; y + a; y * h
        a + 1j * b; z == y; z.sum(); y.sum(0); z @ z.T; z @ v; np.vdot(z, z); z.cumsum(1); z[w]
        np.where(w, z, 0); np.isnan(z * x); z.astype(np.complex64); a.astype(complex); z[0, 1]
        complex(u[0], u[1]); np.zeros_like(y); np.outer(z[0], y[1]); np.einsum("ij,ij->j", z, y)
    """),
    "rounded complex": (_ROUNDED, """
        abs(z); abs(y); np.angle(z); z / (p + 1j); np.exp(1j * a); np.exp(y); np.sqrt(z); z.mean()
        np.log(z + 9); np.sin(z); z ** 3; abs(z[0, 0])
    """),
}  # fmt: skip
_TOGETHER = 6


def arguments(names, n, m):
    x = whole((n, m), seed=3)
    x[0, 1] = x[2, 0] = x[2, 2] = np.nan
    made = {"a": whole((n, m)), "b": whole((n, m), seed=1), "p": abs(whole((n, m), seed=2)) + 1}
    made |= {"u": whole(n), "v": whole(m, seed=1), "q": whole((n, n)), "t": whole((2, n, m))}
    made |= {"x": x, "k": whole((n, m), "i4", 4), "h": whole((n, m), "f4", 5)}
    made |= {"z": whole((n, m), "c16", 6), "y": whole((n, m), "c8", 7), "w": whole((n, m), "?")}
    made |= {"i": whole(n, "i8", 8), "j": whole(m, "i8", 9), "written": np.zeros(1)}
    return tuple(made[name] for name in names)


def check_expressions(expressions, ulps, as_routine):
    """A function that writes to an argument cannot be a graph, and so becomes a routine."""
    names = ["written", *sorted({*re.findall(r"\b[abpuvqtxkhzywij]\b", " ".join(expressions))})]
    lines = ["written[0] = 1"] * as_routine + [f"return {', '.join(expressions)},"]
    function = define("\n    ".join([f"def f({', '.join(names)}):", *lines]), special=scipy.special)
    check(function, lambda: arguments(names, 5, 7), lambda: arguments(names, 11, 6), ulps=ulps)


def failures(expressions, ulps, as_routine):
    """Those that fail alone, each with its error, or else all of them if they fail together."""
    try:
        check_expressions(expressions, ulps, as_routine)
    except (AssertionError, TraceError) as error:
        singles = expressions if len(expressions) > 1 else []
        alone = [found for x in singles for found in failures([x], ulps, as_routine)]
        return alone or [f"{'; '.join(expressions)}: {error}"]
    return []


def batches():
    for topic, (_, text) in TOPICS.items():
        expressions = [x.strip() for x in re.split(r"[;\n]", text.strip())]
        for start in range(0, len(expressions), _TOGETHER):
            batch = expressions[start : start + _TOGETHER]
            yield pytest.param(topic, batch, id=f"{topic}: {batch[0]}")


@pytest.mark.parametrize(("topic", "expressions"), [*batches()])
def test_in_a_routine(topic, expressions):
    found = failures(expressions, TOPICS[topic][0], as_routine=True)
    assert not found, "\n".join(found)


@pytest.mark.parametrize(("topic", "expressions"), [*batches()])
@sweep(1 / 8)
def test_alone_as_a_formula(topic, expressions):
    """Most of these become graphs."""
    found = [x for own in expressions for x in failures([own], TOPICS[topic][0], as_routine=False)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize(
    "body",
    [
        "return a.T @ (a @ v)",
        "t = a @ v; return (t * 2 - u) @ a, t",
        "return a.T @ np.maximum(np.dot(a, v), u)",
        "return a.T @ (a @ v)[::-1]",
        "t = a @ v; return a.T @ (t - t[0])",
        "t = a @ v; v[:] = 1; return a.T @ t",
        "t = a @ v; a[0] = 1; t += u; return a.T @ t",
        "t = a @ v; u[:] = a.T[0] * t; return a[:, 1:].T @ t",
        "return a.sum(0), a.max(axis=0), (a * u[:, None]).reshape(len(a), 2, -1).min(0), u @ a",
    ],
)
def test_tall_matrices_are_read_in_blocks_of_rows(body, dtype):
    def call(rows, columns):
        return whole((rows, columns), dtype), whole(rows, dtype, 1), whole(columns, dtype, 2)

    function = define(f"def f(a, u, v):\n    u[0] = 0\n    {body}")
    check(function, call(1031, 134), call(5, 6), call(300, 18))


@pytest.mark.parametrize("dtype", ["f8", "i8", "u1"])
@pytest.mark.parametrize("limits", [None, (0, 100), (0.1, 70.3)])
def test_a_histogram_puts_values_on_the_edges_where_numpy_does(dtype, limits):
    def f(x, bins, limits):
        return np.histogram(x, bins, limits), np.histogram(x, bins, limits, weights=x // 1.0)

    def call(bins):
        edges = np.linspace(*limits or (0, 100), bins + 1)
        x = np.concatenate([edges, np.nextafter(edges, -1), np.nextafter(edges, 200)])
        return x.astype(dtype), bins, limits

    check(f, call(7), call(50), call(333))
