"""Random programs with views, mutation and loops. The stress target's `jit` part runs many more."""

from collections import Counter

import numpy as np
import pytest
import sampling
from numpy_programs import check_program, program
from plain_calls import compare_calls

SEEDS = range(250 if sampling.full else 40)


@pytest.mark.parametrize("seeds", [SEEDS[n : n + 10] for n in SEEDS[::10]], ids=str)
def test_programs_agree_with_numpy_and_most_compile_whole(seeds):
    outcomes, failures = Counter(), []
    for seed in seeds:
        try:
            outcomes[check_program(program(seed))] += 1
        except AssertionError as failure:
            failures.append(f"seed {seed}: {failure}")
    assert not failures, "\n\n".join(failures)
    assert outcomes["compiled"] >= 0.7 * (len(seeds) - outcomes["in parts"]), outcomes


def test_a_seed_always_gives_the_same_program():
    assert program(3).source == program(3).source != program(4).source


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: (x[1:] + 1, 1.0), r"result\[0\] is\n"),
        (lambda x: (x[1:].astype("f4"), 1.0), "has dtype"),
        (lambda x: (x[1:], np.float64(1)), "not a <class 'float'>"),
        (lambda x: (x[1:].copy(), 1.0), "lacks .*overlaps"),
        (lambda x: (x[1:], x.base.put(0, 7) or 1.0), r"argument\[0\].base is"),
        (lambda x: x[9], "it raised IndexError"),
    ],
)
def test_the_comparison_notices_a_fault(wrong, message):
    with pytest.raises(AssertionError, match=message):
        compare_calls(wrong, lambda x: (x[1:], 1.0), lambda: (np.zeros(4)[1:],))
