"""Hints are followed, or else reported."""

import warnings

import numpy as np
import pytest
from graph.layout.networks import check, random_network, whole

import kernelwise as kw
from kernelwise import LayoutHint

X, W = whole(1, 16, 9, 9), whole(16, 16, 3, 3, seed=1)


def network(x):
    return kw.max_pool(kw.relu(kw.conv(x, W)), 2)


def layouts(*hints, function=network, x=X):
    with kw.config(layout_hints=hints):
        check(function, x)
        return {step.op: step.layout for step in kw.explain(kw.jit(function), x).steps}


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NCHW8c", "NCHW16c", "NHCW"])
@pytest.mark.parametrize("target", ["conv", "convolution", "relu", "activation"])
def test_a_hint_names_an_op_or_a_kind(target, layout):
    assert layouts(LayoutHint(target, layout))["conv"] == layout


def test_the_highest_priority_wins_and_then_the_first():
    low, high = LayoutHint("conv", "NHWC"), LayoutHint("convolution", "NCHW", priority=2)
    assert layouts(low, high)["conv"] == layouts(high, low)["conv"] == "NCHW"
    assert layouts(LayoutHint("conv", "NCHW8c"), low)["conv"] == "NCHW8c"


def test_neighbours_in_different_blocks():
    found = layouts(LayoutHint("conv", "NCHW4c"), LayoutHint("pooling", "NCHW8c"))
    assert (found["conv"], found["max_pool"]) == ("NCHW4c", "NCHW8c")


def test_a_hint_applies_to_steps_of_its_rank():
    hints = LayoutHint("conv", "NLC"), LayoutHint("conv", "NCDHW8c"), LayoutHint("conv", "NCHW")
    for rank, expected in [(1, "NLC"), (2, "NCHW"), (3, "NCDHW8c")]:
        weight, x = whole(16, 3, *[2] * rank), whole(2, 3, *[5] * rank)
        assert layouts(*hints, function=lambda x, w=weight: kw.conv(x, w), x=x)["conv"] == expected


@pytest.mark.parametrize(
    ("kind", "op", "function"),
    [
        ("reduction", "sum", lambda x: kw.sum(x, 2, keepdims=True)),
        (
            "normalization",
            "batch_norm",
            lambda x: kw.batch_norm(x, W[0, :, 0, 0], np.ones(16, "f4"), eps=0),
        ),
        ("elementwise", "add", lambda x: x + x[..., ::-1]),
    ],
)
@pytest.mark.parametrize("layout", ["NHWC", "NCHW8c"])
def test_other_kinds(kind, op, function, layout):
    found = layouts(LayoutHint(kind, layout), function=lambda x: function(kw.max_pool(x, 2)))
    assert found[op] == layout


def test_fully_connected():
    found = layouts(
        LayoutHint("fully_connected", "CN"),
        function=lambda x: kw.linear(x, W[:, :9, 0, 0]),
        x=X[0, 0],
    )
    assert found["linear"] == "CN"


@pytest.mark.parametrize("seed", range(3))
def test_hints_that_pull_apart(seed):
    hints = (
        LayoutHint("conv", "NCHW8c"),
        LayoutHint("pooling", "NCHW"),
        LayoutHint("elementwise", "NHWC", 0.5),
    )
    with kw.config(layout_hints=hints), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        check(*random_network(seed + 50, length=6))


@pytest.mark.parametrize(
    ("hint", "function", "reason"),
    [
        (LayoutHint("conv", "NCHW32c"), network, "whole blocks of 32 channels"),
        (LayoutHint("conv", "DHWC"), network, "its axes are not the layout's"),
        (LayoutHint("add", "NHWC"), lambda x: x + 1, "which axis is which is unknown"),
    ],
)
def test_a_hint_that_cannot_be_followed_is_reported(hint, function, reason):
    with kw.config(layout_hints=[hint]):
        with pytest.warns(UserWarning, match=reason):
            check(function, X)
        assert reason in str(kw.explain(kw.jit(function), X))


def test_auto_layout_off_outranks_hints_and_says_so():
    with kw.config(layout_hints=[LayoutHint("conv", "NHWC")], auto_layout=False):
        report = kw.explain(kw.jit(network), X)
    assert report.steps[0].layout == "NCHW"
    assert "auto_layout is off" in report.notes[0]


def test_bad_hints():
    with (
        kw.config(layout_hints=[LayoutHint("cnov", "NHWC")]),
        pytest.raises(kw.Error, match="no op"),
    ):
        kw.jit(network)(X)
    for arguments in [
        (kw.conv, "NHWC"),
        ("conv", "NHW"),
        ("conv", "N-C"),
        ("conv", "NHWC", "high"),
    ]:
        with pytest.raises(kw.Error):
            LayoutHint(*arguments)
    for hints in (LayoutHint("conv", "NHWC"), ["NHWC"]):
        with pytest.raises(TypeError, match="LayoutHint"):
            kw.config(layout_hints=hints)
