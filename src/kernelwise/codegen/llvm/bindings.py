"""The only module that loads LLVM. It compiles IR to an ELF object or to assembly."""

from __future__ import annotations

import sys
from contextlib import closing
from ctypes import POINTER, byref, c_char_p, c_int, string_at
from functools import cache
from typing import Any

import llvmlite.binding as binding
from llvmlite.binding import ffi

from kernelwise.codegen.llvm.marks import WHOLE_PIPELINE
from kernelwise.codegen.targets import PTX, Target
from kernelwise.core.system import hardware


@cache
def machine_description(target: Target) -> tuple[str, str, str]:
    """LLVM's triple, CPU name and feature list."""
    if target.isa is PTX:
        return "nvptx64-nvidia-cuda", str(target.cpu), ""
    # The linker reads only ELF, and a kernel needs nothing of the operating system.
    triple = f"{target.isa.architecture}-unknown-linux-gnu"
    needed = [f"+{name}" for name in target.isa.features]
    if target.isa.architecture != hardware.host().architecture:
        return triple, target.cpu or "generic", ",".join(needed)
    try:
        present = dict(binding.get_host_cpu_features())
    except RuntimeError:
        present = {}
    if sys.platform == "darwin" and target.isa.architecture == "aarch64":
        needed.append("+reserve-x18")  # macOS may overwrite this register at any time
    if target.cpu is None:
        features = [f"{'+' if on else '-'}{name}" for name, on in sorted(present.items())]
    elif all(present.get(name, True) for name in target.isa.features):
        # A named CPU may have extras beyond its instruction set that this one lacks.
        features = [f"-{name}" for name, on in sorted(present.items()) if not on]
    else:
        features = []
    cpu = target.cpu or binding.get_host_cpu_name()
    return triple, cpu, ",".join(features + needed)


@cache
def target_machine(target: Target, lane: int = 0) -> Any:
    """A machine is not thread-safe, so each thread that compiles at once has its own `lane`."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple, cpu, features = machine_description(target)
    return binding.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small"
    )


def _optimised(ir: str, machine: Any) -> Any:
    """Kernels are written vectorised and unrolled, so a few passes do all that -O2 would."""
    module = binding.parse_assembly(ir, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    if ir.startswith(WHOLE_PIPELINE):
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.slp_vectorization = False
        builder = binding.create_pass_builder(machine, options)
        with builder, builder.getModulePassManager() as passes:
            passes.run(module, builder)
        return module
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    with binding.create_pass_builder(machine, options) as builder, passes:
        passes.run(module, builder)
    return module


def _emit_without_lock() -> Any:
    """llvmlite's C function for code generation, or None if this release keeps it otherwise."""
    wrapper = getattr(ffi.lib, "LLVMPY_TargetMachineEmitToMemory", None)
    function = getattr(wrapper, "_cfn", None)
    known = ffi.LLVMTargetMachineRef, ffi.LLVMModuleRef, c_int, POINTER(c_char_p)
    return function if function and tuple(function.argtypes) == known else None


class Module:
    """Optimised IR in a context of its own. It gives its object code once.

    llvmlite holds one lock around every call, but LLVM may work on several contexts at once. So
    `emit_ahead` does the long part in one call without that lock. It makes no other, since a
    thread waits milliseconds for the GIL after each.
    """

    def __init__(self, ir: str, target: Target) -> None:
        self._machine, self._emit = target_machine(target), _emit_without_lock()
        self._module = _optimised(ir, self._machine)
        self._buffer = None

    @property
    def is_emitted(self) -> bool:
        return bool(self._buffer)

    def emit_ahead(self, machine: Any) -> None:
        """A failure leaves the module unchanged, so `object_code` meets it again and raises it."""
        if self._emit:
            self._buffer = self._emit(machine, self._module, 1, byref(c_char_p()))

    def object_code(self) -> bytes:
        if not self._buffer:
            return bytes(self._machine.emit_object(self._module))
        start = ffi.lib.LLVMPY_GetBufferStart(self._buffer)
        return string_at(start, ffi.lib.LLVMPY_GetBufferSize(self._buffer))

    def close(self) -> None:
        buffer, self._buffer = self._buffer, None
        if buffer:
            ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        self._module.close()
        del self._module  # which frees its context


def object_code(ir: str, target: Target) -> bytes:
    with closing(Module(ir, target)) as module:
        return module.object_code()


def assembly(ir: str, target: Target) -> str:
    machine = target_machine(target)
    with _optimised(ir, machine) as module:
        return str(machine.emit_assembly(module))
