"""Plain NumPy programs under `kw.jit`, against NumPy, and against Numba and JAX adapted by hand."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from importlib.metadata import version
from os import environ
from typing import Any

import harness
import numpy as np
from harness import OURS, duration
from programs import PROGRAMS

import kernelwise as kw

_CALLS = 4  # in a turn


def _inputs(name: str) -> tuple[Any, ...]:
    return PROGRAMS[name].inputs(np.random.default_rng(0))


def assert_same(result: Any, expected: Any) -> None:
    """Sums are taken in other orders, and time steps carry such differences along."""
    assert type(result) is type(expected), (type(result), type(expected))
    if isinstance(expected, dict):
        assert_same([*result.values()], [*expected.values()])
    elif isinstance(expected, tuple | list):
        for pair in zip(result, expected, strict=True):
            assert_same(*pair)
    elif (wanted := np.asarray(expected)).dtype.kind in "fc":
        tolerance = 1e-4 if wanted.dtype.char in "fF" else 1e-8
        scale = np.nanmax(abs(wanted), initial=0)
        np.testing.assert_allclose(result, wanted, tolerance, tolerance * scale, strict=True)
    else:
        np.testing.assert_array_equal(result, wanted, strict=True)


def _seconds(function: Callable[..., Any], inputs: tuple[Any, ...]) -> float:
    """A program may change its inputs, so each call gets its own."""
    given, start = deepcopy(inputs), time.perf_counter()
    function(*given)
    return time.perf_counter() - start


def _turn(function: Callable[..., Any], inputs: tuple[Any, ...]) -> float:
    return min(_seconds(function, inputs) for _ in range(_CALLS))


def _first_calls(name: str) -> list[float]:
    """Each is in a new process: with an empty cache, and then with what that one left."""
    with tempfile.TemporaryDirectory() as folder:
        run = partial(subprocess.check_output, env=environ | {"KERNELWISE_CACHE_DIR": folder})
        return [float(run([sys.executable, __file__, name])) for _ in range(2)]


def _row(name: str, rounds: int) -> tuple[float, ...]:
    import jax
    from programs import for_jax, for_numba

    plain, inputs = PROGRAMS[name].function, _inputs(name)
    calls = {OURS: kw.jit(plain), "NumPy": plain}
    assert_same(*((call(*(own := deepcopy(inputs))), own) for call in calls.values()))
    if name in for_numba.ADAPTED:
        calls["Numba"] = for_numba.ADAPTED[name]
    turns = {peer: partial(_turn, call, inputs) for peer, call in calls.items()}
    if name in for_jax.ADAPTED:
        placed = jax.tree.map(lambda x: jax.device_put(x) if type(x) is np.ndarray else x, inputs)
        ready = partial(lambda own: jax.block_until_ready(own(*placed)), for_jax.ADAPTED[name])
        turns["JAX"] = partial(_turn, ready, ())
    times = harness.interleaved(turns, rounds)
    ours, in_numpy = times.pop(OURS), times.pop("NumPy")
    peer, firsts = min(times, key=times.__getitem__), _first_calls(name)
    ratios = in_numpy / ours, times[peer] / ours
    cells = [f"`{name}`", duration(ours), f"{ratios[0]:.2f}×", f"{ratios[1]:.2f}× {peer}"]
    print(f"| {' | '.join([*cells, *map(duration, firsts)])} |", flush=True)
    return *ratios, *firsts


def main(only: str, rounds: int) -> None:
    print(", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "jax")) + ".")
    print(
        f"\n| Program | {OURS} | Over NumPy | Over the better peer | First call | Warm first call |"
    )
    print(f"|---|{'--:|' * 5}")
    rows = [_row(name, rounds) for name in PROGRAMS if only in name]
    in_numpy, in_peers, cold, warm = zip(*rows, strict=True)
    print()
    for title, ratios in ("NumPy", in_numpy), ("the better peer", in_peers):
        mean = statistics.geometric_mean(ratios)
        print(f"- Over {title}: geometric mean {mean:.2f}×; worst {min(ratios):.2f}×.")
    for title, times in ("First call", cold), ("Warm first call", warm):
        print(
            f"- {title}: median {duration(statistics.median(times))}; worst {duration(max(times))}."
        )


if __name__ == "__main__":
    print(_seconds(kw.jit(PROGRAMS[sys.argv[1]].function), _inputs(sys.argv[1])))
