import json
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_graphs import assert_agrees, model_of, node, normal, one_node, small_network

import kernelwise as kw
from kernelwise import cli
from kernelwise.cli import cache, compare_onnxruntime
from kernelwise.runtime import cache_writer, program_cache
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import Measurement, Ranking, RecordKey

from support import run_python

X = normal(2, 3, 8, 21)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and returns its output or the message that it exited with."""
    monkeypatch.chdir(tmp_path)
    onnx.save(small_network(), "m.onnx")
    np.save("x.npy", X)

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["kernelwise", *arguments])
        with pytest.raises(SystemExit) as exited:
            cli.main()
        assert bool(exited.value.code) == fails, exited.value.code
        return exited.value.code if fails else capsys.readouterr().out

    return run


def test_run(command):
    (expected,) = ReferenceEvaluator(small_network()).run(None, {"x": X})
    assert "float32[2, 21, 5]" in command(
        "run", "m.onnx", "--input", "x=x.npy", "--output", "y.npz"
    )
    with np.load("y.npz") as saved:
        assert_agrees(saved["y"], expected)
    facts = json.loads(command("run", "m.onnx", "--input", "x.npy", "--output", "y.npy", "--json"))
    assert facts["outputs"] == [{"name": "y", "dtype": "float32", "shape": [2, 21, 5]}]
    assert_agrees(np.load("y.npy"), expected)
    facts = json.loads(command("run", "m.onnx", "--input", "x.npy", "--output", "y.npz", "--json"))
    assert " ".join(facts) == "outputs made_up_inputs load_seconds first_run_seconds"
    assert facts["outputs"][0]["saved_as"] == "y"


@pytest.mark.parametrize(
    "shape", ["x=1,3,8,21", "1x3x8x21", "x = [1, 3, 8, 21]", "(1,3,8,21,)", "1 3 8 21", "1×3×8×21"]
)
def test_ways_to_write_a_shape(command, shape):
    printed = command("run", "m.onnx", "--shape", shape)
    assert "float32[1, 21, 5]" in printed and "Made-up values for x" in printed


def test_names_reach_neither_paths_nor_the_terminal(command):
    names = ["../up", "/root", "a/b.c", "output_0", "file", "\x1b[2J"]
    nodes = [node("Identity", ["a=b"], [name]) for name in names]
    onnx.save(model_of(nodes, {"a=b": X}, outputs=names), "m.onnx")
    assert "\x1b" not in command("run", "m.onnx", "--input", "a=b=x.npy", "--output", "y.npz")
    with np.load("y.npz") as saved:
        assert saved.files == ["output_0_", "output_1", "a/b.c", "output_0", "file", "output_5"]
        np.testing.assert_array_equal(saved["a/b.c"], X)


def test_explain(command):
    report = kw.explain(kw.load_onnx("m.onnx"), X)
    assert command("explain", "m.onnx", "--shape", "x=2,3,8,21") == f"{report}\n"
    facts = json.loads(command("explain", "m.onnx", "--input", "x.npy", "--json"))
    steps = facts["steps"]
    assert [" ".join(each) for each in (facts, steps[0], steps[0]["candidates"][0])] == [
        "seconds conversion_seconds gain notes steps conversions",
        "op fused threads seconds measured layout input_layouts sources problem kernel candidates",
        "kernel threads seconds measured rejected score unit note",
    ]
    assert [kw.KernelKey.parse(step["kernel"]) for step in steps] == [
        s.kernel for s in report.steps
    ]
    for form, drawn in (("dot", report.to_dot()), ("Mermaid", report.to_mermaid())):
        assert command("explain", "m.onnx", "--input", "x.npy", "--format", form) == f"{drawn}\n"
    onnx.save(small_network(batch=1, width=9), "fixed.onnx")
    assert "softmax" in command("explain", "fixed.onnx")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.onnx", "missing.onnx: No such file"),
        ("x.npy", "cannot load x.npy: the file is truncated or damaged, or is not an ONNX model"),
        ("m.onnx", "input 'x' (float32['batch', 3, 8, 'width']) needs --input or --shape"),
        ("m.onnx --input image=x.npy", "no input 'image'; write NAME=..., with one of ['x']"),
        ("m.onnx --input x=", "names no file"),
        ("m.onnx --input x=m.onnx", "not a .npy file"),
        ("m.onnx --input x=wide.npy", "is float64 but the model expects float32"),
        ("m.onnx --input x.npy --shape 1,3,8,8", "given twice"),
        ("m.onnx --shape x=1,3,8", "has shape [1, 3, 8]"),
        ("m.onnx --shape x=-1,3,8,8", "whole numbers"),
        ("m.onnx --shape x=1,,3,8,8", "whole numbers"),
        ("m.onnx --shape x=999999,3,8,999999", "limit of 8 GiB"),
        ("shaped.onnx --shape x=2", "decide a shape"),
        ("m.onnx --input x.npy --output y.txt", "must end in .npz"),
        ("m.onnx --input x.npy --output nowhere/y.npz", "nowhere/y.npz: No such file"),
        ("m.onnx --input x.npy --compare", "needs the onnxruntime package"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(
    command, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    np.save("wide.npy", X.astype("f8"))
    onnx.save(one_node("ConstantOfShape", ("int64", [2])), "shaped.onnx")
    before = set(tmp_path.iterdir())
    (line,) = command("run", "--output", "y.npz", *arguments.split(), fails=True).splitlines()
    assert message in line
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("ours", "theirs", "agrees"),
    [
        ([100, 0.009], [100, 0.0], True),
        ([100, 0.011], [100, 0.0], False),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], True),
        ([np.nan, 1], [0.0, 1], False),
        ([1.0, 1], [np.inf, 1], False),
        ([1.0], [1.0, 1], False),
        ([2**60], [2**60 + 1], False),
    ],
)
def test_what_counts_as_agreeing(ours, theirs, agrees):
    assert compare_onnxruntime.agreement(np.array(ours), np.array(theirs))["agrees"] == agrees


def test_tuning_carries_to_a_frozen_machine(command, tmp_path):
    def elsewhere(cache, *lines, **environment):
        """Runs each line as a command, and returns the last one's JSON."""
        script = f"""
            from kernelwise.cli import app
            for line in {lines!r}:
                print("\\0")
                app(line.split(), standalone_mode=False)
        """
        printed = run_python(script, KERNELWISE_CACHE_DIR=str(tmp_path / cache), **environment)
        return json.loads(printed.split("\0")[-1])["steps"]

    explain = "explain m.onnx --input x.npy --json"
    tuned = elsewhere(
        "build", "tune m.onnx --shape 2,3,8,21 --budget 2", "cache export t.json", explain
    )
    served = elsewhere(
        "fleet",
        "cache import t.json",
        "run m.onnx --input x.npy --output y.npy",
        explain,
        KERNELWISE_FROZEN="1",
    )
    chosen = [
        [(s["kernel"], s["threads"], s["measured"]) for s in each] for each in (tuned, served)
    ]
    assert chosen[0] == chosen[1] and any(step["measured"] for step in served)
    assert_agrees(np.load("y.npy"), kw.load_onnx("m.onnx")(X))


