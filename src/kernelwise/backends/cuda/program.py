"""Replays a plan's launches on the stream that is current in the caller's array library.

A general program first has the native evaluator check its guards and compute its formulas.
"""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cuda import driver
from kernelwise.backends.cuda.array_library import Library
from kernelwise.backends.cuda.common.launches import BlasCall, KernelCall
from kernelwise.backends.cuda.gemm import blas
from kernelwise.backends.cuda.index.size_arrays import store_sizes
from kernelwise.backends.cuda.launch_numbers import LaunchNumbers
from kernelwise.codegen.language.gpu import Source
from kernelwise.core.arrays.devices import Accelerator, ArraySpec, DeviceArray, in_use
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.sizes import is_symbolic
from kernelwise.core.kernels.plan import STATUS, Launch, workspace_spec
from kernelwise.core.kernels.problem import Operand
from kernelwise.runtime.formulas import Formulas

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
    registers: Sequence[int]  # of a general program's formulas


_Step = Callable[[_Frame], None]


def _as_array(number: Any) -> np.ndarray:
    return np.asarray(number, Operand.of(number).dtype)


def _bits(number: Any) -> int:
    data = struct.pack("d", number) if type(number) is float else _as_array(number).tobytes()
    return int.from_bytes(data, "little", signed=True)


def _takes_by_value(launches: Sequence[Launch], slot: int) -> bool:
    return all(
        isinstance(launch.function, KernelCall) and position in launch.function.by_value
        for launch in launches
        for position, place in enumerate(launch.places)
        if place[0] == slot
    )


@lru_cache(maxsize=256)
def _without_cublas(gpu: Accelerator, call: BlasCall) -> Callable[..., Any]:
    plan = blas.without_cublas(call).plan
    workspaces = [workspace_spec(size) for size in plan.extras if isinstance(size, int)]
    return gpu.program(3, (), workspaces, plan.launches, (), False)


