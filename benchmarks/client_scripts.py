"""Scripts as the users of ONNX Runtime's clients write them. `clients.py` starts one a process.

Each takes the folder that `client_data.py` has filled, and returns its answers by name.
"""

import json
import os
import pickle
import sys


def _sentences(folder):
    with open(f"{folder}/sentences.json") as file:
        return json.load(file)


def _files(folder):
    return sorted(entry.path for entry in os.scandir(folder))


def rapidocr(folder):
    from rapidocr_onnxruntime import RapidOCR

    reader = RapidOCR()
    lines = [line for page in _files(f"{folder}/pages") for line in reader(page)[0]]
    return dict(zip(("boxes", "texts", "scores"), zip(*lines, strict=True), strict=True))


def fastembed(folder):
    from fastembed import TextEmbedding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, f"{folder}/fastembed", specific_model_path=f"{folder}/onnx")
    return {"embeddings": list(model.embed(_sentences(folder)))}


def chroma(folder):
    from chromadb.utils.embedding_functions import DefaultEmbeddingFunction, ONNXMiniLM_L6_V2

    ONNXMiniLM_L6_V2.DOWNLOAD_PATH = folder
    return {"embeddings": list(DefaultEmbeddingFunction()(_sentences(folder)))}


def magika(folder):
    from magika import Magika

    results = Magika().identify_paths(_files(f"{folder}/files"))
    return {"types": [str(r.output.label) for r in results], "scores": [r.score for r in results]}


def silero(folder):
    import numpy as np
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    sound, model = torch.from_numpy(np.load(f"{folder}/speech.npy")), load_silero_vad(onnx=True)
    spans = [[span["start"], span["end"]] for span in get_speech_timestamps(sound, model)]
    return {"spans": spans, "chances": model.audio_forward(sound[:80000], 16000).numpy()}


def silero_sequence(folder):
    import numpy as np
    from silero_vad import get_speech_timestamps_sequence, load_silero_vad

    sound, model = np.load(f"{folder}/speech.npy"), load_silero_vad(sequence=True)
    spans = [[span["start"], span["end"]] for span in get_speech_timestamps_sequence(sound, model)]
    return {"spans": spans, "chances": model.audio_forward(sound[:80000])}


def piper(folder):
    """Without noise, so that the answers can be compared."""
    import numpy as np
    from piper import PiperVoice, SynthesisConfig

    with open(f"{folder}/paragraph.txt") as file:
        text, config = file.read(), SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    chunks = PiperVoice.load(f"{folder}/voice.onnx").synthesize(text, config)
    return {"sound": np.concatenate([chunk.audio_float_array for chunk in chunks])}


def optimum(folder):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    tokenizer, answers = AutoTokenizer.from_pretrained(f"{folder}/onnx"), {}
    inputs = tokenizer(_sentences(folder)[:16], padding=True, return_tensors="pt")
    for binds in (False, True):
        model = ORTModelForFeatureExtraction.from_pretrained(f"{folder}/onnx", use_io_binding=binds)
        answers[f"states, use_io_binding={binds}"] = model(**inputs).last_hidden_state.numpy()
    return answers


def insightface(folder):
    """It subclasses the session, to pickle it. A classifier stands in for its face recogniser."""
    import cv2
    from insightface.model_zoo import get_model

    model = get_model(f"{folder}/resnet18.onnx")
    model.prepare(ctx_id=-1)
    images = [cv2.imread(path) for path in _files(f"{folder}/photographs")]
    copy = pickle.loads(pickle.dumps(model))
    return {"features": model.get_feat(images), "the copy's": copy.get_feat(images[0])}


def main(contender: str, script: str, folder: str, output: str) -> None:
    if contender == "kernelwise":
        import kernelwise.onnxruntime

        kernelwise.onnxruntime.install(fallback=False)
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    answers = globals()[script](folder)
    with open("/proc/self/maps") as maps, open(output, "wb") as file:
        pickle.dump((answers, "onnxruntime_pybind11_state" in maps.read()), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
