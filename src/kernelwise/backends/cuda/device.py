"""A GPU, as one array library uses it. Importing this raises a `DeviceError` without CuPy."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from kernelwise.backends.cuda import driver
from kernelwise.backends.cuda.array_library import Library
from kernelwise.backends.cuda.common.launches import Buffer
from kernelwise.backends.cuda.program import Program
from kernelwise.backends.cuda.sweep.plan import best_sweep
from kernelwise.backends.cuda.torch_tensors import TorchTensors
from kernelwise.codegen.language.gpu import Source
from kernelwise.codegen.llvm import compiler
from kernelwise.codegen.targets import Target, gpu_target
from kernelwise.core.arrays.devices import Accelerator, ArraySpec, DeviceArray, byte_span
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.errors import DeviceError
from kernelwise.core.kernels.plan import workspace_spec
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.system import digests
from kernelwise.ops import terms

_ALIGNMENT = 64  # Both libraries align their allocations to more than this.


@lru_cache(maxsize=compiler.MAX_LOADED)
def _function(index: int, target: Target, source: Source) -> Any:
    with driver.using(index):
        return driver.load_kernel(compiler.ptx(source, target))


class Gpu(Accelerator):
    kind = "cuda"

    def __init__(self, library: Library, index: int) -> None:
        self.library, self.index = library, index
        self.model, self.capability, self.processors, self.uuid = driver.properties(index)
        target = gpu_target(self.capability)
        if target is None:
            raise DeviceError(
                f"{self.model} has compute capability {self.capability}; the kernels need (7, 0)"
            )
        self._load_kernel = partial(_function, index, target)
        super().__init__()

    def __repr__(self) -> str:
        return f"cuda:{self.index} ({self.library.name})"

    @property
    def fingerprint(self) -> str:
        return digests.of_text(repr((self.model, self.capability, self.processors)))

    def can_hold(self, operand: Operand) -> bool:
        strides_fit = self.library.allows_negative_strides or min(operand.strides, default=0) >= 0
        return operand.alignment >= operand.dtype.alignment and strides_fit

    def current(self) -> AbstractContextManager[Any]:
        return driver.using(self.index)

    def stream(self) -> Any:
        return self.library.stream(self.index)

    def capturing(self) -> bool:
        with self.current():
            return driver.is_capturing(self.stream())

    def program(self, *description: Any) -> Callable[..., Any]:
        with self.current():
            return Program(self, self.library, self._load_kernel, *description)

    def mark(self) -> Any:
        self.require_no_capture("time a kernel")
        with self.current():
            return driver.recorded_event(self.stream())

    def seconds_since(self, mark: Any) -> float:
        return driver.seconds_between(mark, self.mark())

    def adopt(self, array: Any) -> DeviceArray | None:
        if self.library.index_of(array) != self.index:
            return None
        return DeviceArray(self, array, *self.library.describe(array))

    def note_written(self, array: DeviceArray) -> None:
        self.library.note_written(array.owner)

    def library_array(self, array: DeviceArray) -> Any:
        if array.whole:
            return array.owner
        with self.current():
            return self.library.view(array)

    def empty_like(self, array: np.ndarray, misalignment: int = 0) -> DeviceArray:
        """Allocates an array with the same strides, including any gaps between its elements."""
        low, high = byte_span(array)
        lead = (misalignment + low) % _ALIGNMENT
        with self.current():
            owner = self.library.allocator(self.index, workspace_spec(lead + high - low))()
        spec = (array.dtype, array.shape, array.strides)
        return DeviceArray(self, owner, self.library.address(owner) + lead - low, spec, whole=False)

    def upload(self, array: np.ndarray, misalignment: int = 0) -> DeviceArray:
        self.require_no_capture(
            "upload an array; if that is a constant, make the same call once before the capture"
        )
        copy, (low, high) = self.empty_like(array, misalignment), byte_span(array)
        with self.current():
            target, source = copy.address + low, array.ctypes.data + low
            driver.transfer(target, source, high - low, self.stream(), to_gpu=True)
        return copy

    def download(self, array: DeviceArray, into: np.ndarray | None = None) -> np.ndarray:
        self.require_no_capture(
            "read an array; if only a first call does that, make it before the capture"
        )
        low, high = byte_span(array)
        if into is None:
            memory = np.empty(high - low, np.uint8)
            into = np.ndarray(array.shape, array.dtype, memory, -low, array.strides)
        with self.current():
            target, source = into.ctypes.data + low, array.address + low
            driver.transfer(target, source, high - low, self.stream(), to_gpu=False)
        return into

    def copy(self, source: DeviceArray, target: DeviceArray) -> DeviceArray:
        forms = [((a.dtype, a.shape, a.strides), a.alignment) for a in (source, target)]
        _copier(self, *forms)(source, target)
        return target


@lru_cache(maxsize=256)
def _copier(gpu: Gpu, *forms: tuple[ArraySpec, int]) -> Callable[..., Any]:
    (source, shape, read), (target, _, written) = (spec for spec, _ in forms)
    sweep = Sweep(terms.converted(Expr.input(0, source), target), shape, (read, written))
    buffers = [Buffer(slot, spec[0], alignment) for slot, (spec, alignment) in enumerate(forms)]
    return gpu.program(2, (), (), best_sweep(sweep, buffers).launches, 1, False)


@cache
def library_of(package: str) -> Library:
    if package == "cupy":
        return driver.CupyArrays()
    return TorchTensors(sys.modules[package], driver.foreign_stream)


_gpus: dict[tuple[str, int | None], Gpu] = {}


def gpu(package: str, index: Any) -> Gpu:
    """Returns the same object every time, even if threads race to make it."""
    found = _gpus.get((package, index))
    return found or _gpus.setdefault((package, index), Gpu(library_of(package), index))


def adopt(package: str, array: Any) -> DeviceArray:
    """Wraps a GPU array of CuPy's or PyTorch's."""
    library = library_of(package)
    described = library.describe(array)  # It goes first: a tensor without memory may have no GPU.
    return DeviceArray(gpu(package, library.index_of(array)), array, *described)


def current_gpu() -> Gpu:
    return gpu("cupy", driver.current_index())


def every_gpu() -> list[Gpu]:
    return [gpu("cupy", index) for index in range(driver.device_count())]
