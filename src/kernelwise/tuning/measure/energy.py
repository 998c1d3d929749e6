"""Energy sensors: RAPL for the CPU, NVML for a GPU, and CPU time where there is neither."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kernelwise.core.arrays.devices import HOST, Device

POWERCAP = Path("/sys/class/powercap")
JOULES, PROXY = "J", "CPU-s (proxy)"


class Sensor(NamedTuple):
    """`read` returns a running total, which is too coarse for under `resolution` seconds."""

    read: Callable[[], float]
    unit: str
    resolution: float


class _Counter:
    """One RAPL domain. It wraps every few minutes, so it must be read more often than that."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "energy_uj"
        self._range = int((folder / "max_energy_range_uj").read_text()) + 1
        self._last = int(self._file.read_text())
        self._total = 0

    def read(self) -> float:
        with suppress(OSError, ValueError):
            now = int(self._file.read_text())
            self._total += (now - self._last) % self._range
            self._last = now
        return self._total * 1e-6


def rapl(root: Path) -> Sensor | None:
    """Sums the package and DRAM domains. The core and `psys` domains would count energy twice."""
    counters = []
    for folder in sorted(root.glob("intel-rapl:*")):
        with suppress(OSError, ValueError):  # most systems let only root read these
            if (folder / "name").read_text().startswith(("package", "dram")):
                counters.append(_Counter(folder))
    if not counters:
        return None
    return Sensor(lambda: sum(counter.read() for counter in counters), JOULES, 0.02)


def nvml(uuid: bytes) -> Sensor | None:
    """Needs the nvidia-ml-py package, a GPU from Volta on, and enough of its UUID to tell it apart.

    CUDA's index would not do: NVML orders GPUs in its own way and ignores CUDA_VISIBLE_DEVICES.
    """
    try:
        import pynvml

        pynvml.nvmlInit()
        matches = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # a container may be denied the other GPUs
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                name = os.fsdecode(pynvml.nvmlDeviceGetUUID(handle))
                if name.replace("-", "").startswith(f"GPU{uuid.hex()}"):
                    matches.append(handle)
        (handle,) = matches
        pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    except Exception:  # NVML has an exception class for each thing that may be missing
        return None
    return Sensor(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) * 1e-3, JOULES, 0.2)


@cache
def sensor(device: Device = HOST) -> Sensor:
    found = rapl(POWERCAP) if device is HOST else nvml(device.uuid)
    return found or Sensor(time.process_time, PROXY, 0.002)
