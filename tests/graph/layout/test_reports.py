"""What `explain` shows of a plan."""

import re

import pytest
from graph.layout.networks import whole

import kernelwise as kw
from kernelwise.tuning.select.candidate_table import CandidateTable, ReportedTime

X, W = whole(1, 16, 9, 9), whole(16, 16, 3, 3, seed=1)


@kw.op(name='a "b"]\\<i>--> {c}')
def awkward(x):
    return x


@pytest.fixture
def report():
    function = kw.jit(lambda x: awkward(kw.relu(y := kw.conv(x, W))) + kw.max_pool(y, 1))
    with kw.config(layout_hints=[kw.LayoutHint("conv", "NHWC")]):
        return kw.explain(function, X)


def test_the_table(report):
    first, conv = report.steps[:2]
    assert report.conversions[0] is first
    assert (first.input_layouts, first.layout) == (("NCHW",), "NHWC")
    assert (conv.input_layouts, conv.sources) == (("NHWC", None), (0,))
    assert report.conversion_seconds == sum(step.seconds for step in report.conversions) > 0
    for part in ("NCHW -> NHWC", conv.kernel.label, "Conversions: ", "As written: ", "Layouts: "):
        assert part in str(report)


def test_drawings_have_every_step_and_arrow_and_keep_names_as_text(report):
    arrows = {
        (str(source), str(n)) for n, step in enumerate(report.steps) for source in step.sources
    }
    dot, mermaid = report.to_dot(), report.to_mermaid()
    assert set(re.findall(r"step(\d+) -> step(\d+)", dot)) == arrows
    assert set(re.findall(r'step(\d+) -->\|"[^"]*"\| step(\d+)', mermaid)) == arrows
    for drawing in (dot, mermaid):
        labels = "".join(re.findall(r'"([^"]*)"', drawing)).replace("<br>", "")
        assert "conv" in labels
        assert not set(labels) & set("<>[]{}")
        assert "{c}" not in drawing


def test_measuring_the_plan_alone_does_not_change_its_gain(monkeypatch):
    function = kw.jit(lambda x: kw.max_pool(kw.conv(x, W), 2))
    with kw.config(layout_hints=[kw.LayoutHint("conv", "NHWC"), kw.LayoutHint("pooling", "NHWC")]):
        before, figure = kw.explain(function, X), CandidateTable.reported_time

        def slower_channels_last(contest, contender):
            seconds = figure(contest, contender).seconds
            return ReportedTime(seconds * (3 if contest.task.problem.layout == "NHWC" else 1))

        monkeypatch.setattr(CandidateTable, "reported_time", slower_channels_last)
        after = kw.explain(function, X)
    assert after.seconds > 1.5 * before.seconds
    assert after.gain == pytest.approx(before.gain)
