"""What the cost model knows of the machine. `tuning/measure/machine_limits.py` measures it."""

from __future__ import annotations

from functools import lru_cache
from math import sqrt
from typing import NamedTuple

from kernelwise.codegen.targets import host_target
from kernelwise.core import settings
from kernelwise.core.system import hardware
from kernelwise.core.system.topology import Topology, topology_for

# Even threads that share a core or a memory bus gain this much, by hiding each other's waits.
_LEAST_PER_THREAD, _LEAST_SPEEDUP = 0.6, 1.2


class Rate(NamedTuple):
    """An amount per second, on one thread and on all."""

    one: float
    all: float


class MachineModel(NamedTuple):
    """A bandwidth counts the bytes that a copy reads and writes."""

    threads: int
    topology: Topology
    flops: Rate  # in float32
    l1: Rate
    l2: Rate
    l3: Rate
    memory: Rate
    handover: tuple[float, float]  # seconds to wake threads and collect them: two, and all

    @property
    def cycle(self) -> float:
        """The time of two vector FMAs, which is the unit that kernels' costs are counted in."""
        return _vector_bytes() / self.flops.one

    @property
    def l2_bytes(self) -> int:
        """Each thread's part of its L2."""
        return hardware.host().l2_bytes // -(-self.threads // self.topology.l2_caches)

    @property
    def last_cache_bytes(self) -> int:
        """Of all the last-level caches that the threads reach."""
        return hardware.host().last_cache_bytes * self.topology.last_caches

    def bandwidth(self, footprint: float, threads: int = 1) -> Rate:
        """That of the level which holds so many bytes. Each thread has its part in its own core."""
        if footprint <= threads * self.l2_bytes:
            return self.l1 if footprint <= threads * hardware.host().l1_bytes else self.l2
        return self.l3 if footprint <= self.last_cache_bytes else self.memory

    def _speedup(self, of_all: float, threads: int) -> float:
        """Amdahl's curve through the two known points. It flattens towards a ceiling."""
        serial = (self.threads / min(of_all, self.threads) - 1) / max(1, self.threads - 1)
        return threads / (1 + serial * (threads - 1))

    def handover_seconds(self, threads: int) -> float:
        two, every = self.handover
        return two + (max(two, every) - two) * (threads - 2) / max(1, self.threads - 2)

    def threaded_seconds(self, seconds: float, moved: float, threads: int) -> float:
        """The time on some threads of work that takes `seconds` on one, and moves so many bytes."""
        if threads == 1:
            return seconds
        alone, shared = self.bandwidth(moved).one, self.bandwidth(moved, threads)
        of_arithmetic = max(self.flops.all / self.flops.one, _LEAST_PER_THREAD * self.threads)
        of_traffic = max(shared.all / shared.one, _LEAST_SPEEDUP)
        moving = min(seconds, moved / alone)
        return (
            (seconds - moving) / self._speedup(of_arithmetic, threads)
            + moving * min(1, alone / shared.one) / self._speedup(of_traffic, threads)
            + self.handover_seconds(threads)
        )


def _vector_bytes() -> int:
    """Users' kernels are ranked on a CPU that has no target too."""
    found = host_target()
    return found.isa.vector_bytes if found else 16


@lru_cache(maxsize=64)
def assumed_model(topology: Topology, threads: int) -> MachineModel:
    """A 3 GHz core whose last cache is slow, because blocks that suit one are safe on any core."""
    cores = topology.cores
    rates = (Rate(one, one * cores) for one in (3e9 * _vector_bytes(), 150e9, 80e9, 30e9))
    memory = Rate(25e9, 25e9 * min(cores, sqrt(2 * cores)))
    flops, l1, l2, l3 = rates
    handover = 1.8e-6, 1.4e-6 + 2e-7 * threads
    return MachineModel(threads, topology, flops, l1, l2, l3, memory, handover)


measured_models: dict[int, MachineModel] = {}
"""By thread limit. `machine_limits` fills it."""


@lru_cache(maxsize=256)
def assumed_for(current: settings.Settings) -> MachineModel:
    threads = current.threads
    # A frozen choice may not depend on which cores the process was given.
    topology = Topology(threads, threads, 1) if current.frozen else topology_for(threads)
    return assumed_model(topology, threads)


def machine(current: settings.Settings | None = None) -> MachineModel:
    """The model under these settings, or under those in force."""
    current = current or settings.current()
    return (not current.frozen and measured_models.get(current.threads)) or assumed_for(current)
