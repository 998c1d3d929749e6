"""Makes the quantised models with ONNX Runtime's own quantisers, at their default settings."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from export_decoders import decoder
from export_encoders import EXPORTED, fetch_encoder
from fetch_models import fetch, from_hub
from model_inputs import photographs


def _dynamic(source: Path, path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, path)


def _static(source: Path, path: Path, form: str, **options: object) -> None:
    """It is calibrated on three photographs and their mirror images."""
    from onnxruntime import quantization

    images = photographs((3, 3, 224, 224))
    feeds = ({"x": np.ascontiguousarray(x[None])} for x in (*images, *images[..., ::-1]))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    # The quantiser warns that QOperator is slow on x86 with its default of int8 activations.
    if form == "QOperator":
        options["activation_type"] = quantization.QuantType.QUInt8
    with tempfile.TemporaryDirectory() as folder:
        prepared, chosen = Path(folder, "model.onnx"), quantization.QuantFormat[form]
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(prepared, path, Reader(), quant_format=chosen, **options)


def _four_bits(source: Path, path: Path, accuracy_level: int | None = None) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(
        str(source), block_size=32, is_symmetric=True, accuracy_level=accuracy_level
    )
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


def _published(repository: str, file: str, _: Path, path: Path) -> None:
    from_hub(repository, file, path)


_VISION = {
    f"{name}_{suffix}": (partial(fetch, name), partial(_static, form=form, **options))
    for name in ("resnet18", "mobilenetv2")
    for suffix, form, options in [
        ("qdq", "QDQ", {}),
        ("qoperator", "QOperator", {}),
        ("qdq_per_channel", "QDQ", {"per_channel": True}),
    ]
}
# Each has the function that gives the float model, and the one that quantises it.
RECIPES: dict[str, tuple[Callable[[], Path], Callable[[Path, Path], None]]] = {
    "minilm_dynamic": (
        partial(fetch, "minilm"),
        partial(_published, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    ),
    "bert_dynamic": (partial(fetch_encoder, "bert", EXPORTED["bert"][0]), _dynamic),
    **_VISION,
    "smollm2_4bit": (partial(decoder, "smollm2"), _four_bits),
    "smollm2_4bit_level4": (partial(decoder, "smollm2"), partial(_four_bits, accuracy_level=4)),
}


def original(name: str) -> Path:
    return RECIPES[name][0]()


def quantised(name: str) -> Path:
    """The model's file, which is made if it is not there yet."""
    return fetch(name, make=lambda path: RECIPES[name][1](original(name), path))


if __name__ == "__main__":
    for each in RECIPES:
        print(quantised(each), flush=True)
