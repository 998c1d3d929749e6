"""Whole processes: what a start imports, what it leaves in the cache, and what workers share."""

import json
import os
import shutil
import subprocess
import sys

import onnx
import pytest
from dispatch.test_plugins import GOOD, install
from onnx_graphs import model_of, node, normal

from support import run_python

SCRIPT = """
import atexit, json, multiprocessing, os, sys
import numpy as np, kernelwise as kw

x = np.linspace(-1, 1, 4 * 512, dtype="f4").reshape(4, 512)

def run_model():
    model = kw.load_onnx(os.path.join(os.path.dirname(__file__), "model.onnx"))
    return model, model.run(None, {"x": x})[0], model.get_outputs()

def run_op():
    return kw.exp(x)

def run_jit():
    return kw.jit(lambda x: kw.softmax(np.tanh(x * 2 + 1) / 3) @ x.T)(x)

def run_in_pool():
    return kw.tanh(x)

def run_late():
    return kw.sqrt(x * x)

def mapped_kib():
    '''Of the pages of the cache's files: those that are resident, and this process's share.'''
    totals, counts = {"Rss:": 0, "Pss:": 0}, False
    for words in map(str.split, open("/proc/self/smaps")):
        if not words[0].endswith(":"):
            counts = "/programs/arrays/" in words[-1]
        elif counts and words[0] in totals:
            totals[words[0]] += int(words[1])
    return [*totals.values()]

def work(barrier, answers):
    model, y, _ = run_model()
    barrier.wait(100)
    answers.put([y.tobytes().hex(), *mapped_kib()])
    barrier.wait(100)

def cold():
    '''It ends at once. A child, a pool's worker and an `atexit` function each store a program.'''
    model, *results = run_model()
    (child := multiprocessing.get_context("fork").Process(target=run_op)).start()
    child.join()
    with multiprocessing.get_context("fork").Pool(1) as pool:  # which terminates its worker
        pool.apply(run_in_pool)
    atexit.register(run_late)
    return results[0].tobytes().hex(), repr(results[1]), run_jit().tobytes().hex()

def warm():
    model, *results = run_model()
    for_model = [*sys.modules]
    assert np.allclose(run_op(), np.exp(x)) and np.allclose(run_late(), abs(x))
    assert np.allclose(run_in_pool(), np.tanh(x))
    results = results[0].tobytes().hex(), repr(results[1]), run_jit().tobytes().hex()
    for_all, stats = [*sys.modules], kw.stats()
    counts = stats.programs_loaded, stats.programs_chosen, stats.kernels_compiled
    return results, counts, for_model, for_all

def workers(method):
    context = multiprocessing.get_context(method)
    barrier, answers = context.Barrier(4), context.Queue()
    for _ in range(4):
        context.Process(target=work, args=(barrier, answers)).start()
    return [answers.get(timeout=100) for _ in range(4)]

def with_plug_in():
    run_op()
    return kw.stats().programs_loaded

if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
"""
PLANNER = ("backends", "codegen", "tuning", "graph.lower", "graph.layout", "graph.planned_graph")
SLOW_IMPORTS = ("onnx", "llvmlite", "google", *(f"kernelwise.{name}" for name in PLANNER))


def start(folder, *arguments, cache="cache", **environment):
    environment |= {"KERNELWISE_CACHE_DIR": str(folder / cache), "KERNELWISE_PROGRAM_CACHE_MB": ""}
    command = [sys.executable, folder / "script.py", *arguments]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=240
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def among(modules, packages):
    return [m for m in modules if f"{m}.".startswith(tuple(f"{name}." for name in packages))]


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """The folder of a script that has run once, and that run's results."""
    folder = tmp_path_factory.mktemp("start")
    (folder / "script.py").write_text(SCRIPT)
    nodes = [node("MatMul", ["x", "weight"], ["product"]), node("Relu", ["product"], ["y"])]
    onnx.save(model_of(nodes, {"x": [4, 512]}, {"weight": normal(512, 512)}), folder / "model.onnx")
    return folder, start(folder, "cold", PYTHONWARNINGS="ignore::DeprecationWarning")


def test_a_warm_start_gives_the_same_bits_and_imports_no_parser_planner_or_compiler(filled):
    folder, expected = filled
    results, counts, for_model, for_all = start(folder, "warm")
    assert results == expected and counts == [5, 0, 0]
    assert not among(for_all, SLOW_IMPORTS)
    assert not among(for_model, ("kernelwise.ops", "kernelwise.graph.ir"))


