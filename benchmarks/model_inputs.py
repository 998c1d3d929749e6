"""Real inputs for the workload models: scikit-image's photographs, and this project's files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from skimage import color, data, transform

PARAGRAPH = (
    "A tensor is an array with any number of axes. A kernel is one way to compute an operation on "
    "tensors, and the fastest one depends on the machine. Which should run? Only a measurement can "
    "tell. So the first call is planned with care, and every later call reuses that plan. A wrong "
    "answer is always worse than a slow one."
)
_MEAN, _STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
_LINES = [(8, 36), (46, 66), (64, 84), (82, 102)]  # the rows of `page` that hold a line of text


def _batch(images, shape, mean, std) -> np.ndarray:
    sized = np.stack([transform.resize(image, shape[2:]) for image in images[: shape[0]]])
    return np.ascontiguousarray(((sized - mean) / std).transpose(0, 3, 1, 2), np.float32)


def photographs(shape) -> np.ndarray:
    """A cat, an espresso and an astronaut, as ImageNet classifiers take them."""
    squares = [data.chelsea()[:, 75:375], data.coffee()[:, 100:500], data.astronaut()]
    return _batch(squares, shape, _MEAN, _STD)


def page(shape) -> np.ndarray:
    return _batch([color.gray2rgb(data.page())], shape, 0.5, 0.5)


def lines(shape) -> np.ndarray:
    whole = color.gray2rgb(data.page())
    return _batch([whole[top:bottom, :300] for top, bottom in _LINES], shape, 0.5, 0.5)


def files(shape) -> np.ndarray:
    """The two ends of each file, as Magika takes them."""
    names = ["README.md", "pyproject.toml", "Makefile", "native/threads.c", "benchmarks/run.py"]
    contents = [(Path(__file__).parent.parent / name).read_bytes() for name in names[: shape[0]]]
    half = shape[1] // 2
    return np.int32([[*content[:half], *content[-half:]] for content in contents])


def sentences(draw: np.random.Generator) -> dict[str, np.ndarray]:
    """The longest sentence sets the length, and the others are padded."""
    batch, length = draw.integers(1, 5), draw.integers(4, 91)
    lengths = np.array([length, *draw.integers(4, length + 1, batch - 1)])
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    words = draw.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": words, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


# Each case's model and input.
CASES: dict[str, tuple[str, Callable[[], np.ndarray]]] = {
    "ResNet-18, batch 3": ("resnet18", partial(photographs, (3, 3, 224, 224))),
    "ResNet-18, batch 1": ("resnet18", partial(photographs, (1, 3, 224, 224))),
    "ResNet-50, batch 3": ("resnet50", partial(photographs, (3, 3, 224, 224))),
    "ResNet-50, batch 1": ("resnet50", partial(photographs, (1, 3, 224, 224))),
    "MobileNetV2": ("mobilenetv2", partial(photographs, (1, 3, 224, 224))),
    "MobileNetV3-small": ("mobilenetv3", partial(photographs, (1, 3, 224, 224))),
    "ResNeXt-50": ("resnext50", partial(photographs, (1, 3, 224, 224))),
    "RegNetY-800MF": ("regnety", partial(photographs, (1, 3, 224, 224))),
    "OCR detector v3, with subnormals": ("ocr_detector_v3", partial(page, (1, 3, 192, 384))),
    "OCR detector": ("ocr_detector", partial(page, (1, 3, 192, 384))),
    "OCR recogniser": ("ocr_recogniser", partial(lines, (1, 3, 48, 512))),
    "OCR classifier": ("ocr_classifier", partial(lines, (2, 3, 48, 192))),
    "Magika": ("magika", partial(files, (5, 2048))),
}
