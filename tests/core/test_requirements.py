import pytest

import kernelwise as kw
from kernelwise.core.system.hardware import Hardware

MACHINE = Hardware("x86_64", "made up", frozenset({"avx2", "sse42"}), 32 << 10, 1 << 20, 8 << 20)


def unmet(capability=(8, 6), **needs):
    return kw.Requires(**needs).unmet_by(MACHINE, lambda: 2e10, capability)


@pytest.mark.parametrize(
    ("field", "met", "beyond", "reason"),
    [
        ("cpu_features", ["AVX2", "sse4.2"], ["avx2", "avx512f"], "feature avx512f,"),
        ("cpu_features", "avx2", "neon", "feature neon,"),
        (
            "architectures",
            ["arm64", "AMD64"],
            ["arm64"],
            "needs aarch64, and this machine is x86_64",
        ),
        ("l1_bytes", 32 << 10, 48 << 10, "has 32768"),
        ("l2_bytes", 1 << 20, 2 << 20, "has 1048576"),
        ("l3_bytes", 8 << 20, 9 << 20, "has 8388608"),
        ("vector_registers", 16, 32, "has 16"),
        ("memory_bandwidth", 2e10, 3e10, "30 GB/s, and this machine measured 20"),
        ("compute_capability", "8.6", (9, 0), "this one has (8, 6)"),
        ("compute_capability", 8, 8.9, "(8, 9)"),
    ],
)
def test_each_requirement_is_checked(field, met, beyond, reason):
    assert unmet(**{field: met}) is None
    assert reason in unmet(**{field: beyond})


def test_bandwidth_is_measured_only_when_it_matters():
    assert kw.Requires(l1_bytes=1).unmet_by(MACHINE, pytest.fail, None) is None


@pytest.mark.parametrize(
    "needs",
    [
        {"cpu_features": [2]},
        {"l2_bytes": "1M"},
        {"memory_bandwidth": -1},
        {"compute_capability": "sm_80"},
    ],
)
def test_a_bad_requirement_is_named(needs):
    with pytest.raises(kw.Error, match=next(iter(needs))):
        kw.Requires(**needs)
