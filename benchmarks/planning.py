"""The layout planner: ResNet-18 in kernelwise ops, other plans for it, the solver and the arena."""

import sys
import time
from functools import partial
from pathlib import Path

import harness
import numpy as np
import torch
from harness import OURS, Case, bound, duration
from model_inputs import photographs
from peers import in_torch
from torch.nn import functional

import kernelwise as kw
from kernelwise.graph.layout import tune_graph
from kernelwise.graph.lower import arena

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import resnet

TUNING_SECONDS = 30


def resnet_in_torch(weights, x: np.ndarray, memory_format) -> harness.Call:
    """With batch norm folded and ReLU in place, as PyTorch is fastest."""
    given, layers = {name: torch.from_numpy(array) for name, array in weights.items()}, {}
    for conv in (name[:-7] for name, weight in given.items() if weight.ndim == 4):
        norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
        names = ("running_mean", "running_var", "weight", "bias")
        mean, var, gain, bias = (given[f"{norm}.{name}"] for name in names)
        scale = gain / torch.sqrt(var + 1e-5)
        weight = given[f"{conv}.weight"] * scale[:, None, None, None]
        layers[conv] = weight.contiguous(memory_format=memory_format), bias - mean * scale

    def conv(x, name, stride=1):
        return functional.conv2d(x, *layers[name], stride, layers[name][0].shape[-1] // 2)

    def network(x):
        x = functional.max_pool2d(conv(x, "conv1", 2).relu_(), 3, 2, 1)
        for name in (f"layer{layer}.{block}" for layer in range(1, 5) for block in range(2)):
            stride = 1 + (f"{name}.downsample.0" in layers)
            y = conv(conv(x, f"{name}.conv1", stride).relu_(), f"{name}.conv2")
            x = y.add_(conv(x, f"{name}.downsample.0", 2) if stride > 1 else x).relu_()
        return functional.linear(x.mean((2, 3)), given["fc.weight"], given["fc.bias"])

    return in_torch(network, torch.from_numpy(x).contiguous(memory_format=memory_format))


def other_plans(function, x: np.ndarray) -> dict[str, harness.Call]:
    """Each has had its own steps tuned, so that only its layouts can hold it back."""
    planned, calls = function._plan((x,), ()).planned, {}
    planner = planned.planner

    def steps_of(name: str) -> list:
        return tune_graph.steps_of(planner, tune_graph.alternative_plans(planner)[name])

    for name in tune_graph.alternative_plans(planner).keys() - {tune_graph.PLANNED}:
        steps = steps_of(name)
        tune_graph.tune_steps(planner, steps, set(), time.perf_counter() + TUNING_SECONDS / 3)
        calls[name] = bound(planned.program(steps_of(name))[0], x)
    return dict(sorted(calls.items()))


def arena_over_peak(function, x: np.ndarray) -> float:
    steps = [[v.buffer for v in step.views] for step in function._plan((x,), ()).planned.steps]
    spans = arena.lifetimes(steps).items()
    live = (sum(b.operand.nbytes for b, span in spans if n in span) for n in range(len(steps)))
    return arena.place(steps)[1] / max(live)


def resnets(rounds: int) -> None:
    weights, results, arenas = resnet.load_weights(), [], []
    for batch in (1, 3):
        function, x = kw.jit(partial(resnet.resnet18, weights)), photographs((batch, 3, 224, 224))
        formats = {"PyTorch": torch.contiguous_format, "PyTorch, last": torch.channels_last}
        peers = {name: resnet_in_torch(weights, x, each) for name, each in formats.items()}
        case = Case(f"ResNet-18, batch {batch}", function, (x,), peers, tolerance=1e-4)
        with harness.tuned(budget=TUNING_SECONDS):
            kw.tune(function, x)
            case.variants = other_plans(function, x)
            arenas.append(arena_over_peak(function, x))
        results.append(harness.measure(case, 5 * rounds, budget=0))
    harness.report("ResNet-18 in kernelwise ops", results)
    gaps = [r.ratio(f"{OURS} {name}") / r.ratio() - 1 for r in results for name in case.variants]
    print(f"\nThe tuned plan is at most {max(0, *gaps):.1%} behind a single-layout or greedy one.")
    print(f"The arena is at most {max(arenas):.2f}× the peak of live tensors.")


def solving() -> None:
    weight, x = np.ones((16, 16, 3, 3), np.float32), np.ones((1, 16, 28, 28), np.float32)

    def residual(x, steps):
        for _ in range(steps // 2):
            x = kw.conv(kw.relu(kw.conv(x, weight, padding=1)), weight, padding=1) + x
        return x

    print("\n### Planning a residual network\n\n| Steps | Pricing | Solving |\n|--:|--:|--:|")
    for steps in (100, 1000, 10000):
        planner = kw.jit(residual)._plan((x, steps), ()).planned.planner
        start = time.perf_counter()
        problem = planner.layout_problem()
        priced = time.perf_counter()
        assert problem.best().exact
        solved = time.perf_counter()
        print(f"| {steps} | {duration(priced - start)} | {duration(solved - priced)} |")


def main(only: str, rounds: int) -> None:
    resnets(rounds)
    solving()
