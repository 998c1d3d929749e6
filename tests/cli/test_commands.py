import json
import os
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest

import kernelwise as kw

from support import run_python


@pytest.fixture
def command(tmp_path):
    def run(*arguments, status=0):
        environment = os.environ | {"KERNELWISE_CACHE_DIR": str(tmp_path / "cache")}
        done = subprocess.run(
            [sys.executable, "-m", "kernelwise", *arguments],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


def test_info(command):
    facts = json.loads(command("info", "--json"))
    assert facts["kernels"] == [kernel.key.identifier for kernel in kw.builtin_kernels()]
    assert " ".join(facts) == (
        "versions cpu architecture features l1_bytes l2_bytes l3_bytes target threads frozen "
        "fingerprint gpus cache_folder kernels"
    )
    assert facts["threads"] >= 1 and facts["versions"]["numpy"] == np.__version__
    text = command("info")
    assert facts["cpu"] in text and "simd_tiles" in text
    assert facts["gpus"] or "none; CUDA" in text


def test_bench(command):
    for result in json.loads(command("bench", "--json")):
        assert " ".join(result) == "case kernel seconds numpy_seconds speedup"
        assert kw.KernelKey.parse(result["kernel"]).variant != "reference"
        assert result["speedup"] == result["numpy_seconds"] / result["seconds"]


@pytest.mark.parametrize(
    "prepare", [np.asarray, np.asfortranarray, lambda x: x.astype(">i2"), lambda x: x[:0]]
)
def test_convert(command, tmp_path, prepare):
    x = prepare(np.arange(360, dtype="f4").reshape(3, 4, 5, 6))
    np.save(tmp_path / "x.npy", x)
    command("convert", "x.npy", "x.npy", "--from", "nchw", "--to", "NHWC")
    result = np.load(tmp_path / "x.npy")
    np.testing.assert_array_equal(result, x.transpose(0, 2, 3, 1), strict=True)
    assert result.flags.c_contiguous


@pytest.mark.parametrize(
    ("source", "destination", "layout", "message"),
    [
        ("missing.npy", "out.npy", "NC", "missing.npy: No such file"),
        ("text.npy", "out.npy", "NC", "not a .npy file"),
        ("short.npy", "out.npy", "NC", "damaged"),
        ("objects.npy", "out.npy", "NC", "plain numbers"),
        ("x.npy", "out.npy", "NCHW", "NCHW has 4 axes but x has 2"),
        ("x.npy", "out.npy", "NL", "NL and CN"),
        ("x.npy", "nowhere/out.npy", "NC", "nowhere/out.npy: No such file"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(
    command, tmp_path, source, destination, layout, message
):
    np.save(tmp_path / "x.npy", np.ones((20, 30)))
    np.save(tmp_path / "objects.npy", np.ones((2, 3), object))
    (tmp_path / "text.npy").write_text("1,2\n")
    (tmp_path / "short.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-9])
    before = set(tmp_path.iterdir())
    (line,) = command(
        "convert", source, destination, "--from", layout, "--to", "CN", status=1
    ).splitlines()
    assert message in line
    assert set(tmp_path.iterdir()) == before


def test_cache_show_export_clear_and_import(command, tmp_path):
    def shown():
        return json.loads(command("cache", "show", "--json"))

    run_python(
        "kw.set_config(budget=0.5); kw.tune(kw.add, np.ones(999), 1)",
        KERNELWISE_CACHE_DIR=str(tmp_path / "cache"),
    )
    before = shown()
    assert " ".join(before) == (
        "cache_folder records other_machines_records compiled_kernels compiled_bytes "
        "program_bytes max_program_bytes programs winners"
    )
    assert " ".join(before["winners"][0]) == "op problem strategy kernel threads seconds"
    assert (
        before["compiled_kernels"] and before["winners"][0]["problem"] == "add(float64[999], int)"
    )
    assert "add(float64[999], int)" in command("cache", "show")
    command("cache", "export", "fleet.json")
    command("cache", "clear")
    assert (shown()["compiled_kernels"], shown()["records"]) == (0, 0)
    command("cache", "import", "fleet.json")
    assert shown()["winners"] == before["winners"]
    (tmp_path / "bad.json").write_text("[]")
    assert "bad.json" in command("cache", "import", "bad.json", status=1)


def test_the_version_is_that_of_the_installed_package(command):
    assert command("--version") == f"kernelwise {kw.__version__}\n"
    assert kw.__version__ == version("kernelwise")
