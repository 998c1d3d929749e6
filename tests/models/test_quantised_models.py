"""Quantised models lose no more than ONNX Runtime does, and run on the quantised kernels."""

from functools import partial

import decoders
import numpy as np
import onnxruntime
import pytest
from encoders import tokens
from model_inputs import photographs
from quantise_models import RECIPES, original, quantised
from quantised import distance

import kernelwise as kw

onnxruntime.disable_telemetry_events()

MOST_ERROR = 1.1  # over ONNX Runtime's
DECODERS = [name for name in RECIPES if name.startswith("smollm2")]


def feeds(name):
    if "dynamic" in name:
        return [tokens(*size) for size in ((1, 16), (2, 23), (3, 70), (8, 64))]
    images = photographs((3, 3, 224, 224))
    views = (*images, *images[..., ::-1], *images[..., ::-1, :], *images.mT)
    return [{"x": np.ascontiguousarray(x[None])} for x in views]


def runners(name):
    """The unquantised model's, ONNX Runtime's and ours."""
    sessions = map(onnxruntime.InferenceSession, (original(name), quantised(name)))
    return *sessions, kw.load_onnx(quantised(name))


@pytest.mark.parametrize("name", [name for name in RECIPES if name not in DECODERS])
def test_int8(name, simd):
    *_, model = each = runners(name)
    given = [{port.name: feed[port.name] for port in model.get_inputs()} for feed in feeds(name)]
    exact, theirs, ours = (
        np.concatenate([runner.run(None, feed)[0].ravel() for feed in given]) for runner in each
    )
    assert distance(ours, exact) <= MOST_ERROR * distance(theirs, exact)
    ops = {step.op for step in kw.explain(model, **given[0]).steps}
    assert "integer_linear" in ops and not ops & {"conv", "linear", "matmul"}


@pytest.mark.parametrize("name", DECODERS)
def test_4_bits(name, simd):
    *_, model = each = runners(name)
    words = np.random.default_rng(0).integers(100, 40_000, 60)
    exact, theirs, ours = (
        decoders.generate(partial(runner.run, None), model.get_inputs(), words, 50).logits
        for runner in each
    )
    assert distance(ours, exact) <= MOST_ERROR * distance(theirs, exact)
    assert kw.stats().ops["quantised_linear"].calls
