import dataclasses
import gc
import os
import shutil
import tempfile

import numpy as np
import pytest
import sampling
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption(
        "--wide-vectors", action="store_true", help="generate as for AVX-512, and run on this CPU"
    )
    parser.addoption("--vnni", action="store_true", help="generate as for VNNI, and emulate it")
    parser.addoption("--bf16", action="store_true", help="the same for AVX512-BF16")
    parser.addoption("--full", action="store_true", help="run every case of the long sweeps")
    parser.addoption("--general", action="store_true", help="make every size symbolic at once")
    parser.addoption("--stored", action="store_true", help="run programs as loaded from disk")
    parser.addoption("--share", type=float, default=1, help="run this share of each file's tests")


def generate_in_the_shape_of_avx512():
    """The same lanes and tiles, which LLVM then splits into the instructions we have."""
    from kernelwise.backends.cpu.common import declare
    from kernelwise.codegen import targets
    from kernelwise.codegen.language import values

    own = targets.host_target()
    wide = dataclasses.replace(own.isa, vector_bytes=64, registers=32)
    declare.host_target = lambda: own._replace(isa=wide)
    values.Value.pinned = lambda self: self


def generate_in_the_shape_of_vnni():
    """The same packing and loops, with exact products in place of the one instruction."""
    from kernelwise.backends.cpu.common import declare
    from kernelwise.codegen.language import dot_products

    own, call = declare.host_target(), dot_products._call
    declare.host_target = lambda: own._replace(isa=dataclasses.replace(own.isa, dot_product=True))

    def emulate(name, dtype, *args):
        if "vpdpbusd" not in name:
            return call(name, dtype, *args)
        total, a, b = args
        return total + dot_products._byte_products(a.view(np.dtype("u1")), b.view(np.dtype("i1")))

    dot_products._call = emulate


def generate_in_the_shape_of_bf16():
    """The instruction for bfloat16 pairs as Intel's manual defines it, flushing included."""
    from kernelwise.backends.cpu.common import declare
    from kernelwise.codegen.language import dot_products

    own, call, f4 = declare.host_target(), dot_products._call, np.dtype("f4")
    declare.host_target = lambda: own._replace(isa=dataclasses.replace(own.isa, bfloat16_dot=True))

    def flush(bits):
        return bits.k.where(bits & 0x7F800000 == 0, bits & 0x80000000, bits).view(f4)

    def emulate(name, dtype, *args):
        if "dpbf16ps" not in name:
            return call(name, dtype, *args)
        total, *pairs = args
        for halves in ([x.bits & 0xFFFF0000 for x in pairs], [x.bits << 16 for x in pairs]):
            total = flush(total.k.fma(*map(flush, halves), flush(total.bits)).bits)
        return total

    is_register = dot_products._is_register
    dot_products._call = emulate
    dot_products._is_register = lambda x: x.dtype == f4 or is_register(x)


def assume_the_machine():
    """Which kernel a test gets must not depend on a clock."""
    from kernelwise.tuning.select import candidates

    candidates.inform_costs = lambda *_: None


def pytest_configure(config):
    """Keep the tests out of the user's caches. Workers and child processes share the folder."""
    if not hasattr(config, "workerinput"):
        folder = os.environ["KERNELWISE_CACHE_DIR"] = tempfile.mkdtemp(prefix="kernelwise-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    # A program that another test has stored would hide the planning that this one looks at.
    os.environ["KERNELWISE_PROGRAM_CACHE_MB"] = "0"
    sampling.full, sampling.overall = config.getoption("--full"), config.getoption("--share")
    assume_the_machine()
    if config.getoption("--wide-vectors"):
        generate_in_the_shape_of_avx512()
    if config.getoption("--vnni"):
        generate_in_the_shape_of_vnni()
    if config.getoption("--bf16"):
        generate_in_the_shape_of_bf16()
    if config.getoption("--general"):
        from size_streams import make_sizes_symbolic

        make_sizes_symbolic(pytest.MonkeyPatch())
    if config.getoption("--stored"):
        import stored_programs

        config.pluginmanager.register(stored_programs)
    for name in ("KERNELWISE_NUM_THREADS", "OMP_NUM_THREADS"):
        os.environ.pop(name, None)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The longest tests go first, so that no worker is left with one at the end."""
    kept = sampling.selected(items)
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = sorted(kept, key=lambda item: item.path.parent.name != "targets")


def pytest_collection_finish():
    """What has been imported stays. Each collection, in each forked child too, would walk it."""
    gc.freeze()


@pytest.fixture
def simd():
    """Only generated kernels may run, so that NumPy cannot pass for them."""
    import kernelwise as kw

    with kw.config(kernel="simd*"):
        yield


@pytest.fixture(params=["simd*", "reference"])
def each_kind_of_kernel(request):
    import kernelwise as kw

    with kw.config(kernel=request.param):
        yield


@pytest.fixture
def four_cores(monkeypatch):
    """Threads are used even on a machine with one core."""
    from kernelwise.core import settings
    from kernelwise.core.system import cgroups, hardware

    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    monkeypatch.setattr(cgroups, "cores", lambda _: 4)
    settings.reread_environment()
    yield
    monkeypatch.undo()
    settings.reread_environment()


@pytest.fixture
def traces(monkeypatch):
    """A list that grows each time that a function is traced."""
    from kernelwise.frontends.numpy import trace_function

    found, trace = [], trace_function.trace
    monkeypatch.setattr(trace_function, "trace", lambda *args: found.append(1) or trace(*args))
    return found
