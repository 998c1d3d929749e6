"""The machine model: when it is probed, and what the costs make of it."""

import json
from itertools import pairwise

import numpy as np
import pytest
from onnx_graphs import normal, one_node
from tuning.kit import forget, registry  # noqa: F401

import kernelwise as kw
from kernelwise.backends.cpu import probes
from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.machine_model import (
    Rate,
    assumed_model,
    machine,
    measured_models,
)
from kernelwise.core import settings
from kernelwise.core.system import hardware
from kernelwise.core.system.topology import Topology, read_topology
from kernelwise.tuning.measure import machine_limits
from kernelwise.tuning.select import candidates
from kernelwise.tuning.store import record_files

SMALL, LARGE = np.ones(8, "f4"), np.ones(1 << 21, "f4")
SERVER = assumed_model(Topology(32, 32, 4), 64)._replace(memory=Rate(20e9, 160e9))


@pytest.fixture
def probed(monkeypatch):
    """A list that grows with each probe of a bandwidth."""
    found, probe = [], probes.copy_probe
    monkeypatch.setattr(probes, "copy_probe", lambda *args: found.append(args) or probe(*args))
    monkeypatch.setattr(candidates, "inform_costs", machine_limits.inform_costs)
    monkeypatch.setattr(machine_limits, "_BUSY_BELOW", 0)
    return found


def stored():
    return [json.loads(path.read_text()) for path in record_files.folder().glob("*/limits.json")]


def test_a_large_call_probes_once_and_later_processes_read_the_store(probed):
    kw.explain(kw.add, SMALL, SMALL)
    assert not probed
    kw.explain(kw.add, LARGE, LARGE)
    measured, count = machine(), len(probed)
    assert count >= 4
    assert measured.flops.one in stored()[0].values()
    assert measured.l1.one > measured.memory.one
    forget()
    assert machine() != measured
    kw.explain(kw.add, SMALL, SMALL)
    assert (machine(), len(probed)) == (measured, count)


def test_a_model_probes(probed):
    kw.load_onnx(one_node("Relu", SMALL))(SMALL)
    assert probed


def test_frozen_never_probes_and_ignores_what_was_measured(probed):
    with kw.config(frozen=True):
        kw.add(LARGE, LARGE)
        assumed = machine()
    assert not probed
    assert not stored()
    kw.explain(kw.add, LARGE, LARGE)
    with kw.config(frozen=True):
        assert machine() == assumed
    assert machine() != assumed


def test_a_busy_machine_is_not_stored_and_keeps_its_threads(probed, four_cores, monkeypatch):
    monkeypatch.setattr(machine_limits, "_BUSY_BELOW", 100)
    assert kw.explain(kw.add, LARGE, LARGE).steps[0].threads == 4
    assert probed
    assert not stored()


@pytest.mark.parametrize("figure", [0.0, -1.0, float("nan"), float("inf"), "fast", None])
def test_a_damaged_figure_is_measured_again(probed, figure):
    machine_limits.measured_model(1)
    (path,) = record_files.folder().glob("*/limits.json")
    path.write_text(json.dumps(dict.fromkeys(stored()[0], figure) | {"format": 1}))
    forget()
    assert 1e8 < machine_limits.peak_flops(1) < 1e13


@pytest.mark.parametrize("l3", [20e9, 70e9])
def test_the_last_caches_speed_decides_the_blocks_and_not_the_result(l3, simd):
    model = machine()
    measured_models[settings.current().threads] = model._replace(l3=Rate(l3, l3))
    assert speeds.last_cache_is_fast() == (l3 > 50e9)
    a, b = normal(700, 90).round().T, normal(700, 1500).round()
    np.testing.assert_array_equal(kw.matmul(a, b), a @ b)
    np.testing.assert_array_equal(kw.permute(b, (1, 0)), b.T)


def best_count(seconds, moved):
    counts = candidates.thread_counts(64)
    return min(counts, key=lambda n: SERVER.threaded_seconds(seconds, moved, n))


def test_threads_grow_with_the_work():
    counts = [best_count(10.0**power, 0) for power in range(-6, 0)]
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == (1, 64)
    assert len(set(counts)) >= 4


def test_memory_and_shared_cores_limit_the_speedup():
    assert 1 / SERVER.threaded_seconds(1, 20e9, 64) == pytest.approx(8, rel=0.01)
    assert 32 <= 1 / SERVER.threaded_seconds(1, 0, 64) <= 40


@pytest.mark.parametrize("limit", [1, 2, 3, 6, 12, 48, 64])
def test_the_thread_counts_of_stored_records_are_still_tried(limit):
    counts = candidates.thread_counts(limit)
    assert {1, limit, max(1, limit // 2), max(1, limit // 4)} <= set(counts)
    assert all(more <= 2 * fewer for fewer, more in pairwise(counts))


def test_threads_that_share_a_cache_divide_it():
    assert SERVER.l2_bytes == hardware.host().l2_bytes // 2
    assert SERVER.last_cache_bytes == 4 * hardware.host().last_cache_bytes


@pytest.mark.parametrize(
    ("cpus", "expected"),
    [(range(16), (8, 4, 2)), ((0, 8), (1, 1, 1)), ((0, 1, 4), (3, 2, 2)), ((99,), (1, 1, 1))],
)
def test_the_topology_counts_only_the_processs_cpus(tmp_path, cpus, expected):
    for cpu in range(16):
        lists = {"topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}"}
        for level, cores in ((2, 2), (3, 4)):
            first = cpu % 8 // cores * cores
            spans = (f"{start}-{start + cores - 1}" for start in (first, first + 8))
            lists[f"cache/index{level}/shared_cpu_list"] = ",".join(spans)
            lists[f"cache/index{level}/level"] = str(level)
        for name, text in lists.items():
            path = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/{name}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")
    assert read_topology(frozenset(cpus), str(tmp_path)) == expected
