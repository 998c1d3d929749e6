"""Replays a plan's launches on the stream that is current in the caller's array library."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kernelwise.backends.cuda import blas, driver
from kernelwise.backends.cuda.launches import BlasCall, KernelCall
from kernelwise.core.arrays.devices import ArraySpec, DeviceArray, in_use
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.kernels.plan import STATUS, Launch, workspace_spec
from kernelwise.core.kernels.problem import Operand

if TYPE_CHECKING:
    from kernelwise.backends.cuda.device import Gpu

_STATUS_WORD: ArraySpec = (int64, (), ())

_constants: dict[tuple[Gpu, int], DeviceArray] = {}
_unwanted: dict[int, list[DeviceArray]] = {}  # by GPU, the constants that are still to be freed
# A CUDA graph holds the addresses of their constants and code, and nothing tells us of its end.
_captured: set[Program] = set()


def _resident(gpu: Gpu, constant: np.ndarray) -> DeviceArray:
    """Uploaded once, for as long as the host's array lives: plans come and go more often."""
    key = (gpu, id(constant))
    if key not in _constants:
        _constants.setdefault(key, gpu.upload(constant))
        weakref.finalize(constant, _release, key).atexit = False
    return _constants[key]


def _release(key: tuple[Gpu, int]) -> None:
    """The collector may call this in the middle of a capture, which then must not be spoilt."""
    if (constant := _constants.pop(key, None)) is not None:
        _unwanted.setdefault(key[0].index, []).append(constant)
        _free_unwanted(key[0])


def _free_unwanted(gpu: Gpu) -> None:
    # The pool would reuse the memory in the order of one stream, and any may still be reading it.
    with suppress(RuntimeError), gpu.current():  # a forked child has no context
        if not any(each.capturing() for each in in_use if each.index == gpu.index):
            constants = _unwanted.pop(gpu.index, [])
            driver.finish_all_work()
            constants.clear()


class _Frame(NamedTuple):
    """One call's slots. That of a number from the host has no address."""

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
    """Takes the arguments of `_kwnative.Program`. Results with no axes stay arrays."""

    def __init__(
        self,
        gpu: Gpu,
        operand_count: int,
        constants: Sequence[np.ndarray],
        allocations: Sequence[ArraySpec],
        launches: Sequence[Launch],
        results: int | tuple[Any, ...],
        scalar_results: bool,
    ) -> None:
        self._gpu, self._results, self._host_constants = gpu, results, constants
        self._out = results if isinstance(results, int) and results < operand_count else None
        used = {place[0] for launch in launches for place in launch.places}
        self._constants = [
            _resident(gpu, constant) if slot in used else None
            for slot, constant in enumerate(constants, operand_count)
        ]
        self._checks_values = STATUS[0] in used
        specs = [*allocations, *[_STATUS_WORD] * self._checks_values]
        self._allocators = [(gpu.library.allocator(gpu.index, spec), spec) for spec in specs]
        self._steps = [self._step(launch) for launch in launches]

    def __call__(self, *operands: Any) -> Any:
        gpu = self._gpu
        with gpu.current():
            stream = gpu.stream()
            if capturing := driver.is_capturing(stream):
                if self._checks_values:
                    gpu.require_no_capture("check the sign of integer exponents or indices")
                _captured.add(self)
            elif gpu.index in _unwanted:
                _free_unwanted(gpu)
            values = [*operands, *self._constants]
            for allocate, spec in self._allocators:
                array = allocate()
                values.append(DeviceArray(gpu, array, gpu.library.address(array), spec))
            addresses = [v.address if type(v) is DeviceArray else None for v in values]
            frame = _Frame(values, addresses, stream, capturing)
            for step in self._steps:
                step(frame)
        if self._out is not None:
            gpu.note_written(operands[self._out])
        return self._collected(values, self._results)

    def _collected(self, values: list[Any], wanted: int | tuple[Any, ...]) -> Any:
        if isinstance(wanted, int):
            return self._gpu.library_array(values[wanted])
        return tuple([self._collected(values, each) for each in wanted])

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
        late = np.array(launch.parameters, int64).tobytes()
        head = struct.Struct(f"{len(places) + 1}q")
        function, threads = gpu.function(call.source), call.source.threads
        start = driver.launcher(function, launch.units, threads, head.size + len(late))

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
            start(head.pack(*words, by_value) + late, frame.stream)

        return step

    def _checked(self, step: _Step, failure: Callable[[], Exception]) -> _Step:
        """The one kind of launch that is waited for, because its error must come first."""

        def checked(frame: _Frame) -> None:
            step(frame)
            if self._gpu.download(frame.values[len(frame.addresses) - 1]):
                raise failure()

        return checked

    def _blas_step(self, launch: Launch, call: BlasCall) -> _Step:
        """CuPy refuses to call cuBLAS during a capture, which may begin after the plan is made."""
        gpu, multiply, places = self._gpu, driver.multiplier(call), launch.places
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
