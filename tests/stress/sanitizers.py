"""Builds the native core with each sanitizer, and runs other parts on that build."""

import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

_HERE = Path(__file__).resolve().parent
_NATIVE = _HERE.parents[1] / "native"
SANITIZERS = {"address,undefined": "libasan.so", "thread": "libtsan.so"}
_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit; the memory part finds leaks
    "TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1",
    "PYTHONMALLOC": "malloc",
    "OPENBLAS_NUM_THREADS": "1",
}


def library(name):
    """Its path, or None if gcc has none."""
    found = subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
    return found if os.path.isabs(found) else None


def _build(sanitizer, output, *arguments):
    flags = ["-O1", "-g", "-pthread", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    subprocess.run(["gcc", *flags, f"-I{_NATIVE}", *arguments, "-o", output], check=True)


def _run(*command):
    # Older sanitizers cannot start where addresses are randomised as widely as they now are.
    fixed = ["setarch", platform.machine(), "-R"]
    allowed = subprocess.run([*fixed, "true"], capture_output=True).returncode == 0
    subprocess.run([*fixed * allowed, *command], env=os.environ | _OPTIONS, check=True)


def check_pool(sanitizer, folder, jobs):
    driver = Path(folder, "pool_driver")
    _build(sanitizer, driver, _HERE / "pool_driver.c", _NATIVE / "threads.c")
    _run(driver, str(jobs))


def check_module(sanitizer, folder, parts, scale):
    module = Path(folder, "_kwnative.so")
    includes = [f"-I{path}" for path in (sysconfig.get_path("include"), np.get_include())]
    _build(sanitizer, module, "-shared", "-fPIC", *includes, *_NATIVE.glob("*.c"))
    preload = f"LD_PRELOAD={library(SANITIZERS[sanitizer])} {library('libstdc++.so')}"
    options = ["--native", module, "--scale", str(scale)]
    options += ["--cache", os.environ["KERNELWISE_CACHE_DIR"]]
    for part in parts:
        _run("env", preload, sys.executable, _HERE / "run.py", part, *options)


def run(scale):
    for sanitizer in SANITIZERS:
        print(f"-fsanitize={sanitizer}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            check_pool(sanitizer, folder, round(20_000 * scale))
            check_module(sanitizer, folder, ["threads"], 0.1 * scale)
            check_module(sanitizer, folder, ["differential"], 0.01 * scale)
