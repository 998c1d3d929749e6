"""The commands on the files and options that users really have, including damaged ones."""

import io
import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_graphs import model_of, node, normal, one_node
from sampling import examples

import kernelwise as kw
from kernelwise import cli
from kernelwise.cli import convert

from support import bfloat16, run_python

X = normal(2, 3, 4, 5)
LAST = X.transpose(0, 2, 3, 1)
TO_LAST = "--from nchw --to nhwc"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in this process. One that fails must write nothing, and returns its error."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
        monkeypatch.setattr(sys, "argv", ["kernelwise", *line.split()])
        with pytest.raises(SystemExit) as exited:
            cli.main()
        code, (out, err) = exited.value.code, capsys.readouterr()
        assert (1 if isinstance(code, str) else code or 0) == status, (code, err)
        if not status:
            return out
        assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == before
        (message,) = (code if status == 1 else err).splitlines()
        return message

    return run


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@examples(60)
@given(
    shape=st.tuples(*[st.sampled_from([0, 1, 2, 3, 5, 9, 9])] * 4),
    layouts=st.tuples(*[st.sampled_from(["NCHW", "NHWC", "WCNH", "NCHW4c", "CHWN8c"])] * 2),
    order=st.sampled_from("CF"),
    dtype=st.sampled_from(["u1", ">f4"]),
    tile_bytes=st.sampled_from([1, 100, 1000, 10**6]),
)
def test_any_tiling_gives_the_whole_conversion(
    command, monkeypatch, shape, layouts, order, dtype, tile_bytes
):
    monkeypatch.setattr(convert, "TILE_BYTES", tile_bytes)
    plain = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    drop = f"--channels {shape[1]}" * (layouts[0][-1] == "c")
    with kw.config(kernel="reference"):
        x, expected = (kw.convert_layout(plain, "NCHW", layout) for layout in layouts)
        np.save("x.npy", np.asarray(x, order=order))
        command(f"convert x.npy y.npy --from {layouts[0]} --to {layouts[1]} {drop}")
    assert_equal(np.load("y.npy"), expected)


@pytest.mark.parametrize("dtype", ["?", ">c16", "M8[D]", "U3", "u1,f8", "g", bfloat16], ids=str)
def test_any_plain_dtype_is_converted(command, dtype):
    np.save("x.npy", (X * 9).astype(int).astype(dtype))
    command(f"convert x.npy y.npy {TO_LAST}")
    assert_equal(np.load("y.npy"), np.load("x.npy").transpose(0, 2, 3, 1))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_archives(command, save):
    save("two.npz", images=np.asfortranarray(X), labels=[7, 8])
    with zipfile.ZipFile("two.npz", "a") as archive:
        archive.writestr("notes.txt", "kept")
        compression = archive.getinfo("images.npy").compress_type
    assert "'labels' in two.npz" in command(f"convert two.npz y.npz {TO_LAST}", 1)
    assert "choose with --array" in command(f"convert two.npz y.npy {TO_LAST}", 1)
    assert "['images', 'labels']" in command(f"convert two.npz y.npy {TO_LAST} --array x", 1)
    command(f"convert two.npz y.npy {TO_LAST} --array images")
    assert_equal(np.load("y.npy"), LAST)
    command(f"convert two.npz two.npz {TO_LAST} --array images")
    with np.load("two.npz") as saved:
        assert_equal(saved["images"], LAST)
        assert (saved["labels"].tolist(), saved["notes.txt"]) == ([7, 8], b"kept")
        assert saved.zip.getinfo("images.npy").compress_type == compression
    command("convert y.npy one.NPZ --from NHWC --to NCHW")
    command(f"convert one.NPZ y.npy {TO_LAST}")
    assert_equal(np.load("y.npy"), LAST)


def test_a_models_inputs_from_archives(command):
    onnx.save(model_of([node("Sub", ["a", "b"], ["y"])], {"a": X, "b": X}), "m.onnx")
    np.savez_compressed("both.npz", b=np.asfortranarray(X), a=(X * 3).astype(">f4"))
    np.savez("one.npz", X * 3)
    for inputs in ("both.npz", "a=one.npz --input b=both.npz"):
        command(f"run m.onnx --input {inputs} --output y.npy")
        assert_equal(np.load("y.npy"), X * 3 - X)
    assert "holds 'arr_0'" in command("run m.onnx --input one.npz", 1)
    np.savez("others.npz", p=X, q=X)
    assert "no array 'a'" in command("run m.onnx --input a=others.npz --input b=one.npz", 1)


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_nothing_is_unpickled(command, name, save):
    save(name, np.array([[Trap()]]))
    onnx.save(one_node("Relu", [1, 1]), "m.onnx")
    for line in (f"convert {name} y.npy --from NC --to CN", f"run m.onnx --input {name}"):
        assert "never unpickled" in command(line, 1)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_truncated_file_is_refused(command, save):
    save(content := io.BytesIO(), X)
    for length in range(0, content.tell(), 23):
        Path("x").write_bytes(content.getvalue()[:length])
        assert command(f"convert x y.npy {TO_LAST}", 1).startswith("kernelwise: x ")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_byte_in_an_archive_is_never_converted(command, save):
    save(content := io.BytesIO(), X)
    onnx.save(one_node("Relu", X), "m.onnx")
    for at in range(70, 500, 43):
        damaged = bytearray(content.getvalue())
        damaged[at] ^= 0x55
        Path("x.npz").write_bytes(damaged)
        assert "damaged" in command(f"convert x.npz y.npy {TO_LAST}", 1)
        assert "damaged" in command("run m.onnx --input x.npz", 1)


