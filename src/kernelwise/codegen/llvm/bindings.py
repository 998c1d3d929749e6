"""The only module that imports llvmlite: it compiles IR to object code, and loads that code."""

from __future__ import annotations

from functools import cache, lru_cache
from itertools import count
from typing import Any
from weakref import finalize

import llvmlite.binding as binding

from kernelwise.codegen.language.builder import SYMBOL
from kernelwise.codegen.targets import PTX, Target
from kernelwise.core.system import hardware

VERSION = ".".join(map(str, binding.llvm_version_info))

# A linker keeps about 9 KiB for every kernel that it has ever loaded, so each linker loads only
# a few kernels, and is freed when the last of them is unloaded.
LOADS_PER_LINKER = 32

_library_numbers = count()
_unused: list[tuple[Any, Any]] = []  # kernels to unload, each with its linker


@cache
def machine_description(target: Target) -> tuple[str, str, str]:
    """LLVM's triple, CPU name and feature list."""
    if target.isa is PTX:
        return "nvptx64-nvidia-cuda", str(target.cpu), ""
    if target.isa.architecture != hardware.host().architecture:
        return f"{target.isa.architecture}-unknown-linux-gnu", target.cpu or "generic", ""
    try:
        present = dict(binding.get_host_cpu_features())
    except RuntimeError:
        present = {}
    needed = [f"+{name}" for name in target.isa.features]
    if target.cpu is None:
        features = [f"{'+' if on else '-'}{name}" for name, on in sorted(present.items())]
    elif all(present.get(name, True) for name in target.isa.features):
        # A named CPU may have extras beyond its instruction set that this one lacks.
        features = [f"-{name}" for name, on in sorted(present.items()) if not on]
    else:
        features = []
    cpu = target.cpu or binding.get_host_cpu_name()
    return binding.get_process_triple(), cpu, ",".join(features + needed)


@cache
def _machine(target: Target) -> Any:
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
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    with binding.create_pass_builder(machine, options) as builder, passes:
        passes.run(module, builder)
    return module


def object_code(ir: str, target: Target) -> bytes:
    machine = _machine(target)
    with _optimised(ir, machine) as module:
        return bytes(machine.emit_object(module))


def assembly(ir: str, target: Target) -> str:
    machine = _machine(target)
    with _optimised(ir, machine) as module:
        return str(machine.emit_assembly(module))


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # The default linker maps code and constants apart, and aborts if over 2 GiB lie between them.
    return binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


class Loaded:
    """Keeps a kernel in memory."""

    __slots__ = ("__weakref__",)


def load(code: bytes) -> tuple[int, Loaded]:
    """The kernel's address, and the object that keeps it loaded."""
    while _unused:
        tracker, _ = _unused.pop()
        tracker.close()
    number = next(_library_numbers)
    linker = _linker(number // LOADS_PER_LINKER)
    library = binding.JITLibraryBuilder().add_object_img(code).export_symbol(SYMBOL)
    tracker, owner = library.link(linker, f"kernelwise{number}"), Loaded()
    # Any thread may drop the owner, but only the compiler's lock makes LLVM safe across a fork.
    finalize(owner, _unused.append, (tracker, linker)).atexit = False
    return tracker[SYMBOL], owner
