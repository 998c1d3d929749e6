"""The machine's memory bandwidth and peak flops, measured once and kept with its tuning records."""

import json
import math
from collections.abc import Callable
from functools import cache
from time import perf_counter

from kernelwise.backends.cpu import probes
from kernelwise.core.arrays.devices import HOST
from kernelwise.core.system import hardware
from kernelwise.core.system.files import write_cache_file
from kernelwise.tuning.store import record_files, records

_PROBE_SECONDS = 0.03
_FOOTPRINTS = (64 << 10, 256 << 20)


def call_times(call: Callable[[], object], duration: float = _PROBE_SECONDS) -> list[float]:
    """Times at least three calls, and more until they have taken `duration` seconds."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < duration:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return times


def _stored_or_measured(name: str, measure: Callable[[], float]) -> float:
    path = record_files.folder() / HOST.fingerprint / "limits.json"
    known = stored = record_files.read_json(path)
    if not isinstance(known, dict) or known.get("format") != records.FORMAT:
        known = {"format": records.FORMAT}
    if not isinstance(known.get(name), float) or not 0 < known[name] < math.inf:
        known[name] = measure()
        if not record_files.has_newer_format(stored):
            write_cache_file(path, json.dumps(known).encode())
    return known[name]  # type: ignore[no-any-return]


@cache
def _copy_rate(footprint: int, threads: int) -> float:
    def measure() -> float:
        copies = probes.copy_probes(footprint // 2, threads)
        return footprint / min(min(call_times(copy)) for copy in copies)

    return _stored_or_measured(f"bytes per second within {footprint} on {threads} threads", measure)


@cache
def _largest_footprint() -> int:
    """A probe must not get the process killed where its memory is limited."""
    return min(_FOOTPRINTS[1], hardware.memory_bytes() // 8)


def bandwidth(footprint: float, threads: int) -> float:
    """Bytes per second, read and written together, of the best copy within `footprint` bytes."""
    smallest, largest = _FOOTPRINTS[0], _largest_footprint()
    return _copy_rate(1 << int(min(max(footprint, smallest), largest)).bit_length() - 1, threads)


def memory_bandwidth() -> float:
    """The bandwidth of main memory, on all usable cores."""
    return bandwidth(_FOOTPRINTS[1], hardware.usable_cores())


@cache
def peak_flops(threads: int) -> float:
    """The peak rate of float32 arithmetic."""

    def measure() -> float:
        program, flops = probes.fma_probe(threads)
        return flops / min(call_times(program))

    return _stored_or_measured(f"float32 flops on {threads} threads", measure)