def test_a_link_is_followed_and_a_pipe_is_not_replaced(command):
    np.save("x.npy", X)
    Path("real.npy").touch(mode=0o600)
    Path("link.npy").symlink_to("real.npy")
    command(f"convert x.npy link.npy {TO_LAST}")
    assert_equal(np.load("real.npy"), LAST)
    assert Path("real.npy").stat().st_mode & 0o777 == 0o600
    os.mkfifo("pipe")
    for line in (
        f"convert x.npy pipe {TO_LAST}",
        f"convert x.npy . {TO_LAST}",
        "cache export pipe",
    ):
        assert "not a regular file" in command(line, 1)


def test_the_source_may_be_a_pipe(tmp_path):
    np.save(content := io.BytesIO(), X)
    line = [sys.executable, *f"-m kernelwise convert /dev/stdin y.npy {TO_LAST}".split()]
    subprocess.run(line, input=content.getvalue(), cwd=tmp_path, check=True)
    assert_equal(np.load(tmp_path / "y.npy"), LAST)


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))", 1),
        ("os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)", 128 + signal.SIGTERM),
        ("os.fsync = lambda _: signal.raise_signal(signal.SIGINT)", 128 + signal.SIGINT),
    ],
)
def test_a_write_that_is_cut_short_leaves_the_old_file(tmp_path, fault, status):
    np.save(tmp_path / "x.npy", X)
    script = f"""
        import os, resource, signal, sys, kernelwise.cli
        os.chdir({str(tmp_path)!r})
        sys.argv[1:] = "convert x.npy x.npy {TO_LAST}".split()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        {fault}
        kernelwise.cli.main()
    """
    done = run_python(script, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, status == 1), done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]
    assert_equal(np.load(tmp_path / "x.npy"), X)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_larger_than_memory(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "u4", (3, 4100, 4100))
    for index, plane in enumerate(x):
        plane[:] = np.arange(index, 3 * plane.size, 3, "u4").reshape(plane.shape)
    script = f"""
        import os, resource, sys, kernelwise.cli, kernelwise.codegen.llvm.bindings
        os.chdir({str(tmp_path)!r})
        kw.permute(np.ones((999, 999), "u4"), (1, 0))  # starts the threads
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + {x.nbytes * 3 // 4},) * 2)
        sys.argv[1:] = "convert x.npy y.npy --from CHW --to WHC".split()
        kernelwise.cli.main()
    """
    run_python(script)
    assert np.array_equal(np.load(tmp_path / "y.npy", mmap_mode="r"), x.T)
    for path in tmp_path.iterdir():
        path.unlink()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tuning_file_saved_on_windows(command, encoding):
    sample = Path(__file__).parents[1] / "compatibility" / "exported.json"
    Path("t.json").write_text(sample.read_text(), encoding, newline="\r\n")
    count = len(json.loads(sample.read_text())["records"])
    assert f"imported {count} records" in command("cache import t.json")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("covert", "No such command 'covert'"),
        ("convert x.npy y.npy --from NC", "Missing option '--to'"),
        (
            "convert x.npy y.npy --from NC --to CN --channels three",
            "Invalid value for '--channels'",
        ),
        ("info --jsn", "No such option"),
        ("cache import", "Missing argument"),
    ],
)
def test_a_mistake_in_the_options_gets_one_line(command, line, message):
    assert message in command(line, 2)


def test_a_model_with_several_faults_gets_one_line(command):
    nodes = [node("Optional", ["x"], ["d"]), node("Unheard", ["x"], ["y"])]
    onnx.save(model_of(nodes, {"x": [2, 2]}, outputs=["d", "y"]), "m.onnx")
    message = command("explain m.onnx", 1)
    assert "Optional" in message and "Unheard" in message


@pytest.mark.parametrize("line", ["", "cache", "convert --help"])
def test_help(monkeypatch, capsys, line):
    monkeypatch.setattr(sys, "argv", ["kernelwise", *line.split()])
    with pytest.raises(SystemExit):
        cli.main()
    out, err = capsys.readouterr()
    assert "Usage:" in out and not err


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_the_format(command, version):
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, X, version)
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.write("x.npy")
    onnx.save(one_node("Neg", X), "m.onnx")
    for name in ("x.npy", "x.npz"):
        command(f"convert {name} y.npy {TO_LAST}")
        assert_equal(np.load("y.npy"), LAST)
        command(f"run m.onnx --input {name} --output y.npy")
        assert_equal(np.load("y.npy"), -X)


def test_a_dtype_that_only_version_3_can_name_is_written_in_it(command):
    x = X.astype([("温度", "f4")])
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, x, (3, 0))
    command(f"convert x.npy y.npy {TO_LAST}")
    assert_equal(np.load("y.npy"), x.transpose(0, 2, 3, 1))
