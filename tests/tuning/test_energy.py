import sys
from types import SimpleNamespace

import numpy as np
import pytest
from tuning.kit import timed_op

import kernelwise as kw
from kernelwise.tuning import energy


def domain(folder, name, microjoules, limit=999_999):
    place = energy.POWERCAP / folder
    place.mkdir(parents=True)
    (place / "name").write_text(f"{name}\n")
    (place / "max_energy_range_uj").write_text(f"{limit}\n")
    (place / "energy_uj").write_text(f"{microjoules}\n")
    return place / "energy_uj"


def test_rapl_adds_packages_and_memory_across_a_wrap():
    first, second = (
        domain("intel-rapl:0", "package-0", 900_000),
        domain("intel-rapl:1", "package-1", 5),
    )
    memory = domain("intel-rapl:0:1", "dram", 0)
    overlapping = domain("intel-rapl:0:0", "core", 0), domain("intel-rapl:2", "psys", 0)
    sensor = energy.sensor()
    before = sensor.read()
    for counter, now in [(first, 100_000), (second, 30_005), (memory, 4000)]:
        counter.write_text(str(now))
    for counter in overlapping:
        counter.write_text("777")
    assert (sensor.unit, sensor.read() - before) == ("J", pytest.approx(0.234))
    first.unlink()
    assert sensor.read() - before == pytest.approx(0.234)


def test_counters_that_cannot_be_read_give_the_proxy():
    domain("intel-rapl:0", "package-0", 0).unlink()
    assert energy.sensor().unit == "CPU-s (proxy)"


def test_the_energy_strategy_and_profiles_go_by_the_sensor(clock):
    counter = domain("intel-rapl:0", "package-0", 990_000)

    def burning(seconds, microjoules):
        def run(x):
            counter.write_text(str((int(counter.read_text()) + microjoules) % 1_000_000))
            return seconds

        return run

    double, add = timed_op(clock, reference=0.01)
    add("hot", burning(0.01, 300_000))
    add("cool", burning(0.03, 70_000))
    x = np.arange(9.0)
    with kw.config(strategy="energy", kernel="[hc]o*"):
        best = kw.tune(double, x).steps[0].candidates[0]
        with kw.profile() as profile:
            for _ in range(20):
                double(x)
    assert (best.kernel.variant, best.score, best.unit) == ("cool", pytest.approx(0.07), "J")
    assert profile.rows[0].joules == pytest.approx(1.4)


def test_nvml_gives_joules_for_the_right_gpu(monkeypatch):
    millijoules = {"gpu 1": 5000}
    fake = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByIndex=lambda index: f"gpu {index}",
        nvmlDeviceGetTotalEnergyConsumption=millijoules.__getitem__,
    )
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    sensor = energy.sensor("cuda", 1)
    before = sensor.read()
    millijoules["gpu 1"] += 250
    assert (sensor.unit, sensor.read() - before) == ("J", pytest.approx(0.25))
    assert energy.sensor("cuda", 0).unit == energy.PROXY