def test_cache_show_sums_up_a_whole_plan_and_counts_a_gpu_as_this_machine(
    command, tmp_path, monkeypatch
):
    gpu, modes = "0123456789abcdef", "NCHW!>NHWC NHWC>NHWC NHWC>NHWC > NHWC>"
    monkeypatch.setenv("KERNELWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "gpus", lambda: ([{"model": "A", "fingerprint": gpu}], None))
    won = Measurement("throughput", "planned", 1, gpu, 1e-3, 1e-3, "s", 1.0, modes, 1.0)
    record = record_files.load(RecordKey(gpu, "graph", gpu, 1, (1, 3, 64, 256)))
    record_files.save(record, [won, Ranking("throughput", (("planned", 1),), 1.0)])
    printed = command("cache", "show")
    record_files.forget()
    assert "graph(inputs up to [1, 3, 64, 256]; 5 steps: 3 NHWC, 2 as written)" in printed


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """A cache of programs that starts empty."""
    monkeypatch.setenv("KERNELWISE_CACHE_DIR", str(folder := tmp_path / "cache"))
    monkeypatch.delenv("KERNELWISE_PROGRAM_CACHE_MB")
    monkeypatch.setattr(program_cache, "bypassed", False)
    monkeypatch.setattr(kw.registry, "has_changed", False)
    record_files.forget()
    yield folder
    cache_writer.flush()
    record_files.forget()


def test_compile_lets_a_new_process_run_any_shape_without_planning(command, own_cache):
    printed = command("compile", "m.onnx", "--shape", "x=2,3,8,21", "--shape", "1,3,8,30")
    assert "x=[2, 3, 8, 21]" in printed and "x=[1, 3, 8, 30]" in printed
    script = """
        import sys
        model = kw.load_onnx("m.onnx")
        for shape in [(2, 3, 8, 21), (5, 3, 8, 77), (1, 3, 8, 9)]:
            model(np.ones(shape, "f4"))
        with kw.config(frozen=True):
            np.save("y.npy", model(np.load("x.npy")))
        print([name for name in ("onnx", "llvmlite", "kernelwise.backends") if name in sys.modules])
    """
    assert run_python(script) == "[]"
    assert_agrees(np.load("y.npy"), ReferenceEvaluator(small_network()).run(None, {"x": X})[0])

    facts = json.loads(command("cache", "show", "--json"))
    sizes = {program["name"]: program["bytes"] for program in facts["programs"]}
    assert sizes["m.onnx(float32[2, 3, 8, 21]) and other sizes"] > 80 * 5 * 4
    assert max(sizes.values()) < facts["program_bytes"] <= facts["max_program_bytes"]
    assert "m.onnx: nodes and weights" in command("cache", "show")
    command("cache", "clear")
    assert json.loads(command("cache", "show", "--json"))["programs"] == []


def test_compile_makes_up_shapes_and_tunes(command, own_cache):
    onnx.save(one_node("Softmax", ["batch", "length"]), "s.onnx")
    printed = command("compile", "s.onnx", "--tune", "--budget", "0.2")
    assert "x=[1, 64]" in printed and "x=[2, 64]" in printed
    assert record_files.all_records()
    onnx.save(one_node("Add", ["batch", "length"], normal(5)), "a.onnx")
    assert "give --shape" in command("compile", "a.onnx", fails=True)
    assert "--tune" in command("compile", "s.onnx", "--budget", "1", fails=True)


def test_compile_fails_if_nothing_can_be_stored(command, own_cache, monkeypatch):
    onnx.save(one_node("MatMul", [2, 600], normal(600, 600)), "large.onnx")
    monkeypatch.setenv("KERNELWISE_PROGRAM_CACHE_MB", "1")
    assert "could not be stored" in command("compile", "large.onnx", fails=True)
    own_cache.mkdir(exist_ok=True)
    own_cache.chmod(0o777)
    assert "other users can write" in command("compile", "m.onnx", fails=True)
    monkeypatch.setenv("KERNELWISE_PROGRAM_CACHE_MB", "0")
    assert "is 0" in command("compile", "m.onnx", fails=True)
