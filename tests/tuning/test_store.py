import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tuning.kit import candidate, chosen, expects_a_failure, forget, step, timed_op

import kernelwise as kw
from kernelwise.core.arrays import devices
from kernelwise.tuning.measure import machine_limits
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import MAX_ROWS, Ranking, Record, RecordKey

from support import run_python

X = np.arange(30_000.0)  # too large to be validated again in each process
KEY = RecordKey("0" * 16, "op", "1" * 16, 1, (8,))


def files():
    return sorted(record_files.folder().glob("*/*-*.json"))


@pytest.fixture
def tuned(clock):
    double, add = timed_op(clock, reference=0.1)
    add("slow", 0.02)
    add("fast", 0.01)
    kw.tune(double, X)
    return double, add


def test_a_choice_outlives_the_process_and_covers_its_bucket(clock, tuned):
    forget()
    clock.log.clear()
    with kw.config(strategy="throughput"):
        tuned[0](X)
    assert [name for name, _ in clock.log] == ["fast"]
    assert step(tuned[0], X[:27_000]).measured


def test_an_unseen_size_goes_by_the_nearest_measured_one(clock):
    double, add = timed_op(clock, reference=0.1)
    add("small", lambda x: 0.01 if x.size < 1000 else 0.03)
    add("large", 0.02)
    for size in (16, 1 << 16):
        kw.tune(double, np.ones(size))
    for power in range(5, 16):  # records with only validation results must not hide the others
        double(np.ones(1 << power))
    forget()
    assert [chosen(double, np.ones(n)) for n in (2, 500, 2000, 1 << 18)] == ["small"] * 2 + [
        "large"
    ] * 2
    assert not step(double, np.ones(500)).measured


def test_the_thread_limit_belongs_to_the_record(four_cores, tuned):
    with kw.config(threads=2):
        assert not step(tuned[0], X).measured


def test_editing_one_kernel_measures_only_that_one_again(clock, tuned):
    double, add = tuned
    forget()
    add("slow", 0.005)
    assert candidate("fast", double, X).measured
    assert not candidate("slow", double, X).measured
    clock.log.clear()
    with kw.config(strategy="throughput"):
        double(X)
        assert chosen(double, X) == "slow"
    assert (clock.runs("fast"), clock.runs("reference")) == (0, 1)


@expects_a_failure
def test_editing_the_op_checks_its_kernels_again():
    for factor, server in [(2, "sum"), (3, "reference")]:
        scale = kw.op(lambda x, by=factor: x * by + 0 * factor, name="scale")  # noqa: B023
        scale.kernel(lambda x: x + x, name="sum")
        np.testing.assert_array_equal(scale(X), X * factor)
        assert chosen(scale, X) == server


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[" * 100_000,
        lambda text: "null",
        lambda text: text.replace('"seconds": ', '"seconds": -'),
        lambda text: text.replace('"threads": 1', '"threads": "1"'),
        lambda text: text.replace('"format": 1', '"format": 0'),
    ],
)
def test_a_damaged_record_is_a_miss_and_is_replaced(tuned, damage):
    (path,) = files()
    path.write_text(damage(path.read_text()))
    forget()
    assert not step(tuned[0], X).measured
    np.testing.assert_array_equal(tuned[0](X), X * 2)
    kw.tune(tuned[0], X)
    forget()
    assert step(tuned[0], X).measured


def test_a_later_releases_record_is_left_alone(tuned):
    (path,) = files()
    path.write_text('{"format": 2}')
    forget()
    assert kw.tune(tuned[0], X).steps[0].measured
    assert path.read_text() == '{"format": 2}'


def test_a_later_releases_limits_are_left_alone():
    machine_limits.peak_flops(1)
    (path,) = record_files.folder().glob("*/limits.json")
    assert json.loads(path.read_text())["format"] == 1
    path.write_text('{"format": 2}')
    forget()
    assert machine_limits.peak_flops(1) > 0
    assert path.read_text() == '{"format": 2}'


