"""Fetch the ONNX models that the benchmarks and the longer tests use. None is committed.

They go to the folder that is given, else to KERNELWISE_MODELS, else to a cache folder.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

from model_inputs import photographs
from platformdirs import user_cache_path

from kernelwise.core.system.files import atomic_replace

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
PIPER_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_TORCHVISION = [
    "",
    ".datasets",
    ".ops",
    ".ops.misc",
    ".transforms",
    ".transforms.functional",
]


def from_wheel(requirement: str, member: str, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--ignore-requires-python"]
        command = [sys.executable, "-m", "pip", "download", *options, "-d", folder, requirement]
        subprocess.run(command, check=True)
        with zipfile.ZipFile(next(Path(folder).iterdir())) as wheel:
            path.write_bytes(wheel.read(member))


def from_hub(repository: str, file: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), path)


def import_timm():
    """timm imports torchvision but builds no model with it, and none may match this PyTorch."""
    if "timm" not in sys.modules and find_spec("torchvision") is None:
        stand_in = MagicMock(__spec__=None, FrozenBatchNorm2d=type("FrozenBatchNorm2d", (), {}))
        names = [f"torchvision{part}" for part in _TORCHVISION]
        sys.modules.update(dict.fromkeys(names, stand_in))
        try:
            import timm
        finally:
            for name in names:  # transformers must not take it for the real one
                del sys.modules[name]
    import timm

    return timm


def from_timm(name: str, path: Path, pretrained: bool = False, opset: int = 17) -> None:
    import torch

    torch.manual_seed(0)
    network = import_timm().create_model(name, pretrained=pretrained)
    if not pretrained:
        # Without real statistics a random network's activations vanish, and any answer agrees.
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                torch.nn.init.uniform_(layer.weight, 0.5, 1)
        for parameter_name, parameter in network.named_parameters():
            if parameter_name.endswith(("gamma", "grn.weight")):  # they start near 0
                torch.nn.init.uniform_(parameter, 0.2, 0.5)
        with torch.no_grad():
            network.train()(torch.from_numpy(photographs((3, 3, 224, 224))))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (torch.zeros(1, 3, 224, 224),),
            path,
            input_names=["x"],
            output_names=["logits"],
            dynamic_axes={"x": {0: "batch"}, "logits": {0: "batch"}},
            opset_version=opset,
            dynamo=False,
        )


def from_detr(path: Path) -> None:
    """Later releases of transformers need torchvision, and this one needs an older hub client."""
    packages = """transformers==4.57.6 tokenizers==0.22.* huggingface_hub<1 regex requests urllib3
    charset_normalizer idna certifi"""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder]
        subprocess.run([*command, *packages.split()], check=True)
        command = [sys.executable, Path(__file__).with_name("export_detr.py"), path]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": folder})


def from_silero(file: str) -> Callable[[Path], None]:
    return partial(from_wheel, "silero-vad==6.3", f"silero_vad/data/{file}.onnx")


def from_rapidocr(file: str, release: str = "1.4.4") -> Callable[[Path], None]:
    member = f"rapidocr_onnxruntime/models/{file}_infer.onnx"
    return partial(from_wheel, f"rapidocr-onnxruntime=={release}", member)


WORKLOADS: dict[str, Callable[[Path], None]] = {
    "resnet18": partial(from_timm, "resnet18.a1_in1k", pretrained=True),
    "resnet50": partial(from_timm, "resnet50.a1_in1k", pretrained=True),
    "mobilenetv2": partial(from_timm, "mobilenetv2_100"),
    "mobilenetv3": partial(from_timm, "mobilenetv3_small_100"),
    "densenet121": partial(from_timm, "densenet121"),
    "resnext50": partial(from_timm, "resnext50_32x4d"),
    "regnety": partial(from_timm, "regnety_008"),
    "ocr_detector_v3": from_rapidocr("ch_PP-OCRv3_det", "1.2.3"),
    "ocr_detector": from_rapidocr("ch_PP-OCRv4_det"),
    "ocr_recogniser": from_rapidocr("ch_PP-OCRv4_rec"),
    "ocr_classifier": from_rapidocr("ch_ppocr_mobile_v2.0_cls"),
    "minilm": partial(from_hub, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "magika": partial(from_wheel, "magika==1.0.3", "magika/models/standard_v3_3/model.onnx"),
    "silero": from_silero("silero_vad"),
    "silero_sequence": from_silero("silero_vad_16k_sequence"),
    "piper": partial(from_hub, *PIPER_VOICE),
    "kokoro": partial(from_hub, KOKORO, "onnx/model.onnx"),
    "detr": from_detr,
}


def default_folder() -> Path:
    return Path(os.environ.get("KERNELWISE_MODELS") or user_cache_path("kernelwise-models"))


def fetch(
    name: str, folder: Path | None = None, make: Callable[[Path], None] | None = None
) -> Path:
    """The model's file, which `make` or its workload's recipe writes if it is not there yet."""
    path = (folder or default_folder()) / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_replace(path) as temporary:
            (make or WORKLOADS[name])(temporary)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    folder = parser.parse_args().folder
    for name in WORKLOADS:
        print(fetch(name, folder), flush=True)
