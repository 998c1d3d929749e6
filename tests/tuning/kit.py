"""What the tuner's tests share: an empty store and registry, and a fake clock."""

import ctypes
import subprocess

import pytest

import kernelwise as kw
from kernelwise.core.arrays import devices
from kernelwise.tuning.measure import energy, machine_limits, race, validation
from kernelwise.tuning.select import adaptive, kernel_status, strategies, tuner, validator
from kernelwise.tuning.store import record_files

expects_a_failure = pytest.mark.filterwarnings("ignore:the kernel .* failed validation")


def forget():
    """As in a new process, with the same files."""
    record_files.forget()
    kernel_status.forget()
    validator._outputs.clear()
    energy.sensor.cache_clear()
    machine_limits.forget()


@pytest.fixture(autouse=True)
def registry(tmp_path, monkeypatch):
    """An empty store, a registry of the built-in kernels alone, and no energy sensor."""
    monkeypatch.setenv("KERNELWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(energy, "POWERCAP", tmp_path / "powercap")
    monkeypatch.setattr(race, "_threads_idle_at", 0)
    forget()
    kw.reset_stats()
    fresh = kw.builtin_kernels()
    with kw.config(registry=fresh):
        yield fresh
    forget()


class Clock:
    """It moves only when a kernel spends time, or the tuner sleeps."""

    def __init__(self):
        self.now = self.cpu = 0.0
        self.log = []  # who ran, and when
        self.stopped = False

    def spend(self, name, seconds, cores=1):
        if self.stopped:
            return
        self.log.append((name, self.now))
        self.now += seconds
        self.cpu += seconds * cores

    def sleep(self, seconds):
        self.now += seconds

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.cpu

    def runs(self, name):
        return sum(who == name for who, _ in self.log)


@pytest.fixture
def clock(monkeypatch):
    from kernelwise.dispatch import explain

    fake = Clock()
    for module in (adaptive, devices, explain, race, strategies, validation, validator):
        monkeypatch.setattr(module, "perf_counter", fake.perf_counter)
    for module in (energy, race, tuner):
        monkeypatch.setattr(module, "time", fake)
    spot_check = validator.Validator._spot_check

    def in_no_time(*arguments):
        """The tests' kernels spend the same at any size, where real ones would be quick here."""
        before, fake.stopped = fake.stopped, True
        try:
            return spot_check(*arguments)
        finally:
            fake.stopped = before

    monkeypatch.setattr(validator.Validator, "_spot_check", in_no_time)
    return fake


_clocks = {}


def timed_op(clock, reference=1.0):
    """An op that doubles, and a way to give it kernels which take so many seconds of the clock.

    The clock is reached by a string, which keeps its changing state out of the kernels' digests.
    """
    _clocks["current"] = clock

    @kw.op(name="double")
    def double(x):
        globals()["_clocks"]["current"].spend("reference", reference)
        return x * 2

    def add(name, seconds, cores=1, **traits):
        def kernel(x):
            taken = seconds(x) if callable(seconds) else seconds
            globals()["_clocks"]["current"].spend(name, taken, cores)
            return x + x

        double.kernel(kernel, name=name, **traits)

    return double, add


def step(function, *args, **kwargs):
    (only,) = kw.explain(function, *args, **kwargs).steps
    return only


def chosen(function, *args, **kwargs):
    return step(function, *args, **kwargs).kernel.variant


def candidate(variant, function, *args, **kwargs):
    listed = step(function, *args, **kwargs).candidates
    return next(each for each in listed if each.kernel.variant == variant)


def served():
    """The variants that have served a call."""
    return {kw.KernelKey.parse(name).variant for name, s in kw.stats().kernels.items() if s.calls}


def compiled(folder, source, name="kernels"):
    (folder / f"{name}.c").write_text("#include <stdint.h>\n" + source)
    command = ["cc", "-O1", "-shared", "-fPIC", f"{name}.c", "-o", f"{name}.so"]
    subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(str(folder / f"{name}.so"))


def c_loop(name, statement, end="end", inputs=1):
    """A C kernel over float arrays `out` and `x`."""
    return f"""
    void {name}(void **arrays, const int64_t *geometry, int64_t begin, int64_t end) {{
        float *x = arrays[0], *out = arrays[{inputs}];
        for (int64_t i = begin; i < {end}; i++) {{ {statement}; }}
    }}"""
