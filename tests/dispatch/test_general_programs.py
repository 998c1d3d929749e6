"""Which sizes get an exact program and which share a general one, and what that costs."""

import sys
import time

import numpy as np
import pytest

import kernelwise as kw
from kernelwise import _kwnative
from kernelwise.dispatch.calls.size_history import SizeHistory
from kernelwise.tuning.store import record_files

from support import assert_same, ordinary

SIZE = (0, 0)


@pytest.fixture
def add():
    """kw.add, with no size seen yet."""
    vars(kw.add).pop("_histories", None)
    _kwnative.invalidate()
    kw.reset_stats()
    return kw.add


def python_calls(function, *arguments):
    frames = []
    sys.setprofile(lambda frame, event, _: frames.append(frame) if event == "call" else None)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return len(frames)


def test_the_second_size_gets_the_program_for_all_others(add):
    for n in (10, 20):
        add(*[ordinary(n)] * 2)
    compiled = kw.stats().kernels_compiled
    for n in (2, 3, 1000, 4099):
        assert python_calls(add, *[ordinary(n)] * 2) == 0
    stats = kw.stats()
    assert (stats.programs_chosen, stats.kernels_compiled) == (2, compiled)
    assert (stats.ops["add"].calls, stats.ops["add"].elements) == (6, 5134)
    assert "2 programs chosen" in str(stats)


def test_sizes_that_were_equal_must_stay_equal_or_broadcast(add):
    for n in (10, 20):
        add(ordinary(n), ordinary(n))
    with pytest.raises(kw.ShapeError, match=r"\(7,\) and \(8,\) do not broadcast"):
        add(ordinary(7), ordinary(8))
    assert_same(add(ordinary(7), ordinary(1)), ordinary(7) + ordinary(1))
    with pytest.raises(kw.ShapeError, match="out has shape"):
        for n, m in ((4, 4), (5, 5), (6, 7)):
            add(ordinary(n), ordinary(n), out=ordinary(m))


def test_other_strides_are_not_taken_for_the_examples(add):
    wide = ordinary((40, 50))
    for rows, columns in ((3, 50), (4, 20), (5, 30), (6, 50)):
        for x in (wide[:rows, :columns], wide[:rows, :columns:2], wide[rows::-1, columns::-1]):
            assert_same(add(x, x), x + x)
            assert_same(add(x.T, 1), x.T + 1)
            assert add(x.T, 1).strides == (x.T + 1).strides


def test_a_result_too_large_for_any_array_is_refused(add):
    def outer(rows, columns):
        one = np.float32([1])
        return add(np.broadcast_to(one, (rows, 1)), np.broadcast_to(one, columns))

    assert [outer(n, n + 1).shape for n in (2, 3)] == [(2, 3), (3, 4)]
    with pytest.raises(kw.ShapeError, match="too large for any array"):
        outer(2**32, 2**32)


def test_explain_shows_the_symbols_and_guards(add):
    for n in (10, 20):
        add(ordinary(n), ordinary(n))
    report = str(kw.explain(add, ordinary(30), ordinary(30)))
    assert "a.shape[0] = 20, b.shape[0] = 20" in report
    assert "a.shape[0] >= 2" in report and "shape[0] == " in report


def test_a_size_that_keeps_coming_gets_a_program_of_its_own(add):
    add(*[ordinary(10)] * 2)
    x, deadline = ordinary(50_000), time.monotonic() + 60
    while kw.stats().programs_chosen < 3 and time.monotonic() < deadline:
        for _ in range(500):
            add(x, x)
    assert kw.stats().programs_chosen >= 3
    assert_same(add(x, x), x + x)


def test_a_race_at_one_size_leaves_general_programs_in_place(add):
    for n in (10, 20):
        add(*[ordinary(n)] * 2)
    record_files.invalidate_choices(keep_general=True)
    assert python_calls(add, *[ordinary(30)] * 2) == 0
    record_files.invalidate_choices()
    assert python_calls(add, *[ordinary(30)] * 2) > 0


def reviews_until_a_new_program(sizes, example):
    """Each review stands for a quarter of the time that choosing takes."""
    history = SizeHistory({SIZE: example})
    earned = (history.earns_own_program({SIZE: n}, {SIZE: example}, 0.25, 1) for n in sizes)
    return next((count for count, yes in enumerate(earned, start=1) if yes), None), history


def test_no_program_is_chosen_before_it_can_pay():
    assert reviews_until_a_new_program([300] * 99, 200)[0] == 5
    assert reviews_until_a_new_program([*range(130, 150)] * 99, 200)[0] > 20 * 40
    assert reviews_until_a_new_program(range(201, 500), 200)[0] is None
    count, history = reviews_until_a_new_program(range(9000, 9999), 200)
    assert count == 120 and history.varying({SIZE: 9119}) == {SIZE}


def test_a_bands_program_leaves_other_sizes_to_the_general_one(add, monkeypatch):
    for n in (10, 20):
        add(*[ordinary(n)] * 2)
    monkeypatch.setattr("kernelwise.dispatch.calls.size_history._BAND_PAYBACK", 0)
    sizes = iter(range(140_000, 500_000))
    wide = ordinary(500_000)
    while kw.stats().programs_chosen < 3:
        x = wide[: next(sizes)]
        assert_same(add(x, x), x + x)
    assert "a.shape[0] >= 131072" in str(kw.explain(add, *[wide[:200_001]] * 2))
    assert "a.shape[0] = 20," in str(kw.explain(add, *[wide[:77]] * 2))


def test_memory_shrinks_after_one_huge_call(add):
    for n in (10, 20, 30_000_000):
        add(*[np.ones(n, "f4")] * 2)
    x, deadline = ordinary(20_000), time.monotonic() + 60
    while _kwnative.pooled_bytes() > 1e7 and time.monotonic() < deadline:
        add(x, x)
    assert _kwnative.pooled_bytes() <= 1e7
