"""Shows the three ways in, each beside what it replaces. Compiling is timed too."""

import json
import os
import subprocess
import sys
import tempfile
import timeit
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter

import numpy as np
from skimage import data

import kernelwise as kw

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
IDENTIFY = """
import json, sys
from magika import Magika
print(json.dumps([str(found.output.label) for found in Magika().identify_paths(sys.argv[1:])]))
"""
INSTALL = "import kernelwise.onnxruntime; kernelwise.onnxruntime.install(fallback=False)"


def prepare(image):
    return np.ascontiguousarray(((image.astype("float32") / 255 - MEAN) / STD).transpose(2, 0, 1))


def blur(image):
    grey = image.mean(axis=2)
    for _ in range(50):
        around = grey[2:, 1:-1] + grey[:-2, 1:-1] + grey[1:-1, 2:] + grey[1:-1, :-2]
        grey[1:-1, 1:-1] += 0.2 * (around - 4 * grey[1:-1, 1:-1])
    return grey


def compare(title, plain, fast, argument, peer):
    start = perf_counter()
    result = fast(argument)
    first = perf_counter() - start
    np.testing.assert_allclose(result, plain(argument), rtol=1e-5, atol=1e-5)
    ours, theirs = (
        min(timeit.repeat(lambda f=f: f(argument), number=1, repeat=30)) for f in (fast, plain)
    )
    print(
        f"  {title}: {ours * 1e3:.2f} ms, {peer} {theirs * 1e3:.2f} ms: {theirs / ours:.1f} times",
        end=" ",
    )
    print(f"the speed. The first call took {first:.2f} s.")


def numpy_functions():
    print("NumPy functions under kw.jit, on a photograph")
    photograph = data.chelsea()
    compare("Normalise it", prepare, kw.jit(prepare), photograph, "NumPy")
    compare("Blur it, 50 steps in place", blur, kw.jit(blur), photograph, "NumPy")


def onnx_runtime_client():
    files = sorted((Path(__file__).parents[1] / "src").rglob("*.py"))[:200]
    print(f"\nMagika, a client of ONNX Runtime, on {len(files)} files, from launch to exit")
    runs = {
        "ONNX Runtime": "",
        "kernelwise, compiling": INSTALL,
        "kernelwise, from its cache": INSTALL,
    }
    answers = []
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"KERNELWISE_CACHE_DIR": cache}
        for title, opening in runs.items():
            start = perf_counter()
            command = [sys.executable, "-c", opening + IDENTIFY, *files]
            answers.append(json.loads(subprocess.check_output(command, env=environment)))
            print(f"  {title}: {perf_counter() - start:.2f} s")
    assert answers[0] == answers[1] == answers[2]


def pytorch_model():
    print('\ntorch.compile(model, backend="kernelwise")')
    if not find_spec("torch"):
        print(f"  PyTorch is not installed. To see this part, add it to {sys.prefix}.")
        return
    import torch
    from torch import nn

    blocks = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())
        for inputs, outputs, stride in [(3, 32, 2), (32, 64, 2), (64, 64, 1), (64, 64, 1)]
    ]
    model, x = nn.Sequential(*blocks).eval(), torch.from_numpy(prepare(data.chelsea())[None])
    with torch.inference_mode():
        compare("Four convolutions", model, torch.compile(model, backend="kernelwise"), x, "eager")


numpy_functions()
onnx_runtime_client()
pytorch_model()
print("\nEvery result agreed with the original's.")
