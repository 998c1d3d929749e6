"""Reports, statistics, profiles and plots."""

import io
import json
import sys
import threading
import time

import numpy as np
import pytest
from tuning.kit import timed_op

import kernelwise as kw
from kernelwise.tuning.measure import machine_limits
from kernelwise.tuning.store import record_files

X = np.arange(1000, dtype="f4")


def test_explain_runs_nothing_and_labels_each_figure(clock):
    double, add = timed_op(clock)
    add("priced", 0.01, cost=lambda problem: 0.5)
    add("unpriced", 0.01)
    add("unfit", 0.01, dtypes=["int8"])
    report = kw.explain(double, X)
    assert (clock.log, record_files.all_records()) == ([], [])
    listed = [(c.kernel.variant, c.seconds, c.measured) for c in report.steps[0].candidates]
    assert listed == [("priced", 0.5, False)] + [
        (n, None, False) for n in ("unpriced", "reference", "unfit")
    ]
    rows = [" ".join(line.split()) for line in str(report).splitlines()[3:]]
    assert rows[0] == "* priced 1 500 ms predicted serves only once it has passed validation"
    assert rows[2:] == ["reference 1 unavailable", "unfit rejected it takes int8, not float32"]


def test_tune_reports_measurements_as_text_and_html(clock):
    double, add = timed_op(clock, reference=0.02)
    add("<b>[red]", 0.01)
    report = kw.tune(double, X)
    assert [c.seconds for c in report.steps[0].candidates] == pytest.approx([0.01, 0.02])
    assert "* <b>[red] 1 10 ms measured" in " ".join(str(report).split())
    assert "&lt;b&gt;[red]</td>" in report._repr_html_()
    assert not kw.stats().ops


@pytest.mark.parametrize("look", [kw.explain, kw.tune])
def test_neither_writes_out(look):
    chain = kw.jit(lambda x: kw.convert_layout(x * 2 + 1, "LC", "CL"))
    out = np.zeros((10, 100), "f4")
    with kw.config(budget=0.5):
        (step,) = look(chain, X.reshape(100, 10), out=out).steps
        look(kw.add, out, 1, out=out)
    assert not out.any()
    assert (step.op, step.fused, step.layout) == ("multiply", ("add", "convert_layout"), "CL")


def test_conversions_are_listed():
    report = kw.explain(kw.convert_layout, np.ones((4, 5, 3)), "HWC", "CHW")
    assert report.conversions == report.steps
    assert (report.steps[0].input_layouts, report.steps[0].layout) == (("HWC",), "CHW")
    assert kw.explain(kw.add, X, X).conversions == ()


