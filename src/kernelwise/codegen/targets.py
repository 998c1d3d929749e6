"""A target is what code is generated for: an instruction set, and the CPU to schedule for."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from kernelwise.core.errors import ArgumentError
from kernelwise.core.system import hardware


@dataclass(frozen=True, eq=False)
class InstructionSet:
    name: str
    architecture: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    fma: bool = False
    float16_conversion: bool = False
    dot_product: bool = False  # one instruction adds four products of bytes to a 32-bit lane
    bfloat16_dot: bool = False  # and one adds two products of bfloat16 to a float32 lane

    @property
    def native_bytes(self) -> int:
        """The widest register that the features have instructions for."""
        return 64 if "avx512f" in self.features else 32 if "avx2" in self.features else 16


_SSE = ("sse4.2",)
_AVX2 = (*_SSE, "avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
AVX512 = InstructionSet("AVX-512", "x86_64", _AVX512, 64, 32, True, True)
AVX2 = InstructionSet("AVX2", "x86_64", _AVX2, 32, 16, True, True)
SSE = InstructionSet("SSE", "x86_64", _SSE, 16, 16)
NEON = InstructionSet("NEON", "aarch64", ("neon",), 16, 32, True, True)
PTX = InstructionSet("PTX", "nvptx64", (), 16, 255, True, True)

# LLVM aborts the process on a CPU name that it does not know, so only these are passed on.
_NAMED_CPUS = {
    AVX512: "x86-64-v4 skylake-avx512 cascadelake cooperlake icelake-client icelake-server "
    "tigerlake rocketlake sapphirerapids emeraldrapids graniterapids znver4 znver5",
    AVX2: "x86-64-v3 haswell broadwell skylake alderlake raptorlake meteorlake arrowlake "
    "lunarlake sierraforest znver1 znver2 znver3",
    SSE: "x86-64-v2 nehalem westmere sandybridge ivybridge silvermont goldmont tremont",
    NEON: "generic cortex-a53 cortex-a72 cortex-a76 neoverse-n1 neoverse-n2 neoverse-v1 "
    "neoverse-v2 apple-m1 apple-m2 apple-m3 apple-m4",
}
CPUS = {cpu: isa for isa, names in _NAMED_CPUS.items() for cpu in names.split()}

# Each instruction set's dot product, as LLVM and as Linux name it.
_DOT_FEATURES = {
    AVX512: ("avx512vnni", "avx512vnni"),
    AVX2: ("avxvnni", "avxvnni"),
    NEON: ("dotprod", "asimddp"),
}
WITH_DOT_PRODUCT = {
    isa: replace(isa, features=(*isa.features, feature), dot_product=True)
    for isa, (feature, _) in _DOT_FEATURES.items()
}
_CPUS_WITHOUT_DOT_PRODUCT = (
    *("x86-64-v4", "skylake-avx512", "x86-64-v3", "haswell", "broadwell", "skylake"),
    *("znver1", "znver2", "znver3", "generic", "cortex-a53", "cortex-a72"),
)
WITH_BFLOAT16_DOT = replace(
    WITH_DOT_PRODUCT[AVX512], features=(*_AVX512, "avx512vnni", "avx512bf16"), bfloat16_dot=True
)
_CPUS_WITH_BFLOAT16_DOT = "cooperlake sapphirerapids emeraldrapids graniterapids znver4 znver5"


class Target(NamedTuple):
    isa: InstructionSet
    cpu: str | None = None  # None is the CPU this process runs on

    @property
    def name(self) -> str:
        return f"{self.isa.name} ({self.cpu or 'this CPU'})"


def _missing(isa: InstructionSet, machine: hardware.Hardware) -> list[str]:
    if isa.architecture != machine.architecture:
        return [isa.architecture]
    return [name for name in isa.features if hardware.feature_name(name) not in machine.features]


def _target(isa: InstructionSet, cpu: str | None, machine: hardware.Hardware) -> Target:
    """With each dot product that both the machine and the named CPU have."""
    named = cpu is None or cpu in _CPUS_WITH_BFLOAT16_DOT.split()
    if isa is AVX512 and named and not _missing(WITH_BFLOAT16_DOT, machine):
        return Target(WITH_BFLOAT16_DOT, cpu)
    present = not machine.features.isdisjoint(_DOT_FEATURES.get(isa, ()))
    usable = present and cpu not in _CPUS_WITHOUT_DOT_PRODUCT
    return Target(WITH_DOT_PRODUCT[isa] if usable else isa, cpu)


def select_target(cpu: str | None, machine: hardware.Hardware) -> Target | None:
    """The target for a CPU name. Without a name, the widest that the machine runs, or None."""
    if not cpu:
        usable = (isa for isa in _NAMED_CPUS if not _missing(isa, machine))
        return next((_target(isa, None, machine) for isa in usable), None)
    if cpu not in CPUS:
        known = ", ".join(name for name, isa in CPUS.items() if not _missing(isa, machine))
        raise ArgumentError(f"KERNELWISE_CPU={cpu} is not a known CPU; this machine runs {known}")
    if missing := _missing(CPUS[cpu], machine):
        raise ArgumentError(
            f"KERNELWISE_CPU={cpu} needs {', '.join(missing)}, which this machine "
            f"({machine.model}) lacks"
        )
    return _target(CPUS[cpu], cpu, machine)


@cache
def host_target() -> Target | None:
    return select_target(os.environ.get("KERNELWISE_CPU", "").strip().lower(), hardware.host())


# The driver compiles PTX for the GPU at hand, which may be any later one.
_CAPABILITIES = ((9, 0), (8, 0), (7, 5), (7, 0))


def gpu_target(capability: tuple[int, int]) -> Target | None:
    """The newest target that a GPU of this compute capability runs, or None before Volta."""
    usable = (known for known in _CAPABILITIES if known <= capability)
    return next((Target(PTX, f"sm_{major}{minor}") for major, minor in usable), None)


def channel_block() -> int:
    """Channels per block in the layouts that the planner tries: a float32 vector, at least 8."""
    found = host_target()
    return max(8, found.isa.vector_bytes // 4 if found else 0)
