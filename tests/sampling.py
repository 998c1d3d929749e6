"""`make test` runs a seeded sample of each long sweep, and `make test-full` the whole of it."""

from collections import defaultdict
from math import ceil
from zlib import crc32

import pytest
from hypothesis import settings

_SHARE_OF_EXAMPLES = 1 / 3
full = False
overall = 1.0  # the share of every file's tests that runs, on top of the sweeps' own shares


def sweep(share, per=None):
    """Marks a test with many cases. `per(**parameters)` names a group that has its own sample."""
    return pytest.mark.sweep(share=share, per=per)


def examples(count):
    """The settings of a property test that has so many examples in full."""
    return settings(max_examples=count if full else ceil(count * _SHARE_OF_EXAMPLES * overall**0.5))


def sample(items, share, name=str, group=lambda item: None):
    """At least one of each group, in their order. It goes by their names, so it is repeatable."""
    groups = defaultdict(list)
    for item in items:
        groups[group(item)].append(name(item))
    kept = set()
    for names in groups.values():
        names.sort(key=lambda text: crc32(text.encode()))
        kept.update(names if full else names[: ceil(len(names) * share)])
    return [item for item in items if name(item) in kept]


def selected(tests):
    def name(test):
        return test.nodeid

    sweeps, left_out = defaultdict(list), set()
    for test in tests:
        if mark := test.get_closest_marker("sweep"):
            share, per = mark.kwargs["share"], mark.kwargs["per"]
            group = per and per(**test.callspec.params)
            sweeps[share, test.path, test.originalname, group].append(test)
    for (share, *_), cases in sweeps.items():
        left_out |= set(cases) - set(sample(cases, share, name))
    rest = [test for test in tests if test not in left_out]
    return sample(rest, overall, name, lambda test: test.path)
