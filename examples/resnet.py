"""ResNet-18 in kernelwise ops, on a photograph of a cat. Needs the `resnet` dependency group.

The weights are timm's `resnet18.a1_in1k`, from the Hugging Face Hub or from a folder that is given
as the argument and holds its `model.safetensors`.
"""

import sys
import timeit
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from skimage import data, transform

import kernelwise as kw

EGYPTIAN_CAT = 285  # among ImageNet's classes
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

FILE = "model.safetensors"


def load_weights(folder=None):
    return load_file(
        Path(folder, FILE) if folder else hf_hub_download("timm/resnet18.a1_in1k", FILE)
    )


def resnet18(weights, x):
    """Written channels first throughout. Under `kw.jit`, kernelwise chooses the layouts."""

    def conv_and_norm(x, conv, norm, stride=1):
        weight = weights[f"{conv}.weight"]
        x = kw.conv(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return kw.batch_norm(x, *(weights[f"{norm}.{name}"] for name in names))

    def block(x, name, stride):
        y = kw.relu(conv_and_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = conv_and_norm(y, f"{name}.conv2", f"{name}.bn2")
        if stride > 1:
            x = conv_and_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return kw.relu(y + x)

    x = kw.relu(conv_and_norm(x, "conv1", "bn1", stride=2))
    x = kw.max_pool(x, 3, stride=2, padding=1)
    for layer in range(1, 5):
        x = block(x, f"layer{layer}.0", stride=min(layer, 2))
        x = block(x, f"layer{layer}.1", stride=1)
    return kw.linear(kw.mean(x, (2, 3)), weights["fc.weight"], weights["fc.bias"])


if __name__ == "__main__":
    weights = load_weights(*sys.argv[1:])

    @kw.jit
    def classify(images):
        x = kw.convert_layout((images - MEAN) / STD, "NHWC", "NCHW")
        return kw.softmax(resnet18(weights, x))

    images = transform.resize(data.chelsea()[:, 75:375], (224, 224)).astype(np.float32)[None]
    (probabilities,) = classify(images)
    print(kw.explain(classify, images))
    seconds = min(timeit.repeat(lambda: classify(images), number=1, repeat=10))
    print(
        f"\nClass {probabilities.argmax()} at {probabilities.max():.0%}, in {seconds * 1e3:.1f} ms."
    )
    assert probabilities.argmax() == EGYPTIAN_CAT
    print("It is an Egyptian cat.")
