"""Fills a folder with the models and inputs of `client_scripts.py`."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from fetch_models import PIPER_VOICE, default_folder, fetch, from_hub
from model_inputs import PARAGRAPH
from skimage import data, io, transform, util

ROOT = Path(__file__).parent.parent
SENTENCES, FILES = 500, 200
_TOKENIZER = ["config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"]


def _sentences() -> list[str]:
    """They come from Python's language reference."""
    text = " ".join(" ".join(topics.values()).split())
    found = [*dict.fromkeys(re.findall(r"(?<=\. )[A-Z][\w ,;:'\"()-]{15,400}\.", text))]
    assert len(found) >= SENTENCES
    return found[:SENTENCES]


def _speech(folder: Path) -> np.ndarray:
    """The voice reads the paragraph twice, and pauses after each sentence. It is at 16 kHz."""
    from piper import PiperVoice
    from scipy.signal import resample_poly

    parts = []
    for chunk in PiperVoice.load(folder / "voice.onnx").synthesize(f"{PARAGRAPH} {PARAGRAPH}"):
        parts += [resample_poly(chunk.audio_float_array, 16000, chunk.sample_rate), np.zeros(12000)]
    return np.concatenate(parts, dtype=np.float32)


def _fill(folder: Path) -> None:
    for name in ("onnx", "pages", "photographs", "files"):
        (folder / name).mkdir()
    for name in [*_TOKENIZER, "vocab.txt"]:
        from_hub("Xenova/all-MiniLM-L6-v2", name, folder / "onnx" / name)
    from_hub(PIPER_VOICE[0], f"{PIPER_VOICE[1]}.json", folder / "voice.onnx.json")
    models = {"minilm": "onnx/model.onnx", "piper": "voice.onnx", "resnet18": "resnet18.onnx"}
    for name, place in models.items():
        (folder / place).hardlink_to(fetch(name))
    (folder / "sentences.json").write_text(json.dumps(_sentences()))
    (folder / "paragraph.txt").write_text(PARAGRAPH)
    np.save(folder / "speech.npy", _speech(folder))
    for number, (scale, copies) in enumerate([(1, 1), (2, 1), (1.5, 2), (2.5, 3), (3, 2)]):
        page = transform.rescale(np.tile(data.page(), (copies, 1)), scale, order=3)
        io.imsave(folder / "pages" / f"{number}.png", util.img_as_ubyte(page))
    for photograph in (data.chelsea, data.coffee, data.astronaut):
        io.imsave(folder / "photographs" / f"{photograph.__name__}.png", photograph())
    patterns = ["docs/*", "native/*", "tools/*.*", "benchmarks/*.*", "tests/**/*.py", "src/**/*.py"]
    files = [path for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    for number, path in enumerate(files[:FILES]):
        shutil.copyfile(path, folder / "files" / f"{number:03}")


def prepared() -> Path:
    folder = default_folder() / "clients"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
            (unfinished := Path(temporary, "clients")).mkdir()
            _fill(unfinished)
            unfinished.rename(folder)
    return folder
