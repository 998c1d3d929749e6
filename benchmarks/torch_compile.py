"""`torch.compile(backend="kernelwise")` against eager PyTorch, and Inductor with freezing."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from os import environ
from typing import Any
from unittest import mock

import encoders
import harness
import torch
from harness import OURS, duration
from torch.utils._pytree import tree_leaves
from torch_models import ALTERNATING, CASES, Case

from kernelwise.frontends.torch import part

_IN_TURNS = "In turns with PyTorch"


def _case(name: str) -> Case:
    torch.manual_seed(0)
    return CASES.get(name, ALTERNATING)()


def _compiled(backend: str, function: Callable[..., Any], strict: bool) -> Callable[..., Any]:
    options = {"freezing": True} if backend == "inductor" else {"strict": strict, "frozen": True}
    return torch.compile(function, backend=backend, options=options)


def _forms(function: Any, inputs: tuple[Any, ...]) -> list[Case]:
    """A network with convolutions also runs channels last."""
    if not (isinstance(function, torch.nn.Module) and inputs[0].ndim == 4):
        return [(function, inputs)]
    last = {"memory_format": torch.channels_last}
    return [(function, inputs), (deepcopy(function).to(**last), (inputs[0].to(**last),))]


def _first_results(backend: str, name: str, folder: str, runs: int) -> list[float]:
    """Each is in a new process: with an empty cache, and then with what that one left."""
    cache = "TORCHINDUCTOR_CACHE_DIR" if backend == "inductor" else "KERNELWISE_CACHE_DIR"
    run = partial(subprocess.check_output, env=environ | {cache: folder})
    return [float(run([sys.executable, __file__, backend, name])) for _ in range(runs)]


def _assert_close(results: Any, expected: Any) -> None:
    for ours, theirs in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        if torch.is_tensor(theirs):
            bound = encoders.TOLERANCE * float(theirs.abs().max())
            torch.testing.assert_close(ours, theirs, rtol=0, atol=bound)


def _row(name: str, rounds: int) -> tuple[float, float]:
    forms = _forms(*_case(name))
    function, inputs = forms[0]
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        firsts = _first_results(OURS, name, ours, 2) + _first_results("inductor", name, theirs, 2)
        torch.compiler.reset()
        calls = {OURS: partial(_compiled(OURS, function, name in CASES), *inputs)}
        calls |= {f"eager {n}": partial(form[0], *form[1]) for n, form in enumerate(forms)}
        # Freezing converts a network to channels last by itself.
        calls["inductor"] = partial(_compiled("inductor", function, False), *inputs)
        with torch.inference_mode(), mock.patch.dict(environ, TORCHINDUCTOR_CACHE_DIR=theirs):
            expected = function(*inputs)
            for peer in OURS, "inductor":
                _assert_close(calls[peer](), expected)
            turns = {peer: partial(encoders.turn, call) for peer, call in calls.items()}
            if name == _IN_TURNS:
                on_own_threads = mock.patch.object(part, "openmp_entry", lambda: 0)
                turns["own threads"] = on_own_threads(turns[OURS])
            times = harness.interleaved(turns, rounds)
    eager = min(seconds for peer, seconds in times.items() if peer.startswith("eager"))
    ratio = min(eager, times["inductor"]) / times[OURS]
    steady = " | ".join(map(duration, (times[OURS], eager, times["inductor"])))
    cold, warm = (", ".join(map(duration, firsts[n::2])) for n in range(2))
    print(f"| {name} | {steady} | {ratio:.2f}× | {cold} | {warm} |", flush=True)
    if name == _IN_TURNS:
        print(f"| The same on threads of our own | {duration(times['own threads'])} | | | | | |")
    return ratio, firsts[0] / firsts[2]


def main(only: str, rounds: int) -> None:
    print(f"\n| Case | {OURS} | Eager | Inductor | Speed | First result: ours, Inductor's | Warm |")
    print(f"|---|{'--:|' * 6}")
    rows = [_row(name, rounds) for name in CASES if only in name]
    if only in _IN_TURNS:
        _row(_IN_TURNS, rounds)
    if rows:
        ratios, shares = zip(*rows, strict=True)
        mean = statistics.geometric_mean(ratios)
        print(f"\nWithout the rows in turns: geometric mean {mean:.2f}×; worst {min(ratios):.2f}×.")
        print(f"A cold first result takes at most {max(shares):.2f} of Inductor's time.")


if __name__ == "__main__":
    plain, given = _case(sys.argv[2])
    with torch.inference_mode():
        start = time.perf_counter()
        _compiled(sys.argv[1], plain, False)(*given)
        print(time.perf_counter() - start)
