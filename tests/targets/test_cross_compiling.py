"""Kernels compiled for CPUs other than the host. The NEON ones also run, under QEMU."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special
from lowered_rows import expression, store_expressions
from sampling import sweep

import kernelwise as kw
from kernelwise.backends.cpu.common import declare
from kernelwise.backends.cpu.gemm import pack
from kernelwise.codegen import targets
from kernelwise.codegen.language.builder import generate
from kernelwise.codegen.llvm import bindings, compiler
from kernelwise.codegen.lower_expression import can_lower
from kernelwise.dispatch.calls.op_function import functions
from kernelwise.ops.elementwise_table import ELEMENTWISE
from kernelwise.runtime import object_cache
from kernelwise.tuning.measure.expected_results import ExpectedResult
from kernelwise.tuning.select import candidates

from support import DTYPES, FLOATS, bfloat16, sample

NEON = targets.Target(targets.NEON, "generic")
NEON_WITH_DOT, AVX512_VNNI, AVX_VNNI = (
    targets.Target(targets.WITH_DOT_PRODUCT[targets.CPUS[cpu]], cpu)
    for cpu in ("neoverse-n1", "znver5", "alderlake")
)
AVX512_BF16 = targets.Target(targets.WITH_BFLOAT16_DOT, "znver5")
PTX = targets.gpu_target((7, 0))
FOREIGN = [
    NEON,
    *(targets.Target(targets.CPUS[cpu], cpu) for cpu in ("skylake-avx512", "x86-64-v2")),
    AVX512_VNNI,
]


def values(shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).uniform(-2, 2, shape).astype(dtype)


def extremes(shape, dtype):
    limits = np.iinfo(dtype)
    return np.random.default_rng(0).choice([limits.min, 3, limits.max], shape).astype(dtype)


def decoding(rows, code_dtype, **options):
    function = partial(functions()["quantised_linear"], outputs=21, block=16, code_dtype=code_dtype)
    codes = sample("u1", (2, 48, 16)) if code_dtype == "int8" else sample("u4", (2, 6, 16))
    return partial(function, **options), values((rows, 48)), codes, values((2, 3, 16))


ZERO = np.array(77, "u1")
QUANTISED = {
    "integer_linear": (
        functions()["integer_linear"],
        *(extremes((9, 44), "u1"), extremes((21, 44), "i1"), ZERO),
    ),
    "integer_conv": (
        partial(functions()["integer_conv"], padding=((1, 1),)),
        *(extremes((1, 5, 6, 8), "u1"), extremes((21, 8, 3, 3), "i1"), ZERO),
    ),
    "integer depthwise": (
        partial(functions()["integer_conv"], padding=((1, 1),), groups=21),
        *(extremes((1, 5, 6, 21), "u1"), extremes((21, 1, 5, 3), "i1"), ZERO),
    ),
    "int4 weight": decoding(9, "int4"),
    "int8 weight": decoding(3, "int8"),
    "rounded x": decoding(9, "int4", rounds_x=True),
}
CALLS = QUANTISED | {
    "add": (kw.add, sample("f4", 1003), sample("f4", 1003, 1)),
    "multiply bfloat16": (kw.multiply, sample(bfloat16, 203), sample(bfloat16, 203, 1)),
    "maximum float16": (kw.maximum, sample("f2", 203), sample("f2", 203, 1)),
    "saturating cast": (kw.astype, sample("f4", 203), "i2"),
    "power": (kw.power, sample("f4", 203), sample("f4", 203, 1)),
    "power float64": (kw.power, sample("f8", 203), sample("f8", 203, 1)),
    "gelu": (kw.gelu, sample("f4", 203)),
    "sin": (kw.jit(lambda x: np.sin(x)), values(203) * np.geomspace(1, 1e38, 203, dtype="f4")),
    "tan": (kw.jit(lambda x: np.tan(x)), values(203) * np.geomspace(1, 1e300, 203)),
    "log": (kw.log, sample("f8", 203)),
    "per channel": (kw.multiply, sample("u1", (301, 3)), values(3)),
    "deinterleave": (kw.permute, sample("u1", (301, 3)), (1, 0)),
    "matmul": (kw.matmul, values((19, 450)), values((450, 37))),
    "dense layer": (kw.matmul, values((8, 401)), values((401, 165))),
    "matmul bfloat16": (kw.matmul, values((19, 70), bfloat16), values((70, 67), bfloat16)),
    "matrix times vectors": (kw.linear, values((3, 37)), values((21, 37))),
    "long sum": (kw.matmul, values((3, 4099)), values((4099, 9))),
    "linear float16": (kw.linear, values((3, 70), "f2"), values((33, 70), "f2"), values(33, "f2")),
    "conv": (kw.conv, values((1, 5, 11, 13)), values((20, 5, 3, 3)), values(20)),
    "narrow conv": (kw.conv, values((1, 5, 6, 40)), values((3, 5, 3, 3))),
    "max_pool": (kw.max_pool, sample("f4", (1, 9, 12, 22)), 2),
    "avg_pool": (kw.avg_pool, values((1, 9, 12, 22)), 3),
    "softmax": (kw.softmax, values((5, 77))),
    "layer_norm": (kw.layer_norm, values((5, 77)), values(77)),
    "log_softmax": (functions()["log_softmax"], values((5, 77))),
    "rms_norm": (functions()["rms_norm"], values((5, 77)), values(77)),
    "attention": (
        kw.attention,
        *(values((6, 3, 16), "f2"), values((2, 70, 16), "f2"), values((2, 70, 16), "f2", 1)),
        values((3, 70)) > 0,
    ),
    "mean": (kw.mean, values((70, 33), bfloat16), 0),
    "transpose": (kw.permute, sample("u2", (160, 67)), (1, 0)),
    "conv NHWC": (
        partial(kw.conv, layout="NHWC", padding=1),
        *(values((1, 7, 9, 16)), values((20, 16, 3, 3)), values(20)),
    ),
    "depthwise NHWC": (
        partial(kw.conv, layout="NHWC", padding=1, groups=20),
        *(values((1, 9, 13, 20)), values((20, 1, 3, 3))),
    ),
    "max_pool NHWC": (partial(kw.max_pool, layout="NHWC"), sample("f4", (1, 9, 13, 20)), 3),
    "global pool": (kw.avg_pool, values((1, 5, 14, 14)), 14),
    "tiny factor": (kw.matmul, values((50, 3)), values((3, 3))),
    "batch_norm": (kw.batch_norm, values((2, 5, 19)), values(5), values(5) + 3),
    "conv NLC": (partial(kw.conv, layout="NLC"), values((1, 30, 16)), values((20, 16, 7))),
    "lstm": (functions()["lstm"], values((3, 7, 1, 84)), values((1, 84, 21))),
    "blocks": (kw.convert_layout, sample("f4", (1, 11, 5, 7)), "NCHW", "NCHW8c"),
    "gather": (functions()["gather"], sample("f4", (9, 21)), np.int64([3, 0, 8])),
    "scatter": (functions()["scatter"], values((9, 21)), np.int64([3, 0, 3]), values((3, 21))),
    "accumulate": (functions()["accumulate"], values((9, 21))),
    "nonzero": (functions()["nonzero"], values((9, 21)) > 0, 50),
    "arg_extreme": (functions()["arg_extreme"], sample("f2", (9, 21)), 1),
    "top_k": (functions()["top_k"], values((2, 500)), 60),
    "sort_rows": (functions()["sort_rows"], values((70, 9), "i1")),
    "suppress_boxes": (
        partial(functions()["suppress_boxes"], most=30),
        *(values((1, 60, 4)), values((1, 2, 60)), np.float32([0.3]), np.float32([-1])),
    ),
    "max_pool_indices": (functions()["max_pool_indices"], values((1, 2, 9)), ((4, 3, 2, 1, 0),)),
    "grid_sample": (functions()["grid_sample"], values((1, 2, 5, 6)), values((1, 3, 7, 2))),
    "roi_align": (functions()["roi_align"], values((1, 5, 6, 9)), values((3, 4)), np.zeros(3, int)),
    "add_index": (functions()["add_index"], sample("i8", 21)),
}


@pytest.fixture
def generate_for(monkeypatch):
    """Sets the target. Its code is mapped, but must not be run."""

    def choose(target):
        monkeypatch.setattr(declare, "host_target", lambda: target)
        # A constant weight would be packed here and now, by code that this CPU cannot run.
        monkeypatch.setattr(pack, "supply", lambda _, *others: supply(varying, *others))
        forget_code()

    def forget_code():
        compiler.compiled.cache_clear()
        pack.pack_panels.cache_clear()

    supply, varying = pack.supply, SimpleNamespace(detail=SimpleNamespace(weight=None))
    yield choose
    forget_code()


def plans(function, *args):
    options = getattr(function, "keywords", {})
    (stage,) = getattr(function, "func", function).steps((*args, *options.values()), (*options,))
    stage = stage._replace(values=stage.values or args)  # a jit function's step has none
    op, given, _ = stage.task
    for kernel in kw.builtin_kernels().filter(
        lambda k: k.key.op == op.name and k.key.variant.startswith("simd")
    ):
        variant = kernel.key.variant
        constant = variant in ("simd_winograd", "simd_streamed") or "integer" in variant
        problem = op.with_constants(given, args.__getitem__) if constant else given
        if candidates.rejection(op, kernel, problem) is None:
            yield stage, kernel.function.plan(problem, 1, **kernel.key.params), kernel.key.variant


def every_cast():
    """Many casts share a kernel, which is quicker to compile and needs the same symbols."""
    for dtype in DTYPES:
        x = np.ones(40, dtype)
        yield (
            kw.jit(
                lambda x: sum(
                    x.astype(other).view(f"u{other.itemsize}").astype("u8") for other in DTYPES
                )
            ),
            x,
        )


def every_row(dtype):
    """The expression of each row that has code for this dtype."""
    for name, row in ELEMENTWISE.items():
        ufunc = getattr(scipy.special, getattr(row.numpy, "name", ""), row.numpy)
        dtypes = [dtype] * {"where": 3, "quantise": 2}.get(name, getattr(ufunc, "nin", 1))
        with suppress(kw.DTypeError):
            expr = expression(name, *((dtype, np.dtype("i8")) if name == "ldexp" else dtypes))
            if can_lower(expr) and (name != "power_by_scalar" or dtype in FLOATS):
                yield expr


@pytest.mark.parametrize("target", FOREIGN, ids=lambda target: target.cpu)
@sweep(1 / 4)
def test_no_kernel_calls_a_library(generate_for, target):
    """The linker refuses an undefined symbol."""
    generate_for(target)
    for call in CALLS.values():
        images = [launch.owner.image for _, plan, _ in plans(*call) for launch in plan.launches]
        assert images and all(images)
    for call in every_cast():
        assert all(launch.owner.image for launch in next(plans(*call))[1].launches)


@pytest.mark.parametrize("dtype", [*FLOATS, *map(np.dtype, ("i1", "u8", "c8", "c16"))], ids=str)
@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("target", [*FOREIGN[:3], PTX], ids=lambda target: target.cpu)
@sweep(1 / 8, per=lambda target, lanes, dtype: target)
def test_no_formula_calls_a_library(target, lanes, dtype):
    exprs = list(every_row(dtype))
    for expr in exprs:
        ir = generate(store_expressions, target.isa, (expr,), lanes)
        assert not re.search(r"^\s*(call\S*|bl|\.extern)\s", bindings.assembly(ir, target), re.M)
    assert len(exprs) > 25


@pytest.mark.parametrize(
    ("target", "lacks"), [(NEON, {"simd_planes", "simd_pairs"}), (AVX512_BF16, set())]
)
def test_the_calls_reach_every_generated_kernel(generate_for, target, lacks):
    generate_for(target)
    variants = {kernel.key.variant for kernel in kw.builtin_kernels()}
    reached = {variant for call in CALLS.values() for *_, variant in plans(*call)}
    assert reached == {variant for variant in variants if variant.startswith("simd")} - lacks


def emulate(stage, plan, folder):
    """Lay every slot out in one file, run each launch over it, and read the output back."""
    output = stage.task.problem.output
    extras = [
        np.zeros(extra, np.uint8) if isinstance(extra, int) else extra for extra in plan.extras
    ]
    outputs = [np.zeros(each.nbytes, np.uint8) for each in stage.task.problem.outputs]
    contents = [array.tobytes() for array in (*stage.values, *outputs, *extras)]
    contents = [content.ljust((len(content) | 63) + 1, b"\0") for content in contents]
    starts = np.cumsum([0, *map(len, contents)]).tolist()
    (folder / "memory").write_bytes(b"".join(contents))
    if not (folder / "replay").exists():
        source = Path(__file__).with_name("replay.c")
        subprocess.run(
            ["aarch64-linux-gnu-gcc", "-static", source, "-o", "replay"], cwd=folder, check=True
        )
    for launch in plan.launches:
        (folder / "image").write_bytes(launch.owner.image)
        numbers = [
            launch.units,
            launch.scratch,
            len(launch.places),
            *(starts[slot] + at for slot, at in launch.places),
            *launch.parameters,
        ]
        subprocess.run(
            ["qemu-aarch64", "./replay", "memory", *(str(int(n)) for n in numbers)],
            cwd=folder,
            check=True,
        )
    return np.ndarray(
        output.shape,
        output.dtype,
        (folder / "memory").read_bytes(),
        starts[len(stage.values)],
        output.strides,
    )


@pytest.fixture
def listings(monkeypatch):
    """The assembly of each kernel that is compiled."""
    found, compile_ = [], bindings.Module.__init__

    def listing(self, ir, target):
        found.append(bindings.assembly(ir, target))
        compile_(self, ir, target)

    monkeypatch.setattr(bindings.Module, "__init__", listing)
    monkeypatch.setattr(object_cache, "read", lambda *_: None)
    return found


def inner_loops(listing):
    return [body for _, body in re.findall(r"(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1\n", listing)]


@pytest.mark.parametrize(
    ("variant", "instruction"), [("simd_product", "vfmadd"), ("simd_pairs", "vdpbf16ps")]
)
def test_the_depth_loop_of_avx512_neither_spills_nor_steps_from_row_to_row(
    generate_for, listings, variant, instruction
):
    generate_for(AVX512_BF16)
    dtype = bfloat16 if variant == "simd_pairs" else "f4"
    calls = plans(kw.matmul, values((99, 900), dtype), values((900, 600), dtype))
    kept = [listings[-1] for *_, found in calls if found == variant]
    loops = [body for text in kept for body in inner_loops(text) if body.count(instruction) >= 32]
    assert len(loops) >= 3
    for body in loops:
        assert not re.search(r"zmm.*%rsp|%rsp.*zmm", body) and body.count("addq") <= 4


def test_masked_attention_keeps_its_sums_in_the_registers_of_avx2(generate_for, listings):
    generate_for(targets.Target(targets.CPUS["znver3"], "znver3"))
    heads = values((1, 2, 96, 64))
    next(plans(kw.attention, heads, heads, heads, values((1, 1, 1, 96))))
    products = [body for body in inner_loops(listings[-1]) if body.count("vfmadd") == 48]
    assert len(products) == 2 and not any(re.search(r"ymm.*%rsp", body) for body in products)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [(AVX512_VNNI, "vpdpbusd.*zmm"), (AVX_VNNI, "{vex}\\s+vpdpbusd.*ymm"), (NEON_WITH_DOT, "sdot")],
)
def test_integer_kernels_use_the_dot_product(generate_for, listings, target, instruction):
    generate_for(target)
    for name in "integer_linear", "integer depthwise", "rounded x":
        next(plans(*CALLS[name]))
        assert re.search(instruction, listings[-1]) and "pmaddubsw" not in listings[-1]


@pytest.mark.parametrize(
    ("name", "target"),
    [*((name, NEON) for name in CALLS), *((name, NEON_WITH_DOT) for name in QUANTISED)],
    ids=lambda value: getattr(value, "cpu", value),
)
@sweep(1 / 4, per=lambda name, target: target)
def test_neon_kernels_under_qemu(generate_for, tmp_path, name, target):
    if not (
        shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")
    ) and not os.environ.get("CI"):
        pytest.skip("needs qemu-user and gcc-aarch64-linux-gnu")
    function, *args = CALLS[name]
    with kw.config(kernel="reference"):
        expected = function(*args)
    generate_for(target)
    wrong = [
        ExpectedResult(stage.task, stage.values, expected)
        .mismatches(emulate(stage, plan, tmp_path))
        .sum()
        for stage, plan, _ in plans(function, *args)
    ]
    assert wrong and not any(wrong)
