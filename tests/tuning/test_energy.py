import sys
from uuid import UUID

import numpy as np
import pytest
from tuning.fake_nvml import nvml_over
from tuning.kit import timed_op

import kernelwise as kw
from kernelwise.tuning.measure import energy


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


MINE = UUID("3ab9e600-52cd-4f81-a6f4-0d19b7c38e25")


@pytest.fixture
def millijoules(monkeypatch):
    """By UUID, in NVML's order. The first GPU is one that this process may not open."""
    counters = {None: 0, "GPU-3ab9e711-0000-4000-8000-000000000000": 0, f"GPU-{MINE}": 5000}
    monkeypatch.setitem(sys.modules, "pynvml", nvml_over(counters))
    return counters


@pytest.mark.parametrize("known", [16, 3], ids=["whole", "cut short"])
def test_nvml_gives_joules_for_the_gpu_with_the_uuid(millijoules, known):
    sensor = energy.nvml(MINE.bytes[:known])
    before = sensor.read()
    millijoules[f"GPU-{MINE}"] += 250
    assert (sensor.unit, sensor.read() - before) == ("J", pytest.approx(0.25))


def test_nvml_never_guesses_which_gpu_is_meant(millijoules):
    assert energy.nvml(MINE.bytes[:2]) is None
    assert energy.nvml(bytes(range(16))) is None
