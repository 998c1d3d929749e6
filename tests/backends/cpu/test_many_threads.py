"""Large steps are cut into enough pieces for many threads, and the cut does not change the bits."""

from functools import partial

import numpy as np
import pytest

import kernelwise as kw
from kernelwise.backends.cpu.common.shares import balanced_shares
from kernelwise.dispatch.calls.op_function import functions
from kernelwise.tuning.select import candidates

from support import ordinary, sample

ZERO = np.array(77, "u1")


def op(name, **options):
    return partial(functions()[name], **options)


def decoding(rows, **options):
    function = op("quantised_linear", outputs=576, block=32, code_dtype="int4", **options)
    return function, ordinary((rows, 256)), sample("u4", (36, 32, 16)), ordinary((36, 8, 16))


def integer_conv(side, inputs, outputs, groups=1):
    x, weight = (
        sample("u1", (1, side, side, inputs)),
        sample("i1", (outputs, inputs // groups, 3, 3)),
    )
    return op("integer_conv", padding=((1, 1),), groups=groups), x, weight, ZERO


CALLS = {
    "few long rows": lambda: (kw.add, ordinary((3, 400_001)), ordinary((3, 1))),
    "colours": lambda: (kw.subtract, ordinary((700, 700, 3)), ordinary(3)),
    "square transpose": lambda: (kw.permute, ordinary((1000, 1000)), (1, 0)),
    "tall transpose": lambda: (kw.permute, sample("u1", (70, 30_001)), (1, 0)),
    "short rows": lambda: (kw.permute, sample("u1", (11, 200_001)), (1, 0)),
    "layer_norm": lambda: (kw.layer_norm, ordinary((512, 384))),
    "softmax down columns": lambda: (kw.softmax, ordinary((300, 4096)), 0),
    "attention": lambda: (kw.attention, *[ordinary((1, 12, 512, 32))] * 3),
    "causal attention": lambda: (
        partial(kw.attention, causal=True),
        *[ordinary((1, 12, 250, 32))] * 3,
    ),
    "quantised weight": lambda: decoding(200),
    "rounded rows": lambda: decoding(200, rounds_x=True),
    "int8 at 7x7": lambda: integer_conv(7, 256, 512),
    "int8 at 14x14": lambda: integer_conv(14, 128, 128),
    "int8 depthwise": lambda: integer_conv(14, 968, 968, 968),
    "cumsum": lambda: (op("accumulate"), ordinary((90, 12_301))),
    "argmax": lambda: (op("arg_extreme"), ordinary((90, 12_301)), 0),
    "scatter": lambda: (
        op("scatter"),
        ordinary((29, 12_301)),
        np.arange(90) % 29,
        ordinary((90, 12_301)),
    ),
    "gather": lambda: (op("gather"), ordinary((5, 300_001)), np.int64([3, 0, 4])),
    "grid_sample": lambda: (op("grid_sample"), ordinary((1, 260, 9, 9)), ordinary((1, 40, 40, 2))),
}


def plans(function, *args):
    """For each generated kernel that takes the call: its step, and its plan for some threads."""
    options = getattr(function, "keywords", {})
    (step,) = getattr(function, "func", function).steps((*args, *options.values()), (*options,))
    op, problem, _ = step.task
    problem = op.with_constants(problem, args.__getitem__) if "integer" in op.name else problem
    for kernel in kw.builtin_kernels().filter(lambda k: k.key.op == op.name):
        if kernel.key.variant.startswith("simd") and not candidates.rejection(op, kernel, problem):
            yield (
                kernel.cost(problem),
                step,
                partial(kernel.function.plan, problem, **kernel.key.params),
            )


@pytest.mark.parametrize("name", CALLS)
def test_most_of_the_threads_are_busy(name):
    *_, plan = min(plans(*CALLS[name]()), key=lambda found: found[0])
    for threads in (6, 16, 24, 64):
        units = max(plan(threads).launches, key=lambda launch: launch.seconds).units
        rounds = -(-units // threads)
        assert units >= 0.75 * threads * rounds, (threads, units)


@pytest.mark.parametrize("name", CALLS)
def test_the_pieces_give_the_bits_of_one_thread(name):
    function, *args = CALLS[name]()
    _, step, plan = min(plans(function, *args), key=lambda found: found[0])
    results = []
    for threads in (1, 24, 64):
        made = plan(threads)
        made = made._replace(launches=tuple(x._replace(threads=1) for x in made.launches))
        results.append(made.program(step.task.problem, True, False)(*step.values).tobytes())
    assert results[0] == results[1] == results[2]


def test_shares_are_few_unless_more_balance_the_threads():
    assert balanced_shares(32, 49, 2, 4) == balanced_shares(256, 1, 64, 4) == 1
    assert balanced_shares(16, 196, 64, 4) == 4
    assert balanced_shares(3, 200, 2, 4) == 2
