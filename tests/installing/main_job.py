"""What a user does first. It runs on an installed copy, with only the required dependencies."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import threadpoolctl

import kernelwise as kw

assert Path(kw.__file__).is_relative_to(sys.prefix), kw.__file__
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def normalised(image):
    return (image.astype("float32") / 255 - MEAN) / STD


prepare = kw.jit(lambda image: kw.convert_layout(normalised(image), "HWC", "CHW"))
image = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
expected = normalised(image).transpose(2, 0, 1)
with kw.config(kernel="simd*", budget=30):
    np.testing.assert_array_equal(prepare(image), expected, strict=True)
    assert kw.tune(prepare, image).steps[0].measured
    summed = kw.conv(prepare(image), np.ones((1, 3, 1, 1), np.float32))
    np.testing.assert_allclose(summed[0], expected.sum(0), atol=1e-5)
    assert kw.astype(image, "bfloat16").tolist() == image.tolist()
assert "kernelwise" in [pool["user_api"] for pool in threadpoolctl.threadpool_info()]

np.save("image.npy", image)
subprocess.run(
    "kernelwise convert image.npy planes.npy --from hwc --to chw", shell=True, check=True
)
np.testing.assert_array_equal(np.load("planes.npy"), image.transpose(2, 0, 1), strict=True)
