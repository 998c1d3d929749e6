"""Language models through `run`, with their caches passed in and out, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from encoders import TOLERANCE
from export_decoders import EXPORTERS, REPOSITORIES, decoder
from onnx_graphs import assert_agrees

import kernelwise as kw

onnxruntime.disable_telemetry_events()


def generation(run, ports, words, prompt):
    """The outputs for the prompt, and then for each token. Later texts are padded on the left."""
    caches = [port for port in ports if port.name.startswith("past")]
    past = [np.zeros((len(words), port.shape[1], 0, port.shape[3]), "f4") for port in caches]
    mask = np.int64(np.arange(words.shape[1]) >= 3 * np.arange(len(words))[:, None])
    positions, stops = np.maximum(mask.cumsum(1) - 1, 0), range(prompt, words.shape[1] + 1)
    for start, stop in zip([0, *stops], stops, strict=False):
        feed = dict(zip((port.name for port in caches), past, strict=True))
        feed |= {"input_ids": words[:, start:stop], "position_ids": positions[:, start:stop]}
        logits, *past = run(None, feed | {"attention_mask": mask[:, :stop]})
        yield logits, *past


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", REPOSITORIES)
def test_generations_agree_and_share_their_programs(name, exporter):
    model = kw.load_onnx(path := decoder(name, exporter))
    session, ports = onnxruntime.InferenceSession(path), model.get_inputs()
    chosen = []
    for batch, prompt in [(1, 30), (1, 126), (1, 7), (2, 11)]:
        words = np.random.default_rng(prompt).integers(100, 30000, (batch, prompt + 5))
        # All are kept before any is read, so an output that a later call changed would differ.
        with kw.config(kernel="simd*"):
            ours = list(generation(model.run, ports, words, prompt))
        chosen.append(kw.stats().programs_chosen)
        for outputs, expected in zip(
            ours, generation(session.run, ports, words, prompt), strict=True
        ):
            for result, right in zip(outputs, expected, strict=True):
                assert result.flags.c_contiguous
                assert_agrees(result, right, TOLERANCE)
    assert chosen[0] == chosen[1] == chosen[2]
