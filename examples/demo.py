"""Normalise a photograph and convert its layout in one pass, and compare with NumPy."""

import timeit

import numpy as np
from skimage import data

import kernelwise as kw

MEAN = np.float32([0.485, 0.456, 0.406])
STD = np.float32([0.229, 0.224, 0.225])


@kw.jit
def prepare(image):
    return kw.convert_layout((image.astype("float32") / 255 - MEAN) / STD, "HWC", "CHW")


def prepare_in_numpy(image):
    return np.ascontiguousarray(((image.astype("float32") / 255 - MEAN) / STD).transpose(2, 0, 1))


def milliseconds(function, image):
    return min(timeit.repeat(lambda: function(image), number=20, repeat=7)) / 20 * 1e3


photograph = data.chelsea()
print(kw.tune(prepare, photograph))

np.testing.assert_array_equal(prepare(photograph), prepare_in_numpy(photograph), strict=True)
ours, theirs = milliseconds(prepare, photograph), milliseconds(prepare_in_numpy, photograph)
print(f"\nA {photograph.shape} photograph: the result is NumPy's, bit for bit.")
print(f"kernelwise {ours:.3f} ms, NumPy {theirs:.3f} ms: {theirs / ours:.1f} times as fast.")
