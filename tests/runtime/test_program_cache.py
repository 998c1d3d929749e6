"""Models in the cache on disk, and what happens when its files or its disk go wrong."""

import os
import pickle
import resource
import shutil

import numpy as np
import onnx
import pytest
from onnx_graphs import model_of, node, normal, one_node, small_network
from program_stores import cache, counts, replace, restart, stored_files  # noqa: F401

import kernelwise as kw
from kernelwise.runtime import cache_writer, program_cache

from support import assert_same

X = np.arange(256, dtype="f4").reshape(1, 256)
LOADED, CHOSEN = (1, 0), (0, 1)


def table(number):
    """It is large enough for a file of its own."""
    return np.arange(256 * 256, dtype="f4").reshape(256, 256) + number


def adding(number, rows=1):
    return one_node("Add", [rows, 256], table(number))


@pytest.fixture
def path(tmp_path):
    onnx.save(adding(0), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def start(source, number=0):
    """Load and run as a new process would. Says whether the program was loaded or chosen."""
    restart()
    assert_same(kw.load_onnx(source)(X), X + table(number))
    return counts()


def overwrite(path, content):
    before = path.stat()
    assert len(content) == before.st_size
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def size_on_disk():
    cache_writer.flush()
    walked = os.walk(program_cache.folder())
    return sum(os.path.getsize(f"{top}/{name}") for top, _, names in walked for name in names)


def test_a_loaded_model_reports_what_a_parsed_one_does(tmp_path):
    proto, x = small_network(), normal(2, 3, 8, 9)
    proto.graph.output.add(name="swish")  # whose shape must be inferred
    proto.producer_name, proto.model_version = "a producer", 7
    onnx.helper.set_model_props(proto, {"labels": "ä\nb"})
    onnx.save(proto, path := tmp_path / "network.onnx")

    def observed():
        restart()
        model = kw.load_onnx(path)
        results = [result.tobytes() for result in model.run(None, {"x": x})]
        stats, reports = kw.stats(), (model.get_inputs(), model.get_outputs())
        notes = kw.explain(model, x).notes
        assert any("Guards" in note for note in notes)
        assert pickle.loads(pickle.dumps(reports)) == reports
        return stats.programs_loaded, results, stats.kernels, reports, model.get_modelmeta(), notes

    first, second = observed(), observed()
    assert (first[0], second[0]) == (0, 1) and first[1:] == second[1:]


def test_every_kind_of_source_finds_the_same_program(path):
    content = path.read_bytes()
    assert start(content) == CHOSEN
    for source in (content, bytearray(content), memoryview(content), adding(0), path, str(path)):
        assert start(source) == LOADED
    assert start(adding(1), 1) == start(adding(2).SerializeToString(), 2) == CHOSEN


def test_a_proto_that_is_changed_after_loading_spoils_nothing():
    proto = adding(0)
    model = kw.load_onnx(proto)
    proto.CopyFrom(adding(1))
    model(X)
    assert [start(adding(0).SerializeToString()), start(proto, 1)] == [LOADED, CHOSEN]


def test_a_loaded_model_can_be_pickled_and_called_from_a_jit_function(path):
    start(path)
    restart()
    model = kw.load_onnx(path)
    assert_same(pickle.loads(pickle.dumps(model))(X), X + table(0))
    assert counts() == LOADED
    assert_same(kw.jit(lambda x: -model(x))(X), -X - table(0))


def test_a_file_overwritten_with_the_same_size_and_time_is_a_miss(path):
    assert [start(path), start(path)] == [CHOSEN, LOADED]
    overwrite(path, adding(1).SerializeToString())
    assert start(path, 1) == CHOSEN


def test_changed_or_missing_external_data_is_a_miss(path):
    onnx.save(adding(0), path, save_as_external_data=True, location="weights")
    assert [start(path), start(path)] == [CHOSEN, LOADED]
    overwrite(path.with_name("weights"), table(1).tobytes())
    assert [start(path, 1), start(path, 1)] == [CHOSEN, LOADED]
    with pytest.raises(kw.ModelError, match="load the model by path"):
        kw.load_onnx(path.read_bytes())
    path.with_name("weights").unlink()
    with pytest.raises(kw.ModelError, match="is missing"):
        kw.load_onnx(path)


@pytest.mark.parametrize("fate", [os.unlink, lambda path: onnx.save(adding(1, "rows"), path)])
def test_a_new_shape_needs_neither_the_file_nor_the_cache(path, fate):
    onnx.save(adding(0, "rows"), path)
    start(path)
    restart()
    model = kw.load_onnx(path)
    fate(path)
    cache_writer.discard()
    assert_same(model(table(5)), table(5) + table(0))


def test_static_inputs_and_wrong_inputs_do_not_take_a_stored_program():
    inputs = {"x": [4, 6], "shape": ("i8", [2])}
    content = model_of([node("Reshape", ["x", "shape"], ["y"])], inputs).SerializeToString()
    x = normal(4, 6)
    for shape, how in [([2, 12], CHOSEN), ([12, 2], CHOSEN), ([2, 12], LOADED)]:
        restart()
        assert_same((model := kw.load_onnx(content))(x, shape), x.reshape(shape))
        assert counts() == how
    with pytest.raises(kw.ShapeError, match=r"has shape \[6, 4\]"):
        model(normal(6, 4), shape)
    with pytest.raises(kw.DTypeError, match="is float64"):
        model(x.astype("f8"), shape)


def test_a_loaded_program_checks_its_indices():
    gather = node("Gather", ["table", "x"], ["y"])
    content = model_of([gather], {"x": ("i8", ["n"])}, {"table": table(0)}).SerializeToString()
    errors = []
    for size, how in [(3, CHOSEN), (5, LOADED)]:
        restart()
        assert_same((model := kw.load_onnx(content))(np.arange(size)), table(0)[:size])
        with pytest.raises(kw.Error) as error:
            model(np.full(size, 256))
        errors.append((error.type, str(error.value)))
        assert counts() == how
    assert errors[0] == errors[1]


def _flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    replace(path, content)


def _make_a_pipe(path):
    path.unlink()
    os.mkfifo(path, 0o644)


DAMAGES = {
    "changed": _flip_a_bit,
    "truncated": lambda path: replace(path, path.read_bytes()[:-1]),
    "empty": lambda path: replace(path, b""),
    "missing": os.unlink,
    "world-writable": lambda path: path.chmod(0o666),
    "a pipe": _make_a_pipe,
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kind", ["programs", "models", "arrays"])
def test_a_damaged_file_is_a_miss_and_is_written_again(path, kind, damage):
    for source in (path, path.read_bytes()):
        start(source)
        files = stored_files(kind)
        assert files
        for file in files:
            DAMAGES[damage](file)
        assert start(source) == (LOADED if kind == "models" else CHOSEN)
        assert stored_files(kind) == files
        entries, _ = cache_writer.listing(program_cache.folder())
        assert all(program_cache.read(entry.name).map_files() is not None for entry in entries)
        assert start(source) == LOADED


def test_damaged_weights_and_a_changed_file_are_an_error_and_not_a_wrong_result(path):
    start(path)
    for file in stored_files("arrays"):
        _flip_a_bit(file)
    restart()
    model = kw.load_onnx(path)
    onnx.save(adding(1), path)
    with pytest.raises(kw.ModelError, match="load it again"):
        model(X)


def test_an_entry_under_another_name_is_a_miss():
    start(adding(0)), start(adding(1), 1)
    first, second = stored_files("programs")
    contents = first.read_bytes(), second.read_bytes()
    replace(first, contents[1]), replace(second, contents[0])
    assert start(adding(0)) == start(adding(1), 1) == CHOSEN


@pytest.mark.parametrize("name", ["", "programs"])
@pytest.mark.parametrize("mode", [0o775, 0o1777])
def test_a_folder_that_others_may_write_to_is_neither_read_nor_written(path, cache, name, mode):  # noqa: F811
    start(path)
    files = stored_files("*")
    (cache / name).chmod(mode)
    assert start(path) == start(adding(1), 1) == CHOSEN
    assert stored_files("*") == files
    (cache / name).chmod(0o700)
    assert start(path) == LOADED


def test_the_cap_evicts_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setenv("KERNELWISE_PROGRAM_CACHE_MB", "1")
    sources = [adding(number).SerializeToString() for number in range(8)]
    start(sources[0])
    for number in range(1, 8):
        for file in stored_files("*"):  # as a file's time may be coarser than this loop
            os.utime(file, (0, file.stat().st_mtime - 1))
        assert start(sources[1], 1) == (CHOSEN if number == 1 else LOADED)
        start(sources[number], number)
        assert size_on_disk() <= 1 << 20
    assert start(sources[7], 7) == LOADED
    assert start(sources[0]) == CHOSEN


def test_eviction_leaves_a_running_model_its_weights(path):
    start(path)
    restart()
    (model := kw.load_onnx(path))(X)
    cache_writer.trim(program_cache.folder(), 0)
    assert not stored_files("*")
    assert_same(model(X), X + table(0))
    assert counts() == LOADED


def test_an_entry_that_exceeds_the_cap_evicts_nothing(path, monkeypatch):
    monkeypatch.setenv("KERNELWISE_PROGRAM_CACHE_MB", "1")
    start(path)
    kw.load_onnx(one_node("Add", [1], normal(300_000)))(np.ones(1, "f4"))
    assert size_on_disk() <= 1 << 20 and start(path) == LOADED


def test_a_cap_of_zero_turns_the_cache_off_and_a_bad_one_is_an_error(path, monkeypatch):
    monkeypatch.setenv("KERNELWISE_PROGRAM_CACHE_MB", "0")
    assert start(path) == start(path) == CHOSEN and not stored_files("*")
    monkeypatch.setenv("KERNELWISE_PROGRAM_CACHE_MB", "1GB")
    with pytest.raises(ValueError, match="KERNELWISE_PROGRAM_CACHE_MB must be a whole number"):
        start(path)


def test_trimming_removes_a_killed_writers_files_once_they_are_old(path):
    start(path)
    files = stored_files("*")
    litter = [stored_files(kind)[0].with_name(".killed.tmp") for kind in ("arrays", "programs")]
    for file in litter:
        file.write_bytes(b"half")
    cache_writer.trim(program_cache.folder(), 1 << 30)
    assert all(file.exists() for file in litter)
    for file in litter:
        os.utime(file, (0, 0))
    cache_writer.trim(program_cache.folder(), 1 << 30)
    assert stored_files("*") == files


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_full_disk_loses_nothing_and_leaves_no_litter(path, room):
    start(path)
    before, limits = stored_files("arrays"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        assert start(adding(1), 1) == start(adding(1), 1) == CHOSEN
        assert start(path) == LOADED
        assert stored_files("arrays") == before
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [start(adding(1), 1), start(adding(1), 1)] == [CHOSEN, LOADED]


def test_a_model_and_its_cache_may_both_move(path, cache, monkeypatch):  # noqa: F811
    start(path)
    stored_files("*")
    monkeypatch.setenv("KERNELWISE_CACHE_DIR", str(shutil.move(cache, cache.with_name("moved"))))
    assert start(path.rename(path.with_name("other.onnx"))) == LOADED


def test_a_cache_folder_that_was_removed_is_not_made_again(path, cache):  # noqa: F811
    cache.mkdir(mode=0o700, exist_ok=True)
    start(path)
    shutil.rmtree(cache)
    cache_writer.flush()
    assert not cache.exists()
