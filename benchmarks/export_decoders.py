"""Exports the language models, with past keys and values as inputs and outputs.

Optimum needs older releases of transformers and of the hub's client than the benchmarks use. So
the exporters are installed into a folder of their own, and run in another process.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

REPOSITORIES = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
EXPORTERS = ("optimum", "torchscript", "dynamo")
_PACKAGES = """optimum==2.1.0 optimum-onnx==0.1.0 transformers==4.57.6 tokenizers==0.22.*
huggingface_hub<1 regex requests urllib3 charset_normalizer idna certifi onnxscript onnx_ir"""


def with_optimum(repository: str, path: Path) -> None:
    from optimum.exporters.onnx import main_export

    options = {"no_post_process": True, "do_validation": False}
    main_export(repository, path.parent, task="text-generation-with-past", **options)


def with_pytorch(repository: str, path: Path, dynamo: bool) -> None:
    """The inputs and outputs have the names that Optimum gives them."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    network = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).eval()

    class Decoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, ids, mask, positions, past):
            cache = DynamicCache()
            for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
                cache.update(*pair, layer)
            found = network(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
            return found.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    def causal_mask(cache_position, kv_length, attention_mask, **_):
        """The library's own mask uses `vmap`, which TorchScript cannot trace."""
        causal = torch.arange(kv_length) <= cache_position[:, None]
        return causal & attention_mask[:, None, None, :]

    with torch.no_grad():
        cache = network(torch.ones(2, 5, dtype=torch.int64)).past_key_values
    ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = causal_mask
    past = [x.contiguous() for layer in cache.layers for x in (layer.keys, layer.values)]
    example = [torch.ones(2, length, dtype=torch.int64) for length in (3, 8, 3)]
    parts = [f"{n}.{part}" for n in range(len(cache.layers)) for part in ("key", "value")]
    inputs = {
        "input_ids": {0: "batch", 1: "length"},
        "attention_mask": {0: "batch", 1: "total_length"},
        "position_ids": {0: "batch", 1: "length"},
    } | {f"past_key_values.{part}": {0: "batch", 2: "past_length"} for part in parts}
    outputs = {"logits": inputs["input_ids"]}
    outputs |= {f"present.{part}": {0: "batch", 2: "total_length"} for part in parts}
    axes = [*inputs.values()]
    sizes = (
        {"dynamic_shapes": (*axes[:3], axes[3:])} if dynamo else {"dynamic_axes": inputs | outputs}
    )
    with torch.no_grad():
        torch.onnx.export(
            Decoder().eval(),
            (*example, past),
            path,
            input_names=[*inputs],
            output_names=[*outputs],
            opset_version=18,
            dynamo=dynamo,
            external_data=False,
            **sizes,
        )


def _export(name: str, exporter: str, path: Path) -> None:
    packages = path.parent / "decoder-exporters"
    if not packages.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            options = ["--quiet", "--no-deps", "--target", f"{folder}/packages"]
            command = [sys.executable, "-m", "pip", "install", *options, *_PACKAGES.split()]
            subprocess.run(command, check=True, stdout=sys.stderr)
            Path(folder, "packages").replace(packages)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        made = Path(folder, "model.onnx")
        command = [sys.executable, __file__, name, exporter, "--write", str(made)]
        # The output is kept for the model's path.
        environment = os.environ | {"PYTHONPATH": str(packages)}
        subprocess.run(command, check=True, env=environment, stdout=sys.stderr)
        made.replace(path)


def decoder(name: str, exporter: str = "optimum") -> Path:
    """The model's file, which is exported if it is not there yet."""
    from fetch_models import fetch

    return fetch(f"{name}_{exporter}", make=partial(_export, name, exporter))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=REPOSITORIES)
    parser.add_argument("exporter", choices=EXPORTERS, nargs="?", default="optimum")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    name, exporter, path = vars(parser.parse_args()).values()
    if not path:
        print(decoder(name, exporter))
    elif exporter == "optimum":
        with_optimum(REPOSITORIES[name], path)
    else:
        with_pytorch(REPOSITORIES[name], path, exporter == "dynamo")
