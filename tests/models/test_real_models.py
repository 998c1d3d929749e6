"""The workload models, and others of their families, against ONNX Runtime on real inputs."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
from fetch_models import fetch, from_rapidocr, from_timm, from_wheel
from huggingface_hub import hf_hub_download
from model_inputs import CASES, files, lines, page, photographs
from onnx_graphs import assert_agrees

import kernelwise as kw
from kernelwise.runtime import object_cache

onnxruntime.disable_telemetry_events()

EGYPTIAN_CAT, ESPRESSO = 285, 967


def compare(path, *calls):
    """Each call is a tuple of inputs. No step may fall back to NumPy."""
    model, session = kw.load_onnx(path), onnxruntime.InferenceSession(path)
    for inputs in calls:
        feed = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
        for result, expected in zip(model.run(None, feed), session.run(None, feed), strict=True):
            assert expected.std() > 1e-4 * np.abs(expected).max()  # else any answer would agree
            assert_agrees(result, expected)
        assert all(step.kernel.variant != "reference" for step in kw.explain(model, *inputs).steps)
    return model


@pytest.mark.parametrize("title", CASES)
def test_workload(title):
    name, make_input = CASES[title]
    model = compare(fetch(name), (x := make_input(),))
    if name.startswith("resnet"):
        assert model(x).argmax(1)[:2].tolist() == [EGYPTIAN_CAT, ESPRESSO][: len(x)]


def test_the_detector_at_other_sizes():
    compare(fetch("ocr_detector"), (page((1, 3, 96, 160)),), (page((1, 3, 352, 736)),))
    with pytest.raises(kw.ModelError, match=r"Add node .* do not broadcast"):
        kw.load_onnx(fetch("ocr_detector"))(page((1, 3, 100, 100)))


def test_a_stream_of_new_widths_seldom_compiles():
    def compiled():
        return len(list(object_cache.folder().glob("*.o")))

    path, compiling = fetch("ocr_recogniser"), []
    model, session = kw.load_onnx(path), onnxruntime.InferenceSession(path)
    line = lines((1, 3, 48, 512))
    for width in np.random.default_rng(0).integers(320, 900, 40):
        # As a client does: the letters keep their proportions, and are cut off or padded.
        x, before = np.pad(line[..., :width], [(0, 0)] * 3 + [(0, max(0, width - 512))]), compiled()
        with kw.config(frozen=True):
            assert_agrees(model(x), *session.run(None, {"x": x}))
        compiling.append(compiled() > before)
    assert sum(compiling[10:]) <= 3


# Each with the opset to export it in.
TIMM = {
    "resnet34": 9,
    "resnext26ts": 11,
    "seresnet18": 13,
    "resnest14d": 14,
    "res2net50_48w_2s": 17,
    "densenet121": 10,
    "regnety_002": 18,
    "inception_v3": 12,
    "mobilenetv3_large_100": 11,
    "tf_mobilenetv3_small_075": 13,
    "mobilenetv4_conv_small": 19,
    "efficientnet_b0": 17,
    "mixnet_s": 13,
    "ghostnet_100": 17,
    "lcnet_050": 20,
    "convnext_atto": 13,
    "convnextv2_atto": 20,
    "mobilevit_xxs": 17,
    "vit_tiny_patch16_224": 17,
}


@pytest.mark.parametrize("name", TIMM)
def test_other_image_classifier(name):
    path = fetch(name, make=partial(from_timm, name, opset=TIMM[name]))
    compare(path, (photographs((2, 3, 224, 224)),))


OLDER_MAGIKA = partial(from_wheel, "magika==0.6.1", "magika/models/standard_v3_2/model.onnx")
RELATIVES = {
    "ocr_v3_detector": (from_rapidocr("ch_PP-OCRv3_det", "1.2.3"), page, (1, 3, 192, 384)),
    "ocr_v3_recogniser": (from_rapidocr("ch_PP-OCRv3_rec", "1.2.3"), lines, (3, 3, 48, 403)),
    "magika_v3_2": (OLDER_MAGIKA, files, (3, 2048)),
}


@pytest.mark.parametrize("name", RELATIVES)
def test_an_earlier_release(name):
    make, make_input, shape = RELATIVES[name]
    compare(fetch(name, make=make), (make_input(shape),))


def test_a_text_encoder():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    tokens = np.random.default_rng(0).integers(1000, 30000, (2, 23))
    mask = (np.arange(23) < np.array([[23], [9]])).astype(np.int64)
    compare(path, (tokens, mask, np.zeros_like(tokens)))
