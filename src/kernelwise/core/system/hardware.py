"""What this machine is: its CPU, its caches, and the cores and memory that this process may use."""

import os
import platform
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from kernelwise.core.system import cgroups
from kernelwise.core.system.cgroups import names_in, read_text

_FEATURE_ALIASES = {"asimd": "neon", "pni": "sse3", "fma3": "fma", "bmi": "bmi1"}
_ARCHITECTURE_ALIASES = {"amd64": "x86_64", "x86-64": "x86_64", "arm64": "aarch64"}
_INSTRUCTION_SETS = (
    "sse",
    "ssse",
    "avx",
    "amx",
    "fma",
    "f16c",
    "bmi",
    "neon",
    "asimd",
    "sve",
    "bf16",
    "i8mm",
)
# These are assumed if the system reports no caches. Any CPU of the last ten years has at least
# these.
_ASSUMED_CACHES = {1: 32 << 10, 2: 256 << 10, 3: 4 << 20}


def feature_name(name: str) -> str:
    """One spelling for the names of Linux, LLVM and NumPy: `sse4_2`, `sse4.2` and `SSE42`."""
    plain = name.lower().replace("-", "").replace("_", "").replace(".", "")
    return _FEATURE_ALIASES.get(plain, plain)


def architecture_name(name: str) -> str:
    return _ARCHITECTURE_ALIASES.get(name.lower(), name.lower())


class Hardware(NamedTuple):
    architecture: str
    model: str
    features: frozenset[str]
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int

    @property
    def last_cache_bytes(self) -> int:
        return max(self.l2_bytes, self.l3_bytes)

    @property
    def instruction_features(self) -> list[str]:
        """The instruction sets only. Other flags vary with microcode and OS on identical CPUs."""
        return sorted(name for name in self.features if name.startswith(_INSTRUCTION_SETS))

    @property
    def vector_registers(self) -> int:
        return 32 if self.features & {"avx512f", "neon"} else 16


def _cache_sizes(root: str) -> dict[int, int]:
    sizes, folder = {}, f"{root}/sys/devices/system/cpu/cpu0/cache"
    for index in (f"{folder}/{name}" for name in names_in(folder) if name.startswith("index")):
        size = read_text(f"{index}/size")
        number, shift = size[:-1], {"K": 10, "M": 20}.get(size[-1:])
        if shift and number.isdecimal() and read_text(f"{index}/type") != "Instruction":
            sizes[int(read_text(f"{index}/level"))] = int(number) << shift
    return _ASSUMED_CACHES | {3: 0} | sizes if sizes else _ASSUMED_CACHES


def _features_known_to_numpy() -> list[str]:
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

    return [name for name, present in __cpu_features__.items() if present]


def read_hardware(root: str) -> Hardware:
    """Describe the CPU from the /proc and /sys under `root`."""
    fields: dict[str, str] = {}
    with suppress(OSError), open(f"{root}/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if not line.strip():
                break  # the first core is enough, and reading a hundred is slow
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    features = (fields.get("flags") or fields.get("Features") or "").split()
    # Virtual machines hide the model's name, but not its numbers.
    numbers = [
        fields[n] for n in ("cpu family", "model", "CPU implementer", "CPU part") if n in fields
    ]
    name = fields.get("model name") or platform.machine()
    caches = _cache_sizes(root)
    return Hardware(
        architecture=architecture_name(platform.machine()),
        model=f"{name} ({'/'.join(numbers)})" if numbers else name,
        features=frozenset(map(feature_name, features or _features_known_to_numpy())),
        l1_bytes=caches[1],
        l2_bytes=caches[2],
        l3_bytes=caches[3],
    )


@cache
def host() -> Hardware:
    return read_hardware("")


@cache
def usable_cores(root: str = "") -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min(allowed or 1, cgroups.cores(root))))


def memory_bytes(root: str = "") -> int:
    """The machine's memory, or as much of it as this process's control group may have."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(min(installed, cgroups.memory_bytes(root)))
