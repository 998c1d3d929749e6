import os

import pytest

from kernelwise.core.system import hardware

from support import run_python


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")
    return root


V1 = "sys/fs/cgroup/cpu/cpu.cfs_"
MOUNTS = """\
20 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw
31 20 0:27 /docker/1 /cgroup/cpus ro,nosuid master:9 - cgroup cgroup rw,cpuacct,cpu
32 20 0:28 / /cgroup/unified rw - cgroup2 cgroup2 rw,nsdelegate"""


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "3 1",
                "sys/fs/cgroup/a/b/cpu.max": "8 1",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/1",
                V1 + "quota_us": "200000",
                V1 + "period_us": "100000",
            },
            2,
        ),
        ({"proc/self/cgroup": "4:cpu:/", V1 + "quota_us": "-1", V1 + "period_us": "100000"}, 64),
        ({}, 64),
        *(
            (
                {
                    "proc/self/cgroup": "4:cpu,cpuacct:/docker/1",
                    f"sys/fs/cgroup/{folder}/cpu.cfs_quota_us": "300000",
                    f"sys/fs/cgroup/{folder}/cpu.cfs_period_us": "100000",
                },
                3,
            )
            for folder in ("cpu,cpuacct", "cpuacct,cpu")
        ),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/1/job\n3:cpuset:/other\n0::/",
                "proc/self/mountinfo": MOUNTS,
                "cgroup/cpus/job/cpu.cfs_quota_us": "500000",
                "cgroup/cpus/job/cpu.cfs_period_us": "100000",
            },
            5,
        ),
    ],
)
def test_a_quota_limits_the_cores_of_a_large_host(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda _: set(range(64)))
    assert hardware.usable_cores(write(tmp_path, files)) == cores


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"sys/fs/cgroup/memory.max": "512000000"}),
        (
            "0::/a/b",
            {"sys/fs/cgroup/a/memory.high": "512000000", "sys/fs/cgroup/memory.max": "max"},
        ),
        ("9:memory:/docker/1", {"sys/fs/cgroup/memory/memory.limit_in_bytes": "512000000"}),
        ("0::/a", {"proc/self/mountinfo": MOUNTS, "cgroup/unified/a/memory.max": "512000000"}),
    ],
)
def test_a_limit_on_memory_is_found(tmp_path, groups, files):
    assert hardware.memory_bytes(write(tmp_path, {"proc/self/cgroup": groups, **files})) == 512e6


def test_a_limit_beyond_the_machines_memory_is_none(tmp_path):
    files = {
        "proc/self/cgroup": "9:memory:/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9" * 18,
    }
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert hardware.memory_bytes(write(tmp_path, files)) == installed


def test_the_output_pool_and_the_probes_stay_within_a_limit_on_memory(tmp_path):
    script = """
        import tracemalloc
        from kernelwise.tuning.measure import machine_limits
        from kernelwise.core.system import cgroups
        cgroups.memory_bytes = lambda _: 512_000_000
        kw.core.settings.reread_environment()
        x = np.ones(1 << 20)
        results = [kw.negative(x) for _ in range(8)]
        del results
        tracemalloc.start()
        machine_limits.memory_bandwidth()
        print(kw._kwnative.pooled_bytes(), tracemalloc.get_traced_memory()[1])
    """
    pooled, probed = map(int, run_python(script, KERNELWISE_CACHE_DIR=str(tmp_path)).split())
    assert 0 < pooled <= 32e6 and probed <= 64e6


def test_reading_an_arm_machine_with_no_third_cache(tmp_path):
    files = {"proc/cpuinfo": "Features\t: fp asimd\nCPU implementer\t: 0x41\nCPU part\t: 0xd08\n"}
    for index, (level, kind, size) in enumerate(
        [(1, "Data", "32K"), (1, "Instruction", "48K"), (2, "Unified", "1M")]
    ):
        folder = f"sys/devices/system/cpu/cpu0/cache/index{index}"
        files |= {f"{folder}/level": str(level), f"{folder}/type": kind, f"{folder}/size": size}
    machine = hardware.read_hardware(write(tmp_path, files))
    assert machine.features == {"fp", "neon"} and machine.model.endswith("(0x41/0xd08)")
    assert (machine.l1_bytes, machine.l2_bytes, machine.l3_bytes) == (32 << 10, 1 << 20, 0)


def test_without_proc_the_features_come_from_numpy(tmp_path):
    assert hardware.read_hardware(tmp_path).features & {"sse42", "neon"}
