"""Runs random NumPy programs under `jit`, and compares with the plain functions."""

import traceback
from collections import Counter

from numpy_programs import check_program, program


def run(seeds):
    """Goes on after a failure. A crash's seed is the last one printed."""
    outcomes, failed = Counter(), []
    for seed in seeds:
        print(f"seed {seed}", end="\r", flush=True)
        try:
            outcomes[check_program(program(seed))] += 1
        except Exception:
            failed.append(seed)
            print(f"\nseed {seed} failed:", traceback.format_exc(-1, chain=False))
    print(f"\n{outcomes.total()} programs passed: {dict(outcomes)}")
    assert not failed, f"these seeds failed: {failed}"
