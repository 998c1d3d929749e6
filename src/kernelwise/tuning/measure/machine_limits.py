"""Measures the `MachineModel`, once for each thread limit, and keeps it with the tuning records."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from kernelwise import _kwnative
from kernelwise.backends.cpu import probes
from kernelwise.backends.cpu.common.machine_model import (
    MachineModel,
    Rate,
    assumed_model,
    measured_models,
)
from kernelwise.codegen.targets import host_target
from kernelwise.core.arrays.devices import HOST
from kernelwise.core.arrays.integers import floor_power_of_two
from kernelwise.core.settings import Settings
from kernelwise.core.system import hardware
from kernelwise.core.system.files import write_cache_file
from kernelwise.core.system.topology import topology_for
from kernelwise.ops.definition import Work
from kernelwise.tuning.store import record_files, records

# A sample is far shorter than a time slice, so the best of a few is one that nothing disturbed.
_SAMPLE_SECONDS, _PROBE_SECONDS = 2e-4, 1e-3
_MEMORY_FOOTPRINT = 256 << 20  # It names the stored figure. The probe evicts a smaller one.
_STREAMED_PER_THREAD, _MOST_BYTES = 2 << 20, 64 << 20
_PRESENT_SHARE, _WAKING_LAUNCHES = 0.85, 12
_WORTH_PROBING_FLOPS = 1e7
_MAX_HANDOVER_FACTOR = 3  # times the assumed cost; more means that a worker was held up

Figure = Callable[[str, Callable[[], float]], float]
"""Gives a figure, from its name in the store and a way to measure it."""


def call_times(call: Callable[[], object], duration: float = 0.03, least: int = 3) -> list[float]:
    """Times at least so many calls, and more until they have taken `duration` seconds."""
    times: list[float] = []
    while len(times) < least or sum(times) < duration:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return times


def _rate(make: Callable[..., probes.Probe], *arguments: Any) -> float:
    run, amount = make(*arguments)
    return amount / min(call_times(run, _PROBE_SECONDS))


def _handover_seconds(threads: int) -> float:
    """Some data follows the work to other cores. Few calls find the workers asleep."""
    launch, waking = probes.launch_probe(threads), []
    for _ in range(5):
        _kwnative.rest_workers()
        waking += call_times(launch, 0, 1)
    return 3 * median(call_times(launch, _SAMPLE_SECONDS)) + median(waking) / 16


def _cores_are_free(threads: int) -> bool:
    """The first launches may only wake the workers. They also bring the cores up to speed."""
    counts = [probes.threads_at_work(threads, _SAMPLE_SECONDS) for _ in range(_WAKING_LAUNCHES)]
    return median(counts) >= _PRESENT_SHARE * threads


def _model(threads: int, figure: Figure) -> MachineModel:
    host, assumed = hardware.host(), assumed_model(topology_for(threads), threads)
    most = min(_MOST_BYTES, hardware.memory_bytes() // 16)

    def flops(n: int) -> float:
        probe = partial(_rate, probes.fma_probe, n, _SAMPLE_SECONDS)
        return figure(f"float32 flops on {n} threads", probe)

    def copying(footprint: int, n: int) -> float:
        streams = footprint == _MEMORY_FOOTPRINT
        size = min(most, n * _STREAMED_PER_THREAD if streams else footprint)
        probe = partial(_rate, probes.copy_probe, size, n, streams)
        return figure(f"bytes per second within {footprint} on {n} threads", probe)

    def handover(n: int, usual: float) -> float:
        found = figure(f"seconds to hand work to {n} threads", partial(_handover_seconds, n))
        return min(found, _MAX_HANDOVER_FACTOR * usual)

    def cached(one: int, every: int) -> Rate:
        return Rate(copying(floor_power_of_two(one), 1), copying(every, threads))

    l1, l2 = host.l1_bytes // 2, assumed.l2_bytes // 2
    l3 = min(4 * host.l2_bytes, most)
    return assumed._replace(
        flops=Rate(flops(1), flops(threads)),
        l1=cached(l1, floor_power_of_two(l1) * threads),
        l2=cached(l2, floor_power_of_two(l2) * threads),
        l3=cached(l3, min(floor_power_of_two(l3) * assumed.topology.l2_caches, most)),
        memory=Rate(copying(_MEMORY_FOOTPRINT, 1), copying(_MEMORY_FOOTPRINT, threads)),
        handover=(
            (handover(2, assumed.handover[0]), handover(threads, assumed.handover[1]))
            if threads > 1
            else assumed.handover
        ),
    )


def _path() -> Path:
    return record_files.folder() / HOST.fingerprint / "limits.json"


def _figures_in(stored: Any) -> dict[str, float]:
    if not isinstance(stored, dict) or stored.get("format") != records.FORMAT:
        return {}
    return {name: x for name, x in stored.items() if isinstance(x, float) and 0 < x < math.inf}


@cache
def _stored_model(threads: int) -> MachineModel | None:
    known = _figures_in(record_files.read_json(_path()))
    with suppress(KeyError):
        return _model(threads, lambda name, _: known[name])
    return None


@cache
def measured_model(threads: int) -> MachineModel:
    """It probes whatever the store lacks."""
    if model := _stored_model(threads):
        return model
    stored, are_free = record_files.read_json(_path()), _cores_are_free(threads)
    known = _figures_in(stored)
    model = _model(threads, lambda name, probe: known.get(name) or known.setdefault(name, probe()))
    if not (are_free and _cores_are_free(threads)):
        # Other programs hold the cores. That says nothing of later, so nothing is stored.
        assumed = assumed_model(model.topology, threads)
        rates = zip(model[2:7], assumed[2:7], strict=True)
        scaled = (Rate(own.one, own.one * usual.all / usual.one) for own, usual in rates)
        return MachineModel._make((*model[:2], *scaled, assumed.handover))
    if not record_files.has_newer_format(stored):
        write_cache_file(_path(), json.dumps({"format": records.FORMAT} | known).encode())
    return model


def forget() -> None:
    """As in a new process, with the same files."""
    measured_models.clear()
    measured_model.cache_clear()
    _stored_model.cache_clear()


def inform_costs(work: Work, settings: Settings) -> None:
    """Gives the cost model the stored figures. Only a model or a large call pays for probing."""
    if settings.frozen or settings.threads in measured_models or host_target() is None:
        return
    large = work.bytes > hardware.host().l2_bytes or work.flops > _WORTH_PROBING_FLOPS
    if model := (measured_model if large or settings.in_model else _stored_model)(settings.threads):
        measured_models[settings.threads] = model


def bandwidth(footprint: float, threads: int) -> float:
    """Bytes per second, read and written together, of the best copy within `footprint` bytes."""
    return measured_model(threads).bandwidth(footprint, threads).all


def memory_bandwidth() -> float:
    """The bandwidth of main memory, on all usable cores."""
    return measured_model(hardware.usable_cores()).memory.all


def peak_flops(threads: int) -> float:
    """The peak rate of float32 arithmetic."""
    return measured_model(threads).flops.all
