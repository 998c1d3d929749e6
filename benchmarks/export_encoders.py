"""Export the encoder workloads to ONNX, with dynamic batch and length. None is committed.

PyTorch's two exporters spell one network differently, and so do the two attention implementations
of transformers. Each pair of them is a spelling.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

from fetch_models import fetch

# Each encoder's repository, its class in transformers, and the kind of its input.
ENCODERS = {
    "bert": ("google-bert/bert-base-uncased", "AutoModel", "text"),
    "xlm_roberta": ("FacebookAI/xlm-roberta-base", "AutoModel", "text"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", "image"),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "AutoModelForCTC", "sound"),
}
SPELLINGS = ["torchscript_eager", "torchscript_sdpa", "dynamo_eager", "dynamo_sdpa"]


def examples(kind: str, image_side: int = 224) -> dict:
    """Each input's example, and the names of its dynamic axes."""
    import torch

    if kind == "image":
        return {"pixel_values": (torch.zeros(2, 3, image_side, image_side), {0: "batch"})}
    axes = {0: "batch", 1: "length"}
    if kind == "sound":
        return {"input_values": (torch.zeros(2, 8000), axes)}
    # A mask with no padding could be traced as no mask at all.
    mask = (torch.arange(9) < torch.tensor([[9], [6]])).long()
    return {"input_ids": (5 * mask + 1, axes), "attention_mask": (mask, axes)}


def export(network, inputs: dict, path: Path, dynamo: bool) -> None:
    """The model's one output is the network's first."""
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, *arrays):
            return self.network(**dict(zip(inputs, arrays, strict=True)))[0]

    arrays, axes = zip(*inputs.values(), strict=True)
    if dynamo:
        options = {"dynamic_shapes": (axes,), "external_data": False, "verbose": False}
    else:
        options = {"dynamic_axes": dict(zip(inputs, axes, strict=True)), "opset_version": 17}
    names = {"input_names": list(inputs), "output_names": ["output"]}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(FirstOutput().eval(), arrays, path, dynamo=dynamo, **names, **options)


def from_transformers(name: str, spelling: str, path: Path) -> None:
    import transformers

    (repository, loader, kind), (exporter, attention) = ENCODERS[name], spelling.split("_")
    network = getattr(transformers, loader).from_pretrained(
        repository, attn_implementation=attention, use_kernels=False
    )
    export(network, examples(kind), path, dynamo=exporter == "dynamo")


def fetch_encoder(name: str, spelling: str, folder: Path | None = None) -> Path:
    return fetch(f"{name}_{spelling}", folder, partial(from_transformers, name, spelling))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    folder = parser.parse_args().folder
    for spelling in SPELLINGS:
        for name in ENCODERS:
            print(fetch_encoder(name, spelling, folder), flush=True)
