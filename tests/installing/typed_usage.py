"""Checked by mypy, never run. Each `type: ignore` is a mistake that mypy must find."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import kernelwise as kw

x = np.ones((1, 3, 8, 8), np.float32)

kw.conv(x, x, stride=(1, 2), padding="same", layout=kw.Layout("NCHW"), out=x)
kw.conv(x, x, strides=2)  # type: ignore[call-overload]
kw.conv(x, x, groups="2")  # type: ignore[call-overload]
kw.add(x)  # type: ignore[call-overload]
assert_type(kw.sum(x, axis=0, keepdims=True), NDArray[Any])
assert_type(kw.add(kw.relu(x), [1.0]), NDArray[Any])
assert_type(kw.permute(x=x, axes=None), NDArray[Any])
kw.set_config(threads=2, strategy="latency")
kw.set_config(strategy="fastest")  # type: ignore[arg-type]
kw.config(thread=2)  # type: ignore[call-arg]
assert_type(kw.infer_layout(x.shape), kw.Layout | None)
assert_type(kw.tune(kw.add, x, 1).steps[0].kernel, kw.KernelKey)
assert_type(kw.stats().ops["add"].calls, int)
assert_type(kw.load_onnx("m.onnx").get_inputs()[0].name, str)


class Tensor:
    """Known by the same method as PyTorch's."""

    def detach(self) -> "Tensor":
        return self


assert_type(kw.sum(Tensor(), axis=0), Tensor)
assert_type(kw.multiply(2, Tensor()), Tensor)
assert_type(kw.add(x, Tensor()), Tensor)


@kw.jit
def clipped(x: np.ndarray, *, by: float) -> np.ndarray:
    return x.clip(by)


assert_type(clipped(x, by=2.0), np.ndarray)
assert_type(clipped(x, by=2.0, out=x), np.ndarray)
clipped(x, 2.0)  # type: ignore[call-overload]


class Layer:
    @kw.jit
    def apply(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return x, -x


assert_type(Layer().apply(x), tuple[np.ndarray, np.ndarray])
Layer().apply("x")  # type: ignore[call-overload]


@kw.op(name="mine")
def doubled(x: np.ndarray) -> np.ndarray:
    return x.repeat(2)


@doubled.kernel(params={"by": [2]}, supports=lambda problem: problem.inputs[0].contiguous)
def repeating(x: np.ndarray, *, by: int) -> np.ndarray:
    return x.repeat(by)


@kw.abs.kernel
def absolute(x: Any, out: Any) -> None:
    np.abs(x, out=out)


assert_type(doubled(x, out=x), np.ndarray)
doubled(x, x, x)  # type: ignore[call-overload]
repeating(x, by="2")  # type: ignore[arg-type]
absolute(x)  # type: ignore[call-arg]
kw.add.kernel(dtype="float32")  # type: ignore[call-arg]
