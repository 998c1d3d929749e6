import os

import pytest

from kernelwise.core.system.files import trim_folder

from support import run_python

SCRIPT = """
from kernelwise.codegen.llvm.compiler import counts
with kw.config(kernel="simd*"):
    assert kw.add(np.arange(99), 1).sum() == 4950
print(*counts)
"""


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-40]),
        lambda path: path.write_bytes(
            path.read_bytes()[:64] + b"\xcc" * 64 + path.read_bytes()[128:]
        ),
        lambda path: path.write_bytes(b""),
        lambda path: path.chmod(0o666),
    ],
)
def test_an_entry_is_reused_until_it_is_damaged(tmp_path, damage):
    def run():
        return run_python(SCRIPT, KERNELWISE_CACHE_DIR=str(tmp_path))

    assert run() == "compiled"
    (entry,) = (tmp_path / "objects").iterdir()
    damage(entry)
    assert [run(), run()] == ["compiled", "read"]


def test_a_process_that_finds_its_kernels_never_loads_llvm(tmp_path):
    script = SCRIPT + "import sys; print('llvmlite.binding' in sys.modules)"
    runs = [run_python(script, KERNELWISE_CACHE_DIR=str(tmp_path)).split() for _ in range(2)]
    assert runs == [["compiled", "True"], ["read", "False"]]


def test_a_folder_that_cannot_be_made_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert run_python(SCRIPT, KERNELWISE_CACHE_DIR=str(tmp_path / "file" / "cache")) == "compiled"


@pytest.mark.parametrize(("files", "size", "kept"), [(3, 1000, "789"), (9, 25, "89")])
def test_trimming_drops_the_oldest(tmp_path, files, size, kept):
    for age in range(10):
        (tmp_path / str(age)).write_bytes(bytes(10))
        os.utime(tmp_path / str(age), (age, age))
    trim_folder(tmp_path, files, size)
    assert "".join(sorted(path.name for path in tmp_path.iterdir())) == kept
