"""Every part of the stress target, seeded and small."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from sampling import sweep
from stress import differential, growth, sanitizers
from stress.drawing import Draw
from stress.readers import READERS
from tuning.kit import forget

import kernelwise as kw


@pytest.mark.parametrize("seed", range(20))
@sweep(1 / 3)
def test_random_cases(seed):
    differential.run_seed(seed, Counter(), Counter())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x, y: y.__setitem__((-1,) * y.ndim, 77), "1 wrong of"),
        (lambda x, y: x.__setitem__(..., 77), "an input was changed"),
        (lambda x, y: x.base.__setitem__([4096, -4097], 77), "changed|beside an array"),
    ],
)
def test_random_cases_notice_a_fault(monkeypatch, damage, message):
    def faulty(x, *others, right=kw.matmul, **out):
        result = right(x, *others, **out)
        damage(x, result)
        return result

    monkeypatch.setattr(kw, "matmul", faulty)
    with pytest.raises(AssertionError, match=message):
        differential.run_seed(6, Counter(), Counter())


@pytest.mark.parametrize(
    ("part", "scale"),
    [
        *[("threads", 0.02), ("forks", 0.02), ("kills", 0.05), ("full-disk", 0.1)],
        *[("program-kills", 0.05), ("program-races", 0.05), ("program-damage", 0.05)],
        ("no-memory", 1),
    ],
)
@sweep(1 / 3)
def test_in_a_process_of_its_own(part, scale):
    command = [sys.executable, Path(__file__).with_name("run.py"), part, "--scale", str(scale)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("sanitizer", sanitizers.SANITIZERS)
def test_the_thread_pool_under_a_sanitizer(tmp_path, sanitizer):
    if not sanitizers.library(sanitizers.SANITIZERS[sanitizer]):
        pytest.skip("gcc has no such sanitizer here")
    sanitizers.check_pool(sanitizer, tmp_path, 300)


@pytest.mark.filterwarnings("ignore:Data type alias")  # NumPy's, for a dtype spelt the old way
@pytest.mark.parametrize(
    ("name", "runs"), [("layouts", 2000), ("identifiers", 2000), ("tuning", 50), ("onnx", 400)]
)
def test_a_reader_on_damaged_input(monkeypatch, tmp_path, request, name, runs):
    monkeypatch.setenv("KERNELWISE_CACHE_DIR", str(tmp_path))
    request.addfinalizer(forget)
    reader, draw = READERS[name], Draw(0)
    samples, accepted = reader.samples(), 0
    assert all(map(reader.read, samples))
    for _ in range(runs):
        data = draw.choice(samples)
        if reader.mutate and draw.chance(0.8):
            data = reader.mutate(data, draw)
        else:
            at = draw.randrange(len(data))
            patch = draw.one(draw.randbytes(1), bytes(draw.choices(data, k=2)), b"")
            data = data[:at] + patch + data[at + draw.randint(0, 2) :]
        accepted += reader.read(data)
    assert 0 < accepted < runs


@pytest.mark.parametrize("workload", growth.USUAL_SIZES, ids=lambda workload: workload.__name__)
@sweep(1 / 3)
def test_work_and_memory_grow_linearly(workload):
    assert growth.check(workload, 0.15)
