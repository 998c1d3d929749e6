"""Models with control flow, recurrences and sizes that depend on data, against ONNX Runtime."""

import json
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from fetch_models import KOKORO, PIPER_VOICE, fetch
from huggingface_hub import hf_hub_download
from model_inputs import photographs
from onnx import helper
from onnx_graphs import assert_agrees
from scipy.signal import resample_poly

import kernelwise as kw

onnxruntime.disable_telemetry_events()

PHRASES = ["ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.", "həlˈoʊ wˈɜːld!"]  # noqa: RUF001
VOICE_RATE = 22050
CAT, CUP, PERSON = 17, 47, 1  # COCO's classes


class Pair:
    """A model on both engines. None of its steps may run in NumPy or in `onnx.reference`."""

    def __init__(self, name):
        self.model = kw.load_onnx(fetch(name))
        self.session = onnxruntime.InferenceSession(fetch(name))
        assert not self.model.reference_nodes

    def require_kernels(self, feed):
        steps = kw.explain(self.model, **feed).steps
        assert steps and all(step.kernel.variant != "reference" for step in steps)

    def run(self, feed):
        return self.model.run(None, feed), self.session.run(None, feed)

    def agreed(self, feed, bound=1e-4):
        results, expected = self.run(feed)
        for result, right in zip(results, expected, strict=True):
            assert_agrees(result, right, bound)
        return results


def voice_feed(phrase, noise=0.0):
    with open(hf_hub_download(PIPER_VOICE[0], f"{PIPER_VOICE[1]}.json")) as file:
        numbers = json.load(file)["phoneme_id_map"]
    tokens = np.int64([[n for phoneme in "_".join(f"^{phrase}$") for n in numbers[phoneme]]])
    scales = np.float32([noise, 1, noise])
    return {"input": tokens, "input_lengths": np.int64([tokens.size]), "scales": scales}


@cache
def speech(rate):
    """Silence, a sentence, and silence again."""
    (sound,) = onnxruntime.InferenceSession(fetch("piper")).run(None, voice_feed(PHRASES[0]))
    return np.pad(resample_poly(sound.ravel(), rate, VOICE_RATE), rate // 2).astype(np.float32)


def windows(rate):
    """32 ms each, after 4 ms of the one before."""
    step = rate * 32 // 1000
    return np.lib.stride_tricks.sliding_window_view(speech(rate), step + step // 8)[::step].copy()


@pytest.mark.parametrize("rate", [16000, 8000])
def test_silero_follows_speech_chunk_by_chunk(rate):
    """Each engine carries its own state, so an error would grow."""
    pair, states, chances = Pair("silero"), [np.zeros((2, 1, 128), "f4")] * 2, []
    for window in windows(rate):
        feeds = [{"input": window[None], "state": s, "sr": np.array(rate)} for s in states]
        outputs = pair.model.run(None, feeds[0]), pair.session.run(None, feeds[1])
        chances.append([chance.item() for chance, _ in outputs])
        states = [state for _, state in outputs]
    ours, theirs = np.transpose(chances)
    assert theirs.min() < 0.1 and theirs.max() > 0.9
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert_agrees(*states)
    pair.require_kernels(feeds[0])
    pair.agreed(feeds[0] | {"input": windows(rate)[20:23], "state": np.tile(states[1], (1, 3, 1))})


def test_silero_follows_a_whole_sequence():
    pair, zeros = Pair("silero_sequence"), np.zeros((1, 1, 128), "f4")
    for count in (None, 40):
        feed = {"input": windows(16000)[:count], "h": zeros, "c": zeros}
        chances, *_ = pair.agreed(feed)
        assert chances[0] < 0.1 and chances.max() > 0.9
    pair.require_kernels(feed)


def test_piper_speaks_alike_without_noise_and_afresh_with_it():
    pair = Pair("piper")
    for phrase in PHRASES:
        (sound,) = pair.agreed(feed := voice_feed(phrase), 1e-3)
        assert sound.size > VOICE_RATE / 2 and sound.std() > 0.01
    pair.require_kernels(feed)
    first, second = (pair.model.run(None, voice_feed(PHRASES[1], 0.6))[0] for _ in range(2))
    assert np.isfinite(first).all() and not np.array_equal(first, second)


def kokoro_feeds():
    with open(hf_hub_download(KOKORO, "tokenizer.json")) as file:
        numbers = json.load(file)["model"]["vocab"]
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype("f4")
    for phrase, speed in zip(PHRASES, (1.3, 1.0), strict=True):
        tokens = np.int64([[0, *(numbers[phoneme] for phoneme in phrase), 0]])
        yield {"input_ids": tokens, "style": style, "speed": np.float32([speed])}


def test_kokoro_speaks_for_as_long_and_as_loud():
    pair = Pair("kokoro")
    for feed in kokoro_feeds():
        (sound,), (expected,) = pair.run(feed)
        assert sound.shape == expected.shape and expected.std() > 1e-3
        assert 2 / 3 < sound.std() / expected.std() < 3 / 2
    pair.require_kernels(feed)


def test_kokoro_agrees_between_the_places_where_it_amplifies_rounding():
    """It takes the sines of angles in the thousands, and the phases of bins that are nearly 0.

    So even ONNX Runtime's optimisation levels give different samples. At those two places our run
    is compared with its run, and then goes on from its values.
    """
    proto = onnx.load(fetch("kokoro"))
    graph = proto.graph
    (angles,) = (n.input[0] for n in graph.node if n.op_type == "Sin" and "sin_gen" in n.name)
    (spectra,) = (n.output[0] for n in graph.node if n.op_type == "STFT")
    ranks = {angles: 3, spectra: 4}
    graph.output.extend(map(helper.make_empty_tensor_value_info, ranks))
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for node in graph.node:
        node.input[:] = [f"their {name}" if name in ranks else name for name in node.input]
    for name, rank in ranks.items():
        graph.input.append(helper.make_tensor_value_info(f"their {name}", 1, [None] * rank))
    model = kw.load_onnx(proto)
    for feed in kokoro_feeds():
        expected = session.run(None, feed)
        feed |= {f"their {name}": x for name, x in zip(ranks, expected[1:], strict=True)}
        for result, right in zip(model.run(None, feed), expected, strict=True):
            assert_agrees(result, right, 1e-3)


def test_detr_finds_the_same_objects():
    pair = Pair("detr")
    for shape in [(3, 3, 320, 320), (2, 3, 256, 352)]:
        feed = {"images": photographs(shape), "sizes": np.float32([shape[2:]] * shape[0])}
        images, _, labels, _ = pair.agreed(feed, 1e-3)
        found = set(zip(images.tolist(), labels.tolist(), strict=True))
        assert found >= set(enumerate([CAT, CUP, PERSON][: shape[0]]))
    pair.require_kernels(feed)