def test_input_that_numpy_takes_has_no_steps_and_a_plain_function_no_report():
    assert "NumPy takes this input" in str(kw.explain(kw.add, np.ma.array([1]), 1))
    with pytest.raises(TypeError, match="explain takes an op"):
        kw.explain(np.add, X, X)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(clock, monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("TTY_COMPATIBLE", raising=False)
    kw.tune(timed_op(clock, reference=0.01)[0], X)
    assert ("Tuning double" in stream.getvalue()) == bool(stream.getvalue()) == terminal


def test_stats_count_what_ran_and_reset(four_cores, registry):
    large = np.ones(1 << 20, "f4")
    for _ in range(2):
        kw.add(X, X)
    kw.add(large, large)
    kw.add(X.astype("c8"), 1)
    with pytest.raises(kw.ShapeError):
        kw.add(X, large)
    stats = kw.stats()
    add = stats.ops["add"]
    assert (add.calls, add.elements, add.failures) == (4, 3000 + large.size, 1)
    assert (add.threaded_share, add.vectorised_share) == (0.25, 0.75)
    assert stats.kernels["add/reference@cpu"].calls == 1
    assert (stats.cache_hit_rate, stats.strategy) == (1 / 5, "adaptive")
    assert stats.registered_kernels == len(registry)
    assert stats.registered_ops == len({kernel.key.op for kernel in registry})
    assert "add 4 1,051,576 1 25% 75%" in " ".join(str(stats).split())

    kw.reset_stats()
    assert (kw.stats().ops, kw.stats().kernels, kw.stats().cache_hit_rate) == ({}, {}, 0)
    kw.add(X, X)
    assert (kw.stats().ops["add"].calls, kw.stats().cache_hit_rate) == (1, 1)


def test_an_error_from_native_code_is_a_failure_too():
    for _ in range(2):
        with pytest.raises(ValueError, match="negative integer powers"):
            kw.power(np.array([1, 2]), np.array([-1, 1]))
    assert (kw.stats().ops["power"].calls, kw.stats().ops["power"].failures) == (0, 2)


def test_stats_give_the_last_measured_time(clock):
    double, add = timed_op(clock, reference=0.02)
    add("only", lambda x: x.size * 1e-5)
    double(X)
    assert (kw.stats().kernels["double/only@cpu"].seconds, kw.stats().ops["double"].elements) == (
        None,
        1000,
    )
    for x in (X, X[:100]):
        kw.tune(double, x)
        assert kw.stats().kernels["double/only@cpu"].seconds == pytest.approx(x.size * 1e-5)
    assert kw.stats().stored_records == 2


def test_a_profile_has_time_rates_and_a_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(machine_limits, "bandwidth", lambda footprint, threads: 1e9)
    monkeypatch.setattr(machine_limits, "peak_flops", lambda threads: 1e12)
    nap = kw.op(lambda x: (time.sleep(0.05), x + 1)[1], name="nap")
    chain = kw.jit(lambda x, gain: x * gain + 1)
    kw.add(X, X)
    with kw.profile() as profile:
        for _ in range(3):
            kw.add(X, X)
        np.testing.assert_array_equal(chain(X, 0.5), X * 0.5 + 1)
        nap(X)
        other = threading.Thread(target=kw.negative, args=(X,))
        other.start()
        other.join()
    kw.add(X, X)

    rows = {row.op: row for row in profile.rows}
    assert {op: row.calls for op, row in rows.items()} == {"add": 3, "multiply+add": 1, "nap": 1}
    add = rows["add"]
    assert (add.bytes, add.flops, add.joules) == (36_000, 3000, None)
    assert add.gigabytes_per_second == pytest.approx(36e-6 / add.seconds)
    assert profile.share_of_limit(add) == pytest.approx(add.gigabytes_per_second)
    assert rows["nap"].seconds >= 0.05
    assert (rows["nap"].bytes, rows["nap"].flops) == (8000, None)
    assert all(word in str(profile) for word in ("GB/s", "GFLOP/s", "of limit", "unavailable"))

    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == ["add"] * 3 + ["multiply+add", "nap"]
    assert {event["ph"] for event in events} == {"X"}
    assert events[-1]["dur"] == pytest.approx(rows["nap"].seconds * 1e6)
    assert events[0]["ts"] == 0 < events[0]["dur"] <= events[1]["ts"]


def test_the_limits_are_measured():
    assert 1e8 < machine_limits.peak_flops(1) < 1e13
    assert 1e8 < machine_limits.bandwidth(1 << 16, 1) < 1e13


def test_a_plot_has_a_line_for_each_kernel(clock, tmp_path):
    double, add = timed_op(clock, reference=0.02)
    add("only", 0.01)
    figure = kw.plot(kw.tune(double, x) for x in (X[:10], X))
    lines = {line.get_label(): line for line in figure.axes[0].lines}
    assert set(lines) == {"only", "reference"}
    assert list(lines["only"].get_xdata()) == [80, 8000]
    assert list(lines["only"].get_ydata()) == pytest.approx([8e-6, 8e-4])
    figure.savefig(tmp_path / "speed.png")


def test_plot_says_what_it_lacks(monkeypatch):
    with pytest.raises(ValueError, match="no measurement"):
        kw.plot([kw.explain(kw.add, X, X)])
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        kw.plot([])
