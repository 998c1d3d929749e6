"""A real client, with models in place of its ONNX Runtime sessions."""

import numpy as np
from rapidocr_onnxruntime import RapidOCR
from rapidocr_onnxruntime.utils import infer_engine
from skimage import data

import kernelwise as kw


def test_rapidocr_reads_the_same_text(monkeypatch):
    expected, _ = RapidOCR()(data.page())
    models = []

    def session(path, sess_options, providers):
        models.append(kw.load_onnx(path))
        return models[-1]

    monkeypatch.setattr(infer_engine, "InferenceSession", session)
    found, _ = RapidOCR()(data.page())
    assert [model._entry_count() > 0 for model in models] == [True] * 3
    (boxes, texts, scores), right = zip(*found, strict=True), [*zip(*expected, strict=True)]
    assert texts == right[1] and "Let us first determine markers of the coins and the" in texts
    np.testing.assert_array_equal(boxes, right[0])
    np.testing.assert_allclose(scores, right[2], atol=1e-4)