class Program:
    """After the first three, its arguments are `_kwnative.Program`'s. 0-d results stay arrays."""

    def __init__(
        self,
        gpu: Accelerator,
        library: Library,
        load_kernel: Callable[[Source], Any],
        operand_count: int,
        constants: Sequence[np.ndarray | tuple[int, ...]],
        allocations: Sequence[ArraySpec],
        launches: Sequence[Launch],
        results: int | tuple[Any, ...],
        scalar_results: bool,
        formulas: Formulas | None = None,
        tallies: Sequence[tuple[np.ndarray, tuple[int, int]]] = (),
    ) -> None:
        self._gpu, self._library, self._load_kernel = gpu, library, load_kernel
        self._results, self._host_constants = results, constants
        self._out = results if isinstance(results, int) and results < operand_count else None
        used = {place[0] for launch in launches for place in launch.places}
        self._numbers = LaunchNumbers(formulas)
        self._constants = [
            _upload_once(gpu, each) if slot in used and isinstance(each, np.ndarray) else None
            for slot, each in enumerate(constants, operand_count)
        ]
        # A tuple of sizes is passed as a number if it can be, and else a launch stores it.
        self._size_arrays: list[tuple[int, Callable[[Sequence[int]], Any]]] = []
        for slot, sizes in enumerate(constants, operand_count):
            if isinstance(sizes, tuple) and len(sizes) == 1 and _takes_by_value(launches, slot):
                self._size_arrays.append((slot, self._numbers.reader(sizes[0])))
            elif isinstance(sizes, tuple):
                self._size_arrays.append((slot, self._allocator((int64, (len(sizes),), (8,)))))
                launches = [*store_sizes(slot, sizes), *launches]
        self._checks_values = STATUS[0] in used
        specs = [*allocations, *[_STATUS_WORD] * self._checks_values]
        self._allocators = [self._allocator(spec) for spec in specs]
        self._steps = [self._step(launch) for launch in launches]
        self._totals = [totals.data for totals, _ in tallies]
        self._amounts = self._numbers.reader(tuple(n for _, amounts in tallies for n in amounts))
        self._evaluate = self._numbers.evaluator()

    def __call__(self, *operands: Any) -> Any:
        """It gives NotImplemented, and queues nothing, if the operands fail its guards."""
        gpu, registers = self._gpu, self._evaluate(operands) if self._evaluate else ()
        if registers is None:
            return NotImplemented
        with gpu.current():
            stream = self._library.stream(gpu.index)
            if capturing := driver.is_capturing(stream):
                if self._checks_values:
                    gpu.require_no_capture("check the sign of integer exponents or indices")
                _captured.add(self)
            elif gpu.index in _to_free:
                _free_constants(gpu)
            values = [*operands, *self._constants]
            for slot, make in self._size_arrays:
                values[slot] = make(registers)
            values += [allocate(registers) for allocate in self._allocators]
            addresses = [v.address if type(v) is DeviceArray else None for v in values]
            frame = _Frame(values, addresses, stream, capturing, registers)
            for step in self._steps:
                step(frame)
        if self._out is not None:
            gpu.note_written(operands[self._out])
        if self._totals:
            amounts = iter(self._amounts(registers))
            for totals, calls, elements in zip(self._totals, amounts, amounts, strict=True):
                totals[0] += calls
                totals[1] += elements
        return self._collect(values, self._results)

    def _spec_reader(self, spec: ArraySpec) -> Callable[[Sequence[int]], ArraySpec]:
        dtype, shape, strides = spec[0], *map(self._numbers.reader, spec[1:])
        return lambda registers: (dtype, shape(registers), strides(registers))

    def _allocator(self, spec: ArraySpec) -> Callable[[Sequence[int]], DeviceArray]:
        gpu, library, read = self._gpu, self._library, self._spec_reader(spec)
        exact = None if is_symbolic(*spec[1:]) else library.allocator(gpu.index, spec)

        def allocate(registers: Sequence[int]) -> DeviceArray:
            own = spec if exact else read(registers)
            array = (exact or library.allocator(gpu.index, own))()
            return DeviceArray(gpu, array, library.address(array), own)

        return allocate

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
        gpu, slots = self._gpu, [place[0] for place in launch.places]
        read_blocks = self._numbers.reader(launch.units)
        offsets = self._numbers.reader(tuple(place[1] for place in launch.places))
        parameters = self._numbers.packer(launch.parameters)
        head = struct.Struct(f"{len(slots) + 1}q")
        function, threads = self._load_kernel(call.source), call.source.threads
        start = driver.launcher(function, threads, head.size + 8 * len(launch.parameters))

        def step(frame: _Frame) -> None:
            words, by_value, registers = [], 0, frame.registers
            if not (blocks := read_blocks(registers)):
                return
            for slot, offset in zip(slots, offsets(registers), strict=True):
                if (address := frame.addresses[slot]) is not None:
                    words.append(address + offset)
                elif len(words) in call.by_value:
                    by_value |= 1 << len(words)
                    words.append(_bits(frame.values[slot]))
                else:
                    frame.values.append(uploaded := gpu.upload(_as_array(frame.values[slot])))
                    words.append(uploaded.address + offset)
            start(blocks, head.pack(*words, by_value) + parameters(registers), frame.stream)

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
        gpu, multiply = self._gpu, driver.gemm_launcher(call)
        slots, offsets = zip(*(place[:2] for place in launch.places), strict=True)
        read_offsets, read_numbers = map(self._numbers.reader, (offsets, call.numbers))
        if not gpu.capturing():
            driver.start_blas()

        def step(frame: _Frame) -> None:
            numbers = read_numbers(frame.registers)
            places = zip(slots, read_offsets(frame.registers), strict=True)
            if frame.capturing:
                arrays = [frame.values[slot].view(at, workspace_spec(0)) for slot, at in places]
                _without_cublas(gpu, call.with_numbers(numbers))(*arrays)
            else:
                addresses = [frame.values[slot].address + at for slot, at in places]
                multiply(addresses, numbers, frame.stream)

        return step

    def _python_step(self, launch: Launch, function: Callable[..., object]) -> _Step:
        def argument(slot: int, offset: int, spec: Any = None) -> Callable[[_Frame], Any]:
            read_offset, read_spec = self._numbers.reader(offset), spec and self._spec_reader(spec)

            def read(frame: _Frame) -> Any:
                value, registers = frame.values[slot], frame.registers
                if not spec or not isinstance(value, DeviceArray):
                    return value
                return value.view(read_offset(registers), read_spec(registers))

            return read

        arguments = [argument(*place) for place in launch.places]

        def step(frame: _Frame) -> None:
            function(*[read(frame) for read in arguments])

        return step
