"""The kernels' own tests again, in processes that generate for other targets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import sampling

import kernelwise as kw
from kernelwise.codegen import targets
from kernelwise.codegen.language.dot_products import has_pair_sums
from kernelwise.core.system import hardware

TESTS = Path(__file__).parent.parent
_SHARE = 1 / 12
# With --full, the tests run in groups of about equal time, which workers can share.
_APART = {
    "elementwise": ["backends/cpu/test_elementwise.py"],
    "windows": [f"backends/cpu/test_{name}.py" for name in ("windows", "winograd", "winograd_1d")],
    "products": ["backends/cpu/test_products.py", "backends/cpu/test_reductions.py"],
    "quantised": [
        f"backends/cpu/test_{name}.py" for name in ("integer_products", "quantised_weights")
    ],
}
PARTS = _APART | {
    "others": [
        *("backends", *(f"--ignore={path}" for part in _APART.values() for path in part)),
        *(
            "codegen/test_transcendental.py",
            "codegen/test_ufunc_rows.py",
            "codegen/test_complex_numbers.py",
            "codegen/test_language.py",
            "frontends/numpy/test_jit.py",
            "frontends/onnx/test_recurrent.py",
        ),
    ]
}
if not sampling.full:
    PARTS = {"sample": [path for path in PARTS["others"] if not path.startswith("--")]}
SAMPLING = "--full" if sampling.full else f"--share={_SHARE}"


def run_kernel_tests(*arguments, **environment):
    pytest = sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider"
    done = subprocess.run(
        [*pytest, "-k", "not reference and not two_to_the_31", *arguments],
        cwd=TESTS,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("cpu", ["haswell", "x86-64-v2"])
def test_on_an_older_cpu(cpu, part):
    try:
        target = targets.select_target(cpu, hardware.host())
    except kw.Error as error:
        pytest.skip(str(error))
    if target.isa is targets.host_target().isa:
        pytest.skip(f"the other tests run on {target.isa.name} itself")
    run_kernel_tests(*PARTS[part], SAMPLING, KERNELWISE_CPU=cpu)


def test_scheduled_for_a_named_cpu_with_the_hosts_instructions():
    cpu = next(
        cpu for cpu, isa in targets.CPUS.items() if isa.name == targets.host_target().isa.name
    )
    run_kernel_tests("backends/cpu/test_edge_cases.py", KERNELWISE_CPU=cpu)


@pytest.mark.parametrize("part", PARTS)
def test_with_the_lanes_and_tiles_of_avx512(part):
    if targets.host_target().isa.name == targets.AVX512.name:
        pytest.skip("the other tests run on AVX-512 itself")
    run_kernel_tests(*PARTS[part], SAMPLING, "--wide-vectors")


def test_with_the_packing_and_loops_of_vnni():
    if not has_pair_sums(targets.host_target().isa):
        pytest.skip("the other tests run on a dot product itself")
    run_kernel_tests(*_APART["quantised"], SAMPLING, "--vnni")


def test_with_the_dot_product_of_bfloat16():
    if targets.host_target().isa.bfloat16_dot:
        pytest.skip("the other tests run on the instruction itself")
    run_kernel_tests("backends/cpu/test_bfloat16_pairs.py", "--bf16", "--wide-vectors")


def test_a_cpu_with_features_that_the_host_lacks_is_refused():
    old = hardware.host()._replace(architecture="x86_64", features=frozenset({"sse42"}))
    assert targets.select_target(None, old).isa is targets.SSE
    assert targets.select_target(None, old._replace(features=frozenset())) is None
    for cpu, message in [
        ("haswell", "needs avx2, fma"),
        ("apple-m1", "needs aarch64"),
        ("z80", "not a known CPU"),
    ]:
        with pytest.raises(kw.Error, match=message):
            targets.select_target(cpu, old)


def test_the_dot_product_needs_both_the_machine_and_the_named_cpu_to_have_it():
    plain = hardware.host()._replace(
        architecture="x86_64",
        features=frozenset(map(hardware.feature_name, targets.AVX512.features)),
    )
    machine = plain._replace(features=plain.features | {hardware.feature_name("avx512_vnni")})
    having = [None, "cascadelake", "znver4"]
    for cpu in (*having, "skylake-avx512", "haswell", "alderlake", "x86-64-v2"):
        assert targets.select_target(cpu, machine).isa.dot_product == (cpu in having)
        assert not targets.select_target(cpu, plain).isa.dot_product


def test_the_dot_product_of_bfloat16_needs_both_too():
    features = frozenset(map(hardware.feature_name, targets.WITH_BFLOAT16_DOT.features))
    machine = hardware.host()._replace(architecture="x86_64", features=features)
    older = machine._replace(features=features - {hardware.feature_name("avx512_bf16")})
    having = [None, "cooperlake", "znver4"]
    for cpu in (*having, "icelake-server", "x86-64-v4", "haswell"):
        assert targets.select_target(cpu, machine).isa.bfloat16_dot == (cpu in having)
        assert not targets.select_target(cpu, older).isa.bfloat16_dot
