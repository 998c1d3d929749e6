import pytest

from kernelwise.core import hardware


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")
    return root


V1 = "sys/fs/cgroup/cpu/cpu.cfs_"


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
    ],
)
def test_a_quota_limits_the_cores_of_a_large_host(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda _: set(range(64)))
    assert hardware.usable_cores(write(tmp_path, files)) == cores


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
