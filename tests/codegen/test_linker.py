import os
import shutil
import subprocess
import weakref
from pathlib import Path

import pytest

from kernelwise._kwnative import Code
from kernelwise.codegen.language.builder import generate
from kernelwise.codegen.linker import LinkError, link
from kernelwise.codegen.llvm import bindings
from kernelwise.codegen.targets import AVX2, NEON, Target
from kernelwise.core.arrays.dtypes import float32

TARGETS = [Target(AVX2, "haswell"), Target(NEON, "generic")]

# A table of over a page puts the other constants in later pages. The switch needs a jump table.
TABLES = """
@bytes = private constant [9001 x i8] zeroinitializer
@b = private constant i8 1
@h = private constant i16 2
@w = private constant i32 3
@d = private constant i64 4
@q = private constant <4 x i32> <i32 5, i32 6, i32 7, i32 8>
define void @kernel(ptr %out, i32 %case) nounwind {
  store volatile ptr @bytes, ptr %out
  switch i32 %case, label %end [CASES]
BLOCKS
end:
  ret void
}
"""
KINDS = {"b": "i8", "h": "i16", "w": "i32", "d": "i64", "q": "<4 x i32>"}


def many_relocations():
    loads = list(KINDS.items()) * 4
    cases = " ".join(f"i32 {n}, label %c{n}" for n in range(len(loads)))
    blocks = "\n".join(
        f"c{n}:\n%v{n} = load volatile {kind}, ptr @{name}\n"
        f"%p{n} = getelementptr i64, ptr %out, i64 {n}\n"
        f"store volatile {kind} %v{n}, ptr %p{n}\nbr label %end"
        for n, (name, kind) in enumerate(loads)
    )
    return TABLES.replace("CASES", cases).replace("BLOCKS", blocks)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.isa.name)
def test_the_image_is_what_gnu_ld_makes(tmp_path, target):
    tools = f"{target.isa.architecture}-linux-gnu-"
    if not shutil.which(tools + "ld") and not os.environ.get("CI"):
        pytest.skip(f"needs {tools}ld")
    elf = bindings.object_code(many_relocations(), target)
    (tmp_path / "kernel.o").write_bytes(elf)
    (tmp_path / "script").write_text("SECTIONS { .all 0x70000 : { *(.text) *(.rodata*) } =0 }")
    for command in (
        "ld --no-relax -T script -e kernel kernel.o -o linked",
        "objcopy -O binary linked image",
    ):
        subprocess.run((tools + command).split(), cwd=tmp_path, check=True)
    assert link(elf) == (tmp_path / "image").read_bytes()


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.isa.name)
@pytest.mark.parametrize(
    ("globals_", "body", "message"),
    [
        ("declare void @expf()", "call void @expf()", "undefined symbol expf"),
        ("@g = private global i32 1", "store i32 2, ptr @g", "writable"),
        ("@g = constant i32 1", "store ptr @g, ptr %out", "unknown relocation"),
    ],
)
def test_what_a_flat_image_cannot_hold_is_refused(target, globals_, body, message):
    ir = f"{globals_}\ndefine void @kernel(ptr %out) nounwind {{\n{body}\nret void\n}}"
    with pytest.raises(LinkError, match=message):
        link(bindings.object_code(ir, target))


def permissions(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, flags = line.split()[:2]
        low, high = (int(end, 16) for end in span.split("-"))
        if low <= address < high:
            return flags
    return None


def test_code_is_executable_and_not_writable_until_it_is_freed():
    ir = generate(lambda k: k.array(0, float32).store(0, k.constant(1.5, float32, 1)), AVX2)
    image = link(bindings.object_code(ir, TARGETS[0]))
    code = Code(image)
    address, alive = code.address, weakref.ref(code)
    assert (code.image, address % 4096, permissions(address)) == (image, 0, "r-xp")
    del code
    assert alive() is None and permissions(address) != "r-xp"
    with pytest.raises(ValueError, match="empty"):
        Code(b"")
