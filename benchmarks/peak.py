"""Our own matmul kernel, BLAS excluded, against the measured FMA peak and against OpenBLAS."""

import numpy as np
from harness import bound, interleaved, turn

import kernelwise as kw
from kernelwise.backends.cpu import probes
from kernelwise.core import settings


def main() -> None:
    print("\n### Generated matmul\n\n| Side | GFLOP/s | FMA peak | Share | OpenBLAS | Against it |")
    print("|--:|--:|--:|--:|--:|--:|")
    probe, probe_flops = probes.fma_probe(settings.current().threads)
    for side in (1024, 2048):
        a, b = np.random.default_rng(0).random((2, side, side), np.float32)
        with kw.config(kernel="simd*"):
            np.testing.assert_allclose(kw.matmul(a, b), a @ b, rtol=1e-4)
            calls = {"ours": bound(kw.matmul, a, b), "peak": probe, "blas": bound(np.matmul, a, b)}
            seconds = interleaved({name: bound(turn, call) for name, call in calls.items()}, 7)
        ours, blas = (2 * side**3 / seconds[name] / 1e9 for name in ("ours", "blas"))
        peak = probe_flops / seconds["peak"] / 1e9
        print(
            f"| {side} | {ours:.0f} | {peak:.0f} | {ours / peak:.0%} | {blas:.0f} | "
            f"{ours / blas:.2f}× |"
        )