@pytest.mark.parametrize("strategy", ["adaptive", "throughput"])
def test_a_winner_that_no_longer_exists_is_passed_over(strategy):
    with kw.config(budget=0.2, threads=1):
        winner = kw.tune(kw.sqrt, X).steps[0].kernel
    (path,) = files()
    path.write_text(path.read_text().replace(winner.identifier, "sqrt/gone@cpu(tile=3)"))
    forget()
    with kw.config(budget=0.2, threads=1, strategy=strategy):
        for x in (X, X[:100]):
            np.testing.assert_array_equal(kw.sqrt(x), np.sqrt(x))
        assert "gone" not in f"{kw.explain(kw.sqrt, X)}{kw.tune(kw.sqrt, X)}{kw.stats()}"
        assert step(kw.sqrt, X).kernel.variant.startswith("simd")


def test_without_a_writable_folder_results_hold_for_the_process(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNELWISE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with kw.config(strategy="throughput", budget=1):
        np.testing.assert_array_equal(kw.add(X, X), X * 2)
    assert step(kw.add, X, X).measured
    assert kw.export_tuning(tmp_path / "out.json") == 1
    with pytest.warns(UserWarning, match="for this process only"):
        kw.import_tuning(tmp_path / "out.json")


def test_many_processes_write_one_record_and_lose_nothing():
    script = f"""
        import os
        from kernelwise.tuning.store import record_files as store
        from kernelwise.tuning.store.records import Ranking, RecordKey
        store._LOCK_TIMEOUT_SECONDS = 60
        for n in range(25):
            assert store.save(store.load({KEY!r}), [Ranking(f"{{os.getpid()}} {{n}}", (), 1.0)])
        with kw.config(strategy="throughput", budget=0.5):
            print(kw.add(np.ones(5000), 1).sum())
    """
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_python, [script] * 4)) == ["10000.0"] * 4
    assert len(record_files.load(KEY).rankings) == 100
    assert all(json.loads(path.read_text())["format"] == 1 for path in files())
    assert not list(record_files.folder().glob("*/.*"))


def test_the_store_is_bounded(monkeypatch):
    monkeypatch.setattr(record_files, "MAX_FILES", 5)
    monkeypatch.setattr(record_files, "_WRITES_PER_TRIM", 1)
    for size in range(12):
        record_files.save(Record(KEY._replace(size=(size,))), [Ranking("", (), 1.0)])
    assert len(files()) == 5
    record = Record(KEY)
    record.add(Ranking(str(n), (), n) for n in range(MAX_ROWS + 3))
    assert [row.time for row in record.rows()] == list(range(3, MAX_ROWS + 3))


def test_frozen_gives_the_same_kernels_and_bits_in_every_process():
    script = """
        import os
        total = kw.op(lambda x: x.sum(-1), name="total")
        @total.kernel(params={"parts": [2, 4, 5, 8]})
        def in_parts(x, parts):
            return x.reshape(len(x), parts, -1).cumsum(-1)[..., -1].sum(-1)
        data = [np.random.default_rng(0).random((20, n), "f4") for n in (200, 4000, 40000)]
        if os.environ["KERNELWISE_FROZEN"] == "0":
            with kw.config(budget=0.5):
                assert kw.tune(total, data[1]).steps[0].measured
        for x in data:
            print(total(kw.exp(x)).tobytes().hex(), kw.explain(total, x).steps[0].kernel)
        print(sorted(kw.stats().kernels), kw.explain(total, data[1]).steps[0].measured)
    """
    run_python(script, KERNELWISE_FROZEN="0")
    runs = {run_python(script, KERNELWISE_FROZEN="1", PYTHONHASHSEED=seed) for seed in "123"}
    assert len(runs) == 1
    assert runs.pop().endswith("True")


def test_export_and_import_merge(tuned, tmp_path):
    double, _ = tuned
    assert kw.export_tuning(tmp_path / "a.json") == 1
    record_files.clear()
    kw.tune(double, X[:10])
    assert not step(double, X).measured
    assert kw.import_tuning(tmp_path / "a.json") == 1
    forget()
    assert step(double, X).measured
    assert step(double, X[:10]).measured


