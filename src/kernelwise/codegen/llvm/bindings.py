"""The only module that loads LLVM. It compiles IR to an ELF object or to assembly."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import llvmlite.binding as binding

from kernelwise.codegen.targets import PTX, Target
from kernelwise.core.system import hardware


@cache
def machine_description(target: Target) -> tuple[str, str, str]:
    """LLVM's triple, CPU name and feature list."""
    if target.isa is PTX:
        return "nvptx64-nvidia-cuda", str(target.cpu), ""
    # The linker reads only ELF, and a kernel needs nothing of the operating system.
    triple = f"{target.isa.architecture}-unknown-linux-gnu"
    if target.isa.architecture != hardware.host().architecture:
        return triple, target.cpu or "generic", ""
    try:
        present = dict(binding.get_host_cpu_features())
    except RuntimeError:
        present = {}
    needed = [f"+{name}" for name in target.isa.features]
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