def test_a_read_only_copy_with_other_times_is_warm(filled):
    folder, expected = filled
    shutil.copytree(folder / "cache", folder / "copy", ignore=shutil.ignore_patterns("folders"))
    for path in (paths := [*(folder / "copy").rglob("*"), folder / "copy"]):
        os.utime(path, (0, 0))
        path.chmod(0o555 if path.is_dir() else 0o444)
    try:
        results, counts, _, imported = start(folder, "warm", cache="copy")
    finally:
        for path in paths:
            path.chmod(0o700)
    assert results == expected and counts == [5, 0, 0] and not among(imported, SLOW_IMPORTS)


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="it needs Linux's page counts")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_four_workers_share_the_weights_pages(filled, method):
    folder, (expected, *_) = filled
    for result, resident, share in start(folder, "workers", method):
        assert result == expected and resident >= 1024
        assert share <= resident / 4 + 8


def test_an_installed_plug_in_is_loaded_before_any_stored_program(filled, tmp_path):
    install(tmp_path, good=GOOD)
    assert start(filled[0], "with_plug_in", PYTHONPATH=str(tmp_path)) == 0


def test_the_import_is_lazy_and_still_offers_every_name():
    script = """
        import importlib.util, pickle, sys
        ours = [name for name in sys.modules if name.startswith("kernelwise")]
        assert len(ours) < 12, ours
        assert not {"llvmlite", "onnx", "threadpoolctl", "ml_dtypes"} & set(sys.modules)
        assert {*kw.__all__, "onnx"} <= set(dir(kw)) and not hasattr(kw, "no_such_name")
        assert pickle.loads(b"ckernelwise.functions.network\\nconv\\n.") is kw.conv
        try:
            with kw.registry.transaction():
                raise KeyError
        except KeyError:
            assert len(kw.registry) == len(kw.builtin_kernels())
        from kernelwise import *
        assert set(kw.__all__) <= set(globals()) and kw.onnx.load_onnx is load_onnx

        importlib.reload(kw)  # which adds a second finder, as another package's hook would
        assert importlib.util.find_spec("threadpoolctl").loader.get_source("threadpoolctl")
        import threadpoolctl
        print(*(pool["user_api"] for pool in threadpoolctl.threadpool_info()))
    """
    assert "kernelwise" in run_python(script).split()


def test_threadpoolctl_may_be_imported_first():
    script = "import threadpoolctl as t, kernelwise; print(t.threadpool_info())"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=240)
    assert "'user_api': 'kernelwise'" in printed


def test_many_threads_may_be_the_first_to_use_the_package(tmp_path):
    """Finding a package is slowed, so that all threads reach it before any has begun to run it."""
    script = """
        import sys, threading, time
        from concurrent.futures import ThreadPoolExecutor

        class Slow:
            def __init__(self, loader):
                self.exec_module, self.loader = loader.exec_module, loader
            def create_module(self, spec):
                self.loader, spec.loader = None, self.loader
                time.sleep(0.2)
            @staticmethod
            def find_spec(name, *arguments):
                if name in ("kernelwise.functions", "kernelwise.backends"):
                    spec = sys.meta_path[-1].find_spec(name, *arguments)
                    spec.loader = Slow(spec.loader)
                    return spec

        from importlib.machinery import PathFinder
        sys.meta_path = [Slow, *sys.meta_path, PathFinder]
        x = np.ones((4, 4), "f4")
        uses = [
            lambda: kw.add(x, x)[0, 0] == 2,
            lambda: kw.matmul(x, x)[0, 0] == 4,
            lambda: kw.sum(x) == 16,
            lambda: kw.copy(x)[0, 0] == 1,
            lambda: kw.jit(lambda x: np.sqrt(x) + 1)(x)[0, 0] == 2,
            lambda: kw.op(lambda x: x + 2)(x)[0, 0] == 3,
            lambda: len(kw.registry) == len(kw.builtin_kernels()),
            lambda: bool(kw.explain(kw.exp, x).steps),
            lambda: kw.stats().registered_kernels > 0,
        ]
        barrier = threading.Barrier(len(uses))
        with ThreadPoolExecutor(len(uses)) as pool:
            print(all(pool.map(lambda use: (barrier.wait(), use())[1], uses)))
    """
    cache = {"KERNELWISE_CACHE_DIR": str(tmp_path), "KERNELWISE_PROGRAM_CACHE_MB": ""}
    assert run_python(script, **cache) == "True"