def test_another_kind_of_machines_records_are_kept_and_not_used(tuned, tmp_path, monkeypatch):
    kw.export_tuning(tmp_path / "a.json")
    record_files.clear()
    monkeypatch.setattr(devices.HOST, "fingerprint", "f" * 16)
    kw.import_tuning(tmp_path / "a.json")
    assert (chosen(tuned[0], X), step(tuned[0], X).measured) == ("slow", False)
    kw.export_tuning(tmp_path / "b.json")
    assert (tmp_path / "b.json").read_text() == (tmp_path / "a.json").read_text()


def test_results_from_a_clock_that_was_ahead_can_be_replaced(tuned, monkeypatch):
    double, add = tuned
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1e12)
        kw.tune(double, X)
    add("slow", 0.001)
    kw.tune(double, X)
    forget()
    assert chosen(double, X) == "slow"


FORMAT_1 = """{"content": "kernelwise tuning", "format": 1, "records": [{
  "machine": "0123456789abcdef", "op": "double", "kind": "fedcba9876543210", "threads": 2,
  "size": [1024],
  "measurements": [{"metric": "throughput", "kernel": "double/fast@cpu", "threads": 1,
    "code": "00112233aabbccdd", "seconds": 0.01, "score": 0.01, "unit": "s", "work": 8000,
    "problem": "double(float64[1000])", "time": 1700000000.5}],
  "rankings": [{"metric": "throughput", "order": [["double/fast@cpu", 1]], "time": 1700000000.5}],
  "verdicts": [{"kernel": "double/fast@cpu", "threads": 1, "case": "aaaabbbbccccdddd",
    "code": "00112233aabbccdd", "fault": null, "trusted": false, "seconds": 0.012,
    "reference_seconds": 0.1, "time": 1700000000.25}]
}]}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_stays_readable(tmp_path, encoding):
    (tmp_path / "in.json").write_text(FORMAT_1, encoding, newline="\r\n")
    kw.import_tuning(tmp_path / "in.json")
    forget()
    kw.export_tuning(tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == json.loads(FORMAT_1)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (FORMAT_1[:200], "line"),
        ("", "line 1"),
        ("[1]", "not written by export_tuning"),
        (FORMAT_1.replace('"format": 1', '"format": 2'), "it has format 2"),
        ('{"content": "kernelwise tuning", "format": 2}', "it has format 2"),
        ('{"content": "kernelwise tuning", "format": 1}', "`records` is not a list"),
        (FORMAT_1[:-2] + ", {}]}", "in record 2, `machine` is missing"),
        (FORMAT_1.replace("0123456789abcdef", "../../elsewhere"), "`machine` is not a digest"),
        (FORMAT_1.replace('"score": 0.01', '"score": NaN'), "`score` is not a finite number"),
        (FORMAT_1.replace("[1024]", "[-1]"), "`size` is not a count"),
        (FORMAT_1.replace('"work": 8000', '"work": 0'), "`work` is not at least 1"),
    ],
)
def test_a_bad_import_file_changes_nothing(tmp_path, text, reason):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=rf"bad\.json.*{reason}") as caught:
        kw.import_tuning(tmp_path / "bad.json")
    assert isinstance(caught.value, kw.Error)
    assert not record_files.all_records()
    assert os.listdir(tmp_path) == ["bad.json"]


def test_writing_a_file_follows_a_link_and_replaces_no_pipe(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    os.mkfifo(tmp_path / "pipe")
    with kw.profile() as profile:
        kw.add(X, X)
    for write, field in [(kw.export_tuning, "records"), (profile.save_trace, "traceEvents")]:
        write(tmp_path / "link")
        assert field in json.loads((tmp_path / "file").read_text())
        with pytest.raises(ValueError, match="pipe is not a regular file"):
            write(tmp_path / "pipe")
