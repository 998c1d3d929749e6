"""Replays a plan's launches on the stream that is current in the caller's array library."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cuda import driver
from kernelwise.backends.cuda.array_library import Library
from kernelwise.backends.cuda.common.launches import BlasCall, KernelCall
from kernelwise.backends.cuda.gemm import blas
from kernelwise.codegen.language.gpu import Source
from kernelwise.core.arrays.devices import Accelerator, ArraySpec, DeviceArray, in_use
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.kernels.plan import STATUS, Launch, workspace_spec
from kernelwise.core.kernels.problem import Operand

_STATUS_WORD: ArraySpec = (int64, (), ())

_constants: dict[tuple[Accelerator, int], DeviceArray] = {}
_to_free: dict[int, list[DeviceArray]] = {}  # by GPU, the constants that are still to be freed
# Captured programs live for ever: a CUDA graph holds their addresses, and never reports its end.
_captured: set[Program] = set()


def _upload_once(gpu: Accelerator, constant: np.ndarray) -> DeviceArray:
    """Uploads a constant once, and keeps it while the host's array lives, which outlasts plans."""
    key = (gpu, id(constant))
    if key not in _constants:
        _constants.setdefault(key, gpu.upload(constant))
        weakref.finalize(constant, _release, key).atexit = False
    return _constants[key]


def _release(key: tuple[Accelerator, int]) -> None:
    """The garbage collector may call this during a capture, which must not be invalidated."""
    if (constant := _constants.pop(key, None)) is not None:
        _to_free.setdefault(key[0].index, []).append(constant)
        _free_constants(key[0])


def _free_constants(gpu: Accelerator) -> None:
    # The pool orders reuse on one stream only, but any stream may still be reading the memory.
    with suppress(RuntimeError), gpu.current():  # A forked child has no context.
        if not any(each.capturing() for each in in_use if each.index == gpu.index):
            constants = _to_free.pop(gpu.index, [])
            driver.finish_all_work()
            constants.clear()


class _Frame(NamedTuple):
    """One call's slots. A slot that holds a number from the host has no address."""

    values: list[Any]
    addresses: list[int | None]
    stream: Any
    capturing: bool


_Step = Callable[[_Frame], None]


def _as_array(number: Any) -> np.ndarray:
    return np.asarray(number, Operand.of(number).dtype)


def _bits(number: Any) -> int:
    data = struct.pack("d", number) if type(number) is float else _as_array(number).tobytes()
    return int.from_bytes(data, "little", signed=True)


class Program:
    """After the first three, its arguments are `_kwnative.Program`'s. 0-d results stay arrays."""

    def __init__(
        self,
        gpu: Accelerator,
        library: Library,
        load_kernel: Callable[[Source], Any],
        operand_count: int,
        constants: Sequence[np.ndarray],
        allocations: Sequence[ArraySpec],
        launches: Sequence[Launch],
        results: int | tuple[Any, ...],
        scalar_results: bool,
    ) -> None:
        self._gpu, self._library, self._load_kernel = gpu, library, load_kernel
        self._results, self._host_constants = results, constants
        self._out = results if isinstance(results, int) and results < operand_count else None
        used = {place[0] for launch in launches for place in launch.places}
        self._constants = [
            _upload_once(gpu, constant) if slot in used else None
            for slot, constant in enumerate(constants, operand_count)
        ]
        self._checks_values = STATUS[0] in used
        specs = [*allocations, *[_STATUS_WORD] * self._checks_values]
        self._allocators = [(library.allocator(gpu.index, spec), spec) for spec in specs]
        self._steps = [self._step(launch) for launch in launches]

    def __call__(self, *operands: Any) -> Any:
        gpu = self._gpu
        with gpu.current():
            stream = self._library.stream(gpu.index)
            if capturing := driver.is_capturing(stream):
                if self._checks_values:
                    gpu.require_no_capture("check the sign of integer exponents or indices")
                _captured.add(self)
            elif gpu.index in _to_free:
                _free_constants(gpu)
            values = [*operands, *self._constants]
            for allocate, spec in self._allocators:
                array = allocate()
                values.append(DeviceArray(gpu, array, self._library.address(array), spec))
            addresses = [v.address if type(v) is DeviceArray else None for v in values]
            frame = _Frame(values, addresses, stream, capturing)
            for step in self._steps:
                step(frame)
        if self._out is not None:
            gpu.note_written(operands[self._out])
        return self._collect(values, self._results)

    def _collect(self, values: list[Any], wanted: int | tuple[Any, ...]) -> Any:
        if isinstance(wanted, int):
            return self._gpu.library_array(values[wanted])
        return tuple([self._collect(values, each) for each in wanted])

    def _step(self, launch: Launch) -> _Step:
        if isinstance(launch.function, KernelCall):
            step = self._kernel_step(launch, launch.function)
            return self._checked(step, launch.failure) if launch.failure else step
        if isinstance(launch.function, BlasCall):
            return self._blas_step(launch, launch.function)
        assert callable(launch.function)
        return self._python_step(launch, launch.function)

    def _kernel_step(self, launch: Launch, call: KernelCall) -> _Step:
        gpu, places = self._gpu, [place[:2] for place in launch.places]
        parameters = np.array(launch.parameters, int64).tobytes()
        head = struct.Struct(f"{len(places) + 1}q")
        function, threads = self._load_kernel(call.source), call.source.threads
        start = driver.launcher(function, launch.units, threads, head.size + len(parameters))

        def step(frame: _Frame) -> None:
            words, by_value = [], 0
            for slot, offset in places:
                if (address := frame.addresses[slot]) is not None:
                    words.append(address + offset)
                elif len(words) in call.by_value:
                    by_value |= 1 << len(words)
                    words.append(_bits(frame.values[slot]))
                else:
                    frame.values.append(uploaded := gpu.upload(_as_array(frame.values[slot])))
                    words.append(uploaded.address + offset)
            start(head.pack(*words, by_value) + parameters, frame.stream)

        return step

    def _checked(self, step: _Step, failure: Callable[[], Exception]) -> _Step:
        """Waits for a launch that checks values, so that it raises before later steps run."""

        def checked(frame: _Frame) -> None:
            step(frame)
            if self._gpu.download(frame.values[len(frame.addresses) - 1]):
                raise failure()

        return checked

    def _blas_step(self, launch: Launch, call: BlasCall) -> _Step:
        """CuPy refuses to call cuBLAS during a capture, which may begin after the plan is made."""
        gpu, multiply, places = self._gpu, driver.gemm_launcher(call), launch.places
        if not gpu.capturing():
            driver.start_blas()

        @cache
        def own_kernels() -> Callable[..., Any]:
            plan = blas.without_cublas(call).plan
            workspaces = [workspace_spec(size) for size in plan.extras if isinstance(size, int)]
            return gpu.program(len(places), (), workspaces, plan.launches, (), False)

        def step(frame: _Frame) -> None:
            if frame.capturing:
                own_kernels()(*(frame.values[p[0]].view(p[1], workspace_spec(0)) for p in places))
            else:
                first, second, result = (frame.values[p[0]].address + p[1] for p in places)
                multiply(first, second, result, frame.stream)

        return step

    def _python_step(self, launch: Launch, function: Callable[..., object]) -> _Step:
        def argument(frame: _Frame, slot: int, offset: int, spec: Any = None) -> Any:
            value = frame.values[slot]
            return value.view(offset, spec) if spec and isinstance(value, DeviceArray) else value

        def step(frame: _Frame) -> None:
            function(*[argument(frame, *place) for place in launch.places])

        return step
