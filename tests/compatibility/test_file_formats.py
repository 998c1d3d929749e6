"""Files that release 0.1 wrote. Users have such files, so these are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import kernelwise as kw
from kernelwise.core.arrays import devices
from kernelwise.graph.layout.planner import Planner
from kernelwise.ops.custom import CustomOp
from kernelwise.tuning.select.candidate_table import CandidateTable
from kernelwise.tuning.store import record_files

from support import assert_same

HERE = Path(__file__).parent
EXPORTED = json.loads((HERE / "exported.json").read_text())
RECORDS = {record["op"]: record for record in EXPORTED["records"]}
X = np.arange(1000, dtype="f4")


@pytest.fixture(autouse=True)
def as_when_written(monkeypatch):
    """Pretends that this is the samples' kind of machine, and that no kernel has been edited."""
    rows = [row for r in RECORDS.values() for row in (*r["measurements"], *r["verdicts"])]
    codes = {row["kernel"]: row["code"] for row in rows}
    monkeypatch.setitem(vars(devices.HOST), "fingerprint", RECORDS["sqrt"]["machine"])
    monkeypatch.setattr(
        CandidateTable, "code_of", lambda _, each: codes.get(each.key.identifier, "new")
    )
    monkeypatch.setattr(CustomOp, "code", codes["sample.twice/reference@cpu"])
    monkeypatch.setattr(Planner, "code", codes["planned"])
    with kw.config(threads=1, frozen=True):
        yield


@pytest.fixture
def stored():
    shutil.copytree(HERE / "store", record_files.folder())


def test_an_exported_file_chooses_the_kernel():
    assert kw.import_tuning(HERE / "exported.json") == 3
    (step,), won = kw.explain(kw.sqrt, X).steps, RECORDS["sqrt"]["measurements"][0]
    assert (str(step.kernel), step.seconds, step.measured) == (won["kernel"], won["seconds"], True)


def test_the_same_is_written_as_was_read(tmp_path):
    kw.import_tuning(HERE / "exported.json")
    kw.export_tuning(tmp_path / "again.json")
    again = json.loads((tmp_path / "again.json").read_text())
    assert {record["op"]: record for record in again.pop("records")} == RECORDS
    assert again == {"content": "kernelwise tuning", "format": 1}
    samples = list((HERE / "store").glob("*/*.json"))
    assert len(samples) == 2
    for sample in samples:
        written = record_files.folder() / sample.relative_to(HERE / "store")
        assert json.loads(written.read_text()) == json.loads(sample.read_text())


def test_a_store_record_gives_times_and_verdicts(stored):
    @kw.op(name="sample.twice")
    def twice(x):
        return x + x

    @twice.kernel(params={"by": [2, 3]})
    def scaling(x, *, by):
        return x * by

    (step,), record = kw.explain(twice, X).steps, RECORDS["sample.twice"]
    assert step.kernel.params == {"by": 2}
    assert step.candidates[0].note == "serves only once it has passed validation"
    assert step.seconds == record["measurements"][0]["seconds"]
    assert step.candidates[-1].rejected == f"failed validation: {record['verdicts'][1]['fault']}"


def test_a_whole_plan_record_chooses_the_layouts(stored):
    weight, x = np.ones((16, 16, 3, 3), "f4"), np.ones((1, 16, 12, 12), "f4")
    network = kw.jit(lambda x: kw.conv(kw.relu(kw.conv(x, weight)), weight))
    report = kw.explain(network, x)
    assert "won when whole plans were timed" in report.notes[0]
    assert [step.layout for step in report.steps] == ["NHWC", "NCHW"]
    assert_same(network(x), np.full((1, 16, 8, 8), 144**2, "f4"))
