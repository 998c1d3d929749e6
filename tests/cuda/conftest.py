"""These tests run on the test device in device/, or with --gpu on the real one."""

import sys
from collections import defaultdict
from pathlib import Path

import pytest

HERE = Path(__file__).parent
pytest.register_assert_rewrite("gpu_kit")

_ran = defaultdict(set)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use CuPy, PyTorch and a real GPU")
    parser.addoption("--every-op", action="store_true", help="fail unless each CUDA op has run")
    parser.addoption("--assemble-all", action="store_true", help="give ptxas every kernel that ran")


def pytest_configure(config):
    sys.path[:0] = [str(HERE), *([] if config.getoption("--gpu") else [str(HERE / "device")])]
    config.addinivalue_line("markers", "emulated: it looks inside the test device")
    config.addinivalue_line("markers", "real: it needs the libraries' own kernels")


def pytest_runtest_setup(item):
    if item.get_closest_marker("emulated" if item.config.getoption("--gpu") else "real"):
        pytest.skip("it is for the other kind of device")


@pytest.fixture(autouse=True)
def _leave_nothing_behind(request):
    """A fault in work that nobody waited for belongs to the test that asked for it."""
    import gpu_kit

    yield
    gpu_kit.finish()
    if gpu_kit.EMULATED:
        gpu_kit.machine.settings.__dict__.clear()
        while request.config.getoption("--assemble-all") and gpu_kit.machine.loaded:
            gpu_kit.assemble(gpu_kit.machine.loaded.pop())


@pytest.fixture(autouse=True)
def _forget_earlier_sizes():
    """A test's first size gets an exact program, whichever tests ran before it."""
    from kernelwise import _kwnative
    from kernelwise.dispatch.calls.op_function import functions

    for function in functions().values():
        vars(function).pop("_histories", None)
    _kwnative.invalidate()


def _merge(rows):
    for op, dtype in rows:
        _ran[op].add(dtype)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _merge(getattr(node, "workeroutput", {}).get("ran", []))


def _missing():
    import kernelwise as kw

    ops = {kernel.key.op for kernel in kw.builtin_kernels() if kernel.key.device == "cuda"}
    return sorted(ops - _ran.keys())


def pytest_sessionfinish(session):
    rows = sorted(getattr(sys.modules.get("gpu_kit"), "RAN", []))
    _merge(rows)
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["ran"] = rows
    elif session.config.getoption("--every-op") and _missing():
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--every-op"):
        where = "a GPU" if config.getoption("--gpu") else "the test device"
        terminalreporter.section(f"Ops and dtypes whose CUDA kernels ran on {where}")
        for op, names in sorted(_ran.items()):
            terminalreporter.line(f"{op:15} {' '.join(sorted(names))}")
        for op in _missing():
            terminalreporter.line(f"{op:15} NOT RUN", red=True)
